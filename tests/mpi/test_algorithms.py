"""The steps of thousands of simulated ranks: they fit together, and cost what docs/collectives.md says."""

import random
from collections import defaultdict
from itertools import accumulate
from math import ceil, log2

import numpy as np
import pytest

import layoutmath as lm
from layoutmath.mpi.collectives import algorithms, buckets, rooted
from layoutmath.mpi.collectives.partial_values import Reduced, reduce_together
from layoutmath.mpi.engine.steps import Receive, Reducer, Region, Send, Step, Topology, Vector, count_bytes, split_step

NAMES = ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather")


def simulator(name, topology, length):
    """A function from a rank to its steps, for `length` float32 elements in all."""
    size, data, reducer = (
        topology.size,
        Vector([Region(0, 0, length, 4)]),
        Reducer(np.dtype(np.float32), "sum", topology.size),
    )
    shares = [length * rank // size for rank in range(size + 1)]
    blocks = [data.cut(*shares[rank : rank + 2]) for rank in range(size)]
    bounds = {"reduce": [0] * size + [length], "reduce_scatter": shares}.get(name)
    if name == "broadcast":
        return lambda rank: list(algorithms.broadcast(topology, rank, size - 1, data))
    if name == "all_gather":
        return lambda rank: list(algorithms.all_gather(topology, rank, blocks[rank], blocks))
    results = [Vector(data.cut(*bounds[rank : rank + 2])) if bounds else data for rank in range(size)]
    return lambda rank: list(algorithms.reduction(topology, rank, data, results[rank], bounds, reducer, shared=False))


def streams(rank, step):
    """The step's (sender, receiver, bytes), as sent and as received."""
    sent = [(rank, send.peer, count_bytes(send.regions)) for send in step.sends]
    received = [(peer, rank, count_bytes(got.regions)) for got in step.receives for peer in got.peers if peer != rank]
    return [s for s in sent if s[2]], [s for s in received if s[2]]


def run_to_the_end(programs):
    """Play all ranks' steps without any buffering: a stream ends only when both ends are in the step that has it."""
    queues = [[streams(rank, step) for step in reversed(steps)] for rank, steps in enumerate(programs)]
    open_ends, left, ready = defaultdict(int), [0] * len(programs), list(range(len(programs)))
    while ready:
        rank = ready.pop()
        while not left[rank] and queues[rank]:
            sent, received = queues[rank].pop()
            left[rank] = len(sent) + len(received)
            for stream in sent + received:
                open_ends[stream] += 1
                if open_ends[stream] == 2:
                    del open_ends[stream]
                    for end in stream[:2]:
                        left[end] -= 1
                        ready += [end] * (not left[end])
    assert not open_ends


def costs(rank, steps, topology):
    """The streams and the bytes that a rank sends, within its node and to others."""
    sent = [stream for step in steps for stream in streams(rank, step)[0]]
    near = [length for _, peer, length in sent if topology.node_of[peer] == topology.node_of[rank]]
    far = [length for _, peer, length in sent if topology.node_of[peer] != topology.node_of[rank]]
    return len(near), sum(near), len(far), sum(far)


@pytest.mark.parametrize("name", NAMES)
def test_steps_fit_together_on_any_nodes(name):
    rng = random.Random(0)
    for _ in range(25):
        nodes = rng.randint(1, 14)
        topology = Topology([rng.randrange(nodes) for _ in range(rng.randint(1, 40))])
        steps_of = simulator(name, topology, rng.choice((0, 1, 7, 5000, 100_003, 700_001)))
        run_to_the_end([steps_of(rank) for rank in range(topology.size)])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("n", "m"), [(1, 8), (3, 2), (24, 4), (100, 1), (512, 8), (4096, 1)])
