# How one cut divides n indices among its pieces: the arithmetic behind every option of Cut.
#
# A cut compiles to a few index ranges, called sections. Each section recurs `count` times, back to back, and every
# occurrence is divided into consecutive stretches, one for each piece. A plain cut has one section, and `parts=(...)`
# has one for each part. `cyclic=2` on 3 ranks repeats a section of 6, and has a shorter one for what is left; so does
# `parts=f`. `zigzag=True` halves every section, and the second half gives its stretches to the pieces in reverse.

from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_SIZE, ceil_div, mul_overflows
from layoutmath.core.indexing.vectors cimport count_below


cdef enum Uneven:
    ERROR, CEIL, BALANCED, PAD, REPEAT


cdef enum Kind:
    PLAIN, SIZES, PARTS, EQUAL_PARTS, CYCLIC


cdef struct Rule:
    Kind kind
    Uneven uneven
    int64_t pieces
    int64_t unit  # CYCLIC: the block
    int64_t equal_parts
    int sections
    bint zigzag
    int64_t before, after  # ghost cells
    bint periodic
    const int64_t* bounds  # SIZES: where each piece starts. PARTS: where each section starts. Then the total.
    const int64_t* distinct  # SIZES: each size once
    Py_ssize_t distinct_count


cdef struct Section:
    int64_t start, length, count  # count is 0 if the section is empty
    int64_t share  # a full stretch's length
    int64_t longer  # the first this many stretches are a unit longer
    int64_t repeat  # this many neighbouring pieces hold each stretch
    bint backwards  # the last piece holds the first stretch


# A rule applied to a length. It keeps the section that was last asked for, since most rules have only one.
cdef struct Division:
    const Rule* rule
    int64_t n
    int loaded
    Section section


cdef inline Division divide(const Rule* rule, int64_t n) noexcept nogil:
    return Division(rule, n, -1, Section(0, 0, 0, 0, 0, 1, False))


cdef inline int64_t in_units(const Rule* rule, int64_t length) noexcept nogil:
    return length if rule.unit == 1 else ceil_div(length, rule.unit)


cdef inline void load_zigzag_half(Division* division, int index) noexcept nogil:
    """Section 2k is the first half of the stretches of part k, and section 2k + 1 is the second."""
    cdef const Rule* rule = division.rule
    cdef Section* section = &division.section
    cdef int part = index // 2
    cdef int64_t start = 0, length = division.n, longer = 0, first_half
    if rule.kind == PARTS:
        start, length = rule.bounds[part], rule.bounds[part + 1] - rule.bounds[part]
    elif rule.kind == EQUAL_PARTS:
        length = division.n // rule.equal_parts
        start = part * length
    cdef int64_t units = in_units(rule, length), share = ceil_div(ceil_div(units, 2), rule.pieces)
    if rule.uneven == BALANCED:
        share = units // 2 // rule.pieces
        longer = units - 2 * (share * rule.pieces)
    if mul_overflows(share * rule.pieces + min(longer, rule.pieces), rule.unit, &first_half) or first_half > length:
        first_half = length
    section[0] = Section(start, first_half, 1, share * rule.unit, min(longer, rule.pieces), 1, False)
    if index % 2:
        section.start, section.length = start + first_half, length - first_half
        section.longer, section.backwards = max(longer - rule.pieces, 0), True
    section.count = section.length > 0


cdef inline const Section* section_of(Division* division, int index) noexcept nogil:
    cdef const Rule* rule = division.rule
    cdef Section* section = &division.section
    cdef int64_t n = division.n, period = 0, units
    if division.loaded == index:
        return section
    division.loaded = index
    if rule.zigzag:
        load_zigzag_half(division, index)
        return section
    section[0] = Section(0, n, 1, 0, 0, 1, False)
    if rule.kind == PARTS:
        section.start, section.length = rule.bounds[index], rule.bounds[index + 1] - rule.bounds[index]
    elif rule.kind == CYCLIC or rule.kind == EQUAL_PARTS:
        if rule.kind == EQUAL_PARTS:
            period = ceil_div(in_units(rule, n), rule.equal_parts) * rule.unit
        elif mul_overflows(rule.unit, rule.pieces, &period):
            period = 0
        if index == 0:
            section.length, section.count = period, n // period if period else 0
        elif period:
            section.start, section.length = n - n % period, n % period
    if section.length == 0 or section.count == 0:
        section.count = 0
        return section
    units = in_units(rule, section.length)
    if rule.uneven == BALANCED:
        section.share, section.longer = units // rule.pieces * rule.unit, units % rule.pieces
    else:
        section.share = ceil_div(units, rule.pieces) * rule.unit
        if rule.uneven == REPEAT and units < rule.pieces:
            section.repeat = rule.pieces // units
    return section


