"""`prepare_model` on real ranks, against the reference's shards of the whole arrays."""

import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from tests.models.cases import assert_same, random_model
from tests.mpi.clusters import Cluster, one_node
from tests.mpi.samples import few
from tests.strategies import generated, marked


def check_model(comm, model):
    move = comm.prepare_model(model.shapes, model.dtypes, model.src, model.dst, axes=model.axes, staging_bytes=4096)
    before, after = model.before(comm.rank), model.after(comm.rank)
    assert move.src_shapes == {name: shard.shape for name, shard in before.items()}
    assert_same(move(before), after)
    out = {name: np.full(shape, -3, model.dtypes[name], order="F") for name, shape in move.dst_shapes.items()}
    move(dict.fromkeys(model.shapes) | before, out=out, async_op=True).wait()
    assert_same(out, after)


@pytest.mark.hypothesis
def test_a_model_matches_the_reference(ranks, path):
    @few(8)
    @given(generated(random_model, world=path.size))
    def check(model):
        path.run(ranks, check_model, model)

    check()


def layouts(comm):
    mesh = lm.Mesh({"tp": comm.size})
    return lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))


def check_capped(comm, cap):
    rows, columns = layouts(comm)
    wholes = {f"w{i}": marked((60, 30 * i)) for i in range(1, 30)}
    move = comm.prepare_model({name: x.shape for name, x in wholes.items()}, "f8", rows, columns, staging_bytes=cap)
    got = move({name: rows.shard(whole, comm.rank) for name, whole in wholes.items()})
    assert_same(got, {name: columns.shard(whole, comm.rank) for name, whole in wholes.items()})
    return move._exchange.program.staging


def test_staging_stays_under_its_cap(ranks):
    assert all(0 < staged <= 10_000 for staged in Cluster((0, 1, 2, 3, 4)).run(ranks, check_capped, 10_000))


def check_blocks(comm):
    rows, columns = layouts(comm)
    wholes = {f"w{i}": marked((2, 33_001 * 2 * i), ("f8", "i4")[i % 2]) for i in range(1, 6)}
    shapes, dtypes = ({name: getattr(x, what) for name, x in wholes.items()} for what in ("shape", "dtype"))
    with mock.patch("layoutmath.mpi.collectives.whole_models.BLOCK", 2_500_000):
        got = comm.prepare_model(shapes, dtypes, rows, columns)(
            {n: rows.shard(x, comm.rank) for n, x in wholes.items()}
        )
    assert_same(got, {name: columns.shard(whole, comm.rank) for name, whole in wholes.items()})
    return len({id(array.base) for array in got.values()})


def test_new_results_share_blocks(ranks):
    assert one_node(2).run(ranks, check_blocks) == [3, 3]  # w1 to w3, w4 and w5


def check_fused(comm):
    rows, columns = layouts(comm)
    gate, up, fused = marked((3, 6)), -marked((3, 6)), np.empty((3, 4))
    move = comm.prepare_model({"gate": (3, 6), "up": (3, 6)}, "f8", rows, columns)
    shards = {"gate": rows.shard(gate, comm.rank), "up": rows.shard(up, comm.rank)}
    move(shards, out={"gate": fused[:, :2], "up": fused[:, 2:]})
    expected = lm.Layout(rows.mesh, (None, lm.Cut("tp", parts=2))).shard(np.hstack([gate, up]), comm.rank)
    np.testing.assert_array_equal(fused, expected)


def test_views_of_one_array_fuse_tensors(ranks):
    one_node(3).run(ranks, check_fused)


def check_tie(comm):
    rows, columns = layouts(comm)
    move = comm.prepare_model({"a": (3, 3), "b": (3, 3)}, "f8", rows, columns)
    out = dict.fromkeys("ab", np.empty((3, 1))) if comm.rank == 1 else None
    with pytest.raises(lm.LayoutError, match=r"on rank 1: .* their results differ"):
        move({"a": np.ones((1, 3)), "b": np.zeros((1, 3))}, out=out)
    assert move(dict.fromkeys("ab", np.ones((1, 3))), out=out)["b"].all()


def test_tied_outputs_whose_results_differ_are_every_ranks_error(ranks):
    one_node(3).run(ranks, check_tie)


def check_fault(comm, fault):
    rows, columns = layouts(comm)
    arguments = {"shapes": {"a": (3, 3), "b": (3, 3)}, "dtypes": "f8", "src": rows, "dst": columns}
    shards, out = dict.fromkeys("ab", np.ones((1, 3))), {name: np.zeros((3, 1)) for name in "ab"}
    changes = {
        "names": {"shapes": {"a": (3, 3), "c": (3, 3)}},
        "layout": {"dst": {"a": columns, "b": rows}},
        "uncovered": {"src": {"a": rows}},
        "mesh": {"dst": lm.Layout(lm.Mesh({"tp": 9}))},
        "staging": {"staging_bytes": 100},
    }
    passed = {
        "missing": {"a": shards["a"]},
        "unknown": shards | {"c": shards["a"]},
        "shape": shards | {"b": np.ones(3)},
    }
    odd = fault if comm.rank == 1 else None
    with pytest.raises(lm.LayoutError) as caught:
        comm.prepare_model(**arguments | changes.get(odd, {}))(passed.get(odd, shards), out=out)
    assert not out["a"].any()
    assert comm.prepare_model(**arguments)(shards)["b"].all()
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("names", "the list of names is ('a', 'c') on rank 1"),
        ("layout", "tensor 'b' is float64 (3, 3) in Layout"),
        ("uncovered", "on rank 1: src does not cover 'b'"),
        ("mesh", "tensor 'a': the mesh of dst has rank 8"),
        ("staging", "staging_bytes is 100"),
        ("missing", "on rank 1: shards lacks 'b'"),
        ("unknown", "on rank 1: shards has 'c', which shapes lacks"),
        ("shape", "on rank 1: shards['b'] is float64 of shape (3,)"),
    ],
)
def test_one_ranks_fault_is_every_ranks_error(ranks, fault, message):
    (error,) = set(one_node(3).run(ranks, check_fault, fault))
    assert message in error


