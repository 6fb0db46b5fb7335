from libc.stdint cimport int64_t

from layoutmath.core.indexing.geometry cimport CompiledLayout


cdef int read_new_shape(object new_shape, const int64_t* shape, int ndim, int64_t* lengths) except -1
cdef tuple reshaped_dims(
    CompiledLayout layout, const int64_t* shape, int ndim, const int64_t* new_shape, int new_ndim, list blocked
)
cdef object reshaped_boxes(object boxes, tuple shape, tuple new_shape)
cdef tuple transposed_dims(CompiledLayout layout, tuple order)
cdef tuple read_order(object axes, int least_ndim)
