"""Plan a whole checkpoint: the shards to make, the replicas that they are read from, and portions that fit in memory.

A *write item* is one shard to make. It is a row in arrays, like the stored shards that it comes from. Tensors of one
kind that go to one placement are a batch, and share a `Route`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.chunks import ALIGNMENT, ReadItems
from layoutmath.checkpoint.metadata import Checkpoint, Placement, ShardSet, ShardTable, Tensor
from layoutmath.checkpoint.routes import MAX_BOXES, Replicas, Route, Target
from layoutmath.checkpoint.sharding.coverage import MissingShard, describe_gap
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import DST, SRC
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, expand, positions_by_value, stack_boxes, starts_of
from layoutmath.models.replicas import fewest

BUFFER = 4 << 20  # bytes: long enough for any disk, and short enough to stay in the cache between a read and a write
LEAST_WRITE = 256 << 10  # what each of many shards that are made together should get of a buffer


class Placed(NamedTuple):
    """A tensor, and how it is to be kept: under which name, and in which placement."""

    tensor: Tensor
    name: str
    placement: Placement


class Portion(NamedTuple):
    """Ranges of write items that are made together, back to back in one buffer, so what they share is read once."""

    items: Ints
    starts: Ints
    sizes: Ints

    @property
    def places(self) -> Ints:
        """Where each range is in the buffer."""
        return starts_of(self.sizes)[:-1]

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


class Rows(NamedTuple):
    """The shard tables of some tensors as one, and each tensor's first row in it."""

    table: ShardTable
    first: Ints

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Rows":
        tables = {id(tensor._table): tensor._table for tensor in tensors}
        bases = dict(zip(tables, starts_of([len(table.offsets) for table in tables.values()]).tolist(), strict=False))
        first = np.array([bases[id(tensor._table)] + tensor._first_row for tensor in tensors], np.int64)
        return Rows(ShardTable.join(list(tables.values())), first)


class _Batch(NamedTuple):
    route: Route
    shard_set: ShardSet  # the one that is read
    holders: list[Replicas]  # for each of the route's sources, the ranks whose files have it


