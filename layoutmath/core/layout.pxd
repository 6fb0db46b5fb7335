cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Placement


@cython.final
cdef class Layout(Placement):
    cdef Py_hash_t cached_hash
    cdef object cached_digest

    cdef int read_shape(self, object shape, int64_t* lengths) except -1
    cdef tuple key(self)
