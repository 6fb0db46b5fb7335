"""Which ranks hold the same data, and which one of them answers for it."""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.models.tables import Kind, Layouts, Shapes, Table, naming, read_table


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
    """Equally large groups of copies of one tensor: their ranks (groups, copies), and the bytes of each one's shard."""

    ranks: NDArray[np.int64]
    nbytes: NDArray[np.float64]


def keepers_of(table: Table) -> dict[str, tuple[int, ...]]:
    """Shards without copies are counted first. Then, from the largest down, each goes to its least loaded holder."""
    if not table.names:
        return {}
    groups = []
    for name, kind in zip(table.examples, table.kinds, strict=True):
        with naming(name):
            groups.append(_groups_of(kind))
    ranks = np.unique(np.concatenate([part.ranks.ravel() for parts in groups for part in parts]))
    places = [[np.searchsorted(ranks, part.ranks) for part in parts] for parts in groups]
    priority = [(parts[-1].ranks.shape[1] > 1, -max(float(part.nbytes.max()) for part in parts)) for parts in groups]

    load = np.zeros(len(ranks))
    keepers: dict[str, tuple[int, ...]] = dict.fromkeys(table.names, ())
    shared: dict[bytes, tuple[int, ...]] = {}  # many tensors have the same keepers, which are stored once
    for name, number in sorted(zip(table.names, table.kind_of, strict=True), key=lambda pair: priority[pair[1]]):
        chosen = []
        for part, holders in zip(groups[number], places[number], strict=True):
            chosen.append(holders[np.arange(len(holders)), load[holders].argmin(axis=1)])
            load[chosen[-1]] += part.nbytes
        kept = np.concatenate(chosen)
        key = kept.tobytes()
        keepers[name] = shared.get(key) or shared.setdefault(key, tuple(np.sort(ranks[kept]).tolist()))
    return keepers


def _groups_of(kind: Kind) -> list[_Groups]:
    (layout,) = kind.layouts
    parts = []
    for _, equally_large in groupby(sorted(copy_groups(kind.shape, layout), key=len), key=len):
        groups = list(equally_large)
        nbytes = [prod(layout.local_shape(kind.shape, group[0])) * kind.dtype.itemsize for group in groups]
        parts.append(_Groups(np.array(groups, np.int64), np.array(nbytes, np.float64)))
    return parts
