"""The plan of one kind of tensor, as the executor needs it: shards to make, and boxes of bytes to make them from."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Placement, Shape, check_storable
from layoutmath.core.cuts import Cut
from layoutmath.core.kernels import boxes
from layoutmath.core.plan import Plan, plan
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, distinct, stack_boxes, starts_of
from layoutmath.models.replicas import copy_groups

Replicas = tuple[int, ...]  # the ranks that hold one shard

MAX_PADDING = 64 << 30  # bytes in the shards of one tensor

replica_groups = lru_cache(maxsize=256)(copy_groups)


class Target(NamedTuple):
    """One shard to make, for all the `ranks` that hold it."""

    ranks: Replicas
    dtype: Dtype
    shape: Shape
    nbytes: int
    padded: bool


class Route:
    """From the shards of one placement to those of another: of all ranks, or of one.

    `sources` are the shards that are read, each as the ranks that hold it. `table` has the boxes, target by target,
    from row `first_box[target]` on. They count the bytes of the target and of the source `source_of[row]`.
    """

    def __init__(self, dtype: Dtype, shape: Shape, src: Placement, dst: Placement, rank: int | None = None) -> None:
        check_storable(src.layout)
        check_storable(dst.layout, in_memory=rank is not None)
        self.plan, self.transposes = plan_between(shape, src, dst)
        if rank is None:
            groups = replica_groups(self.plan.dst_shape, dst.layout)
        else:
            groups = [(rank,)] if rank in dst.layout.mesh else []
        tables = [self.plan.receives(ranks[0])._table for ranks in groups]
        self.targets = [self._target(dtype, ranks, table) for ranks, table in zip(groups, tables, strict=True)]
        padding = sum(target.nbytes for target in self.targets if target.padded) - len(groups) * dtype.nbytes(shape)
        if padding > MAX_PADDING:
            raise LayoutError(f"its padding would take {padding:,} bytes, but the limit is {MAX_PADDING:,}")

        self.first_box = starts_of([len(table) for table in tables])
        rows = stack_boxes(tables, leading=2)
        self.table = in_bytes(rows[:, 2:], dtype)
        senders = distinct(rows[:, 0])
        self.sources: list[Replicas] = []
        numbers: dict[int, int] = {}
        for sender in senders.tolist():
            if sender not in numbers:
                self.sources.append(src.layout.copies(self.plan.shape, sender))
                numbers.update(dict.fromkeys(self.sources[-1], len(self.sources) - 1))
        of_sender = np.array([numbers[sender] for sender in senders.tolist()], np.int64)
        self.source_of: Ints = of_sender[senders.searchsorted(rows[:, 0])]

    def _target(self, dtype: Dtype, ranks: Replicas, rows: Ints) -> Target:
        shape = self.plan.dst.local_shape(self.plan.dst_shape, ranks[0])
        filled = rows[:, 4 : 4 + (rows.shape[1] - 4) // 3].prod(axis=1).sum()
        return Target(ranks, dtype, shape, dtype.nbytes(shape), bool(filled < prod(shape)))

    @property
    def interleaves(self) -> bool:
        """Whether the targets take the tensor's rows, or its elements, in turns, so that each is spread all over it."""
        layout = self.plan.dst
        cuts = (layout.flat, *(layout.dims[0] if layout.dims else ()))
        return any(isinstance(cut, Cut) and cut.cyclic for cut in cuts)

    def rows_of(self, target: int) -> object:
        """A key that is equal for targets that have the same rows of the tensor."""
        rank, shape, layout = self.targets[target].ranks[0], self.targets[target].shape, self.plan.dst
        if layout.flat or len(shape) < 2:
            return rank
        return shape[0], *layout.runs(self.plan.dst_shape, rank)[0][:2]


def plan_between(shape: Shape, src: Placement, dst: Placement) -> tuple[Plan, bool]:
    """The core's plan for a tensor of this shape, and whether it transposes."""
    dims = tuple(range(len(shape)))
    axes = dst.transposed(src.restored(dims))
    return plan(src.transposed(shape), src.layout, dst.layout, axes=None if axes == dims else axes), axes != dims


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
