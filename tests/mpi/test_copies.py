"""`broadcast_copies` and `gather_whole` on real ranks."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.models import choose_keepers
from tests.models import cases
from tests.mpi.clusters import one_node
from tests.mpi.samples import assert_same, few, random_bits
from tests.strategies import expected_shard, generated, marked, random_placed


def check_broadcast(comm, model):
    arguments, expected = (model.shapes, model.dtypes, model.src), model.before(comm.rank)
    keepers = choose_keepers(*arguments)
    kept = {name: shard for name, shard in expected.items() if comm.rank in keepers[name]}
    cases.assert_same(comm.broadcast_copies(kept, *arguments), expected)
    stale = {name: shard.copy() if name in kept else np.full_like(shard, -5) for name, shard in expected.items()}
    comm.broadcast_copies(stale, *arguments, out=stale, async_op=True).wait()
    cases.assert_same(stale, expected)


@pytest.mark.hypothesis
def test_every_copy_gets_its_keepers_shard(ranks, path):
    @few(8)
    @given(generated(cases.random_model, world=path.size))
    def check(model):
        path.run(ranks, check_broadcast, model)

    check()


def check_bits(comm):
    """Every rank starts with other bits, and keeps something."""
    dtypes = {f"w{i}": (np.float32, ml_dtypes.bfloat16, np.float64)[i % 3] for i in range(2 * comm.size)}
    arguments = dict.fromkeys(dtypes, (3000,)), dtypes, lm.Layout(lm.Mesh({"dp": comm.size}))

    def shards_of(rank):
        shards = {name: random_bits([rank, i], (3000,), dtype) for i, (name, dtype) in enumerate(dtypes.items())}
        for shard in shards.values():
            shard[:2] = -0.0, np.nan
        return shards

    keepers, got = choose_keepers(*arguments), comm.broadcast_copies(shards_of(comm.rank), *arguments)
    assert {keeper for (keeper,) in keepers.values()} == set(range(comm.size))
    for name, (keeper,) in keepers.items():
        assert got[name].tobytes() == shards_of(keeper)[name].tobytes()


def test_negative_zero_and_nan_keep_their_bits(ranks, cluster):
    cluster.run(ranks, check_bits)


def check_gather(comm, case):
    whole, layout, root = marked(case.shape), case.layout.build(), comm.size - 1
    local = expected_shard(case.layout, whole, comm.rank, np.nan)
    assert_same(comm.gather_whole(local, case.shape, layout, dtype="f8"), whole)
    got = comm.gather_whole(local, case.shape, layout, dtype="f8", root=root, out=np.empty(case.shape))
    assert_same(got, whole if comm.rank == root else None)


@pytest.mark.hypothesis
def test_gathering_matches_the_whole_array(ranks, path):
    @few(8)
    @given(generated(random_placed, world=path.size))
    def check(case):
        path.run(ranks, check_gather, case)

    check()


def check_optimizer_shards(comm):
    layout, whole = lm.Layout.from_tensor_map([2, 2], [-1, 0], opt_shard_size=-1), marked((4, 2))
    assert_same(comm.gather_whole(whole[comm.rank // 2 * 2 :][:2, [comm.rank % 2]], (4, 2), layout), whole)


def test_gathering_an_optimizer_sharded_parameter(ranks):
    one_node(4).run(ranks, check_optimizer_shards)


def check_refusals(comm):
    copies, shapes = lm.Layout(lm.Mesh({"dp": 3})), {"a": (3,), "b": (2,)}
    with pytest.raises(lm.LayoutError, match="on rank 1: shards lacks 'b'"):
        comm.broadcast_copies({"a": np.ones(3)}, shapes, "f8", copies)
    with pytest.raises(lm.LayoutError, match=r"tensor 'a' is float32 .* on rank 2 but float64"):
        comm.broadcast_copies({"a": np.ones(3), "b": np.ones(2)}, shapes, "f4" if comm.rank == 2 else "f8", copies)
    with pytest.raises(lm.LayoutError, match="root is 3"):
        comm.gather_whole(np.ones(3), (3,), copies, root=3)
    with pytest.raises(lm.LayoutError, match="on rank 2"):
        comm.gather_whole(np.ones(3), (3,), copies, root=comm.rank // 2)


def test_refusals_reach_every_rank(ranks):
    one_node(3).run(ranks, check_refusals)
