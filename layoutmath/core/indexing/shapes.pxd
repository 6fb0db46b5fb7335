from libc.stdint cimport int64_t

from layoutmath.core.indexing.division cimport Rule
from layoutmath.core.indexing.geometry cimport Geometry

cdef enum:
    VARIES = -1  # a length that differs between ranks


cdef int64_t common_length(const Rule* rule, int64_t n) except -2 nogil
cdef int check_shape(const Geometry* geometry, const int64_t* shape, int ndim) except -1 nogil
cdef int check_addressable(const Geometry* geometry, const int64_t* shape, int ndim) except -1 nogil
cdef int shard_shape(
    const Geometry* geometry, const int64_t* shape, int ndim, int64_t position, int64_t* out
) noexcept nogil
