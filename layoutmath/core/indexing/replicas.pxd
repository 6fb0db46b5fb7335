from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Geometry


cdef list replica_positions(const Geometry* geometry, const int64_t* shape, int ndim, int64_t position)
