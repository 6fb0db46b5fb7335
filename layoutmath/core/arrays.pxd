# The one place where users' arrays and dtypes are accepted. `name` is always the argument's name, for the error.
cimport numpy as cnp
from libc.stdint cimport int64_t

# A plain ndarray of plain bytes, from an array of any library or a NumPy scalar. It shares the memory of `value`
# wherever that is the host's and holds the values themselves. An exact ndarray is returned as it is.
cpdef cnp.ndarray as_array(object value, str name)

# The same, for writing: always the memory of `value`, writable, with no two elements at one address.
cpdef cnp.ndarray as_output(object value, str name)
cpdef int check_writable(cnp.ndarray array, str name) except -1

# `result` as an array of the library and on the device of `original`; on the same memory, if that is the host's.
cpdef object like(cnp.ndarray result, object original)

# For callers that take a device's array a piece at a time. An *operand* is a plain ndarray or a `DeviceArray`.
cpdef object as_operand(object value, str name, bint writing)
cpdef object device_of(object value)
cpdef object allocate_on(object device, tuple shape, object dtype)
cpdef object deliver(object result, object device)


cdef inline cnp.ndarray footprint(object operand):
    """An operand's shape, dtype and addresses. Never touch its elements: they may be a device's."""
    return <cnp.ndarray>operand if cnp.PyArray_CheckExact(operand) else <cnp.ndarray?>operand.footprint


# A NumPy dtype of plain bytes, from a dtype, a scalar type, a name such as "bfloat16", or a torch dtype.
cpdef object as_dtype(object value, str name)

# Whether the address ranges of two arrays meet. False is certain; arrays that only interleave give True.
cpdef bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept

# A new C-ordered array, allocated by NumPy (which asks for huge pages). `dtype` must be a NumPy dtype object.
cdef cnp.ndarray empty(const int64_t* shape, int ndim, object dtype)
cdef cnp.ndarray zeros(const int64_t* shape, int ndim, object dtype)


cdef struct ByteRange:
    size_t start, stop


# The addresses from an array's lowest byte to just past its highest; (0, 0) if it is empty.
cdef ByteRange byte_range(cnp.ndarray array) noexcept
