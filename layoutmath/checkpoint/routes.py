"""The plan of one kind of tensor, as the executor needs it: shards to make, and boxes of bytes to make them from."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.checkpoint.metadata import Placement, Shape, check_storable
from layoutmath.core.kernels import boxes
from layoutmath.core.plan import plan
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, stack_boxes, starts_of
from layoutmath.models.replicas import copy_groups

Replicas = tuple[int, ...]  # the ranks that hold one shard

MAX_BOXES = 1 << 13  # in one table at a time, as far as the size of the tensors allows
MAX_PADDING = 64 << 30  # bytes in the shards of one tensor

replica_groups = lru_cache(maxsize=256)(copy_groups)


class Target(NamedTuple):
    """One shard to make, for all the `ranks` that hold it."""

    ranks: Replicas
    dtype: Dtype
    shape: Shape
    nbytes: int
    padded: bool
    boxes: int  # how many it is made of


class Boxes(NamedTuple):
    """The boxes of some targets, target by target. They count the bytes of a source shard and of a target."""

    targets: Sequence[int]
    first: Ints  # the first row of each of those targets, and then the number of rows
    table: Ints
    source_of: Ints


class Route:
    """From the shards of one placement to those of another: of all ranks, or of one.

    `sources` are the shards that are read, each as the ranks that hold it.
    """

    def __init__(self, dtype: Dtype, shape: Shape, src: Placement, dst: Placement, rank: int | None = None) -> None:
        check_storable(src.layout)
        check_storable(dst.layout, in_memory=rank is not None)
        dims = tuple(range(len(shape)))
        axes = dst.transposed(src.restored(dims))
        self.dtype, self.transposes = dtype, axes != dims
        self.plan = plan(src.transposed(shape), src.layout, dst.layout, axes=axes if self.transposes else None)
        self.sources: list[Replicas] = []
        self._source_of: dict[int, int] = {}  # by rank
        self._latest: Boxes | None = None

        if rank is None:
            groups = replica_groups(self.plan.dst_shape, dst.layout)
        else:
            groups = [(rank,)] if rank in dst.layout.mesh else []
        self.targets = [self._target(ranks) for ranks in groups]
        padding = sum(target.nbytes for target in self.targets if target.padded) - len(groups) * dtype.nbytes(shape)
        if padding > MAX_PADDING:
            raise LayoutError(f"its padding would take {padding:,} bytes, but the limit is {MAX_PADDING:,}")

    def _target(self, ranks: Replicas) -> Target:
        rows = self.plan.receives(ranks[0])._table
        for sender in sorted(set(rows[:, 0].tolist()) - self._source_of.keys()):
            if sender not in self._source_of:
                self.sources.append(self.plan.src.copies(self.plan.shape, sender))
                self._source_of.update(dict.fromkeys(self.sources[-1], len(self.sources) - 1))
        if self.dtype.bits < 8:  # refused now, and not when half the output is written
            in_bytes(rows[:, 2:], self.dtype)
        shape = self.plan.dst.local_shape(self.plan.dst_shape, ranks[0])
        filled = rows[:, 4 : 4 + (rows.shape[1] - 4) // 3].prod(axis=1).sum()
        return Target(ranks, self.dtype, shape, self.dtype.nbytes(shape), bool(filled < prod(shape)), len(rows))

    def boxes(self, targets: Sequence[int]) -> Boxes:
        """Between many ranks they are too many to keep, so they are worked out for the targets that are being made."""
        latest = self._latest
        if latest is None or latest.targets != targets:
            tables = [self.plan.receives(self.targets[target].ranks[0])._table for target in targets]
            rows = stack_boxes(tables, leading=2)
            source_of = np.array([self._source_of[sender] for sender in rows[:, 0].tolist()], np.int64)
            first = starts_of([len(table) for table in tables])
            latest = self._latest = Boxes(targets, first, in_bytes(rows[:, 2:], self.dtype), source_of)
        return latest

    def rows_of(self, target: int) -> object:
        """A key that is equal for targets that have the same rows of the tensor."""
        rank, shape, layout = self.targets[target].ranks[0], self.targets[target].shape, self.plan.dst
        if layout.flat or len(shape) < 2:
            return rank
        return shape[0], *layout.runs(self.plan.dst_shape, rank)[0][:2]


def in_bytes(table: Ints, dtype: Dtype) -> Ints:
    """Boxes of elements as simplified boxes of bytes.

    Each element first becomes a loop over its bits. Those that are narrower than a byte can then move only where the
    innermost loop has merged into a run of whole bytes.
    """
    loops = table.shape[1] // 3
    unit = 1 if dtype.bits < 8 else 8  # counting bits would overflow sooner
    width = dtype.bits // unit
    scaled = np.ones((len(table), 2 + 3 * (loops + 1)), np.int64)
    scaled[:, :2] = table[:, :2] * width
    nests = scaled[:, 2:].reshape(len(table), 3, loops + 1)
    nests[:, :, :loops] = table[:, 2:].reshape(len(table), 3, loops) * np.array([[1], [width], [width]])
    nests[:, 0, loops] = width
    simple = boxes.simplify(scaled)
    if unit == 8:
        return simple

    loops = simple.shape[1] // 3
    run, src_step, dst_step = 1 + loops, 1 + 2 * loops, 1 + 3 * loops
    bits = [0, 1, run, *range(run + 1, src_step), *range(src_step + 1, dst_step)]
    if (simple[:, bits] % 8).any():
        raise LayoutError(f"{dtype.name} is packed below a byte, and this layout would cut or turn a byte")
    simple[:, bits] //= 8
    return simple