def check_casts(comm):
    """Odd sizes make messages end inside elements."""
    mesh, rng = lm.Mesh({"tp": comm.size}), np.random.default_rng(0)
    rows, columns = lm.Layout(mesh, ("tp",), uneven="ceil"), lm.Layout(mesh, (None, "tp"), uneven="pad")
    sources = {"a": "int8", "b": "float32", "c": ml_dtypes.float8_e4m3fn, "d": "float16", "e": "float64"}
    wholes = {name: (9 * rng.standard_normal((301, 263))).astype(dtype) for name, dtype in sources.items()}
    shards = {name: rows.shard(whole, comm.rank) for name, whole in wholes.items()}
    for dst_dtypes, targets in [
        ("bfloat16", dict.fromkeys("bde", ml_dtypes.bfloat16)),
        ({"b": "float64", "c": "float32", "a": "int8"}, {"b": "float64", "c": "float32"}),
    ]:
        move = comm.prepare_model(dict.fromkeys(sources, (301, 263)), sources, rows, columns, dst_dtypes=dst_dtypes)
        expected = {n: columns.shard(x.astype(targets.get(n, x.dtype)), comm.rank) for n, x in wholes.items()}
        assert_same(move(shards), expected)
        assert_same(move(shards, out={name: np.ones_like(x, order="F") for name, x in expected.items()}), expected)
    for dst_dtypes, message in [
        ("int8", "dst_dtypes is int8, but a cast is to one of"),
        ({"a": "float32"}, "the tensor is int8, and only real floats are cast"),
        ({"z": "float32"}, "dst_dtypes has 'z', which shapes lacks"),
        ("float16" if comm.rank == 1 else None, "dst_dtypes is {'b': 'float16', 'e': 'float16'} on rank 1"),
    ]:
        with pytest.raises(lm.LayoutError, match=re.escape(message)):
            comm.prepare_model(dict.fromkeys(sources, (3, 3)), sources, rows, columns, dst_dtypes=dst_dtypes)


def test_a_move_casts_on_the_way(ranks, path):
    path.run(ranks, check_casts)


def cast_long_runs(comm):
    """Runs this long are cast where they lie, in shards of any strides."""
    mesh, whole = lm.Mesh({"tp": comm.size}), marked((5, 2 * comm.size, 900))
    src = lm.Layout(mesh, (None, "tp"))
    local = src.shard(whole, comm.rank)
    views = [local, local[::-1].copy()[::-1], np.asfortranarray(local), np.pad(local, 1)[1:-1, 1:-1, 1:-1]]
    for dims in [(), (None, None, "tp"), (lm.Cut("tp", cyclic=1),), (None, None, lm.Cut("tp", cyclic=70))]:
        dst = lm.Layout(mesh, dims)
        move = comm.prepare_model({"w": whole.shape}, "float64", src, dst, dst_dtypes="float32")
        for view in views:
            assert_same(move({"w": view}), {"w": dst.shard(whole.astype(np.float32), comm.rank)})


def test_long_runs_are_cast_from_any_view(ranks, path):
    path.run(ranks, cast_long_runs)


def staged_bytes(comm, src, dst):
    first, second = (lm.Layout(lm.Mesh({}, ranks=[rank])) for rank in range(2))
    return comm.prepare_model({"w": (100,)}, src, first, second, dst_dtypes=dst)._exchange.program.staging


@pytest.mark.parametrize(("src", "dst"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_smaller_dtype_travels(ranks, src, dst):
    assert one_node(2, False).run(ranks, staged_bytes, src, dst) == [200, 200]


def check_subset(comm):
    rows, columns = layouts(comm)
    wholes = {"a": marked((3, 3)), "b": -marked((3, 6)), "c": marked((3, 3)) + 1}
    move = comm.prepare_model(
        {name: x.shape for name, x in wholes.items()}, "f8", rows, columns, dst_dtypes={"c": "f4"}
    )
    shards = {name: rows.shard(whole, comm.rank) for name, whole in wholes.items()}
    expected = move(shards)
    assert_same(move({"b": shards["b"]}, names=["b"]), {"b": expected["b"]})
    out = {name: np.zeros_like(shard) for name, shard in expected.items()}
    move(shards, out=out, names=iter("cb"), async_op=True).wait()
    assert_same(out, expected | {"a": np.zeros((3, 1))})
    assert move(shards, names=[]) == {}
    for names, message in [
        ("a", "names must be a list"),
        (["z"], "names has 'z'"),
        (["ac"[comm.rank % 2]], "the list of names is"),
    ]:
        with pytest.raises((lm.LayoutError, TypeError), match=message):
            move(shards, names=names)


def test_some_of_the_names_move(ranks):
    one_node(3).run(ranks, check_subset)
