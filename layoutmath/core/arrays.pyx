"""Accept users' arrays and dtypes. All but NumPy's go through the table in `libraries`."""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from layoutmath.core.checks cimport int_tuple

import sys
from importlib import import_module

import numpy as np

from layoutmath.core.libraries import TORCH, library_of
from layoutmath.core.libraries.device_arrays import DeviceArray
from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    bint holds_references "PyDataType_REFCHK"(cnp.dtype dtype) noexcept
    # Both steal the reference to `dtype`.
    object new_empty "PyArray_Empty"(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)
    object new_zeros "PyArray_Zeros"(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)


cpdef cnp.ndarray as_array(object value, str name):
    """`value` as a plain ndarray, to be read."""
    operand = as_operand(value, name, False)
    return <cnp.ndarray>operand if cnp.PyArray_CheckExact(operand) else operand.to_host()


cpdef cnp.ndarray as_output(object value, str name):
    """`value` as a plain ndarray, to be written."""
    operand = as_operand(value, name, True)
    if not cnp.PyArray_CheckExact(operand):
        raise LayoutError(f"{name} is on the device '{operand.device.handle}', but must be in CPU memory")
    return <cnp.ndarray>operand


cpdef object as_operand(object value, str name, bint writing):
    """`value` as a plain ndarray on the same memory or, if that is not the host's, as a `DeviceArray`."""
    operand = value if cnp.PyArray_CheckExact(value) else convert(value, name, writing)
    cdef cnp.ndarray array = footprint(operand)
    check_plain(array.descr, name)
    if writing:
        check_writable(array, name)
    return operand


cpdef int check_writable(cnp.ndarray array, str name) except -1:
    if not cnp.PyArray_ISWRITEABLE(array):
        raise LayoutError(f"{name} is read-only; pass a writable array, such as a copy")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) and may_overlap_itself(array):
        raise LayoutError(
            f"{name} has shape {(<object>array).shape} and strides {(<object>array).strides}, so its elements may "
            "share memory, as in a broadcast view; pass a copy"
        )
    return 0


cpdef object device_of(object value):
    """The `Device` of an array that has been accepted, or None for NumPy's."""
    if isinstance(value, (cnp.ndarray, cnp.generic)) or value is None:
        return None
    library = library_of(value)
    return None if library is None else library.device_of(value)


cpdef object allocate_on(object device, tuple shape, object dtype):
    """A new operand, which `deliver` will turn into an array on `device`."""
    if device is not None:
        device.library.check_dtype(dtype, device)
    return np.empty(shape, dtype) if device is None or device.on_host else DeviceArray.empty(shape, dtype, device)


cpdef object deliver(object result, object device):
    """An operand as an array on `device`."""
    if not cnp.PyArray_CheckExact(result):
        return result.value
    return result if device is None else device.library.from_host(result, device)


cpdef object like(cnp.ndarray result, object original):
    """`result` in the kind of array that `original` is, and on its device."""
    return deliver(result, device_of(original))


cpdef object as_dtype(object value, str name):
    """`value` as a NumPy dtype."""
    cdef cnp.dtype dtype = value if isinstance(value, cnp.dtype) else convert_dtype(value, name)
    if dtype.type_num < cnp.NPY_OBJECT:
        return dtype
    check_plain(dtype, name)
    if (<object>dtype).subdtype is not None:
        raise LayoutError(f"{name} is {dtype}, which has a shape of its own; add that to the array's shape instead")
    if dtype.type_num in (cnp.NPY_STRING, cnp.NPY_UNICODE) and not dtype.itemsize:
        raise LayoutError(f"{name} is {dtype}, a string of no length; give one, as in 'S8'")
    return dtype


