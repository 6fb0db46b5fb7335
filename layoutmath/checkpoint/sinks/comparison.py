"""Compare stored shards with what another checkpoint, or another replica, says that they should be."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint import transforms
from layoutmath.checkpoint.contents.chunks import Ranges, Reader, ReadItems
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, ShardSet, Tensor, TensorKind
from layoutmath.checkpoint.executor import Executor, Sink
from layoutmath.checkpoint.planner import CheckpointPlan, Placed, Portion, Rows
from layoutmath.checkpoint.routes import Route, replica_groups
from layoutmath.checkpoint.sharding.assemble import PER_RANK_STATE
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import DST, SRC
from layoutmath.core.kernels.copy import copy_table
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, expand, positions_by_value, starts_of

Explain = Callable[[str], str]  # makes the message from a description of the difference


class _Stored(NamedTuple):
    """The shards that one stage has of a tensor."""

    tensor: Tensor
    stage: int

    @property
    def shard_set(self) -> ShardSet:
        return self.tensor._kind.shard_sets[self.stage]


def compare(
    executor: Executor, truth: Checkpoint, tensors: Sequence[Tensor], *, read_all: bool = False, explain: Explain = str
) -> None:
    """Make the shards of `tensors` from `truth`, and raise where any stored replica is not the same.

    A shard that would only be compared with itself is not read, unless for the sake of its checksum, with `read_all`.
    """
    stored = [_Stored(tensor, stage) for tensor in tensors for stage in range(len(tensor._kind.shard_sets))]
    overlapping = set(filter(_may_overlap, {truth.tensors[tensor.name]._kind for tensor in tensors}))
    placed = []
    for own in stored:
        source = truth.tensors[own.tensor.name]
        if source._kind in overlapping:  # or else each such shard would be made from itself
            source = transforms.extract(source, source.name)
        placed.append(Placed(source, source.name, own.shard_set.placement))
    sink = _Comparison(CheckpointPlan(truth, placed), stored, explain)
    executor.run(sink.plan, sink, None if read_all else np.flatnonzero(np.diff(sink.first_replica)))


def check_assumptions(executor: Executor, checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> None:
    """Tensors that the source's sharding does not know were taken to be the same on all ranks. See that they are."""
    assumed = [tensor for tensor in tensors if tensor._kind.shard_sets[0].placement.assumed]
    if assumed:
        # A checksum may cover a whole file, which is too much to read for the step counter of a rank that is not
        # needed. A dry run reads these too, so that it refuses what the real one would.
        plain = Executor(executor.memory, executor.threads, checks=False)
        compare(plain, checkpoint, assumed, explain=lambda difference: f"{difference}; {PER_RANK_STATE}")
        executor.bytes_read += plain.bytes_read


def _may_overlap(kind: TensorKind) -> bool:
    """Whether different shards may share elements, such as the repeated heads of a fused weight."""
    for placement, _ in kind.shard_sets:
        layout, shape = placement.layout, placement.transposed(kind.shape)
        if sum(prod(layout.local_shape(shape, ranks[0])) for ranks in replica_groups(shape, layout)) > prod(shape):
            return True
    return False


