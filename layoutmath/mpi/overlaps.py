"""What to do when a call's outputs share memory with its other arrays. `Exchange` only comes here on suspicion."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.errors import LayoutError

_EFFORT: Any = 10_000  # enough to tell interleaved views apart; NumPy's stubs only know 0 and -1


class Tie(NamedTuple):
    """Two outputs that are one array, as tied weights are. Buffer `second` is written elsewhere, then compared."""

    first: int
    second: int
    names: str


def separate(
    arrays: list[Any], extents: Sequence[tuple[int, int]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[Tie]:
    """Replace arrays so that no output shares memory with another array. An empty extent marks an input that may."""
    ties: dict[int, Tie] = {}
    copied = set()
    for first, second in _meeting(extents):
        a, b = arrays[first], arrays[second]
        if second < len(inputs) or not np.may_share_memory(a, b, max_work=_EFFORT):
            continue
        if first < len(inputs):
            copied.add(first)
            continue
        names = f"{outputs[first - len(inputs)].name} and {outputs[second - len(inputs)].name}"
        if (a.ctypes.data, a.shape, a.strides, a.dtype) != (b.ctypes.data, b.shape, b.strides, b.dtype):
            raise LayoutError(f"{names} overlap in memory; give each its own")
        ties.setdefault(second, Tie(first, second, names))
    for second in ties:
        arrays[second] = np.empty_like(arrays[second], order="C")
        in_place = second - len(inputs)
        if in_place < len(inputs) and arrays[in_place] is not None and extents[in_place] == (0, 0):
            copied.add(in_place)
    for index in copied:
        arrays[index] = arrays[index].copy()
    return list(ties.values())


def check_ties(ties: Sequence[Tie], arrays: list[Any]) -> None:
    for first, second, names in ties:
        if not np.array_equal(_bits(arrays[first]), _bits(arrays[second])):
            raise LayoutError(f"{names} are one array on this rank, but their results differ; give each its own")
        arrays[second] = arrays[first]


def _meeting(extents: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The pairs of indices, lower first, whose extents meet."""
    reaching: list[int] = []
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        reaching = [other for other in reaching if extents[other][1] > extents[index][0]]
        yield from ((min(other, index), max(other, index)) for other in reaching)
        reaching.append(index)


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}")
