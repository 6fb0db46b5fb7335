"""The steps of plans that reduce. Buffers are numbered as in an `Exchange`: all inputs, and then all outputs."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_array
from layoutmath.core.cuts import Cut
from layoutmath.core.kernels.cast import cast
from layoutmath.core.plan import Plan
from layoutmath.core.scatter import add_boxes
from layoutmath.mpi.collectives import algorithms
from layoutmath.mpi.collectives.algorithms import SMALL
from layoutmath.mpi.collectives.pieces import PeerBoxes, by_peer
from layoutmath.mpi.engine.staging import write_range
from layoutmath.mpi.engine.steps import SCRATCH, Receive, Reducer, Region, Send, Step, Topology, Vector

_ALIGNMENT = 16  # bytes: the widest item


class Reduced(NamedTuple):
    """A tensor whose partial values are in the buffer `src`, and whose result goes to `dst`."""

    plan: Plan
    dtype: np.dtype[Any]
    src: int
    dst: int

    def fusion_key(self) -> Hashable:
        """Tensors with equal keys get each part of a result from the same set of ranks, so they can share streams."""
        plan = self.plan
        steps = [step for layout in (plan.src, plan.dst) for steps in (*layout.dims, [layout.flat]) for step in steps]
        repeats = any(isinstance(step, Cut) and step.uneven == "repeat" for step in steps)
        shape = plan.shape if repeats else None  # which decides how many ranks repeat a piece
        return plan.src, plan.dst, self.dtype, plan._axes, shape


def reduce_together(routes: Topology, rank: int, tensors: Sequence[Reduced]) -> Iterator[Step]:
    """Reduce tensors that have the same `fusion_key`, as if they were one.

    The replicas of a target shard share out what the plans have for the first of them. Each reduces its share, and
    they all-gather the results. So an operand travels once, however many replicas want its sum.
    """
    plan, dtype = tensors[0].plan, tensors[0].dtype
    assert plan.reduce is not None and plan.terms is not None
    mesh, reducer = plan.dst.mesh, Reducer(dtype, plan.reduce, plan.terms)
    # Along an axis on which the operands are themselves replicated, each target reduces those that are nearby.
    apart = plan.src.copy_axes if plan.src.mesh == mesh else ()
    axes = [axis for axis in plan.dst.copy_axes if axis not in apart]
    sends, own = [], []
    for first, regions in _outgoing(tensors, rank).items():
        if not any(mesh.coordinates(first)[axis] for axis in axes):
            replicas = mesh.along(axes, first).ranks
            for peer, share in zip(replicas, _shares(regions, len(replicas)), strict=False):
                if peer == rank:
                    own = share
                else:
                    sends.append(Send(peer, share))
    if rank not in mesh:
        yield Step(sends, [], reducer.divisor)
        return

    replicas = mesh.along(axes, rank).ranks
    place = replicas.index(rank)
    plans = {id(tensor.plan): tensor.plan for tensor in tensors}
    parts = {key: _parts(each, replicas[0]) for key, each in plans.items()}
    results: dict[tuple[int, ...], list[Region]] = {}  # by the ranks that have the operands
    for tensor in tensors:
        for peers, part in parts[id(tensor.plan)]:
            results.setdefault(peers, []).append(part.region(tensor.dst, dtype.itemsize))
    receives, blocks = [], [list[Region]() for _ in replicas]
    for peers, regions in results.items():
        shares = _shares(regions, len(replicas))
        for block, share in zip(blocks, shares, strict=False):
            block += share
        if place < len(shares):
            receives.append(Receive(peers, shares[place], own if rank in peers else (), reducer))
    yield Step(sends, receives, reducer.divisor)
    nodes = Topology([routes.node_of[member] for member in replicas])
    yield from algorithms.among(replicas, algorithms.all_gather(nodes, place, blocks[place], blocks))


def _outgoing(tensors: Sequence[Reduced], rank: int) -> dict[int, list[Region]]:
    """A rank's operands, by the ranks that the plans send them to."""
    outgoing: dict[int, list[Region]] = {}
    if rank in tensors[0].plan.src.mesh:
        plans = {id(tensor.plan): tensor.plan for tensor in tensors}
        pieces = {key: by_peer(plan.sends(rank), "dst") for key, plan in plans.items()}
        for tensor in tensors:
            for piece in pieces[id(tensor.plan)]:
                outgoing.setdefault(piece.peer, []).append(piece.region(tensor.src, tensor.dtype.itemsize))
    return outgoing


def _parts(plan: Plan, rank: int) -> list[tuple[tuple[int, ...], PeerBoxes]]:
    """The parts of a rank's new shard, each with the ranks that send its operands."""
    operands: dict[bytes, list[PeerBoxes]] = {}
    for piece in by_peer(plan.receives(rank), "src"):
        landed = piece.landed()
        operands.setdefault(landed.boxes.tobytes(), []).append(landed)
    assert all(len(each) == plan.terms for each in operands.values()), "the planner gives every operand the same boxes"
    return [(tuple(piece.peer for piece in each), each[0]) for each in operands.values()]


def _shares(regions: Sequence[Region], most: int) -> list[list[Region]]:
    """The regions in nearly equal parts, as many as are worth a stream each."""
    vector = Vector(regions)
    count = max(1, min(most, vector.size * regions[0].itemsize // SMALL))
    edges = (vector.size * index // count for index in range(count + 1))
    return [vector.cut(start, stop) for start, stop in pairwise(edges)]


class UnevenSums:
    """Sums in which elements have different numbers of terms. Those of other ranks are copied to the scratch first."""

    def __init__(self, rank: int) -> None:
        self._rank, self._used = rank, 0  # bytes of the scratch
        self._sums: list[tuple[Reduced, list[PeerBoxes]]] = []

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, tensor: Reduced, sends: dict[int, list[Region]], receives: dict[int, list[Region]]) -> None:
        """Add a tensor, and its copies to the streams by peer."""
        plan, rank, itemsize = tensor.plan, self._rank, tensor.dtype.itemsize
        for piece in by_peer(plan.sends(rank), "dst") if rank in plan.src.mesh else ():
            if piece.peer != rank:
                sends.setdefault(piece.peer, []).append(piece.region(tensor.src, itemsize))
        if rank not in plan.dst.mesh:
            return
        terms = []
        for piece in by_peer(plan.receives(rank), "src"):
            if piece.peer != rank:
                start = self._used // itemsize
                receives.setdefault(piece.peer, []).append(Region(SCRATCH, start, piece.size, itemsize))
                self._used += -(-piece.size * itemsize // _ALIGNMENT) * _ALIGNMENT
                piece = piece.packed(start)
            terms.append(piece)
        self._sums.append((tensor, terms))

    def __call__(self, arrays: Sequence[Any], scratch: Any) -> None:
        """Add up, once the copies have arrived. That is done on the host, and in the dtype of the terms."""
        for tensor, terms in self._sums:
            arrived, out = scratch[: self._used].view(tensor.dtype), arrays[tensor.dst]
            own = None if arrays[tensor.src] is None else as_array(arrays[tensor.src], "local")
            sources: Any = [(own if term.peer == self._rank else arrived, term.boxes) for term in terms]
            if isinstance(out, np.ndarray) and out.dtype == tensor.dtype:
                add_boxes(out, sources)
                continue
            total = add_boxes(np.empty(out.shape, tensor.dtype), sources)
            if out.dtype != tensor.dtype:
                uncast, total = total, np.empty(out.shape, out.dtype)
                cast(total, uncast)
            if isinstance(out, np.ndarray):
                out[...] = total
            elif out.size:
                write_range(out, 0, total.reshape(-1))
