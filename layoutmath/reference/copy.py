"""The copy of strided boxes, an element at a time."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.errors import LayoutError

Index = tuple[int, ...]


def copy_table(dst: NDArray[Any], src: NDArray[Any], table: NDArray[np.int64]) -> bytes:
    """Copy each box: a row of `src_offset, dst_offset, counts, src_strides, dst_strides`, in C-ordered elements.

    Returns the bytes copied, in their order on the wire.
    """
    if dst.dtype != src.dtype or dst.dtype.hasobject or not dst.flags.writeable:
        raise LayoutError("dst must be writable, and hold plain bytes of the dtype of src")
    if table.dtype != np.int64 or table.ndim != 2 or table.shape[1] % 3 != 2:
        raise LayoutError("table must be int64 of shape (boxes, 2 + 3 * loops)")
    moves: list[tuple[Index, Index]] = []
    for row in table:
        counts, src_strides, dst_strides = row[2:].reshape(3, table.shape[1] // 3).tolist()
        targets = _box_indices(dst, int(row[1]), counts, dst_strides)
        moves += zip(targets, _box_indices(src, int(row[0]), counts, src_strides), strict=True)
    raw = np.dtype((np.void, dst.itemsize))  # assigning a record would skip its padding
    for target, source in moves:
        dst.view(raw)[target] = src.view(raw)[source]
    return b"".join(src.view(raw)[source].tobytes() for _, source in moves)


def _box_indices(array: NDArray[Any], offset: int, counts: list[int], strides: list[int]) -> list[Index]:
    """The elements on one side of a box, in wire order."""
    if any(count < 1 for count in counts) or any(stride < 0 for stride in strides):
        raise LayoutError("counts must be positive, and strides not negative")
    indices = []
    for turns in itertools.product(*map(range, counts)):
        steps = [offset] + [stride for turn, stride in zip(turns, strides, strict=True) for _ in range(turn)]
        index = _unravel(sum(steps), array)
        walked = tuple(map(sum, zip(*(_unravel(step, array) for step in steps), strict=True)))
        if walked != index and not array.flags.c_contiguous:
            raise LayoutError("a box runs off the end of an axis of a strided array")
        indices.append(index)
    return indices


def _unravel(position: int, array: NDArray[Any]) -> Index:
    if not 0 <= position < array.size:
        raise LayoutError("a box reaches outside its array")
    return tuple(map(int, np.unravel_index(position, array.shape)))
