"""Accept users' arrays and dtypes: whatever passes here is host memory whose bytes are its values.

torch is never imported: whoever holds a tensor has imported it already.
"""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from layoutmath.core.checks cimport int_tuple

import sys

import numpy as np

from layoutmath.errors import LayoutError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    const int NPY_USERDEF  # the first type number that is not built into NumPy
    bint holds_references "PyDataType_REFCHK"(cnp.dtype dtype) noexcept
    # Both steal the reference to `dtype`.
    object new_empty "PyArray_Empty"(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)
    object new_zeros "PyArray_Zeros"(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)

cdef enum:
    DLPACK_CPU = 1

cdef dict modules = sys.modules


cpdef cnp.ndarray as_array(object value, str name):
    """`value` as a plain ndarray, to be read."""
    cdef cnp.ndarray array = <cnp.ndarray>value if cnp.PyArray_CheckExact(value) else convert(value, name, False)
    check_plain(array.descr, name)
    return array


cpdef cnp.ndarray as_output(object value, str name):
    """`value` as a plain ndarray, to be written."""
    cdef cnp.ndarray array = <cnp.ndarray>value if cnp.PyArray_CheckExact(value) else convert(value, name, True)
    check_plain(array.descr, name)
    if not cnp.PyArray_ISWRITEABLE(array):
        raise LayoutError(f"{name} is read-only; pass a writable array, such as a copy")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) and may_overlap_itself(array):
        raise LayoutError(
            f"{name} has shape {(<object>array).shape} and strides {(<object>array).strides}, so its elements may "
            "share memory, as in a broadcast view; pass a copy"
        )
    return array


cpdef object like(cnp.ndarray result, object original):
    """`result` in the kind of array that `original` is."""
    if cnp.PyArray_CheckExact(original) or not is_instance(original, "torch", "Tensor"):
        return result
    torch = modules["torch"]
    if result.descr.type_num >= NPY_USERDEF and is_small_float(result.dtype.name):
        return torch.from_numpy(result.view(f"i{result.itemsize}")).view(getattr(torch, result.dtype.name))
    return torch.from_numpy(result)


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
    cdef Span first = span(a), second = span(b)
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


cdef bint is_instance(object value, str module, str kind) except -1:
    """`isinstance`, for a class whose module need not have been imported."""
    return isinstance(value, getattr(modules.get(module), kind, ()))


cdef bint is_small_float(str dtype_name) except -1:
    """Whether this is a dtype that torch and ml_dtypes share by name, and NumPy lacks."""
    return dtype_name == "bfloat16" or dtype_name.startswith("float8_")


cdef cnp.ndarray convert(object value, str name, bint writing):
    """Everything but an exact ndarray."""
    if isinstance(value, cnp.ndarray):
        if is_instance(value, "numpy.ma", "MaskedArray"):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; pass its filled() or its data")
        return np.asarray(value)
    if is_instance(value, "torch", "Tensor"):
        return view_tensor(value, name, writing)
    if isinstance(value, np.generic) and not writing:
        return np.asarray(value)

    kind = type(value).__name__
    if not isinstance(value, type) and is_on_device(value):
        raise LayoutError(f"{name} is a {kind} outside this process's CPU memory; copy it to a NumPy array first")
    way_out = "" if writing else "; numpy.asarray converts most other things"
    raise TypeError(f"{name} must be a NumPy array or a torch CPU tensor, not {kind}{way_out}")


cdef bint is_on_device(object value) except -1:
    if not hasattr(value, "__dlpack_device__"):
        return hasattr(value, "__cuda_array_interface__")
    try:
        return value.__dlpack_device__()[0] != DLPACK_CPU
    except BufferError:  # spread over several devices, or on one that DLPack does not know
        return True


cdef cnp.ndarray view_tensor(object tensor, str name, bint writing):
    torch = modules["torch"]
    if hasattr(tensor, "to_local"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which stands for all ranks' shards; use to_local()")
    if not tensor.is_cpu:
        raise LayoutError(f"{name} is on the device '{tensor.device}', but must be in CPU memory; use cpu()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise LayoutError(f"{name} is a sparse, nested or opaque tensor, but must be dense; use to_dense() or unbind()")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise LayoutError(
                f"{name} is a lazily conjugated or negated view, which cannot be written in place; "
                "use resolve_conj().resolve_neg()"
            )
        tensor = tensor.resolve_conj().resolve_neg()

    cdef cnp.dtype dtype = convert_torch_dtype(tensor.dtype, f"the dtype of {name}")
    try:
        if dtype.type_num < NPY_USERDEF:
            return tensor.numpy()
        return tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(dtype)
    except (RuntimeError, TypeError, ValueError) as error:
        raise LayoutError(f"{name} is a tensor whose memory NumPy cannot view; pass a plain one ({error})") from None


cdef dict torch_dtypes = {}


cdef cnp.dtype convert_torch_dtype(object value, str name):
    dtype = torch_dtypes.get(value)
    if dtype is None:
        dtype_name = str(value).removeprefix("torch.")
        if is_small_float(dtype_name):
            import ml_dtypes
            scalar = getattr(ml_dtypes, dtype_name, None)
        else:
            scalar = np.bool_ if dtype_name == "bool" else getattr(np, dtype_name, None)
        if scalar is None:
            raise LayoutError(f"{name} is {value}, which NumPy lacks; view the tensor as integers of the same width")
        dtype = torch_dtypes[value] = np.dtype(scalar)
    return dtype


cdef cnp.dtype convert_dtype(object value, str name):
    if is_instance(value, "torch", "dtype"):
        return convert_torch_dtype(value, name)
    if isinstance(value, str):
        try:
            return np.dtype(value)
        except (TypeError, ValueError, SyntaxError):
            import ml_dtypes  # noqa: F401  (it teaches NumPy its names)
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


cdef Span span(cnp.ndarray array) noexcept:
    cdef size_t start = <size_t>cnp.PyArray_DATA(array)
    cdef size_t stop = start + cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t reach
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            return Span(0, 0)
        reach = (array.shape[axis] - 1) * array.strides[axis]
        if reach < 0:
            start += reach
        else:
            stop += reach
    return Span(start, stop)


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
