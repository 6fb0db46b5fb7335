"""Partial values and ghost cells on real ranks."""

import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import layoutmath as lm
from layoutmath.reference.reduce import reduce_arrays
from tests.models.cases import assert_same, random_model_with_extras
from tests.mpi.clusters import Cluster, one_node
from tests.mpi.samples import random_numbers
from tests.strategies import marked

ROUTES = pytest.mark.parametrize("nodes", [one_node(4), Cluster((0, 1, 2, 3))], ids=["one node", "four nodes"])


def generated_models(comm, seeds):
    for seed in seeds:
        model = random_model_with_extras(random.Random(seed), comm.size)
        move = comm.prepare_model(model.shapes, "float64", model.src, model.dst, axes=model.axes, staging_bytes=4096)
        after = model.after(comm.rank)
        out = {name: np.full(shard.shape, -3.0, order="F") for name, shard in after.items()} if seed % 2 else None
        assert_same(move(model.before(comm.rank), out=out), after)


@pytest.mark.parametrize(("nodes", "seeds"), [(one_node(4), range(12)), (Cluster((0, 1, 2, 3)), range(12, 20))])
def test_generated_models_match_the_reference(ranks, nodes, seeds):
    nodes.run(ranks, generated_models, seeds)


@pytest.mark.slow
def test_many_generated_models_match_the_reference(ranks):
    one_node(4).run(ranks, generated_models, range(20, 220))


def hidden_copies(comm):
    mesh = lm.Mesh({"tp": 4})
    overlapping = {rank: [(max(0, 2 * rank - 1), min(8, 2 * rank + 3))] for rank in range(4)}
    for src, expected in [
        (lm.Layout(mesh, ("tp",), uneven="repeat"), [2, 2]),
        (lm.Layout(mesh, (lm.Cut("tp", ways=2),)), [2, 2]),
        (lm.Layout(mesh, (lm.Cut("tp", parts=(4, 2, 1), uneven="repeat"),)), [1, 1, 1, 1, 2, 2, 4]),
        (lm.Layout.from_boxes((8,), overlapping), [1, 2, 2, 2, 2, 2, 2, 1]),
    ]:
        shape = (len(expected),)
        ones = np.ones(src.local_shape(shape, comm.rank), ml_dtypes.bfloat16)
        assert comm.reshard(ones, shape, src, lm.Layout(mesh), reduce="sum").tolist() == expected
    with pytest.raises(lm.LayoutError, match="can only be summed"):
        comm.reshard(ones, shape, src, lm.Layout(mesh), reduce="mean")
    with pytest.raises(lm.LayoutError, match="leave reduce= out"):
        comm.reshard(ones, shape, src.replace(partial="rank"), lm.Layout(mesh), reduce="max")


def test_reduce_adds_the_copies_that_cuts_and_boxes_make(ranks):
    one_node(4).run(ranks, hidden_copies)


def fused(comm):
    mesh = lm.Mesh({"dp": comm.size})
    shapes = {f"w{i}": (40 * i + 1, 33) for i in range(12)}
    terms = [
        {name: random_numbers([rank, shape[0]], shape, np.float16) for name, shape in shapes.items()}
        for rank in range(comm.size)
    ]
    for dst in (lm.Layout(mesh), lm.Layout(mesh, ("dp",), uneven="pad")):
        move = comm.prepare_model(shapes, "float16", lm.Layout(mesh, partial={"dp": "mean"}), dst)
        means = {name: reduce_arrays([own[name] for own in terms], op="mean") for name in shapes}
        assert_same(move(terms[comm.rank]), {name: dst.shard(mean, comm.rank) for name, mean in means.items()})


@ROUTES
def test_a_reducing_model_gives_the_bits_of_the_reference(ranks, nodes):
    nodes.run(ranks, fused)


def halo_exchange(comm):
    mesh, whole = lm.Mesh({"x": 2, "y": 2}), marked((600, 800))
    framed = lm.Layout(mesh, (lm.Cut("x", halo=1), lm.Cut("y", halo=2, periodic=True)))
    expected = framed.shard(whole, comm.rank)
    local = np.full_like(expected, np.nan)
    local[1:-1, 2:-2] = expected[1:-1, 2:-2]
    exchange = comm.prepare(whole.shape, whole.dtype, framed, framed)
    assert np.array_equal(exchange(local), expected)
    tracemalloc.start()
    try:
        assert exchange(local, out=local) is local
        assert tracemalloc.get_traced_memory()[1] < local.nbytes // 10
    finally:
        tracemalloc.stop()
    assert np.array_equal(local, expected)

    # The reverse counts how often each element is stored.
    counts = np.ones(whole.shape)
    counts[299:301] *= 2
    counts[:, [0, 1, 398, 399, 400, 401, 798, 799]] *= 2
    owners = lm.Layout(mesh, ("x", "y"))
    added = comm.reshard(np.ones_like(local), whole.shape, framed.replace(partial=("x", "y")), owners)
    assert np.array_equal(added, owners.shard(counts, comm.rank))


@ROUTES
def test_a_halo_exchange_in_place_and_its_reverse(ranks, nodes):
    nodes.run(ranks, halo_exchange)
