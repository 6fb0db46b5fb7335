"""Run operator lists in one process, from the result backwards, so that only what is needed is ever read."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.arrays import as_array
from layoutmath.core.checks import as_int, as_ints
from layoutmath.errors import LayoutError
from layoutmath.interop.mindspore.operators import ALL_CONCAT, RESHAPE, STRIDED_SLICE, OperatorLists

Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[range, ...]  # for each dim, the indices that are wanted
Lists: TypeAlias = Mapping[int, Sequence[tuple[str, Sequence[int]]]]


def apply_operators(lists: Lists, shards: Mapping[int, Any], rank: int) -> NDArray[Any]:
    """The new array that `rank` has after every rank has run its operators, ours or MindSpore's.

    lists: an `OperatorLists`, or `{rank: [(name, numbers), ...]}`.
    shards: `{rank: array}`, where an array may be a lazy slice from `safe_open(...).get_slice(name)`. Slices are pushed
        down to the shards, so ranks that add nothing to the result may be absent. One that is needed is named.

    >>> import layoutmath as lm, numpy as np
    >>> from layoutmath.interop.mindspore import OperatorLists, apply_operators
    >>> lists = OperatorLists((8,), lm.Layout(lm.Mesh({"tp": 4}), ("tp",)), lm.Layout(lm.Mesh({"tp": 2}), ("tp",)))
    >>> apply_operators(lists, {2: np.array([4, 5]), 3: np.array([6, 7])}, 1)
    array([4, 5, 6, 7])
    """
    for name, value in (("lists", lists), ("shards", shards)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict by rank, not {type(value).__name__} {value!r:.80}")
    run = _Run(lists, shards, as_int(rank, "rank"))
    return np.array(run.value(run.rank, len(run.names), tuple(map(range, run.shapes[-1]))), order="C")


def _shape_of(shard: Any, rank: int) -> Shape:
    return tuple(shard.get_shape() if hasattr(shard, "get_shape") else as_array(shard, f"shards[{rank}]").shape)


def _slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(part.start, part[-1] + 1 if part else part.start, part.step) for part in region)


class _Run:
    """The lists run in lockstep on arrays of one shape, so `shapes[level]` is everyone's after `level` operators."""

    def __init__(self, lists: Lists, shards: Mapping[int, Any], rank: int) -> None:
        self.lists, self.shards, self.rank = lists, shards, rank
        self.read: dict[int, list[tuple[str, Shape]]] = {}
        self.dtype: np.dtype[Any] | None = None
        self.names = [name for name, _ in self.operators(rank)]
        if not shards:
            raise LayoutError(f"shards is empty, but rank {rank} needs data; pass the source ranks' arrays")
        self.example = next(iter(shards))
        self.shapes = [_shape_of(shards[self.example], self.example)]
        if isinstance(lists, OperatorLists) and self.shapes[0] != lists._shard_shape:
            raise LayoutError(f"shards[{self.example}] has shape {self.shapes[0]}, but src gives {lists._shard_shape}")
        for name, numbers in self.operators(rank):
            self.shapes.append(_shape_after(name, numbers, self.shapes[-1]))

    def operators(self, rank: int) -> list[tuple[str, Shape]]:
        if rank not in self.read:
            if rank not in self.lists:
                raise LayoutError(f"lists has no operators for rank {rank}, which rank {self.rank} needs; add them")
            self.read[rank] = [(name, as_ints(numbers, f"{name}'s numbers", -1)) for name, numbers in self.lists[rank]]
            names = [name for name, _ in self.read[rank]]
            if rank != self.rank and names != self.names:
                raise LayoutError(f"rank {rank} runs {names}, but rank {self.rank} runs {self.names}; they must agree")
        return self.read[rank]

    def value(self, rank: int, level: int, region: Region) -> NDArray[Any]:
        """A region of the array that a rank has after `level` operators."""
        if level == 0:
            return self.shard(rank, region)
        name, numbers = self.operators(rank)[level - 1]
        before = self.shapes[level - 1]
        if _shape_after(name, numbers, before) != self.shapes[level]:
            raise LayoutError(f"operator {level - 1} gives ranks {rank} and {self.rank} arrays of different shapes")
        if not all(region):
            nothing = self.shard(rank, tuple(range(0) for _ in self.shapes[0]))
            return np.empty(tuple(map(len, region)), nothing.dtype)
        if name == STRIDED_SLICE:
            taken = _taken(numbers, before)
            return self.value(rank, level - 1, tuple(a[b] for a, b in zip(taken, _slices(region), strict=True)))
        if name == RESHAPE:
            return self.reshaped(rank, level, region)
        *group, dim = numbers
        wanted, n = region[dim], before[dim]
        pieces = []
        for member in range(wanted[0] // n, wanted[-1] // n + 1):
            first = max(wanted.start - member * n, (wanted.start - member * n) % wanted.step)
            if part := range(first, min(n, wanted[-1] + 1 - member * n), wanted.step):
                pieces.append(self.value(group[member], level - 1, (*region[:dim], part, *region[dim + 1 :])))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dim, dtype=self.dtype)

    def reshaped(self, rank: int, level: int, region: Region) -> NDArray[Any]:
        """Fetch a box of the old shape that covers the region, group by group of dims that hold the same elements."""
        before, after = self.shapes[level - 1], self.shapes[level]
        box: list[range] = []
        strides: list[int] = []
        offset, below = 0, 1
        for old, new in reversed(_groups(before, after)):
            inner = [prod(after[dim + 1 : new.stop]) for dim in new]
            first, last = (sum(region[dim][end] * n for dim, n in zip(new, inner, strict=True)) for end in (0, -1))
            cover, skipped = _cover(first, last, before[old.start : old.stop])
            box[:0] = cover
            strides[:0] = [region[dim].step * n * below for dim, n in zip(new, inner, strict=True)]
            offset += skipped * below
            below *= prod(map(len, cover))
        flat = self.value(rank, level - 1, tuple(box)).ravel()
        shape = list(map(len, region))
        return np.ndarray(
            shape, flat.dtype, flat.view(np.uint8), offset * flat.itemsize, [n * flat.itemsize for n in strides]
        )

    def shard(self, rank: int, region: Region) -> NDArray[Any]:
        source = self.lists.source(rank) if isinstance(self.lists, OperatorLists) else rank
        if source not in self.shards:
            raise LayoutError(f"the shard of rank {source} is missing, and rank {self.rank} needs it; add it to shards")
        shard = self.shards[source]
        if (shape := _shape_of(shard, source)) != self.shapes[0]:
            raise LayoutError(f"shards[{source}] has shape {shape}, but shards[{self.example}] has {self.shapes[0]}")
        if hasattr(shard, "get_shape"):
            # A lazy slice takes no steps, and no bounds at all if it has no elements.
            spans = tuple(slice(part.start, part.stop) for part in _slices(region)) if prod(shape) else ()
            shard, index = shard[spans], tuple(slice(None, None, part.step) for part in region)
        else:
            index = _slices(region)
        array = np.asarray(as_array(shard, f"shards[{source}]")[index])
        if self.dtype is not None and array.dtype != self.dtype:
            raise LayoutError(
                f"shards[{source}] has dtype {array.dtype}, but another has {self.dtype}; make them agree"
            )
        self.dtype = array.dtype
        return array


