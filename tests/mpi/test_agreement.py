"""Ranks that disagree, or one with a bad argument: all raise the same error, nothing is written, and all can go on."""

import re

import numpy as np
import pytest

import layoutmath as lm
from tests.mpi.clusters import make, one_node


class OnDevice:
    def __dlpack_device__(self):
        return 2, 0


def bad_calls(comm, odd, out):
    """Each call, which rank 1 alone makes differently, by the error that it must raise. `out` is (3000 * size, 4)."""
    size, x, mesh = comm.size, np.ones(out.shape, out.dtype), lm.Mesh({"x": comm.size})
    rows, columns = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x"))
    shape, local, read_only = (3000 * size, 4 * size), np.ones((3000, 4 * size), out.dtype), out.view()
    read_only.flags.writeable = False
    moves = comm.prepare(shape, out.dtype, rows, columns), comm.prepare(shape, out.dtype, rows, rows)
    counts = [3000 - odd, 3000 + odd] + [3000] * (size - 2)
    others = "ranks 0, 2" + ("" if size == 3 else f"-{size - 1}")
    return {
        f"the call is barrier on rank 1 but all_reduce on {others};": lambda: (
            comm.barrier() if odd else comm.all_reduce(x, out=out)
        ),
        "the call is all_reduce on rank 1 but broadcast": lambda: (comm.all_reduce if odd else comm.broadcast)(x),
        f"all_reduce: op is 'max' on rank 1 but 'sum' on {others}; it must be the same on all ranks": lambda: (
            comm.all_reduce(x, op="max" if odd else "sum", out=out)
        ),
        "the shape of x is (2,) on rank 1 but (3,) on": lambda: comm.all_reduce(np.ones(3 - odd)),
        "the dtype of x[1] is int64 on rank 1 but float64": lambda: comm.all_reduce([x, np.array([(1.0, 1)[odd]])]),
        "x is a dict with the keys ['b'] on rank 1": lambda: comm.all_reduce({"ab"[odd]: x}),
        "x is a list of length 2 on rank 1": lambda: comm.all_gather([x] * (1 + odd)),
        "the first index of each bucket is [0, 1] on rank 1": lambda: comm.all_reduce([x, x], buckets=(64, False)[odd]),
        "reduce: root is 1 on rank 1 but 0": lambda: comm.reduce(x, root=odd, out=out),
        "broadcast: root is 1 on rank 1 but 0": lambda: comm.broadcast(x, root=odd, out=out),
        "gather: root is 1 on rank 1 but 0": lambda: comm.gather(x, root=odd),
        "scatter: root is 1 on rank 1 but 0": lambda: comm.scatter(x, root=odd),
        "scatter on rank 1: counts is [2999, 3001": lambda: comm.scatter(x, counts=counts),
        "reduce_scatter: counts is [2999, 3001": lambda: comm.reduce_scatter(x, counts=counts),
        "all_gather: axis is 1 on rank 1 but 0": lambda: comm.all_gather(x, axis=odd),
        "of shape (3000, 3) on rank 1 but float32 of shape (3000, 4) on rank 0": lambda: comm.all_gather(
            x[:3000, odd:], axis=0, out=out
        ),
        "all_reduce on rank 1: out is read-only": lambda: comm.all_reduce(x, out=read_only if odd else out),
        "all_reduce on rank 1: out is float32 of shape": lambda: comm.all_reduce(x, out=out[odd:]),
        "all_reduce on rank 1: out is a list of length 1, but": lambda: comm.all_reduce(x, out=[out] if odd else out),
        "all_reduce on rank 1: op is 'avg'": lambda: comm.all_reduce(x, op="avg" if odd else "sum", out=out),
        "on rank 1: x must be a NumPy array": lambda: comm.all_reduce("text" if odd else x, out=out),
        "on rank 1: x is a OnDevice outside": lambda: comm.all_reduce(OnDevice() if odd else x, out=out),
        "on rank 1: x[0] has dtype object": lambda: comm.all_gather([x.astype(object) if odd else x]),
        "on rank 1: the keys of x must be": lambda: comm.all_reduce({"a": x, (1 if odd else "b"): x}),
        f"on rank 1: root is {size}, but": lambda: comm.broadcast(x, root=odd * size, out=out),
        "broadcast on rank 1: out is float32 of shape": lambda: comm.broadcast(x, out=out[odd:]),
        "all_to_all on rank 1: x has length": lambda: comm.all_to_all([x] * (size + odd)),
        "scatter on rank 1: x must be an array, or a list": lambda: comm.scatter(None, root=1),
        "on rank 1: counts[0] is -1": lambda: comm.reduce_scatter(x, counts=[-1] * size if odd else None),
        "on rank 1: buckets is [5], but": lambda: comm.all_reduce([x, x], buckets=[5] if odd else None),
        "reshard on rank 1: local is float32 of shape (2999,": lambda: comm.reshard(
            local[odd:], shape, rows, columns, out=out
        ),
        "reshard on rank 1: local is None": lambda: comm.reshard(None if odd else local, shape, rows, columns, out=out),
        "reshard on rank 1: dst must be a Layout": lambda: comm.reshard(local, shape, rows, None if odd else columns),
        "reshard: dtype is int32 on rank 1": lambda: comm.reshard(
            local.view("i4") if odd else local, shape, rows, rows
        ),
        "reshard: dst is ": lambda: comm.reshard(local, shape, rows, rows if odd else columns),
        "reshard: reduce is sum on rank 1": lambda: comm.reshard(local, shape, rows, rows, reduce=(None, "sum")[odd]),
        "prepare: shape is (0,) on rank 1": lambda: comm.prepare((0,) if odd else shape, "f4", rows, rows),
        "reshard on rank 1: local is float64": lambda: moves[0](local.astype("f8") if odd else local, out=out),
        "('x',)) on rank 1 but": lambda: moves[odd](local, out=None if odd else out),
        "create_group: ranks is (1,) on rank 1": lambda: comm.create_group("some", [odd]),
        "along: axes is ('b',) on rank 1": lambda: comm.along(lm.Mesh({"a": size, "b": 1}), "ab"[odd]),
    }


