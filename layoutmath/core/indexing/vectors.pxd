from libc.stdint cimport int64_t

cdef enum:
    MAX_ITEMS = 1 << 23  # runs, boxes or transfers in one rank's answer


cdef struct Ints:
    int64_t* at
    Py_ssize_t size, capacity


cdef int refuse_size() except -1 nogil
cdef int grow(void* at, Py_ssize_t* capacity, Py_ssize_t needed, size_t item_size) except -1 nogil
cdef void sort_unique(Ints* ints, Py_ssize_t start) noexcept nogil


cdef inline int push_int(Ints* ints, int64_t value) except -1 nogil:
    if ints.size == ints.capacity:
        grow(&ints.at, &ints.capacity, ints.size + 1, sizeof(int64_t))
    ints.at[ints.size] = value
    ints.size += 1
    return 0


cdef inline Py_ssize_t count_below(const int64_t* ascending, Py_ssize_t size, int64_t value) noexcept nogil:
    cdef Py_ssize_t low = 0, high = size, middle
    while low < high:
        middle = (low + high) >> 1
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
