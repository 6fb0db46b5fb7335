"""An array outside the host's memory, read and written a box at a time.

All that a library must offer is slices with steps. Each loop of a box walks along one dim, so a box is a slice, unless
a dim has several loops, as under a cyclic cut. Its longest one is then the slice, and the others count a few slices
that are stacked on the device. Either way a box crosses to the host, or from it, in one copy.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries.base import Device, Index


class ArrayBox(NamedTuple):
    """Elements of one array. The offset and the strides count in C order."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class DeviceArray:
    """`value` is the library's array. `footprint` tells its addresses, and its elements must never be touched."""

    def __init__(self, value: Any, device: Device, footprint: NDArray[Any]) -> None:
        self.value, self.device, self.footprint = value, device, footprint
        self.shape, self.dtype, self.size = footprint.shape, footprint.dtype, footprint.size

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: np.dtype[Any], device: Device) -> "DeviceArray":
        value = device.library.empty(shape, dtype, device)
        return cls(value, device, np.broadcast_to(np.empty((), dtype), shape))  # it is new, so nothing overlaps it

    def copy(self) -> "DeviceArray":
        value = self.device.library.copy(self.value)
        return DeviceArray(value, self.device, np.broadcast_to(np.empty((), self.dtype), self.shape))

    def to_host(self) -> NDArray[Any]:
        return self.device.library.to_host(self.value)

    def read(self, box: ArrayBox, out: NDArray[Any]) -> None:
        """Fill `out`, which has the shape of `box`."""
        library, (indices, order, _) = self.device.library, self._slices(box)
        parts = [self.value[index] for index in indices]
        packed = library.to_host(parts[0] if len(parts) == 1 else library.stack(parts))
        ordered = out.transpose(order)
        ordered[...] = packed.reshape(ordered.shape)

    def write(self, box: ArrayBox, values: NDArray[Any]) -> None:
        """The reverse. The caller leaves `values` alone from now on."""
        library, (indices, order, shape) = self.device.library, self._slices(box)
        packed = np.ascontiguousarray(values.transpose(order)).reshape(len(indices), *shape)
        parts = library.from_host(packed, self.device)
        for number, index in enumerate(indices):
            self.value = library.assign(self.value, index, parts[number, ...])

    def _slices(self, box: ArrayBox) -> tuple[list[Index], list[int], list[int]]:
        """The slices that make up a box, the order in which they have its loops, and the shape of each."""
        along: dict[int, int] = {}  # the loop that each dim's slice follows
        steps, shape = [1] * len(self.shape), [1] * len(self.shape)
        for loop, (count, stride) in enumerate(zip(box.shape, box.strides, strict=True)):
            for dim, step in enumerate(self._unravel(stride)) if count > 1 else ():
                if step and count > shape[dim]:
                    along[dim], steps[dim], shape[dim] = loop, step, count
        counted = [loop for loop in range(len(box.shape)) if loop not in along.values()]
        indices = []
        for offsets in product(*(_turns(box.shape[loop], box.strides[loop]) for loop in counted)):
            ends = zip(self._unravel(box.offset + sum(offsets)), shape, steps, strict=True)
            indices.append(tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in ends))
        return indices, counted + [along[dim] for dim in sorted(along)], shape

    def _unravel(self, position: int) -> list[int]:
        return [position // prod(self.shape[dim + 1 :]) % length for dim, length in enumerate(self.shape)]


def _turns(count: int, stride: int) -> Iterator[int]:
    return (turn * stride for turn in range(count))
