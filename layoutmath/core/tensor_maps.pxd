from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.checks cimport MAX_AXES, MAX_DIMS

cdef enum:
    MAX_ENTRIES = MAX_AXES + MAX_DIMS  # of a map, once its nesting is taken away
    NO_AXIS = -1


# A device matrix and a tensor map, checked. Axes are positions in `sizes`, so they count from the LEFT here.
cdef struct TensorMap:
    int axis_count
    int64_t sizes[MAX_AXES]
    int64_t ranks  # the product of `sizes`
    uint64_t named  # bit `axis` is set where the map names that axis
    int64_t copies  # the product of the other axes' sizes
    int ndim
    int64_t ways[MAX_DIMS]  # the strategy
    int first[MAX_DIMS + 1]  # dim `d` is split by entries[first[d]:first[d + 1]], slowest first; never empty
    int entries[MAX_ENTRIES]  # an axis, or NO_AXIS
    bint nested  # whether any dim was written as a sequence


cdef int read_tensor_map(object dev_matrix, object tensor_map, TensorMap* out) except -1
cdef int read_divisible_shape(object shape, const int64_t* ways, int ndim, int64_t* out) except -1


cdef inline bint is_named(const TensorMap* parsed, int axis) noexcept nogil:
    return parsed.named >> axis & 1
