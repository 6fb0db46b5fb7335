cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport CompiledLayout
from layoutmath.core.mesh cimport Mesh


@cython.final
cdef class Layout(CompiledLayout):
    cdef Py_hash_t cached_hash
    cdef object cached_digest

    cdef int read_partial(self, Mesh mesh, object partial) except -1
    cdef int read_shape(self, object shape, int64_t* lengths) except -1
    cdef tuple key(self)
