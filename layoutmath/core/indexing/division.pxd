# How one cut divides n indices among its pieces: the arithmetic behind every option of Cut.
#
# A cut sees its dim as a few sections. Each section recurs `count` times, back to back, and every occurrence is dealt
# out in consecutive stretches, one to a piece. A plain cut has one section; `parts=(...)` has one for each part;
# `cyclic=` and `parts=f` have a recurring section and a short one after it.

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
    const int64_t* bounds  # SIZES: where each piece starts. PARTS: where each section starts. Then the total.
    const int64_t* distinct  # SIZES: each size once
    Py_ssize_t distinct_count


cdef struct Section:
    int64_t start, length, count  # count is 0 if the section is empty
    int64_t share  # a full stretch's length
    int64_t longer  # the first this many stretches are a unit longer
    int64_t repeat  # this many neighbouring pieces hold each stretch


# A rule applied to a length. It keeps the section that was last asked for, since most rules have only one.
cdef struct Division:
    const Rule* rule
    int64_t n
    int loaded
    Section section


cdef inline Division divide(const Rule* rule, int64_t n) noexcept nogil:
    return Division(rule, n, -1, Section(0, 0, 0, 0, 0, 1))


cdef inline int64_t in_units(const Rule* rule, int64_t length) noexcept nogil:
    return length if rule.unit == 1 else ceil_div(length, rule.unit)


cdef inline const Section* section_of(Division* division, int index) noexcept nogil:
    cdef const Rule* rule = division.rule
    cdef Section* section = &division.section
    cdef int64_t n = division.n, period = 0, units
    if division.loaded == index:
        return section
    division.loaded = index
    section[0] = Section(0, n, 1, 0, 0, 1)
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


cdef inline int64_t share_of(const Division* division, int64_t piece, int64_t* start) noexcept nogil:
    """The length of a piece's stretch in the loaded section, and in `start` its offset there."""
    cdef int64_t stretch = piece if division.section.repeat == 1 else piece // division.section.repeat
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
    """Padding included."""
    if division.rule.uneven == PAD:
        return section_of(division, 0).share
    return held_before(division, piece, division.rule.sections)


cdef inline bint deals_evenly(const Rule* rule, int64_t length, int64_t pieces) noexcept nogil:
    cdef int64_t units = in_units(rule, length)
    if units * rule.unit != length:
        return False
    return units % pieces == 0 or (rule.uneven == REPEAT and pieces % units == 0)


cdef inline bint fits(const Rule* rule, int64_t n) noexcept nogil:
    """Whether the rule accepts this length. Nothing else here may be called with a length that it does not."""
    cdef int index
    if rule.kind == SIZES:
        return rule.bounds[rule.pieces] == n
    if rule.kind == PARTS and rule.bounds[rule.sections] != n:
        return False
    if rule.uneven == PAD:
        return ceil_div(in_units(rule, n), rule.pieces) * rule.unit <= MAX_SIZE
    if rule.uneven != ERROR and rule.uneven != REPEAT:
        return True
    if rule.kind == PLAIN:
        return deals_evenly(rule, n, rule.pieces)
    if rule.kind == EQUAL_PARTS:
        return deals_evenly(rule, n, rule.equal_parts) and deals_evenly(rule, n // rule.equal_parts, rule.pieces)
    for index in range(rule.sections):
        if not deals_evenly(rule, rule.bounds[index + 1] - rule.bounds[index], rule.pieces):
            return False
    return True
