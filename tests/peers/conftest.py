import os
import socket
from datetime import timedelta

import pytest

from tests.mpi.launch import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Four ranks for all tests, since each takes seconds to import torch."""
    with Ranks(4) as launched:
        yield launched


@pytest.fixture(scope="session")
def run(ranks, tmp_path_factory):
    """Call a function on the four ranks, once they are also a job of torch's over gloo."""

    def call(function, *arguments):
        if not all(ranks.call(has_joined_gloo)):  # as after a failure, which starts new ranks
            ranks.call(join_gloo, str(tmp_path_factory.mktemp("gloo") / "store"))
        return ranks.call(function, *arguments)

    return call


def has_joined_gloo():
    import torch.distributed as dist

    return dist.is_initialized()


def join_gloo(path):
    import torch
    from mpi4py import MPI

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    torch.set_num_threads(1)
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    store = torch.distributed.FileStore(path, size)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
