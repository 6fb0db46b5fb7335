"""How results get from one stage to another: as messages between two ranks, or resharded between two meshes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

TAG = 16000  # below the least limit that MPI allows, and far from the small tags that users pick

Shape = Sequence[int] | Callable[[int, int, int], Sequence[int]]


class Parcel(NamedTuple):
    """Names the input of a piece's forward or, if it is a `gradient`, of its backward."""

    piece: int
    micro: int
    slice: int
    gradient: bool


class MessageLink:
    """One direction between two stages of one rank each. Parcels arrive in the order in which they were sent."""

    def __init__(self, comm: Communicator, sender: int, receiver: int) -> None:
        self.comm, self.sender, self.receiver = comm, sender, receiver

    def send(self, parcel: Parcel, value: Any, async_op: bool) -> Any:
        return self.comm.send(value, self.receiver, tag=TAG, async_op=async_op)

    def recv(self, parcel: Parcel, async_op: bool) -> Any:
        return self.comm.recv(self.sender, tag=TAG, async_op=async_op)


class ReshardLink:
    """One direction between two stages with a layout each. Their ranks make it together."""

    def __init__(self, comm: Communicator, src: Layout, dst: Layout, shape: Shape, dtype: Any) -> None:
        # With the senders first, the two directions get a group each, and neither waits behind the other.
        ranks = [*src.mesh.ranks, *dst.mesh.ranks]
        group = comm.along(Mesh({"link": len(ranks)}, ranks=ranks), "link")
        assert group is not None
        self.group, self.shape, self.dtype = group, shape, dtype
        self.src, self.dst = renumbered(src, 0), renumbered(dst, src.mesh.size)

    def send(self, parcel: Parcel, value: Any, async_op: bool) -> Any:
        shape = self.shape
        if callable(shape):
            shape = shape(parcel.piece if parcel.gradient else parcel.piece - 1, parcel.micro, parcel.slice)
        return self.group.reshard(value, shape, self.src, self.dst, dtype=self.dtype, async_op=async_op)

    def recv(self, parcel: Parcel, async_op: bool) -> Any:
        return self.send(parcel, None, async_op)


def renumbered(layout: Layout, first: int) -> Layout:
    """The same layout on consecutive ranks."""
    ranks = range(first, first + layout.mesh.size)
    return layout.replace(mesh=Mesh(layout.mesh.axes, ranks=ranks))
