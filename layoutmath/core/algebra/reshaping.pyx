"""A layout's cuts after a reshape or a transposition that every rank does on its own shard.

A reshape falls into groups: neighbouring dims whose lengths have the same product before and after. The cuts of a
group's old dims are merged into those of one dim, which are then split among the new dims.
"""

from libc.stdint cimport int64_t

from layoutmath.core.algebra.scaling cimport merge_steps, split_steps
from layoutmath.core.algebra.steps cimport even_parts, length_after
from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, checked_product, int_tuple, read_ints
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.shapes cimport VARIES
from layoutmath.core.mesh cimport Mesh

import numpy as np

from layoutmath.errors import LayoutError


cdef int read_new_shape(object new_shape, const int64_t* shape, int ndim, int64_t* lengths) except -1:
    """Fill `lengths`, with the one that is -1 worked out as NumPy does, and return how many there are."""
    cdef int dim, open_dim = -1, count = read_ints(new_shape, "new_shape", -1, lengths, MAX_DIMS)
    cdef int64_t size = checked_product(shape, ndim, "shape")
    for dim in range(count):
        if lengths[dim] == -1:
            if open_dim >= 0:
                raise LayoutError(f"new_shape is {new_shape!r:.120}, but only one length may be -1")
            open_dim, lengths[dim] = dim, 1
    cdef int64_t known = checked_product(lengths, count, "new_shape")
    if open_dim >= 0 and known and size % known == 0:
        lengths[open_dim] = size // known
    elif open_dim >= 0 or known != size:
        raise LayoutError(
            f"new_shape is {new_shape!r:.120}, which does not fit the {size} elements of shape {int_tuple(shape, ndim)}"
        )
    return count


# The old dims [start, stop) have as many elements as the new dims [new_start, new_stop).
cdef struct DimGroup:
    int start, stop, new_start, new_stop


cdef DimGroup next_group(
    DimGroup last, const int64_t* shape, int ndim, const int64_t* new_shape, int new_ndim
) noexcept:
    """The least group after `last`, in shapes without a 0. Dims of length 1 at the end join the last group."""
    cdef DimGroup group = DimGroup(last.stop, min(last.stop + 1, ndim), last.new_stop, min(last.new_stop + 1, new_ndim))
    cdef int64_t size = shape[group.start] if group.stop > group.start else 1
    cdef int64_t new_size = new_shape[group.new_start] if group.new_stop > group.new_start else 1
    while size != new_size:
        if size < new_size:
            size *= shape[group.stop]
            group.stop += 1
        else:
            new_size *= new_shape[group.new_stop]
            group.new_stop += 1
    if group.stop == ndim or group.new_stop == new_ndim:
        group.stop, group.new_stop = ndim, new_ndim
    return group


cdef tuple simplified(Mesh mesh, tuple steps, int64_t n):
    """The same steps without those that change nothing, and with even cuts by several axes as one cut for each."""
    cdef list result = []
    cdef Cut cut
    cdef int64_t parts, left
    for step in steps:
        left = length_after(mesh, step, n)
        if type(step) is not Cut:
            if step.groups > 1 and len(step.parts) > 1:
                result.append(step)
            continue
        cut = step
        parts = even_parts(mesh, cut, n)
        if parts and len(cut.axes) > 1 and cut.ways is None and cut.halo is None and not cut.zigzag:
            result += [Cut(axis, uneven="error", parts=parts if parts > 1 else None) for axis in cut.axes]
        elif n == VARIES or left != n or cut.halo is not None or (cut.uneven == "pad" and not parts):
            result.append(cut)
        n = left
    return tuple(result)


cdef list regrouped(Mesh mesh, list steps, const int64_t* shape, const int64_t* new_shape, int new_ndim):
    """The steps of a group's new dims, from those of its old ones; or None."""
    cdef tuple merged = steps[0] if steps else ()
    cdef int64_t size = shape[0] if steps else 1
    cdef list result = []
    cdef int dim
    for dim in range(1, len(steps)):
        merged = merge_steps(mesh, merged, size, steps[dim], shape[dim])
        size *= shape[dim]
        if merged is None:
            return None
    if new_ndim == 0:
        return None if merged else []
    for dim in range(new_ndim - 1):
        size //= new_shape[dim]
        pair = split_steps(mesh, merged, new_shape[dim], size)
        if pair is None:
            return None
        result.append(pair[0])
        merged = pair[1]
    result.append(merged)
    return result


