"""A plan's transfers as regions of buffers."""

cimport cython
from libc.stdint cimport int64_t

from layoutmath.core.transfers cimport Transfer, Transfers
from layoutmath.mpi.engine.steps cimport Region

import numpy as np


@cython.final
cdef class PeerBoxes:
    def __cinit__(self, int peer, int64_t size, boxes):
        self.peer, self.size, self.boxes = peer, size, boxes

    cpdef Region region(self, Py_ssize_t buffer, int64_t itemsize):
        return Region(buffer, 0, self.size, itemsize, self.boxes)

    def only(self, chosen):
        """With just the boxes that a mask chooses."""
        boxes = self.boxes[chosen]
        return PeerBoxes(self.peer, int(boxes[:, 2 : 2 + boxes.shape[1] // 3].prod(axis=1).sum()), boxes)

    def packed(self, start):
        """With the source side of the boxes where they lie if they are laid end to end from the offset `start`."""
        loops = self.boxes.shape[1] // 3
        counts = self.boxes[:, 2 : 2 + loops]
        sizes = counts.prod(axis=1)
        boxes = self.boxes.copy()
        boxes[:, 0] = start + sizes.cumsum() - sizes
        boxes[:, 2 + loops : 2 + 2 * loops] = sizes[:, None] // counts.cumprod(axis=1)
        return PeerBoxes(self.peer, self.size, boxes)

    def landed(self):
        """With both sides of the boxes where it lands, which is the same for all operands of one part of the tensor."""
        loops = self.boxes.shape[1] // 3
        offsets, counts, _, strides = np.split(self.boxes, [2, 2 + loops, 2 + 2 * loops], axis=1)
        return PeerBoxes(self.peer, self.size, np.hstack([offsets[:, [1, 1]], counts, strides, strides]))


cdef tuple pieces_of(object plan, int rank):
    """What a rank sends and receives. Its copy to itself is one object in both, which the engine does in one pass."""
    cdef list outgoing = by_peer(plan.sends(rank), "dst") if rank in plan.src.mesh else []
    cdef list incoming = by_peer(plan.receives(rank), "src") if rank in plan.dst.mesh else []
    cdef list own = [piece for piece in incoming if (<PeerBoxes>piece).peer == rank]
    return [piece for piece in outgoing if (<PeerBoxes>piece).peer != rank] + own, incoming


cpdef list by_peer(Transfers transfers, str end):
    """The peer is the `end` of each transfer that is called "src", or "dst"."""
    cdef list pieces = []
    cdef Transfer transfer
    cdef Py_ssize_t index
    for index in range(transfers.count):
        transfer = transfers.item(index)
        peer = transfer.entry.src if end == "src" else transfer.entry.dst
        pieces.append(PeerBoxes(peer, transfer.entry.size, transfer._table))
    return pieces
