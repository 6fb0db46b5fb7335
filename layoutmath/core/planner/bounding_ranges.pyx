"""Bound the cells that a box meets, without visiting them.

A shard with many holders may fall into many pieces, of which one holder sends few. From these bounds, `dealing` can
name just the cells that it serves. They exist where the order of the pieces is the order of the elements.
"""

from libc.stdint cimport int64_t

from layoutmath.core.planner.tiles cimport Cell, visit_touched_cells
from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.division cimport PLAIN, SIZES
from layoutmath.core.indexing.geometry cimport Dim, Geometry, piece_at
from layoutmath.core.indexing.runs cimport Run, interval, push_run


cdef int note_position(void* context, const Cell* cell) except -1 nogil:
    (<int64_t*>context)[0] = cell.position
    return 0


cdef int64_t corner_position(Walk walk, const Span* box, bint last) except -1 nogil:
    """The first holder of a box's first element, or of its last."""
    cdef Span point[MAX_DIMS]
    cdef Py_ssize_t top = walk.scratch.runs.size
    cdef int64_t position = 0
    cdef Run run
    cdef int dim
    for dim in range(walk.ndim):
        run = walk.scratch.runs.at[box[dim].start]
        push_run(&walk.scratch.runs, interval(0, run.y + run.length - 1 if last else run.y, 1))
        point[dim] = Span(top + dim, top + dim + 1)
    walk.visit, walk.context = note_position, &position
    visit_touched_cells(&walk, point)
    walk.scratch.runs.size = top
    return position


cdef int64_t pieces_between(const Geometry* geometry, int first_slot, int stop_slot, const Reach* reach) noexcept nogil:
    """How many of the pieces that these cuts make lie from the first corner's to the last's, both included."""
    cdef int64_t distance = 0
    cdef int i
    for i in range(first_slot, stop_slot):
        distance *= geometry.slots[i].rule.pieces
        distance += piece_at(&geometry.slots[i], reach.last) - piece_at(&geometry.slots[i], reach.first)
    return distance + 1


cdef bint find_reach(const Walk* walk, const Span* wanted, Reach* reach) except -1 nogil:
    """Fill `reach`, unless the wanted indices are not one box or the layout's pieces are not in order."""
    cdef const Geometry* geometry = walk.geometry
    cdef const Run* runs = walk.scratch.runs.at
    cdef const Dim* cuts
    cdef int64_t elements = 1
    cdef int dim, flat = geometry.flat
    if geometry.tree != NULL or geometry.repeats:
        return False
    if flat >= 0 and geometry.slots[flat].rule.kind not in (PLAIN, SIZES):
        return False
    for dim in range(walk.ndim):
        if dim < geometry.ndim and not geometry.dims[dim].plain:
            return False
        if wanted[dim].stop - wanted[dim].start > 1 or runs[wanted[dim].start].count > 1:
            return False
        elements *= runs[wanted[dim].start].length
    reach.geometry, reach.cells = geometry, 1
    reach.first, reach.last = corner_position(walk[0], wanted, False), corner_position(walk[0], wanted, True)
    for dim in range(geometry.ndim):
        cuts = &geometry.dims[dim]
        reach.cells *= pieces_between(geometry, cuts.first_slot, cuts.stop_slot, reach)
    if flat >= 0 and reach.cells > 1:
        reach.cells *= geometry.slots[flat].rule.pieces
    elif flat >= 0:
        reach.cells = pieces_between(geometry, flat, flat + 1, reach)
    reach.cells = min(reach.cells, elements)
    return True
