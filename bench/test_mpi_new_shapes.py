"""Calls whose sizes never repeat, as an expert router's and a packed batch's do not. Both sides make new results."""

import time

import numpy as np
import pytest

from bench.ranks import KB, RUNS, Median
from bench.test_mpi import communicators, rows_and_columns
from tests.mpi.launch import mpi_name, run_function

pytest.importorskip("mpi4py")

ELEMENTS = 256 * KB // 4
CALLS = 300  # in a run


def race_on_new_cases(candidates, cases, data):
    """Each candidate sees each case once, so there is no best round to take: a run's time is its median call's."""
    from mpi4py import MPI

    world, fresh, times = MPI.COMM_WORLD, data.copy(), np.empty((len(candidates), len(cases)))
    for number, case in enumerate(cases):
        results = []
        for index, candidate in enumerate(candidates):
            np.copyto(data, fresh)
            world.Barrier()
            began = time.perf_counter()
            results.append(candidate(*case))
            times[index, number] = time.perf_counter() - began
        assert np.array_equal(*(np.concatenate(x) if isinstance(x, list) else x for x in results))
    world.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return [Median(np.median(row.reshape(RUNS, -1), axis=1).tolist()) for row in times]


def time_ragged_all_to_all():
    comm, world, MPI = communicators()
    rng = np.random.default_rng(comm.rank)
    data = rng.random(ELEMENTS, np.float32)
    cuts = (ELEMENTS // 2 + rng.permutation(RUNS * CALLS) - RUNS * CALLS // 2).tolist()
    cases = [([data[:cut], data[cut:]], np.array([cut, ELEMENTS - cut])) for cut in cuts]

    def by_hand(_, counts):
        coming = np.empty_like(counts)
        world.Alltoall(counts, coming)
        coming = coming.tolist()
        out = np.empty(sum(coming), np.float32)
        world.Alltoallv([data, counts.tolist(), MPI.FLOAT], [out, coming, MPI.FLOAT])
        return out

    return race_on_new_cases([lambda pieces, _: comm.all_to_all(pieces), by_hand], cases, data)


def test_ragged_all_to_all(report):
    times, work = run_function(2, time_ragged_all_to_all)[0], "ragged all_to_all, 256 KB, new counts on every call"
    report(work, *times, beside=f"{mpi_name()} Alltoall and Alltoallv", at_most=1)


def time_reshard_of_new_shapes():
    comm, world, MPI = communicators()
    rows, columns = rows_and_columns()
    halves = [(height, width) for height in range(64, 256) for width in range(64, 256)]
    halves = sorted(halves, key=lambda half: abs(4 * half[0] * half[1] - ELEMENTS))[: RUNS * CALLS]
    data = np.random.default_rng(comm.rank).random(ELEMENTS, np.float32)
    shuffled = np.random.default_rng(0).permutation(halves).tolist()
    cases = [(data[: 2 * height * width].reshape(height, -1), height, width) for height, width in shuffled]

    def ours(local, height, width):
        return comm.reshard(local, (2 * height, 2 * width), rows, columns)

    def by_hand(local, height, width):
        out = np.empty((2 * height, width), np.float32)
        sent = [MPI.FLOAT.Create_subarray(local.shape, (height, width), (0, r * width)).Commit() for r in range(2)]
        received = [MPI.FLOAT.Create_subarray(out.shape, (height, width), (r * height, 0)).Commit() for r in range(2)]
        world.Alltoallw([local, [1, 1], [0, 0], sent], [out, [1, 1], [0, 0], received])
        for datatype in sent + received:
            datatype.Free()
        return out

    return race_on_new_cases([ours, by_hand], cases, data)


def test_reshard_of_new_shapes(report):
    times, work = run_function(2, time_reshard_of_new_shapes)[0], "reshard, 256 KB, a new shape on every call"
    report(work, *times, beside=f"{mpi_name()} Alltoallw, with its datatypes", at_most=1)