cdef tuple reshaped_dims(
    CompiledLayout layout, const int64_t* shape, int ndim, const int64_t* new_shape, int new_ndim, list blocked
):
    """The steps of each new dim. Where a group's cuts cannot be kept, its old dims are added to `blocked`."""
    cdef list dims = [], steps, found
    cdef DimGroup group = DimGroup(0, 0, 0, 0)
    cdef int dim, count, cut_dims = len(layout.dims)
    if checked_product(shape, ndim, "shape") == 0:
        return dims_of_empty(layout, shape, ndim, new_shape, new_ndim, blocked)
    while group.stop < cut_dims:
        group = next_group(group, shape, ndim, new_shape, new_ndim)
        count = group.new_stop - group.new_start
        if count == 1 == group.stop - group.start:
            dims.append(layout.dims[group.start])
            continue
        steps = [layout.dims[dim] if dim < cut_dims else () for dim in range(group.start, group.stop)]
        found = regrouped(layout.mesh, steps, shape + group.start, new_shape + group.new_start, count)
        if found is None:
            steps = [simplified(layout.mesh, steps[dim], shape[group.start + dim]) for dim in range(len(steps))]
            found = regrouped(layout.mesh, steps, shape + group.start, new_shape + group.new_start, count)
        if found is None:
            blocked.append(range(group.start, group.stop))
        dims += [()] * count if found is None else found
    return without_uncut_end(dims)


cdef tuple dims_of_empty(
    CompiledLayout layout, const int64_t* shape, int ndim, const int64_t* new_shape, int new_ndim, list blocked
):
    """Every shard of an empty tensor is empty, whatever the cuts, unless it has ghost cells."""
    cdef int same = 0
    while same < min(ndim, new_ndim) and shape[same] == new_shape[same]:
        same += 1
    if layout.geometry.halos and not same == ndim == new_ndim:
        blocked.append(range(ndim))
    return without_uncut_end(list(layout.dims[:same]))


cdef tuple without_uncut_end(list dims):
    while dims and not dims[len(dims) - 1]:
        dims.pop()
    return tuple(dims)


cdef object reshaped_boxes(object boxes, tuple shape, tuple new_shape):
    """A table of boxes, (ranks, ndim, 2), for the new shape; or None if some box is not one there."""
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t new_lengths[MAX_DIMS]
    cdef int ndim = read_ints(shape, "shape", 0, lengths, MAX_DIMS)
    cdef int new_ndim = read_ints(new_shape, "new_shape", 0, new_lengths, MAX_DIMS)
    cdef DimGroup group = DimGroup(0, 0, 0, 0)
    result = np.zeros((len(boxes), new_ndim, 2), np.int64)
    is_filled = (boxes[:, :, 1] > boxes[:, :, 0]).all(axis=1)
    if not is_filled.all() and new_ndim == 0:
        return None
    boxes = boxes[is_filled]
    while len(boxes) and ndim and new_ndim and group.stop < ndim:
        group = next_group(group, lengths, ndim, new_lengths, new_ndim)
        old, new = slice(group.start, group.stop), slice(group.new_start, group.new_stop)
        first = np.ravel_multi_index(boxes[:, old, 0].T, shape[old])
        last = np.ravel_multi_index(boxes[:, old, 1].T - 1, shape[old])
        starts = np.stack(np.unravel_index(first, new_shape[new]), axis=1)
        stops = np.stack(np.unravel_index(last, new_shape[new]), axis=1) + 1
        sizes = (boxes[:, old, 1] - boxes[:, old, 0]).prod(axis=1)
        is_range = (last - first + 1 == sizes) & (stops > starts).all(axis=1) & ((stops - starts).prod(axis=1) == sizes)
        if not is_range.all():
            return None
        result[is_filled, new] = np.stack([starts, stops], axis=2)
    if ndim == 0:
        result[:, :, 1] = 1
    return result


cdef tuple read_order(object axes, int least_ndim):
    """`axes` as `numpy.transpose` takes them, counted from 0."""
    cdef int64_t order[MAX_DIMS]
    cdef int dim, count = read_ints(axes, "axes", -MAX_SIZE, order, MAX_DIMS)
    given = int_tuple(order, count)
    for dim in range(count):
        order[dim] += count if order[dim] < 0 else 0
    result = int_tuple(order, count)
    if count < least_ndim or sorted(result) != list(range(count)):
        raise LayoutError(f"axes is {given}, but must have each dim once, and the layout has at least {least_ndim}")
    return result


cdef tuple transposed_dims(CompiledLayout layout, tuple order):
    if layout.flat is not None and list(order) != sorted(order):
        raise LayoutError("the layout has flat=, so a shard has no dims to transpose; move to one without it first")
    return without_uncut_end([layout.dims[dim] if dim < len(layout.dims) else () for dim in order])
