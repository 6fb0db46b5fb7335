"""How results get from one stage to another: as messages between two ranks, or resharded between two meshes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.calls import name_ranks
from layoutmath.distributed.group import Group, as_group
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

TAG = 16000  # below the least limit that MPI allows, and far from the small tags that users pick

Shape = Sequence[int] | Callable[[int, int, int], Sequence[int]]


class MessageKey(NamedTuple):
    """Names the input of a piece's forward or, if it is a `gradient`, of its backward."""

    piece: int
    micro: int
    slice: int
    gradient: bool


class Link(Protocol):
    """One direction between two stages. Messages arrive in the order in which they were sent."""

    def send(self, key: MessageKey, value: Any, async_op: bool) -> Any: ...
    def recv(self, key: MessageKey, async_op: bool) -> Any: ...


class MpiLink:
    """Between two stages of one rank each."""

    def __init__(self, comm: Communicator, sender: int, receiver: int) -> None:
        self.comm, self.sender, self.receiver = comm, sender, receiver

    def send(self, key: MessageKey, value: Any, async_op: bool) -> Any:
        return self.comm.send(value, self.receiver, tag=TAG, async_op=async_op)

    def recv(self, key: MessageKey, async_op: bool) -> Any:
        return self.comm.recv(self.sender, tag=TAG, async_op=async_op)


class ReshardLink:
    """Between two stages with a layout each. `group` has their ranks. `reshard` takes a shard and the whole shape."""

    def __init__(
        self, group: Group, senders: Sequence[int], shape: Shape, reshard: Callable[[Any, Sequence[int]], Any]
    ) -> None:
        self.group, self.senders, self.shape, self.reshard = group, senders, shape, reshard

    def send(self, key: MessageKey, value: Any, async_op: bool) -> Any:
        shape = self.shape
        if callable(shape):
            shape = shape(key.piece if key.gradient else key.piece - 1, key.micro, key.slice)
        return self.group.submit(self.move, key, value, shape) if async_op else self.move(key, value, shape)

    def recv(self, key: MessageKey, async_op: bool) -> Any:
        return self.send(key, None, async_op)

    def move(self, key: MessageKey, value: Any, shape: Sequence[int]) -> Any:
        if key.gradient:
            is_none = self.group.share(value is None)[: len(self.senders)]  # the senders come first in the group
            if all(is_none):
                return None
            if any(is_none):
                ranks = name_ranks([rank for rank, none in zip(self.senders, is_none, strict=True) if none])
                raise LayoutError(
                    f"the backward of piece {key.piece + 1} for micro-batch {key.micro} gave None on {ranks}, and a"
                    " gradient on the stage's other ranks; return zeros instead"
                )
        return self.reshard(value, shape)


def mpi_reshard_link(comm: Communicator, src: Layout, dst: Layout, shape: Shape, dtype: Any) -> ReshardLink:
    """The ranks of both stages make it together."""
    # With the senders first, the two directions get a group each, and neither waits behind the other.
    senders, ranks = src.mesh.ranks, [*src.mesh.ranks, *dst.mesh.ranks]
    both = comm.along(Mesh({"link": len(ranks)}, ranks=ranks), "link")
    assert both is not None
    layouts = renumbered(src, 0), renumbered(dst, src.mesh.size)
    return ReshardLink(as_group(both), senders, shape, lambda x, whole: both.reshard(x, whole, *layouts, dtype=dtype))


def renumbered(layout: Layout, first: int) -> Layout:
    """The same layout on consecutive ranks."""
    ranks = range(first, first + layout.mesh.size)
    return layout.replace(mesh=Mesh(layout.mesh.axes, ranks=ranks))
