"""Turn users' integers and sequences into checked C values. Every limit of the kernels is in the `.pxd`."""

from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t

from operator import index

import numpy as np

from layoutmath.errors import LayoutError


cdef int64_t convert_int(object value, str name, int64_t least) except? -1:
    """The slow half of `read_int`: NumPy integers, and every refusal."""
    try:
        number = None if isinstance(value, (bool, np.bool_)) else index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r:.80}")
    if least <= number <= MAX_SIZE:
        return number
    shown = number if number.bit_length() <= 128 else f"a number of {number.bit_length()} bits"
    bound = f"at least {least}" if number < least else "at most 2**62"
    raise LayoutError(f"{name} is {shown}, but must be {bound}")


cdef object as_sequence(object values, str name):
    """A list, tuple, range or NumPy array, as it is. Sets and iterators have no reliable order or length."""
    if isinstance(values, (tuple, list, range)) or (isinstance(values, np.ndarray) and values.ndim):
        return values
    raise TypeError(f"{name} must be a list, a tuple or a NumPy array, not {type(values).__name__} {values!r:.80}")


cdef tuple copy_items(object values, str name, Py_ssize_t most):
    """The slow half of `snapshot`. It slices, since a range may be too long for `len`."""
    cdef tuple items = None if len(as_sequence(values, name)[most:most + 1]) else tuple(values)
    if items is None or len(items) > most:
        raise LayoutError(f"{name} has more than {most:,} entries, which is the limit")
    return items


cdef int read_ints(object values, str name, int64_t least, int64_t* out, int most) except -1:
    """Fill `out` from a sequence of at most `most` integers in [least, MAX_SIZE], and return their count."""
    cdef int overflow = 0
    cdef Py_ssize_t i, count = read_small_ints(values, least, out, most)
    if count >= 0:
        return <int>count
    cdef tuple items = snapshot(values, name, most)
    count = len(items)
    for i in range(count):
        if PyLong_CheckExact(items[i]):
            out[i] = PyLong_AsLongLongAndOverflow(items[i], &overflow)
            if not overflow and least <= out[i] <= MAX_SIZE:
                continue
        out[i] = convert_int(items[i], f"{name}[{i}]", least)
    return <int>count


cdef tuple int_tuple(const int64_t* values, Py_ssize_t count):
    cdef tuple result = PyTuple_New(count)
    cdef object item
    cdef Py_ssize_t i
    for i in range(count):
        item = values[i]
        Py_INCREF(item)
        PyTuple_SET_ITEM(result, i, item)
    return result


cdef int64_t checked_product(const int64_t* values, Py_ssize_t count, str name) except -1:
    """The product of non-negative values. Zeros do not excuse the rest, whose strides must fit too."""
    cdef int64_t product = 1
    cdef bint empty = False
    cdef Py_ssize_t i
    for i in range(count):
        if values[i] == 0:
            empty = True
        elif mul_overflows(product, values[i], &product) or product > MAX_SIZE:
            raise LayoutError(f"{name} is {int_tuple(values, count)}, whose product overflows the limit of 2**62")
    return 0 if empty else product


def as_int(value, str name, int64_t least=0):
    """`read_int`, for plain Python modules."""
    return read_int(value, name, least)


def as_ints(values, str name, int64_t least=0):
    """A sequence of integers as a tuple, for plain Python modules."""
    items = snapshot(values, name, MAX_TABLE)
    return tuple([read_int(value, f"{name}[{i}]", least) for i, value in enumerate(items)])