def _groups(before: Shape, after: Shape) -> list[tuple[range, range]]:
    """The dims of two shapes of one array, in the smallest groups that have as many elements on both sides."""
    olds, news = ({prod(shape[:dim]): dim for dim in range(len(shape) + 1)} for shape in (before, after))
    ends = [(olds[size], news[size]) for size in olds if size in news]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise([(0, 0), *ends])]


def _cover(first: int, last: int, shape: Shape) -> tuple[list[range], int]:
    """The smallest box without gaps from flat index `first` to `last`, and how many of its elements precede `first`."""
    box = []
    for dim in range(len(shape)):
        inner = prod(shape[dim + 1 :])
        box.append(range(first // inner, last // inner + 1))
        first, last = first % inner, last % inner
        if len(box[-1]) > 1:
            return [*box, *map(range, shape[dim + 1 :])], first
    return box, 0


def _taken(numbers: Shape, shape: Shape) -> Region:
    ndim = len(shape)
    return tuple(map(range, numbers[:ndim], numbers[ndim : 2 * ndim], numbers[2 * ndim :]))


def _shape_after(name: str, numbers: Shape, shape: Shape) -> Shape:
    ndim = len(shape)
    if name not in (RESHAPE, ALL_CONCAT, STRIDED_SLICE):
        raise LayoutError(f"the operator {name!r:.40} is not one of {RESHAPE}, {ALL_CONCAT} and {STRIDED_SLICE}")
    if min(numbers, default=0) >= 0:
        if name == RESHAPE and prod(numbers) == prod(shape):
            return numbers
        if name == ALL_CONCAT and len(numbers) > 1 and numbers[-1] < ndim:
            return tuple(n * (len(numbers) - 1) if dim == numbers[-1] else n for dim, n in enumerate(shape))
        if name == STRIDED_SLICE and len(numbers) == 3 * ndim and all(numbers[2 * ndim :]):
            taken = _taken(numbers, shape)
            if all(part.start <= part.stop <= n for part, n in zip(taken, shape, strict=True)):
                return tuple(map(len, taken))
    raise LayoutError(
        f"{name} {list(numbers)!r:.80} does not fit an array of shape {shape}; are these the right shards?"
    )
