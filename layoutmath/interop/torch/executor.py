"""A rank's transfers as messages, and the loop that runs them with tensor operations alone.

Both ends of a stream cut its boxes into the same messages. A message's turn in the waves is its number in its stream,
and then the distance from sender to receiver.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from layoutmath.core.values import Box
from layoutmath.distributed.group import TorchGroup
from layoutmath.distributed.waves import in_waves, ring_distance
from layoutmath.models.plans import ModelPlan

ALIGNMENT = 16  # of a piece in a message: the widest item
LARGEST_MESSAGE = 4 << 20  # bytes: small enough to be still in the cache when it is sent
ALONE = 256 << 10  # bytes from which a piece has a message to itself, so that if contiguous it needs no staging

# Items move as integers, which every device can copy and which keep every bit.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class BoxEnd(NamedTuple):
    """One end of a box: elements of a tensor's shard, counted in C order."""

    tensor: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, shard: Any) -> Any:
        """These elements of a shard of any strides, as a view."""
        if shard.is_contiguous():
            return shard.as_strided(self.shape, self.strides, shard.storage_offset() + self.offset)
        strides = [_in_memory(stride, shard) for stride in self.strides]
        return shard.as_strided(self.shape, strides, shard.storage_offset() + _in_memory(self.offset, shard))


class Message(NamedTuple):
    """`pieces` are ends of boxes, each with the range of the message's bytes that it fills."""

    peer: int
    receiving: bool
    pieces: list[tuple[BoxEnd, int, int]]

    @property
    def nbytes(self) -> int:
        return self.pieces[-1][2]


class Executor:
    """One rank's part in a plan. At most `staging` bytes of messages are open at once, the same cap on all ranks."""

    def __init__(self, plan: ModelPlan, group: TorchGroup, staging: int) -> None:
        self._group = group
        self.received: Counter[int] = Counter()  # elements, by tensor
        self._copies: list[tuple[BoxEnd, BoxEnd]] = []
        limit = min(staging // 2, LARGEST_MESSAGE) // ALIGNMENT * ALIGNMENT  # a turn has a send and a receive
        itemsizes = [plan._table.kinds[kind].dtype.itemsize for kind in plan._table.kind_of]
        places = {rank: place for place, rank in enumerate(group.ranks)}
        rank, turns = group.ranks[group.rank], []
        for receiving in (False, True):
            for peer, boxes in plan._streams(rank, receiving).items():
                if receiving:
                    for tensor, box in boxes:
                        self.received[tensor] += prod(box.shape)
                if peer != rank:
                    sender, receiver = (peer, rank) if receiving else (rank, peer)
                    distance = ring_distance(places[sender], places[receiver], group.size)
                    ends = [_end_of(tensor, box, receiving) for tensor, box in boxes]
                    for number, pieces in enumerate(_pack(ends, itemsizes, limit)):
                        message = Message(peer, receiving, pieces)
                        turns.append(((number, distance), _aligned(message.nbytes), message))
                elif receiving:
                    self._copies = [(_end_of(tensor, box, True), _end_of(tensor, box, False)) for tensor, box in boxes]
        self.waves = in_waves(turns, staging)
        self.staging = max((sum(_aligned(message.nbytes) for message in wave) for wave in self.waves), default=0)

    def run(self, sources: dict[int, Any], targets: dict[int, Any], staging: Any) -> None:
        """Move the data between checked shards, given by tensor. No target may overlap a source."""
        sources, targets = ({tensor: as_integers(x) for tensor, x in side.items()} for side in (sources, targets))
        count = max(len(self.waves), 1)
        for number in range(count):
            requests, staged = self._open(self.waves[number], sources, targets, staging) if self.waves else ([], [])
            for target, source in self._copies[number::count]:  # while the messages travel
                target.of(targets[target.tensor]).copy_(source.of(sources[source.tensor]))
            for request in requests:
                request.wait()
            for view, slot in staged:
                view.copy_(slot)

    def _open(
        self, wave: list[Message], sources: dict[int, Any], targets: dict[int, Any], staging: Any
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Start a wave. Returns its requests, and what is to be copied out of `staging` once they are done."""
        operations, staged, used = [], [], 0
        for message in wave:
            shards = targets if message.receiving else sources
            views = [end.of(shards[end.tensor]) for end, _, _ in message.pieces]
            if len(views) == 1 and views[0].is_contiguous():
                buffer = views[0].as_strided((views[0].numel(),), (1,)).view(torch.uint8)
            else:
                buffer = staging[used : used + message.nbytes]
                used += _aligned(message.nbytes)
                for view, (_, start, stop) in zip(views, message.pieces, strict=True):
                    slot = buffer[start:stop].view(view.dtype).view(view.shape)
                    if message.receiving:
                        staged.append((view, slot))
                    else:
                        slot.copy_(view)
            operations.append((buffer, message.peer, message.receiving))
        return self._group.start(operations), staged


def as_integers(tensor: Any) -> Any:
    return tensor.view(_INTEGERS[tensor.element_size()])


def same_bits(first: Any, second: Any) -> bool:
    views = [torch.view_as_real(x) if x.element_size() > 8 else x for x in (first, second)]
    return bool(torch.equal(*map(as_integers, views)))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _in_memory(count: int, shard: Any) -> int:
    """An offset or a stride in C order, as one in the shard's memory."""
    distance = 0
    for length, stride in zip(reversed(shard.shape), reversed(shard.stride()), strict=True):
        count, index = divmod(count, length)
        distance += index * stride
    return distance


def _end_of(tensor: int, box: Box, receiving: bool) -> BoxEnd:
    offset, strides = (box.dst_offset, box.dst_strides) if receiving else (box.src_offset, box.src_strides)
    loops = [loop for loop, length in enumerate(box.shape) if length > 1]
    return BoxEnd(tensor, offset, tuple(box.shape[loop] for loop in loops), tuple(strides[loop] for loop in loops))


def _split(end: BoxEnd, most: int) -> Iterator[BoxEnd]:
    """Parts of at most `most` elements, in order."""
    if prod(end.shape) <= most:
        yield end
        return
    tensor, offset, (length, *inner), strides = end
    step = most // prod(inner)
    for start in range(0, length, step or 1):
        if step:
            yield BoxEnd(tensor, offset + start * strides[0], (min(step, length - start), *inner), strides)
        else:
            yield from _split(BoxEnd(tensor, offset + start * strides[0], tuple(inner), strides[1:]), most)


def _pack(ends: Sequence[BoxEnd], itemsizes: Sequence[int], limit: int) -> Iterator[list[tuple[BoxEnd, int, int]]]:
    """The pieces of each message of a stream. Small ones share a message, even past large ones that lie between."""
    shared: list[tuple[BoxEnd, int, int]] = []
    for whole in ends:
        itemsize = itemsizes[whole.tensor]
        for end in _split(whole, limit // itemsize):
            nbytes = prod(end.shape) * itemsize
            if nbytes >= ALONE:
                yield [(end, 0, nbytes)]
                continue
            start = _aligned(shared[-1][2]) if shared else 0
            if start + nbytes > limit:
                yield shared
                shared, start = [], 0
            shared.append((end, start, start + nbytes))
    if shared:
        yield shared
