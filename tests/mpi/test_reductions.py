"""`reduce`, `all_reduce` and `reduce_scatter` on real ranks, bit for bit against the reference."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

from layoutmath import LayoutError
from layoutmath.reference import collectives
from tests.mpi.clusters import one_node
from tests.mpi.samples import NUMBERS, assert_same, each, few, random_numbers, random_shape, room_for, stored
from tests.strategies import composition, generated


def random_reduction(rng, size):
    name = rng.choice(("all_reduce", "reduce", "reduce_scatter"))
    form = rng.choice(("array", "array", "list", "dict"))
    shapes = [random_shape(rng, rng.randint(name == "reduce_scatter", 3)) for _ in range(rng.randint(1, 4))]
    options = {"op": rng.choice(("sum", "sum", "sum", "mean", "max", "min", "prod"))}
    if name == "reduce":
        options["root"] = rng.randrange(size)
    if name == "reduce_scatter":
        options["axis"] = axis = rng.randrange(-1, min(map(len, shapes)))
        length = shapes[0][axis]
        way = rng.choice(("counts", "counts", "displs", "even", "any"))
        if way == "counts":
            options["counts"] = composition(rng, length, size)
        elif way == "displs":
            options["displs"] = [rng.randint(0, length) for _ in range(size)]
            options["counts"] = [rng.randint(0, length - start) for start in options["displs"]]
        elif way == "even":
            length += -length % size
        others = 60_000 // max(length, 1)
        shapes = [[n if np.prod(np.maximum(shape, 1)) <= others else min(n, 2) for n in shape] for shape in shapes]
        for shape in shapes:
            shape[axis] = length
    arrays = [(tuple(shape), rng.choice(NUMBERS[: rng.choice((3, 4, 15))])) for shape in shapes]
    arrays = arrays[:1] if form == "array" else arrays
    buckets = rng.choice((None, False, 0.01, list(range(1, len(arrays), 2))))
    return name, form, arrays, options, buckets, rng.choice(("new", "out", "in place")), rng.randrange(1000)


def check_reduction(comm, name, form, arrays, options, buckets, output, seed):
    def shaped(values):
        keyed = [(f"w{index}", value) for index, value in enumerate(values)][:: -1 if comm.rank % 2 else 1]
        return values[0] if form == "array" else dict(keyed) if form == "dict" else values

    terms = [[random_numbers([seed, i, rank], *spec) for rank in range(comm.size)] for i, spec in enumerate(arrays)]
    original = shaped([term[comm.rank] for term in terms])
    x, call = each(lambda array: stored(array, seed + comm.rank), original), getattr(comm, name)
    try:
        results = [getattr(collectives, name)(term, nodes=comm.nodes, **options)[comm.rank] for term in terms]
    except LayoutError:
        with pytest.raises(LayoutError):
            call(x, buckets=buckets, **options)
        return
    expected = None if results[0] is None else shaped(results)
    out = None if output == "new" else room_for(expected, seed // 4)
    if output == "in place" and name != "reduce_scatter":
        out = x
    result = call(x, out=out, buckets=buckets, **options)
    assert_same(result, expected)
    assert out is None or result is None or result is out
    if result is not x:
        assert_same(x, original)


@pytest.mark.hypothesis
def test_reductions_match_the_reference(ranks, cluster):
    @few(4)
    @given(generated(random_reduction, cluster.size))
    def check(case):
        cluster.run(ranks, check_reduction, *case)

    check()


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "reduce_scatter"])
def test_reductions_of_several_blocks(ranks, cluster, name):
    length = 600_060 * (1 + (len(set(cluster.nodes)) > 1))
    options = {"op": "mean", "root": cluster.size - 1} if name == "reduce" else {"op": "mean"}
    cluster.run(ranks, check_reduction, name, "array", [((length,), ml_dtypes.bfloat16)], options, None, "in place", 0)


def uneven_batch(comm):
    share = comm.reduce_scatter(np.arange(5).reshape(5, 1), counts=[2, 3], displs=[0, 2])
    return share.tolist(), comm.all_gather(share, axis=0).tolist()


def test_an_uneven_batch_is_scattered_and_joined_again(ranks):
    joined = [[0], [2], [4], [6], [8]]
    assert one_node(2).run(ranks, uneven_batch) == [([[0], [2]], joined), ([[4], [6], [8]], joined)]


def edge_values(comm):
    first, last = comm.rank == 0, comm.rank == comm.size - 1
    assert comm.all_reduce(np.full(64, 100 * (comm.rank < 2), np.int8)).tolist() == [-56] * 64
    for op in ("max", "min"):
        assert np.isnan(comm.all_reduce(np.full(4096, np.nan if last else 1, np.float32), op=op)).all()
    # In float16, 2048 + 1 is 2048, and 60000 + 60000 is infinite.
    assert comm.all_reduce(np.float16(2048 if first else comm.rank < 3)) == 2050
    assert comm.all_reduce(np.float16(60000), op="mean") == 60000


def test_what_mpi_itself_gets_wrong(ranks, path):
    path.run(ranks, edge_values)


def overlapping(comm):
    total = comm.size * np.arange(100_000.0)
    x = np.arange(100_000.0)
    assert_same(comm.all_reduce(x, out=x[::-1]), total)
    x = np.arange(100_000.0)
    assert_same(comm.all_reduce(x[:-1], out=x[1:]), total[:-1])

    a, b = np.arange(100_000.0), -np.arange(100_000.0)
    comm.all_reduce([a, b], out=[b, a])
    assert_same([b, a], [total, -total])

    columns = np.stack([np.arange(100_000.0)] * 2, axis=1)
    comm.all_reduce(list(columns.T), out=list(columns.T))
    assert_same(list(columns.T), [total, total])

    tied = np.arange(100_000.0)
    weights = {"embedding": tied, "head": tied if comm.rank else tied.copy()}
    comm.all_reduce(weights, out=weights, buckets=False)
    assert_same(list(weights.values()), [total, total])

    with pytest.raises(LayoutError, match=r"out\[0\] and out\[1\] overlap"):
        comm.all_reduce([a[:4], b[:4]], out=[x[:4], x[2:6]])
    with pytest.raises(LayoutError, match="one array on this rank, but their results differ"):
        comm.all_reduce([a, b], out=[x, x])


def test_outputs_that_share_memory(ranks, path):
    path.run(ranks, overlapping)
