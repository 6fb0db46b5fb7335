from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport Geometry


cdef int rank_box(
    const Geometry* geometry, const int64_t* shape, int ndim, int64_t position, int64_t* box
) except -1 nogil
cdef int all_boxes(const Geometry* geometry, const int64_t* shape, int ndim, int64_t* boxes) except -1 nogil
cdef list rank_runs(const Geometry* geometry, int dim, int64_t n, int64_t position)
