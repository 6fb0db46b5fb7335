"""The ranks that hold the same shard, by construction: the same piece of every cut, or an equal explicit box."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp

from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.indexing.division cimport Division, Section, divide, piece_length, section_of
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, coordinate_at, dim_of, piece_at, position_for
from layoutmath.core.indexing.rank_sets cimport RankSet, add_digit, member, start_set
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef int64_t add_group(RankSet* ranks, int index, int64_t n, int64_t position) noexcept:
    """Add the coordinates that get the same piece of a length `n` as `position` does. Returns the piece's length."""
    cdef const AxisGroup* group = &ranks.geometry.groups[index]
    cdef Division division = divide(&group.rule, n)
    cdef const Section* section
    cdef int64_t piece = piece_at(group, position), start = 0, stop = group.rule.pieces
    cdef int i
    if group.partial:
        ranks.origin += position_for(group, coordinate_at(group, position))
        return piece_length(&division, piece)
    for i in range(group.rule.sections):
        section = section_of(&division, i)
        if section.count:
            start = max(start, piece - piece % section.repeat)
            stop = min(stop, piece - piece % section.repeat + section.repeat)
    if n == 0:
        start, stop = piece, piece + 1
    ranks.origin += position_for(group, start)
    add_digit(ranks, index, group.rule.pieces, group.size // group.rule.pieces)
    add_digit(ranks, index, 1, stop - start)
    return piece_length(&division, piece)


cdef list replica_positions(const Geometry* geometry, const int64_t* shape, int ndim, int64_t position):
    cdef RankSet ranks
    cdef const Dim* cuts
    cdef int64_t i, n, size = 1
    cdef int dim, index
    if geometry.tree != NULL and geometry.partial:
        return [position]
    if geometry.tree != NULL:
        return [
            i for i in range(geometry.ranks.size)
            if memcmp(box_at(geometry.tree, i), box_at(geometry.tree, position), 2 * ndim * sizeof(int64_t)) == 0
        ]
    start_set(&ranks, geometry, 0)
    for dim in range(ndim):
        cuts, n = dim_of(geometry, dim), shape[dim]
        for index in range(cuts.first_group, cuts.stop_group):
            n = add_group(&ranks, index, n, position)
        size *= n if geometry.flat >= 0 else 1
    if geometry.flat >= 0:
        add_group(&ranks, geometry.flat, size, position)
    for index in range(geometry.group_count):
        if geometry.groups[index].cut == NULL:
            add_group(&ranks, index, 0, position)
    if ranks.size > MAX_ITEMS:
        refuse_size()
    return [member(&ranks, i) for i in range(ranks.size)]
