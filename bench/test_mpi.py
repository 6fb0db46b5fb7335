"""Resharding and collectives on two ranks, with the default checks, beside mpi4py on this environment's MPI."""

import resource
import sys

import ml_dtypes
import numpy as np
import pytest

import layoutmath as lm
from bench.ranks import KB, MB, SIZES, race, rewritten, square
from tests.mpi.launch import Ranks, mpi_name, run_function

pytest.importorskip("mpi4py")

ALL_SIZES = {"64 B": 64, "64 KB": 64 * KB, **SIZES}


@pytest.fixture(scope="module")
def timed():
    with Ranks(2) as ranks:
        yield lambda function, *arguments: ranks.call(function, *arguments)[0]


def communicators(**settings):
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    return Communicator(**settings), MPI.COMM_WORLD, MPI


def rows_and_columns():
    mesh = lm.Mesh({"tp": 2})
    return lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp"))


def time_reshard(shape, shared_memory):
    comm, world, MPI = communicators(shared_memory=shared_memory)
    height, width = shape[0] // 2, shape[1] // 2
    local, refresh = rewritten(height * shape[1] * 4)
    local = local.reshape(height, -1)
    out, theirs = np.empty((2, shape[0], width), np.float32)
    move = comm.prepare(shape, np.float32, *rows_and_columns())
    sent = [MPI.FLOAT.Create_subarray(local.shape, (height, width), (0, r * width)).Commit() for r in range(2)]
    received = [MPI.FLOAT.Create_subarray(out.shape, (height, width), (r * height, 0)).Commit() for r in range(2)]
    send, receive, flat = [local, [1, 1], [0, 0], sent], [theirs, [1, 1], [0, 0], received], local.reshape(out.shape)
    candidates = {
        "memcpy": lambda: np.copyto(out, flat),
        "ours": lambda: move(local, out=out),
        "Alltoallw": lambda: world.Alltoallw(send, receive),
    }
    times = race(candidates, local.nbytes, refresh)
    assert (out == theirs).all()
    return times


@pytest.mark.parametrize(("size", "target"), [("4 KB", 1.2), ("1 MB", 2), ("64 MB", 1.5)])
def test_prepared_reshard(timed, report, size, target):
    times, work = timed(time_reshard, square(SIZES[size]), True), f"prepared reshard, rows to columns, {size}"
    report(work, times["ours"], times["Alltoallw"], beside=f"{mpi_name()} Alltoallw", faster=target)
    if size == "64 MB":
        report(f"{work}, on {mpi_name()}", times["ours"], times["memcpy"], beside="memcpy", at_most=1.3)


def test_prepared_reshard_of_thin_runs(timed, report):
    times, work = timed(time_reshard, (2 * MB, 8), True), "prepared reshard, 16-byte runs, 64 MB"
    report(work, times["ours"], times["Alltoallw"], beside=f"{mpi_name()} Alltoallw", faster=1.5)


@pytest.mark.parametrize("size", ["1 MB", "64 MB"])
def test_prepared_reshard_by_messages(timed, report, size):
    times, work = timed(time_reshard, square(SIZES[size]), False), f"prepared reshard without the window, {size}"
    report(work, times["ours"], times["Alltoallw"], beside=f"{mpi_name()} Alltoallw")
    if size == "64 MB":
        report(f"{work}, on {mpi_name()}", times["ours"], times["memcpy"], beside="memcpy", at_most=1.7)


def time_transposing_reshard(shape):
    """From the rows of a matrix to the rows of its transpose."""
    comm, _, _ = communicators()
    rows, whole = rows_and_columns()[0], np.random.default_rng(0).random(shape, np.float32)
    local, expected = rows.shard(whole, comm.rank).copy(), rows.shard(whole.T, comm.rank)
    out, move = np.empty(expected.shape, np.float32), comm.prepare(shape, np.float32, rows, rows, axes=(1, 0))
    candidates = {"memcpy": lambda: np.copyto(out, local.reshape(out.shape)), "ours": lambda: move(local, out=out)}
    times = race(candidates, local.nbytes)
    assert (out == expected).all()
    return times


def test_transposing_reshard(timed, report):
    times, work = timed(time_transposing_reshard, square(64 * MB)), f"transposing reshard, 64 MB, on {mpi_name()}"
    report(work, times["ours"], times["memcpy"], beside="memcpy", at_most=1.4)


def time_all_reduce(nbytes, dtype):
    comm, world, MPI = communicators()
    x, refresh = rewritten(nbytes, dtype)

    def by_casting():
        wide = x.astype(np.float32)
        world.Allreduce(MPI.IN_PLACE, wide)
        x[...] = wide

    peer = (lambda: world.Allreduce(MPI.IN_PLACE, x)) if dtype == np.float32 else by_casting
    return race({"ours": lambda: comm.all_reduce(x, out=x), "peer": peer}, nbytes, refresh)


