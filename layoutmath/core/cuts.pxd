cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.indexing.division cimport Rule


@cython.final
cdef class Cut:
    cdef readonly tuple axes
    cdef readonly object uneven, unit, sizes, parts, cyclic, ways
    cdef readonly tuple halo
    cdef readonly bint zigzag, periodic
    cdef object bounds, distinct  # own the tables of a Rule

    cdef int check_combination(self) except -1
    cdef dict options(self)
    cdef bint may_duplicate(self) noexcept
    cdef Cut in_equal_parts(self, int64_t parts, str uneven, tuple halo)
    cdef Cut inheriting(self, str uneven)
    cdef int compile(self, int64_t coordinates, Rule* rule) except -1
    cdef str refusal(self, int64_t n, int64_t pieces)


@cython.final
cdef class Interleave:
    cdef readonly tuple parts
    cdef readonly int64_t groups, blocks
    cdef object bounds

    cdef const int64_t* section_bounds(self) noexcept


cdef str read_uneven(object uneven)
