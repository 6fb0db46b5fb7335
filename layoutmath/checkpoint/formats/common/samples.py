"""Read a few values while a checkpoint is opened: a count of steps, or enough of a tensor to tell it from another."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.chunks import Ranges, Reader
from layoutmath.checkpoint.contents.metadata import Address, Tensor
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.transforms import address_of

_SCRATCH = 1 << 20


def bytes_at(address: Address, start: int, size: int) -> Bytes:
    """No checksum is checked."""
    (chunk, offset), data = address, np.empty(size, np.uint8)
    chunk.read(Ranges.one(offset + start, size).as_boxes(), data, Reader(_SCRATCH))
    return data


def sample(tensor: Tensor, count: int = 1, start: int = 0) -> NDArray[Any]:
    """At most `count` of its elements in C order, from `start` on."""
    count, dtype = min(count, prod(tensor.shape) - start), tensor._kind.dtype.to_numpy()
    if count <= 0:
        return np.empty(0, dtype)
    return bytes_at(address_of(tensor), start * dtype.itemsize, count * dtype.itemsize).view(dtype)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Bit for bit. This reads both whole, so it is for the few tensors that are stored under two names."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    one, other = address_of(first), address_of(second)
    blocks = ((start, min(_SCRATCH, first.nbytes - start)) for start in range(0, first.nbytes, _SCRATCH))
    return one == other or all(np.array_equal(bytes_at(one, *block), bytes_at(other, *block)) for block in blocks)
