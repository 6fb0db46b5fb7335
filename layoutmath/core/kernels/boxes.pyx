"""Arithmetic on tables of strided boxes: the one place where a box is split.

A table is an int64 array of shape `(boxes, 2 + 3 * loops)`, with rows as `transfers.pxd` describes them. Whoever moves
a plan through a buffer of limited size cuts its boxes here, and hands the parts to the copy kernel.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, add_overflows, mul_overflows, read_int

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()

# The two sides of a box. Each is also the column of that side's offset.
SRC = 0
DST = 1

cdef enum:
    MAX_LOOPS = 2 * MAX_DIMS + 1  # a plan's, and one for the bytes of an element
    MAX_WORDS = 2 + 3 * MAX_LOOPS
    MAX_NEW_ROWS = 1 << 22  # what one call may add to the rows that it was given


@cython.final
cdef class _Rows:
    """A table that grows."""

    cdef int64_t* data
    cdef Py_ssize_t width, count, capacity, limit

    def __cinit__(self, Py_ssize_t width, Py_ssize_t given):
        self.width, self.limit = width, given + MAX_NEW_ROWS

    def __dealloc__(self):
        free(self.data)

    cdef int append(self, const int64_t* row) except -1:
        cdef int64_t* larger
        if self.count == self.limit:
            raise LayoutError(f"the boxes fall into more than {MAX_NEW_ROWS:,} further parts, which is the limit")
        if self.count == self.capacity:
            larger = <int64_t*>realloc(self.data, (2 * self.capacity + 16) * self.width * sizeof(int64_t))
            if larger == NULL:
                raise MemoryError
            self.data, self.capacity = larger, 2 * self.capacity + 16
        memcpy(self.data + self.count * self.width, row, self.width * sizeof(int64_t))
        self.count += 1
        return 0

    cdef cnp.ndarray to_array(self):
        cdef cnp.ndarray table = np.empty((self.count, self.width), np.int64)
        if self.count:
            memcpy(cnp.PyArray_DATA(table), self.data, cnp.PyArray_NBYTES(table))
        return table


cdef inline int64_t* strides_of(int64_t* box, int loops, int side) noexcept:
    return box + 2 + (1 + side) * loops


cdef inline int64_t reach_of(int64_t* box, int loops, int side) noexcept:
    """How far the last element of one side is from its first."""
    cdef int64_t reach = 0
    cdef int i
    for i in range(loops):
        reach += (box[2 + i] - 1) * strides_of(box, loops, side)[i]
    return reach


cdef inline int64_t* row_of(cnp.ndarray table, Py_ssize_t row) noexcept:
    return <int64_t*>cnp.PyArray_DATA(table) + row * table.shape[1]


cdef cnp.ndarray read_table(object given):
    """The table in C order, once it is known that no sum over its boxes overflows."""
    cdef cnp.ndarray table = cnp.PyArray_FROM_OF(given, cnp.NPY_ARRAY_CARRAY_RO)
    cdef int64_t* box
    cdef int64_t size, last, reach
    cdef Py_ssize_t row
    cdef int i, side, loops
    cdef bint sound
    if table.dtype != np.int64 or table.ndim != 2 or table.shape[1] % 3 != 2 or table.shape[1] > MAX_WORDS:
        raise LayoutError(f"table must be int64 of shape (boxes, 2 + 3 * loops), with at most {MAX_LOOPS} loops")
    loops = table.shape[1] // 3
    for row in range(table.shape[0]):
        box, size, sound = row_of(table, row), 1, True
        for i in range(loops):
            sound = sound and box[2 + i] >= 1 and not mul_overflows(size, box[2 + i], &size)
        for side in range(2):
            last = box[side]
            for i in range(loops):
                sound = sound and 0 <= strides_of(box, loops, side)[i] < MAX_SIZE
                sound = sound and not mul_overflows(box[2 + i] - 1, strides_of(box, loops, side)[i], &reach)
                sound = sound and not add_overflows(last, reach, &last)
            sound = sound and box[side] >= 0 and last < MAX_SIZE
        if not sound or size > MAX_SIZE:
            raise LayoutError(f"box {row} of table has a count below 1, a negative entry, or reaches past 2**62")
    return table


cdef int read_side(object side) except -1:
    if side not in (SRC, DST):
        raise LayoutError(f"side is {side!r:.40}, but must be SRC or DST")
    return side


cdef cnp.ndarray for_each_box(object bounds, cnp.ndarray table):
    cdef cnp.ndarray each = np.empty(table.shape[0], np.int64)
    np.copyto(each, bounds)
    return each


def spans(table, side):
    """For each box, the first position on one side and the one after its last, as two arrays."""
    cdef cnp.ndarray boxes = read_table(table)
    cdef cnp.ndarray stops = np.empty(boxes.shape[0], np.int64)
    cdef int which = read_side(side)
    cdef int64_t* box
    cdef Py_ssize_t row
    for row in range(boxes.shape[0]):
        box = row_of(boxes, row)
        (<int64_t*>cnp.PyArray_DATA(stops))[row] = box[which] + reach_of(box, boxes.shape[1] // 3, which) + 1
    return boxes[:, which].copy(), stops


def clip(table, side, start, stop):
    """The parts of the boxes that lie in `[start, stop)` on one side, and for each part the row that it came from.

    `start` and `stop` are numbers, or arrays with one for each box. Offsets stay as they are. If the loops of a box
    nest on that side, it falls into at most two parts for each loop, and they come in ascending order.
    """
    cdef cnp.ndarray boxes = read_table(table)
    cdef cnp.ndarray starts = for_each_box(start, boxes), stops = for_each_box(stop, boxes)
    cdef cnp.ndarray counts = np.empty(boxes.shape[0], np.int64)
    cdef _Rows parts = _Rows(boxes.shape[1], boxes.shape[0] * (1 + boxes.shape[1]))
    cdef int which = read_side(side)
    cdef int64_t box[MAX_WORDS]
    cdef int64_t low, high
    cdef Py_ssize_t row, before
    for row in range(boxes.shape[0]):
        memcpy(box, row_of(boxes, row), boxes.shape[1] * sizeof(int64_t))
        low = max((<int64_t*>cnp.PyArray_DATA(starts))[row], 0)
        high = min((<int64_t*>cnp.PyArray_DATA(stops))[row], MAX_SIZE)
        before = parts.count
        if low < high:
            clip_box(parts, box, boxes.shape[1] // 3, which, low, high)
        (<int64_t*>cnp.PyArray_DATA(counts))[row] = parts.count - before
    return parts.to_array(), np.repeat(np.arange(boxes.shape[0]), counts)


def packed_range(table, side, start, stop):
    """Elements `start` to `stop` of one side in wire order, as parts: each an offset, shape, strides and place."""
    cdef cnp.ndarray boxes = read_table(table)
    cdef int which = read_side(side), loops = boxes.shape[1] // 3
    counts, strides = boxes[:, 2:2 + loops], boxes[:, 2 + (1 + which) * loops:2 + (2 + which) * loops]
    # The size of each box, then that of one turn of each of its loops.
    sizes = np.cumprod(np.column_stack([counts, np.ones(len(counts), np.int64)])[:, ::-1], axis=1)[:, ::-1]
    places = np.cumsum(sizes[:, 0]) - sizes[:, 0]
    parts, _ = clip(np.column_stack([boxes[:, which], places, counts, strides, sizes[:, 1:]]), DST, start, stop)
    return [(row[0], tuple(row[2:2 + loops]), tuple(row[2 + loops:2 + 2 * loops]), row[1]) for row in parts.tolist()]


cdef int clip_box(_Rows parts, int64_t* box, int loops, int side, int64_t start, int64_t stop) except -1:
    """Split the loop with the longest stride: turns that lie inside stay together, and the others are split in turn."""
    cdef int64_t* strides = strides_of(box, loops, side)
    cdef int64_t first = box[side], last = first + reach_of(box, loops, side)
    cdef int i, outer = -1
    if last < start or stop <= first:
        return 0
    if start <= first and last < stop:
        return parts.append(box)
    for i in range(loops):
        if box[2 + i] > 1 and (outer < 0 or strides[i] > strides[outer]):
            outer = i

    cdef int64_t count = box[2 + outer], step = strides[outer], src = box[0], dst = box[1]
    cdef int64_t inner = last - first - (count - 1) * step  # the reach of one turn
    cdef int64_t turn = 0 if start <= first + inner else (start - first - inner - 1) // step + 1
    cdef int64_t touching = min((stop - 1 - first) // step + 1, count)
    cdef int64_t inside = 0 if stop <= first + inner else min((stop - 1 - first - inner) // step + 1, count)
    while turn < touching:
        box[0] = src + turn * strides_of(box, loops, 0)[outer]
        box[1] = dst + turn * strides_of(box, loops, 1)[outer]
        box[2 + outer] = inside - turn if start <= box[side] and turn < inside else 1
        turn += box[2 + outer]
        clip_box(parts, box, loops, side, start, stop)
    box[0], box[1], box[2 + outer] = src, dst, count
    return 0


def simplify(table):
    """The same boxes in as few loops as it takes, but at least one, ordered by their strides in dst.

    The last loop of a box is its innermost. Boxes with fewer loops than others start with loops of one turn.
    """
    cdef cnp.ndarray boxes = read_table(table)
    cdef int loops = boxes.shape[1] // 3, room = max(loops, 1), most = 1
    cdef cnp.ndarray result = np.zeros((boxes.shape[0], 2 + 3 * room), np.int64)
    cdef Py_ssize_t row
    result[:, 2:2 + room] = 1
    for row in range(boxes.shape[0]):
        most = max(most, merge_loops(row_of(result, row), room, row_of(boxes, row), loops))
    used = [2 + block * room + loop for block in range(3) for loop in range(room - most, room)]
    return result.take([0, 1, *used], axis=1)


cdef int merge_loops(int64_t* result, int room, int64_t* box, int loops) noexcept:
    """Fill the loops of `result` from the last to the first, and return how many that took."""
    cdef int64_t* src = strides_of(box, loops, 0)
    cdef int64_t* dst = strides_of(box, loops, 1)
    cdef int order[MAX_LOOPS]
    cdef int i, loop, at, repeating = 0
    for loop in range(loops):
        if box[2 + loop] > 1:
            at = repeating
            while at and dst[order[at - 1]] >= dst[loop]:
                order[at] = order[at - 1]
                at -= 1
            order[at] = loop
            repeating += 1

    cdef int64_t* counts = result + 2
    cdef int64_t* new_src = strides_of(result, room, 0)
    cdef int64_t* new_dst = strides_of(result, room, 1)
    result[0], result[1] = box[0], box[1]
    at = room
    for i in range(repeating):
        loop = order[i]
        if at < room and src[loop] == counts[at] * new_src[at] and dst[loop] == counts[at] * new_dst[at]:
            counts[at] *= box[2 + loop]
        else:
            at -= 1
            counts[at], new_src[at], new_dst[at] = box[2 + loop], src[loop], dst[loop]
    return room - at


def run_lengths(table):
    """For each box, its size if only its last loop repeats and is contiguous on both sides; else 0."""
    cdef cnp.ndarray boxes = read_table(table)
    cdef cnp.ndarray lengths = np.empty(boxes.shape[0], np.int64)
    cdef int i, loops = boxes.shape[1] // 3
    cdef int64_t* box
    cdef int64_t length
    cdef Py_ssize_t row
    for row in range(boxes.shape[0]):
        box, length = row_of(boxes, row), 1
        for i in range(loops):
            if box[2 + i] == 1:
                continue
            if i < loops - 1 or strides_of(box, loops, 0)[i] != 1 or strides_of(box, loops, 1)[i] != 1:
                length = 0
                break
            length = box[2 + i]
        (<int64_t*>cnp.PyArray_DATA(lengths))[row] = length
    return lengths


def source_ranges(table, gap):
    """The sorted starts and stops of ranges that cover the source side, and every gap in it of at most `gap`."""
    cdef cnp.ndarray boxes = read_table(table)
    cdef int64_t longest = read_int(gap, "gap", 0)
    cdef _Rows ranges = _Rows(2, boxes.shape[0])
    cdef Py_ssize_t row
    for row in range(boxes.shape[0]):
        cover_box(ranges, row_of(boxes, row), boxes.shape[1] // 3, longest)

    # Sorted apart, a start and the stop before it still show where nothing is covered.
    starts, stops = np.sort(ranges.to_array().T)
    apart = np.flatnonzero(starts[1:] - stops[:ranges.count - 1] > longest)
    return np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[ranges.count - 1:])


cdef int cover_box(_Rows ranges, int64_t* box, int loops, int64_t gap) except -1:
    """From the shortest stride up, a loop either lengthens the range or, if it leaves longer gaps, repeats it."""
    cdef int64_t* strides = strides_of(box, loops, 0)
    cdef int64_t counts[MAX_LOOPS]
    cdef int64_t length = 1
    cdef bint grew = True
    cdef int i
    memcpy(counts, box + 2, loops * sizeof(int64_t))
    while grew:
        grew = False
        for i in range(loops):
            if counts[i] > 1 and strides[i] - length <= gap:
                length += (counts[i] - 1) * strides[i]
                counts[i], grew = 1, True
    return repeat_range(ranges, box[0], length, counts, strides, loops, gap)


cdef int repeat_range(
    _Rows ranges, int64_t start, int64_t length, const int64_t* counts, const int64_t* strides, int loops, int64_t gap
) except -1:
    cdef int64_t[2] new = [start, start + length]
    cdef int64_t* previous
    cdef int64_t turn
    if loops:
        for turn in range(counts[0]):
            repeat_range(ranges, start + turn * strides[0], length, counts + 1, strides + 1, loops - 1, gap)
        return 0
    if ranges.count:
        previous = ranges.data + 2 * (ranges.count - 1)
        if previous[0] <= start and start - previous[1] <= gap:
            previous[1] = max(previous[1], new[1])
            return 0
    return ranges.append(new)


def restride(table, side, shape, strides):
    """The boxes for an array of this shape that is not in C order on one side, but has these strides.

    Each loop must walk along one axis, as a plan's do.
    """
    cdef cnp.ndarray boxes = read_table(table).copy()
    cdef int which = read_side(side), loops = boxes.shape[1] // 3
    if len(boxes):
        columns = [which, *range(2 + (1 + which) * loops, 2 + (2 + which) * loops)]
        flat, moved = boxes[:, columns], 0
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            flat, index = np.divmod(flat, length)
            moved = moved + index * stride
        boxes[:, columns] = moved
    return boxes
