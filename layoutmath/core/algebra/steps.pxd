from libc.stdint cimport int64_t

from layoutmath.core.cuts cimport Cut
from layoutmath.core.mesh cimport Mesh


cdef int index_of(Mesh mesh, object name) except -1
cdef int64_t size_of(Mesh mesh, Cut cut) except -1
cdef int64_t stretch_count(Mesh mesh, Cut cut) except -1
cdef int64_t length_after(Mesh mesh, object step, int64_t n) except -2
cdef int64_t even_parts(Mesh mesh, Cut cut, int64_t n) except -1
cdef bint has_no_option(Cut cut) noexcept
