"""One launch of six ranks plays every cluster that the tests need: any number of them, on any nodes, on either path."""

from functools import cache
from typing import NamedTuple
from unittest import mock

from tests.mpi.launch import load, locate

RANKS = 6


class Cluster(NamedTuple):
    nodes: tuple  # of each rank
    shared_memory: bool = True
    message_bytes: int | None = None

    @property
    def size(self):
        return len(self.nodes)

    def __str__(self):
        path = "window" if self.shared_memory else "messages"
        return f"{''.join(map(str, self.nodes))}-{path}{f'-{self.message_bytes}' if self.message_bytes else ''}"

    def run(self, ranks, function, *arguments):
        """Each rank's result of `function(comm, *arguments)`."""
        return ranks.call(enter, self, locate(function), arguments, on=self.size)


def one_node(size, shared_memory=True, message_bytes=None):
    return Cluster((0,) * size, shared_memory, message_bytes)


# A small message limit splits small arrays as the real one splits large ones.
CLUSTERS = [
    one_node(1),
    one_node(2),
    one_node(3),
    one_node(4),
    one_node(6),
    one_node(2, False),
    one_node(3, False, 4096),
    Cluster((0, 1, 0, 1)),
    Cluster((0, 0, 1, 0, 1), message_bytes=8192),
    Cluster((0, 1, 2, 3, 4)),
]
ALL_CLUSTERS = list(
    dict.fromkeys(
        CLUSTERS
        + [one_node(size, shared) for size in range(1, RANKS + 1) for shared in (True, False)]
        + [Cluster(nodes, shared) for nodes in [(0, 0, 1), (0, 0, 1, 1, 2, 2)] for shared in (True, False)]
        + [Cluster((0, 1)), Cluster((0, 1, 2, 3)), Cluster((0, 1, 2, 3, 4, 5)), one_node(4, False, 256)]
    )
)
# One of each path, for tests that are not about the algorithms.
PATHS = [one_node(3), one_node(3, False, 4096), Cluster((0, 1, 0, 1))]


def make(cluster, **settings):
    """A new communicator of the first ranks. The nodes are made up, but each one's ranks share a real window."""
    from mpi4py import MPI

    from layoutmath.mpi import Communicator
    from layoutmath.mpi.engine import window

    comm = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(range(cluster.size)))
    settings = {"shared_memory": cluster.shared_memory, "message_bytes": cluster.message_bytes, **settings}
    with mock.patch.object(window, "first_rank_of_node", lambda comm: cluster.nodes[comm.rank]):
        made = Communicator(comm, **settings)
    comm.Free()
    return made


@cache
def communicator(cluster):
    from layoutmath.mpi.engine import window

    comm = make(cluster)
    with mock.patch.object(window, "TOTAL_BYTES", 1 << 30):
        comm.barrier()
    window._shares.clear()  # these last for the whole run, and must not use up the room of the tests' own
    assert comm.nodes == cluster.nodes
    assert comm.shared_memory == (cluster.shared_memory and len(set(cluster.nodes)) < cluster.size)
    return comm


def enter(cluster, location, arguments):
    return load(*location)(communicator(cluster), *arguments)
