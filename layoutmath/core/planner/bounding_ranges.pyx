"""Bound the tiles that a box meets, without visiting them.

A shard with many replicas may fall into many pieces, of which one replica sends few. From these bounds, sender
selection can name just the tiles that it serves. They exist where the pieces are in the order of the elements.
"""

from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS
from layoutmath.core.indexing.division cimport PLAIN, SIZES
from layoutmath.core.indexing.geometry cimport Dim, Geometry, piece_at
from layoutmath.core.indexing.runs cimport Run, interval, push_run
from layoutmath.core.planner.tiles cimport Tile, visit_touched_tiles


cdef int note_position(void* context, const Tile* tile) except -1 nogil:
    (<int64_t*>context)[0] = tile.position
    return 0


cdef int64_t corner_position(Walk walk, const RunList* box, bint last) except -1 nogil:
    """The first replica of a box's first element, or of its last."""
    cdef RunList point[MAX_DIMS]
    cdef Py_ssize_t top = walk.scratch.runs.size
    cdef int64_t position = 0
    cdef Run run
    cdef int dim
    for dim in range(walk.ndim):
        run = walk.scratch.runs.at[box[dim].start]
        push_run(&walk.scratch.runs, interval(0, run.y + run.length - 1 if last else run.y, 1))
        point[dim] = RunList(top + dim, top + dim + 1)
    walk.visit, walk.context = note_position, &position
    visit_touched_tiles(&walk, point)
    walk.scratch.runs.size = top
    return position


cdef int64_t pieces_between(
    const Geometry* geometry, int first_group, int stop_group, const Bounds* bounds
) noexcept nogil:
    """How many of the pieces that these cuts make lie from the first corner's to the last's, both included."""
    cdef int64_t distance = 0
    cdef int i
    for i in range(first_group, stop_group):
        distance *= geometry.groups[i].rule.pieces
        distance += piece_at(&geometry.groups[i], bounds.last) - piece_at(&geometry.groups[i], bounds.first)
    return distance + 1


cdef bint find_bounds(const Walk* walk, const RunList* wanted, Bounds* bounds) except -1 nogil:
    """Fill `bounds`, unless the wanted indices are not one box or the layout's pieces are not in order."""
    cdef const Geometry* geometry = walk.geometry
    cdef const Run* runs = walk.scratch.runs.at
    cdef const Dim* cuts
    cdef int64_t elements = 1
    cdef int dim, flat = geometry.flat
    if geometry.tree != NULL or geometry.repeats or geometry.halos:
        return False
    if flat >= 0 and geometry.groups[flat].rule.kind not in (PLAIN, SIZES):
        return False
    if flat >= 0 and geometry.groups[flat].rule.zigzag:
        return False
    for dim in range(walk.ndim):
        if dim < geometry.ndim and not geometry.dims[dim].plain:
            return False
        if wanted[dim].stop - wanted[dim].start > 1 or runs[wanted[dim].start].count > 1:
            return False
        elements *= runs[wanted[dim].start].length
    bounds.geometry, bounds.origin, bounds.tiles = geometry, walk.origin, 1
    bounds.first, bounds.last = corner_position(walk[0], wanted, False), corner_position(walk[0], wanted, True)
    for dim in range(geometry.ndim):
        cuts = &geometry.dims[dim]
        bounds.tiles *= pieces_between(geometry, cuts.first_group, cuts.stop_group, bounds)
    if flat >= 0 and bounds.tiles > 1:
        bounds.tiles *= geometry.groups[flat].rule.pieces
    elif flat >= 0:
        bounds.tiles = pieces_between(geometry, flat, flat + 1, bounds)
    bounds.tiles = min(bounds.tiles, elements)
    return True
