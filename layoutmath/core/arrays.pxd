# The one place where users' arrays and dtypes are accepted. `name` is always the argument's name, for the error.
cimport numpy as cnp
from libc.stdint cimport int64_t

# A plain ndarray of plain bytes, from an ndarray, a NumPy scalar or a CPU tensor. It shares the memory of `value`
# wherever that holds the values themselves. An exact ndarray is returned as it is.
cpdef cnp.ndarray as_array(object value, str name)

# The same, for writing: always the memory of `value`, writable, with no two elements at one address.
cpdef cnp.ndarray as_output(object value, str name)

# `result` as a torch tensor on the same memory if `original` is a torch tensor, else `result` itself.
cpdef object like(cnp.ndarray result, object original)

# A NumPy dtype of plain bytes, from a dtype, a scalar type, a name such as "bfloat16", or a torch dtype.
cpdef object as_dtype(object value, str name)

# Whether the address ranges of two arrays meet. False is certain; arrays that only interleave give True.
cpdef bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept

# A new C-ordered array, allocated by NumPy (which asks for huge pages). `dtype` must be a NumPy dtype object.
cdef cnp.ndarray empty(const int64_t* shape, int ndim, object dtype)
cdef cnp.ndarray zeros(const int64_t* shape, int ndim, object dtype)


cdef struct Span:
    size_t start, stop


# The addresses from an array's lowest byte to just past its highest; (0, 0) if it is empty.
cdef Span span(cnp.ndarray array) noexcept
