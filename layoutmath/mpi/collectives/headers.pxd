cimport cython


@cython.final
cdef class Header:
    cdef readonly object structure
    cdef readonly tuple shapes, dtypes, labels

    cpdef list specs(self, str name)
    cpdef list outputs(self, object out, str name, object own=*)
    cpdef object assemble(self, list leaves)


cpdef tuple read(object x, str name)
cpdef Header decode(bytes text)
