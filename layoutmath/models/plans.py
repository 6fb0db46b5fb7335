"""The plan for a whole model, whatever carries its bytes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.plan import Plan, plan
from layoutmath.core.transfers import Transfers
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, stack_boxes
from layoutmath.models.replicas import rotations_of
from layoutmath.models.tables import Layouts, Shapes, Table, naming, read_table


class Shard(NamedTuple):
    """The array that a rank has, or gets, for one tensor."""

    tensor: int
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@final
class ModelPlan:
    """What must move between two sets of layouts. Make one with `plan_model`.

    `names` has the tensors' names in sorted order, and `plan[name]` is one tensor's `Plan`.

    >>> import layoutmath as lm
    >>> from layoutmath.models import plan_model
    >>> rows, columns = (lm.Layout(lm.Mesh({"tp": 2}), dims) for dims in [("tp",), (None, "tp")])
    >>> plan = plan_model({"k": (4, 4), "q": (4, 4)}, "float32", rows, columns)
    >>> plan.names, plan["k"] is plan["q"]
    (('k', 'q'), True)
    """

    def __init__(self, table: Table, nodes: Sequence[int] | None = None) -> None:
        self.names = table.names
        self._table = table
        self._batches = Batches(zip(table.kind_of, rotations_of(table), strict=True))
        self._plans: list[Plan] = []
        for number, rotate in self._batches.keys:
            kind = table.kinds[number]
            with naming(table.examples[number]):
                self._plans.append(plan(kind.shape, *kind.layouts, axes=kind.axes, rotate=rotate, nodes=nodes))
        self._by_name: dict[str, Plan] = {}

    def __getitem__(self, name: str) -> Plan:
        if not self._by_name:
            self._by_name = {self.names[tensor]: shared for shared, tensors in self._shared() for tensor in tensors}
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __repr__(self) -> str:
        return f"<ModelPlan for {len(self.names):,} tensors, which share {len(self._plans):,} plans>"

    @property
    def moved_bytes(self) -> int:
        """The bytes that cross between ranks, in all, before any cast. It takes as long as each plan's `moved`."""
        kinds, kind_of = self._table.kinds, self._table.kind_of
        return sum(p.moved * len(tensors) * kinds[kind_of[tensors[0]]].dtype.itemsize for p, tensors in self._shared())

    def receives(self, rank: int) -> NDArray[np.void]:
        """What fills a rank's new shards, its copies to itself included: a structured array with a row for each box.

        The int64 fields are `tensor` (an index into `names`), `src`, `dst`, `size` (elements), and those of a `Box`:
        `shape`, `src_offset`, `src_strides`, `dst_offset` and `dst_strides`. Boxes with fewer loops than others start
        with loops of length 1. Rows go by sender, then by tensor. The rows for a pair of ranks are the same, in the
        same order, in the sender's `sends`, but for the number of those leading loops.

        Where `plan[name].reduce` is an op, several boxes bring partial values of the same elements, to be reduced.

        >>> import layoutmath as lm
        >>> from layoutmath.models import plan_model
        >>> halves, whole = lm.Layout(lm.Mesh({"tp": 2}), ("tp",)), lm.Layout(lm.Mesh({}, ranks=[2]))
        >>> boxes = plan_model({"a": (4,), "b": (6,)}, "int8", halves, whole).receives(2)
        >>> boxes[["src", "tensor", "size", "dst_offset"]].tolist()
        [(0, 0, 2, 0), (0, 1, 3, 0), (1, 0, 2, 2), (1, 1, 3, 3)]
        """
        return self._export(rank, receiving=True)

    def sends(self, rank: int) -> NDArray[np.void]:
        """What a rank's old shards serve, in the form of `receives`. Rows go by receiver, then by tensor.

        >>> import layoutmath as lm
        >>> from layoutmath.models import plan_model
        >>> halves, whole = lm.Layout(lm.Mesh({"tp": 2}), ("tp",)), lm.Layout(lm.Mesh({}, ranks=[2]))
        >>> plan_model({"a": (4,), "b": (6,)}, "int8", halves, whole).sends(1)[["dst", "tensor", "size"]].tolist()
        [(2, 0, 2), (2, 1, 3)]
        """
        return self._export(rank, receiving=False)

    def _shared(self) -> Iterator[tuple[Plan, list[int]]]:
        return zip(self._plans, (tensors.tolist() for tensors in self._batches.members()), strict=True)

    def _transfers(self, rank: int, receiving: bool) -> list[Transfers | None]:
        """A rank's transfers in each batch's plan, or None where the rank is not on that side."""
        if isinstance(rank, bool) or not isinstance(rank, int | np.integer):
            raise TypeError(f"rank must be an integer, not {type(rank).__name__} {rank!r:.80}")
        if rank < 0:
            raise LayoutError(f"rank is {rank}, but must be at least 0")
        if receiving:
            return [shared.receives(rank) if rank in shared.dst.mesh else None for shared in self._plans]
        return [shared.sends(rank) if rank in shared.src.mesh else None for shared in self._plans]

    def _export(self, rank: int, receiving: bool) -> NDArray[np.void]:
        nothing = np.empty((0, 4), np.int64)
        tables = [transfers._table if transfers else nothing for transfers in self._transfers(rank, receiving)]
        boxes = stack_boxes(tables, leading=2)
        loops = (boxes.shape[1] - 4) // 3
        dtype = np.dtype(
            [(field, np.int64) for field in ("tensor", "src", "dst", "size", "src_offset", "dst_offset")]
            + [(field, np.int64, (loops,)) for field in ("shape", "src_strides", "dst_strides")]
        )
        sizes = boxes[:, 4 : 4 + loops].prod(axis=1)
        distinct = np.column_stack([np.zeros_like(sizes), boxes[:, :2], sizes, boxes[:, 2:]])

        tensors, rows = self._batches.repeat([len(table) for table in tables])
        peers = boxes[:, 0 if receiving else 1]
        by_peer = np.argsort(peers[rows], kind="stable")
        table = distinct.take(rows[by_peer], axis=0)
        table[:, 0] = tensors[by_peer]
        return table.view(dtype).reshape(-1)

    # What follows is for the executors.

    def _shards(self, rank: int, receiving: bool) -> list[Shard]:
        """The arrays that a rank has before the move, or after it."""
        shards = []
        for shared, tensors in self._shared():
            layout, shape = (shared.dst, shared.dst_shape) if receiving else (shared.src, shared.shape)
            if rank in layout.mesh:
                local, dtype = layout.local_shape(shape, rank), self._table.kinds[self._table.kind_of[tensors[0]]].dtype
                shards += [Shard(tensor, self.names[tensor], local, dtype) for tensor in tensors]
        return sorted(shards, key=lambda shard: shard.tensor)