@pytest.mark.parametrize("length", [1, 1 << 18])
def test_costs_per_rank(name, n, m, length):
    """One block of `length` elements, on `n` nodes of `m` ranks. Of large jobs, both ends and a sample."""
    p, depth = n * m, ceil(log2(n))
    length = -(-length // p) * p if name == "all_gather" else length
    nbytes = 4 * length
    topology = Topology([rank // m for rank in range(p)])
    steps_of = simulator(name, topology, length)
    for rank in {*range(min(p, 10)), *range(max(p - 10, 0), p), *random.Random(0).sample(range(p), min(p, 12))}:
        near, near_bytes, far, far_bytes = costs(rank, steps_of(rank), topology)
        lane = nbytes if length == 1 else nbytes / m
        small = 2 * depth * algorithms.SMALL if length > 1 else depth * nbytes
        if name == "broadcast":
            assert near <= 2 * ceil(log2(m)) and far <= 2 * depth
            assert max(near_bytes, far_bytes) <= 2 * nbytes + (
                0 if nbytes >= p * algorithms.SMALL else (depth + 3) * nbytes
            )
        elif name == "all_gather":
            assert near <= m - 1 and far <= depth
            assert near_bytes <= nbytes and far_bytes <= lane
        else:
            # The last step of reduce_scatter reaches each rank that has a share in what this one finished.
            receivers = 1 if name == "reduce" else 2 + p * max(algorithms.SMALL, lane / 2 ** int(log2(n))) / nbytes
            deliveries = depth + 1 if name == "all_reduce" else min(receivers, length)
            assert near + far <= 2 * (m - 1) + depth + deliveries
            assert near_bytes <= (2 if length > 1 else m) * nbytes and far_bytes <= 3 * lane + small


@pytest.mark.parametrize("name", ["all_reduce", "broadcast"])
def test_4096_ranks_fit_together_without_a_message_per_pair(name):
    topology = Topology([rank // 4 for rank in range(4096)])
    steps_of = simulator(name, topology, 1)
    programs = [steps_of(rank) for rank in range(4096)]
    run_to_the_end(programs)
    assert sum(len(streams(rank, step)[0]) for rank, steps in enumerate(programs) for step in steps) <= 2 * 4096


def rooted_steps(collective, topology, rank, root, sizes):
    blocks = [[Region(1, start, size, 1)] for start, size in zip([0, *accumulate(sizes)], sizes, strict=False)]
    return collective(topology, rank, root, sizes, [Region(0, 0, sizes[rank], 1)], blocks)


@pytest.mark.parametrize("collective", [rooted.gather, rooted.scatter])
def test_the_trees_fit_together_on_any_nodes(collective):
    rng = random.Random(0)
    for _ in range(40):
        nodes = rng.randint(1, 14)
        topology = Topology([rng.randrange(nodes) for _ in range(rng.randint(1, 40))])
        root, sizes = rng.randrange(topology.size), rng.choices((0, 8, 8, 5000, 70_000), k=topology.size)
        run_to_the_end([rooted_steps(collective, topology, rank, root, sizes) for rank in range(topology.size)])


@pytest.mark.parametrize("collective", [rooted.gather, rooted.scatter])
@pytest.mark.parametrize(
    ("n", "m", "piece", "streams_at_root"),
    [
        (64, 1, 8, 6),
        (512, 8, 8, 9),
        (4096, 1, 8, 12),
        (512, 8, 1024, 66),
        (512, 8, 8192, 511),
        (512, 8, 1 << 20, 4088),
    ],
)
def test_the_busiest_link_of_a_gather_or_scatter(collective, n, m, piece, streams_at_root):
    """Without a tree, each rank of another node has a stream with the root. No byte crosses the root's link twice."""
    p, root = n * m, n * m // 3
    topology = Topology([rank // m for rank in range(p)])

    def across_nodes(rank):
        steps = rooted_steps(collective, topology, rank, root, [piece] * p)
        ends = [stream for step in steps for side in streams(rank, step) for stream in side]
        return [length for sender, receiver, length in ends if sender // m != receiver // m]

    at_root = across_nodes(root)
    assert (len(at_root), sum(at_root)) == (streams_at_root, (p - m) * piece)
    for rank in {0, p - 1, (root // m + n // 2) * m} - {root}:
        elsewhere = across_nodes(rank)
        assert len(elsewhere) <= log2(n) and sum(elsewhere) <= max(piece, 2 * rooted.BUNDLE)


@pytest.mark.parametrize("size", [1, 2, 7, 12, 4096])
def test_the_headers_of_all_to_all_take_a_message_for_each_bit(size):
    topology, depth = Topology(range(size)), ceil(log2(size))
    programs = [list(algorithms.all_to_all(topology, rank, 128)) for rank in range(size if size < 99 else 2)]
    for rank, steps in enumerate(programs):
        _, _, far, far_bytes = costs(rank, steps, topology)
        assert far == depth and far_bytes <= 64 * size * depth
    if len(programs) == size:
        run_to_the_end(programs)


@pytest.mark.parametrize(("n", "m"), [(1, 5), (3, 2), (24, 1), (512, 8)])
@pytest.mark.parametrize("length", [1, 1 << 24])
def test_a_reducing_reshard_to_copies_costs_no_more_than_a_ring(n, m, length):
    p, nbytes = n * m, 4 * length
    topology, copies = Topology([rank // m for rank in range(p)]), lm.Layout(lm.Mesh({"x": p}))
    tensor = Reduced(lm.plan((length,), copies.replace(partial="x"), copies), np.dtype(np.float32), 0, 1)
    sample = range(p) if p < 99 else (0, p - 1)
    programs = [list(reduce_together(topology, rank, [tensor])) for rank in sample]
    for rank, steps in zip(sample, programs, strict=True):
        near, near_bytes, far, far_bytes = costs(rank, steps, topology)
        assert near + far <= (p - 1 if length > 1 else 1) + m - 1 + ceil(log2(n))
        assert near_bytes + far_bytes <= (2 if length > 1 else near + far) * nbytes
    if len(programs) == p:
        run_to_the_end(programs)


@pytest.mark.parametrize("fan_in", [1, 3])
def test_waves_stay_under_the_cap_and_never_deadlock(fan_in):
    rng, size = random.Random(fan_in), 24
    for _ in range(10):
        steps = [Step([], [], fan_in) for _ in range(size)]
        for rank, step in enumerate(steps):
            peers = rng.sample([peer for peer in range(size) if peer != rank], 18)
            for start in range(0, 18, fan_in):
                regions = [Region(0, 0, rng.randint(1, 100), 1)]
                step.receives.append(Receive(peers[start : start + fan_in], regions))
                for peer in step.receives[-1].peers:
                    steps[peer].sends.append(Send(rank, regions))
        programs = [list(split_step(step, rank, size, lambda _, n: n, 400)) for rank, step in enumerate(steps)]
        run_to_the_end(programs)
        for rank, waves in enumerate(programs):
            used = [sum(stream[2] for side in streams(rank, wave) for stream in side) for wave in waves]
            assert max(used) <= 400
            assert sum(used) == sum(stream[2] for side in streams(rank, steps[rank]) for stream in side)


@pytest.mark.parametrize(
    ("rule", "lengths"), [(64.0, [5]), (3.0, [2, 1, 2]), (0.0, [1] * 5), ((1, 4), [1, 3, 1]), ((), [5])]
)
def test_buckets(rule, lengths):
    filled = buckets.fill(rule, [size << 20 for size in (1, 2, 9, 0, 3)])
    assert [(bucket.start, len(bucket)) for bucket in filled] == list(
        zip([0, *accumulate(lengths)], lengths, strict=False)
    )