class _Comparison(Sink):
    """The stored replicas of item i are the rows `replicas[first_replica[i] : first_replica[i + 1]]` of `table`."""

    spares = 2  # for a replica, and for leaving out its padding

    def __init__(self, plan: CheckpointPlan, stored: Sequence[_Stored], explain: Explain) -> None:
        self.plan, self.explain = plan, explain
        self.table, first_row = Rows.of([tensor for tensor, _ in stored])
        batches = Batches(
            (own.tensor._kind, own.stage, batch, own.tensor is placed.tensor)
            for own, placed, batch in zip(stored, plan.placed, plan.grouping.batch_of.tolist(), strict=True)
        )
        pairs = [self._pairs(*key) for key in batches.keys]
        target, row = np.array([pair for own in pairs for pair in own], np.int64).reshape(-1, 2).T
        entry, pair = batches.repeat([len(own) for own in pairs])
        items = np.searchsorted(plan.placed_of, entry) + target[pair]
        self.first_replica = starts_of(np.bincount(items, minlength=len(plan.sizes)))
        self.replicas = first_row[entry] + row[pair]

    def _pairs(self, kind: TensorKind, stage: int, batch: int, is_own: bool) -> list[tuple[int, int]]:
        """Each target of a batch with the row of each of its stored replicas, but for those that it is made from."""
        shard_set, made = kind.shard_sets[stage], self.plan.batches[batch]
        read = set(self.plan.source_rows[batch].tolist()) if is_own and made.shard_set is shard_set else set()
        return [
            (number, shard_set.rows[rank])
            for number, target in enumerate(made.route.targets)
            for rank in target.ranks
            if rank in shard_set.rows and shard_set.rows[rank] not in read
        ]

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        spare, second_spare = np.split(spare, 2)
        first = self.first_replica[portion.items]
        ranges, pairs = expand(first, self.first_replica[portion.items + 1] - first)
        for _, layer in positions_by_value(pairs - first[ranges]):  # the first replica of each, then the second
            own, rows = ranges[layer], self.replicas[pairs[layer]]
            if len(own) < len(portion.items):
                spare[:] = data
            wanted = Ranges(self.table.offsets[rows] + portion.starts[own], portion.sizes[own], portion.places[own])
            found = ReadItems(wanted.as_boxes(), self.table.chunk_of[rows], self.table.chunks)
            found.read(spare, reader)
            np.bitwise_xor(data, spare, out=spare)
            if spare.max() and self.plan.is_padded(portion):
                _zero_padding(spare, second_spare, self.plan.reads(portion).table)
            if spare.max():
                raise LayoutError(self.explain(self._describe(portion, data, spare, found)))

    def _describe(self, portion: Portion, data: Bytes, difference: Bytes, found: ReadItems) -> str:
        """The difference that comes first in its tensor, of the first tensor in this portion that has any."""
        plan, candidates = self.plan, []
        differing = np.flatnonzero(np.maximum.reduceat(difference, portion.places))
        entries = plan.placed_of[portion.items[differing]]
        tensor, _, placement = plan.placed[entries.min()]
        dtype, itemsize = tensor._kind.dtype, max(tensor._kind.dtype.bits // 8, 1)
        for number in differing[entries == entries.min()]:
            place, start = portion.places[number], portion.starts[number]
            within = _first_nonzero(difference[place : place + portion.sizes[number]]) // itemsize * itemsize
            rank = plan.targets[plan.target_of[portion.items[number]]].ranks[0]
            from_whole = Route(dtype, tensor.shape, WHOLE, placement, rank).table
            candidates.append(
                (boxes.clip(from_whole, DST, start + within, start + within + 1)[0][0, SRC], place + within)
            )
        position, at = min(candidates)

        def value(element: Bytes) -> str:
            return f"byte 0x{element[0]:02x}" if dtype.bits < 8 else str(element.view(dtype.to_numpy())[0])

        expected = data[at : at + itemsize]
        ours, theirs = value(expected.copy()), value(expected ^ difference[at : at + itemsize])
        index = [int(index) for index in np.unravel_index(position * 8 // dtype.bits, tensor.shape)]
        return (
            f"tensor {tensor.name!r} differs at {index}: {ours} in {plan.reads(portion).origin(at)}, but {theirs} in"
            f" {found.origin(at)}{' (in their bits)' if ours == theirs else ''}"
        )


def _zero_padding(data: Bytes, kept: Bytes, filled: Ints) -> None:
    """All that is outside the destination side of these boxes."""
    loops, table = filled.shape[1] // 3, filled.copy()
    table[:, SRC], table[:, 2 + loops : 2 + 2 * loops] = table[:, DST], table[:, 2 + 2 * loops :]
    kept[:] = data
    data[:] = 0
    copy_table(data, kept, table, threads=1)


def _first_nonzero(data: Bytes) -> int:
    blocks = ((start, data[start : start + 4096]) for start in range(0, len(data), 4096))
    return next(start + int(block.nonzero()[0][0]) for start, block in blocks if block.any())
