"""Between a device's arrays and the pack cursors: each cursor's elements cross in chunks of a bounded size."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.kernels.boxes import DST, SRC, packed_range
from layoutmath.core.libraries.device_arrays import ArrayBox, DeviceArray
from layoutmath.mpi.engine.steps import Region

HOST_BYTES = 32 << 20  # for the chunks of all cursors of a call
LARGEST_CHUNK, SMALLEST_CHUNK = 4 << 20, 16 << 10  # bytes


class _Chunk(NamedTuple):
    """The elements of a region from `first` on, on the host."""

    first: int
    elements: NDArray[Any]


class DeviceStaging:
    """For one call on these arrays, of which at most `cursors` regions are open at once."""

    def __init__(self, arrays: Sequence[Any], cursors: int) -> None:
        self._arrays = arrays
        self._chunk_bytes = max(SMALLEST_CHUNK, min(LARGEST_CHUNK, HOST_BYTES // max(cursors, 1)))
        self._chunks: dict[int, _Chunk] = {}  # by cursor

    def move(self, cursor: int, region: Region, position: int, memory: memoryview, writing: bool) -> None:
        """Write the elements of `region` from `position` on out of `memory`, or read them into it.

        A chunk is read when it is first needed, and written as soon as it is full.
        """
        array: DeviceArray = self._arrays[region.buffer]
        left = np.frombuffer(memory, np.uint8).view(array.dtype)
        while len(left):
            chunk = self._chunks.pop(cursor, None)
            if chunk is None or not position:  # a cursor starts again if its call's first check fails
                count = min(self._chunk_bytes // array.dtype.itemsize, region.size - position)
                start = region.start + position
                elements = np.empty(count, array.dtype) if writing else read_range(array, start, count, region.boxes)
                chunk = _Chunk(position, elements)
            ahead = chunk.elements[position - chunk.first :]
            count = min(len(left), len(ahead))
            if writing:
                ahead[:count] = left[:count]
            else:
                left[:count] = ahead[:count]
            left, position = left[count:], position + count
            if count < len(ahead):
                self._chunks[cursor] = chunk
            elif writing:
                write_range(array, region.start + chunk.first, chunk.elements, region.boxes)


def read_range(array: DeviceArray, start: int, count: int, boxes: NDArray[np.int64] | None = None) -> NDArray[Any]:
    """So many elements of the source side of `boxes`, in the order of the wire, or else of the array in C order."""
    elements = np.empty(count, array.dtype)
    for box, part in _parts(array, boxes, SRC, start, elements):
        array.read(box, part)
    return elements


def write_range(array: DeviceArray, start: int, elements: NDArray[Any], boxes: NDArray[np.int64] | None = None) -> None:
    for box, part in _parts(array, boxes, DST, start, elements):
        array.write(box, part)


def chunk_ranges(array: DeviceArray, nbytes: int = LARGEST_CHUNK) -> Iterator[tuple[int, int]]:
    """The start and the count of each chunk of a whole array."""
    step = nbytes // array.dtype.itemsize
    return ((start, min(step, array.size - start)) for start in range(0, array.size, step))


def on_host(operand: Any) -> Iterator[NDArray[Any]]:
    """An operand's elements, to be read: a device's in chunks, and the host's as they are."""
    if isinstance(operand, DeviceArray):
        yield from (read_range(operand, start, count) for start, count in chunk_ranges(operand))
    else:
        yield operand


def _parts(
    array: DeviceArray, boxes: NDArray[np.int64] | None, side: int, start: int, elements: NDArray[Any]
) -> Iterator[tuple[ArrayBox, NDArray[Any]]]:
    """Boxes of the array, each with the stretch of `elements` that it is."""
    if boxes is None:
        shape = array.shape or (1,)
        c_order = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
        boxes = np.array([[0, 0, *shape, *c_order, *c_order]], np.int64)
    for offset, shape, strides, position in packed_range(boxes, side, start, start + len(elements)):
        part = elements[position - start :][: prod(shape)]
        yield ArrayBox(offset, shape, strides), part.reshape(shape)
