"""What to do when a call's outputs share memory with its other arrays. `Exchange` only comes here on suspicion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.libraries.device_arrays import DeviceArray
from layoutmath.core.overlaps import Alias, find_overlaps
from layoutmath.mpi.engine.staging import on_host


def separate(
    arrays: list[Any], extents: Sequence[tuple[int, int]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[Alias]:
    """Replace arrays so that no output shares memory with another array. An empty extent marks an input that may."""
    copied, aliases = find_overlaps(
        extents, len(inputs), lambda i: _footprint(arrays[i]), lambda i: outputs[i - len(inputs)].name
    )
    for _, second, _ in aliases:
        arrays[second] = _empty_like(arrays[second])
        in_place = second - len(inputs)
        if in_place < len(inputs) and arrays[in_place] is not None and extents[in_place] == (0, 0):
            copied.add(in_place)
    for index in copied:
        arrays[index] = arrays[index].copy()
    return aliases


def check_aliases(aliases: Sequence[Alias], arrays: list[Any]) -> None:
    for alias in aliases:
        pairs = zip(on_host(arrays[alias.first]), on_host(arrays[alias.second]), strict=True)
        if not all(np.array_equal(_bits(first), _bits(second)) for first, second in pairs):
            raise alias.broken()
        arrays[alias.second] = arrays[alias.first]


def _footprint(operand: Any) -> Any:
    return operand.footprint if isinstance(operand, DeviceArray) else operand


def _empty_like(operand: Any) -> Any:
    if isinstance(operand, DeviceArray):
        return DeviceArray.empty(operand.shape, operand.dtype, operand.device)
    return np.empty_like(operand, order="C")


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}")
