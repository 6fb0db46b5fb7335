"""A plan's transfers as regions, and the steps of a plan that reduces."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.plan import Plan
from layoutmath.core.transfers import Transfer
from layoutmath.mpi.collectives import algorithms
from layoutmath.mpi.collectives.algorithms import SMALL
from layoutmath.mpi.engine.steps import Receive, Reducer, Region, Send, Step, Topology


class PeerBoxes(NamedTuple):
    peer: int
    size: int
    boxes: Any

    def region(self, buffer: int, itemsize: int) -> Region:
        return Region(buffer, 0, self.size, itemsize, self.boxes)

    def shares(self, buffer: int, itemsize: int, most: int) -> list[Region]:
        """The region in nearly equal parts, as many as are worth a stream each."""
        count = max(1, min(most, self.size * itemsize // SMALL))
        edges = (self.size * index // count for index in range(count + 1))
        return [Region(buffer, start, stop - start, itemsize, self.boxes) for start, stop in pairwise(edges)]

    def landed(self) -> "PeerBoxes":
        """With both sides of the boxes where it lands, which is the same for all operands of one part of the tensor."""
        loops = self.boxes.shape[1] // 3
        offsets, counts, _, strides = np.split(self.boxes, [2, 2 + loops, 2 + 2 * loops], axis=1)
        return self._replace(boxes=np.hstack([offsets[:, [1, 1]], counts, strides, strides]))


def pieces_of(plan: Plan, rank: int) -> tuple[list[PeerBoxes], list[PeerBoxes]]:
    """What a rank sends and receives. Its copy to itself is one object in both, which the engine does in one pass."""
    outgoing = _pieces(plan.sends(rank), "dst") if rank in plan.src.mesh else []
    incoming = _pieces(plan.receives(rank), "src") if rank in plan.dst.mesh else []
    own = [piece for piece in incoming if piece.peer == rank]
    return [piece for piece in outgoing if piece.peer != rank] + own, incoming


def _pieces(transfers: Iterable[Transfer], end: str) -> list[PeerBoxes]:
    return [PeerBoxes(getattr(transfer, end), transfer.size, transfer._table) for transfer in transfers]


def reduction(
    routes: Topology,
    rank: int,
    plan: Plan,
    outgoing: list[PeerBoxes],
    over: Sequence[str],
    reducer: Reducer,
    src: int,
    dst: int,
) -> Iterator[Step]:
    """From the operands in the buffer `src` to the result in `dst`. `outgoing` is this rank's, from `pieces_of`.

    The replicas of a target shard share out the pieces that the plan has for the first of them. Each reduces its
    shares, and they all-gather the results. So an operand travels once, however many replicas want its sum.
    """
    mesh, itemsize = plan.dst.mesh, reducer.dtype.itemsize
    # Along an axis on which the operands are themselves replicated, each target reduces those that are nearby.
    apart = set(plan.src.copy_axes).difference(over) if plan.src.mesh == mesh else ()
    axes = [axis for axis in plan.dst.copy_axes if axis not in apart]

    sends = []
    for piece in outgoing:
        if not any(map(mesh.coordinates(piece.peer).get, axes)):
            replicas = mesh.along(axes, piece.peer).ranks
            shares = zip(replicas, piece.shares(src, itemsize, len(replicas)), strict=False)
            sends += [Send(peer, [share]) for peer, share in shares if peer != rank]
    if rank not in mesh:
        yield Step(sends, [], reducer.divisor)
        return

    replicas = mesh.along(axes, rank).ranks
    place = replicas.index(rank)
    parts: dict[bytes, list[PeerBoxes]] = {}
    for piece in _pieces(plan.receives(replicas[0]), "src"):
        parts.setdefault(piece.landed().boxes.tobytes(), []).append(piece)
    receives, blocks = [], [list[Region]() for _ in replicas]
    for operands in parts.values():
        assert len(operands) == reducer.divisor, "the planner gives every operand the same boxes"
        results = operands[0].landed().shares(dst, itemsize, len(replicas))
        for block, share in zip(blocks, results, strict=False):
            block.append(share)
        if place < len(results):
            own = [operand.shares(src, itemsize, len(replicas))[place] for operand in operands if operand.peer == rank]
            receives.append(Receive([operand.peer for operand in operands], [results[place]], own, reducer))
    yield Step(sends, receives, reducer.divisor)
    nodes = Topology([routes.node_of[member] for member in replicas])
    yield from algorithms.among(replicas, algorithms.all_gather(nodes, place, blocks[place], blocks))