class CheckpointPlan:
    """How to make the shards of `placed`: all of them, or those of one `rank`, or of the entries in `only`.

    Of each shard's replicas one is read, from as few ranks as may be, or from the rank `prefer` where that has it.

    - `targets` has the distinct shards; `target_of` and `placed_of` say what each item is; `sizes` are their bytes.
    - `source_ranks` are the ranks that are read from.
    """

    def __init__(
        self,
        source: Checkpoint,
        placed: Sequence[Placed],
        rank: int | None = None,
        *,
        prefer: int | None = None,
        only: NDArray[np.bool_] | None = None,
    ) -> None:
        self.placed = placed
        self.rows = Rows.of([tensor for tensor, _, _ in placed])
        self.grouping = Batches((tensor._kind, placement) for tensor, _, placement in placed)
        routes: dict[object, Route] = {}
        self.batches = [_batch(source, placed[members[0]], rank, routes) for members in self.grouping.members()]

        self.targets: list[Target] = [target for batch in self.batches for target in batch.route.targets]
        counts = [len(batch.route.targets) for batch in self.batches]
        self._first_target = starts_of(counts)
        self.placed_of, self.target_of = self.grouping.repeat(counts)
        if only is not None:
            self.placed_of, self.target_of = self.placed_of[only[self.placed_of]], self.target_of[only[self.placed_of]]
        self.sizes = self.column(target.nbytes for target in self.targets)
        self._padded = np.array([target.padded for target in self.targets], bool)
        self._first_rank = np.array([target.ranks[0] for target in self.targets], np.int64)

        used = range(len(self.batches)) if only is None else np.unique(self.grouping.batch_of[only])
        chosen = fewest(ranks for number in used for ranks in self.batches[number].holders)
        self.source_ranks = sorted(chosen)
        self.source_rows = [  # for each batch, the row that is read for each of its sources
            np.array([batch.shard_set.rows[_replica(ranks, chosen, prefer)] for ranks in batch.holders], np.int64)
            for batch in self.batches
        ]

    def column(self, values: Iterable[int]) -> Ints:
        """A number for each target as one for each item."""
        return np.array(list(values), np.int64)[self.target_of]

    def holders(self, *, only_stored: bool = False) -> tuple[Ints, Ints]:
        """Every pair of an item and a rank that holds it, as two arrays; or only the ranks that have a source shard."""
        groups = [
            [rank for rank in target.ranks if not only_stored or rank in batch.shard_set.rows]
            for batch in self.batches
            for target in batch.route.targets
        ]
        counts = np.array([len(group) for group in groups], np.int64)
        ranks = np.array([rank for group in groups for rank in group], np.int64)
        items, rows = expand(starts_of(counts)[self.target_of], counts[self.target_of])
        return items, ranks[rows]

    def is_padded(self, portion: Portion) -> bool:
        return bool(self._padded[self.target_of[portion.items]].any())

    def reads(self, portion: Portion) -> ReadItems:
        """The boxes that fill a portion's buffer, but for its padding."""
        placed, shifts = self.placed_of[portion.items], portion.places - portion.starts
        tables, rows = [], []
        for number, ranges in positions_by_value(self.grouping.batch_of[placed]):
            own_targets = self.target_of[portion.items[ranges]] - self._first_target[number]
            distinct, target = np.unique(own_targets, return_inverse=True)
            found = self.batches[number].route.boxes(distinct.tolist())
            owner, box = expand(found.first[target], np.diff(found.first)[target])
            owner = ranges[owner]
            starts = portion.starts[owner]
            table, kept = boxes.clip(found.table[box], DST, starts, starts + portion.sizes[owner])
            owner, source = owner[kept], found.source_of[box[kept]]
            row = self.rows.first[placed[owner]] + self.source_rows[number][source]
            table[:, SRC] += self.rows.table.offsets[row]
            table[:, DST] += shifts[owner]
            tables.append(table)
            rows.append(row)
        stored = self.rows.table
        return ReadItems(stack_boxes(tables), stored.chunk_of[np.concatenate(rows)], stored.chunks)

    def portions(self, budget: int, items: Ints | None = None) -> Iterator[Portion]:
        """Portions of at most `budget` bytes that make these ascending items, or all, each from its start to its end.

        Small tensors are taken several at a time, and a large one in portions of its own.
        """
        items = np.flatnonzero(self.sizes) if items is None else items[self.sizes[items] > 0]
        edges = np.append(np.flatnonzero(np.diff(self.placed_of[items], prepend=-1)), len(items))  # between tensors
        bytes_before = starts_of(self.sizes[items])[edges]
        boxes_before = starts_of(self.column(target.boxes for target in self.targets)[items])[edges]
        tensor = 0
        while tensor < len(edges) - 1:
            fit_bytes = np.searchsorted(bytes_before, bytes_before[tensor] + min(budget, BUFFER), "right")
            fit_boxes = np.searchsorted(boxes_before, boxes_before[tensor] + MAX_BOXES, "right")
            stop = int(min(fit_bytes, fit_boxes)) - 1
            if stop > tensor:
                yield self._whole(items[edges[tensor] : edges[stop]])
            else:
                yield from self._portions_of_tensor(items[edges[tensor] : edges[tensor + 1]], budget)
            tensor = max(stop, tensor + 1)

    def _whole(self, items: Ints) -> Portion:
        """Rank by rank, so that neighbours in a file are neighbours in the buffer."""
        items = items[np.argsort(self._first_rank[self.target_of[items]], kind="stable")]
        return Portion(items, np.zeros_like(items), self.sizes[items])

    def _portions_of_tensor(self, items: Ints, budget: int) -> Iterator[Portion]:
        placed = int(self.placed_of[items[0]])
        number = self.grouping.batch_of[placed]
        route = self.batches[number].route
        if self.sizes[items].sum() <= min(budget, BUFFER):  # small, but between very many ranks
            counts = [self.targets[target].boxes for target in self.target_of[items]]
            yield from (self._whole(items[run]) for run in _runs(counts, MAX_BOXES, len(items)))
            return

        # A part of a transposed tensor touches all of its source, so there the longest portion is the cheapest.
        stored = self.rows.table.chunk_of[self.rows.first[placed] + self.source_rows[number]]
        transposed = route.transposes or any(self.rows.table.chunks[chunk].transposed for chunk in stored)
        alike = Batches(route.rows_of(target) for target in self.target_of[items] - self._first_target[number])
        for members in alike.members():
            side_by_side = items[members]
            size = budget if transposed else min(budget, max(BUFFER, len(members) * LEAST_WRITE))
            target = self.targets[self.target_of[side_by_side[0]]]
            rows = target.shape[0] if target.shape and target.dtype.bits >= 8 else 1
            widths = self.sizes[side_by_side] // rows
            for run in _runs(widths.tolist(), size, max(budget // LEAST_WRITE, 8)):
                yield from _by_rows(side_by_side[run], widths[run], rows, size)


def _by_rows(items: Ints, widths: Ints, rows: int, size: int) -> Iterator[Portion]:
    """The same rows of each item, as many as fit in `size` bytes; or parts of one item, if not even a row does."""
    width = int(widths.sum())
    if width > size:
        step = size - size % ALIGNMENT
        for start in range(0, rows * width, step):
            yield Portion(items, np.array([start]), np.array([min(step, rows * width - start)]))
        return
    for row in range(0, rows, size // width):
        yield Portion(items, row * widths, min(size // width, rows - row) * widths)


def _runs(costs: Sequence[int], budget: int, most: int) -> Iterator[slice]:
    """Runs of at most `most` that cost at most `budget`, unless one alone costs more."""
    start = used = 0
    for index, cost in enumerate(costs):
        if index > start and (used + cost > budget or index - start == most):
            yield slice(start, index)
            start, used = index, 0
        used += cost
    yield slice(start, len(costs))


def _replica(ranks: Replicas, chosen: set[int], prefer: int | None) -> int:
    if prefer is not None and prefer in ranks:
        return prefer
    return next((rank for rank in ranks if rank in chosen), ranks[0])


def _batch(source: Checkpoint, example: Placed, rank: int | None, routes: dict[object, Route]) -> _Batch:
    """From the first pipeline stage whose files have all that is needed."""
    kind, gaps = example.tensor._kind, []
    for shard_set in kind.shard_sets:
        key = kind.dtype, kind.shape, shard_set.placement, example.placement
        if key not in routes:
            try:
                routes[key] = Route(*key, rank)
            except LayoutError as error:
                raise LayoutError(f"tensor {example.tensor.name!r}: {error}") from None
        route = routes[key]
        holders = [tuple(filter(shard_set.rows.__contains__, replicas)) for replicas in route.sources]
        if all(holders):
            return _Batch(route, shard_set, holders)
        gaps.append(route.sources[holders.index(())][0])
    raise MissingShard(describe_gap(source, example.tensor, gaps[0]))
