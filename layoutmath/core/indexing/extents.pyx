"""Where in the tensor a shard lies: as one box, as the table of all ranks' boxes, or as runs."""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from layoutmath.core.checks cimport MAX_AXES
from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.indexing.division cimport PAD, Division, Rule, divide, section_of, share_of
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, dim_of, piece_at, position_for
from layoutmath.core.indexing.runs cimport Run, RunList
from layoutmath.core.indexing.segments cimport Scratch, free_scratch, new_scratch, push_segments
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size
from layoutmath.core.mesh cimport rank_at

from layoutmath.errors import LayoutError


# A range of a dim, which padding extends to `length`.
cdef struct Extent:
    int64_t start, stop, length


cdef inline Extent narrow(Extent whole, Division* division, int64_t piece) noexcept nogil:
    """One piece of an extent, under a cut with one section."""
    cdef int64_t offset = 0, real = whole.stop - whole.start
    cdef int64_t share = share_of(division, piece, &offset) if section_of(division, 0).count else 0
    return Extent(
        whole.start + min(offset, real),
        whole.start + min(offset + share, real),
        division.section.share if division.rule.uneven == PAD else share,
    )


cdef inline void store(int64_t* pair, Extent extent, int64_t n) noexcept nogil:
    """An empty range stands at the end of its dim, as in PyTorch."""
    cdef bint empty = extent.start == extent.stop
    pair[0], pair[1] = n if empty else extent.start, n if empty else extent.stop


cdef int join_runs(const Geometry* geometry, int dim, int64_t n, int64_t position, int64_t* pair) except -1 nogil:
    """The range of a dim whose cuts may leave several runs. They are one range if all are displaced alike."""
    cdef Scratch scratch = new_scratch()
    cdef Extent extent = Extent(0, 0, 0)
    cdef Py_ssize_t i, k
    cdef Run run
    try:
        push_segments(&scratch, geometry, dim, n, position, RunList(0, 0), False, False)
        for i in range(scratch.segment_count):
            for k in range(scratch.segments[i].runs.start, scratch.segments[i].runs.stop):
                run = scratch.runs.at[k]
                if run.x_stride != run.y_stride or (extent.length and run.y - run.x != extent.start):
                    with gil:
                        raise LayoutError(
                            f"rank {rank_at(&geometry.ranks, position)} holds several runs of dim {dim},"
                            " so its shard is not one box; use runs() or pieces()"
                        )
                extent.start = run.y - run.x
                extent.length += run.count * run.length
    finally:
        free_scratch(&scratch)
    extent.stop = extent.start + extent.length
    store(pair, extent, n)
    return 0


cdef int check_not_flat(const Geometry* geometry) except -1 nogil:
    if geometry.flat >= 0:
        with gil:
            raise LayoutError("the layout has flat=, so a shard is a range and not a box; use pieces()")
    return 0


cdef int rank_box(
    const Geometry* geometry, const int64_t* shape, int ndim, int64_t position, int64_t* box
) except -1 nogil:
    """Fill `box` with a (start, stop) pair for each dim."""
    cdef const Dim* cuts
    cdef Division division
    cdef Extent extent
    cdef int dim, level
    check_not_flat(geometry)
    if geometry.tree != NULL:
        memcpy(box, box_at(geometry.tree, position), 2 * ndim * sizeof(int64_t))
        return 0
    for dim in range(ndim):
        cuts, extent = dim_of(geometry, dim), Extent(0, shape[dim], shape[dim])
        if not cuts.plain:
            join_runs(geometry, dim, shape[dim], position, box + 2 * dim)
            continue
        for level in range(cuts.first_group, cuts.stop_group):
            division = divide(&geometry.groups[level].rule, extent.length)
            extent = narrow(extent, &division, piece_at(&geometry.groups[level], position))
        store(box + 2 * dim, extent, shape[dim])
    return 0


# One dim's column of the table of boxes, while it is filled.
cdef struct Column:
    const Geometry* geometry
    int dim
    int64_t n
    int64_t* pairs  # one for each choice of coordinates on the dim's cuts, row-major


