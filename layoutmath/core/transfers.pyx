"""One rank's transfers, in compiled storage. The format of a box is in the `.pxd`."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memcpy

import numpy as np

from layoutmath.core.values import Box

cnp.import_array()

cdef str NOT_MADE_HERE = "a Transfer comes from plan.sends(rank) or plan.receives(rank)"


cdef inline int compare(int64_t a, int64_t b) noexcept nogil:
    return (a > b) - (a < b)


cdef int compare_entries(const void* left, const void* right) noexcept nogil:
    cdef const Entry* a = <const Entry*>left
    cdef const Entry* b = <const Entry*>right
    return compare(a.term, b.term) or compare(a.src, b.src) or compare(a.dst, b.dst)


cdef int compare_boxes(const void* left, const void* right) noexcept nogil:
    """By dst_offset and then by src_offset: no two boxes of a transfer share both."""
    cdef const int64_t* a = <const int64_t*>left
    cdef const int64_t* b = <const int64_t*>right
    return compare(a[1], b[1]) or compare(a[0], b[0])


cdef bint strictly_ordered(const Entry* entries, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(1, count):
        if compare_entries(&entries[i - 1], &entries[i]) >= 0:
            return False
    return True


@cython.final
cdef class Transfers:
    """What one rank sends, or receives: a read-only sequence with a `Transfer` for each rank that it deals with.

    >>> import layoutmath as lm
    >>> rows = lm.Layout(lm.Mesh({"tp": 2}), ("tp",))
    >>> list(lm.plan((4, 3), rows, lm.Layout(rows.mesh)).receives(1))
    [Transfer(src=0, dst=1, size=6), Transfer(src=1, dst=1, size=6)]
    """

    def __dealloc__(self):
        free(self.entries)
        free(self.boxes)

    cdef int merge(self) except -1 nogil:
        """Sort the entries, and join those of one pair of ranks, with the boxes in an order that both ends find."""
        cdef Py_ssize_t i, kept = 0, filled = 0, width = 2 + 3 * self.loops
        cdef size_t row_bytes = width * sizeof(int64_t)
        cdef int64_t* boxes
        cdef Entry entry
        if strictly_ordered(self.entries, self.count):
            return 0
        qsort(self.entries, self.count, sizeof(Entry), compare_entries)
        if strictly_ordered(self.entries, self.count):
            return 0
        boxes = <int64_t*>malloc(self.box_count * row_bytes)
        if boxes == NULL:
            with gil:
                raise MemoryError
        for i in range(self.count):
            entry = self.entries[i]
            memcpy(boxes + filled * width, self.boxes + entry.first_box * width, entry.box_count * row_bytes)
            entry.first_box = filled
            filled += entry.box_count
            if not kept or compare_entries(&self.entries[kept - 1], &entry):
                self.entries[kept] = entry
                kept += 1
                continue
            self.entries[kept - 1].size += entry.size
            self.entries[kept - 1].box_count += entry.box_count
            if i + 1 == self.count or compare_entries(&self.entries[i + 1], &entry):
                entry = self.entries[kept - 1]
                qsort(boxes + entry.first_box * width, entry.box_count, row_bytes, compare_boxes)
        free(self.boxes)
        self.boxes, self.box_capacity, self.count = boxes, self.box_count, kept
        return 0

    cdef Transfer item(self, Py_ssize_t index):
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.owner, transfer.entry = self, self.entries[index]
        return transfer

    @property
    def _table(self):
        """All the boxes as one array, transfer by transfer. Each row is the sender, the receiver and then a box."""
        cdef Py_ssize_t i, box, boxes = 0, width = 2 + 3 * self.loops
        for i in range(self.count):
            boxes += self.entries[i].box_count
        cdef cnp.ndarray table = np.empty((boxes, 2 + width), np.int64)
        cdef int64_t* row = <int64_t*>cnp.PyArray_DATA(table)
        for i in range(self.count):
            for box in range(self.entries[i].first_box, self.entries[i].first_box + self.entries[i].box_count):
                row[0], row[1] = self.entries[i].src, self.entries[i].dst
                memcpy(row + 2, self.boxes + box * width, width * sizeof(int64_t))
                row += 2 + width
        return table

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        try:
            chosen = range(self.count)[index]
        except IndexError:
            raise IndexError(f"index is {index}, but there are {self.count} transfers") from None
        except TypeError:
            raise TypeError(f"index must be an integer or a slice, not {type(index).__name__} {index!r:.80}") from None
        return [self.item(i) for i in chosen] if isinstance(chosen, range) else self.item(chosen)

    def __iter__(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            yield self.item(i)

    def __repr__(self):
        return f"<{self.count} transfers: {', '.join(map(repr, self[:4]))}{', ...' if self.count > 4 else ''}>"


@cython.final
cdef class Transfer:
    """All that rank `src` gives rank `dst`: `size` elements, in strided `boxes`.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"tp": 2})
    >>> transfer = lm.plan((4, 6), lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))).sends(0)[1]
    >>> transfer.boxes
    (Box(shape=(2, 3), src_offset=3, src_strides=(6, 1), dst_offset=0, dst_strides=(3, 1)),)
    """

    def __init__(self):
        raise TypeError(NOT_MADE_HERE)

    @property
    def src(self):
        """The sending rank."""
        return self.entry.src

    @property
    def dst(self):
        """The receiving rank. It equals `src` in a rank's copy to itself."""
        return self.entry.dst

    @property
    def size(self):
        """The number of elements."""
        return self.entry.size

    @property
    def term(self):
        """Which term of a reduction this is. Terms are reduced in ascending order; it is 0 if nothing is reduced."""
        return self.entry.term

    @property
    def boxes(self):
        """A tuple of `Box`. Sender and receiver get the same boxes in the same order."""
        rows = self._table.tolist()
        src, dst = 2 + self.owner.loops, 2 + 2 * self.owner.loops
        return tuple([Box(row[2:src], row[0], row[src:dst], row[1], row[dst:]) for row in map(tuple, rows)])

    @property
    def _table(self):
        if self.owner is None:
            raise TypeError(NOT_MADE_HERE)
        cdef Py_ssize_t width = 2 + 3 * self.owner.loops
        cdef cnp.ndarray table = np.empty((self.entry.box_count, width), np.int64)
        memcpy(cnp.PyArray_DATA(table), self.owner.boxes + self.entry.first_box * width, cnp.PyArray_NBYTES(table))
        return table

    def __eq__(self, other):
        if not isinstance(other, Transfer):
            return NotImplemented
        return compare_entries(&self.entry, &(<Transfer>other).entry) == 0 and self.boxes == other.boxes

    def __hash__(self):
        return hash((self.src, self.dst, self.term, self.size))

    def __repr__(self):
        term = f", term={self.term}" if self.entry.term else ""
        return f"Transfer(src={self.src}, dst={self.dst}, size={self.size}{term})"
