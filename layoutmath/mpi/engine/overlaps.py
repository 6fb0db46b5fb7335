"""What to do when a call's outputs share memory with its other arrays. `Exchange` only comes here on suspicion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.overlaps import Tie, find_overlaps


def separate(
    arrays: list[Any], extents: Sequence[tuple[int, int]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[Tie]:
    """Replace arrays so that no output shares memory with another array. An empty extent marks an input that may."""
    copied, ties = find_overlaps(extents, len(inputs), arrays.__getitem__, lambda i: outputs[i - len(inputs)].name)
    for _, second, _ in ties:
        arrays[second] = np.empty_like(arrays[second], order="C")
        in_place = second - len(inputs)
        if in_place < len(inputs) and arrays[in_place] is not None and extents[in_place] == (0, 0):
            copied.add(in_place)
    for index in copied:
        arrays[index] = arrays[index].copy()
    return ties


def check_ties(ties: Sequence[Tie], arrays: list[Any]) -> None:
    for tie in ties:
        if not np.array_equal(_bits(arrays[tie.first]), _bits(arrays[tie.second])):
            raise tie.broken()
        arrays[tie.second] = arrays[tie.first]


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}")
