from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_AXES
from layoutmath.core.indexing.geometry cimport Geometry


# Adds step * (0 to count - 1) to the coordinate of a group. Counts are at least 2, so a mesh has room for at most 62.
cdef struct Digit:
    int group
    int64_t step, count


# Some positions of a mesh, numbered without listing them: `origin`, plus a value for each digit, the first slowest.
cdef struct RankSet:
    const Geometry* geometry
    int64_t size
    int64_t origin
    int digit_count
    Digit digits[MAX_AXES]
    const int64_t* listed  # for explicit boxes, the positions themselves, ascending


# The integers origin + strides[0] * (0 to counts[0] - 1) + ..., each stride longer than all that follows it.
cdef struct Lattice:
    int64_t origin
    int levels
    int64_t strides[MAX_AXES]
    int64_t counts[MAX_AXES]
    int64_t extents[MAX_AXES + 1]  # from the first member to just past the last, for the levels from this one on


cdef int64_t member(const RankSet* ranks, int64_t number) noexcept nogil
cdef int64_t number_of(const RankSet* ranks, int64_t position) noexcept nogil
cdef int64_t digits_at(const RankSet* ranks, int64_t position) noexcept nogil
cdef bint follows_axes(const RankSet* ranks) noexcept nogil
cdef void to_lattice(const RankSet* ranks, int64_t first, int64_t step, Lattice* lattice) noexcept nogil
cdef int64_t common_before(
    const RankSet* ranks, int64_t first, int64_t step, int64_t number, const Lattice* other
) noexcept nogil


cdef inline void start_set(RankSet* ranks, const Geometry* geometry, int64_t origin) noexcept nogil:
    ranks.geometry, ranks.origin, ranks.size, ranks.digit_count, ranks.listed = geometry, origin, 1, 0, NULL


cdef inline bint same_set(const RankSet* a, const RankSet* b) noexcept nogil:
    """Whether two groups of one geometry number the same positions alike."""
    cdef int i
    if a.size != b.size or a.origin != b.origin or a.listed != b.listed or a.digit_count != b.digit_count:
        return False
    for i in range(a.digit_count):
        if a.digits[i].group != b.digits[i].group or a.digits[i].step != b.digits[i].step:
            return False
        if a.digits[i].count != b.digits[i].count:
            return False
    return True


cdef inline void add_digit(RankSet* ranks, int group, int64_t step, int64_t count) noexcept nogil:
    if count > 1:
        ranks.digits[ranks.digit_count] = Digit(group, step, count)
        ranks.digit_count += 1
        ranks.size *= count
