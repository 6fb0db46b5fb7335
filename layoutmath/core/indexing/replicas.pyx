"""The ranks that hold the same shard, by construction: the same piece of every cut, or an equal explicit box."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp

from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.indexing.division cimport Division, Section, divide, piece_length, section_of
from layoutmath.core.indexing.geometry cimport Dim, Slot, dim_of, piece_at, position_for
from layoutmath.core.indexing.rank_sets cimport Group, add_digit, member, start_group
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef int64_t add_slot(Group* group, int index, int64_t n, int64_t position) noexcept:
    """Add the coordinates that get the same piece of a length `n` as `position` does. Returns the piece's length."""
    cdef const Slot* slot = &group.geometry.slots[index]
    cdef Division division = divide(&slot.rule, n)
    cdef const Section* section
    cdef int64_t piece = piece_at(slot, position), start = 0, stop = slot.rule.pieces
    cdef int i
    for i in range(slot.rule.sections):
        section = section_of(&division, i)
        if section.count:
            start = max(start, piece - piece % section.repeat)
            stop = min(stop, piece - piece % section.repeat + section.repeat)
    if n == 0:
        start, stop = piece, piece + 1
    group.origin += position_for(slot, start)
    add_digit(group, index, slot.rule.pieces, slot.size // slot.rule.pieces)
    add_digit(group, index, 1, stop - start)
    return piece_length(&division, piece)


cdef list copy_positions(const Geometry* geometry, const int64_t* shape, int ndim, int64_t position):
    cdef Group group
    cdef const Dim* cuts
    cdef int64_t i, n, size = 1
    cdef int dim, index
    if geometry.tree != NULL:
        return [
            i for i in range(geometry.ranks.size)
            if memcmp(box_at(geometry.tree, i), box_at(geometry.tree, position), 2 * ndim * sizeof(int64_t)) == 0
        ]
    start_group(&group, geometry, 0)
    for dim in range(ndim):
        cuts, n = dim_of(geometry, dim), shape[dim]
        for index in range(cuts.first_slot, cuts.stop_slot):
            n = add_slot(&group, index, n, position)
        size *= n if geometry.flat >= 0 else 1
    if geometry.flat >= 0:
        add_slot(&group, geometry.flat, size, position)
    add_slot(&group, geometry.slot_count - 1, 0, position)
    if group.size > MAX_ITEMS:
        refuse_size()
    return [member(&group, i) for i in range(group.size)]
