"""Read a few values while a checkpoint is opened: a count of steps, or enough of a tensor to tell it from another."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.chunks import Ranges, Reader
from layoutmath.checkpoint.metadata import Tensor
from layoutmath.checkpoint.transforms import address_of

_SCRATCH = 1 << 20


def sample(tensor: Tensor, count: int = 1, start: int = 0) -> NDArray[Any]:
    """At most `count` of its elements in C order, from `start` on. No checksum is checked."""
    values = np.empty(max(min(count, prod(tensor.shape) - start), 0), tensor._kind.dtype.to_numpy())
    if len(values):
        chunk, offset = address_of(tensor)
        wanted = Ranges.one(offset + start * values.itemsize, values.nbytes)
        chunk.read(wanted.as_boxes(), values.view(np.uint8), Reader(_SCRATCH))
    return values


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Bit for bit. This reads both whole, so it is for the few tensors that are stored under two names."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return address_of(first) == address_of(second) or all(
        sample(first, _SCRATCH, start).tobytes() == sample(second, _SCRATCH, start).tobytes()
        for start in range(0, prod(first.shape), _SCRATCH)
    )
