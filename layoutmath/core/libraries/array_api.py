"""Any library whose arrays have `__dlpack__`. Results are made through the array API standard, or by `from_dlpack`."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries import dlpack
from layoutmath.core.libraries.base import Device, Library, ThreadState
from layoutmath.errors import LayoutError


class ArrayApi(Library):
    def __init__(self, name: str) -> None:
        self.name = name

    def device_of(self, value: Any) -> Device:
        handle, info = getattr(value, "device", None), self._info()
        # A library may keep even arrays in the host's memory on a device of their own.
        if dlpack.is_on_cpu(value) and (info is None or handle == info.default_device()):
            return Device(self, None, "cpu")
        return Device(self, handle, repr(handle))

    def find_device(self, kind: str) -> Device | None:
        info = self._info()
        if kind == "cpu" or info is None:
            return Device(self, None, "cpu")
        handle = next((device for device in info.devices() if repr(device) == kind), info.default_device())
        return self.device_of(self.module.empty(0, device=handle))

    def accept(self, value: Any, name: str, writing: bool) -> Any:
        if not dlpack.is_on_cpu(value) and not hasattr(value, "__array_namespace__"):
            raise LayoutError(
                f"{name} is a {type(value).__name__} outside this process's CPU memory, and its library does not "
                "follow the array API standard; copy it to a NumPy array first"
            )
        return value

    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        return dlpack.view(value, name)

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        module = sys.modules.get(self.name)
        if device.on_host:
            return module.from_dlpack(array) if module is not None and hasattr(module, "from_dlpack") else array
        return self.module.asarray(array, device=device.handle)

    def check_dtype(self, dtype: np.dtype[Any], device: Device) -> None:
        self.from_host(np.empty(0, dtype), device)

    def to_host(self, value: Any) -> NDArray[Any]:
        return dlpack.view(value, "an array", on_cpu=True)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> Any:
        own_dtype = self.from_host(np.empty(0, dtype), device).dtype
        return self.module.empty(tuple(shape), dtype=own_dtype, device=device.handle)

    def _info(self) -> Any:
        inspect = getattr(sys.modules.get(self.name), "__array_namespace_info__", None)
        return None if inspect is None else inspect()


class CuPy(Library):
    """Its functions take no `device=`, but work on the current one."""

    name, array_type = "cupy", "ndarray"

    def device_of(self, value: Any) -> Device:
        return Device(self, value.device.id, "cuda")

    def find_device(self, kind: str) -> Device | None:
        return Device(self, self.module.cuda.Device().id, "cuda")

    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        return dlpack.array_at(value.data.ptr, value.shape, value.strides, value.dtype, True, value)

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        with self.module.cuda.Device(device.handle):
            return self.module.asarray(array)

    def thread_state(self) -> ThreadState:
        cuda = self.module.cuda
        if not cuda.is_available():
            return []
        device, stream = cuda.Device(), cuda.get_current_stream()
        return [lambda: device, lambda: stream]

    def to_host(self, value: Any) -> NDArray[Any]:
        array: NDArray[Any] = value.get()
        return array

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> Any:
        with self.module.cuda.Device(device.handle):
            return self.module.empty(shape, dtype)

    def stack(self, parts: list[Any]) -> Any:
        with parts[0].device:
            return self.module.stack(parts)

    def copy(self, value: Any) -> Any:
        with value.device:
            return value.copy()

    def assign(self, target: Any, index: Any, values: Any) -> Any:
        with target.device:
            return super().assign(target, index, values)