def plan_model(
    shapes: Shapes,
    dtypes: Any,
    src: Layouts,
    dst: Layouts,
    *,
    axes: Mapping[str, Sequence[int]] | None = None,
    nodes: Sequence[int] | None = None,
) -> ModelPlan:
    """Plan the move of many tensors. Equal ones share a plan, and replicas send about as many bytes each.

    shapes: each tensor's global shape by its name.
    dtypes: a dict by name, or one dtype for all.
    src, dst: a dict by name, one layout for all, or a list of dicts, such as one for each pipeline stage. Each must
        have every name once: names that collide, are missing or are unknown are refused.
    axes: for the tensors that are transposed on the way, the order of their dims.
    nodes: as for `layoutmath.plan`.

    >>> import layoutmath as lm
    >>> from layoutmath.models import plan_model
    >>> copies, server = lm.Layout(lm.Mesh({"dp": 2})), lm.Layout(lm.Mesh({}, ranks=[2]))
    >>> plan = plan_model({"a": (8,), "b": (4,), "c": (4,)}, "float32", copies, server)
    >>> [int(plan.sends(rank)["size"].sum()) for rank in (0, 1)], plan.moved_bytes
    ([8, 8], 64)
    """
    return ModelPlan(read_table(shapes, dtypes, {"src": src, "dst": dst}, axes), nodes)
