"""Plan many tensors in batches: those that are alike share one plan, whose boxes are then repeated as arrays.

A model has up to hundreds of thousands of tensors, but few kinds of them. Live moves and checkpoints both group the
tensors with `Batches`, plan once for each batch, and get every tensor's rows from `Batches.repeat`.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints: TypeAlias = NDArray[np.int64]
Key = TypeVar("Key", bound=Hashable)


class Batches(Generic[Key]):
    """Tensors grouped by a key. `keys` are the distinct ones as they first appear, and `batch_of` indexes them."""

    def __init__(self, keys: Iterable[Key]) -> None:
        numbers: dict[Key, int] = {}
        self.batch_of: Ints = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        self.keys: list[Key] = list(numbers)

    def members(self) -> list[Ints]:
        """The tensors of each batch, in ascending order."""
        return [tensors for _, tensors in positions_by_value(self.batch_of)]

    def repeat(self, counts: Sequence[int]) -> tuple[Ints, Ints]:
        """Give each tensor the rows of its batch, in a table that has `counts[b]` rows for batch b, batch by batch.

        Returns the tensor and the row of each pair, tensor by tensor.
        """
        sizes = np.array(counts, np.int64)
        return expand(starts_of(sizes)[self.batch_of], sizes[self.batch_of])


def starts_of(sizes: ArrayLike) -> Ints:
    """Where each of these sizes starts when they lie back to back, and then where the last one ends."""
    lengths = np.asarray(sizes, np.int64)
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def expand(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Every member of the ranges `[start, start + count)`, in order: the number of its range, and the member."""
    owners = np.arange(len(counts)).repeat(counts)
    members = (starts - starts_of(counts)[:-1])[owners]
    members += np.arange(len(owners))
    return owners, members


def distinct(values: Ints) -> Ints:
    """In ascending order. `numpy.unique` would import masked arrays, which takes as long as a small conversion."""
    ordered = np.sort(values, axis=None)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def positions_by_value(values: Ints) -> list[tuple[int, Ints]]:
    """Each distinct value in ascending order, with the positions that have it."""
    if not len(values):
        return []
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(values)]
    return [(int(ordered[start]), order[start:stop]) for start, stop in pairwise(edges)]


def stack_boxes(tables: Sequence[Ints], leading: int = 0) -> Ints:
    """Tables of boxes as one, where each row has `leading` other columns before its box.

    Boxes with fewer loops than others start with loops of one turn, and every box has at least one loop.
    """
    head = leading + 2
    loops = max([1, *((table.shape[1] - head) // 3 for table in tables)])
    if tables and all(table.shape[1] == head + 3 * loops for table in tables):
        return np.concatenate(tables) if len(tables) > 1 else tables[0]
    stacked = np.zeros((sum(map(len, tables)), head + 3 * loops), np.int64)
    stacked[:, head : head + loops] = 1
    nests, start = stacked[:, head:].reshape(-1, 3, loops), 0
    for table in tables:
        rows, own = slice(start, start + len(table)), (table.shape[1] - head) // 3
        stacked[rows, :head] = table[:, :head]
        nests[rows, :, loops - own :] = table[:, head:].reshape(len(table), 3, own)
        start = rows.stop
    return stacked
