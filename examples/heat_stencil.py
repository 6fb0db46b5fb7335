"""Heat spreading through a periodic 3-D box that is cut over a grid of ranks, by a stencil of 27 points.

    mpiexec -n 4 python examples/heat_stencil.py [NX NY NZ]

Each shard is framed by ghost cells. A plan from that layout to itself refreshes them, edges and corners included.
"""

import sys

import numpy as np
from mpi4py import MPI

import layoutmath as lm
from layoutmath.mpi import Communicator

OWNED = np.s_[1:-1, 1:-1, 1:-1]


def diffuse(comm, field, steps):
    """Replace each cell by the mean of the 27 around it, `steps` times. Returns the whole field on rank 0."""
    grid = lm.Mesh(dict(zip("xyz", MPI.Compute_dims(comm.size, 3), strict=True)))
    framed = lm.Layout(grid, [lm.Cut(axis, halo=1, periodic=True) for axis in "xyz"], uneven="balanced")
    refresh = comm.prepare(field.shape, field.dtype, framed, framed)
    local = framed.shard(field, comm.rank)
    nx, ny, nz = local[OWNED].shape
    for _ in range(steps):
        local[OWNED] = sum(local[i : i + nx, j : j + ny, k : k + nz] for i, j, k in np.ndindex(3, 3, 3)) / 27
        refresh(local, out=local)  # in place, only the ghost cells move
    return comm.gather_whole(local, field.shape, framed, root=0)


def main(comm, shape):
    spark = np.zeros(shape)
    spark[0, 0, 0] = 1
    field = diffuse(comm, spark, steps=10)
    if comm.rank == 0:
        print(f"on {comm.size} ranks, the heat sums to {field.sum():.6f}; the far corner has {field[-1, -1, -1]:.6f}")


if __name__ == "__main__":
    main(Communicator(), tuple(map(int, sys.argv[1:])) or (31, 17, 23))
