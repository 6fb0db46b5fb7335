"""Which ranks hold the same data, and which one of them answers for it."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.models.tables import Kind, Layouts, Shapes, Table, naming, read_table

Shards = tuple[tuple[int, tuple[int, ...]], ...]  # of one tensor: each shard's bytes, and the ranks that hold it


def copy_groups(shape: Sequence[int], layout: Layout) -> list[tuple[int, ...]]:
    """The groups of ranks that hold the same shard, in ascending order. Every rank of the mesh is in one.

    >>> import layoutmath as lm
    >>> from layoutmath.models import copy_groups
    >>> copy_groups((8, 4), lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), ("tp",)))
    [(0, 2), (1, 3)]
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    groups: list[tuple[int, ...]] = []
    seen: set[int] = set()
    for rank in layout.mesh.ranks:
        if rank not in seen:
            groups.append(layout.copies(shape, rank))
            seen.update(groups[-1])
    return sorted(groups)


def choose_keepers(shapes: Shapes, dtypes: Any, layouts: Layouts) -> dict[str, tuple[int, ...]]:
    """For each tensor, one rank from each group of copies, chosen so that all ranks keep about as many bytes.

    If only its keepers save or read a tensor, each shard is handled once. Every rank gets the same answer without a
    message, whatever order its dicts are in. `dtypes` and `layouts` are dicts by name, or one value for all names.

    >>> import layoutmath as lm
    >>> from layoutmath.models import choose_keepers
    >>> shapes = {"embed": (8, 4), "up": (4, 4), "down": (4, 4)}
    >>> choose_keepers(shapes, "float32", lm.Layout(lm.Mesh({"dp": 2, "tp": 2}), ("tp",)))
    {'down': (2, 3), 'embed': (0, 1), 'up': (2, 3)}
    """
    return keepers_of(read_table(shapes, dtypes, {"layouts": layouts}))


class _Groups(NamedTuple):
    """Equally large groups of one tensor: their places in its list, their ranks (groups, copies), and their bytes."""

    indexes: NDArray[np.intp]
    ranks: NDArray[np.int64]
    nbytes: NDArray[np.float64]


def keepers_of(table: Table) -> dict[str, tuple[int, ...]]:
    kinds = []
    for name, kind in zip(table.examples, table.kinds, strict=True):
        with naming(name):
            kinds.append(_shards_of(kind))
    ascending = cache(lambda ranks: tuple(sorted(ranks)))
    return dict(zip(table.names, map(ascending, _share_out(kinds, table.kind_of)), strict=True))


def keepers_among(tensors: Iterable[Shards]) -> list[tuple[int, ...]]:
    """For each tensor, the keeper of each of its shards."""
    kinds: dict[Shards, int] = {}
    kind_of = [kinds.setdefault(shards, len(kinds)) for shards in tensors]
    return _share_out(list(kinds), kind_of)


def _share_out(kinds: Sequence[Shards], kind_of: Sequence[int]) -> list[tuple[int, ...]]:
    """Shards without copies are counted first. Then, from the largest down, each goes to its least loaded holder."""
    if not kinds:
        return []
    groups = [_by_size(shards) for shards in kinds]
    ranks = np.unique(np.concatenate([part.ranks.ravel() for parts in groups for part in parts]))
    places = [[np.searchsorted(ranks, part.ranks) for part in parts] for parts in groups]
    priority = [(parts[-1].ranks.shape[1] > 1, -max(float(part.nbytes.max()) for part in parts)) for parts in groups]

    load = np.zeros(len(ranks))
    keepers: list[tuple[int, ...]] = [()] * len(kind_of)
    shared: dict[bytes, tuple[int, ...]] = {}  # many tensors have the same keepers, which are stored once
    for tensor, number in sorted(enumerate(kind_of), key=lambda pair: priority[pair[1]]):
        kept = np.empty(len(kinds[number]), np.intp)
        for part, holders in zip(groups[number], places[number], strict=True):
            kept[part.indexes] = chosen = holders[np.arange(len(holders)), load[holders].argmin(axis=1)]
            load[chosen] += part.nbytes
        key = kept.tobytes()
        keepers[tensor] = shared.get(key) or shared.setdefault(key, tuple(ranks[kept].tolist()))
    return keepers


def _shards_of(kind: Kind) -> Shards:
    (layout,) = kind.layouts
    groups = copy_groups(kind.shape, layout)
    return tuple((prod(layout.local_shape(kind.shape, group[0])) * kind.dtype.itemsize, group) for group in groups)


def _by_size(shards: Shards) -> list[_Groups]:
    indexes: dict[int, list[int]] = {}
    for index, (_, group) in enumerate(shards):
        indexes.setdefault(len(group), []).append(index)
    parts = []
    for _, own in sorted(indexes.items()):
        nbytes, groups = zip(*(shards[index] for index in own), strict=True)
        parts.append(_Groups(np.array(own), np.array(groups, np.int64), np.array(nbytes, np.float64)))
    return parts
