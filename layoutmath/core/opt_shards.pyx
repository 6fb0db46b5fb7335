"""MindSpore's optimizer shards: the ranks that hold copies of a block share out its rows.

The block is cut on dim 0 into `size` pieces, and the p-th of its replicas, in rank order, keeps piece `p mod size`.
"""

from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_AXES, MAX_DIMS, int_tuple, read_int
from layoutmath.core.tensor_maps cimport (
    MAX_ENTRIES, NO_AXIS, TensorMap, is_named, read_divisible_shape, read_tensor_map,
)

from layoutmath.errors import LayoutError


# A layout with a flat map, under construction. Its axes count from the left, like a TensorMap's.
cdef struct Rewrite:
    int axis_count
    int64_t sizes[MAX_AXES + MAX_DIMS]
    int split_axis  # the old axis that became two, which moves those after it; MAX_AXES if none did
    int ndim
    int axes[MAX_ENTRIES + MAX_AXES]
    int64_t lengths[MAX_ENTRIES + MAX_AXES]


cdef int64_t resolve_size(const TensorMap* parsed, int64_t size) except -1:
    """The number of pieces that a `size` of -1 or more stands for; 0 is off."""
    if size == -1:
        return parsed.copies
    if size and parsed.copies % size:
        raise LayoutError(
            f"the optimizer-shard size is {size}, but must divide the {parsed.copies} copies of each block "
            "(or be -1 for all of them, or 0 for off)"
        )
    return size


def opt_shard_size(dev_matrix, tensor_map, size):
    """The number of optimizer shards in a block: `size`, with -1 resolved to the number of copies. 0 is off.

    >>> import layoutmath as lm
    >>> lm.opt_shard_size([4, 2], [0, -1], -1)
    4
    """
    cdef TensorMap parsed
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    return resolve_size(&parsed, read_int(size, "size", -1))


def opt_shard_layout(dev_matrix, tensor_map, step, size, shape):
    """Rewrite a layout with optimizer shards as `(dev_matrix, tensor_map, shape)` without them, and with a flat map.

    Each rank holds the same elements of the reshaped tensor as it held before. `step` is the distance between the
    ranks that hold copies, as strategy files record it. A `step` or `size` of 0 means that there are no such shards.

    >>> import layoutmath as lm
    >>> lm.opt_shard_layout([4, 2], [0, -1], 2, 4, (16, 4))
    ((4, 2, 1), (1, 2, -1), (2, 8, 4))
    """
    cdef TensorMap parsed
    cdef Rewrite new
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t distance = read_int(step, "step", 0), pieces = read_int(size, "size", -1)
    cdef int dim
    read_tensor_map(dev_matrix, tensor_map, &parsed)
    read_divisible_shape(shape, parsed.ways, parsed.ndim, lengths)
    new.ndim = 0
    if distance == 0 or pieces == 0:
        keep_axes(&parsed, &new)
        for dim in range(parsed.ndim):
            expand_dim(&parsed, &new, dim, lengths[dim])
        return as_tuples(&new)

    check_copies(&parsed, distance)
    pieces = resolve_size(&parsed, pieces)
    if parsed.ndim == 0:
        raise LayoutError("shape is (), but optimizer shards cut dim 0; give a scalar a size of 0")
    if lengths[0] // parsed.ways[0] % pieces:
        raise LayoutError(
            f"the {lengths[0] // parsed.ways[0]} rows in a block of shape {int_tuple(lengths, parsed.ndim)} do not "
            f"divide into {pieces} equal optimizer shards; for uneven shards use a Layout with an uneven= rule"
        )
    if has_compact_form(&parsed):
        write_compact(&parsed, &new, pieces, lengths)
    else:
        write_general(&parsed, &new, pieces, lengths)
    return as_tuples(&new)


cdef inline bint holds_copies(const TensorMap* parsed, int axis) noexcept:
    return parsed.sizes[axis] > 1 and not is_named(parsed, axis)


cdef int check_copies(const TensorMap* parsed, int64_t step) except -1:
    """There must be copies to share the rows among. Where one axis holds them all, `step` is that axis's stride."""
    cdef int64_t stride = 1
    cdef int axis = parsed.axis_count - 1
    if parsed.copies == 1:
        raise LayoutError(
            f"tensor_map splits the tensor over all of dev_matrix {int_tuple(parsed.sizes, parsed.axis_count)}, "
            "which leaves no copies for optimizer shards; give a size of 0"
        )
    while not holds_copies(parsed, axis):
        stride *= parsed.sizes[axis]
        axis -= 1
    if parsed.sizes[axis] == parsed.copies and not parsed.nested and step != stride:
        raise LayoutError(f"step is {step}, but must be {stride}, the distance between the ranks that hold copies")
    return 0


