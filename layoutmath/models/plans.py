"""The plan for a whole model, whatever carries its bytes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.plan import Plan, plan
from layoutmath.core.transfers import Transfer
from layoutmath.core.values import Box
from layoutmath.errors import LayoutError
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
        self._members: dict[tuple[int, int], list[int]] = {}  # the tensors that share a plan, by kind and rotation
        for tensor, key in enumerate(zip(table.kind_of, rotations_of(table), strict=True)):
            self._members.setdefault(key, []).append(tensor)
        self._plans: list[Plan] = []
        for number, rotate in self._members:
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
        """The bytes that cross between ranks, in all. This visits every transfer of every distinct plan."""
        kinds, kind_of = self._table.kinds, self._table.kind_of
        return sum(p.moved * len(tensors) * kinds[kind_of[tensors[0]]].dtype.itemsize for p, tensors in self._shared())

    def receives(self, rank: int) -> NDArray[np.void]:
        """What fills a rank's new shards, its copies to itself included: a structured array with a row for each box.

        The int64 fields are `tensor` (an index into `names`), `src`, `dst`, `size` (elements), and those of a `Box`:
        `shape`, `src_offset`, `src_strides`, `dst_offset` and `dst_strides`. Boxes with fewer loops than others start
        with loops of length 1. Rows go by sender, then by tensor. The rows for a pair of ranks are the same, in the
        same order, in the sender's `sends`, but for the number of those leading loops.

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
        return zip(self._plans, self._members.values(), strict=True)

    def _transfers(self, rank: int, receiving: bool) -> Iterator[tuple[int, Transfer, list[int]]]:
        """Each distinct transfer of a rank, with the rank at its other end and the tensors that have it."""
        if isinstance(rank, bool) or not isinstance(rank, int | np.integer):
            raise TypeError(f"rank must be an integer, not {type(rank).__name__} {rank!r:.80}")
        if rank < 0:
            raise LayoutError(f"rank is {rank}, but must be at least 0")
        for shared, tensors in self._shared():
            if receiving and rank in shared.dst.mesh:
                yield from ((transfer.src, transfer, tensors) for transfer in shared.receives(rank))
            elif not receiving and rank in shared.src.mesh:
                yield from ((transfer.dst, transfer, tensors) for transfer in shared.sends(rank))

    def _export(self, rank: int, receiving: bool) -> NDArray[np.void]:
        found = [(transfer, transfer._table, tensors) for _, transfer, tensors in self._transfers(rank, receiving)]
        loops = max([1, *((boxes.shape[1] - 2) // 3 for _, boxes, _ in found)])
        dtype = np.dtype(
            [(field, np.int64) for field in ("tensor", "src", "dst", "size", "src_offset", "dst_offset")]
            + [(field, np.int64, (loops,)) for field in ("shape", "src_strides", "dst_strides")]
        )
        if not found:
            return np.empty(0, dtype)

        # The distinct boxes first, as plain rows; then a copy of each for every tensor that shares it.
        distinct = np.zeros((sum(len(boxes) for _, boxes, _ in found), 6 + 3 * loops), np.int64)
        distinct[:, 6 : 6 + loops] = 1
        nests = distinct[:, 6:].reshape(-1, 3, loops)
        members: list[NDArray[np.int64]] = []
        previous: list[int] = []
        for transfer, boxes, tensors in found:
            rows, own_loops = slice(len(members), len(members) + len(boxes)), (boxes.shape[1] - 2) // 3
            distinct[rows, 1:3] = transfer.src, transfer.dst
            distinct[rows, 4:6] = boxes[:, :2]
            nests[rows, :, loops - own_loops :] = boxes[:, 2:].reshape(len(boxes), 3, own_loops)
            members += [members[-1] if tensors is previous else np.array(tensors, np.int64)] * len(boxes)
            previous = tensors
        distinct[:, 3] = nests[:, 0].prod(axis=1)
        tensor, box = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
        _, peer = np.unique(distinct[:, 1 if receiving else 2], return_inverse=True)
        order = np.argsort(peer[box] * len(self.names) + tensor, kind="stable")
        table = distinct.take(box[order], axis=0)
        table[:, 0] = tensor[order]
        return table.view(dtype).reshape(-1)

    # What follows is for the executors.

    def _streams(self, rank: int, receiving: bool) -> dict[int, list[tuple[int, Box]]]:
        """For each peer, the boxes with their tensors, in the order in which both ends list them."""
        streams: dict[int, list[tuple[int, Box]]] = {}
        for peer, transfer, tensors in self._transfers(rank, receiving):
            streams.setdefault(peer, []).extend(product(tensors, transfer.boxes))
        return {peer: sorted(stream, key=lambda item: item[0]) for peer, stream in sorted(streams.items())}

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
    """Plan the move of many tensors. Equal ones share a plan, and the holders of copies send about as many bytes each.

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
