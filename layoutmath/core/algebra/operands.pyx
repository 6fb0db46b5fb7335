"""An operand of `propagate` as C structs, so that the search need not touch Python objects."""

from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.algebra.steps cimport has_no_option, index_of
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.division cimport CEIL, REPEAT
from layoutmath.core.indexing.geometry cimport AxisGroup, dim_of
from layoutmath.core.indexing.shapes cimport VARIES, common_length


cdef uint64_t mask_of(Mesh mesh, tuple names) except? 0:
    cdef uint64_t mask = 0
    for name in names:
        mask |= <uint64_t>1 << index_of(mesh, name)
    return mask


cdef int read_cut(Step* step, Mesh mesh, Cut cut, const AxisGroup* group, int64_t n) except -1:
    cdef bint is_plain = len(cut.axes) == 1 and has_no_option(cut)
    step.axes, step.pieces, step.has_halo = mask_of(mesh, cut.axes), group.rule.pieces, cut.halo is not None
    step.is_even = is_plain and n != VARIES and n % group.size == 0
    step.length = n // group.size if step.is_even else common_length(&group.rule, n)
    if step.is_even or (is_plain and group.rule.uneven == CEIL):
        step.axis = index_of(mesh, cut.axes[0])
    step.duplicates = step.has_halo or group.rule.pieces < group.size
    if group.rule.uneven == REPEAT and not step.is_even:
        step.duplicates |= step.length == VARIES or <object>step.length * step.pieces != n
    return 0


cdef int read_operand(Operand* operand, Layout layout, object shape) except -1:
    """Fill in all but `labels` and `itemsize`."""
    cdef Step* step = operand.steps
    cdef uint64_t cut_axes = 0
    cdef int64_t n, above
    cdef int dim, level
    operand.ndim, operand.size = layout.read_shape(shape, operand.shape), 1
    for dim in range(operand.ndim):
        operand.first_step[dim] = step - operand.steps
        operand.size *= operand.shape[dim]
        n, above, level = operand.shape[dim], 1, dim_of(&layout.geometry, dim).first_group
        for value in <tuple>layout.dims[dim] if dim < len(layout.dims) else ():
            step[0] = Step(<PyObject*>value, 0, -1, False, False, False, 1, above, n)
            if type(value) is Cut:
                read_cut(step, layout.mesh, value, &layout.geometry.groups[level], n)
                level += 1
            n, above, cut_axes = step.length, above * step.pieces, cut_axes | step.axes
            step += 1
    operand.first_step[operand.ndim] = step - operand.steps
    operand.partial, operand.op = mask_of(layout.mesh, layout.partial_axes), <PyObject*>layout.op
    operand.has_cuts_only = layout.flat is None and layout.index is None and not operand.partial & cut_axes
    if layout.flat is not None:
        cut_axes |= mask_of(layout.mesh, layout.flat.axes)
    operand.keepable = 0 if layout.index is not None else operand.partial & ~cut_axes
    return 0


cdef bint same_step(const Step* a, const Step* b) except -1:
    """Whether two steps that follow the same others do the same."""
    if a.axis >= 0 or b.axis >= 0:
        return a.axis == b.axis
    return a.axes == b.axes and <object>a.value == <object>b.value