@pytest.mark.parametrize(("size", "target"), [("64 B", 1), ("4 KB", 2), ("64 KB", 1), ("1 MB", 1.6), ("64 MB", 2)])
def test_all_reduce(timed, report, size, target):
    times = timed(time_all_reduce, ALL_SIZES[size], np.float32)
    report(f"float32 all_reduce, {size}", *times.values(), beside=f"{mpi_name()} Allreduce in place", faster=target)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_all_reduce_of_16_bit_floats(timed, report, dtype):
    times, beside = timed(time_all_reduce, MB, dtype), f"astype, {mpi_name()} Allreduce and back"
    report(f"{dtype.__name__} all_reduce, 1 MB", *times.values(), beside=beside, faster=15)


def time_many_arrays():
    from layoutmath.mpi import Parameters

    comm, world, MPI = communicators()
    arrays, parameters = [np.zeros(KB // 4, np.float32) for _ in range(150)], Parameters(comm)
    for index, array in enumerate(arrays):
        parameters.add(f"layer{index}", np.zeros_like(array), gradient=array)

    def one_by_one():
        for array in arrays:
            world.Allreduce(MPI.IN_PLACE, array)

    def refresh():
        for array in arrays:
            array.fill(1)

    candidates = {"fused": lambda: comm.all_reduce(arrays, out=arrays), "registered": parameters.average_gradients}
    return race({**candidates, "one by one": one_by_one}, 150 * KB, refresh)


def test_many_small_arrays(timed, report):
    times, beside = timed(time_many_arrays), f"one {mpi_name()} Allreduce each"
    report("all_reduce of a list of 150 arrays of 1 KB", times["fused"], times["one by one"], beside=beside, faster=5)
    report("150 registered arrays of 1 KB", times["registered"], times["one by one"], beside=beside, faster=10)


def time_collective(name, nbytes):
    """The peer is MPI's own call on buffers of known sizes, with no checks. Both write to existing arrays."""
    comm, world, _ = communicators()
    x, refresh = rewritten(nbytes)
    out, double, first = np.zeros_like(x), np.zeros(2 * x.size, x.dtype), comm.rank == 0
    half, pieces, places = out[: x.size // 2], np.split(x, 2), np.split(out, 2)
    ours, peer = {
        "broadcast": (lambda: comm.broadcast(x, out=x), lambda: world.Bcast(x)),
        "gather": (lambda: comm.gather(x, axis=0, out=double), lambda: world.Gather(x, double)),
        "all_gather": (lambda: comm.all_gather(x, axis=0, out=double), lambda: world.Allgather(x, double)),
        "scatter": (lambda: comm.scatter(x, out=half), lambda: world.Scatter(x, half)),
        "all_to_all": (lambda: comm.all_to_all(pieces, out=places), lambda: world.Alltoall(x, out)),
        "reduce": (lambda: comm.reduce(x, out=out), lambda: world.Reduce(x, out)),
        "reduce_scatter": (lambda: comm.reduce_scatter(x, out=half), lambda: world.Reduce_scatter_block(x, half)),
        "send and recv": (
            lambda: comm.send(x, 1) if first else comm.recv(0, out=out),
            lambda: world.Send(x, 1) if first else world.Recv(out, 0),
        ),
    }[name]
    return race({"ours": ours, "peer": peer}, nbytes, refresh, seconds=0.25)


@pytest.mark.parametrize("size", ["64 B", "64 KB", "1 MB", "64 MB"])
@pytest.mark.parametrize(
    "name", ["broadcast", "gather", "all_gather", "scatter", "all_to_all", "reduce", "reduce_scatter"]
)
def test_collective(timed, report, name, size):
    times = timed(time_collective, name, ALL_SIZES[size])
    report(f"{name}, {size}", *times.values(), beside=f"mpi4py on {mpi_name()}", at_most=1)


@pytest.mark.parametrize("size", ["1 MB", "64 MB"])
def test_send_and_recv(timed, report, size):
    times = timed(time_collective, "send and recv", SIZES[size])
    report(f"send and recv, {size}", *times.values(), beside=f"mpi4py on {mpi_name()}", at_most=1.05)


def extra_memory(name, shared_memory):
    """How far one call on 256 MB, window and all, raises the peak above its input and output."""
    comm, _, _ = communicators(shared_memory=shared_memory)
    local, out = np.ones((4096, 16384), np.float32), np.ones((8192, 8192), np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if name == "reshard":
        comm.reshard(local, (8192, 16384), *rows_and_columns(), out=out)
    else:
        comm.all_reduce([local, out[:, ::2]], out=[local, out[:, ::2]])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else KB)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize(("name", "limit"), [("reshard", 16), ("all_reduce", 64)])
def test_extra_memory(report, name, limit, shared_memory):
    extra = max(run_function(2, extra_memory, name, shared_memory))
    work = f"extra memory of {name} on 256 MB a rank, {'with' if shared_memory else 'without'} the window"
    report(f"{work}, on {mpi_name()}", extra, limit * MB, beside=f"{limit} MiB", at_most=1, unit="bytes")