cdef int list_pairs(Column* column, int level, Extent whole, int64_t position) except -1 nogil:
    cdef const Dim* cuts = dim_of(column.geometry, column.dim)
    cdef const AxisGroup* group = &column.geometry.groups[level]
    cdef Division division = divide(&group.rule, whole.length)
    cdef Rule rule = group.rule  # a copy, which the stores below are known not to change
    cdef int64_t* pairs = column.pairs
    cdef int64_t turn, piece, n = column.n
    if level == cuts.stop_group:
        column.pairs += 2
        if not cuts.plain:
            return join_runs(column.geometry, column.dim, n, position, pairs)
        store(pairs, whole, n)
    elif not cuts.plain:
        for piece in range(group.size):
            list_pairs(column, level + 1, whole, position + position_for(group, piece))
    elif level + 1 < cuts.stop_group:
        for piece in range(group.size):
            list_pairs(column, level + 1, narrow(whole, &division, piece % rule.pieces), 0)
    else:
        division.rule = &rule
        for piece in range(rule.pieces):
            store(pairs + 2 * piece, narrow(whole, &division, piece), n)
        for turn in range(1, group.size // rule.pieces):
            memcpy(pairs + 2 * turn * rule.pieces, pairs, 2 * rule.pieces * sizeof(int64_t))
        column.pairs += 2 * group.size
    return 0


# A mesh axis, with the words that one step along it advances in a column's pairs and in the table.
cdef struct Sweep:
    int64_t count, source_step, target_step


cdef void spread(int64_t* target, const int64_t* source, const Sweep* sweeps, int count) noexcept nogil:
    cdef Sweep sweep = sweeps[0]
    cdef int64_t i
    if count > 1:
        for i in range(sweep.count):
            spread(target + i * sweep.target_step, source + i * sweep.source_step, sweeps + 1, count - 1)
        return
    for i in range(sweep.count):
        memcpy(target + i * sweep.target_step, source + i * sweep.source_step, 2 * sizeof(int64_t))


cdef int fill_column(Column column, int ndim, int64_t* boxes) except -1 nogil:
    """Work out each distinct range once, then copy it to every rank that has it."""
    cdef const Dim* cuts = dim_of(column.geometry, column.dim)
    cdef const AxisGroup* group
    cdef const int64_t* pairs = column.pairs
    cdef Sweep sweeps[MAX_AXES + 1]
    cdef int64_t step = 2
    cdef int level, i, k, count = 1
    cdef bint ours
    list_pairs(&column, cuts.first_group, Extent(0, column.n, column.n), 0)
    sweeps[0] = Sweep(1, 0, 2 * ndim * column.geometry.ranks.size)
    for level in range(column.geometry.group_count - 1, -1, -1):
        group, ours = &column.geometry.groups[level], cuts.first_group <= level < cuts.stop_group
        for i in range(group.axis_count - 1, -1, -1):
            k = count
            while sweeps[k - 1].target_step < 2 * ndim * group.axes[i].stride:
                sweeps[k] = sweeps[k - 1]
                k -= 1
            sweeps[k] = Sweep(group.axes[i].size, step if ours else 0, 2 * ndim * group.axes[i].stride)
            step *= group.axes[i].size if ours else 1
            count += 1
    spread(boxes + 2 * column.dim, pairs, sweeps, count)
    return 0


cdef int all_boxes(const Geometry* geometry, const int64_t* shape, int ndim, int64_t* boxes) except -1 nogil:
    """Fill `boxes`, which is (ranks, ndim, 2)."""
    cdef int64_t* pairs
    cdef int dim
    check_not_flat(geometry)
    if geometry.tree != NULL or ndim == 0:
        if ndim:
            memcpy(boxes, geometry.tree.boxes, geometry.ranks.size * 2 * ndim * sizeof(int64_t))
        return 0
    pairs = <int64_t*>malloc(geometry.ranks.size * 2 * sizeof(int64_t))
    if pairs == NULL:
        with gil:
            raise MemoryError
    try:
        for dim in range(ndim):
            fill_column(Column(geometry, dim, shape[dim], pairs), ndim, boxes)
    finally:
        free(pairs)
    return 0


cdef list rank_runs(const Geometry* geometry, int dim, int64_t n, int64_t position):
    """A dim's (start, stop) runs in storage order, neighbours merged."""
    cdef Scratch scratch = new_scratch()
    cdef list blocks = [], runs = []
    cdef const int64_t* pair
    cdef Py_ssize_t i, k
    cdef int64_t block
    cdef Run run
    if geometry.tree != NULL:
        pair = box_at(geometry.tree, position) + 2 * dim
        return [(pair[0], pair[1])] if pair[0] < pair[1] else []
    try:
        push_segments(&scratch, geometry, dim, n, position, RunList(0, 0), False, False)
        for i in range(scratch.segment_count):
            for k in range(scratch.segments[i].runs.start, scratch.segments[i].runs.stop):
                run = scratch.runs.at[k]
                if len(blocks) + run.count > MAX_ITEMS:
                    refuse_size()
                for block in range(run.count):
                    blocks.append((run.x + block * run.x_stride, run.y + block * run.y_stride, run.length))
    finally:
        free_scratch(&scratch)
    blocks.sort()
    previous_stop = None
    for _, start, length in blocks:
        stop = start + length
        if start == previous_stop:
            start, _ = runs.pop()
        runs.append((start, stop))
        previous_stop = stop
    return runs
