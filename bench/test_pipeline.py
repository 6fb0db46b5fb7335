import time
import tracemalloc

import numpy as np
import pytest

from layoutmath import pipeline

STAGES, MICRO_BATCHES, CHUNKS = 64, 1024, 4
WORK = "build and simulate vpp, 64 stages, 4 chunks"


def build_and_simulate(micro_batches=MICRO_BATCHES):
    schedule = pipeline.schedule("vpp", stages=STAGES, micro_batches=micro_batches, chunks=CHUNKS)
    return pipeline.simulate(schedule, forward=1, backward=2, latency=0.1)


def test_beside_torch(versus):
    pytest.importorskip("torch")
    from tests.peers.torch_schedules import build_order_alone

    versus(
        f"{WORK}, 1,024 micro-batches",
        build_and_simulate,
        lambda: build_order_alone("ScheduleInterleaved1F1B", STAGES, MICRO_BATCHES, CHUNKS),
        beside="torch's order alone",
        faster=50,
        rounds=5,
    )


def test_ten_times_the_micro_batches(versus):
    versus(
        f"{WORK}, 10,240 micro-batches",
        lambda: build_and_simulate(10 * MICRO_BATCHES),
        build_and_simulate,
        beside="1,024 micro-batches",
        at_most=12,
        rounds=9,
    )


def test_bytes_a_block(report):
    tracemalloc.start()  # it sees NumPy's arrays, and the kernels allocate nothing else
    blocks = len(build_and_simulate().schedule)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    report(f"{WORK}: peak memory a block", peak / blocks, 64, beside="the limit", at_most=1, unit="bytes")


@pytest.mark.parametrize(("name", "chunks"), [("1f1b", 1), ("vpp", 3), ("zbv", 2)])
def test_balancer(report, name, chunks):
    """Every layer differs, has four recompute options, and the limit forces their use."""
    layers = []
    for forward, kept in np.random.default_rng(0).uniform(0.6, 1.4, (96, 2)) * (30, 800):
        shares = {"selective": (0.08, 0.7), "communication": (0.25, 0.55), "both": (0.33, 0.3), "full": (1, 0.06)}
        options = {option: (forward * added, kept * share) for option, (added, share) in shares.items()}
        layers.append(pipeline.Layer(forward=forward, activation=kept, parameters=900, recompute=options))
    head = pipeline.Layer(forward=8, parameters=4000)
    tail = pipeline.Layer(forward=50, activation=1500, parameters=4000)
    schedule = pipeline.schedule(name, stages=16, micro_batches=64, chunks=chunks)
    start = time.perf_counter()
    pipeline.balance(schedule, layers, head=head, tail=tail, memory=40_000, latency=0.5)
    work = f"balance 96 layers on 16 stages, {name}, chunks={chunks}"
    report(work, time.perf_counter() - start, 2, beside="the limit", at_most=1)
