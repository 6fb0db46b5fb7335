"""Python's own numbers, text, bytes and None in a collective. Each travels as a small array, and is never pickled."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries.base import Device, Library

_NOTHING = np.empty(0, "S1")


class PlainValues(Library):
    """Results are made by this as by any array library. A device's handle is the type to make."""

    name = "builtins"

    def device_of(self, value: Any) -> Device:
        return DEVICES[type(value)]

    def find_device(self, kind: str) -> Device | None:
        return next(device for device in DEVICES.values() if device.handle.__name__ == kind)

    def label(self, device: Device) -> tuple[str, str]:
        return self.name, device.handle.__name__

    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        if value is None:
            return _NOTHING
        if type(value) is int and value.bit_length() > 63:
            value = hex(value)
        if type(value) is str:
            value = value.encode(errors="surrogatepass")
        if type(value) is bytes:
            return np.frombuffer(value, "S1")
        return np.array(value, np.int64 if type(value) is int else None)

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        kind = device.handle
        if kind is type(None):
            return None
        if array.dtype.kind != "S":
            return array.item()
        data = array.tobytes()
        if kind is bytes:
            return data
        return int(data, 16) if kind is int else data.decode(errors="surrogatepass")


PLAIN_VALUES = PlainValues()
DEVICES = {kind: Device(PLAIN_VALUES, kind, "cpu") for kind in (type(None), bool, int, float, complex, str, bytes)}
