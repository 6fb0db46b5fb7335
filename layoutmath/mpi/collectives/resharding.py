"""Plans as exchanges: one tensor's for `reshard` and `prepare`, or many tensors' together."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.libraries import device_for_dtype
from layoutmath.core.plan import Plan, plan
from layoutmath.distributed import gaps
from layoutmath.distributed.calls import Call
from layoutmath.distributed.model_moves import wire_dtype
from layoutmath.distributed.partial_values import with_reduction
from layoutmath.mpi.collectives import algorithms, pieces
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.collectives.partial_values import Reduced, UnevenSums, reduce_together
from layoutmath.mpi.collectives.prepared import Reshard
from layoutmath.mpi.engine.arguments import check_reduction
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import STEP_STAGING, Absent, Receive, Region, Spec, Step, slab, whole


class PlannedTensor(NamedTuple):
    """One tensor of an exchange. `local` and `out` are what errors call its two shards."""

    plan: Plan
    dtype: np.dtype[Any]
    local: str = "local"
    out: str = "out"
    dst_dtype: np.dtype[Any] | None = None  # if it is cast on the way

    @property
    def wire_dtype(self) -> np.dtype[Any]:
        dst_dtype = self.dtype if self.dst_dtype is None else self.dst_dtype
        return wire_dtype(self.dtype, dst_dtype, self.plan.reduce is not None)


def plan_nodes(engine: Engine) -> tuple[int, ...] | None:
    """The `nodes=` for a plan, so that it prefers senders on the receiver's node."""
    return engine.topology.node_of if 1 < len(engine.topology.nodes) < engine.size else None


def build(engine: Engine, call: Call, tensors: Sequence[PlannedTensor], staging: int = STEP_STAGING) -> Exchange:
    """An exchange with an input and an output for each tensor, None where this rank is outside the mesh.

    All that the tensors copy to one peer is one stream, so small pieces share a message. `staging` caps the bytes set
    aside for messages, and must be the same on all ranks.
    """
    rank = engine.rank
    inputs = [_spec(tensor, tensor.local, "src", tensor.plan.src, tensor.plan.shape, rank) for tensor in tensors]
    outputs = [_spec(tensor, tensor.out, "dst", tensor.plan.dst, tensor.plan.dst_shape, rank) for tensor in tensors]
    sends: dict[int, list[Region]] = {}
    receives: dict[int, list[Region]] = {}
    zeroed: list[Region] = []
    staying: list[Receive] = []
    fused: dict[Hashable, list[Reduced]] = {}
    uneven = UnevenSums(rank)
    in_place = all(t.plan._refreshes_ghosts and (t.dst_dtype is None or t.dst_dtype == t.dtype) for t in tensors)
    known: dict[int, tuple[list[pieces.PeerBoxes], list[pieces.PeerBoxes]]] = {}  # equal layouts share a plan
    for index, (tensor, output) in enumerate(zip(tensors, outputs, strict=True)):
        plan, src, dst, itemsize = tensor.plan, index, len(tensors) + index, tensor.wire_dtype.itemsize
        if id(plan) not in known:
            known[id(plan)] = pieces.pieces_of(plan, rank)
        outgoing, incoming = known[id(plan)]
        if isinstance(output, Spec):
            tables, size = [piece.boxes for piece in incoming], sum(piece.size for piece in incoming)
            slabs = gaps.unfilled(plan, output.shape, tables, size)
            zeroed += [whole(dst, output)] if slabs is None else [slab(dst, output, *each) for each in slabs]
            # A shard that is zeroed whole would lose its own elements.
            in_place &= slabs is not None
        if plan.reduce is not None:
            check_reduction(tensor.dtype, plan.reduce, "the op of src", tensor.local)
            reduced = Reduced(plan, tensor.dtype, src, dst)
            if plan.terms is None:
                uneven.add(reduced, sends, receives)
            else:
                fused.setdefault(reduced.fusion_key(), []).append(reduced)
            continue
        for piece in outgoing:
            if piece.peer != rank:
                sends.setdefault(piece.peer, []).append(piece.region(src, itemsize))
        for piece in incoming:
            if piece.peer == rank and plan._refreshes_ghosts:
                is_owned = gaps.stays(piece.boxes)
                owned, piece = piece.only(is_owned), piece.only(~is_owned)
                staying.append(
                    Receive([rank], [owned.region(dst, itemsize)], [owned.region(src, itemsize)], stays=True)
                )
            if piece.peer == rank:
                sends.setdefault(rank, []).append(piece.region(src, itemsize))
            receives.setdefault(piece.peer, []).append(piece.region(dst, itemsize))
    copies = algorithms.direct(rank, sends, receives)
    steps = [Step([], [Receive((), zeroed)]), copies._replace(receives=[*copies.receives, *staying])]
    for group in fused.values():
        steps += reduce_together(engine.routes, rank, group)
    exchange = Exchange(engine, call, inputs, outputs, steps, in_place=in_place, staging=staging)
    exchange.epilogue = uneven or None
    return exchange


def _spec(
    tensor: PlannedTensor, name: str, side: str, layout: Layout, shape: tuple[int, ...], rank: int
) -> Spec | Absent:
    if rank not in layout.mesh:
        return Absent(f"{name} must be None on a rank that is outside the mesh of {side}")
    dtype = tensor.dtype if side == "src" or tensor.dst_dtype is None else tensor.dst_dtype
    return Spec(name, layout.local_shape(shape, rank), dtype, None if dtype == tensor.wire_dtype else tensor.wire_dtype)


def plan_reshard(
    engine: Engine, shape: Any, dtype: Any, src: Layout, dst: Layout, op: Any, over: Any, axes: Any
) -> Reshard:
    """Check the options of `reshard` or `prepare`, and plan it. This does not communicate."""
    group = MpiGroup(engine)
    group.check_layout(src, "src")
    group.check_layout(dst, "dst")
    device = device_for_dtype(dtype)
    shape, dtype = as_ints(shape, "shape"), as_dtype(dtype, "dtype")
    axes = None if axes is None else as_ints(axes, "axes", -64)
    if op is not None:
        check_reduction(dtype, op, "reduce", "local")
    src = with_reduction(src, op, over)
    planned = plan(shape, src, dst, axes=axes, nodes=plan_nodes(engine))
    fields = {"shape": shape, "dtype": dtype, "reduce": op, "src": src, "dst": dst, "axes": axes}
    call = Call("reshard", tuple(fields.items()))
    return Reshard(build(engine, call, [PlannedTensor(planned, dtype)]), device)
