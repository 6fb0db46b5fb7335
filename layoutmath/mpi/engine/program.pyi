from collections.abc import Iterable
from typing import final

from layoutmath.mpi.engine.steps import Step, Topology

IN_FLIGHT: int
SCRATCH: int

@final
class Program:
    def __new__(
        cls, parts: Iterable[Step], buffers: int, topology: Topology, rank: int, message_limit: int, staging_limit: int
    ) -> Program: ...
    @property
    def scratch(self) -> int: ...
    @property
    def staging(self) -> int: ...
