from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from libc.stdint cimport int64_t

cdef extern from *:
    """
    #define LM_MAX_SIZE ((int64_t)1 << 62)
    """
    # The largest length, rank or rank count. A sum of two smaller values still fits in 64 bits.
    const int64_t MAX_SIZE "LM_MAX_SIZE"
    bint mul_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product) noexcept nogil
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* total) noexcept nogil

cdef enum:
    MAX_DIMS = 64  # of a tensor
    MAX_AXES = 64  # of a mesh
    MAX_PARTS = 4096  # of a cut or an interleave
    MAX_TABLE = 1 << 27  # (start, stop) pairs in one table of boxes: 2 GiB


cdef int64_t convert_int(object value, str name, int64_t least) except? -1
cdef object as_sequence(object values, str name)
cdef tuple copy_items(object values, str name, Py_ssize_t most)
cdef int read_ints(object values, str name, int64_t least, int64_t* out, int most) except -1
cdef tuple int_tuple(const int64_t* values, Py_ssize_t count)
cdef int64_t checked_product(const int64_t* values, Py_ssize_t count, str name) except -1


cdef inline int64_t read_int(object value, str name, int64_t least) except? -1:
    """`value` as an integer in [least, MAX_SIZE]; `name` is the argument, for the error."""
    cdef int overflow = 0
    cdef int64_t number
    if PyLong_CheckExact(value):
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        if not overflow and least <= number <= MAX_SIZE:
            return number
    return convert_int(value, name, least)


cdef inline tuple snapshot(object values, str name, Py_ssize_t most):
    """A sequence's items, at most `most`. Index this and never a user's list, which `__index__` can shorten."""
    if type(values) is tuple and len(<tuple>values) <= most:
        return <tuple>values
    if type(values) is list and len(<list>values) <= most:
        return tuple(<list>values)
    return copy_items(values, name, most)


cdef inline object frozen(object values, str name, Py_ssize_t most):
    """As `snapshot`, but a list of plain ints is not copied: reading those runs no code that could change it."""
    if type(values) is not list or len(<list>values) > most:
        return snapshot(values, name, most)
    for value in <list>values:
        if not PyLong_CheckExact(value):
            return tuple(<list>values)
    return values


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    """For a >= 0 and b > 0."""
    return (a - 1) // b + 1 if a else 0


cdef inline int64_t floor_div(int64_t a, int64_t b) noexcept nogil:
    """For b > 0. C's own division rounds towards zero."""
    return a // b if a >= 0 else -ceil_div(-a, b)


cdef inline int64_t gcd(int64_t a, int64_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a
