cimport numpy as cnp
from libc.stdint cimport uint64_t

cpdef tuple flatten(object x, str name)
cpdef list match(object structure, object out, str name)
cpdef object rebuild(object structure, list values)
cpdef list as_arrays(object structure, list values, str name)
cpdef uint64_t signature(list arrays) except? 0
cdef object outline(object x, list values, int depth)
cdef object frozen(object option)
cpdef int read_rank(value, str name, int size) except -1
cdef bint is_simple(cnp.dtype dtype) noexcept
