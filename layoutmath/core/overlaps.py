"""Find which of a call's outputs share memory with its other arrays. Only addresses are looked at, never elements."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.errors import LayoutError

_EFFORT: Any = 10_000  # enough to tell interleaved views apart; NumPy's stubs only know 0 and -1


class BrokenAliasError(LayoutError):
    """The one refusal that comes after the data has moved, and so at first on one rank only."""


class Alias(NamedTuple):
    """Two outputs that are one array, as tied weights are. Buffer `second` is written elsewhere, then compared."""

    first: int
    second: int
    names: str

    def broken(self) -> BrokenAliasError:
        return BrokenAliasError(f"{self.names} are one array on this rank, but their results differ; give each its own")


def find_overlaps(
    extents: Sequence[tuple[int, int]], inputs: int, array: Callable[[int], NDArray[Any]], name: Callable[[int], str]
) -> tuple[set[int], list[Alias]]:
    """The inputs that an output overlaps, and the aliases. Outputs that overlap in any other way are refused.

    `extents` has each buffer's range of addresses, and the first `inputs` of them are read.
    """
    overlapped, aliases = set(), dict[int, Alias]()
    for first, second in _meeting(extents):
        if second < inputs:
            continue
        a, b = array(first), array(second)
        if not np.may_share_memory(a, b, max_work=_EFFORT):
            continue
        if first < inputs:
            overlapped.add(first)
            continue
        names = f"{name(first)} and {name(second)}"
        if (a.ctypes.data, a.shape, a.strides, a.dtype) != (b.ctypes.data, b.shape, b.strides, b.dtype):
            raise LayoutError(f"{names} overlap in memory; give each its own")
        aliases.setdefault(second, Alias(first, second, names))
    return overlapped, list(aliases.values())


def _meeting(extents: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The pairs of indices, lower first, whose extents meet."""
    reaching: list[int] = []
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        reaching = [other for other in reaching if extents[other][1] > extents[index][0]]
        yield from ((min(other, index), max(other, index)) for other in reaching)
        reaching.append(index)
