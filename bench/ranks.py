"""Timing on two MPI ranks. The functions here run on the ranks."""

import statistics
import time

import numpy as np

KB, MB = 1 << 10, 1 << 20
SIZES = {"4 KB": 4 * KB, "1 MB": MB, "64 MB": 64 * MB}
RUNS = 5


class Median(float):
    """The median of several `runs`, which it keeps, so that a report can show their spread."""

    def __new__(cls, runs):
        median = super().__new__(cls, statistics.median(runs))
        median.runs = list(runs)
        return median

    def __reduce__(self):
        return Median, (self.runs,)


def race(candidates, nbytes, refresh=None, seconds=0.5):
    """Each candidate's seconds per call: the `Median` of several runs, which last about `seconds` in all."""
    runs = [_run(candidates.values(), nbytes, refresh, seconds / RUNS) for _ in range(RUNS)]
    return dict(zip(candidates, map(Median, zip(*runs, strict=True)), strict=True))


def _run(candidates, nbytes, refresh, seconds):
    """The best round of each candidate, on the slower rank, with the candidates taking turns.

    Small calls are timed a hundred at a time. Larger ones are timed singly, each after `refresh()` has rewritten the
    input, so that no core finds the other's data in its own cache.
    """
    from mpi4py import MPI

    world, calls = MPI.COMM_WORLD, 100 if nbytes < 64 * KB else 1
    best, rounds, start = np.full(len(candidates), np.inf), 0, time.perf_counter()
    while world.allreduce(rounds < 2 or time.perf_counter() - start < seconds, MPI.LOR):
        times = np.empty(len(candidates))
        for index, candidate in enumerate(candidates):
            if refresh:
                refresh()
            world.Barrier()
            began = time.perf_counter()
            for _ in range(calls):
                candidate()
            times[index] = (time.perf_counter() - began) / calls
        world.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
        best, rounds = np.minimum(best, times), rounds + 1
    return best.tolist()


def rewritten(nbytes, dtype=np.float32):
    """An array of small random numbers, and the function that writes them into it again."""
    array = np.random.default_rng(0).random(nbytes // np.dtype(dtype).itemsize, np.float32).astype(dtype)
    fresh = array.copy()
    return array, lambda: np.copyto(array, fresh)


def square(nbytes):
    """The shape of a float32 matrix of so many bytes."""
    return (round((nbytes // 4) ** 0.5),) * 2
