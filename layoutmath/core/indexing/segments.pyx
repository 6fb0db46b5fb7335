"""Follow the cuts of one dim: forwards, to a rank's own indices, or inverted, to whoever holds some given indices.

Both go through `descend`, so a sender and a receiver describe the same indices by the same runs.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, qsort
from libc.string cimport memset

from layoutmath.core.checks cimport gcd, mul_overflows
from layoutmath.core.indexing.division cimport (
    PAD, SIZES, Division, Section, divide, first_piece_of, piece_length, section_of, share_of, stretch_at,
    stretch_start,
)
from layoutmath.core.indexing.geometry cimport MAX_AXIS_GROUPS, AxisGroup, Dim, Order, dim_of, piece_at, position_for
from layoutmath.core.indexing.halos cimport Frame, visit_frames
from layoutmath.core.indexing.runs cimport X, Y, Run, interval, match, next_in_run, push_run
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, grow, push_int


cdef struct Search:
    Scratch* scratch
    const Geometry* geometry
    const Dim* dim
    int64_t own  # the position whose pieces to follow, or -1 to follow the wanted indices
    bint as_series  # for the pieces of the last cut
    int64_t repeat[MAX_AXIS_GROUPS]


cdef Scratch new_scratch() noexcept nogil:
    cdef Scratch scratch
    memset(&scratch, 0, sizeof(Scratch))
    return scratch


cdef void free_scratch(Scratch* scratch) noexcept nogil:
    free(scratch.runs.at)
    free(scratch.piece.at)
    free(scratch.repeats.at)
    free(scratch.segments)
    free(scratch.keys)


cdef inline int push_key(Scratch* scratch, int64_t piece, int64_t repeat, int64_t count) except -1 nogil:
    if scratch.key_count == scratch.key_capacity:
        grow(&scratch.keys, &scratch.key_capacity, scratch.key_count + 1, sizeof(Key))
    scratch.keys[scratch.key_count] = Key(piece, repeat, count)
    scratch.key_count += 1
    return 0


cdef int compare_keys(const void* left, const void* right) noexcept nogil:
    cdef const Key* a = <const Key*>left
    cdef const Key* b = <const Key*>right
    if a.piece != b.piece:
        return 1 if a.piece > b.piece else -1
    return (a.repeat > b.repeat) - (a.repeat < b.repeat)


cdef void sort_unique_keys(Scratch* scratch, Py_ssize_t start) noexcept nogil:
    cdef Py_ssize_t i, kept = start + 1
    while kept < scratch.key_count and compare_keys(&scratch.keys[kept - 1], &scratch.keys[kept]) < 0:
        kept += 1
    if kept >= scratch.key_count:
        return
    qsort(scratch.keys + start, scratch.key_count - start, sizeof(Key), compare_keys)
    kept = start + 1
    for i in range(start + 1, scratch.key_count):
        if compare_keys(&scratch.keys[kept - 1], &scratch.keys[i]):
            scratch.keys[kept] = scratch.keys[i]
            kept += 1
    scratch.key_count = kept


cdef inline int64_t equal_stretches(const Division* division, int64_t stretch, int64_t stop) noexcept nogil:
    """How many stretches from this one on have its length, and end by `stop`. At least it counts itself."""
    cdef int64_t start = stretch_start(division, stretch)
    cdef int64_t count = (stop - start) // (stretch_start(division, stretch + 1) - start)
    if stretch < division.section.longer:
        count = min(count, division.section.longer - stretch)
    return max(min(count, MAX_ITEMS), 1)


cdef int push_touched(Scratch* scratch, const Division* division, Run run, bint as_series) except -1 nogil:
    """Push the pieces whose stretches of the loaded section meet `run`, hopping from each straight to the next."""
    cdef const Section* section = &division.section
    cdef int64_t stop = section.start + section.count * section.length
    cdef int64_t x = next_in_run(&run, section.start), unbroken_since = x
    cdef int64_t period = 0, offset, stretch, after, count = 1
    # Once both patterns have come round together, nothing new is touched.
    if section.count > 1 and run.count > 1 and x < stop:
        if not mul_overflows(section.length // gcd(section.length, run.x_stride), run.x_stride, &period):
            stop = x + min(period, stop - x)
    while x < stop and x - unbroken_since < section.length:
        offset = x - section.start if section.count == 1 else (x - section.start) % section.length
        stretch = stretch_at(division, offset)
        if as_series and offset == stretch_start(division, stretch):
            count = equal_stretches(division, stretch, run.x + run.length)
        push_key(scratch, first_piece_of(division, stretch), section.repeat, count)
        after = x - offset + stretch_start(division, stretch + count)
        x = next_in_run(&run, after)
        if x != after:
            unbroken_since = x
    return 0


cdef inline int64_t load_piece(Runs* runs, Division* division, Key key) except -1 nogil:
    """Fill `runs` with x in the dim and y in the piece, over the sections with this repeat. Returns its length."""
    cdef const Section* section
    cdef int64_t start, share, length = 0
    cdef int index
    runs.size = 0
    for index in range(division.rule.sections):
        section = section_of(division, index)
        if section.count:
            share = share_of(division, key.piece, &start)
            if share and section.repeat == key.repeat:
                push_run(runs, Run(section.start + start, length, share, section.count, section.length, share))
            length += section.count * share
    return piece_length(division, key.piece) if division.rule.uneven == PAD else length


cdef inline int push_segment(Search* search, const Segment* found) except -1 nogil:
    cdef Scratch* scratch = search.scratch
    cdef int level
    if scratch.segment_count == scratch.segment_capacity:
        grow(&scratch.segments, &scratch.segment_capacity, scratch.segment_count + 1, sizeof(Segment))
    cdef Segment* segment = &scratch.segments[scratch.segment_count]
    scratch.segment_count += 1
    segment[0] = found[0]
    segment.repeats = scratch.repeats.size
    if search.geometry.repeats:
        for level in range(search.dim.first_group, search.dim.stop_group):
            push_int(&scratch.repeats, search.repeat[level])
    return 0


cdef inline int reserve(Scratch* scratch, Py_ssize_t segments) except -1 nogil:
    """Grow once for this many more segments, rather than step by step."""
    if scratch.segment_count + segments > scratch.segment_capacity:
        grow(&scratch.segments, &scratch.segment_capacity, scratch.segment_count + segments + 16, sizeof(Segment))
    if scratch.runs.size + segments > scratch.runs.capacity:
        grow(&scratch.runs.at, &scratch.runs.capacity, scratch.runs.size + segments + 16, sizeof(Run))
    return 0


cdef int descend(Search* search, int level, const Segment* whole) except -1 nogil:
    """Apply the cut in group `level` to what the earlier cuts left, and go on into each piece that matters."""
    cdef Scratch* scratch = search.scratch
    cdef const AxisGroup* group = &search.geometry.groups[level]
    cdef Division division = divide(&group.rule, whole.length)
    cdef bint last = level + 1 == search.dim.stop_group
    cdef bint keep_wanted = search.own < 0 and (not last or search.geometry.flat >= 0)
    cdef Py_ssize_t i, top = scratch.key_count
    cdef const Section* section
    cdef Segment part = whole[0]
    cdef int64_t piece = piece_at(group, search.own) if search.own >= 0 else 0
    cdef Key key
    cdef int index
    for index in range(group.rule.sections):
        section = section_of(&division, index)
        if section.count and search.own >= 0:
            push_key(scratch, piece - piece % section.repeat, section.repeat, 1)
        elif section.count:
            for i in range(whole.wanted.start, whole.wanted.stop):
                push_touched(scratch, &division, scratch.runs.at[i], last and search.as_series)
    sort_unique_keys(scratch, top)
    reserve(scratch, scratch.key_count - top)

    for i in range(top, scratch.key_count):
        key = scratch.keys[i]
        part.length = load_piece(&scratch.piece, &division, key)
        match(&scratch.runs, &part.runs, &scratch.piece, RunList(0, scratch.piece.size), whole.runs, X)
        if part.runs.start == part.runs.stop:
            continue
        if keep_wanted:
            match(&scratch.runs, &part.wanted, &scratch.piece, RunList(0, scratch.piece.size), whole.wanted, X)
        part.position = whole.position + position_for(group, key.piece)
        search.repeat[level] = key.repeat
        if last:
            part.series = Series(key.count, part.length, group.axes[0].stride)
            push_segment(search, &part)
        else:
            descend(search, level + 1, &part)
    scratch.key_count = top
    return 0


cdef int push_order(Runs* runs, const Order* order, int64_t n) except -1 nogil:
    """Pair each place of a reordered dim with its index in the tensor. The runs stride over groups, or over blocks."""
    cdef int64_t block = n // order.blocks, group = block // order.groups
    cdef int64_t x, y, length, i
    cdef int part
    for part in range(order.parts):
        x, y = order.bounds[part] // order.groups, order.bounds[part]
        length = (order.bounds[part + 1] - y) // order.groups
        if length == 0:
            continue
        if order.blocks <= order.groups:
            for i in range(order.blocks):
                push_run(runs, Run(x + i * block, y + i * block, length, order.groups, group, length))
        else:
            for i in range(order.groups):
                push_run(runs, Run(x + i * group, y + i * length, length, order.blocks, block, block))
    return 0


cdef int push_framed(void* context, const Frame* frame) except -1 nogil:
    cdef Search* search = <Search*>context
    cdef Segment segment = Segment(RunList(0, 0), RunList(0, 0), frame.length, frame.position, 0, Series(1, 0, 0))
    cdef int level
    segment.runs = frame.runs
    for level in range(search.dim.first_group, search.dim.stop_group):
        search.repeat[level] = 1
    return push_segment(search, &segment)


cdef bint forms_series(const Geometry* geometry, const Dim* cuts, const Runs* runs, RunList wanted) noexcept nogil:
    """Whether one range is wanted, and the last cut gives equal neighbouring ranges to evenly spaced ranks."""
    if not cuts.plain or cuts.first_group == cuts.stop_group or geometry.flat >= 0 or geometry.repeats:
        return False
    cdef const AxisGroup* last = &geometry.groups[cuts.stop_group - 1]
    cdef bint is_one_range = wanted.stop - wanted.start == 1 and runs.at[wanted.start].count == 1
    return is_one_range and last.rule.kind != SIZES and last.axis_count == 1


cdef int push_segments(
    Scratch* scratch, const Geometry* geometry, int dim, int64_t n, int64_t own, RunList wanted, bint ghosts,
    bint as_series,
) except -1 nogil:
    """Push the segments that the rank at position `own` holds; there are several only under "repeat".

    If `own` is -1, push those that hold any y of `wanted`, at a cost that does not depend on the others.
    With `ghosts`, a rank also counts as holding the elements that its ghost cells mirror.
    With `as_series`, one segment may stand for a `Series`, all of whose indices are wanted.
    """
    cdef Search search
    cdef const Dim* cuts = dim_of(geometry, dim)
    cdef Segment whole = Segment(RunList(scratch.runs.size, 0), RunList(0, 0), n, 0, 0, Series(1, 0, 0))
    search.scratch, search.geometry, search.dim, search.own = scratch, geometry, cuts, own
    search.as_series = as_series and forms_series(geometry, cuts, &scratch.runs, wanted)
    if n == 0:
        return 0
    if cuts.halo != NULL:
        return visit_frames(&scratch.runs, geometry, cuts, n, own, wanted, ghosts, push_framed, &search)
    if cuts.order.groups:
        push_order(&scratch.runs, &cuts.order, n)
    else:
        push_run(&scratch.runs, interval(0, 0, n))
    whole.runs.stop = scratch.runs.size
    if own < 0:
        match(&scratch.runs, &whole.wanted, &scratch.runs, whole.runs, wanted, Y)
    if cuts.first_group == cuts.stop_group:
        return push_segment(&search, &whole)
    return descend(&search, cuts.first_group, &whole)
