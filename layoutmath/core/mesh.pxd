cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.indexing.vectors cimport count_below


# The rank at each position of a mesh, positions being row-major: an arithmetic progression, or else a table.
cdef struct Ranks:
    int64_t size, least, greatest
    int64_t first, step  # both 0 with a table
    const int64_t* table
    const int64_t* ascending  # the table, sorted
    const int64_t* positions  # where each of those stands in the table


@cython.final
cdef class Mesh:
    cdef tuple names, sizes
    cdef dict strides  # name: (size, distance between neighbouring positions)
    cdef Ranks order
    cdef object listed  # a range, or a tuple
    cdef object storage  # owns the tables of `order`
    cdef Py_hash_t cached_hash

    cdef int place(self, object ranks) except -1
    cdef int64_t position(self, object rank) except -1
    cdef int64_t member(self, object rank) except -1
    cdef tuple axis(self, object name)
    cdef bint lists_same_ranks(self, Mesh other) noexcept


cdef tuple axis_names(object axes, str argument)


cdef inline int64_t rank_at(const Ranks* ranks, int64_t position) noexcept nogil:
    return ranks.table[position] if ranks.table != NULL else ranks.first + position * ranks.step


cdef inline int64_t position_of(const Ranks* ranks, int64_t rank) noexcept nogil:
    """Or -1, for a rank outside the mesh."""
    cdef Py_ssize_t i
    if not ranks.least <= rank <= ranks.greatest:
        return -1
    if ranks.table != NULL:
        i = count_below(ranks.ascending, ranks.size, rank)
        return ranks.positions[i] if ranks.ascending[i] == rank else -1
    if ranks.step == 1:
        return rank - ranks.first
    return -1 if (rank - ranks.first) % ranks.step else (rank - ranks.first) // ranks.step
