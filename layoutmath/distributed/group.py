"""The ranks that make a call together. All that a carrier of messages has to supply is `all_gather_bytes`."""

import hashlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from layoutmath.errors import LayoutError

_ERRORS = (LayoutError, TypeError, OSError, RuntimeError)  # anything else is passed on as the last


class Group(ABC):
    """`rank` counts from 0 within the group. Every method is collective: all ranks call it, in the same order."""

    rank: int
    size: int

    @abstractmethod
    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, in the order of the ranks. Their lengths may differ."""

    def share(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON, never as a pickle."""
        if self.size == 1:
            return [value]
        return [json.loads(text) for text in self.all_gather_bytes(json.dumps(value).encode())]

    def agree(self, what: str, value: object) -> None:
        """Raise on all ranks unless `value` prints the same on all."""
        if self.size == 1:
            return
        digests = self.all_gather_bytes(hashlib.sha256(ascii(value).encode()).digest())
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise LayoutError(f"rank {others[0]} and rank 0 disagree on {what}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that does not communicate. If it fails on any rank, every rank raises the same error."""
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


class SoloGroup(Group):
    """A process that is no part of a job."""

    rank, size = 0, 1

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]


class MpiGroup(Group):
    """The ranks of a `layoutmath.mpi.Communicator`."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [array.tobytes() for array in self.comm.all_gather(np.frombuffer(data, np.uint8))]


class TorchGroup(Group):
    """The ranks of a torch process group. Whoever has one has imported torch, so this only looks it up."""

    def __init__(self, handle: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        self.handle = handle
        self.rank, self.size = handle.rank(), handle.size()
        backends = [entry.split(":") for entry in torch.distributed.get_backend_config(handle).split(",")]
        self.device_types: list[str] = [kind for kind, backend in backends if backend != "gloo" or kind == "cpu"]

    def default_device(self) -> Any:
        """This process's accelerator if the group serves it, and otherwise the CPU."""
        torch = self._torch
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type not in self.device_types:
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        lengths = [int(length[0]) for length in self._all_gather(np.array([len(data)], np.int64))]
        padded = np.frombuffer(bytearray(data.ljust(max(*lengths, 1))), np.uint8)
        return [row[:length].tobytes() for row, length in zip(self._all_gather(padded), lengths, strict=True)]

    def _all_gather(self, array: Any) -> list[Any]:
        torch = self._torch
        own = torch.from_numpy(array).to(self.default_device())
        parts = [torch.empty_like(own) for _ in range(self.size)]
        torch.distributed.all_gather(parts, own, group=self.handle)
        return [part.cpu().numpy() for part in parts]


def as_group(comm: Any) -> Group:
    """The group of a `comm=` argument: None, a `layoutmath.mpi.Communicator`, or a torch process group."""
    if comm is None:
        return SoloGroup()
    if isinstance(comm, Group):
        return comm
    if _is_instance(comm, "layoutmath.mpi", "Communicator"):
        return MpiGroup(comm)
    if _is_instance(comm, "torch.distributed", "ProcessGroup"):
        return TorchGroup(comm)
    raise TypeError(f"comm must be a layoutmath.mpi.Communicator or a torch process group, not {type(comm).__name__}")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: nothing is an instance of a class whose module has not been loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
