"""Read a collective's arguments: the leaves of its tree, and the numbers that go with them."""

cimport numpy as cnp
from libc.stdint cimport uint64_t

from layoutmath.core.arrays cimport ByteRange, as_operand, byte_range, deliver, device_of, footprint
from layoutmath.core.checks cimport MAX_SIZE, read_int
from layoutmath.core.kernels.reduce cimport op_code, reduction_of
from layoutmath.core.layout cimport Layout
from layoutmath.mpi.engine.trees cimport names

from layoutmath.core.libraries import TORCH
from layoutmath.errors import LayoutError
from layoutmath.mpi.engine import plain_values
from layoutmath.mpi.engine.plain_values import PLAIN_VALUES

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    const int NPY_HALF, NPY_USERDEF

cdef dict plain_devices = plain_values.DEVICES


cpdef list as_operands(object structure, list leaves, str name):
    """Each leaf as an ndarray or a `DeviceArray`, to be read."""
    try:
        return [leaf_operand(leaf, name) for leaf in leaves]
    except (TypeError, LayoutError):
        if structure is None:
            raise
    # Naming each leaf takes longer than accepting it, so that waits until one is known to be bad.
    return [leaf_operand(leaf, entry) for leaf, entry in zip(leaves, names(structure, name))]


cdef inline object leaf_operand(object leaf, str name):
    return PLAIN_VALUES.footprint(leaf, name) if is_plain_value(leaf) else as_operand(leaf, name, False)


cdef bint is_plain_value(object leaf) except -1:
    return not cnp.PyArray_CheckExact(leaf) and type(leaf) in plain_devices


cpdef list devices_of(list leaves):
    """For each leaf that has been accepted, where a result like it goes."""
    return [
        None if cnp.PyArray_CheckExact(leaf) else plain_devices.get(type(leaf)) or device_of(leaf) for leaf in leaves
    ]


cpdef list deliver_all(list results, object devices):
    return [deliver(result, device) for result, device in zip(results, devices)]


cpdef uint64_t signature(list arrays) except? 0:
    """A hash of the arrays' shapes and dtypes, for this process's caches."""
    cdef uint64_t state = 0
    for operand in arrays:
        state = with_array(state, footprint(operand))
    return state


cdef uint64_t with_array(uint64_t state, cnp.ndarray array) except? 0:
    cdef int axis
    state = with_dtype(state, array)
    for axis in range(array.ndim):
        state = mix(state, array.shape[axis])
    return state


cdef uint64_t dtypes_signature(list arrays) except? 0:
    """The same of their dtypes and their numbers of dims."""
    cdef uint64_t state = 0
    for operand in arrays:
        state = with_dtype(state, footprint(operand))
    return state


cdef inline uint64_t with_dtype(uint64_t state, cnp.ndarray array) except? 0:
    state = mix(state, array.descr.type_num << 8 | array.ndim)
    return state if is_simple(array.descr) else mix(state, hash(repr(array.descr)))


cdef uint64_t with_shape(uint64_t digest, tuple shape) except 0:
    """A call's digest with a shape mixed in. Like any, it is never a refusal, and its lowest bit is free."""
    for length in shape:
        digest = mix(digest, length)
    return mix(digest, len(shape)) & ~1ULL or 2


cdef object frozen(object option):
    """A key that only the same option has, as 1, 1.0 and True are not. A TypeError if the option could change."""
    if is_frozen(option):
        return option
    if isinstance(option, (list, tuple)):
        return tuple([frozen(entry) for entry in option])
    if isinstance(option, cnp.ndarray):
        return frozenset([(option.dtype, frozen(option.tolist()))])
    if isinstance(option, (cnp.dtype, bool, float, type, cnp.generic, range)) or TORCH.owns_dtype(option):
        return frozenset([(type(option), option)])
    raise TypeError


cdef inline bint is_frozen(object option) noexcept:
    if type(option) is tuple:
        for entry in <tuple>option:
            if type(entry) is tuple or not is_frozen(entry):
                return False
        return True
    return option is None or type(option) is int or type(option) is str or type(option) is Layout


def extents(list arrays):
    """The addresses at which each array starts and stops."""
    cdef ByteRange extent
    found = []
    for array in arrays:
        extent = byte_range(footprint(array))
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
