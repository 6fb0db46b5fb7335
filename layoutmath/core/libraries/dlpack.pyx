"""The memory behind `__dlpack__`, as a NumPy array. `numpy.from_dlpack` takes neither bfloat16 nor a device's."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from types import SimpleNamespace

import numpy as np

from layoutmath.errors import LayoutError

cdef enum:
    CPU = 1
    READ_ONLY = 1


cdef struct Tensor:  # DLTensor, which also starts the unversioned DLManagedTensor
    void* data
    int32_t device_type, device_id
    int32_t ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; NULL for C order
    uint64_t byte_offset


cdef struct VersionedTensor:  # DLManagedTensorVersioned
    uint32_t major, minor
    void* context
    void* deleter
    uint64_t flags
    Tensor tensor


cdef dict NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
cdef dict SMALL_FLOATS = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def is_on_cpu(value):
    try:
        return value.__dlpack_device__()[0] == CPU
    except (AttributeError, BufferError):  # spread over several devices, or on one that DLPack does not know
        return False


def view(value, str name, *, bint on_cpu=False):
    """An array at the addresses of `value`; with `on_cpu`, at those of a copy if it lies on another device."""
    cdef const VersionedTensor* versioned
    cdef const Tensor* tensor
    cdef bint writable = False  # an unversioned capsule does not say
    capsule = export(value, name, on_cpu and not is_on_cpu(value))
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <VersionedTensor*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise LayoutError(f"{name} has version {versioned.major} of DLPack, but only version 1 is known")
        tensor, writable = &versioned.tensor, not versioned.flags & READ_ONLY
    else:
        tensor = <Tensor*>PyCapsule_GetPointer(capsule, "dltensor")
    if tensor.device_type != CPU and (on_cpu or is_on_cpu(value)):
        raise LayoutError(f"{name} did not hand over its values in CPU memory; copy it to a NumPy array first")

    dtype = dtype_of(tensor, name)
    shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
    strides = [tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim)] if tensor.strides else None
    # The capsule is never marked as used, so it gives the memory back when the array lets go of it.
    return array_at(<size_t>tensor.data + tensor.byte_offset, shape, strides, dtype, writable, capsule)


def array_at(address, shape, strides, dtype, writable, owner):
    """An array of memory that `owner` keeps alive. Making it reads nothing, so the memory may be a device's."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, not writable),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


cdef object export(value, str name, bint copied_to_cpu):
    try:
        if copied_to_cpu:
            return value.__dlpack__(max_version=(1, 0), dl_device=(CPU, 0))
        try:
            return value.__dlpack__(max_version=(1, 0))
        except (TypeError, NotImplementedError):
            return value.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = type(value).__name__
        raise LayoutError(f"{name} is a {kind} that does not share its memory; convert it first ({error})") from None


cdef object dtype_of(const Tensor* tensor, str name):
    if tensor.lanes == 1 and tensor.code in NUMPY_KINDS and tensor.bits in (8, 16, 32, 64, 128):
        return np.dtype(f"{NUMPY_KINDS[tensor.code]}{tensor.bits // 8}")
    if tensor.lanes == 1 and tensor.code in SMALL_FLOATS:
        import ml_dtypes
        dtype = np.dtype(getattr(ml_dtypes, SMALL_FLOATS[tensor.code]))
        if 8 * dtype.itemsize == tensor.bits:
            return dtype
    raise LayoutError(
        f"{name} has DLPack's type {tensor.code} of {tensor.lanes} x {tensor.bits} bits, which NumPy lacks; "
        "view it as integers"
    )
