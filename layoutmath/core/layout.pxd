cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.geometry cimport CompiledLayout
from layoutmath.core.mesh cimport Mesh


@cython.final
cdef class Layout(CompiledLayout):
    cdef Py_hash_t cached_hash
    cdef object cached_digest

    cdef int read_partial(self, Mesh mesh, object partial) except -1
    cdef int read_shape(self, object shape, int64_t* lengths) except -1
    cdef tuple key(self)
    cdef Layout with_dims(self, tuple dims)
    cdef object refuse_reshape(self, tuple shape, tuple new_shape, list blocked)


cdef Layout make_layout(Mesh mesh, tuple dims, Cut flat, tuple partial_axes, str op)
