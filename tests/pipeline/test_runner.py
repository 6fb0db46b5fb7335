"""Functions that take no fixture run on the ranks, which is why they import `layoutmath.mpi` themselves."""

from functools import cache

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import pipeline
from tests.mpi.launch import ROOT, Ranks, run_python
from tests.pipeline.cases import NAMES, build
from tests.pipeline.runs import CHECKS, on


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


def on_world(check, *arguments):
    check(world(), world().rank, np.asarray, *arguments)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("check", "arguments"), CHECKS.values(), ids=CHECKS)
def test_over_mpi(ranks, check, arguments, blocking):
    ranks.call(on_world, check, *arguments, blocking)


def refusal(everyone, rank_2):
    options = {"schedule": build("1f1b", 4, 2), "forward": print, "backward": print, **everyone}
    with pytest.raises((lm.LayoutError, TypeError)) as error:
        pipeline.run(comm=world(), **(options | (rank_2 if world().rank == 2 else {})))
    return f"{error.typename}: {error.value}"


SHARDED = {"layouts": [on([rank]) for rank in range(4)], "shape": (4,), "dtype": "float32"}


def with_last_stage(*dims, **options):
    last = lm.Layout(lm.Mesh({"p": 1}, ranks=[3]), dims, **options)
    return SHARDED | {"layouts": [*SHARDED["layouts"][:3], last]}


@pytest.mark.parametrize(
    ("everyone", "rank_2", "message"),
    [
        ({}, {"schedule": build("gpipe", 4, 2)}, "run: the schedule is 16 blocks in the orders"),
        ({}, {"backward": 1}, "TypeError: run on rank 2: backward must be a function"),
        ({}, {"backward": None}, "backward is left out on rank 2"),
        ({"backward": None, "weight": print}, {}, "leave both out"),
        ({"schedule": build("1f1b", 4, 2, forward_only=True)}, {}, "backward would never run"),
        ({"schedule": build("1f1b", 3, 2)}, {}, "3 stages, but the communicator has 4 ranks"),
        ({"shape": (4,)}, {}, "pass layouts too"),
        (SHARDED, {"shape": (5,)}, "shape is (5,) on rank 2"),
        (SHARDED, {"dtype": None}, "needs the shape and the dtype"),
        (SHARDED, {"layouts": [on([0])] * 4}, "rank 0 is in stages 0 and 1"),
        (SHARDED, {"layouts": [on([rank + 1]) for rank in range(4)]}, "layouts[3] has rank 4"),
        (with_last_stage(partial="p"), {}, "layouts[3] has partial values or ghost cells"),
        (with_last_stage(lm.Cut("p", halo=1)), {}, "layouts[3] has partial values or ghost cells"),
    ],
)
def test_bad_arguments_raise_the_same_error_everywhere(ranks, everyone, rank_2, message):
    (error,) = set(ranks.call(refusal, everyone, rank_2))
    assert message in error


def lose_a_slice():
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    with pytest.raises(lm.LayoutError, match="0B0 got None for a gradient, but a later slice got one"):
        functions = {"forward": lambda *_: (1, None), "backward": lambda block, *_: 1 if block.slice else None}
        pipeline.run(build("seqpipe", 1, 1), Communicator(MPI.COMM_SELF), **functions)


def test_none_for_some_slices_would_lose_a_gradient(ranks):
    ranks.call(lose_a_slice)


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
