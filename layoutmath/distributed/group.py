"""The ranks that make a call together, and the one way in which they agree on an error.

Every call opens with a consistency check: each rank shows a digest of its call, or a refusal if it cannot use its own
arguments. If they all show one digest, the call goes on. Otherwise they compare reports, and all raise the same error.

    with group.checking(name):      # this rank's arguments; nothing in here communicates
        call = Call(name, ...)
    group.check(call)
"""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary, ref

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.distributed.background import CallQueue, Handle
from layoutmath.distributed.calls import (
    REFUSAL,
    Call,
    Refusal,
    digest_of,
    disagreement_error,
    name_ranks,
    refusal_error,
)
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches

Messages = Mapping[int, Sequence[NDArray[np.uint8]]]  # by the peer's `rank`

WORD_BITS = 24
TORCH_TAG = 0x4C4D  # keeps our messages apart from the user's, on backends that have tags
_torch_queues: "WeakKeyDictionary[Any, CallQueue]" = WeakKeyDictionary()  # by process group


class Distinct(NamedTuple):
    """The different `values` that ranks have, the first rank with each, and for each rank the number of its own."""

    values: list[Any]
    first_ranks: list[int]
    of_rank: list[int]


class Group(ABC):
    """All that a carrier of messages has to supply is `all_gather_bytes`. Whatever uses it, all ranks must call.

    `rank` counts from 0 within the group. `ranks` has the numbers by which meshes and errors name its members.
    """

    def __init__(self, rank: int, ranks: Sequence[int], queue: CallQueue | None = None) -> None:
        self.rank, self.ranks, self.size = rank, ranks, len(ranks)
        self.queue = CallQueue() if queue is None else queue

    @abstractmethod
    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, in the order of the ranks. Their lengths may differ."""

    def share(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON, never as a pickle."""
        if self.size == 1:
            return [value]
        return [json.loads(text) for text in self.all_gather_bytes(json.dumps(value).encode())]

    def share_distinct(self, value: Any) -> Distinct:
        """As `share`, for values that many ranks have alike: each of those travels, and is parsed, once."""
        text = json.dumps(value).encode()
        digests = Batches(self.all_gather_bytes(blake2b(text, digest_size=16).digest()))
        first_ranks = [int(ranks[0]) for ranks in digests.members()]
        texts = self.all_gather_bytes(text if self.rank in first_ranks else b"")
        return Distinct([json.loads(texts[rank]) for rank in first_ranks], first_ranks, digests.batch_of.tolist())

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """Send these bytes, and fill those. A rank's list for a peer has the lengths of the peer's list for it."""
        raise NotImplementedError

    def agree(self, what: str, value: object) -> None:
        """Raise on all ranks unless `value` prints the same on all. Only its digest travels."""
        if self.size > 1:
            self.check(Call("", ((what, digest_of(ascii(value))),)))

    @contextmanager
    def together(self, name: str = "") -> Iterator[None]:
        """For work that does not communicate. If it fails on any rank, every rank raises the same error."""
        if self.size == 1:
            yield
            return
        with self.checking(name):
            yield
        self.check(Call(name))

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        """Start a call in the background, after those that were started before it."""
        return self.queue.submit(function, arguments)

    # The consistency check

    def check(self, call: Call) -> None:
        """Return once all ranks have made this call, or raise if they have not."""
        self.queue.drain()
        if len(set(self._all_gather_digests(call.digest()))) > 1:
            raise self.explain(call)

    def check_and_gather(self, call: Call, word: int) -> list[int]:
        """`check`, which also brings every rank's `word` of at most `WORD_BITS` bits."""
        self.queue.drain()
        digest = call.digest() >> WORD_BITS | 1  # so that it is never a refusal
        shown = [divmod(each, 1 << WORD_BITS) for each in self._all_gather_digests(digest << WORD_BITS | word)]
        if any(other != digest for other, _ in shown):
            raise self.explain(call)
        return [word for _, word in shown]

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """For reading the arguments of the call `name`. An exception in it takes the place of the next `check`."""
        self.queue.drain()
        try:
            yield
        except Exception as error:
            self.refuse(name, error)

    def refuse(self, name: str, error: Exception) -> NoReturn:
        """Fail the check that the other ranks are making, and raise what they raise."""
        self._all_gather_digests(REFUSAL)
        raise self.explain(Refusal(name, error)) from error

    def _all_gather_digests(self, digest: int) -> list[int]:
        return [int.from_bytes(data, "little") for data in self.all_gather_bytes(digest.to_bytes(8, "little"))]

    def explain(self, own: Call | Refusal) -> Exception:
        """After a check that failed, the exception for all ranks to raise. One rank reports for all that are alike."""
        alike: dict[tuple[bool, int], list[int]] = {}
        summaries = self.share([isinstance(own, Refusal), own.digest()])
        for rank, (refused, digest) in zip(self.ranks, summaries, strict=True):
            alike.setdefault((refused, digest), []).append(rank)
        refusing = [ranks for (refused, _), ranks in alike.items() if refused]
        largest_first = sorted(refusing or alike.values(), key=len, reverse=True)
        heard = largest_first[: 1 if refusing else 2]
        others = [rank for ranks in largest_first[len(heard) :] for rank in ranks]

        speakers = [self.ranks.index(ranks[0]) for ranks in heard]
        reports = self.share(own.report() if self.rank in speakers else None)
        if refusing:
            return refusal_error(reports[speakers[0]], heard[0], others, self.size)
        return disagreement_error(reports[speakers[0]], heard[0], reports[speakers[1]], heard[1], others)

    def check_members(self, ranks: Sequence[int], name: str) -> None:
        """Refuse ranks that are not in the group. This does not communicate."""
        if isinstance(ranks, range) and isinstance(self.ranks, range):
            ranks = ranks[0], ranks[-1]
        members = self.ranks if isinstance(self.ranks, range) else set(self.ranks)
        for rank in reversed(ranks):
            if rank not in members:
                raise LayoutError(f"{name} has rank {rank}, but the group has only {name_ranks(self.ranks)}")

    def check_layout(self, layout: Layout, name: str) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"{name} must be a Layout, not {type(layout).__name__}")
        self.check_members(layout.mesh.ranks, f"the mesh of {name}")