cpdef bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Whether the address ranges of `a` and `b` meet."""
    cdef ByteRange first = byte_range(a), second = byte_range(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


cdef cnp.ndarray empty(const int64_t* shape, int ndim, object dtype):
    return allocate(shape, ndim, <cnp.dtype?>dtype, False)


cdef cnp.ndarray zeros(const int64_t* shape, int ndim, object dtype):
    return allocate(shape, ndim, <cnp.dtype?>dtype, True)


cdef inline cnp.ndarray allocate(const int64_t* shape, int ndim, cnp.dtype dtype, bint zeroed):
    cdef const cnp.npy_intp* dims = <const cnp.npy_intp*>shape
    Py_INCREF(dtype)
    try:
        return <cnp.ndarray>(new_zeros(ndim, dims, dtype, 0) if zeroed else new_empty(ndim, dims, dtype, 0))
    except ValueError as error:
        raise LayoutError(f"NumPy cannot make a {dtype} array of shape {int_tuple(shape, ndim)}: {error}") from None


cdef inline int check_plain(cnp.dtype dtype, str name) except -1:
    if holds_references(dtype):
        raise LayoutError(
            f"{name} has dtype {dtype}, which holds pointers to objects and cannot be moved as bytes; "
            "convert it to numbers or fixed-width strings"
        )
    return 0


cdef object convert(object value, str name, bint writing):
    """Everything but an exact ndarray."""
    if isinstance(value, cnp.ndarray):
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; pass its filled() or its data")
        return np.asarray(value)
    if isinstance(value, cnp.generic) and not writing:
        return np.asarray(value)
    if type(value) is DeviceArray:
        return value

    library = library_of(value)
    if library is not None:
        value = library.accept(value, name, writing)
        device, array = library.device_of(value), library.footprint(value, name)
        return array if device.on_host else DeviceArray(value, device, array)
    kind = type(value).__name__
    on_device = hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")
    if on_device and not isinstance(value, type):
        raise LayoutError(f"{name} is a {kind} outside this process's CPU memory; copy it to a NumPy array first")
    way_out = "" if writing else "; numpy.asarray converts most other things"
    raise TypeError(f"{name} must be a NumPy array, or an array with __dlpack__ such as a tensor, not {kind}{way_out}")


cdef cnp.dtype convert_dtype(object value, str name):
    if TORCH.owns_dtype(value):
        return TORCH.numpy_dtype(value, name)
    if isinstance(value, str):
        try:
            return np.dtype(value)
        except (TypeError, ValueError, SyntaxError):
            import_module("ml_dtypes")  # which teaches NumPy its names
        try:
            return np.dtype(value)
        except (TypeError, ValueError, SyntaxError):
            raise LayoutError(f"{name} is {value!r:.80}, which names no dtype; try 'float32' or 'bfloat16'") from None
    if value is not None:  # which NumPy would take for float64
        try:
            return np.dtype(value)
        except (TypeError, ValueError):
            pass
    raise TypeError(f"{name} must be a dtype or the name of one, not {type(value).__name__} {value!r:.80}")


cdef ByteRange byte_range(cnp.ndarray array) noexcept:
    cdef size_t start = <size_t>cnp.PyArray_DATA(array)
    cdef size_t stop = start + cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t reach
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            return ByteRange(0, 0)
        reach = (array.shape[axis] - 1) * array.strides[axis]
        if reach < 0:
            start += reach
        else:
            stop += reach
    return ByteRange(start, stop)


cdef bint may_overlap_itself(cnp.ndarray array) noexcept:
    """False if each axis steps over all that the finer axes reach, as in any slice or transpose of a whole array."""
    cdef Py_ssize_t step, finer, reach
    cdef int axis, other
    for axis in range(array.ndim):
        if array.shape[axis] < 2:
            continue
        step = abs(array.strides[axis])
        reach = cnp.PyArray_ITEMSIZE(array)
        for other in range(array.ndim):
            finer = abs(array.strides[other])
            if other != axis and finer <= step:
                reach += (array.shape[other] - 1) * finer
        if step < reach:
            return True
    return False
