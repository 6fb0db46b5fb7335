"""Hold every collective to NumPy on arrays of argv[1] rows. Rank 0 then prints, as JSON, where the job ran."""

import json
import socket
import sys

import ml_dtypes
import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

import layoutmath as lm
from layoutmath.mpi import Communicator

comm = Communicator()
rank, size = comm.rank, comm.size
shape = int(sys.argv[1]), 256
terms = np.random.default_rng(0).integers(-20, 20, (size, *shape)).astype(np.float32)  # their sums are exact
mine, total = terms[rank], terms.sum(0)

assert_array_equal(comm.all_reduce(mine), total)
assert_array_equal(comm.all_reduce(mine, op="max", async_op=True).wait(), terms.max(0))
assert_array_equal(comm.all_reduce({"half": mine.astype(ml_dtypes.bfloat16)})["half"].astype(np.float32), total)
assert_array_equal(comm.reduce(mine, root=size - 1), total if rank == size - 1 else None)
assert_array_equal(comm.reduce_scatter(mine, axis=1), np.split(total, size, 1)[rank])
assert_array_equal(comm.broadcast(mine, root=size - 1), terms[-1])
assert_array_equal(comm.all_gather(mine), terms)
assert_array_equal(comm.gather(mine, root=1), terms if rank == 1 else None)
assert_array_equal(comm.scatter(list(terms), root=1), mine)
assert_array_equal(comm.all_to_all([mine + other for other in range(size)]), terms + rank)
coming = comm.recv((rank - 1) % size, async_op=True)
comm.send(mine, (rank + 1) % size)
assert_array_equal(coming.wait(), terms[rank - 1])

mesh = lm.Mesh({"tp": size})
rows, columns = lm.Layout(mesh, ("tp",), uneven="balanced"), lm.Layout(mesh, (None, "tp"))
block, strip = np.array_split(total, size)[rank], np.split(total, size, 1)[rank]
assert_array_equal(comm.reshard(block, shape, rows, columns), strip)
assert_array_equal(comm.reshard(mine, shape, lm.Layout(mesh), rows, reduce="sum"), block)
pairs = comm.along(lm.Mesh({"far": 2, "near": size // 2}), "far")
assert_array_equal(pairs.all_reduce(mine), terms[rank % (size // 2) :: size // 2].sum(0))

try:
    comm.all_reduce(mine[: 1 + (rank == size - 1)])
except lm.LayoutError:
    comm.barrier()
else:
    raise AssertionError("ranks with different shapes were not refused")

hosts = MPI.COMM_WORLD.gather(socket.gethostname())
if rank == 0:
    place = {"hosts": hosts, "nodes": comm.nodes, "window": comm.shared_memory, "mpi": MPI.get_vendor()[0]}
    print("ran on", json.dumps(place))
