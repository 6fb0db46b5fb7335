cimport numpy as cnp
from libc.stdint cimport uint64_t

cpdef list as_operands(object structure, list leaves, str name)
cdef bint is_plain_value(object leaf) except -1
cpdef list devices_of(list leaves)
cpdef list deliver_all(list results, object devices)
cpdef uint64_t signature(list arrays) except? 0
cdef uint64_t with_array(uint64_t state, cnp.ndarray array) except? 0
cdef uint64_t dtypes_signature(list arrays) except? 0
cdef uint64_t with_shape(uint64_t digest, tuple shape) except 0
cdef object frozen(object option)
cpdef int read_rank(value, str name, int size) except -1
cdef bint is_simple(cnp.dtype dtype) noexcept
