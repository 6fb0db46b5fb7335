"""Two ranks in network namespaces of their own, over TCP, beside the same MPI's own calls. It takes Linux and root."""

import json

import numpy as np
import pytest

from bench.ranks import SIZES, Median, square
from bench.test_mpi import communicators, time_all_reduce, time_reshard
from tests.mpi.launch import mpi_name
from tests.release.hosts import connected_hosts

pytest.importorskip("mpi4py")


def print_times():
    """The main program of the ranks."""
    comm, _, _ = communicators()
    assert comm.nodes == (0, 1)
    rows = []
    for size in ("1 MB", "64 MB"):
        times = time_reshard(square(SIZES[size]), True)
        rows.append([f"prepared reshard over TCP, {size}", "Alltoallw", times["ours"].runs, times["Alltoallw"].runs])
        times = time_all_reduce(SIZES[size], np.float32)
        rows.append([f"float32 all_reduce over TCP, {size}", "Allreduce", times["ours"].runs, times["peer"].runs])
    if comm.rank == 0:
        print(f"times: {json.dumps(rows)}")


def test_over_tcp(report, tmp_path):
    with connected_hosts(tmp_path) as hosts:
        program = "from bench.test_mpi_network import print_times; print_times()"
        printed = hosts.python("-c", program, slots={"alpha": 1, "beta": 1}).stdout
        assert hosts.received()["beta"] > SIZES["64 MB"], "the data did not cross the link"
    for work, call, ours, peer in json.loads(printed.partition("times: ")[2].splitlines()[0]):
        report(work, Median(ours), Median(peer), beside=f"{mpi_name()} {call}", at_most=1.05)
