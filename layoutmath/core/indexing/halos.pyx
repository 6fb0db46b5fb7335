"""Follow or invert the cuts of a dim that has ghost cells.

Its pieces are ranges, in order. So the pieces whose frames meet a range are those that meet the range widened by the
halo, and a binary search finds them. A piece without elements has a frame too, around the place where it would start.
"""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.checks cimport floor_div
from layoutmath.core.indexing.division cimport Division, Rule, divide, section_of, stretch_start
from layoutmath.core.indexing.geometry cimport AxisGroup, piece_at, position_for
from layoutmath.core.indexing.runs cimport Run, interval, push_run
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, refuse_size


cdef struct Range:
    int64_t start, stop


cdef struct FrameSearch:
    Runs* runs
    const Geometry* geometry
    const Dim* cuts
    int64_t n, own
    int64_t before, after  # the ghost cells that count
    Range near[2]  # a piece is wanted if it starts before one of these stops, and stops after it starts; ascending
    VisitFrame visit
    void* context


cdef int visit_piece(const FrameSearch* search, Range piece, int64_t position) except -1 nogil:
    """Pair the frame's places with the tensor's indices: one run for each time that it wraps round the tensor."""
    cdef const Rule* rule = &search.cuts.halo.rule
    cdef int64_t n = search.n, origin = piece.start - rule.before
    cdef Range filled = Range(piece.start - search.before, piece.stop + search.after)
    cdef Py_ssize_t top = search.runs.size
    cdef int64_t at, length, index
    if not rule.periodic:
        filled = Range(max(filled.start, 0), min(filled.stop, n))
    if (filled.stop - filled.start) // n > MAX_ITEMS:
        refuse_size()
    at = filled.start
    while at < filled.stop:
        index = at - floor_div(at, n) * n
        length = min(filled.stop - at, n - index)
        push_run(search.runs, interval(at - origin, index, length))
        at += length
    if search.runs.size == top:
        return 0
    cdef Frame frame = Frame(RunList(top, search.runs.size), piece.stop + rule.after - origin, position)
    return search.visit(search.context, &frame)


cdef inline Range range_of(const Division* division, Range whole, int64_t piece) noexcept nogil:
    return Range(whole.start + stretch_start(division, piece), whole.start + stretch_start(division, piece + 1))


cdef int64_t first_piece_past(const Division* division, Range whole, int64_t index) noexcept nogil:
    """The first piece that stops after `index`, or the number of pieces."""
    cdef int64_t low = 0, high = division.rule.pieces, middle
    while low < high:
        middle = low + (high - low) // 2
        if range_of(division, whole, middle).stop > index:
            high = middle
        else:
            low = middle + 1
    return low


cdef int descend(const FrameSearch* search, int level, Range whole, int64_t position) except -1 nogil:
    if level == search.cuts.stop_group:
        return visit_piece(search, whole, position)
    cdef const AxisGroup* group = &search.geometry.groups[level]
    cdef Division division = divide(&group.rule, whole.stop - whole.start)
    cdef int64_t piece = 0
    cdef Range near
    cdef int i
    section_of(&division, 0)
    if search.own >= 0:
        piece = piece_at(group, search.own)
        return descend(search, level + 1, range_of(&division, whole, piece), position + position_for(group, piece))
    for i in range(2):
        near = search.near[i]
        piece = max(piece, first_piece_past(&division, whole, near.start))
        while piece < group.rule.pieces and range_of(&division, whole, piece).start < near.stop:
            descend(search, level + 1, range_of(&division, whole, piece), position + position_for(group, piece))
            piece += 1
    return 0


cdef Range bounding_range(const Runs* runs, RunList wanted) noexcept nogil:
    cdef Range bounds = Range(INT64_MAX, 0)
    cdef Py_ssize_t i
    cdef Run run
    for i in range(wanted.start, wanted.stop):
        run = runs.at[i]
        bounds = Range(min(bounds.start, run.y), max(bounds.stop, run.y + (run.count - 1) * run.y_stride + run.length))
    return bounds


cdef int visit_frames(
    Runs* runs, const Geometry* geometry, const Dim* cuts, int64_t n, int64_t own, RunList wanted, bint ghosts,
    VisitFrame visit, void* context,
) except -1 nogil:
    """Visit the piece of the position `own`; or, if that is -1, some pieces among which are all that meet `wanted`."""
    cdef FrameSearch search
    cdef const Rule* rule = &cuts.halo.rule
    cdef Range near
    cdef int64_t shift
    search.runs, search.geometry, search.cuts, search.n, search.own = runs, geometry, cuts, n, own
    search.visit, search.context = visit, context
    search.before = rule.before if ghosts else 0
    search.after = rule.after if ghosts else 0
    if own < 0:
        near = bounding_range(runs, wanted)
        near = Range(near.start - search.after, near.stop + search.before)
        search.near[0] = search.near[1] = near
        if rule.periodic:
            shift = floor_div(near.start, n) * n
            search.near[1] = Range(near.start - shift, near.stop - shift)
            search.near[0] = Range(near.start - shift - n, near.stop - shift - n)
    return descend(&search, cuts.first_group, Range(0, n), 0)