cdef bint has_compact_form(const TensorMap* parsed) noexcept:
    """Whether the copies lie on the first axis alone, or on all, and the dims take their axes from left to right.

    MindSpore leaves out the last condition, and then puts blocks on the wrong ranks.
    """
    cdef int axis, dim, previous = 0, replica_axes = 0
    if parsed.nested or not holds_copies(parsed, 0):
        return False
    for axis in range(parsed.axis_count):
        replica_axes += holds_copies(parsed, axis)
    if replica_axes != 1 and replica_axes != parsed.axis_count:
        return False
    for dim in range(parsed.ndim):
        if parsed.ways[dim] > 1:
            if parsed.entries[dim] < previous:
                return False
            previous = parsed.entries[dim]
    return True


cdef void write_compact(const TensorMap* parsed, Rewrite* new, int64_t pieces, const int64_t* lengths) noexcept:
    """A new matrix: the copies that remain, if any, then the optimizer shards, then an axis for each dim."""
    cdef int dim, shard_axis = parsed.copies > pieces
    new.sizes[0] = parsed.copies // pieces
    new.sizes[shard_axis] = pieces
    new.axis_count = shard_axis + 1 + parsed.ndim
    for dim in range(parsed.ndim):
        new.sizes[shard_axis + 1 + dim] = parsed.ways[dim]
        add_dim(new, shard_axis + 1 + dim if parsed.ways[dim] > 1 else NO_AXIS, lengths[dim] if dim else parsed.ways[0])
        if dim == 0:
            add_dim(new, shard_axis, lengths[0] // parsed.ways[0])


cdef int write_general(const TensorMap* parsed, Rewrite* new, int64_t pieces, const int64_t* lengths) except -1:
    """The old matrix, whose fastest copy axes now split the rows. The slowest of them may first be split in two."""
    cdef int taken[MAX_AXES]
    cdef int count = 0, axis, i, dim
    cdef int64_t need = pieces, size, rows = lengths[0] // parsed.ways[0]
    keep_axes(parsed, new)
    for axis in range(parsed.axis_count - 1, -1, -1):
        if not holds_copies(parsed, axis):
            continue
        size = parsed.sizes[axis]
        if max(need, size) % min(need, size):
            raise LayoutError(
                f"size {pieces} does not line up with the axes of dev_matrix "
                f"{int_tuple(parsed.sizes, parsed.axis_count)} that hold copies; Layout.from_tensor_map takes it"
            )
        taken[count] = axis
        count += 1
        if need < size:
            split_axis(new, axis, need)
        if need <= size:
            break
        need //= size

    expand_dim(parsed, new, 0, parsed.ways[0])
    for i in range(count - 1, -1, -1):
        axis = moved_axis(new, taken[i])
        add_dim(new, axis, new.sizes[axis] if i else rows)
        rows //= new.sizes[axis]
    for dim in range(1, parsed.ndim):
        expand_dim(parsed, new, dim, lengths[dim])
    return 0


cdef void keep_axes(const TensorMap* parsed, Rewrite* new) noexcept:
    cdef int axis
    new.axis_count = parsed.axis_count
    new.split_axis = MAX_AXES
    for axis in range(parsed.axis_count):
        new.sizes[axis] = parsed.sizes[axis]


cdef void split_axis(Rewrite* new, int axis, int64_t inner) noexcept:
    cdef int i
    for i in range(new.axis_count - 1, axis, -1):
        new.sizes[i + 1] = new.sizes[i]
    new.sizes[axis] //= inner
    new.sizes[axis + 1] = inner
    new.axis_count += 1
    new.split_axis = axis


cdef inline int moved_axis(const Rewrite* new, int axis) noexcept:
    """Where an old axis is now; for the one that was split, its inner half."""
    return axis + (axis >= new.split_axis)


cdef inline void add_dim(Rewrite* new, int axis, int64_t length) noexcept:
    new.axes[new.ndim] = axis
    new.lengths[new.ndim] = length
    new.ndim += 1


cdef void expand_dim(const TensorMap* parsed, Rewrite* new, int dim, int64_t length) noexcept:
    """Add a dim for each entry that splits `dim`: as long as its axis, except the last, which takes the rest."""
    cdef int i, axis, last = parsed.first[dim + 1] - 1
    cdef int64_t size
    for i in range(parsed.first[dim], last):
        axis = parsed.entries[i]
        size = 1 if axis == NO_AXIS else parsed.sizes[axis]
        add_dim(new, moved_axis(new, axis), size)
        length //= size
    add_dim(new, moved_axis(new, parsed.entries[last]), length)


cdef tuple as_tuples(const Rewrite* new):
    cdef int64_t values[MAX_ENTRIES + MAX_AXES]
    cdef int dim
    for dim in range(new.ndim):
        values[dim] = -1 if new.axes[dim] == NO_AXIS else new.axis_count - 1 - new.axes[dim]
    return int_tuple(new.sizes, new.axis_count), int_tuple(values, new.ndim), int_tuple(new.lengths, new.ndim)
