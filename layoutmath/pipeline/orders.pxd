from libc.stdint cimport int8_t, int16_t, int32_t

cdef enum:
    FORWARD = 0
    BACKWARD = 1  # both gradients
    INPUT = 2  # the gradient of the input alone
    WEIGHT = 3  # the gradient of the weights alone
    KIND_COUNT = 4

# One block, as `orders.BLOCK` stores it.
cdef struct Record:
    int32_t micro
    int32_t piece
    int16_t slice
    int8_t kind
    int8_t fused
