from libc.stdint cimport int64_t


cdef struct Cast:
    int dst_type, src_type
    const float* table  # lives as long as the process


# The cast between two different dtypes, or a LayoutError if there is none.
cdef Cast find_cast(object dst_dtype, object src_dtype) except *
# Cast `n` contiguous elements, at any alignment. Returns how many finite ones became infinite.
# If more such runs follow in src, each `period` bytes after the last, they are prefetched.
cdef int64_t run_cast(const Cast* how, char* dst, const char* src, int64_t n, int64_t period=*) noexcept nogil
