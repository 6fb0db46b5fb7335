from libc.stdint cimport int64_t

from layoutmath.core.tensor_maps cimport TensorMap


cdef int64_t resolve_size(const TensorMap* parsed, int64_t size) except -1
