"""A plan's transfers as spans, and the steps of a plan that reduces."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.plan import Plan
from layoutmath.core.transfers import Transfer
from layoutmath.mpi import algorithms
from layoutmath.mpi.algorithms import SMALL, Topology
from layoutmath.mpi.steps import Fold, Receive, Send, Span, Step


class Piece(NamedTuple):
    peer: int
    size: int
    boxes: Any

    def span(self, buffer: int, itemsize: int) -> Span:
        return Span(buffer, 0, self.size, itemsize, self.boxes)

    def shares(self, buffer: int, itemsize: int, most: int) -> list[Span]:
        """The span in nearly equal parts, as many as are worth a stream each."""
        count = max(1, min(most, self.size * itemsize // SMALL))
        edges = (self.size * index // count for index in range(count + 1))
        return [Span(buffer, start, stop - start, itemsize, self.boxes) for start, stop in pairwise(edges)]

    def landed(self) -> "Piece":
        """With both sides of the boxes where it lands, which is the same for all terms of one part of the tensor."""
        offsets, counts, _, strides = np.split(self.boxes, 2 + self.boxes.shape[1] // 3 * np.arange(3), axis=1)
        return self._replace(boxes=np.hstack([offsets[:, [1, 1]], counts, strides, strides]))


def pieces_of(plan: Plan, rank: int) -> tuple[list[Piece], list[Piece]]:
    """What a rank sends and receives. Its copy to itself is one object in both, which the engine does in one pass."""
    outgoing = _pieces(plan.sends(rank), "dst") if rank in plan.src.mesh else []
    incoming = _pieces(plan.receives(rank), "src") if rank in plan.dst.mesh else []
    own = [piece for piece in incoming if piece.peer == rank]
    return [piece for piece in outgoing if piece.peer != rank] + own, incoming


def _pieces(transfers: Iterable[Transfer], end: str) -> list[Piece]:
    return [Piece(getattr(transfer, end), transfer.size, transfer._table) for transfer in transfers]


def reduction(
    routes: Topology, rank: int, plan: Plan, outgoing: list[Piece], over: Sequence[str], fold: Fold, src: int, dst: int
) -> Iterator[Step]:
    """From the terms in the buffer `src` to the result in `dst`. `outgoing` is this rank's, from `pieces_of`.

    Ranks that want the same shard form a team. They share out the pieces that the plan has for the first of them, each
    folds its shares, and they all-gather the results. So each term of an element travels once for a team.
    """
    mesh, itemsize = plan.dst.mesh, fold.dtype.itemsize
    # Along an axis on which the terms themselves are copies, each team has its own nearby, and needs no other.
    apart = set(plan.src.copy_axes).difference(over) if plan.src.mesh == mesh else ()
    axes = [axis for axis in plan.dst.copy_axes if axis not in apart]

    sends = []
    for piece in outgoing:
        if not any(map(mesh.coordinates(piece.peer).get, axes)):
            team = mesh.along(axes, piece.peer).ranks
            shares = zip(team, piece.shares(src, itemsize, len(team)), strict=False)
            sends += [Send(peer, [share]) for peer, share in shares if peer != rank]
    if rank not in mesh:
        yield Step(sends, [], fold.divisor)
        return

    team = mesh.along(axes, rank).ranks
    place = team.index(rank)
    parts: dict[bytes, list[Piece]] = {}
    for piece in _pieces(plan.receives(team[0]), "src"):
        parts.setdefault(piece.landed().boxes.tobytes(), []).append(piece)
    receives, blocks = [], [list[Span]() for _ in team]
    for terms in parts.values():
        assert len(terms) == fold.divisor, "the planner gives every term the same boxes"
        results = terms[0].landed().shares(dst, itemsize, len(team))
        for block, share in zip(blocks, results, strict=False):
            block.append(share)
        if place < len(results):
            own = [term.shares(src, itemsize, len(team))[place] for term in terms if term.peer == rank]
            receives.append(Receive([term.peer for term in terms], [results[place]], own, fold))
    yield Step(sends, receives, fold.divisor)
    nodes = Topology([routes.node_of[member] for member in team])
    yield from algorithms.among(team, algorithms.all_gather(nodes, place, blocks[place], blocks))
