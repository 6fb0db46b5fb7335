"""Regular sets of mesh positions, such as the holders of a cell: numbered, searched and intersected by arithmetic."""

from libc.stdint cimport INT64_MAX, int64_t

from layoutmath.core.checks cimport gcd, mul_overflows
from layoutmath.core.indexing.geometry cimport Slot, coordinate_at, position_for
from layoutmath.core.indexing.vectors cimport count_below


cdef inline int64_t moved(const Group* group, const Digit* digit, int64_t position, int64_t value) noexcept nogil:
    cdef const Slot* slot = &group.geometry.slots[digit.slot]
    cdef int64_t coordinate
    if slot.axis_count == 1:
        return position + value * digit.step * slot.axes[0].stride
    coordinate = coordinate_at(slot, position)
    return position - position_for(slot, coordinate) + position_for(slot, coordinate + value * digit.step)


cdef int64_t member(const Group* group, int64_t number) noexcept nogil:
    """The position that has this number."""
    cdef int64_t position = group.origin
    cdef int i
    if group.listed != NULL:
        return group.listed[number]
    for i in range(group.digit_count - 1, -1, -1):
        position = moved(group, &group.digits[i], position, number % group.digits[i].count)
        number //= group.digits[i].count
    return position


cdef int64_t number_of(const Group* group, int64_t position) noexcept nogil:
    """The inverse of `member`, or -1 for a position outside the group, such as -1."""
    cdef const Digit* digit
    cdef int64_t number = 0, value
    cdef int i
    if position < 0:
        return -1
    if group.listed != NULL:
        number = count_below(group.listed, group.size, position)
        return number if number < group.size and group.listed[number] == position else -1
    for i in range(group.digit_count):
        digit = &group.digits[i]
        value = coordinate_at(&group.geometry.slots[digit.slot], position) // digit.step % digit.count
        number = number * digit.count + value
        position = moved(group, digit, position, -value)
    return number if position == group.origin else -1


cdef bint follows_axes(const Group* group) noexcept nogil:
    """Whether the group is a lattice of positions. It is not if a digit cuts across a slot's scattered axes."""
    cdef const Digit* digit
    cdef const Slot* slot
    cdef int64_t weight, edge
    cdef int i, axis, end
    for i in range(group.digit_count):
        digit = &group.digits[i]
        slot, weight = &group.geometry.slots[digit.slot], 1
        for axis in range(slot.axis_count - 1, 0, -1):
            weight *= slot.axes[axis].size
            for end in range(2):
                edge = digit.step * digit.count if end else digit.step
                if max(edge, weight) % min(edge, weight):
                    return False
    return group.listed == NULL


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


cdef void list_levels(const Group* group, int64_t step, Lattice* levels) noexcept nogil:
    """The group's digits as strides, still in the group's order: one for each axis that a digit spans."""
    cdef const Digit* digit
    cdef const Slot* slot
    cdef int64_t weight, low, high
    cdef int i, axis
    levels.levels = 0
    for i in range(group.digit_count):
        digit = &group.digits[i]
        slot = &group.geometry.slots[digit.slot]
        weight = slot.size
        for axis in range(slot.axis_count):
            high = min(digit.step * digit.count, weight)
            weight //= slot.axes[axis].size
            low = max(digit.step, weight)
            if low < high:
                levels.strides[levels.levels] = low // weight * slot.axes[axis].stride * step
                levels.counts[levels.levels] = high // low
                levels.levels += 1


cdef void to_lattice(const Group* group, int64_t first, int64_t step, Lattice* lattice) noexcept nogil:
    """The integers first + step * position, for a group that follows its axes and a positive step."""
    cdef Lattice levels
    cdef int i
    list_levels(group, step, &levels)
    lattice.origin, lattice.levels = first + step * group.origin, 0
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
    const Group* group, int64_t first, int64_t step, int64_t number, const Lattice* other
) noexcept nogil:
    """How many of the members numbered below `number`, taken as in `to_lattice`, are in `other`.

    Those members are one lattice for each digit: the digits before it as in `number`, itself less, the rest free.
    """
    cdef Lattice levels, below
    cdef int64_t origin = first + step * group.origin, weight = group.size, total = 0, value
    cdef int i, k
    list_levels(group, step, &levels)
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
