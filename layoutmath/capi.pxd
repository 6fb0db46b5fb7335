# The Cython API: `from layoutmath.capi cimport ...`. It needs no link flags and no NumPy headers.
#
# The nogil functions check their arguments as the Python methods do. They take the GIL only to raise LayoutError.

from libc.stdint cimport int64_t

# A Layout, for use without the GIL. It is valid for as long as that Layout object lives.
ctypedef const void* LayoutHandle

cdef LayoutHandle layout_handle(object layout) except NULL

# Layout.slices: fills box[2 * dim] and box[2 * dim + 1] with each dim's start and stop. Returns 0.
cdef int rank_box(LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int64_t* box) except -1 nogil

# Layout.local_shape: fills `lengths`, which has room for max(ndim, 1) values, and returns how many it filled.
cdef int local_shape(
    LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int64_t* lengths
) except -1 nogil
