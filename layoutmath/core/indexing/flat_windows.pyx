"""Follow or invert a flat cut, as strided boxes of the block that it flattens.

A range of a flattened block is at most 2 * ndim - 1 boxes: ragged ends around whole rows. A section that recurs often,
as under `cyclic=1`, would make too many. But rows meet such a section in the same way again every so often, so all the
rows of one phase are a single strided box. Each section is described in whichever way takes fewer.
"""

from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport free

from layoutmath.core.checks cimport ceil_div, gcd
from layoutmath.core.indexing.division cimport (
    Division, Section, divide, first_piece_of, held_before, section_of, share_of, stretch_at, stretch_start,
)
from layoutmath.core.indexing.geometry cimport piece_at
from layoutmath.core.indexing.runs cimport X, Run, clip, interval, next_in_list, push_run
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, Ints, push_int, refuse_size, sort_unique


cdef struct WindowSearch:
    Runs* runs
    int ndim
    const int64_t* lengths  # of the block
    int64_t strides[MAX_DIMS]  # of the block
    const RunList* wanted  # xs of the block
    Division division
    int index  # of the section in hand
    Window window
    VisitWindow visit
    void* context


cdef struct BlockBox:
    int64_t start[MAX_DIMS]
    int64_t count[MAX_DIMS]


