from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport CompiledLayout, Geometry


cdef tuple kept_axes(CompiledLayout src, CompiledLayout dst)
cdef CompiledLayout as_source(CompiledLayout src, tuple over, tuple kept)
cdef CompiledLayout as_target(CompiledLayout dst, tuple kept)
cdef int64_t term_count(const Geometry* geometry, const int64_t* shape, int ndim) except -2
cpdef int check_uneven_op(str op) except -1
