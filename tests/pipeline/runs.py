"""Checks of `pipeline.run` on four ranks, over MPI or a torch group. `convert` makes a shard of the carrier's kind."""

import weakref

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import pipeline
from tests.pipeline.cases import NAMES, build


def relay(comm, stage, convert, schedule, blocking):
    """Each pass adds itself to a log that travels with the micro-batch, beside an array too large to be buffered."""
    calls, alive, peak = [], weakref.WeakValueDictionary(), 0
    pieces, ballast = len(schedule.placement), convert(np.zeros(200_000 if blocking else 1, np.uint8))

    def forward(block, x):
        nonlocal peak
        calls.append(("forward", str(block)))
        log = np.append([block.micro, block.slice] if x is None else x[0], block.piece)
        alive[block] = saved = log.copy()
        peak = max(peak, len(alive))
        return (log, ballast), saved

    def backward(block, saved, dy):
        calls.append(("backward", str(block)))
        assert saved.tolist() == [block.micro, block.slice, *range(block.piece + 1)]
        log = np.append([block.micro, block.slice] if dy is None else dy[0], block.piece)
        assert log.tolist() == [block.micro, block.slice, *range(pieces - 1, block.piece - 1, -1)]
        return log, ballast

    def weight(block, saved, dy):
        calls.append(("weight", str(block)))
        assert saved[-1] == block.piece
        assert dy is None if block.piece == pieces - 1 else dy[0][-1] == block.piece + 1

    outputs = pipeline.run(schedule, comm, forward=forward, backward=backward, weight=weight, blocking=blocking)
    functions = {"F": ["forward"], "B": ["backward", "weight"], "I": ["backward"], "W": ["weight"]}
    assert calls == [(call, str(block)) for block in schedule.order(stage) for call in functions[block.kind]]
    assert peak == pipeline.simulate(schedule, activation=schedule.slices).peak_memory[stage]
    logs = [[*unit, *range(pieces)] for unit in np.ndindex(schedule.micro_batches, schedule.slices)]
    assert [log.tolist() for log, _ in outputs] == (logs if stage == schedule.placement[-1] else [])


def evaluate(comm, stage, convert, schedule, blocking):
    saved = []

    def forward(block, x):
        assert all(earlier() is None for earlier in saved)
        kept = np.zeros(1)
        saved.append(weakref.ref(kept))
        x = {"sum": convert(np.array([block.micro])), "mask": None} if x is None else x
        return {**x, "sum": x["sum"] + block.piece}, kept

    outputs = pipeline.run(schedule, comm, forward=forward, blocking=blocking)
    expected = [(micro + sum(range(len(schedule.placement))), None) for micro in range(schedule.micro_batches)]
    assert [(y["sum"].item(), y["mask"]) for y in outputs] == (expected if stage == schedule.placement[-1] else [])


def freeze(comm, rank, convert, schedule, layouts, blocking):
    """For micro-batch 1, no gradient flows below piece 2. Without layouts, a part of every gradient is None too."""
    calls = []
    shard = convert(np.ones(2))
    sent = shard if layouts else (shard, None)

    def backward(block, saved, dy):
        calls.append((block.piece, block.micro))
        assert (dy is None) == (block.piece == len(schedule.placement) - 1)
        assert layouts or dy is None or dy[1] is None
        return None if (block.piece, block.micro) == (2, 1) else sent

    options = {"layouts": layouts, "shape": (4,), "dtype": float} if layouts else {}
    pipeline.run(
        schedule,
        comm,
        forward=lambda *_: (sent, None),
        backward=backward,
        weight=backward,
        blocking=blocking,
        **options,
    )
    forwards = [
        (block.piece, block.micro) for block in schedule.order(rank // 2 if layouts else rank) if block.kind == "F"
    ]
    assert sorted(calls) == sorted(2 * [(piece, micro) for piece, micro in forwards if piece >= 2 or micro != 1])


def disagree_on_none(comm, rank, convert, blocking):
    shard = convert(np.ones(2))
    functions = {"forward": lambda *_: (shard, None), "backward": lambda *_: None if rank == 3 else shard}
    with pytest.raises(lm.LayoutError, match="piece 1 for micro-batch 0 gave None on rank 3, and a gradient"):
        pipeline.run(build("1f1b", 2, 1), comm, **functions, layouts=HALVES, shape=(4,), dtype=float, blocking=blocking)


# Uneven chunks, a piece that skips a stage, and a stage that takes its inputs in another order than they are sent.
CUSTOM = ["0F0 0F1 3F1 3F0 3B0 3B1 0B1 0B0", "2F1 2F0 2B1 2B0", "1F1 1F0 1I0 1B1 1W0", "4F0 4B0 4F1 4B1"]


def shape_of(piece, micro, part):
    return 3 + micro + part, 5


def scale_by_piece(comm, rank, convert, schedule, layouts, blocking):
    """Piece q multiplies its input by a tensor of its own, so a misplaced element changes the gradients."""
    pieces, gradients = len(schedule.placement), {}

    def whole(seed, block):
        return np.random.default_rng([seed, block.micro]).integers(1, 4, shape_of(0, block.micro, block.slice)) * 1.0

    def local(array, block):
        return convert(layouts[schedule.placement[block.piece]].shard(array, rank))

    def forward(block, x):
        x = local(whole(pieces, block), block) if x is None else x
        return x * local(whole(block.piece, block), block), x

    def backward(block, x, dy):
        dy = 0 * x + 1 if dy is None else dy
        others = np.prod([whole(seed, block) for seed in range(pieces + 1) if seed != block.piece], axis=0)
        gradients[block] = np.array_equal(x * dy, local(others, block))
        return dy * local(whole(block.piece, block), block)

    options = {"layouts": layouts, "shape": shape_of, "dtype": float, "blocking": blocking}
    pipeline.run(schedule, comm, forward=forward, backward=backward, **options)
    backwards = schedule.micro_batches * schedule.chunks * schedule.slices
    assert list(gradients.values()) == ([True] * backwards if any(rank in layout.mesh for layout in layouts) else [])


def on(ranks, *dims, **options):
    return lm.Layout(lm.Mesh({"p": len(ranks)}, ranks=ranks), dims, uneven="balanced", **options)


HALVES = [on([0, 1], "p"), on([2, 3], "p")]
RESHARDED = {
    "1f1b": [on([0, 1], "p"), on([2, 3], None, "p")],
    "seqpipe": [on([3], "p"), on([2, 0, 1], lm.Cut("p", cyclic=1))],
    "dualpipev": [on([1, 3]), on([0], "p")],
    "zero_bubble": [on([0], "p"), on([3, 2], flat="p"), on([1])],
}
CHECKS = {
    **{name: (relay, [build(name, 4, 9 if name == "dualpipev" else 5)]) for name in NAMES},
    "custom": (relay, [pipeline.check(CUSTOM)]),
    **{f"{name}, resharded": (scale_by_piece, [build(name, len(row), 3), row]) for name, row in RESHARDED.items()},
    "evaluation": (evaluate, [build("dualpipev", 4, 9)]),
    "evaluation by its own schedule": (evaluate, [build("vpp", 4, 3, forward_only=True)]),
    "a None gradient": (freeze, [build("zbv", 4, 3), None]),
    "a None gradient, resharded": (freeze, [build("vpp", 2, 3), HALVES]),
    "None on one rank of a stage": (disagree_on_none, []),
}
