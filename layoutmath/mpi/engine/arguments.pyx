"""Read a collective's arguments: one array or a list, tuple or dict of them, and the numbers that go with it.

The *structure* of such an argument is None for one array, `(list, length)`, `(tuple, length)` or `(dict, sorted keys)`.
"""

cimport numpy as cnp
from libc.stdint cimport uint64_t

from layoutmath.core.arrays cimport Span as Extent, as_array, span
from layoutmath.core.checks cimport MAX_SIZE, read_int
from layoutmath.core.kernels.reduce cimport op_code, reduction_of

from collections.abc import Mapping

from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    const int NPY_HALF, NPY_USERDEF


cpdef tuple flatten(object x, str name):
    """The structure of `x`, and its values in order."""
    if cnp.PyArray_CheckExact(x):
        return None, [x]
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple, len(x)), list(x)
    if not isinstance(x, Mapping):
        return None, [x]
    if not all([isinstance(key, str) for key in x]) and not all([type(key) is int for key in x]):
        raise TypeError(f"the keys of {name} must be all strings or all integers, not {list(x)!r:.200}")
    keys = tuple(sorted(x))
    return (dict, keys), [x[key] for key in keys]


cpdef list match(object structure, object out, str name):
    """The values of `out`, which must have this structure; or, if it is None, as many Nones."""
    if out is None:
        return [None] if structure is None else [None] * (len(structure[1]) if structure[0] is dict else structure[1])
    given, values = flatten(out, name)
    if given != structure and (given is None or structure is None or given[1] != structure[1]):
        raise LayoutError(f"{name} is {describe(given):.200}, but must be {describe(structure):.200}")
    for index, value in enumerate(values):
        if value is None:
            raise TypeError(f"{names(structure, name)[index]} must be an array, not None")
    return values


cpdef object rebuild(object structure, list values):
    """The inverse of `flatten`."""
    if structure is None:
        return values[0]
    return dict(zip(structure[1], values)) if structure[0] is dict else structure[0](values)


cpdef list as_arrays(object structure, list values, str name):
    try:
        return [as_array(value, name) for value in values]
    except (TypeError, LayoutError):
        if structure is None:
            raise
    # Naming each entry takes longer than accepting it, so that waits until one is known to be bad.
    return [as_array(value, entry) for value, entry in zip(values, names(structure, name))]


cpdef uint64_t signature(list arrays) except? 0:
    """A hash of the arrays' shapes and dtypes, for this process's caches."""
    cdef uint64_t state = 0
    cdef cnp.ndarray array
    cdef int axis
    for array in arrays:
        state = mix(state, array.descr.type_num << 8 | array.ndim)
        if not is_simple(array.descr):
            state = mix(state, hash(repr(array.descr)))
        for axis in range(array.ndim):
            state = mix(state, array.shape[axis])
    return state


cdef object outline(object x, list values, int depth):
    """The structure of an argument that nests to `depth`, and the types in it, for a key. Values go on `values`."""
    if x is None:
        return None
    if depth and (type(x) is list or type(x) is tuple or type(x) is dict):
        structure, entries = flatten(x, "")
        return structure, *[outline(entry, values, depth - 1) for entry in entries]
    values.append(x)
    return type(x)


cdef object frozen(object option):
    """A key that only the same option has, as 1, 1.0 and True are not. A TypeError if the option could change."""
    if option is None or type(option) is int or type(option) is str or type(option) is Layout:
        return option
    if isinstance(option, (list, tuple)):
        return tuple([frozen(entry) for entry in option])
    if isinstance(option, cnp.ndarray):
        return frozenset([(option.dtype, frozen(option.tolist()))])
    if isinstance(option, (cnp.dtype, bool, float, type, cnp.generic, range)) or type(option).__name__ == "dtype":
        return frozenset([(type(option), option)])
    raise TypeError


def extents(list arrays):
    """The addresses at which each array starts and stops."""
    cdef Extent extent
    found = []
    for array in arrays:
        extent = span(<cnp.ndarray?>array)
        found.append((extent.start, extent.stop))
    return found


cdef bint is_simple(cnp.dtype dtype) noexcept:
    """Whether a dtype's type number says all there is to it."""
    return (
        (dtype.type_num < cnp.NPY_OBJECT or dtype.type_num == NPY_HALF or dtype.type_num >= NPY_USERDEF)
        and cnp.PyArray_ISNBO(dtype.byteorder)
    )


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept:
    state = (state + word + 1) * 0x9E3779B97F4A7C15ULL
    state = (state ^ state >> 32) * 0xD6E8FEB86659FD93ULL
    return state ^ state >> 32


def describe(structure):
    """A structure in words. Lists and tuples read the same, so that ranks may mix them."""
    if structure is None:
        return "one array"
    if structure[0] is dict:
        return f"a dict with the keys {[key if type(key) is int else str(key) for key in structure[1]]}"
    return f"a list of length {structure[1]}"


def names(structure, str name):
    """What errors call each value of the argument `name`."""
    if structure is None:
        return [name]
    keys = structure[1] if structure[0] is dict else range(structure[1])
    return [f"{name}[{key if type(key) is int else str(key)!r}]" for key in keys]


cpdef int read_rank(value, str name, int size) except -1:
    rank = read_int(value, name, -MAX_SIZE)
    if not 0 <= rank < size:
        raise LayoutError(f"{name} is {rank}, but the communicator's ranks are 0 to {size - 1}")
    return rank


def read_axis(value):
    return read_int(value, "axis", -MAX_SIZE)


def read_axis_names(value, str name):
    """One name of a mesh axis or a list of them, as a tuple."""
    axes = (value,) if isinstance(value, str) else value
    if not isinstance(axes, (list, tuple)) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"{name} must be an axis name or a list of them, not {value!r:.80}")
    return tuple(axes)


def check_reduction(dtype, op, str op_name, str name):
    """Refuse an `op` that is unknown, or that means nothing for `dtype`."""
    reduction_of(dtype, op_code(op, op_name), name)