cdef int64_t next_box(const WindowSearch* search, int64_t at, int64_t stop, BlockBox* box) noexcept nogil:
    """The largest box with which the offsets [at, stop) begin. Returns its size."""
    cdef int64_t size = 0  # until the outermost dim along which whole steps fit
    cdef int dim
    for dim in range(search.ndim):
        box.start[dim], box.count[dim] = at // search.strides[dim] % search.lengths[dim], 1
        if size:
            box.count[dim] = search.lengths[dim]
        elif at % search.strides[dim] == 0 and search.strides[dim] <= stop - at:
            box.count[dim] = min((stop - at) // search.strides[dim], search.lengths[dim] - box.start[dim])
            size = box.count[dim] * search.strides[dim]
    return max(size, 1)


cdef inline int set_run(WindowSearch* search, int dim, Run run) except -1 nogil:
    push_run(search.runs, run)
    search.window.runs[dim] = RunList(search.runs.size - 1, search.runs.size)
    return 0


cdef int visit_stretch(WindowSearch* search, int64_t occurrence, int64_t piece) except -1 nogil:
    """Visit what a piece takes from one occurrence of the section."""
    cdef Window* window = &search.window
    cdef int64_t earlier = held_before(&search.division, piece, search.index)
    cdef const Section* section = section_of(&search.division, search.index)
    cdef int64_t at, share = share_of(&search.division, piece, &at)
    cdef Py_ssize_t top = search.runs.size
    cdef BlockBox box
    cdef int dim
    at += section.start + occurrence * section.length
    cdef int64_t stop = at + share
    window.shift = earlier + occurrence * share - at
    window.piece, window.repeat = piece - piece % section.repeat, section.repeat
    while at < stop:
        at += next_box(search, at, stop, &box)
        for dim in range(search.ndim):
            set_run(search, dim, interval(box.start[dim], box.start[dim], box.count[dim]))
            window.strides[dim] = search.strides[dim]
        search.visit(search.context, window)
        search.runs.size = top
    return 0


cdef inline int64_t phases_along(const WindowSearch* search, int dim) noexcept nogil:
    """After this many steps along a dim, the section is met in the same way again."""
    cdef int64_t period = search.division.section.length
    return period // gcd(period, search.strides[dim])


cdef int visit_phases(WindowSearch* search, const BlockBox* box, Run taken, int dim, int64_t row) except -1 nogil:
    """Visit a window for each choice of a phase on the dims from `dim` to the last but one.

    `taken` pairs the offsets of the flattened block with those of the shard, and `row` is the chosen row's offset.
    """
    cdef Window* window = &search.window
    cdef Py_ssize_t i, top = search.runs.size
    cdef int64_t start = box.start[dim], count = box.count[dim], phase, phases
    if dim == search.ndim - 1:
        window.strides[dim] = 1
        set_run(search, dim, taken)
        clip(search.runs, &window.runs[dim], X, row + start, row + start + count)
        for i in range(window.runs[dim].start, window.runs[dim].stop):
            search.runs.at[i].x -= row
        search.visit(search.context, window)
        search.runs.size = top
        return 0
    phases = min(phases_along(search, dim), count)
    window.strides[dim] = phases * search.strides[dim] // taken.x_stride * taken.y_stride
    for phase in range(phases):
        set_run(search, dim, Run(start + phase, 0, 1, ceil_div(count - phase, phases), phases, 1))
        visit_phases(search, box, taken, dim + 1, row + (start + phase) * search.strides[dim])
        search.runs.size = top
    return 0


cdef int visit_recurring(WindowSearch* search, int64_t piece) except -1 nogil:
    """Visit what a piece takes from all occurrences of the section, which is the cut's first."""
    cdef Section section = search.division.section
    cdef int64_t start, share = share_of(&search.division, piece, &start)
    cdef int64_t at = 0, stop = section.count * section.length
    cdef BlockBox box
    search.window.shift, search.window.piece, search.window.repeat = 0, piece, 1
    while share and at < stop:
        at += next_box(search, at, stop, &box)
        visit_phases(search, &box, Run(start, 0, share, section.count, section.length, share), 0, 0)
    return 0


cdef int64_t phase_count(const WindowSearch* search) noexcept nogil:
    cdef int64_t count = 1
    cdef int dim
    for dim in range(search.ndim - 1):
        count *= min(phases_along(search, dim), search.lengths[dim])
    return count


cdef int64_t next_wanted(const WindowSearch* search, int64_t at, int dim) noexcept nogil:
    """The least offset from `at` on, in the block's dims from `dim` on, whose every index is wanted; or INT64_MAX."""
    if dim == search.ndim:
        return 0 if at == 0 else INT64_MAX
    cdef int64_t stride = search.strides[dim], index = at // stride, inner
    cdef int64_t found = next_in_list(search.runs, search.wanted[dim], X, index)
    if found == index:
        inner = next_wanted(search, at % stride, dim + 1)
        if inner != INT64_MAX:
            return index * stride + inner
        found = next_in_list(search.runs, search.wanted[dim], X, index + 1)
    return INT64_MAX if found == INT64_MAX else found * stride + next_wanted(search, 0, dim + 1)


cdef bint next_touched(WindowSearch* search, int64_t* at, int64_t* occurrence, int64_t* piece) noexcept nogil:
    """Find the section's next stretch from `at` on that has a wanted element, and move `at` past it."""
    cdef const Section* section = section_of(&search.division, search.index)
    cdef int64_t found = next_wanted(search, at[0], 0) - section.start
    if found >= section.count * section.length:
        return False
    cdef int64_t stretch = stretch_at(&search.division, found % section.length)
    occurrence[0], piece[0] = found // section.length, first_piece_of(&search.division, stretch)
    at[0] = section.start + occurrence[0] * section.length + stretch_start(&search.division, stretch + 1)
    return True


cdef int visit_touched_stretches(WindowSearch* search, Section section) except -1 nogil:
    cdef int64_t at = section.start, occurrence = 0, piece = 0, touched = 0
    if section.count > 1 and section.count > MAX_ITEMS // search.division.rule.pieces:
        while next_touched(search, &at, &occurrence, &piece):  # counting is far cheaper than visiting
            touched += 1
            if touched > MAX_ITEMS:
                refuse_size()
    at = section.start
    while next_touched(search, &at, &occurrence, &piece):
        visit_stretch(search, occurrence, piece)
    return 0


cdef int visit_touched_recurring(WindowSearch* search, int64_t windows_each) except -1 nogil:
    """Visit the pieces that have a wanted element; or all, where finding those would take longer."""
    cdef int64_t pieces = search.division.rule.pieces, at = 0, occurrence = 0, piece = 0
    cdef Ints touched = Ints(NULL, 0, 0)
    cdef Py_ssize_t i
    try:
        while touched.size < pieces and next_touched(search, &at, &occurrence, &piece):
            push_int(&touched, piece)
        if touched.size == pieces:
            for i in range(pieces):
                touched.at[i] = i
        sort_unique(&touched, 0)
        if touched.size > MAX_ITEMS // windows_each:
            refuse_size()
        for i in range(touched.size):
            visit_recurring(search, touched.at[i])
    finally:
        free(touched.at)
    return 0


cdef int visit_windows(
    Runs* runs, const AxisGroup* cut, const int64_t* lengths, int ndim, int64_t own, const RunList* wanted,
    VisitWindow visit, void* context,
) except -1 nogil:
    """Visit the windows of the position `own`; or, if that is -1, some among which are all that meet `wanted`."""
    cdef WindowSearch search
    cdef Section section
    cdef int64_t size = 1, occurrence, phases
    cdef int dim, index
    search.runs, search.ndim, search.lengths, search.wanted = runs, ndim, lengths, wanted
    search.visit, search.context = visit, context
    for dim in range(ndim - 1, -1, -1):
        search.strides[dim] = size
        size *= lengths[dim]
    search.division = divide(&cut.rule, size)
    for index in range(cut.rule.sections):
        search.index = index
        section = section_of(&search.division, index)[0]
        if section.count == 0:
            continue
        phases = phase_count(&search) if section.count > 1 else 1
        if min(phases, section.count) > MAX_ITEMS:
            refuse_size()
        if phases < section.count and own >= 0:
            visit_recurring(&search, piece_at(cut, own))
        elif phases < section.count:
            visit_touched_recurring(&search, phases)
        elif own >= 0:
            for occurrence in range(section.count):
                visit_stretch(&search, occurrence, piece_at(cut, own))
        else:
            visit_touched_stretches(&search, section)
    return 0
