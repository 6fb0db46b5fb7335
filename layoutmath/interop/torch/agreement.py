"""The vote that opens each call, so that what one rank refuses, all ranks raise, and nobody is left waiting."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.tables import some

_REFUSAL = -1  # in place of a digest


class Group:
    """A process group, with the device types that its backends can send between two ranks."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise LayoutError("torch.distributed has no default group; call init_process_group() first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, not {type(group).__name__} {group!r}")
        self.handle = dist.group.WORLD if group is None else group
        self.rank: int = dist.get_rank()
        self.ranks: list[int] = dist.get_process_group_ranks(self.handle)
        backends = (entry.split(":") for entry in dist.get_backend_config(self.handle).split(","))
        self.device_types = [kind for kind, backend in backends if backend != "gloo" or kind == "cpu"]
        # NCCL needs every rank in a group's first call, which messages between some of them could not be.
        self._voting_device = self.device(None)

    def device(self, device: Any) -> Any:
        """A device that the group serves, with its index. By default the accelerator if it serves one, else the CPU."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if device is None:
            device = accelerator if accelerator is not None and accelerator.type in self.device_types else "cpu"
        device = torch.device(device)
        if device.type not in self.device_types:
            raise LayoutError(f"the group sends only tensors on {self.device_types}, not on '{device}'; move them")
        if device.type == "cpu":
            return torch.device("cpu")
        return (
            device if device.index is not None else torch.device(device.type, torch.accelerator.current_device_index())
        )

    def check_mesh(self, mesh: Mesh, name: str) -> None:
        members = set(self.ranks)
        if (outside := next((rank for rank in mesh.ranks if rank not in members), None)) is not None:
            raise LayoutError(f"the mesh of {name} has rank {outside}, but the group has only {self.ranks!r:.120}")

    @contextmanager
    def checking(self, call: str) -> Iterator[None]:
        """For reading arguments, without communicating. An exception in it takes the place of this rank's vote."""
        try:
            yield
        except Exception as error:
            self._vote(_REFUSAL, False)
            raise self._explain({"call": call, "error": str(error), "type": type(error).__name__}) from error

    def agree(self, call: str, digest: int, arguments: Callable[[], Mapping[str, str]], flag: bool = False) -> bool:
        """Whether any rank sets `flag`, if all give this digest. Else raise, with how their `arguments` differ."""
        unanimous, flagged = self._vote(digest ^ crc32(call.encode()), flag)
        if not unanimous:
            raise self._explain({"call": call, "arguments": arguments()})
        return flagged

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of `ranks`. It travels as JSON, never as a pickle."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = [int(length) for length in self._all_gather(torch.tensor([len(text)], device="cpu"))]
        texts = self._all_gather(torch.nn.functional.pad(text, (0, max(lengths) - len(text))))
        return [json.loads(text[:length].numpy().tobytes()) for text, length in zip(texts, lengths, strict=True)]

    def _all_gather(self, tensor: Any) -> list[Any]:
        parts = [torch.empty_like(tensor, device=self._voting_device) for _ in self.ranks]
        dist.all_gather(parts, tensor.to(self._voting_device), group=self.handle)
        return [part.cpu() for part in parts]

    def _vote(self, digest: int, flag: bool) -> tuple[bool, bool]:
        """Whether all ranks give this digest, and whether any sets `flag`."""
        ballot = torch.tensor([digest, -digest, flag], dtype=torch.int64, device=self._voting_device)
        dist.all_reduce(ballot, dist.ReduceOp.MAX, group=self.handle)
        *bounds, flagged = ballot.tolist()
        return bounds == [digest, -digest], bool(flagged)

    def _explain(self, own: dict[str, Any]) -> Exception:
        """The same exception on every rank: the first refusal, or else how the first odd rank differs from most."""
        reports = dict(zip(self.ranks, self.gather(own), strict=True))
        for rank, report in reports.items():
            if "error" in report:
                kind = TypeError if report["type"] == "TypeError" else LayoutError
                return kind(f"{report['call']} on rank {rank}: {report['error']}")
        alike: dict[str, list[int]] = {}
        for rank, report in reports.items():
            alike.setdefault(json.dumps(report), []).append(rank)
        by_count = sorted(alike.values(), key=len, reverse=True)
        usual, odd = by_count[0][0], by_count[-1][0]
        if reports[usual]["call"] != reports[odd]["call"]:
            return LayoutError(f"rank {odd} called {reports[odd]['call']}, but rank {usual} {reports[usual]['call']}")
        ours, theirs = reports[usual]["arguments"], reports[odd]["arguments"]
        keys = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
        return LayoutError(
            f"{own['call']}: ranks disagree on {some(keys)}. For the first, rank {odd} has"
            f" {theirs.get(keys[0], 'nothing')}, but rank {usual} has {ours.get(keys[0], 'nothing')}"
        )
