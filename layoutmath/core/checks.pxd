from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

cdef extern from *:
    """
    #define LM_MAX_SIZE ((int64_t)1 << 62)
    #if PY_VERSION_HEX >= 0x030C0000
    #define lm_is_small_int(o) (PyLong_CheckExact(o) && PyUnstable_Long_IsCompact((PyLongObject*)(o)))
    #define lm_small_int_value(o) PyUnstable_Long_CompactValue((PyLongObject*)(o))
    #else
    #define lm_is_small_int(o) (PyLong_CheckExact(o) && (size_t)(Py_SIZE(o) + 1) <= 2)
    #define lm_small_int_value(o) (Py_SIZE(o) ? Py_SIZE(o) * (Py_ssize_t)((PyLongObject*)(o))->ob_digit[0] : 0)
    #endif
    """
    bint is_small_int "lm_is_small_int"(PyObject* value) noexcept
    Py_ssize_t small_int_value "lm_small_int_value"(PyObject* value) noexcept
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
    if is_small_int(<PyObject*>value) and small_int_value(<PyObject*>value) >= least:
        return small_int_value(<PyObject*>value)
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


cdef inline int read_small_ints(object values, int64_t least, int64_t* out, int most) noexcept:
    """The quick half of `read_ints`: a list or tuple of plain ints below 2**30. For anything else it returns -1."""
    if not (type(values) is list or type(values) is tuple) or PySequence_Fast_GET_SIZE(values) > most:
        return -1
    cdef PyObject** items = PySequence_Fast_ITEMS(values)
    cdef Py_ssize_t i, count = PySequence_Fast_GET_SIZE(values)
    for i in range(count):
        if not is_small_int(items[i]) or small_int_value(items[i]) < least:
            return -1
        out[i] = small_int_value(items[i])
    return <int>count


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
