"""MindSpore's notation: a device matrix, and a map that names for each dim the axes that split it.

Ranks fill the matrix in row-major order. A map counts axes from the right, and -1 is no axis.
"""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.slice cimport PySlice_New
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.checks cimport (
    MAX_AXES, MAX_DIMS, MAX_SIZE, MAX_TABLE, checked_product, int_tuple, mul_overflows, read_int, read_ints,
    read_small_ints, snapshot,
)

from layoutmath.errors import LayoutError

cnp.import_array()


cdef int read_tensor_map(object dev_matrix, object tensor_map, TensorMap* out) except -1:
    """Check both arguments and fill `out`."""
    cdef int64_t values[MAX_DIMS]
    cdef int dim, axis
    out.axis_count = read_small_ints(dev_matrix, 1, out.sizes, MAX_AXES)
    if out.axis_count < 0:
        out.axis_count = read_ints(dev_matrix, "dev_matrix", 1, out.sizes, MAX_AXES)
    out.ranks = 1
    for axis in range(out.axis_count):
        if mul_overflows(out.ranks, out.sizes[axis], &out.ranks) or out.ranks > MAX_SIZE:
            checked_product(out.sizes, out.axis_count, "dev_matrix")  # raises
    out.named, out.nested, out.first[0] = 0, False, 0
    out.ndim = read_small_ints(tensor_map, -1, values, MAX_DIMS)
    for dim in range(out.ndim):
        out.ways[dim], out.first[dim + 1] = 1, dim
        add_entry(out, dim, values[dim])
    if out.ndim < 0:
        read_any_entries(snapshot(tensor_map, "tensor_map", MAX_DIMS), out)
    out.copies = 1
    for axis in range(out.axis_count):
        out.copies *= 1 if is_named(out, axis) else out.sizes[axis]
    return 0


cdef int read_any_entries(tuple dims, TensorMap* out) except -1:
    """For a map that is nested, or has other integers than Python's own."""
    cdef int dim
    out.ndim = <int>len(dims)
    for dim in range(out.ndim):
        out.ways[dim], out.first[dim + 1] = 1, out.first[dim]
        values = (dims[dim],)
        if is_nested(dims[dim]):
            out.nested = True
            values = snapshot(dims[dim], "a dim of tensor_map", MAX_AXES) or (-1,)
        for value in values:
            add_entry(out, dim, read_int(value, "an entry of tensor_map", -1))
    return 0


cdef inline bint is_nested(object entry) except -1:
    return isinstance(entry, (list, tuple, range)) or (cnp.PyArray_Check(entry) and entry.ndim > 0)


cdef inline int add_entry(TensorMap* out, int dim, int64_t value) except -1:
    if value >= out.axis_count or out.first[dim + 1] == MAX_ENTRIES:
        return refuse_entry(out, dim, value)
    cdef int axis = out.axis_count - 1 - <int>value if value >= 0 else NO_AXIS
    if axis != NO_AXIS:
        if is_named(out, axis):
            return refuse_entry(out, dim, value)
        out.named |= <uint64_t>1 << axis
        out.ways[dim] *= out.sizes[axis]
    out.entries[out.first[dim + 1]] = axis
    out.first[dim + 1] += 1
    return 0


cdef int refuse_entry(const TensorMap* out, int dim, int64_t value) except -1:
    if value >= out.axis_count:
        raise LayoutError(
            f"tensor_map names axis {value} for dim {dim}, but dev_matrix {int_tuple(out.sizes, out.axis_count)} has "
            f"{out.axis_count} axes: they count from 0 at the right, and -1 leaves a dim whole"
        )
    if out.first[dim + 1] == MAX_ENTRIES:
        raise LayoutError(f"tensor_map has more than {MAX_ENTRIES} entries in all, which is the limit")
    raise LayoutError(f"tensor_map names axis {value} twice, but an axis can split only one dim, once")


cdef int read_divisible_shape(object shape, const int64_t* ways, int ndim, int64_t* out) except -1:
    """Fill `out` from a shape of `ndim` dims, each a multiple of its `ways`."""
    cdef int dim, count = read_ints(shape, "shape", 0, out, MAX_DIMS)
    if count != ndim:
        raise LayoutError(
            f"shape {int_tuple(out, count)} has {count} dims, but the strategy {int_tuple(ways, ndim)} has {ndim}"
        )
    for dim in range(ndim):
        if out[dim] % ways[dim]:
            raise LayoutError(
                f"dim {dim} of shape {int_tuple(out, count)} does not divide into {ways[dim]} equal blocks; "
                "for uneven shards use a Layout with an uneven= rule"
            )
    return 0


cdef int find_blocks(const TensorMap* parsed, object rank, int64_t* blocks) except -1:
    """Fill `blocks` with the number of the rank's block on each dim."""
    cdef int64_t coordinates[MAX_AXES]
    cdef int64_t rest = read_int(rank, "rank", 0)
    cdef int axis, dim, i
    if rest >= parsed.ranks:
        raise LayoutError(
            f"rank {rest} is outside dev_matrix {int_tuple(parsed.sizes, parsed.axis_count)}, "
            f"whose ranks are 0 to {parsed.ranks - 1}"
        )
    for axis in range(parsed.axis_count - 1, -1, -1):
        coordinates[axis] = rest % parsed.sizes[axis]
        rest //= parsed.sizes[axis]
    for dim in range(parsed.ndim):
        blocks[dim] = 0
        for i in range(parsed.first[dim], parsed.first[dim + 1]):
            axis = parsed.entries[i]
            if axis != NO_AXIS:
                blocks[dim] = blocks[dim] * parsed.sizes[axis] + coordinates[axis]
    return 0


