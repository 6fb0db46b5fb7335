"""The parts of a new shard that no transfer fills, and of a halo exchange the part that need not move."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.kernels import boxes
from layoutmath.core.plan import Plan


class Slab(NamedTuple):
    """The indices `start` to `start + length` of a shard along `dim`."""

    dim: int
    start: int
    length: int


def unfilled(plan: Plan, shape: Sequence[int], tables: Sequence[NDArray[np.int64]], size: int) -> list[Slab] | None:
    """What to zero in a shard of this `shape`, into which `tables` of boxes bring `size` elements.

    That is the slabs around the box which they fill, such as padding and the ghost cells past the tensor's edge; or
    None for the whole shard, if they fill no box.
    """
    if plan.terms is None:  # such a sum writes every element
        return []
    filled = size // plan.terms
    if filled == prod(shape):
        return []
    if not filled:
        return None
    starts, stops = boxes.spans(np.concatenate(tables), boxes.DST)
    first, last = np.unravel_index(starts.min(), shape), np.unravel_index(stops.max() - 1, shape)
    # Without partial values the filled places are a product of ranges, or the start of one in a flat shard.
    if plan.dst.partial or prod(int(b - a) + 1 for a, b in zip(first, last, strict=True)) != filled:
        return None
    slabs = []
    for dim, length in enumerate(shape):
        slabs += [Slab(dim, 0, int(first[dim])), Slab(dim, int(last[dim]) + 1, length - int(last[dim]) - 1)]
    return [slab for slab in slabs if slab.length]


def stays(table: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which boxes of a rank's copy to itself in a halo exchange are its own elements, and not ghost cells."""
    is_unmoved: NDArray[np.bool_] = table[:, 0] == table[:, 1]
    return is_unmoved
