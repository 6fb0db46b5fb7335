"""Plans as exchanges: one tensor's for `reshard` and `prepare`, or many tensors' together."""

import sys
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.plan import Plan, plan
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import algorithms, pieces
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.collectives.prepared import Reshard
from layoutmath.mpi.engine.arguments import check_reduction, read_axis_names
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import STEP_STAGING, Absent, Receive, Reducer, Region, Spec, Step, whole


class PlannedTensor(NamedTuple):
    """One tensor of an exchange. `local` and `out` are what errors call its two shards."""

    plan: Plan
    dtype: np.dtype[Any]
    local: str = "local"
    out: str = "out"
    op: str | None = None  # reduces the plan's partial values,
    over: Sequence[str] = ()  # which lie along these axes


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
    padded: list[Region] = []
    reductions: list[Step] = []
    known: dict[int, tuple[list[pieces.PeerBoxes], list[pieces.PeerBoxes]]] = {}  # equal layouts share a plan
    for index, (tensor, output) in enumerate(zip(tensors, outputs, strict=True)):
        if id(tensor.plan) not in known:
            known[id(tensor.plan)] = pieces.pieces_of(tensor.plan, rank)
        outgoing, incoming = known[id(tensor.plan)]
        src, dst, itemsize = index, len(tensors) + index, tensor.dtype.itemsize
        if isinstance(output, Spec) and sum(piece.size for piece in incoming) < tensor.plan.terms * prod(output.shape):
            padded.append(whole(dst, output))
        if tensor.op is not None:
            reducer = Reducer(tensor.dtype, tensor.op, tensor.plan.terms)
            reductions += pieces.reduction(engine.routes, rank, tensor.plan, outgoing, tensor.over, reducer, src, dst)
            continue
        for piece in outgoing:
            sends.setdefault(piece.peer, []).append(piece.region(src, itemsize))
        for piece in incoming:
            receives.setdefault(piece.peer, []).append(piece.region(dst, itemsize))
    steps = [Step([], [Receive((), padded)]), algorithms.direct(rank, sends, receives), *reductions]
    return Exchange(engine, call, inputs, outputs, steps, staging=staging)


def _spec(
    tensor: PlannedTensor, name: str, side: str, layout: Layout, shape: tuple[int, ...], rank: int
) -> Spec | Absent:
    if rank not in layout.mesh:
        return Absent(f"{name} must be None on a rank that is outside the mesh of {side}")
    return Spec(name, layout.local_shape(shape, rank), tensor.dtype)


def plan_reshard(
    engine: Engine, shape: Any, dtype: Any, src: Layout, dst: Layout, op: Any, over: Any, axes: Any
) -> Reshard:
    """Check the options of `reshard` or `prepare`, and plan it. This does not communicate."""
    group = MpiGroup(engine)
    group.check_layout(src, "src")
    group.check_layout(dst, "dst")
    template = result_template(dtype)
    shape, dtype = as_ints(shape, "shape"), as_dtype(dtype, "dtype")
    axes = None if axes is None else as_ints(axes, "axes", -64)
    if op is not None:
        check_reduction(dtype, op, "reduce", "local")
        over = src.copy_axes if over is None else read_axis_names(over, "over")
    elif over is not None:
        raise LayoutError(f"over is {over!r:.80}, but there is nothing to reduce; pass reduce= too")
    planned = plan(shape, src, dst, axes=axes, over=over or (), nodes=plan_nodes(engine))
    fields = {"shape": shape, "dtype": dtype, "src": src, "dst": dst, "reduce": op, "over": over, "axes": axes}
    call = Call("reshard", tuple(fields.items()))
    return Reshard(build(engine, call, [PlannedTensor(planned, dtype, op=op, over=over or ())]), template)


def result_template(dtypes: Any) -> Any:
    """What results are like on a rank that has no input to go by: tensors, if the dtypes are torch's."""
    torch = sys.modules.get("torch")
    first = next(iter(dtypes.values()), None) if isinstance(dtypes, Mapping) else dtypes
    return torch.empty(0) if torch is not None and isinstance(first, torch.dtype) else None
