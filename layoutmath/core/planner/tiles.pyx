"""Every layout, whatever its options, covers a tensor with tiles: elements that the same ranks store.

The planner sees nothing else. It asks one layout for a rank's own tiles, and the other for the tiles that touch them.
Tiles overlap only through ghost cells.
"""

from libc.stdint cimport int64_t

from layoutmath.core.indexing.box_index cimport Node, Tree, box_at
from layoutmath.core.indexing.flat_windows cimport Window, visit_windows
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, dim_of, position_for
from layoutmath.core.indexing.rank_sets cimport add_digit, start_set
from layoutmath.core.indexing.runs cimport X, Y, Runs, interval, match, next_in_list, push_run
from layoutmath.core.indexing.segments cimport Segment, push_segments
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef struct Traversal:
    const Walk* walk
    int64_t own  # a position, or -1
    Tile tile
    Py_ssize_t segments[MAX_DIMS + 1]  # where each dim's segments start in the scratch
    RunList block[MAX_DIMS]  # the runs, wanted runs and lengths of the segments in hand
    RunList wanted[MAX_DIMS]
    int64_t lengths[MAX_DIMS]
    int64_t start[MAX_DIMS]  # explicit boxes only: the region of the node in hand
    int64_t stop[MAX_DIMS]


cdef void add_duplicate_digits(RankSet* ranks, const Tile* tile, bint partial) noexcept nogil:
    """Add the digits in which the ranks that store a tile differ: those of its terms, or those of its replicas."""
    cdef const AxisGroup* group
    cdef int i
    for i in range(tile.geometry.group_count):
        group = &tile.geometry.groups[i]
        if group.partial == partial:
            if group.size > group.rule.pieces:
                add_digit(ranks, i, group.rule.pieces, group.size // group.rule.pieces)
            add_digit(ranks, i, 1, repeat_in(tile, i))


cdef void terms_of(RankSet* ranks, const Tile* tile) noexcept nogil:
    """The first replica of each term of a tile. A layout without partial values has one term."""
    start_set(ranks, tile.geometry, tile.position)
    if tile.geometry.partial and tile.listed != NULL:
        ranks.listed, ranks.size = tile.listed, tile.listed_count
    elif tile.geometry.partial:
        add_duplicate_digits(ranks, tile, True)


cdef void replicas_of(RankSet* ranks, const Tile* tile, int64_t first) noexcept nogil:
    """The replicas of one term of a tile, given the first of them."""
    start_set(ranks, tile.geometry, first)
    if tile.listed == NULL:
        add_duplicate_digits(ranks, tile, False)
    elif not tile.geometry.partial:
        ranks.listed, ranks.size = tile.listed, tile.listed_count


cdef int visit_window(void* context, const Window* window) except -1 nogil:
    """Visit the part of the block in hand that lies in a window of the flat cut."""
    cdef Traversal* traversal = <Traversal*>context
    cdef Tile* tile = &traversal.tile
    cdef Runs* runs = &traversal.walk.scratch.runs
    cdef const AxisGroup* cut = &tile.geometry.groups[tile.geometry.flat]
    cdef int64_t position = tile.position, replica_count = tile.replica_count
    cdef int dim
    for dim in range(traversal.walk.ndim):
        match(runs, &tile.runs[dim], runs, window.runs[dim], traversal.block[dim], X)
        if tile.runs[dim].start == tile.runs[dim].stop:
            return 0
        tile.strides[dim] = window.strides[dim]
    tile.shift, tile.repeat[tile.geometry.flat] = window.shift, window.repeat
    tile.position += position_for(cut, window.piece)
    if not cut.partial:
        tile.replica_count *= window.repeat
    traversal.walk.visit(traversal.walk.context, tile)
    tile.position, tile.replica_count = position, replica_count
    return 0


cdef int visit_block(Traversal* traversal) except -1 nogil:
    cdef const Walk* walk = traversal.walk
    cdef Tile* tile = &traversal.tile
    cdef int64_t stride = 1
    cdef int dim
    if tile.geometry.flat >= 0:
        return visit_windows(
            &walk.scratch.runs, &tile.geometry.groups[tile.geometry.flat], traversal.lengths, walk.ndim,
            traversal.own, traversal.wanted, visit_window, traversal,
        )
    for dim in range(walk.ndim - 1, -1, -1):
        tile.runs[dim], tile.strides[dim] = traversal.block[dim], stride
        stride *= traversal.lengths[dim]
    return walk.visit(walk.context, tile)


cdef int combine(Traversal* traversal, int dim, int64_t position, int64_t replica_count) except -1 nogil:
    """Visit each choice of one segment for every dim from `dim` on."""
    cdef Tile* tile = &traversal.tile
    cdef const Scratch* scratch = traversal.walk.scratch
    cdef const Dim* cuts = dim_of(tile.geometry, dim)
    cdef const Segment* segment
    cdef int64_t repeats
    cdef Py_ssize_t i
    cdef int level
    if dim == traversal.walk.ndim:
        tile.position, tile.replica_count = position, replica_count
        return visit_block(traversal)
    for i in range(traversal.segments[dim], traversal.segments[dim + 1]):
        segment, repeats = &scratch.segments[i], 1
        traversal.block[dim], traversal.wanted[dim] = segment.runs, segment.wanted
        traversal.lengths[dim] = segment.length
        if dim == traversal.walk.series_dim:
            tile.series = segment.series
        if tile.geometry.repeats:
            for level in range(cuts.first_group, cuts.stop_group):
                tile.repeat[level] = scratch.repeats.at[segment.repeats + level - cuts.first_group]
                if not tile.geometry.groups[level].partial:
                    repeats *= tile.repeat[level]
        combine(traversal, dim + 1, position + segment.position, replica_count * repeats)
    return 0


cdef inline bint counts_ghosts(const Walk* walk, int dim) noexcept nogil:
    """Ghost cells that are replicas are written and never read. Those that are partial values are only read."""
    cdef const AxisGroup* halo = dim_of(walk.geometry, dim).halo
    return halo != NULL and halo.partial != walk.is_written


cdef int visit_cuts(Traversal* traversal, const RunList* wanted) except -1 nogil:
    cdef const Walk* walk = traversal.walk
    cdef int64_t tiles = 1
    cdef int dim
    traversal.segments[0] = walk.scratch.segment_count
    for dim in range(walk.ndim):
        push_segments(
            walk.scratch, walk.geometry, dim, walk.shape[dim], traversal.own,
            RunList(0, 0) if wanted == NULL else wanted[dim], counts_ghosts(walk, dim), dim == walk.series_dim,
        )
        traversal.segments[dim + 1] = walk.scratch.segment_count
        tiles = min(tiles * (traversal.segments[dim + 1] - traversal.segments[dim]), MAX_ITEMS + 1)
    if tiles > MAX_ITEMS:
        refuse_size()
    traversal.tile.listed, traversal.tile.shift = NULL, 0
    return combine(traversal, 0, walk.origin, walk.geometry.replica_count) if tiles else 0


cdef int visit_leaves(Traversal* traversal, const RunList* wanted, Py_ssize_t index) except -1 nogil:
    """Visit the wanted leaves under a node of explicit boxes."""
    cdef const Walk* walk = traversal.walk
    cdef const Tree* tree = walk.geometry.tree
    cdef Tile* tile = &traversal.tile
    cdef Node node = tree.nodes[index]
    cdef Py_ssize_t top = walk.scratch.runs.size
    cdef int64_t start, stop
    cdef int dim = node.dim
    if dim < 0:
        tile.listed, tile.listed_count = tree.replicas.at + node.at, node.other
        tile.position = tile.listed[0]
        tile.replica_count = 1 if walk.geometry.partial else tile.listed_count
        for dim in range(walk.ndim):
            start, stop = traversal.start[dim], traversal.stop[dim]
            push_run(&walk.scratch.runs, interval(start, start, stop - start))
            tile.runs[dim] = RunList(top + dim, top + dim + 1)
        walk.visit(walk.context, tile)
        walk.scratch.runs.size = top
        return 0
    start, stop = traversal.start[dim], traversal.stop[dim]
    if next_in_list(&walk.scratch.runs, wanted[dim], Y, start) < node.at:
        traversal.stop[dim] = node.at
        visit_leaves(traversal, wanted, index + 1)
        traversal.stop[dim] = stop
    if next_in_list(&walk.scratch.runs, wanted[dim], Y, node.at) < stop:
        traversal.start[dim] = node.at
        visit_leaves(traversal, wanted, node.other)
        traversal.start[dim] = start
    return 0


cdef int visit_table(Traversal* traversal, const RunList* wanted) except -1 nogil:
    cdef const Walk* walk = traversal.walk
    cdef const int64_t* box
    cdef int dim
    if traversal.own >= 0:
        box, wanted = box_at(walk.geometry.tree, traversal.own), traversal.wanted
        for dim in range(walk.ndim):
            if box[2 * dim] == box[2 * dim + 1]:
                return 0
            traversal.wanted[dim] = RunList(walk.scratch.runs.size, walk.scratch.runs.size + 1)
            push_run(&walk.scratch.runs, interval(0, box[2 * dim], box[2 * dim + 1] - box[2 * dim]))
    for dim in range(walk.ndim):
        traversal.start[dim], traversal.stop[dim] = 0, walk.shape[dim]
    return visit_leaves(traversal, wanted, 0)


cdef int visit_tiles(const Walk* walk, int64_t own, const RunList* wanted) except -1 nogil:
    cdef Scratch* scratch = walk.scratch
    cdef Py_ssize_t runs = scratch.runs.size, repeats = scratch.repeats.size, segments = scratch.segment_count
    cdef Traversal traversal
    traversal.walk, traversal.own, traversal.tile.geometry = walk, own, walk.geometry
    traversal.tile.origin, traversal.tile.series.count = walk.origin, 1
    if walk.geometry.tree == NULL:
        visit_cuts(&traversal, wanted)
    else:
        visit_table(&traversal, wanted)
    scratch.runs.size, scratch.repeats.size, scratch.segment_count = runs, repeats, segments
    return 0


cdef int visit_own_tiles(const Walk* walk, int64_t position) except -1 nogil:
    """The tiles that the rank at this position holds."""
    return visit_tiles(walk, position, NULL)


cdef int visit_touched_tiles(const Walk* walk, const RunList* wanted) except -1 nogil:
    """The tiles that meet the product of these ys, none of whose lists is empty; and perhaps a few others."""
    return visit_tiles(walk, -1, wanted)
