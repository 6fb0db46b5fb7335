"""A 3-D FFT of a field that is spread over a grid of ranks, for any sizes.

    mpiexec -n 4 python examples/pencil_fft.py [NX NY NZ]

A rank can only transform along a dim that it holds whole: its shard is a bundle of "pencils" along that dim. So the
field is transformed along z, moved to y-pencils, transformed, moved to x-pencils, and transformed once more.
"""

import sys

import numpy as np
from mpi4py import MPI

import layoutmath as lm
from layoutmath.mpi import Communicator


class PencilFFT:
    """Plans the moves once. A call takes this rank's shard under `src`, and returns the spectrum's under `dst`."""

    def __init__(self, comm, shape):
        grid = lm.Mesh(dict(zip("pq", MPI.Compute_dims(comm.size, 2), strict=True)))
        # Each move changes the place of one axis, so data stays within a row or a column of the grid.
        along_x = lm.Layout(grid, (None, "p", "q"), uneven="balanced")
        along_y = lm.Layout(grid, ("p", None, "q"), uneven="balanced")
        along_z = lm.Layout(grid, ("p", "q", None), uneven="balanced")
        self.src, self.dst = along_z, along_x
        self.z_to_y = comm.prepare(shape, np.complex128, along_z, along_y)
        self.y_to_x = comm.prepare(shape, np.complex128, along_y, along_x)

    def __call__(self, local):
        local = self.z_to_y(np.fft.fft(local, axis=2))
        local = self.y_to_x(np.fft.fft(local, axis=1))
        return np.fft.fft(local, axis=0)


def main(comm, shape):
    fft = PencilFFT(comm, shape)
    x, y, z = np.ogrid[fft.src.slices(shape, comm.rank)]  # each rank makes only its own part of the field
    field = np.exp(2j * np.pi * (1 * x / shape[0] + 2 * y / shape[1] + 3 * z / shape[2]))
    spectrum = comm.gather_whole(fft(field), shape, fft.dst, root=0)
    if comm.rank == 0:
        peak = np.unravel_index(np.abs(spectrum).argmax(), shape)
        print(f"a wave in a field of {shape} on {comm.size} ranks has its peak at {tuple(map(int, peak))}")


if __name__ == "__main__":
    main(Communicator(), tuple(map(int, sys.argv[1:])) or (31, 17, 23))
