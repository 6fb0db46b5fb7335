from mmap import mmap
from typing import final

from mpi4py import MPI

from layoutmath.mpi.engine.steps import Topology

GROUP_TAG: int
NOTICE_TAG: int
TICKET_TAG: int
FIRST_FREE_TAG: int

def fetch_message(comm: MPI.Intracomm, source: int, tag: int, status: MPI.Status) -> bytes | None: ...
def share_bytes(ranks: int) -> int: ...

@final
class Transport:
    timeout: float | None
    def __new__(
        cls, comm: MPI.Intracomm, topology: Topology, window: mmap | None, timeout: float | None
    ) -> Transport: ...
    @property
    def requests(self) -> dict[int, MPI.Request]: ...
