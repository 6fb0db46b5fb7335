"""What a plan does with each axis that holds partial values.

    partial in src and in dst    It is kept: every coordinate along it has a plan of its own, and nothing is reduced.
    partial in src alone         A receiver gets a term from every coordinate, and reduces them.
    partial in dst alone         For a sum, the first coordinate gets the value and the others stay zero. For a maximum,
                                 a minimum or a mean every coordinate gets it, as if it held a replica.

A *term* is one of an element's partial values, as numbered by `Transfer.term`.
"""

from libc.stdint cimport int64_t

from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.box_index cimport Tree
from layoutmath.core.indexing.division cimport REPEAT, Division, divide, section_of
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, dim_of
from layoutmath.core.indexing.shapes cimport VARIES, common_length

from layoutmath.errors import LayoutError


cdef tuple uncut_partial_axes(CompiledLayout layout):
    cut_axes = set(layout.mesh.names if layout.index is not None else ())
    for steps in (*layout.dims, (layout.flat,)):
        for step in steps:
            if type(step) is Cut:
                cut_axes.update(step.axes)
    return tuple([axis for axis in layout.partial_axes if axis not in cut_axes])


cdef tuple kept_axes(CompiledLayout src, CompiledLayout dst):
    """The axes that hold the same kind of partial values in both layouts, under one name and with one size."""
    if src.op is None or src.op != dst.op:
        return ()
    in_dst = uncut_partial_axes(dst)
    return tuple([
        axis for axis in uncut_partial_axes(src) if axis in in_dst and src.mesh.axis(axis)[0] == dst.mesh.axis(axis)[0]
    ])


cdef CompiledLayout as_source(CompiledLayout src, tuple over, tuple kept):
    """`src`, with just those axes partial that the plan reduces."""
    for axis in over:
        src.mesh.axis(axis)
    reduced = [axis for axis in src.partial_axes if axis not in kept and axis not in over]
    return src.with_partial((*reduced, *over), kept)


cdef CompiledLayout as_target(CompiledLayout dst, tuple kept):
    """`dst`, with just those axes partial along which the plan fills only the first term."""
    new = tuple([axis for axis in dst.partial_axes if axis not in kept])
    if new and dst.op == "prod":
        raise LayoutError(
            f"dst holds the factors of a product along {new}, but a plan cannot split values into factors;"
            " move to a layout without partial=, and put ones on all but one rank yourself"
        )
    return dst.with_partial(new if dst.op == "sum" else (), kept)


cdef int64_t terms_of_group(const AxisGroup* group, int64_t n) except -2:
    """How many of a partial group's coordinates store each index of a length `n`, or VARIES."""
    cdef int64_t repeat = 0
    cdef Division division = divide(&group.rule, n)
    cdef int index
    if group.rule.before or group.rule.after or (group.rule.uneven == REPEAT and n == VARIES):
        return VARIES
    if group.rule.uneven == REPEAT:
        for index in range(group.rule.sections):
            if section_of(&division, index).count:
                if repeat and repeat != division.section.repeat:
                    return VARIES
                repeat = division.section.repeat
    return group.size // group.rule.pieces * max(repeat, 1)


cdef bint boxes_overlap(const Tree* tree) noexcept:
    cdef Py_ssize_t i
    for i in range(tree.size):
        if tree.nodes[i].dim < 0 and tree.nodes[i].other > 1:
            return True
    return False


cdef inline int64_t times(int64_t a, int64_t b) noexcept:
    return VARIES if a == VARIES or b == VARIES else a * b


cdef int64_t term_count(const Geometry* geometry, const int64_t* shape, int ndim) except -2:
    """How many terms every element has, or VARIES. The shape is checked already."""
    cdef const AxisGroup* group
    cdef const Dim* cuts
    cdef int64_t n, count = 1, block_size = 1
    cdef int dim, level
    if not geometry.partial:
        return 1
    if geometry.tree != NULL:
        return VARIES if boxes_overlap(geometry.tree) else 1
    for dim in range(ndim):
        cuts, n = dim_of(geometry, dim), shape[dim]
        for level in range(cuts.first_group, cuts.stop_group):
            group = &geometry.groups[level]
            if group.partial:
                count = times(count, terms_of_group(group, n))
            n = common_length(&group.rule, n)
        block_size = times(block_size, n)
    for level in range(dim_of(geometry, ndim).stop_group, geometry.group_count):
        if geometry.groups[level].partial:
            count = times(count, terms_of_group(&geometry.groups[level], block_size))
    return count


cpdef int check_uneven_op(str op) except -1:
    """Terms whose number varies can only be summed."""
    if op != "sum":
        raise LayoutError(
            f"the op is {op!r}, but some elements have more partial values than others (through ghost cells,"
            " overlapping boxes or uneven='repeat'), and those can only be summed; reduce over the other axes alone"
        )
    return 0
