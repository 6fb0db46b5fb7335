"""A save in the background. A process has one at a time, which writes from copies of the shards."""

import atexit
from collections.abc import Callable, Mapping

import numpy as np

from layoutmath.checkpoint.live.shards import Array
from layoutmath.core.kernels.copy import copy_table
from layoutmath.distributed.background import Handle, run_to_the_end

_LONG = 1 << 16  # bytes

_buffers: dict[str, Array] = {}  # kept for the next save, since new memory takes several times as long to fill
_running: list[Handle] = []


def copy(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The last save must have ended."""
    for name in list(_buffers):
        old, new = _buffers[name], arrays.get(name)
        if new is None or (old.dtype, old.shape) != (new.dtype, new.shape):
            del _buffers[name]
    total = sum(array.nbytes for array in arrays.values())
    for name, array in arrays.items():
        if name not in _buffers:
            _buffers[name] = np.empty(array.shape, array.dtype)
        if array.flags.c_contiguous and array.nbytes >= _LONG:
            copy_table(_buffers[name], array, np.array([[0, 0, array.size, 1, 1]]), threads=1, job_bytes=total)
        else:
            _buffers[name][...] = array
    return {name: _buffers[name] for name in arrays}


def start(save: Callable[[], None]) -> Handle:
    _running.append(run_to_the_end(save, "layoutmath save"))
    return _running[-1]


def finish_last() -> None:
    """Wait for the last save, and raise its failure unless its handle has."""
    if _running and not (handle := _running.pop())._waited:
        handle.wait()


atexit.register(_running.clear)  # a handle that is dropped warns of a failure that nobody has heard of
