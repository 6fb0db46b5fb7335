"""Arrays on a device, for which array-api-strict's second one stands in, and Python's own values."""

from unittest import mock

import array_api_strict as xp
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from tests.mpi.clusters import one_node
from tests.mpi.samples import assert_same, each, few
from tests.strategies import expected_shard, generated, marked, random_reshard

DEVICE = xp.Device("device1")


def put(x):
    return each(lambda array: xp.asarray(np.array(array), device=DEVICE), x)


def fetch(x):
    def to_numpy(array):
        assert type(array) is type(put(np.ones(1))) and array.device == DEVICE
        return np.from_dlpack(array)

    return each(to_numpy, x)


def small_chunks(nbytes):
    from layoutmath.mpi.engine import staging

    return mock.patch.multiple(staging, LARGEST_CHUNK=nbytes, SMALLEST_CHUNK=nbytes)


def check_reshard(comm, case, seed):
    """Ranks are on the device or on the host, as the seed's bits say."""
    whole, on_device = marked(case.shape), seed >> comm.rank & 1
    local = expected_shard(case.src, whole, comm.rank, np.nan)
    expected = expected_shard(case.dst, whole.transpose(case.axes or range(whole.ndim)), comm.rank)
    move = comm.prepare(case.shape, whole.dtype, case.src.build(), case.dst.build(), axes=case.axes)
    out = None if expected is None else np.full_like(expected, 9)
    if not on_device:
        assert_same([move(local), move(local, out=out)], [expected] * 2)
        return
    with small_chunks(56):
        made = move(put(local))
        assert_same(made if local is None else fetch(made), expected)
        assert_same(fetch(move(put(local), out=put(out))), expected)


@pytest.mark.hypothesis
def test_a_reshard_between_devices_matches_the_reference(ranks, path):
    @few(4)
    @given(generated(lambda rng: (random_reshard(rng, world=path.size), rng.choice((15, rng.randrange(16))))))
    def check(drawn):
        path.run(ranks, check_reshard, *drawn)

    check()


def every_collective(comm):
    size, rank = comm.size, comm.rank
    x = {"w": np.arange(3000.0 * size).reshape(size, -1) + rank, "nested": [np.array(rank)]}
    matrix, mesh = x["w"], lm.Mesh({"x": size})
    rows, columns, copies = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x")), lm.Layout(mesh)
    push = comm.prepare_model({"w": (size * size, 3000)}, "f8", rows, columns, dst_dtypes="float32")

    def around(x, out=None):
        sending = [comm.send(x, (rank + 1) % size, async_op=True) for _ in range(2)]
        received = [comm.recv((rank - 1) % size, out=out) for _ in sending]
        for handle in sending:
            handle.wait()
        return received[1]

    calls = [
        (comm.all_reduce, x, {"op": "max"}),
        (comm.reduce, x, {"root": 1}),
        (comm.reduce_scatter, matrix, {"axis": 1}),
        (comm.reduce_scatter, [matrix, matrix[0]], {"axis": None}),
        (comm.broadcast, x, {"root": 1}),
        (comm.all_gather, x, {}),
        (comm.gather, matrix, {"axis": 1}),
        (comm.scatter, matrix, {}),
        (comm.all_to_all, [x] * size, {}),
        (comm.reshard, matrix, {"shape": matrix.shape, "src": copies, "dst": columns, "reduce": "sum"}),
        (push, {"w": matrix}, {}),
        (around, x, {}),
    ]
    with small_chunks(5000):
        for call, argument, options in calls:
            expected = call(argument, **options)
            for _ in range(2):
                assert_same(fetch(call(put(argument), **options)), expected)
            out = put(each(np.zeros_like, expected))
            call(put(argument), out=out, **options)
            assert_same(fetch(out), expected)
        in_place = put(x)
        comm.all_reduce(in_place, out=in_place, async_op=True).wait()
        assert_same(fetch(in_place), comm.all_reduce(x))


def test_every_collective_gives_on_a_device_what_it_gives_on_the_host(ranks, path):
    path.run(ranks, every_collective)


def halos(comm):
    mesh, whole = lm.Mesh({"x": comm.size}), marked((7 * comm.size, 5))
    plain, framed = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (lm.Cut("x", halo=2),))
    expected, ones = framed.shard(whole, comm.rank), np.ones((11, 5))
    stale = put(expected)
    stale[:2, ...] = stale[-2:, ...] = -1.0
    assert_same(fetch(comm.reshard(stale, whole.shape, framed, framed)), expected)
    assert_same(fetch(comm.reshard(stale, whole.shape, framed, framed, out=stale)), expected)
    for src in (framed.replace(partial="x"), lm.Layout(mesh, partial="x")):
        local = ones if src.dims else whole
        sums = comm.reshard(local, whole.shape, src, plain)
        push = comm.prepare_model({"w": whole.shape}, "f8", src, plain, dst_dtypes="float16")
        assert_same(fetch(comm.reshard(put(local), whole.shape, src, plain)), sums)
        assert_same(push({"w": local}), {"w": sums.astype("f2")})


def test_halos_and_their_sums_on_a_device_and_with_a_cast(ranks):
    one_node(3).run(ranks, halos)


