"""Growable C arrays. A zeroed one is empty, and its owner frees `at`. All of them share one size limit."""

from libc.stdint cimport int64_t
from libc.stdlib cimport qsort, realloc

from layoutmath.errors import LayoutError


cdef int refuse_size() except -1 nogil:
    with gil:
        raise LayoutError(
            f"the answer has more than {MAX_ITEMS:,} separate pieces, which is the limit;"
            " use larger blocks or fewer ranks, or work on a part of the tensor at a time"
        )


cdef int grow(void* at, Py_ssize_t* capacity, Py_ssize_t needed, size_t item_size) except -1 nogil:
    """Make room for `needed` items. `at` is the address of the array's pointer."""
    if needed > MAX_ITEMS:
        refuse_size()
    cdef Py_ssize_t room = min(max(needed, 4 * capacity[0], 16), MAX_ITEMS)
    cdef void* moved = realloc((<void**>at)[0], room * item_size)
    if moved == NULL:
        with gil:
            raise MemoryError(f"no room for {room * item_size:,} bytes")
    (<void**>at)[0] = moved
    capacity[0] = room
    return 0


cdef int compare_ints(const void* a, const void* b) noexcept nogil:
    cdef int64_t left = (<const int64_t*>a)[0], right = (<const int64_t*>b)[0]
    return (left > right) - (left < right)


cdef void sort_unique(Ints* ints, Py_ssize_t start) noexcept nogil:
    """Sort the values from `start` on, and drop those that repeat."""
    cdef Py_ssize_t i, kept = start + 1
    if ints.size - start < 2:
        return
    qsort(ints.at + start, ints.size - start, sizeof(int64_t), compare_ints)
    for i in range(start + 1, ints.size):
        if ints.at[i] != ints.at[kept - 1]:
            ints.at[kept] = ints.at[i]
            kept += 1
    ints.size = kept
