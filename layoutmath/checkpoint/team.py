"""The ranks that work on one checkpoint. Alone, there is no communicator and no MPI."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

_ERRORS = (LayoutError, TypeError, OSError, RuntimeError)  # anything else is passed on as the last


class Team:
    def __init__(self, comm: "Communicator | None") -> None:
        if comm is not None and not hasattr(comm, "all_gather"):
            raise TypeError(f"comm must be a layoutmath.mpi.Communicator, not {type(comm).__name__}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, through JSON."""
        if self.comm is None:
            return [value]
        arrays = self.comm.all_gather(np.frombuffer(json.dumps(value).encode(), np.uint8))
        return [json.loads(array.tobytes()) for array in arrays]

    def agree(self, what: str, value: object) -> None:
        if self.comm is not None:
            digests = self.share(hashlib.sha256(ascii(value).encode()).hexdigest())
            if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
                raise LayoutError(f"rank {others[0]} and rank 0 disagree on {what}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that does not communicate. If it fails on any rank, every rank raises the same error."""
        failure = report = None
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            kind = next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), None)
            failure, report = error, [-1, repr(error)] if kind is None else [kind, str(error)]
        reports = self.share(report)
        for rank, report in enumerate(reports):
            if report is not None:
                everywhere = reports.count(report) == self.size
                raise _ERRORS[report[0]](report[1] if everywhere else f"rank {rank}: {report[1]}") from failure
