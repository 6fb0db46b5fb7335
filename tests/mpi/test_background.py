"""`async_op=True` on the collectives."""

import gc
import threading
import time
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import layoutmath as lm
from tests.mpi.clusters import one_node
from tests.mpi.samples import assert_same


def every_call(comm):
    mesh, x = lm.Mesh({"x": comm.size}), np.arange(12_000.0).reshape(-1, 12) + comm.rank
    shape, rows, columns = (1000 * comm.size, 12), lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x"))
    calls = [
        (comm.all_reduce, [x, x]),
        (comm.reduce, x),
        (comm.reduce_scatter, x.T),
        (comm.broadcast, x),
        (comm.gather, x),
        (comm.all_gather, x),
        (comm.scatter, x.T),
        (comm.all_to_all, [x] * comm.size),
        (comm.barrier,),
        (comm.reshard, x, shape, rows, columns),
        (comm.prepare(shape, x.dtype, rows, columns), x),
    ]
    handles = [function(*arguments, async_op=True) for function, *arguments in calls]
    expected = [function(*arguments) for function, *arguments in calls]  # these take their turn after the others
    assert all(handle.test() for handle in handles)
    assert_same([handle.wait() for handle in reversed(handles)], expected[::-1])


def test_calls_in_flight_give_what_blocking_ones_do(ranks, path):
    path.run(ranks, every_call)


def without_waiting(comm):
    """The result appears while the caller neither waits nor calls MPI, and holds on to none of the inputs."""
    out, arrays = np.zeros(30_000), [np.ones(30_000)]
    alive = weakref.ref(arrays[0])
    handle = comm.all_reduce(arrays, out=[out], async_op=True)
    arrays.clear()
    deadline = time.monotonic() + 60
    while not (out == comm.size).all():
        assert time.monotonic() < deadline
    handle.wait()
    comm.barrier()
    while alive() is not None:
        assert time.monotonic() < deadline


def test_a_call_progresses_while_the_caller_computes(ranks, path):
    path.run(ranks, without_waiting)


def reusing_containers(comm):
    go, one = threading.Event(), np.ones(2)
    state, nested, counts = OrderedDict(w=one), [[one], [one]], np.array([2, 0])
    comm._engine.submit(go.wait)
    handles = [
        comm.all_reduce(state, async_op=True),
        comm.all_to_all(nested, async_op=True),
        comm.reduce_scatter(one, counts=counts, async_op=True),
        comm.scatter(one, counts=counts, async_op=True),
    ]
    state["w"] = nested[0][0] = nested[1][0] = np.zeros(2)
    counts[:] = 1
    go.set()
    share = one[: 2 - 2 * comm.rank]
    assert_same([handle.wait() for handle in handles], [{"w": 2 * one}, [[one], [one]], 2 * share, share])


def test_lists_dicts_and_counts_may_be_reused_at_once(ranks):
    one_node(2).run(ranks, reusing_containers)


def failing(comm):
    bad = comm.all_reduce("text" if comm.rank else np.ones(1), async_op=True)
    good = comm.all_reduce(np.ones(1), async_op=True)
    assert good.wait() == 2
    with pytest.raises(lm.LayoutError, match="all_reduce on rank 1: x must be a NumPy array"):
        bad.wait()
    with pytest.warns(RuntimeWarning, match="nobody waited for a call that failed: all_reduce: x must be"):
        comm.all_reduce("text", async_op=True)
        comm.barrier()
        time.sleep(0.05)
        gc.collect()


def test_errors_surface_at_wait(ranks):
    one_node(2).run(ranks, failing)


def two_threads(comm):
    from mpi4py import MPI

    if comm.rank == 1:
        MPI.COMM_WORLD.recv(source=0)
        comm.barrier()
        return
    thread = threading.Thread(target=comm.barrier)
    thread.start()
    with pytest.raises(lm.LayoutError, match="another thread is using this communicator"):
        while True:
            comm._engine.begin("all_reduce")
    with pytest.raises(lm.LayoutError, match="free: a collective is still waiting"):
        comm.free()
    MPI.COMM_WORLD.send(None, 1)
    thread.join()


def test_two_threads_cannot_mix_their_calls(ranks):
    one_node(2).run(ranks, two_threads)
