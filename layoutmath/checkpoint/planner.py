"""Plan a whole checkpoint: the shards to make, the replicas that they are read from, and portions that fit in memory.

A *write item* is one shard to make. It is a row in arrays, like the stored shards that it comes from. Tensors of one
kind that go to one placement are a batch, and share a `Route`.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.chunks import ALIGNMENT, Mapped, ReadItems
from layoutmath.checkpoint.contents.metadata import (
    WHOLE,
    Address,
    Checkpoint,
    Placement,
    ShardSet,
    ShardTable,
    Tensor,
    TensorKind,
    stored_tensor,
)
from layoutmath.checkpoint.routes import Replicas, Route, Target, plan_between, replica_groups
from layoutmath.checkpoint.sharding.coverage import MissingShard, describe_gap
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import DST, SRC
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, distinct, expand, positions_by_value, stack_boxes, starts_of
from layoutmath.models.replicas import fewest

BUFFER = 4 << 20  # bytes: long enough for any disk, and short enough to stay in the cache between a read and a write
LEAST_WRITE = 256 << 10  # what each of many shards that are made together should get of a buffer
MAX_BOXES = 1 << 13  # in a portion of several tensors, and between all the shards of one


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

    `targets` are the distinct shards. For each item, `target_of` and `placed_of` say what it is, and `sizes` its bytes.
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
        self.grouping = Batches((tensor._kind, placement) for tensor, _, placement in placed)
        if rank is None and (crowded := {key for key in self.grouping.keys if _is_all_to_all(*key)}):
            placed = _through_whole_tensors(source, placed, crowded)
            self.grouping = Batches((tensor._kind, placement) for tensor, _, placement in placed)
        self.placed = placed
        self.rows = Rows.of([tensor for tensor, _, _ in placed])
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

        used = range(len(self.batches)) if only is None else distinct(self.grouping.batch_of[only])
        chosen = fewest(ranks for number in used for ranks in self.batches[number].holders)
        self.source_rows = [  # for each batch, the row that is read for each of its sources
            np.array([batch.shard_set.rows[_replica(ranks, chosen, prefer)] for ranks in batch.holders], np.int64)
            for batch in self.batches
        ]

    def source_ranks(self) -> list[int]:
        """The ranks whose files are read."""
        table, has_items = self.rows.table, np.bincount(self.placed_of, minlength=len(self.placed)) > 0
        is_read = np.zeros(len(table.chunks), bool)
        for members, rows in zip(self.grouping.members(), self.source_rows, strict=True):
            is_read[table.chunk_of[np.add.outer(self.rows.first[members[has_items[members]]], rows)]] = True
        return sorted({rank for chunk in np.flatnonzero(is_read).tolist() for rank in table.chunks[chunk].ranks})

    def address(self, item: int) -> Address:
        """Where the bytes of an item can be read, without making it first."""
        portion = Portion(np.array([item]), np.array([0]), self.sizes[[item]])
        reads = self.reads(portion)
        if len(reads.table) == 1 and boxes.run_lengths(reads.table)[0] == portion.nbytes:
            return reads.chunks[reads.chunk_of[0]], int(reads.table[0, SRC])
        route = self.batches[self.grouping.batch_of[self.placed_of[item]]].route
        return Mapped(reads, padded=self.is_padded(portion), transposed=route.transposes), 0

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
            route = self.batches[number].route
            target = self.target_of[portion.items[ranges]] - self._first_target[number]
            owner, box = expand(route.first_box[target], route.first_box[target + 1] - route.first_box[target])
            owner = ranges[owner]
            starts = portion.starts[owner]
            table, kept = boxes.clip(route.table[box], DST, starts, starts + portion.sizes[owner])
            owner, source = owner[kept], route.source_of[box[kept]]
            row = self.rows.first[placed[owner]] + self.source_rows[number][source]
            table[:, SRC] += self.rows.table.offsets[row]
            table[:, DST] += shifts[owner]
            tables.append(table)
            rows.append(row)
        stored = self.rows.table
        return ReadItems(stack_boxes(tables), stored.chunk_of[np.concatenate(rows)], stored.chunks)

    def portions(self, budget: int, items: Ints | None = None, length: int = BUFFER) -> Iterator[Portion]:
        """Portions of at most `budget` bytes that make these ascending items, or all, each from its start to its end.

        Small tensors are taken several at a time, and a large one in portions of its own. They have about `length`
        bytes, unless longer ones are cheaper.
        """
        items = np.flatnonzero(self.sizes) if items is None else items[self.sizes[items] > 0]
        edges = np.append(np.flatnonzero(np.diff(self.placed_of[items], prepend=-1)), len(items))  # between tensors
        bytes_before = starts_of(self.sizes[items])[edges]
        box_counts = np.array([len(batch.route.table) for batch in self.batches], np.int64)
        boxes_before = starts_of(box_counts[self.grouping.batch_of[self.placed_of[items[edges[:-1]]]]])
        tensor = 0
        while tensor < len(edges) - 1:
            fit_bytes = np.searchsorted(bytes_before, bytes_before[tensor] + min(budget, length), "right")
            fit_boxes = np.searchsorted(boxes_before, boxes_before[tensor] + MAX_BOXES, "right")
            stop = int(min(fit_bytes, fit_boxes)) - 1
            if stop > tensor:
                yield self._whole(items[edges[tensor] : edges[stop]])
            else:
                yield from self._portions_of_tensor(items[edges[tensor] : edges[tensor + 1]], budget, length)
            tensor = max(stop, tensor + 1)

    def _whole(self, items: Ints) -> Portion:
        """Rank by rank, so that neighbours in a file are neighbours in the buffer."""
        items = items[np.argsort(self._first_rank[self.target_of[items]], kind="stable")]
        return Portion(items, np.zeros_like(items), self.sizes[items])

    def _portions_of_tensor(self, items: Ints, budget: int, length: int) -> Iterator[Portion]:
        placed = int(self.placed_of[items[0]])
        number = self.grouping.batch_of[placed]
        route = self.batches[number].route
        # A part of a transposed tensor touches all of its source, so there the longest portion is the cheapest.
        stored = self.rows.table.chunk_of[self.rows.first[placed] + self.source_rows[number]]
        transposed = route.transposes or any(self.rows.table.chunks[chunk].transposed for chunk in stored)
        if route.interleaves and not transposed:
            size = min(budget, max(length, len(items) * LEAST_WRITE))
            most = min(max(budget // LEAST_WRITE, 8), size // (2 * ALIGNMENT)) or 1
            for first in range(0, len(items), most):
                yield from _in_step(items[first : first + most], self.sizes[items[first : first + most]], size)
            return
        alike = Batches(route.rows_of(target) for target in self.target_of[items] - self._first_target[number])
        bands = [items[members] for members in alike.members()]  # shards that lie side by side in the tensor
        sizes = [int(self.sizes[band].sum()) for band in bands]
        for run in _runs(sizes, budget if transposed else min(budget, length), len(bands)):
            if run.stop - run.start > 1:
                yield self._whole(np.concatenate(bands[run]))
                continue
            band = bands[run.start]
            size = budget if transposed else min(budget, max(length, len(band) * LEAST_WRITE))
            target = self.targets[self.target_of[band[0]]]
            rows = target.shape[0] if target.shape and target.dtype.bits >= 8 else 1
            widths = self.sizes[band] // rows
            most = len(band) if sizes[run.start] <= size else max(budget // LEAST_WRITE, 8)
            for columns in _runs(widths.tolist(), size, most):
                yield from _by_rows(band[columns], widths[columns], rows, size)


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


def _in_step(items: Ints, sizes: Ints, size: int) -> Iterator[Portion]:
    """The same fraction of each item, as much as fits in `size` bytes."""
    count = -(-int(sizes.sum()) // max(size - ALIGNMENT * len(items), ALIGNMENT))
    steps = -(-sizes // (count * ALIGNMENT)) * ALIGNMENT
    for number in range(int((-(-sizes // steps)).max())):
        left = sizes - number * steps
        yield Portion(items[left > 0], number * steps[left > 0], np.minimum(left, steps)[left > 0])


def _runs(costs: Sequence[int], budget: int, most: int) -> Iterator[slice]:
    """Runs of at most `most` that cost at most `budget`, unless one alone costs more."""
    start = used = 0
    for index, cost in enumerate(costs):
        if index > start and (used + cost > budget or index - start == most):
            yield slice(start, index)
            start, used = index, 0
        used += cost
    yield slice(start, len(costs))


def _is_all_to_all(kind: TensorKind, placement: Placement) -> bool:
    """Whether many shards are each made from many, as when hundreds of ranks go from rows to columns."""
    stored = kind.shard_sets[0].placement
    if stored.layout.mesh.size * placement.layout.mesh.size <= MAX_BOXES:
        return False
    moving, _ = plan_between(kind.shape, stored, placement)
    targets = replica_groups(moving.dst_shape, placement.layout)
    senders = len(moving.receives(targets[0][0]))
    return min(senders, len(targets)) >= 8 and senders * len(targets) > MAX_BOXES


def _through_whole_tensors(source: Checkpoint, placed: Sequence[Placed], keys: Container[object]) -> list[Placed]:
    """Cut these shards from the whole tensor, which is itself put together a few rows at a time.

    That copies each byte once more, but takes a box for each shard on either side, and not one for each pair.
    """
    chosen = [at for at, (tensor, _, placement) in enumerate(placed) if (tensor._kind, placement) in keys]
    gathering = CheckpointPlan(source, [placed[at]._replace(placement=WHOLE) for at in chosen])
    result = list(placed)
    for item, at in enumerate(chosen):
        tensor = placed[at].tensor
        whole = stored_tensor(tensor.name, tensor._kind.dtype, tensor.shape, WHOLE, {0: gathering.address(item)})
        result[at] = placed[at]._replace(tensor=whole)
    return result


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
