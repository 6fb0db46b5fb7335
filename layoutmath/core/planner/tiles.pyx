"""Every layout, whatever its options, tiles a tensor with cells that each have one set of holders.

The planner sees nothing else. It asks one layout for a rank's own cells, and the other for the cells that touch them.
"""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.indexing.box_index cimport Node, Tree, box_at
from layoutmath.core.indexing.division cimport Division, Section, divide, held_before, section_of, share_of, stretch_at
from layoutmath.core.indexing.geometry cimport Dim, Slot, dim_of, piece_at, position_for
from layoutmath.core.indexing.runs cimport X, Y, interval, next_in_span, push_run
from layoutmath.core.indexing.segments cimport Strand, own_strands, touched_strands
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef struct Progress:
    const Walk* walk
    int64_t own  # a position, or -1
    Cell cell
    Span wanted[MAX_DIMS]
    Py_ssize_t strands[MAX_DIMS + 1]  # where each dim's strands start in the scratch
    int64_t strides[MAX_DIMS]  # of the block, for a flat layout


cdef int visit_stretch(
    Progress* progress, Division* division, int index, int64_t turn, int64_t piece, int64_t* stop
) except -1 nogil:
    """Visit what a piece of the flat cut takes from one occurrence of a section, as at most 2 * ndim - 1 windows."""
    cdef Cell* cell = &progress.cell
    cdef const Slot* slot = &cell.geometry.slots[cell.geometry.flat]
    cdef int64_t earlier = held_before(division, piece, index)
    cdef const Section* section = section_of(division, index)
    cdef int64_t position = cell.position, copies = cell.copies, at, step, count
    cdef int64_t share = share_of(division, piece, &at)
    cdef int dim
    at += section.start + turn * section.length
    stop[0] = at + share
    cell.shift = earlier + turn * share - at
    cell.position += position_for(slot, piece - piece % section.repeat)
    cell.copies *= section.repeat
    cell.repeat[cell.geometry.flat] = section.repeat
    while at < stop[0]:
        step = 0  # until the outermost dim along which whole steps fit
        for dim in range(progress.walk.ndim):
            cell.start[dim] = at // progress.strides[dim] % cell.lengths[dim]
            count = 1
            if step:
                count = cell.lengths[dim]
            elif at % progress.strides[dim] == 0 and progress.strides[dim] <= stop[0] - at:
                count = min((stop[0] - at) // progress.strides[dim], cell.lengths[dim] - cell.start[dim])
                step = count * progress.strides[dim]
            cell.stop[dim] = cell.start[dim] + count
        progress.walk.visit(progress.walk.context, cell)
        at += max(step, 1)
    cell.position, cell.copies = position, copies
    return 0


cdef int64_t next_wanted(const Progress* progress, int64_t at, int dim) noexcept nogil:
    """The least offset from `at` on, in the block's dims from `dim` on, whose every index is wanted; or INT64_MAX."""
    if dim == progress.walk.ndim:
        return 0 if at == 0 else INT64_MAX
    cdef int64_t stride = progress.strides[dim], index = at // stride, inner
    cdef int64_t found = next_in_span(&progress.walk.scratch.runs, progress.wanted[dim], X, index)
    if found == index:
        inner = next_wanted(progress, at % stride, dim + 1)
        if inner != INT64_MAX:
            return index * stride + inner
        found = next_in_span(&progress.walk.scratch.runs, progress.wanted[dim], X, index + 1)
    return INT64_MAX if found == INT64_MAX else found * stride + next_wanted(progress, 0, dim + 1)


cdef int visit_flat(Progress* progress) except -1 nogil:
    cdef const Slot* slot = &progress.cell.geometry.slots[progress.cell.geometry.flat]
    cdef const Section* section
    cdef int64_t size = 1, at = 0, turn, offset
    cdef int dim, index
    for dim in range(progress.walk.ndim - 1, -1, -1):
        progress.strides[dim] = size
        size *= progress.cell.lengths[dim]
    cdef Division division = divide(&slot.rule, size)
    for index in range(slot.rule.sections):
        section = section_of(&division, index)
        if section.count > MAX_ITEMS:
            refuse_size()
        if progress.own >= 0:
            for turn in range(section.count):
                visit_stretch(progress, &division, index, turn, piece_at(slot, progress.own), &at)
            continue
        at = next_wanted(progress, at, 0) if at < size else INT64_MAX
        while at < section.start + section.count * section.length:
            turn, offset = (at - section.start) // section.length, (at - section.start) % section.length
            visit_stretch(progress, &division, index, turn, stretch_at(&division, offset) * section.repeat, &at)
            at = next_wanted(progress, at, 0)
    return 0


cdef int combine(Progress* progress, int dim, int64_t position, int64_t copies) except -1 nogil:
    """Visit each choice of one strand for every dim from `dim` on."""
    cdef Cell* cell = &progress.cell
    cdef const Scratch* scratch = progress.walk.scratch
    cdef const Dim* cuts = dim_of(cell.geometry, dim)
    cdef const Strand* strand
    cdef int64_t repeats
    cdef Py_ssize_t i
    cdef int level
    if dim == progress.walk.ndim:
        cell.position, cell.copies = position, copies
        return visit_flat(progress) if cell.geometry.flat >= 0 else progress.walk.visit(progress.walk.context, cell)
    for i in range(progress.strands[dim], progress.strands[dim + 1]):
        strand, repeats = &scratch.strands[i], 1
        cell.runs[dim], cell.lengths[dim], progress.wanted[dim] = strand.runs, strand.length, strand.wanted
        if cell.geometry.repeats:
            for level in range(cuts.first_slot, cuts.stop_slot):
                cell.repeat[level] = scratch.repeats.at[strand.repeats + level - cuts.first_slot]
                repeats *= cell.repeat[level]
        combine(progress, dim + 1, position + strand.position, copies * repeats)
    return 0


cdef int visit_cuts(Progress* progress, const Span* wanted) except -1 nogil:
    cdef const Walk* walk = progress.walk
    cdef int64_t cells = 1
    cdef int dim
    progress.strands[0] = walk.scratch.strand_count
    for dim in range(walk.ndim):
        if progress.own >= 0:
            own_strands(walk.scratch, walk.geometry, dim, walk.shape[dim], progress.own)
        else:
            touched_strands(walk.scratch, walk.geometry, dim, walk.shape[dim], wanted[dim])
        progress.strands[dim + 1] = walk.scratch.strand_count
        cells = min(cells * (progress.strands[dim + 1] - progress.strands[dim]), MAX_ITEMS + 1)
    if cells > MAX_ITEMS:
        refuse_size()
    progress.cell.holders = NULL
    return combine(progress, 0, 0, walk.geometry.copies) if cells else 0


cdef int visit_leaves(Progress* progress, const Span* wanted, Py_ssize_t index) except -1 nogil:
    """Visit the wanted leaves under a node of explicit boxes. The cell's window is the node's region."""
    cdef const Walk* walk = progress.walk
    cdef const Tree* tree = walk.geometry.tree
    cdef Cell* cell = &progress.cell
    cdef Node node = tree.nodes[index]
    cdef Py_ssize_t top = walk.scratch.runs.size
    cdef int64_t start, stop
    cdef int dim = node.dim
    if dim < 0:
        cell.holders = tree.holders.at + node.at
        cell.position, cell.copies = cell.holders[0], node.other
        for dim in range(walk.ndim):
            push_run(&walk.scratch.runs, interval(cell.start[dim], cell.start[dim], cell.stop[dim] - cell.start[dim]))
            cell.runs[dim] = Span(top + dim, top + dim + 1)
        walk.visit(walk.context, cell)
        walk.scratch.runs.size = top
        return 0
    start, stop = cell.start[dim], cell.stop[dim]
    if next_in_span(&walk.scratch.runs, wanted[dim], Y, start) < node.at:
        cell.stop[dim] = node.at
        visit_leaves(progress, wanted, index + 1)
        cell.stop[dim] = stop
    if next_in_span(&walk.scratch.runs, wanted[dim], Y, node.at) < stop:
        cell.start[dim] = node.at
        visit_leaves(progress, wanted, node.other)
        cell.start[dim] = start
    return 0


cdef int visit_table(Progress* progress, const Span* wanted) except -1 nogil:
    cdef const Walk* walk = progress.walk
    cdef const int64_t* box
    cdef int dim
    if progress.own >= 0:
        box, wanted = box_at(walk.geometry.tree, progress.own), progress.wanted
        for dim in range(walk.ndim):
            if box[2 * dim] == box[2 * dim + 1]:
                return 0
            progress.wanted[dim] = Span(walk.scratch.runs.size, walk.scratch.runs.size + 1)
            push_run(&walk.scratch.runs, interval(0, box[2 * dim], box[2 * dim + 1] - box[2 * dim]))
    for dim in range(walk.ndim):
        progress.cell.start[dim], progress.cell.stop[dim] = 0, walk.shape[dim]
    return visit_leaves(progress, wanted, 0)


cdef int visit_cells(const Walk* walk, int64_t own, const Span* wanted) except -1 nogil:
    cdef Scratch* scratch = walk.scratch
    cdef Py_ssize_t runs = scratch.runs.size, repeats = scratch.repeats.size, strands = scratch.strand_count
    cdef Progress progress
    progress.walk, progress.own, progress.cell.geometry = walk, own, walk.geometry
    if walk.geometry.tree == NULL:
        visit_cuts(&progress, wanted)
    else:
        visit_table(&progress, wanted)
    scratch.runs.size, scratch.repeats.size, scratch.strand_count = runs, repeats, strands
    return 0


cdef int visit_own_cells(const Walk* walk, int64_t position) except -1 nogil:
    """The cells that the rank at this position holds. A flat layout's window may hold only padding."""
    return visit_cells(walk, position, NULL)


cdef int visit_touched_cells(const Walk* walk, const Span* wanted) except -1 nogil:
    """The cells that meet the product of these ys, none of whose lists is empty. A window may miss it."""
    return visit_cells(walk, -1, wanted)