cdef inline int64_t stretch_start(const Division* division, int64_t stretch) noexcept nogil:
    """Where a stretch starts within the loaded section; one past the last stretch gives the section's length."""
    cdef const Section* section = &division.section
    cdef int64_t start
    if division.rule.kind == SIZES:
        return division.rule.bounds[stretch]
    if mul_overflows(stretch, section.share, &start):
        return section.length
    return min(start + min(stretch, section.longer) * division.rule.unit, section.length)


cdef inline int64_t stretch_at(const Division* division, int64_t offset) noexcept nogil:
    """The inverse: which stretch of the loaded section holds this offset into it."""
    cdef const Section* section = &division.section
    cdef int64_t long_share
    if division.rule.kind == SIZES:
        return count_below(division.rule.bounds, division.rule.pieces, offset + 1) - 1
    if section.longer:
        long_share = section.share + division.rule.unit
        if offset < section.longer * long_share:
            return offset // long_share
        offset -= section.longer * division.rule.unit
    return offset // section.share


cdef inline int64_t first_piece_of(const Division* division, int64_t stretch) noexcept nogil:
    """The first of the pieces that hold a stretch of the loaded section."""
    if division.section.backwards:
        return division.rule.pieces - 1 - stretch
    return stretch * division.section.repeat


cdef inline int64_t share_of(const Division* division, int64_t piece, int64_t* start) noexcept nogil:
    """The length of a piece's stretch in the loaded section, and in `start` its offset there."""
    cdef int64_t stretch = piece if division.section.repeat == 1 else piece // division.section.repeat
    if division.section.backwards:
        stretch = division.rule.pieces - 1 - piece
    start[0] = stretch_start(division, stretch)
    return stretch_start(division, stretch + 1) - start[0]


cdef inline int64_t held_before(Division* division, int64_t piece, int sections) noexcept nogil:
    """How many indices a piece takes from the first sections."""
    cdef int64_t total = 0, start, count
    cdef int index
    for index in range(sections):
        count = section_of(division, index).count
        if count:
            total += count * share_of(division, piece, &start)
    return total


cdef inline int64_t piece_length(Division* division, int64_t piece) noexcept nogil:
    """With its padding, and without ghost cells."""
    if division.rule.uneven == PAD:
        return section_of(division, 0).share * division.rule.sections
    return held_before(division, piece, division.rule.sections)


cdef inline bint divides_evenly(const Rule* rule, int64_t length, int64_t pieces) noexcept nogil:
    cdef int64_t units = in_units(rule, length)
    if units * rule.unit != length:
        return False
    return units % pieces == 0 or (rule.uneven == REPEAT and pieces % units == 0)


cdef inline bint fits(const Rule* rule, int64_t n) noexcept nogil:
    """Whether the rule accepts this length. Nothing else here may be called with a length that it does not."""
    cdef int halves = 2 if rule.zigzag else 1
    cdef int part, parts = rule.sections // halves
    cdef int64_t padded = 0, stretches = halves * rule.pieces
    if rule.kind == SIZES:
        return rule.bounds[rule.pieces] == n
    if rule.kind == PARTS and rule.bounds[parts] != n:
        return False
    if rule.uneven == PAD:
        if mul_overflows(ceil_div(in_units(rule, n), stretches) * halves, rule.unit, &padded):
            return False
        return padded <= MAX_SIZE
    if rule.uneven != ERROR and rule.uneven != REPEAT:
        return True
    if rule.kind == PLAIN:
        return divides_evenly(rule, n, stretches)
    if rule.kind == EQUAL_PARTS:
        return divides_evenly(rule, n, rule.equal_parts) and divides_evenly(rule, n // rule.equal_parts, stretches)
    for part in range(parts):
        if not divides_evenly(rule, rule.bounds[part + 1] - rule.bounds[part], stretches):
            return False
    return True