def tensor_strategy(dev_matrix, tensor_map):
    """The number of ways that each dim is split.

    >>> import layoutmath as lm
    >>> lm.tensor_strategy([2, 4], [1, -1])
    (2, 1)
    >>> lm.tensor_strategy([2, 4], [[1, 0], -1])
    (8, 1)
    """
    cdef TensorMap parsed
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    return int_tuple(parsed.ways, parsed.ndim)


def slice_index(dev_matrix, tensor_map, rank):
    """Which block `rank` holds, counting the blocks in row-major order.

    >>> import layoutmath as lm
    >>> lm.slice_index([2, 4], [0, 1], 6)
    5
    """
    cdef TensorMap parsed
    cdef int64_t blocks[MAX_DIMS]
    cdef int64_t index = 0
    cdef int dim
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    find_blocks(&parsed, rank, blocks)
    for dim in range(parsed.ndim):
        index = index * parsed.ways[dim] + blocks[dim]
    return index


def rank_slices(dev_matrix, tensor_map, shape, rank):
    """The block that `rank` holds, as slices of a tensor whose `shape` divides evenly.

    >>> import layoutmath as lm
    >>> lm.rank_slices([2, 4], [0, 1], (8, 6), 6)
    (slice(4, 6, None), slice(3, 6, None))
    """
    cdef TensorMap parsed
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t blocks[MAX_DIMS]
    cdef int64_t length
    cdef int dim
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    read_divisible_shape(shape, parsed.ways, parsed.ndim, lengths)
    find_blocks(&parsed, rank, blocks)
    result = PyTuple_New(parsed.ndim)
    for dim in range(parsed.ndim):
        length = lengths[dim] // parsed.ways[dim]
        item = PySlice_New(blocks[dim] * length, (blocks[dim] + 1) * length, None)
        Py_INCREF(item)
        PyTuple_SET_ITEM(result, dim, item)
    return result


def rank_shape(dev_matrix, tensor_map, shape, rank):
    """The shape of the block that `rank` holds of a tensor whose `shape` divides evenly.

    >>> import layoutmath as lm
    >>> lm.rank_shape([2, 4], [0, 1], (8, 6), 6)
    (2, 3)
    """
    cdef TensorMap parsed
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t blocks[MAX_DIMS]
    cdef int dim
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    read_divisible_shape(shape, parsed.ways, parsed.ndim, lengths)
    find_blocks(&parsed, rank, blocks)  # all blocks have one shape, but the rank must exist
    for dim in range(parsed.ndim):
        lengths[dim] //= parsed.ways[dim]
    return int_tuple(lengths, parsed.ndim)


def chunk_boxes(shape, strategy):
    """Every block's `(start, stop)` on every dim: an int64 array `(blocks, ndim, 2)`, in `slice_index` order.

    >>> import layoutmath as lm
    >>> lm.chunk_boxes((4, 6), (2, 1)).tolist()
    [[[0, 2], [0, 6]], [[2, 4], [0, 6]]]
    """
    cdef int64_t ways[MAX_DIMS]
    cdef int64_t lengths[MAX_DIMS]
    cdef int ndim = read_ints(strategy, "strategy", 1, ways, MAX_DIMS)
    cdef int64_t count = checked_product(ways, ndim, "strategy")
    read_divisible_shape(shape, ways, ndim, lengths)
    if ndim and count > MAX_TABLE // ndim:
        raise LayoutError(
            f"strategy {int_tuple(ways, ndim)} makes {count} blocks, but a table holds at most {MAX_TABLE} "
            "(start, stop) pairs; use rank_slices for one rank at a time"
        )
    cdef cnp.npy_intp[3] table_shape = [count, ndim, 2]
    cdef cnp.ndarray table = cnp.PyArray_EMPTY(3, table_shape, cnp.NPY_INT64, 0)
    cdef int64_t* pairs = <int64_t*>cnp.PyArray_DATA(table)
    with nogil:
        fill_boxes(pairs, count, ndim, lengths, ways)
    return table


cdef void fill_boxes(
    int64_t* pairs, int64_t count, int ndim, const int64_t* lengths, const int64_t* ways
) noexcept nogil:
    cdef int64_t blocks[MAX_DIMS]
    cdef int64_t block_lengths[MAX_DIMS]
    cdef int dim
    for dim in range(ndim):
        blocks[dim] = 0
        block_lengths[dim] = lengths[dim] // ways[dim]
    for _ in range(count):
        for dim in range(ndim):
            pairs[0] = blocks[dim] * block_lengths[dim]
            pairs[1] = pairs[0] + block_lengths[dim]
            pairs += 2
        for dim in range(ndim - 1, -1, -1):
            blocks[dim] += 1
            if blocks[dim] < ways[dim]:
                break
            blocks[dim] = 0
