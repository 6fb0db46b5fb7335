"""Functions that take no fixture run on the ranks, which is why they import `layoutmath.mpi` themselves."""

import weakref
from functools import cache

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import pipeline
from tests.mpi.launch import ROOT, Ranks, run_python
from tests.pipeline.cases import NAMES, build


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4, timeout=60) as launched:
        yield launched


@cache
def world():
    from layoutmath.mpi import Communicator

    return Communicator()


def test_the_example_gets_the_gradients_of_one_process():
    lines = run_python(3, ROOT / "examples" / "pipeline_training.py", timeout=60).stdout.splitlines()
    assert [line.split()[0] for line in lines] == list(NAMES)


def relay(schedule, blocking):
    """Each pass adds itself to a log that travels with the micro-batch, beside an array too large to be buffered."""
    calls, alive, peak = [], weakref.WeakValueDictionary(), 0
    pieces, ballast = len(schedule.placement), np.zeros(200_000 if blocking else 1, np.uint8)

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

    outputs = pipeline.run(schedule, world(), forward=forward, backward=backward, weight=weight, blocking=blocking)
    return calls, peak, [log.tolist() for log, _ in outputs]


# Uneven chunks, a piece that skips a stage, and a stage that takes its inputs in another order than they are sent.
CUSTOM = ["0F0 0F1 3F1 3F0 3B0 3B1 0B1 0B0", "2F1 2F0 2B1 2B0", "1F1 1F0 1I0 1B1 1W0", "4F0 4B0 4F1 4B1"]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("name", [*NAMES, "custom"])
def test_every_block_runs_in_order_on_its_own_input(ranks, name, blocking):
    schedule = pipeline.check(CUSTOM) if name == "custom" else build(name, 4, 9 if blocking else 3)
    peaks = pipeline.simulate(schedule, activation=schedule.slices).peak_memory
    functions = {"F": ["forward"], "B": ["backward", "weight"], "I": ["backward"], "W": ["weight"]}
    logs = [[*unit, *range(len(schedule.placement))] for unit in np.ndindex(schedule.micro_batches, schedule.slices)]
    for stage, (calls, peak, outputs) in enumerate(ranks.call(relay, schedule, blocking)):
        assert calls == [(call, str(block)) for block in schedule.order(stage) for call in functions[block.kind]]
        assert peak == peaks[stage]
        assert outputs == (logs if stage == schedule.placement[-1] else [])


def shape_of(piece, micro, part):
    return 3 + micro + part, 5


def scale_by_piece(schedule, layouts, blocking):
    """Piece q multiplies its input by a tensor of its own, so a misplaced element changes the gradients."""
    comm, pieces, gradients = world(), len(schedule.placement), {}

    def whole(seed, block):
        return np.random.default_rng([seed, block.micro]).integers(1, 4, shape_of(0, block.micro, block.slice)) * 1.0

    def local(array, block):
        return layouts[schedule.placement[block.piece]].shard(array, comm.rank)

    def forward(block, x):
        x = local(whole(pieces, block), block) if x is None else x
        return x * local(whole(block.piece, block), block), x

    def backward(block, x, dy):
        dy = np.ones_like(x) if dy is None else dy
        others = np.prod([whole(seed, block) for seed in range(pieces + 1) if seed != block.piece], axis=0)
        gradients[block] = np.array_equal(x * dy, local(others, block))
        return dy * local(whole(block.piece, block), block)

    options = {"layouts": layouts, "shape": shape_of, "dtype": float, "blocking": blocking}
    pipeline.run(schedule, comm, forward=forward, backward=backward, **options)
    return list(gradients.values())


def on(ranks, *dims, **options):
    return lm.Layout(lm.Mesh({"p": len(ranks)}, ranks=ranks), dims, uneven="balanced", **options)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("1f1b", [on([0, 1], "p"), on([2, 3], None, "p")]),
        ("seqpipe", [on([3], "p"), on([2, 0, 1], lm.Cut("p", cyclic=1))]),
        ("dualpipev", [on([1, 3]), on([0], "p")]),
        ("zero_bubble", [on([0], "p"), on([3, 2], flat="p"), on([1])]),
    ],
)
def test_activations_are_resharded_between_stages(ranks, name, layouts, blocking):
    schedule = build(name, len(layouts), 3)
    backwards = 3 * schedule.chunks * schedule.slices
    for rank, right in enumerate(ranks.call(scale_by_piece, schedule, layouts, blocking)):
        assert right == [True] * backwards * any(rank in layout.mesh for layout in layouts)


def refusal(everyone, rank_2):
    options = {"schedule": build("1f1b", 4, 2), "forward": print, "backward": print, **everyone}
    with pytest.raises((lm.LayoutError, TypeError)) as error:
        pipeline.run(comm=world(), **(options | (rank_2 if world().rank == 2 else {})))
    return f"{error.typename}: {error.value}"


SHARDED = {"layouts": [on([rank]) for rank in range(4)], "shape": (4,), "dtype": "float32"}


@pytest.mark.parametrize(
    ("everyone", "rank_2", "message"),
    [
        ({}, {"schedule": build("gpipe", 4, 2)}, "run: the schedule is 16 blocks in the orders"),
        ({}, {"backward": None}, "TypeError: run on rank 2: backward must be a function"),
        ({"schedule": build("1f1b", 3, 2)}, {}, "3 stages, but the communicator has 4 ranks"),
        ({"shape": (4,)}, {}, "pass layouts too"),
        (SHARDED, {"shape": (5,)}, "shape is (5,) on rank 2"),
        (SHARDED, {"dtype": None}, "needs the shape and the dtype"),
        (SHARDED, {"layouts": [on([0])] * 4}, "rank 0 is in stages 0 and 1"),
        (SHARDED, {"layouts": [on([rank + 1]) for rank in range(4)]}, "layouts[3] has rank 4"),
    ],
)
def test_bad_arguments_raise_the_same_error_everywhere(ranks, everyone, rank_2, message):
    (error,) = set(ranks.call(refusal, everyone, rank_2))
    assert message in error


def test_a_failing_block_ends_the_job():
    code = """
import numpy as np
from layoutmath import mpi, pipeline
schedule = pipeline.schedule("1f1b", stages=2, micro_batches=4)
forward = lambda block, x: None if str(block) == "1F2" else (np.ones(3), None)
pipeline.run(schedule, mpi.Communicator(), forward=forward, backward=lambda *_: np.ones(3))
"""
    done = run_python(2, "-c", code, timeout=60, check=False)
    assert done.returncode != 0
    assert "forward must return a pair (y, saved), but for 1F2 it returned None" in done.stderr
