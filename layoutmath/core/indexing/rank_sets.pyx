"""Regular sets of mesh positions, such as the replicas of a tile: numbered, searched and intersected by arithmetic."""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.checks cimport gcd, mul_overflows
from layoutmath.core.indexing.geometry cimport AxisGroup, coordinate_at, position_for
from layoutmath.core.indexing.vectors cimport count_below


cdef inline int64_t moved(const RankSet* ranks, const Digit* digit, int64_t position, int64_t value) noexcept nogil:
    cdef const AxisGroup* group = &ranks.geometry.groups[digit.group]
    cdef int64_t coordinate
    if group.axis_count == 1:
        return position + value * digit.step * group.axes[0].stride
    coordinate = coordinate_at(group, position)
    return position - position_for(group, coordinate) + position_for(group, coordinate + value * digit.step)


cdef int64_t member(const RankSet* ranks, int64_t number) noexcept nogil:
    """The position that has this number."""
    cdef int64_t position = ranks.origin
    cdef int i
    if ranks.listed != NULL:
        return ranks.listed[number]
    for i in range(ranks.digit_count - 1, -1, -1):
        position = moved(ranks, &ranks.digits[i], position, number % ranks.digits[i].count)
        number //= ranks.digits[i].count
    return position


cdef int64_t number_of(const RankSet* ranks, int64_t position) noexcept nogil:
    """The inverse of `member`, or -1 for a position outside the group, such as -1."""
    cdef const Digit* digit
    cdef int64_t number = 0, value
    cdef int i
    if position < 0:
        return -1
    if ranks.listed != NULL:
        number = count_below(ranks.listed, ranks.size, position)
        return number if number < ranks.size and ranks.listed[number] == position else -1
    for i in range(ranks.digit_count):
        digit = &ranks.digits[i]
        value = coordinate_at(&ranks.geometry.groups[digit.group], position) // digit.step % digit.count
        number = number * digit.count + value
        position = moved(ranks, digit, position, -value)
    return number if position == ranks.origin else -1


cdef int64_t digits_at(const RankSet* ranks, int64_t position) noexcept nogil:
    """The number of the member that agrees with `position` in all the set's digits."""
    cdef const Digit* digit
    cdef int64_t number = 0
    cdef int i
    if ranks.listed != NULL:
        return number_of(ranks, position)
    for i in range(ranks.digit_count):
        digit = &ranks.digits[i]
        number *= digit.count
        number += coordinate_at(&ranks.geometry.groups[digit.group], position) // digit.step % digit.count
    return number


cdef bint follows_axes(const RankSet* ranks) noexcept nogil:
    """Whether the group is a lattice of positions. It is not if a digit cuts across a group's scattered axes."""
    cdef const Digit* digit
    cdef const AxisGroup* group
    cdef int64_t weight, edge
    cdef int i, axis, end
    for i in range(ranks.digit_count):
        digit = &ranks.digits[i]
        group, weight = &ranks.geometry.groups[digit.group], 1
        for axis in range(group.axis_count - 1, 0, -1):
            weight *= group.axes[axis].size
            for end in range(2):
                edge = digit.step * digit.count if end else digit.step
                if max(edge, weight) % min(edge, weight):
                    return False
    return ranks.listed == NULL


cdef void add_level(Lattice* lattice, int64_t stride, int64_t count) noexcept nogil:
    cdef int i = lattice.levels
    while i and lattice.strides[i - 1] < stride:
        lattice.strides[i], lattice.counts[i] = lattice.strides[i - 1], lattice.counts[i - 1]
        i -= 1
    lattice.strides[i], lattice.counts[i] = stride, count
    lattice.levels += 1


cdef void close_lattice(Lattice* lattice) noexcept nogil:
    """Merge the levels that continue each other, and fill in the extents."""
    cdef int i, kept = 0
    for i in range(lattice.levels):
        if kept and lattice.strides[kept - 1] == lattice.strides[i] * lattice.counts[i]:
            lattice.strides[kept - 1] = lattice.strides[i]
            lattice.counts[kept - 1] *= lattice.counts[i]
        else:
            lattice.strides[kept], lattice.counts[kept] = lattice.strides[i], lattice.counts[i]
            kept += 1
    lattice.levels, lattice.extents[kept] = kept, 1
    for i in range(kept - 1, -1, -1):
        lattice.extents[i] = (lattice.counts[i] - 1) * lattice.strides[i] + lattice.extents[i + 1]


