"""A plan's transfers as regions of buffers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.plan import Plan
from layoutmath.core.transfers import Transfer
from layoutmath.mpi.engine.steps import Region


class PeerBoxes(NamedTuple):
    peer: int
    size: int
    boxes: Any

    def region(self, buffer: int, itemsize: int) -> Region:
        return Region(buffer, 0, self.size, itemsize, self.boxes)

    def only(self, chosen: Any) -> "PeerBoxes":
        """With just the boxes that a mask chooses."""
        boxes = self.boxes[chosen]
        return PeerBoxes(self.peer, int(boxes[:, 2 : 2 + boxes.shape[1] // 3].prod(axis=1).sum()), boxes)

    def packed(self, start: int) -> "PeerBoxes":
        """With the source side of the boxes where they lie if they are laid end to end from the offset `start`."""
        loops = self.boxes.shape[1] // 3
        counts = self.boxes[:, 2 : 2 + loops]
        sizes = counts.prod(axis=1)
        boxes = self.boxes.copy()
        boxes[:, 0] = start + sizes.cumsum() - sizes
        boxes[:, 2 + loops : 2 + 2 * loops] = sizes[:, None] // counts.cumprod(axis=1)
        return self._replace(boxes=boxes)

    def landed(self) -> "PeerBoxes":
        """With both sides of the boxes where it lands, which is the same for all operands of one part of the tensor."""
        loops = self.boxes.shape[1] // 3
        offsets, counts, _, strides = np.split(self.boxes, [2, 2 + loops, 2 + 2 * loops], axis=1)
        return self._replace(boxes=np.hstack([offsets[:, [1, 1]], counts, strides, strides]))


def pieces_of(plan: Plan, rank: int) -> tuple[list[PeerBoxes], list[PeerBoxes]]:
    """What a rank sends and receives. Its copy to itself is one object in both, which the engine does in one pass."""
    outgoing = by_peer(plan.sends(rank), "dst") if rank in plan.src.mesh else []
    incoming = by_peer(plan.receives(rank), "src") if rank in plan.dst.mesh else []
    own = [piece for piece in incoming if piece.peer == rank]
    return [piece for piece in outgoing if piece.peer != rank] + own, incoming


def by_peer(transfers: Iterable[Transfer], end: str) -> list[PeerBoxes]:
    return [PeerBoxes(getattr(transfer, end), transfer.size, transfer._table) for transfer in transfers]
