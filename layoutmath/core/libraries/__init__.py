"""The one table of array libraries. NumPy needs no entry, and none of the others is ever imported here.

    base            what an entry says, and a `Device` on which its arrays lie
    torch_tensors   PyTorch
    jax_arrays      JAX
    array_api       CuPy, and whatever else has `__dlpack__`
    dlpack          the memory behind `__dlpack__`, as a NumPy array
    device_arrays   an array outside the host's memory, read and written a range at a time

`layoutmath.core.arrays` accepts users' arrays through it.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from layoutmath.core.libraries.array_api import ArrayApi, CuPy
from layoutmath.core.libraries.base import Device, Library
from layoutmath.core.libraries.jax_arrays import Jax
from layoutmath.core.libraries.torch_tensors import Torch

TORCH = Torch()
_TABLE: dict[str, Library] = {library.name: library for library in (TORCH, Jax(), CuPy())}
_by_type: dict[type, Library] = {}


def library_of(value: Any) -> Library | None:
    """The library of anything but a NumPy array, or None if it is no array."""
    if type(value) in _by_type:
        return _by_type[type(value)]
    for library in _TABLE.values():
        if library.owns(value):
            _by_type[type(value)] = library
            return library
    if isinstance(value, type) or not hasattr(value, "__dlpack__"):
        return None
    if hasattr(value, "__array_namespace__"):
        return _any_other(value.__array_namespace__().__name__)
    return _any_other(type(value).__module__.partition(".")[0])


def find_device(label: tuple[str, str]) -> Device | None:
    """This process's device for another's `Device.label`, or None if it has not loaded that library."""
    name, kind = label
    return (_TABLE.get(name) or _any_other(name)).find_device(kind) if name in sys.modules else None


def device_for_dtype(dtype: Any) -> Device | None:
    """Where results go if there is only a dtype to go by: torch's own stand for its CPU tensors."""
    return TORCH.cpu if TORCH.owns_dtype(dtype) else None


def in_callers_state(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to run on another thread under this one's settings, such as torch's grad mode and stream."""
    states = [state for library in _TABLE.values() if library.name in sys.modules for state in library.thread_state()]

    def run(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for state in states:
                stack.enter_context(state())
            return function(*arguments)

    return run if states else function


@cache
def _any_other(module: str) -> Library:
    return ArrayApi(module)
