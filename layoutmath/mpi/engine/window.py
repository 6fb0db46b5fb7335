"""Find the nodes, and give the ranks of each a window of shared memory, or else give none to any.

On Linux the window is an anonymous file, which the node's other ranks open through /proc. It does not count against
/dev/shm, and it cannot outlive the job. Elsewhere it is a temporary file that is unlinked as soon as all have it.
MPI's own shared windows are no use here: where memory is short, they end in SIGBUS or in a hang.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from layoutmath.errors import LayoutError
from layoutmath.mpi.engine.steps import Topology
from layoutmath.mpi.engine.transport import Transport, share_bytes
from layoutmath.mpi.engine.waiting import wait_for

TOTAL_BYTES = 32 << 20  # that one rank adds to all its windows together
_OFFER = np.dtype([("path", "S240"), ("device", "u8"), ("inode", "u8")])
_shares: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()


def wanted_by_default() -> bool:
    setting = os.environ.get("LAYOUTMATH_SHARED_MEMORY", "").strip() or "1"
    if setting not in ("0", "1"):
        raise LayoutError(f"LAYOUTMATH_SHARED_MEMORY is {setting!r:.80}, but must be 0 or 1")
    return setting == "1"


def first_rank_of_node(comm: MPI.Intracomm) -> int:
    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    first = np.array(comm.rank)
    node.Bcast(first)
    node.Free()
    return int(first)


def connect(
    comm: MPI.Intracomm, topology: Topology, wanted: bool, timeout: float | None, name: str
) -> tuple[Topology, Transport]:
    """The groups of ranks that share a window, and this rank's transport. `name` is the call that needs them."""
    if wanted and len(topology.nodes) < topology.size:
        usable, window = _open(comm, topology.nodes[topology.node_of[comm.rank]], timeout, name)
        if usable:
            return topology, Transport(comm, topology, window, timeout)
    apart = Topology(range(topology.size))
    return apart, Transport(comm, apart, None, timeout)


def _open(
    comm: MPI.Intracomm, members: tuple[int, ...], timeout: float | None, name: str
) -> tuple[bool, mmap.mmap | None]:
    """Whether all ranks that need a window have one, and this rank's."""
    share, alone, window = share_bytes(len(members)), len(members) == 1, None
    offer, offers = np.zeros(1, _OFFER), np.zeros(comm.size, _OFFER)
    waiting = f"{name} on rank {comm.rank}", "the other ranks to make their first call"
    with ExitStack() as files:
        if comm.rank == members[0] and share and not alone:
            with suppress(OSError):
                descriptor, path = files.enter_context(_create())
                os.ftruncate(descriptor, share * len(members))
                status = os.fstat(descriptor)
                offer[0] = os.fsencode(path), status.st_dev, status.st_ino
        wait_for(comm.Iallgather(offer.view(np.uint8), offers.view(np.uint8)), timeout, *waiting)
        if not alone and sum(_shares.values()) + share <= TOTAL_BYTES:
            with suppress(OSError):
                window = _attach(offers[members[0]].item(), share, members.index(comm.rank), len(members))
                _shares[window] = share
        usable = np.array(alone or window is not None, np.intc)
        wait_for(comm.Iallreduce(MPI.IN_PLACE, usable, MPI.MIN), timeout, *waiting)
    return bool(usable), window


@contextmanager
def _create() -> Iterator[tuple[int, str]]:
    """An empty file, and a path by which this user's other processes can open it while the context lasts."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("layoutmath"), "rb") as anonymous:
            yield anonymous.fileno(), f"/proc/{os.getpid()}/fd/{anonymous.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(prefix="layoutmath-") as named:
            yield named.fileno(), named.name


def _attach(offer: tuple[bytes, int, int], share: int, place: int, count: int) -> mmap.mmap:
    path, device, inode = offer
    status = os.stat(path)
    if (status.st_dev, status.st_ino, status.st_size) != (device, inode, share * count):
        raise FileNotFoundError(path)  # in another container, the same path is another file
    with open(path, "r+b", buffering=0) as file:
        # Each rank claims its own share now: so a shortage is an error and not a SIGBUS, and the pages are near it.
        file.seek(place * share)
        if file.write(bytes(share)) != share:
            raise OSError("no room for the window")
        return mmap.mmap(file.fileno(), share * count)
