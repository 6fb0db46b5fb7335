"""Many threads in the kernels at once, on shared objects, at sizes where each kernel lets go of the GIL."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import layoutmath as lm
from layoutmath import pipeline
from layoutmath.core.kernels.reduce import reduce_arrays

THREADS = 8


def shared_jobs():
    """Calls that return values which `==` compares. Each set has new objects, whose caches are still empty."""
    tensor = np.arange(1 << 20, dtype=np.float64).reshape(1024, 1024)
    mesh, wide = lm.Mesh({"a": 2}), lm.Mesh({"x": 128, "y": 128})
    rows, dealt = lm.Layout(mesh, ("a",)), lm.Layout(mesh, (None, lm.Cut("a", cyclic=3)))
    shards = {0: tensor[:512], 1: tensor[512:]}
    turn = lm.plan(tensor.shape, rows, dealt, axes=(1, 0))
    blocks = lm.Layout(wide, ("x", "y"))
    spread = lm.plan(tensor.shape, lm.Layout(wide, (lm.Cut("y", cyclic=1),)), blocks)
    halos = {rank: [(rank, min(rank + 3, 2000))] for rank in range(2000)}
    schedule = pipeline.schedule("zbv", stages=8, micro_batches=64)
    small, layers = pipeline.schedule("1f1b", stages=2, micro_batches=4), [pipeline.Layer(forward=1)] * 6
    return [
        lambda: turn.apply(shards)[1].tobytes(),
        lambda: rows.merge(shards, tensor.shape).tobytes(),
        lambda: dealt.shard(tensor, 1).tobytes(),
        lambda: [list(spread.receives(rank)) + list(spread.sends(rank)) for rank in range(0, wide.size, 999)],
        lambda: (blocks.boxes(tensor.shape).tobytes(), hash(blocks), blocks._digest),
        lambda: lm.Layout.from_boxes((2000,), halos).pieces((2000,), 7),
        lambda: lm.chunk_boxes(tensor.shape, (128, 128)).tobytes(),
        lambda: reduce_arrays(shards.values(), op="mean").tobytes(),
        lambda: pipeline.simulate(schedule, latency=0.5, blocking=True).end_time,
        lambda: pipeline.simulate(schedule, latency=0.5).idle_parts,
        lambda: pipeline.balance(small, layers).layers,
    ]


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    lm.set_threads(3)
    yield
    lm.set_threads(None)
    sys.setswitchinterval(interval)


def test_threads_get_the_answers_that_one_thread_gets(eager_switching):
    expected, jobs, start = [job() for job in shared_jobs()], shared_jobs(), Barrier(THREADS)

    def wrong_answers(seed):
        """First all threads in the same kernel, then each in another."""
        start.wait()
        order = [*range(len(jobs)), *random.Random(seed).sample(range(len(jobs)), len(jobs))]
        return [i for i in order if jobs[i]() != expected[i]]

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(wrong_answers, range(THREADS))) == [[]] * THREADS