def bounded(comm):
    from layoutmath.core.libraries.array_api import ArrayApi

    crossed = []

    def counting(method):
        def count(self, array, *device):
            crossed.append(array.size)
            return method(self, array, *device)

        return count

    mesh, whole = lm.Mesh({"x": 2}), marked((200, 200))
    src, dst = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, lm.Cut("x", cyclic=2)))
    local = put(src.shard(whole, comm.rank))
    counted = {name: counting(getattr(ArrayApi, name)) for name in ("to_host", "from_host")}
    with small_chunks(8000), mock.patch.multiple(ArrayApi, **counted):
        result = comm.reshard(local, whole.shape, src, dst)
    assert_same(fetch(result), dst.shard(whole, comm.rank))
    return max(crossed), sum(crossed)


def test_each_element_crosses_once_and_in_a_bounded_chunk(ranks):
    assert one_node(2).run(ranks, bounded) == [(1000, 2 * 100 * 200)] * 2


def overlapping(comm):
    mesh, whole = lm.Mesh({"x": 2}), marked((100, 100))
    rows, columns = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x"))
    local = put(rows.shard(whole, comm.rank))
    with small_chunks(800):
        out = comm.reshard(local, whole.shape, rows, columns, out=xp.reshape(local, (100, 50)))
    assert_same(fetch(out), columns.shard(whole, comm.rank))
    one = put(np.zeros(3))
    comm.all_reduce([np.ones(3)] * 2, out=[one, one])
    assert fetch(one).tolist() == [2, 2, 2]
    with pytest.raises(lm.LayoutError, match="their results differ"):
        comm.all_reduce([np.ones(3), np.zeros(3)], out=[one, one])
    with pytest.raises(lm.LayoutError, match="overlap in memory"):
        comm.all_reduce([np.ones(2)] * 2, out=[one[:2], one[1:]])


def test_outputs_that_share_a_devices_memory(ranks):
    one_node(2).run(ranks, overlapping)


def configuration(rank):
    sizes = {"layers": [2, (rank, None)], "seed": 2**70 + rank, "low": -(2**63), "empty": {}}
    return {
        "lr": 0.1 * rank,
        "name": "é\udc80" * rank,
        "id": b"\0\0",
        "on": True,
        "z": 1j,
        "sizes": sizes,
        "w": np.ones(rank),
    }


def plain_values(comm):
    rank, size = comm.rank, comm.size
    for root in (1, 1, 2):
        assert_same(comm.broadcast(configuration(rank), root=root), configuration(root))
    everyones = list(map(configuration, range(size)))
    assert_same(comm.all_gather(configuration(rank)), everyones)
    assert_same(comm.scatter(everyones), configuration(rank))
    assert_same(comm.all_to_all([f"{rank}>{peer}" for peer in range(size)]), [f"{peer}>{rank}" for peer in range(size)])
    for value in (None, 1, 1.0, True, "1", b"1"):  # alike in all but their types
        assert_same(comm.broadcast(value), value)
        comm.send(value, rank)
        assert_same(comm.recv(rank), value)

    totals = comm.all_reduce({"loss": 0.5, "tokens": rank, "nested": ([np.ones(1)], True)})
    assert_same(totals, {"loss": 1.5, "tokens": 3, "nested": ([np.full(1, 3.0)], 3)})
    assert_same([comm.all_reduce(rank, op="mean"), comm.all_reduce(rank == 1, op="max")], [1.0, True])
    circle = []
    circle.append(circle)
    for kind, message, call in [
        (lm.LayoutError, "may not fit 64 bits", lambda: comm.all_reduce(2**62)),
        (lm.LayoutError, "may not fit 64 bits", lambda: comm.all_reduce(2**21, op="prod")),
        (TypeError, r"x\[0\]\['a'\] must be .* a number, not str", lambda: comm.all_reduce([{"a": "text"}])),
        (TypeError, "cannot be joined", lambda: comm.all_gather("text", axis=0)),
        (TypeError, "not object", lambda: comm.all_gather({"a": [object()]})),
        (TypeError, "out must be a NumPy array", lambda: comm.all_reduce(1.0, out=1.0)),
        (lm.LayoutError, "contains itself", lambda: comm.all_gather(circle)),
        (
            lm.LayoutError,
            r"in which 0 is a list of length 1\) on rank 1",
            lambda: comm.all_reduce([[1] if rank == 1 else 1]),
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_numbers_text_and_nested_containers(ranks):
    one_node(3).run(ranks, plain_values)


def flat_shares(comm):
    arrays = {"b": np.arange(3.0) + comm.rank, "a": np.arange(6.0).reshape(2, 3).T}
    total = np.concatenate([3 * arrays["a"].ravel(), 3 * np.arange(3.0) + 3])
    assert_same(comm.reduce_scatter(arrays, axis=None), np.split(total, 3)[comm.rank])
    assert_same(comm.reduce_scatter(arrays, axis=None, counts=[7, 0, 2]), np.split(total, [7, 7])[comm.rank])
    with pytest.raises(lm.LayoutError, match="all arrays need one dtype"):
        comm.reduce_scatter([np.ones(3), np.ones(3, np.float32)], axis=None)
    with pytest.raises(lm.LayoutError, match="the flat array has length 4 along axis 0, which 3 ranks do not divide"):
        comm.reduce_scatter([np.ones(2)] * 2, axis=None)


def test_a_list_is_reduce_scattered_as_one_flat_array(ranks):
    one_node(3).run(ranks, flat_shares)