def one_rank_is_odd(comm):
    out, messages = np.full((3000 * comm.size, 4), 7, np.float32), []
    for expected, call in bad_calls(comm, int(comm.rank == 1), out).items():
        with pytest.raises(lm.LayoutError, match=re.escape(expected)) as caught:
            call()
        messages.append(str(caught.value))
        assert (out == 7).all()
        assert (comm.all_reduce(np.full(out.size, len(messages))) == comm.size * len(messages)).all()
    return messages


def test_all_ranks_raise_the_same_error_and_go_on(ranks, path):
    first, *others = path.run(ranks, one_rank_is_odd)
    assert others == [first] * len(others)


def all_ranks_are_wrong(comm):
    x, mesh = np.ones(2 * comm.size + 1), lm.Mesh({"x": comm.size})
    rows, beyond = lm.Layout(mesh, ("x",)), lm.Layout(lm.Mesh({"x": 1}, ranks=[comm.size]))
    for kind, expected, call in [
        (TypeError, "all_reduce: x must be a NumPy array", lambda: comm.all_reduce(object())),
        (TypeError, "reduce: root must be an integer", lambda: comm.reduce(x, root=None)),
        (lm.LayoutError, "all_reduce: .*mean", lambda: comm.all_reduce(np.arange(3), op="mean")),
        (lm.LayoutError, "reduce_scatter: counts add up to", lambda: comm.reduce_scatter(x, counts=[1] * comm.size)),
        (lm.LayoutError, "reduce_scatter: axis is 1, but", lambda: comm.reduce_scatter(x, axis=1)),
        (lm.LayoutError, f"the mesh of dst has rank {comm.size}", lambda: comm.reshard(x, (0,), rows, beyond)),
        (lm.LayoutError, "nothing to reduce", lambda: comm.reshard(x, (0,), rows, rows, over="x")),
    ]:
        with pytest.raises(kind, match=expected):
            call()


def test_an_error_that_all_ranks_have_keeps_its_type(ranks, path):
    path.run(ranks, all_ranks_are_wrong)
    one_node(1).run(ranks, all_ranks_are_wrong)


def outside_a_mesh(comm):
    first, last = (lm.Layout(lm.Mesh({"x": 1}, ranks=[rank])) for rank in (0, 1))
    with pytest.raises(lm.LayoutError, match="on rank 1: local must be None on a rank that is outside the mesh of src"):
        comm.reshard(np.ones(2), (2,), first, last)
    with pytest.raises(lm.LayoutError, match="on rank 0: out must be None on a rank that is outside the mesh of dst"):
        comm.reshard(None if comm.rank else np.ones(2), (2,), first, last, dtype=float, out=np.ones(2))


def test_a_rank_outside_a_mesh_may_not_pass_a_shard(ranks):
    one_node(2).run(ranks, outside_a_mesh)


def bad_settings(comm):
    for expected, name, values in [
        ("Communicator on rank 1: timeout is -1", "timeout", (None, -1)),
        ("Communicator on rank 1: shared_memory must be", "shared_memory", (None, "yes")),
        ("Communicator on rank 1: bucket_mb has the key 'gather'", "bucket_mb", (1, {"gather": 1})),
        ("Communicator: message_bytes is 64 on rank 1 but None on rank 0", "message_bytes", (None, 64)),
    ]:
        with pytest.raises(lm.LayoutError, match=expected):
            make(one_node(2), **{name: values[comm.rank]})

    uneven = make(one_node(2), bucket_mb={"all_gather": 1 + comm.rank})
    uneven.all_reduce([np.ones(2)] * 2)
    with pytest.raises(lm.LayoutError, match=r"all_gather: buckets is 2\.0 on rank 1 but 1\.0"):
        uneven.all_gather([np.ones(2)] * 2)


def test_settings_are_checked_on_all_ranks(ranks):
    one_node(2).run(ranks, bad_settings)
