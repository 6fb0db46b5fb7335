"""Plans as exchanges: one tensor's for `reshard` and `prepare`, or many tensors' together."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_array, as_dtype
from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.core.plan import Plan, plan
from layoutmath.errors import LayoutError
from layoutmath.mpi import algorithms, pieces
from layoutmath.mpi.arguments import read_axis_names
from layoutmath.mpi.calls import Call
from layoutmath.mpi.entries import Reshard, check_reduction
from layoutmath.mpi.exchange import Engine, Exchange
from layoutmath.mpi.steps import STAGING_BYTES, Fold, Receive, Span, Spec, Step, whole


class Move(NamedTuple):
    """One tensor of an exchange. `local` and `out` are what errors call its two shards."""

    plan: Plan
    dtype: np.dtype[Any]
    local: str = "local"
    out: str = "out"
    op: str | None = None  # reduces the plan's terms,
    over: Sequence[str] = ()  # which lie along these axes


def plan_nodes(engine: Engine) -> tuple[int, ...] | None:
    """The `nodes=` for a plan, so that it prefers senders on the receiver's node."""
    return engine.topology.node_of if 1 < len(engine.topology.nodes) < engine.size else None


def check_layout(engine: Engine, layout: Layout, name: str) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} must be a Layout, not {type(layout).__name__}")
    check_ranks(engine, layout.mesh.ranks, f"the mesh of {name}")


def check_ranks(engine: Engine, ranks: Sequence[int], name: str) -> None:
    highest = max(ranks[0], ranks[-1]) if isinstance(ranks, range) else max(ranks)
    if highest >= engine.size:
        raise LayoutError(f"{name} has rank {highest}, but the communicator's ranks are 0 to {engine.size - 1}")


def build(engine: Engine, call: Call, moves: Sequence[Move], staging: int = STAGING_BYTES) -> Exchange:
    """An exchange with an input and an output for each move, None where this rank is outside the mesh.

    All that the moves copy to one peer is one stream, so small pieces share a message. `staging` caps the bytes set
    aside for messages, and must be the same on all ranks.
    """
    rank = engine.rank
    inputs = [_spec(move, move.local, "src", move.plan.src, move.plan.shape, rank) for move in moves]
    outputs = [_spec(move, move.out, "dst", move.plan.dst, move.plan.dst_shape, rank) for move in moves]
    sends: dict[int, list[Span]] = {}
    receives: dict[int, list[Span]] = {}
    padded: list[Span] = []
    folds: list[Step] = []
    known: dict[int, tuple[list[pieces.Piece], list[pieces.Piece]]] = {}  # equal layouts share a plan
    for index, (move, output) in enumerate(zip(moves, outputs, strict=True)):
        if id(move.plan) not in known:
            known[id(move.plan)] = pieces.pieces_of(move.plan, rank)
        outgoing, incoming = known[id(move.plan)]
        src, dst, itemsize = index, len(moves) + index, move.dtype.itemsize
        if isinstance(output, Spec) and sum(piece.size for piece in incoming) < move.plan.terms * prod(output.shape):
            padded.append(whole(dst, output))
        if move.op is not None:
            fold = Fold(move.dtype, move.op, move.plan.terms)
            folds += pieces.reduction(engine.routes, rank, move.plan, outgoing, move.over, fold, src, dst)
            continue
        for piece in outgoing:
            sends.setdefault(piece.peer, []).append(piece.span(src, itemsize))
        for piece in incoming:
            receives.setdefault(piece.peer, []).append(piece.span(dst, itemsize))
    steps = [Step([], [Receive((), padded)]), algorithms.direct(rank, sends, receives), *folds]
    return Exchange(engine, call, inputs, outputs, steps, staging=staging)


def _spec(move: Move, name: str, side: str, layout: Layout, shape: tuple[int, ...], rank: int) -> Spec | str:
    if rank not in layout.mesh:
        return f"{name} must be None on a rank that is outside the mesh of {side}"
    return Spec(name, layout.local_shape(shape, rank), move.dtype)


def look_up(engine: Engine, local: Any, shape: Any, dtype: Any, *how: Any) -> Reshard:
    with engine.checking("reshard"):
        if dtype is None and local is None:
            raise LayoutError("local is None, so the dtype is unknown; pass dtype= on ranks outside the mesh of src")
        move = _find(engine, shape, as_array(local, "local").dtype if dtype is None else dtype, *how)[0]
    return move


def prepare(engine: Engine, shape: Any, dtype: Any, *how: Any) -> Reshard:
    with engine.checking("prepare"):
        move, call = _find(engine, shape, dtype, *how)
    engine.agree(call._replace(name="prepare"))
    return move


def _find(
    engine: Engine, shape: Any, dtype: Any, src: Layout, dst: Layout, op: Any, over: Any, axes: Any
) -> tuple[Reshard, Call]:
    check_layout(engine, src, "src")
    check_layout(engine, dst, "dst")
    torch = sys.modules.get("torch")
    tensors = torch is not None and isinstance(dtype, torch.dtype)
    shape, dtype = as_ints(shape, "shape"), as_dtype(dtype, "dtype")
    axes = None if axes is None else as_ints(axes, "axes", -64)
    if op is not None:
        check_reduction(dtype, op, "reduce", "local")
        over = src.copy_axes if over is None else read_axis_names(over, "over")
    elif over is not None:
        raise LayoutError(f"over is {over!r:.80}, but there is nothing to reduce; pass reduce= too")
    key = (shape, dtype, src, dst, op, over, axes, tensors)
    found: tuple[Reshard, Call] | None = engine.cache.get(key)
    if found is None:
        planned = plan(shape, src, dst, axes=axes, over=over or (), nodes=plan_nodes(engine))
        fields = {"shape": shape, "dtype": dtype, "src": src, "dst": dst, "reduce": op, "over": over, "axes": axes}
        call = Call("reshard", tuple(fields.items()))
        model = sys.modules["torch"].empty(0) if tensors else None
        exchange = build(engine, call, [Move(planned, dtype, op=op, over=over or ())])
        found = engine.remember(key, (Reshard(exchange, model), call))
    return found
