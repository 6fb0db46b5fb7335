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

# Layout.runs, for one dim, whatever its cuts: fills runs[2 * i] and runs[2 * i + 1] with the start and stop of the
# first `room` runs, and returns how many runs there are. It takes the GIL.
cdef int64_t rank_runs(
    LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int dim, int64_t* runs, int64_t room
) except -1 nogil

# Cut.halo: fills widths[0] and widths[1] with the ghost cells before and after a shard in this dim, which local_shape
# counts and rank_box leaves out. Returns 1 if they are periodic, else 0.
cdef int ghost_widths(LayoutHandle layout, int dim, int64_t* widths) except -1 nogil

# Returns 1 if the shards hold partial values (Layout.partial), else 0.
cdef int is_partial(LayoutHandle layout) except -1 nogil
