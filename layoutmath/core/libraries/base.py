"""What layoutmath needs to know of an array library."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Index = tuple[Any, ...]  # a slice for each dim, with a start, a stop and a step
ThreadState = list[Callable[[], AbstractContextManager[Any]]]


class Device(NamedTuple):
    """Where arrays of a library lie. None stands for NumPy wherever a device is taken."""

    library: "Library"
    handle: Any  # the library's own
    kind: str  # "cpu" if NumPy can view the memory; otherwise what other ranks need to find a device like it

    @property
    def on_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def label(self) -> tuple[str, str]:
        return self.library.label(self)


class Library(ABC):
    """An entry of the table. Whoever holds one of its arrays has imported the module `name`."""

    name: str
    array_type = ""  # the class of its arrays in that module, if the table knows it by that

    @property
    def module(self) -> Any:
        return sys.modules[self.name]

    def owns(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get(self.name), self.array_type, ()))

    @abstractmethod
    def device_of(self, value: Any) -> Device:
        """Where an array that `accept` has passed lies."""

    @abstractmethod
    def find_device(self, kind: str) -> Device | None:
        """The device of a kind that this process uses now, if it has one."""

    def label(self, device: Device) -> tuple[str, str]:
        """What tells another process to look for a device like this one."""
        return self.name, device.kind

    def accept(self, value: Any, name: str, writing: bool) -> Any:
        """`value` as a plain array whose memory holds its values, or an error that calls it `name`."""
        return value

    @abstractmethod
    def footprint(self, value: Any, name: str) -> NDArray[Any]:
        """A NumPy array with the shape, dtype and addresses of `value`. Only on the host may its elements be used."""

    @abstractmethod
    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        """An array with these values, on the same memory if it can be. The caller leaves `array` alone from now on."""

    def check_dtype(self, dtype: np.dtype[Any], device: Device) -> None:  # noqa: B027
        """Refuse, before anything has moved, a dtype that `from_host` would not keep."""

    def thread_state(self) -> ThreadState:
        """For each setting of this thread that a call depends on, what makes a context that gives it to another."""
        return []

    # The rest serves arrays outside the host's memory.

    def to_host(self, value: Any) -> NDArray[Any]:
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> Any:
        raise NotImplementedError

    def stack(self, parts: list[Any]) -> Any:
        return self.module.stack(parts)

    def copy(self, value: Any) -> Any:
        return self.module.asarray(value, copy=True)

    def assign(self, target: Any, index: Index, values: Any) -> Any:
        """`target` with `values` at `index`: itself, unless the library's arrays cannot be changed."""
        target[index] = values
        return target
