"""The plain records that layouts and plans hand out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_operand, like
from layoutmath.errors import LayoutError


class Piece(NamedTuple):
    """One box of a shard: `slices` of the tensor, found at `offset` with `strides` in the flattened shard.

    >>> import layoutmath as lm, numpy as np
    >>> layout, tensor = lm.Layout(lm.Mesh({"dp": 2}), flat="dp"), np.arange(12).reshape(3, 4)
    >>> piece = layout.pieces(tensor.shape, 1)[0]
    >>> tensor[piece.slices], piece.view(layout.shard(tensor, 1))
    (array([[6, 7]]), array([[6, 7]]))
    """

    slices: tuple[slice, ...]
    offset: int
    strides: tuple[int, ...]

    def view(self, shard: Any) -> Any:
        """This box of a C-contiguous `shard`, without a copy, in the shape that `tensor[piece.slices]` has."""
        array = as_operand(shard, "shard", False)
        if not isinstance(array, np.ndarray):
            raise LayoutError(f"shard is on the device '{array.device.handle}', but must be in CPU memory")
        shape = [part.stop - part.start for part in self.slices]
        needed = self.offset + sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=True)) + 1
        if not array.flags.c_contiguous:
            raise LayoutError("shard is not C-contiguous; pass numpy.ascontiguousarray(shard)")
        if array.size < needed:
            raise LayoutError(f"shard has {array.size} elements, but this piece needs {needed}; is it another rank's?")
        memory, strides = array.reshape(-1).view(np.uint8), [stride * array.itemsize for stride in self.strides]
        return like(np.ndarray(shape, array.dtype, memory, self.offset * array.itemsize, strides), shard)


class Box(NamedTuple):
    """A strided box of a transfer. Offsets and strides count elements of the two shards in C order.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"p": 2})
    >>> lm.plan((8,), lm.Layout(mesh), lm.Layout(mesh, (lm.Cut("p", cyclic=2),))).receives(1)[0].boxes
    (Box(shape=(2, 2), src_offset=2, src_strides=(4, 1), dst_offset=0, dst_strides=(2, 1)),)
    """

    shape: tuple[int, ...]
    """The length of each loop. The box moves one element for each combination of their indices."""
    src_offset: int
    """Where its first element lies in the sender's shard."""
    src_strides: tuple[int, ...]
    """How far each loop steps in the sender's shard."""
    dst_offset: int
    """Where its first element goes in the receiver's shard."""
    dst_strides: tuple[int, ...]
    """How far each loop steps in the receiver's shard."""


class Collective(NamedTuple):
    """A plan as one of the usual collectives, which every group of ranks along `axes` runs on its shards.

    kind: "local" (no rank needs another), "all_gather", "all_reduce", "reduce_scatter" or "all_to_all".
    axes: a group's members are numbered along these, the first slowest, as by `Mesh.along`.
    gather_dim: the dim along which a rank joins what it gets, in an all-gather or an all-to-all.
    scatter_dim: the dim along which it splits what it has, in a reduce-scatter or an all-to-all.

    All blocks in a group are equal. A collective moves padding as it moves elements, whereas a plan leaves zeros there.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"dp": 2, "tp": 4})
    >>> lm.plan((8, 8), lm.Layout(mesh, partial="tp"), lm.Layout(mesh, (None, "tp"))).collective
    Collective(kind='reduce_scatter', axes=('tp',), gather_dim=None, scatter_dim=1)
    """

    kind: str
    axes: tuple[str, ...] = ()
    gather_dim: int | None = None
    scatter_dim: int | None = None


class Cost(NamedTuple):
    """The most that any rank sends to other ranks in a plan, and the most that any receives from them.

    >>> import layoutmath as lm
    >>> mesh = lm.Mesh({"tp": 4})
    >>> lm.plan((8, 8), lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))).cost("float32")
    Cost(bytes_sent=48, bytes_received=48, messages_sent=3, messages_received=3)
    """

    bytes_sent: int
    """The most bytes that any rank sends."""
    bytes_received: int
    """The most bytes that any rank receives."""
    messages_sent: int
    """The most messages that any rank sends."""
    messages_received: int
    """The most messages that any rank receives."""


class Propagation(NamedTuple):
    """What `propagate` found: the layouts that the operands must have, and the layout that the result then has.

    >>> import layoutmath as lm
    >>> columns = lm.Layout(lm.Mesh({"tp": 2}), (None, "tp"))
    >>> lm.propagate("ij->i", [(3, 4)], [columns]).output
    Layout(Mesh({'tp': 2}), partial='tp')
    """

    inputs: tuple[Any, ...]
    """The layout that each operand must have."""
    output: Any
    """The layout of the result, which is partial where a cut dim is summed."""


def pieces_of(boxes: Iterable[Box], shape: Sequence[int], within: Sequence[int]) -> list[Piece]:
    """Unroll boxes that lead from a whole tensor to a shard. The loops `within` stay, one for each dim."""
    pieces = []
    for box in boxes:
        outer = [loop for loop in range(len(box.shape)) if loop not in within]
        strides = tuple(box.dst_strides[loop] for loop in within)
        for blocks in product(*(range(box.shape[loop]) for loop in outer)):
            start = box.src_offset + sum(i * box.src_strides[loop] for i, loop in zip(blocks, outer, strict=True))
            offset = box.dst_offset + sum(i * box.dst_strides[loop] for i, loop in zip(blocks, outer, strict=True))
            slices = []
            for n, loop in zip(reversed(shape), reversed(within), strict=True):
                start, index = divmod(start, n)
                slices.append(slice(index, index + box.shape[loop]))
            pieces.append(Piece(tuple(reversed(slices)), offset, strides))
    return sorted(pieces, key=lambda piece: piece.offset)
