"""Which of several ranks that hold the same data is the one to use.

There are four such choices, with different aims. Each is arithmetic on layouts, so all ranks make it alike.

    Who sends a piece of one tensor?    The receiver itself if it can, then a rank on its node. Otherwise the replicas
                                        take the receivers round-robin. See `core/planner/sender_selection.pyx`.
    Who sends, over a whole model?      `rotations_of` starts each tensor's round-robin at a different replica, so
                                        that the bytes even out and not only the messages.
    Who saves or counts a shard?        Its primary replica. `primaries_of` spreads the bytes over all ranks.
    Whose files does a conversion read? `fewest` does the opposite, so that few files need to be fetched.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from heapq import heapreplace
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.models.batches import distinct
from layoutmath.models.tables import Kind, Layouts, Shapes, Table, naming, read_table

Shards = tuple[tuple[int, tuple[int, ...]], ...]  # of one tensor: each shard's bytes, and the ranks that hold it

_GOLDEN_RATIO = (5**0.5 - 1) / 2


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
    return primaries_of(read_table(shapes, dtypes, {"layouts": layouts}))


class _Groups(NamedTuple):
    """Equally large groups of one tensor: their places in its list, their ranks (groups, replicas), and their bytes."""

    indexes: NDArray[np.intp]
    ranks: NDArray[np.int64]
    nbytes: NDArray[np.float64]


def primaries_of(table: Table) -> dict[str, tuple[int, ...]]:
    kinds = []
    for name, kind in zip(table.examples, table.kinds, strict=True):
        with naming(name):
            kinds.append(_shards_of(kind))
    ascending = cache(lambda ranks: tuple(sorted(ranks)))
    return dict(zip(table.names, map(ascending, _share_out(kinds, table.kind_of)), strict=True))


def primaries_among(tensors: Iterable[Shards]) -> list[tuple[int, ...]]:
    """For each tensor, the primary replica of each of its shards."""
    kinds: dict[Shards, int] = {}
    kind_of = [kinds.setdefault(shards, len(kinds)) for shards in tensors]
    return _share_out(list(kinds), kind_of)


def _share_out(kinds: Sequence[Shards], kind_of: Sequence[int]) -> list[tuple[int, ...]]:
    """Shards without replicas are counted first. Then, from the largest down, each goes to its least loaded rank."""
    if not kinds:
        return []
    groups = [_by_size(shards) for shards in kinds]
    ranks = distinct(np.concatenate([part.ranks.ravel() for parts in groups for part in parts]))
    places = [[np.searchsorted(ranks, part.ranks) for part in parts] for parts in groups]
    priority = [(parts[-1].ranks.shape[1] > 1, -max(float(part.nbytes.max()) for part in parts)) for parts in groups]

    load = np.zeros(len(ranks))
    primaries: list[tuple[int, ...]] = [()] * len(kind_of)
    shared: dict[bytes, tuple[int, ...]] = {}  # many tensors have the same primaries, which are stored once
    for tensor, number in sorted(enumerate(kind_of), key=lambda pair: priority[pair[1]]):
        kept = np.empty(len(kinds[number]), np.intp)
        for part, replicas in zip(groups[number], places[number], strict=True):
            chosen = replicas[np.arange(len(replicas)), load[replicas].argmin(axis=1)]
            kept[part.indexes] = chosen
            load[chosen] += part.nbytes
        key = kept.tobytes()
        if key not in shared:
            shared[key] = tuple(ranks[kept].tolist())
        primaries[tensor] = shared[key]
    return primaries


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


def fewest(choices: Iterable[tuple[int, ...]]) -> set[int]:
    """Few ranks, among which each choice has one: the fewest, when any two choices are nested or disjoint."""
    distinct = sorted(set(choices), key=lambda choice: (len(choice), choice))
    uses = Counter(rank for choice in distinct for rank in choice)
    chosen: set[int] = set()
    for choice in distinct:
        if chosen.isdisjoint(choice):
            chosen.add(max(choice, key=uses.__getitem__))
    return chosen


def rotations_of(table: Table) -> list[int]:
    """A `rotate` for each tensor, under which the replicas send about as many bytes each.

    Tensors with the same two layouts load the replicas in the same pattern, which `rotate` shifts. So the replicas are
    even once every rotation has as many bytes: from the largest down, each tensor takes the one that has fewest.
    Rotations are first used in steps of the golden ratio, so that a few tensors also lie far apart, and each pair of
    layouts goes on from where the last one stopped.
    """
    counts = [_rotation_count(kind) for kind in table.kinds]
    rotations = [0] * len(table.names)
    if all(count == 1 for count in counts):
        return rotations
    sizes = [kind.nbytes for kind in table.kinds]
    pools: dict[Any, list[int]] = {}
    pool_of = [pools.setdefault((kind.layouts, kind.axes), []) for kind in table.kinds]
    for tensor in sorted(range(len(rotations)), key=lambda tensor: -sizes[table.kind_of[tensor]]):
        pool_of[table.kind_of[tensor]].append(tensor)
    used: dict[Any, int] = {}
    for ((src, _), _), tensors in sorted(pools.items(), key=lambda pool: -sizes[table.kind_of[pool[1][0]]]):
        count = counts[table.kind_of[tensors[0]]]
        if count == 1:
            continue
        step = _golden_step(count)
        first = used.get((src.mesh, count), 0)
        loads = [(0, index) for index in range(first, first + min(count, len(tensors)))]
        used[src.mesh, count] = first + (len(tensors) if len(tensors) < count else 1)
        for tensor in tensors:
            load, index = loads[0]
            heapreplace(loads, (load + sizes[table.kind_of[tensor]], index))
            rotations[tensor] = index * step % count
    return rotations


def _golden_step(count: int) -> int:
    """The step nearest to the golden section of `count` that reaches every rotation."""
    ideal = round(count * _GOLDEN_RATIO)
    return next(step for gap in range(count) for step in (ideal - gap, ideal + gap) if gcd(step, count) == 1)


def _rotation_count(kind: Kind) -> int:
    """A multiple of the number of replicas of any piece; for explicit boxes, at least that number."""
    src: Layout = kind.layouts[0]
    if src.partial:  # reductions share their streams only if they choose the same senders
        return 1
    count, sizes = src.mesh.size, src.mesh.axes
    for step in [*(step for steps in src.dims for step in steps), src.flat]:
        if isinstance(step, Cut) and step.uneven != "repeat":
            count //= step.ways or prod(sizes[axis] for axis in step.axes)
    return count
