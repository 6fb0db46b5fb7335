from typing import Any, final

from mpi4py import MPI

LARGEST_MESSAGE: int
USUAL_MESSAGE: int
undelivered: set[Any]
FIRST_FREE_TAG: int
TICKET_TAG: int
abandoned: list[Any]

@final
class ReceiveQueue: ...

@final
class PointToPoint:
    timeout: float | None
    def __new__(
        cls, comm: MPI.Intracomm, timeout: float | None, message_bytes: int | None, ranks_of_node: int
    ) -> PointToPoint: ...
    @property
    def started(self) -> dict[Any, Any]: ...
    @property
    def queues(self) -> dict[tuple[int, int], ReceiveQueue]: ...
    def send(self, x: Any, dest: int, tag: int, async_op: bool) -> Any: ...
    def recv(self, source: int, tag: int, out: Any, async_op: bool) -> Any: ...
    def is_idle(self) -> bool: ...
    def close(self) -> None: ...