class SoloGroup(Group):
    """A process that is no part of a job."""

    def __init__(self) -> None:
        super().__init__(0, range(1))

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]


class TorchGroup(Group):
    """A torch process group. Whoever has one has imported torch, so this only looks it up.

    It uses point-to-point messages alone. Their tag keeps a call in the background apart from the collectives that the
    job makes on the same group meanwhile. With `ranks`, some of its members act as a group by themselves.
    """

    def __init__(self, handle: Any, ranks: Sequence[int] | None = None) -> None:
        self._torch = torch = sys.modules["torch"]
        if ranks is None:
            ranks = torch.distributed.get_process_group_ranks(handle)
        if ranks == list(range(len(ranks))):
            ranks = range(len(ranks))
        super().__init__(
            ranks.index(torch.distributed.get_rank()), ranks, _torch_queues.setdefault(handle, CallQueue())
        )
        self._handle = ref(handle)  # torch holds it until it is destroyed, and a cached move must not hold it longer
        backends = [entry.split(":") for entry in torch.distributed.get_backend_config(handle).split(",")]
        self.device_types: list[str] = [kind for kind, backend in backends if backend != "gloo" or kind == "cpu"]
        self._own_device = self.device("cpu" if "cpu" in self.device_types else None)

    @property
    def handle(self) -> Any:
        if (handle := self._handle()) is None:
            raise LayoutError("this process group has been destroyed; prepare the call again, on one that exists")
        return handle

    def device(self, device: Any) -> Any:
        """A device that the group serves, with its index. By default the accelerator if it serves one, else the CPU."""
        torch = self._torch
        if device is None:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            device = accelerator if accelerator is not None and accelerator.type in self.device_types else "cpu"
        device = torch.device(device)
        if device.type not in self.device_types:
            raise LayoutError(f"the group sends only tensors on {self.device_types}, not on '{device}'; move them")
        if device.type == "cpu":
            return torch.device("cpu")
        if device.index is None:
            return torch.device(device.type, torch.accelerator.current_device_index())
        return device

    def start(self, messages: Sequence[tuple[Any, int, bool]]) -> list[Any]:
        """Start messages, each a tensor, a peer from `ranks` and whether it is received. Returns their requests."""
        dist = self._torch.distributed
        operations = [
            dist.P2POp(dist.irecv if receiving else dist.isend, tensor, peer, self.handle, TORCH_TAG)
            for tensor, peer, receiving in messages
        ]
        requests: list[Any] = dist.batch_isend_irecv(operations) if operations else []
        return requests

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """The group must carry host memory."""
        self.queue.drain()
        messages = [
            (self._torch.from_numpy(data), self.ranks[peer], receiving)
            for receiving, side in ((True, incoming), (False, outgoing))
            for peer, arrays in side.items()
            for data in arrays
        ]
        for request in self.start(messages):
            request.wait()

    def check_any(self, call: Call, digest: int, flag: bool) -> bool:
        """`check` of a call whose digest is known, which also tells whether any rank sets `flag`."""
        digests = self._all_gather_digests(digest | flag)
        if len({shown & ~1 for shown in digests}) > 1:
            raise self.explain(call)
        return any(shown & 1 for shown in digests)

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return self._all_gather(data, self._all_gather_digests(len(data)))

    def _all_gather_digests(self, digest: int) -> list[int]:
        words = self._all_gather(digest.to_bytes(8, "little"), [8] * self.size)
        return [int.from_bytes(word, "little") for word in words]

    def _all_gather(self, data: bytes, lengths: list[int]) -> list[bytes]:
        """Bruck's: a rank holds the blocks from its own on, and doubles them from the rank that is as many ahead."""
        self.queue.drain()
        rank, size = self.rank, self.size
        starts = [0, *accumulate(lengths[rank:] + lengths[:rank])]
        if size == 1 or not starts[-1]:
            return [data] * size
        held = self._torch.frombuffer(bytearray(data.ljust(starts[-1])), dtype=self._torch.uint8).to(self._own_device)
        distance = 1
        while distance < size:
            count = min(distance, size - distance)
            sent = held[: starts[count]], self.ranks[rank - distance], False
            received = held[starts[distance] : starts[distance + count]], self.ranks[(rank + distance) % size], True
            for request in self.start([message for message in (sent, received) if len(message[0])]):
                request.wait()
            distance *= 2
        joined = held.cpu().numpy().tobytes()
        blocks = [joined[start:stop] for start, stop in pairwise(starts)]
        return blocks[size - rank :] + blocks[: size - rank]


def as_group(comm: Any) -> Group:
    """The group of a `comm=` argument: None, a `layoutmath.mpi.Communicator`, or a torch process group."""
    if comm is None:
        return SoloGroup()
    group = getattr(comm, "_group", comm)
    if isinstance(group, Group):
        return group
    if isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        return TorchGroup(comm)
    raise TypeError(f"comm must be a layoutmath.mpi.Communicator or a torch process group, not {type(comm).__name__}")