cdef void list_levels(const RankSet* ranks, int64_t step, Lattice* levels) noexcept nogil:
    """The group's digits as strides, still in the group's order: one for each axis that a digit spans."""
    cdef const Digit* digit
    cdef const AxisGroup* group
    cdef int64_t weight, low, high
    cdef int i, axis
    levels.levels = 0
    for i in range(ranks.digit_count):
        digit = &ranks.digits[i]
        group = &ranks.geometry.groups[digit.group]
        weight = group.size
        for axis in range(group.axis_count):
            high = min(digit.step * digit.count, weight)
            weight //= group.axes[axis].size
            low = max(digit.step, weight)
            if low < high:
                levels.strides[levels.levels] = low // weight * group.axes[axis].stride * step
                levels.counts[levels.levels] = high // low
                levels.levels += 1


cdef void to_lattice(const RankSet* ranks, int64_t first, int64_t step, Lattice* lattice) noexcept nogil:
    """The integers first + step * position, for a group that follows its axes and a positive step."""
    cdef Lattice levels
    cdef int i
    list_levels(ranks, step, &levels)
    lattice.origin, lattice.levels = first + step * ranks.origin, 0
    for i in range(levels.levels):
        add_level(lattice, levels.strides[i], levels.counts[i])
    close_lattice(lattice)


# One block of a lattice: its levels from `level` on, moved to `origin`.
cdef struct Block:
    const Lattice* lattice
    int level
    int64_t origin


cdef inline int64_t stride_of(Block block) noexcept nogil:
    return block.lattice.strides[block.level] if block.level < block.lattice.levels else 0


cdef int64_t count_common(Block a, Block b, int64_t start, int64_t stop) noexcept nogil:
    """How many integers of [start, stop) are in both. Where both are periodic, one period is counted."""
    cdef int64_t period = 0, total = 0, turns, i
    start = max(start, a.origin, b.origin)
    stop = min(stop, a.origin + a.lattice.extents[a.level], b.origin + b.lattice.extents[b.level])
    if start >= stop:
        return 0
    if stride_of(a) < stride_of(b):
        a, b = b, a
    cdef int64_t coarse = stride_of(a), fine = stride_of(b)
    if coarse == 0:
        return 1
    if fine and not mul_overflows(coarse // gcd(coarse, fine), fine, &period) and period <= (stop - start) // 2:
        turns = (stop - start) // period
        return turns * count_common(a, b, start, start + period) + count_common(a, b, start + turns * period, stop)
    for i in range((start - a.origin) // coarse, (stop - 1 - a.origin) // coarse + 1):
        total += count_common(Block(a.lattice, a.level + 1, a.origin + i * coarse), b, start, stop)
    return total


cdef int64_t common_before(
    const RankSet* ranks, int64_t first, int64_t step, int64_t number, const Lattice* other
) noexcept nogil:
    """How many of the members numbered below `number`, taken as in `to_lattice`, are in `other`.

    Those members are one lattice for each digit: the digits before it as in `number`, itself less, the rest free.
    """
    cdef Lattice levels, below
    cdef int64_t origin = first + step * ranks.origin, weight = ranks.size, total = 0, value
    cdef int i, k
    list_levels(ranks, step, &levels)
    if levels.levels == 0:
        levels.levels, levels.strides[0], levels.counts[0] = 1, 1, 1
    for i in range(levels.levels):
        weight //= levels.counts[i]
        value, number = number // weight, number % weight
        if value == 0:
            continue
        below.levels = 0
        add_level(&below, levels.strides[i], value)
        for k in range(i + 1, levels.levels):
            add_level(&below, levels.strides[k], levels.counts[k])
        close_lattice(&below)
        total += count_common(Block(&below, 0, origin), Block(other, 0, other.origin), 0, INT64_MAX)
        if number == 0:
            break
        origin += value * levels.strides[i]
    return total
