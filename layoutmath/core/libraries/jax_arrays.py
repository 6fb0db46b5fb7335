"""JAX's arrays. They cannot be changed, so they are never an `out=`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries.base import Device, Index, Library
from layoutmath.errors import LayoutError


class Jax(Library):
    name, array_type = "jax", "Array"

    def device_of(self, value: Any) -> Device:
        device = next(iter(value.devices()))
        return Device(self, device, device.platform)

    def find_device(self, kind: str) -> Device | None:
        device = self.module.local_devices(backend="cpu" if kind == "cpu" else None)[0]
        return Device(self, device, device.platform)

    def accept(self, value: Any, name: str, writing: bool) -> Any:
        if isinstance(value, self.module.core.Tracer):
            raise TypeError(f"{name} is being traced by JAX, and has no values yet; call this outside jit and grad")
        if writing:
            raise LayoutError(f"{name} is a JAX array, which cannot be changed; take the call's result instead")
        if len(value.devices()) > 1:
            raise LayoutError(f"{name} is spread over several devices; pass the data of one of its addressable_shards")
        return value

    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        if self.device_of(value).on_host:
            return np.asarray(value)
        return np.broadcast_to(np.empty((), value.dtype), value.shape)  # nothing that is written can overlap it

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        self.check_dtype(array.dtype, device)
        return self.module.device_put(array, device.handle)

    def check_dtype(self, dtype: np.dtype[Any], device: Device) -> None:
        if self.module.dtypes.canonicalize_dtype(dtype) != dtype:
            raise LayoutError(f"JAX would round a result of {dtype} to 32 bits; turn on jax_enable_x64")

    def to_host(self, value: Any) -> NDArray[Any]:
        return np.asarray(value)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> Any:
        return self.module.numpy.empty(shape, dtype, device=device.handle)

    def stack(self, parts: list[Any]) -> Any:
        return self.module.numpy.stack(parts)

    def copy(self, value: Any) -> Any:
        return value

    def assign(self, target: Any, index: Index, values: Any) -> Any:
        positions = np.ix_(*(np.arange(part.start, part.stop, part.step) for part in index))
        return self._scatter(target, positions, values)

    @cached_property
    def _scatter(self) -> Any:
        """It takes over the memory of `target`. Positions are data, so it is compiled once for each shape."""
        return self.module.jit(lambda target, positions, values: target.at[positions].set(values), donate_argnums=0)
