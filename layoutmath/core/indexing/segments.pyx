"""Follow the cuts of one dim: forwards, to a rank's own indices, or inverted, to whoever holds some given indices.

Both go through `descend`, so a sender and a receiver describe the same indices by the same runs.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, qsort
from libc.string cimport memset

from layoutmath.core.checks cimport gcd, mul_overflows
from layoutmath.core.indexing.division cimport (
    PAD, Division, Section, divide, section_of, share_of, stretch_at, stretch_start,
)
from layoutmath.core.indexing.geometry cimport MAX_SLOTS, Dim, Slot, dim_of, piece_at, position_for
from layoutmath.core.indexing.runs cimport X, Y, Run, interval, match, next_in_run, push_run
from layoutmath.core.indexing.vectors cimport grow, push_int


cdef struct Search:
    Scratch* scratch
    const Geometry* geometry
    const Dim* dim
    int64_t own  # the position whose pieces to follow, or -1 to follow the wanted indices
    int64_t repeat[MAX_SLOTS]


cdef Scratch new_scratch() noexcept nogil:
    cdef Scratch scratch
    memset(&scratch, 0, sizeof(Scratch))
    return scratch


cdef void free_scratch(Scratch* scratch) noexcept nogil:
    free(scratch.runs.at)
    free(scratch.piece.at)
    free(scratch.repeats.at)
    free(scratch.strands)
    free(scratch.keys)


cdef inline int push_key(Scratch* scratch, int64_t piece, int64_t repeat) except -1 nogil:
    if scratch.key_count == scratch.key_capacity:
        grow(&scratch.keys, &scratch.key_capacity, scratch.key_count + 1, sizeof(Key))
    scratch.keys[scratch.key_count] = Key(piece, repeat)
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


cdef int push_touched(Scratch* scratch, const Division* division, Run run) except -1 nogil:
    """Push the pieces whose stretches of the loaded section meet `run`, hopping from each straight to the next."""
    cdef const Section* section = &division.section
    cdef int64_t stop = section.start + section.count * section.length
    cdef int64_t x = next_in_run(&run, section.start), unbroken_since = x
    cdef int64_t period = 0, offset, stretch, after
    # Once both patterns have come round together, nothing new is touched.
    if section.count > 1 and run.count > 1 and x < stop:
        if not mul_overflows(section.length // gcd(section.length, run.x_stride), run.x_stride, &period):
            stop = x + min(period, stop - x)
    while x < stop and x - unbroken_since < section.length:
        offset = x - section.start if section.count == 1 else (x - section.start) % section.length
        stretch = stretch_at(division, offset)
        push_key(scratch, stretch * section.repeat, section.repeat)
        after = x - offset + stretch_start(division, stretch + 1)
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
    return division.section.share if division.rule.uneven == PAD else length


cdef inline int push_strand(Search* search, const Strand* found) except -1 nogil:
    cdef Scratch* scratch = search.scratch
    cdef int level
    if scratch.strand_count == scratch.strand_capacity:
        grow(&scratch.strands, &scratch.strand_capacity, scratch.strand_count + 1, sizeof(Strand))
    cdef Strand* strand = &scratch.strands[scratch.strand_count]
    scratch.strand_count += 1
    strand[0] = found[0]
    strand.repeats = scratch.repeats.size
    if search.geometry.repeats:
        for level in range(search.dim.first_slot, search.dim.stop_slot):
            push_int(&scratch.repeats, search.repeat[level])
    return 0


cdef inline int reserve(Scratch* scratch, Py_ssize_t strands) except -1 nogil:
    """Grow once for this many more strands, rather than step by step."""
    if scratch.strand_count + strands > scratch.strand_capacity:
        grow(&scratch.strands, &scratch.strand_capacity, scratch.strand_count + strands + 16, sizeof(Strand))
    if scratch.runs.size + strands > scratch.runs.capacity:
        grow(&scratch.runs.at, &scratch.runs.capacity, scratch.runs.size + strands + 16, sizeof(Run))
    return 0


cdef int descend(Search* search, int level, const Strand* whole) except -1 nogil:
    """Apply the cut in slot `level` to what the earlier cuts left, and go on into each piece that matters."""
    cdef Scratch* scratch = search.scratch
    cdef const Slot* slot = &search.geometry.slots[level]
    cdef Division division = divide(&slot.rule, whole.length)
    cdef bint last = level + 1 == search.dim.stop_slot
    cdef bint keep_wanted = search.own < 0 and (not last or search.geometry.flat >= 0)
    cdef Py_ssize_t i, top = scratch.key_count
    cdef const Section* section
    cdef Strand part = whole[0]
    cdef int64_t piece = piece_at(slot, search.own) if search.own >= 0 else 0
    cdef Key key
    cdef int index
    for index in range(slot.rule.sections):
        section = section_of(&division, index)
        if section.count and search.own >= 0:
            push_key(scratch, piece - piece % section.repeat, section.repeat)
        elif section.count:
            for i in range(whole.wanted.start, whole.wanted.stop):
                push_touched(scratch, &division, scratch.runs.at[i])
    sort_unique_keys(scratch, top)
    reserve(scratch, scratch.key_count - top)

    for i in range(top, scratch.key_count):
        key = scratch.keys[i]
        part.length = load_piece(&scratch.piece, &division, key)
        match(&scratch.runs, &part.runs, &scratch.piece, Span(0, scratch.piece.size), whole.runs, X)
        if part.runs.start == part.runs.stop:
            continue
        if keep_wanted:
            match(&scratch.runs, &part.wanted, &scratch.piece, Span(0, scratch.piece.size), whole.wanted, X)
        part.position = whole.position + position_for(slot, key.piece)
        search.repeat[level] = key.repeat
        if last:
            push_strand(search, &part)
        else:
            descend(search, level + 1, &part)
    scratch.key_count = top
    return 0


cdef int search_dim(
    Scratch* scratch, const Geometry* geometry, int dim, int64_t n, int64_t own, Span wanted
) except -1 nogil:
    cdef Search search
    cdef const Dim* cuts = dim_of(geometry, dim)
    cdef Strand whole = Strand(Span(scratch.runs.size, 0), Span(0, 0), n, 0, 0)
    cdef int64_t start, length
    cdef int part
    search.scratch, search.geometry, search.dim, search.own = scratch, geometry, cuts, own
    if n == 0:
        return 0
    if not cuts.groups:
        push_run(&scratch.runs, interval(0, 0, n))
    for part in range(cuts.parts):
        start, length = cuts.bounds[part], (cuts.bounds[part + 1] - cuts.bounds[part]) // cuts.groups
        if length:
            push_run(&scratch.runs, Run(start // cuts.groups, start, length, cuts.groups, n // cuts.groups, length))
    whole.runs.stop = scratch.runs.size
    if own < 0:
        match(&scratch.runs, &whole.wanted, &scratch.runs, whole.runs, wanted, Y)
    if cuts.first_slot == cuts.stop_slot:
        return push_strand(&search, &whole)
    return descend(&search, cuts.first_slot, &whole)


cdef int own_strands(Scratch* scratch, const Geometry* geometry, int dim, int64_t n, int64_t position) except -1 nogil:
    """Push the strands that the rank at this position holds. There are several only under "repeat"."""
    return search_dim(scratch, geometry, dim, n, position, Span(0, 0))


cdef int touched_strands(Scratch* scratch, const Geometry* geometry, int dim, int64_t n, Span wanted) except -1 nogil:
    """Push the strands that hold any y of `wanted`, at a cost that does not depend on the others."""
    return search_dim(scratch, geometry, dim, n, -1, wanted)
