"""`reshard` and `prepare` on real ranks, against the reference's shards of the whole array."""

import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath.reference.reduce import reduce_arrays
from tests.mpi.clusters import Cluster, one_node
from tests.mpi.samples import RECORD, assert_same, few, random_bits, random_numbers, room_for, stored
from tests.strategies import expected_shard, generated, marked, random_reshard


def check_reshard(comm, case, seed):
    dtype = (np.float64, np.float32, ml_dtypes.bfloat16, np.complex128)[seed % 4]
    whole, src, dst = marked(case.shape, dtype), case.src.build(), case.dst.build()
    local = stored(expected_shard(case.src, whole, comm.rank, padding=np.nan), seed // 4 + comm.rank)
    expected = expected_shard(case.dst, whole if case.axes is None else whole.transpose(case.axes), comm.rank)

    known = {"dtype": dtype} if local is None else {}
    assert_same(comm.reshard(local, case.shape, src, dst, axes=case.axes, **known), expected)
    move, out = comm.prepare(case.shape, dtype, src, dst, axes=case.axes), room_for(expected, seed // 16)
    assert (move.src_shape, move.dst_shape) == (getattr(local, "shape", None), getattr(expected, "shape", None))
    assert move(local, out=out) is out
    assert_same(out, expected)


@pytest.mark.hypothesis
def test_reshard_matches_the_reference(ranks, cluster):
    @few(3)
    @given(generated(lambda rng: (random_reshard(rng, world=cluster.size), rng.randrange(64))))
    def check(case):
        cluster.run(ranks, check_reshard, *case)

    check()


def check_reducing(comm, case, seed):
    rng, src, dst = random.Random(seed), case.src.build(), case.dst.build()
    over = rng.choice((None, [axis for axis in src.copy_axes if rng.randrange(3)]))
    if over is None and src._duplicating_axes != src.copy_axes:  # test_partial_values.py adds those too
        over = src.copy_axes
    axes = [axis for axis in src.copy_axes if over is None or axis in over]
    op, dtype = rng.choice(("sum", "mean", "max")), rng.choice((np.float32, np.float16))

    def term_of(rank):
        return int(
            np.ravel_multi_index([0, *map(src.mesh.coordinates(rank).get, axes)], [1, *map(src.mesh.axes.get, axes)])
        )

    terms = [random_numbers([seed, term], case.shape, dtype) for term in range(1 + max(map(term_of, src.mesh.ranks)))]
    total = reduce_arrays(terms, op=op)
    local = expected_shard(case.src, terms[term_of(comm.rank)], comm.rank, 7) if comm.rank in src.mesh else None
    expected = expected_shard(case.dst, total if case.axes is None else total.transpose(case.axes), comm.rank)
    options = {"dtype": dtype, "reduce": op, "over": over, "axes": case.axes, "out": room_for(expected, seed // 4)}
    assert_same(comm.reshard(stored(local, seed), case.shape, src, dst, **options), expected)


def random_reducing(rng, world):
    """Most sources have an axis of copies."""
    for _ in range(5):
        case = random_reshard(rng, world=world)
        src = case.src.build()
        if any(src.mesh.axes[axis] > 1 for axis in src.copy_axes):
            break
    return case, rng.randrange(1000)


@pytest.mark.hypothesis
def test_reducing_reshard_matches_the_reference(ranks, cluster):
    @few(8)
    @given(generated(random_reducing, cluster.size))
    def check(case):
        cluster.run(ranks, check_reducing, *case)

    check()


def large(comm):
    mesh, shape = lm.Mesh({"x": comm.size}), (701, 403)
    rows, columns = lm.Layout(mesh, ("x",), uneven="balanced"), lm.Layout(mesh, (None, "x"), uneven="pad")
    cyclic, copies = lm.Layout(mesh, (None, lm.Cut("x", cyclic=2))), lm.Layout(mesh)
    whole = random_bits(0, shape, RECORD)
    for how, (src, dst) in enumerate([(rows, columns), (columns, cyclic), (cyclic, copies), (rows, copies)]):
        expected = dst.shard(whole, comm.rank)
        out = room_for(expected, how + comm.rank)
        assert_same(comm.reshard(stored(src.shard(whole, comm.rank), how), shape, src, dst, out=out), expected)

    terms = [random_numbers(rank, shape, np.float16) for rank in range(comm.size)]
    expected = columns.shard(reduce_arrays(terms), comm.rank)
    assert_same(comm.reshard(terms[comm.rank], shape, copies, columns, reduce="sum"), expected)

    pairs = lm.Mesh({"a": comm.size // 2 or 1, "b": min(comm.size, 2)})
    backwards = lm.Mesh(pairs.axes, ranks=range(comm.size)[::-1][: pairs.size])
    for how, dst in enumerate([copies, lm.Layout(pairs, (None, "b"), uneven="pad"), lm.Layout(backwards)]):
        expected = dst.shard(reduce_arrays(terms).T, comm.rank) if comm.rank in dst.mesh else None
        options = {"reduce": "sum", "axes": (1, 0), "out": room_for(expected, how + comm.rank)}
        assert_same(comm.reshard(stored(terms[comm.rank], how), shape, copies, dst, **options), expected)

    square = random_bits(1, (60 * 7, 60 * 7), np.float64)
    mine = rows.shard(square, comm.rank).copy()
    assert comm.reshard(mine, square.shape, rows, rows, axes=(1, 0), out=mine) is mine
    assert_same(mine, rows.shard(square.T, comm.rank))


def test_tensors_of_many_messages_and_in_place(ranks, cluster):
    cluster.run(ranks, large)


def beyond_the_caches(comm):
    mesh, whole = lm.Mesh({"x": 2}), np.arange(2050 * 4100, dtype=np.uint32).reshape(2050, 4100)
    rows, columns = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x"))
    for src, dst in [(rows, columns), (columns, rows)]:
        local, expected = src.shard(whole, comm.rank), dst.shard(whole, comm.rank)
        for out in (None, np.ones_like(expected)):  # new memory and used memory get different stores
            assert np.array_equal(comm.reshard(local, whole.shape, src, dst, out=out), expected)


def test_shards_beyond_the_caches(ranks):
    one_node(2).run(ranks, beyond_the_caches)


def transposed_in_tiles(comm):
    """Whole tiles and all three edges; with padding, an outer dim and strides; and rows that evict each other."""
    mesh = lm.Mesh({"x": 2})
    for shape, axes, dtype in [
        ((1101, 1301), (1, 0), np.uint32),
        ((600, 3, 700), (2, 1, 0), np.uint64),
        ((2048, 4096), (1, 0), np.uint32),
    ]:
        rows, whole = lm.Layout(mesh, ("x",), uneven="pad"), np.arange(np.prod(shape), dtype=dtype).reshape(shape)
        local, expected = rows.shard(whole, comm.rank), rows.shard(whole.transpose(axes), comm.rank)
        for order in "CF":
            out = np.ones(expected.shape, dtype, order)
            comm.reshard(np.asarray(local, order=order), shape, rows, rows, axes=axes, out=out)
            assert np.array_equal(out, expected)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_large_transposes(ranks, shared_memory):
    one_node(2, shared_memory).run(ranks, transposed_in_tiles)


def many_tensors(comm, staging):
    from layoutmath.distributed.calls import Call
    from layoutmath.mpi.collectives.resharding import PlannedTensor, build

    mesh = lm.Mesh({"x": comm.size})
    rows, columns, copies = (lm.Layout(mesh, dims, uneven="ceil") for dims in [("x",), (None, "x"), ()])
    wholes = [random_bits(0, (37, 41), RECORD), marked((300, 200), np.int32), marked((5, 3), np.int8)]
    moves = [PlannedTensor(lm.plan(whole.shape, rows, columns), whole.dtype) for whole in wholes]
    moves.append(PlannedTensor(lm.plan((300, 200), copies.replace(partial="x"), columns), np.dtype(np.int32)))
    comm._engine.begin("test")
    exchange = build(comm._engine, Call("test"), moves, staging)
    results = exchange.run([*(rows.shard(whole, comm.rank) for whole in wholes), wholes[1]], [None] * 4)
    assert_same(results, [columns.shard(whole, comm.rank) for whole in (*wholes, comm.size * wholes[1])])
    return exchange.program.staging


@pytest.mark.parametrize("staging", [20_000, 1 << 20])
def test_many_tensors_share_an_exchange_within_a_cap_on_staging(ranks, staging):
    assert 0 < max(Cluster((0, 1, 2, 3, 4)).run(ranks, many_tensors, staging)) <= staging
    assert max(one_node(4).run(ranks, many_tensors, staging)) == 0
