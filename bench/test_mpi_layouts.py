"""Halo exchanges and reducing moves on two ranks, beside what one would write by hand."""

import tracemalloc

import numpy as np
import pytest

import layoutmath as lm
from bench.ranks import KB, race
from bench.test_mpi import communicators
from tests.mpi.launch import Ranks, mpi_name

SIDE = 4096


def timed(function, *arguments):
    with Ranks(2) as ranks:
        return ranks.call(function, *arguments)[0]


def time_halo_exchange(dim):
    """A periodic field, cut on one dim. By hand, each side is one Sendrecv with a committed datatype."""
    comm, world, MPI = communicators()
    framed = lm.Layout(lm.Mesh({"p": 2}), [*[None] * dim, lm.Cut("p", halo=1, periodic=True)])
    expected = framed.shard(np.random.default_rng(0).random((SIDE, SIDE)), comm.rank)
    ours, theirs = expected.copy(), expected.copy()
    for local in (ours, theirs):
        local.swapaxes(0, dim)[[0, -1]] = 0
    exchange, other, last = comm.prepare((SIDE, SIDE), float, framed, framed), 1 - comm.rank, ours.shape[dim] - 1

    def line(index):
        shape, start = ((1, SIDE), (index, 0)) if dim == 0 else ((SIDE, 1), (0, index))
        return [theirs, 1, MPI.DOUBLE.Create_subarray(theirs.shape, shape, start).Commit()]

    def row(index):
        return theirs[index]

    first_owned, last_owned, before, after = map(line if dim else row, (1, last - 1, 0, last))

    def by_hand():
        world.Sendrecv(first_owned, other, 0, after, other, 0)
        world.Sendrecv(last_owned, other, 1, before, other, 1)

    times = race({"ours": lambda: exchange(ours, out=ours), "peer": by_hand}, 32 * KB)
    assert np.array_equal(ours, expected) and np.array_equal(theirs, expected)
    tracemalloc.start()
    exchange(ours, out=ours)
    times["allocated"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return times


@pytest.mark.parametrize("cut", ["rows", "columns"])
def test_halo_exchange(report, cut):
    times = timed(time_halo_exchange, ["rows", "columns"].index(cut))
    assert times["allocated"] < 64 * KB, "the block was copied"
    work = f"prepared halo exchange of {SIDE} x {SIDE}, in place, cut by {cut}"
    report(work, times["ours"], times["peer"], beside=f"{mpi_name()} Sendrecv", at_most=1)


def time_reducing_move(shape):
    comm, world, MPI = communicators()
    mesh, names = lm.Mesh({"dp": 2}), [f"layers.{i}.weight" for i in range(300)]
    src, dst = dict.fromkeys(names, lm.Layout(mesh, partial="dp")), dict.fromkeys(names, lm.Layout(mesh, ("dp",)))
    move = comm.prepare_model(dict.fromkeys(names, shape), "float32", src, dst)
    gradients = {name: np.full(shape, comm.rank + 1, np.float32) for name in names}
    flat = np.concatenate([gradient.ravel() for gradient in gradients.values()])
    out, share = {name: np.empty_like(x) for name, x in move(gradients).items()}, np.empty_like(flat[::2])
    candidates = {
        "ours": lambda: move(gradients, out=out),
        "flat": lambda: comm.reduce_scatter(flat, out=share),
        "mpi": lambda: world.Reduce_scatter_block(flat, share, MPI.SUM),
    }
    times = race(candidates, flat.nbytes)
    assert all((x == 3).all() for x in (*out.values(), share))
    return times


@pytest.mark.parametrize(("size", "shape"), [("16 KB", (64, 64)), ("256 KB", (256, 256))])
def test_reducing_move(report, size, shape):
    times, work = timed(time_reducing_move, shape), f"a reducing move of 300 tensors of {size}"
    report(f"{work}, on {mpi_name()}", times["ours"], times["flat"], beside="our flat `reduce_scatter`", at_most=1.3)
    report(work, times["ours"], times["mpi"], beside=f"{mpi_name()} Reduce_scatter_block", at_most=1.3)
