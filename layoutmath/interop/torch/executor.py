"""A rank's transfers as messages, and the loop that runs them with tensor operations alone.

Both ends of a stream cut its boxes into the same messages. A message's turn in the waves is the term that it carries,
then its number in its stream, and then the distance from sender to receiver. So terms arrive in ascending order, and
are reduced as they come.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layoutmath.core.kernels.boxes import SRC, packed_range, restride
from layoutmath.core.libraries import TORCH
from layoutmath.core.values import Box
from layoutmath.distributed import gaps
from layoutmath.distributed.group import TorchGroup
from layoutmath.distributed.model_moves import wire_dtype
from layoutmath.distributed.waves import in_waves, ring_distance
from layoutmath.interop.torch.partial_values import Total
from layoutmath.models.plans import ModelPlan

ALIGNMENT = 16  # of a piece in a message: the widest item
LARGEST_MESSAGE = 4 << 20  # bytes: small enough to be still in the cache when it is sent
ALONE = 256 << 10  # bytes from which a piece has a message to itself, so that if contiguous it needs no staging

as_integers = TORCH.as_integers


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
        offset, _, *loops = restride(self.table(), SRC, shard.shape, shard.stride())[0].tolist()
        return shard.as_strided(
            self.shape, loops[len(self.shape) : 2 * len(self.shape)], shard.storage_offset() + offset
        )

    def table(self) -> NDArray[np.int64]:
        return np.array([[self.offset, self.offset, *self.shape, *self.strides, *self.strides]], np.int64)


class Message(NamedTuple):
    """`pieces` are ends of boxes, each with the range of the message's bytes that it fills."""

    peer: int
    receiving: bool
    term: int
    pieces: list[tuple[BoxEnd, int, int]]

    @property
    def nbytes(self) -> int:
        return self.pieces[-1][2]


class OwnTerm(NamedTuple):
    """A box of partial values that a rank has itself. It waits for its turn like those that arrive."""

    term: int
    target: BoxEnd
    source: BoxEnd


class Executor:
    """One rank's part in a plan. At most `staging` bytes of messages are open at once, the same cap on all ranks."""

    def __init__(self, plan: ModelPlan, group: TorchGroup, staging: int, dst_dtypes: Sequence[np.dtype[Any]]) -> None:
        self._group, self._rank = group, group.ranks[group.rank]
        self._plans = [plan[name] for name in plan.names]
        self._copies: list[tuple[BoxEnd, BoxEnd]] = []
        self._staying: list[BoxEnd] = []  # the elements that a rank owns in a halo exchange
        self._reduced = {shard.tensor for shard in plan._shards(self._rank, True) if plan[shard.name].reduce}
        self._unfilled = _unfilled(plan, self._rank)
        limit = min(staging // 2, LARGEST_MESSAGE) // ALIGNMENT * ALIGNMENT  # a turn has a send and a receive
        self._casts: dict[int, Any] = {}  # the dtype on the wire, of each tensor that is cast on the way
        itemsizes = []
        for tensor, (kind, dst) in enumerate(zip(plan._table.kind_of, dst_dtypes, strict=True)):
            src = plan._table.kinds[kind].dtype
            wire = wire_dtype(src, dst, self._plans[tensor].reduce is not None)
            itemsizes.append(wire.itemsize)
            if src != dst:
                self._casts[tensor] = TORCH.torch_dtype(wire)
        places = {rank: place for place, rank in enumerate(group.ranks)}
        turns: list[tuple[tuple[int, int, int], int, Message | OwnTerm]] = []
        for receiving in (False, True):
            for (term, peer), boxes in _streams(plan, self._rank, receiving).items():
                if peer != self._rank:
                    sender, receiver = (peer, self._rank) if receiving else (self._rank, peer)
                    distance = ring_distance(places[sender], places[receiver], group.size)
                    ends = [_end_of(tensor, box, receiving) for tensor, box in boxes]
                    for number, pieces in enumerate(_pack(ends, itemsizes, limit)):
                        message = Message(peer, receiving, term, pieces)
                        turns.append(((term, number, distance), _aligned(message.nbytes), message))
                elif receiving:
                    turns += [((term, 0, 0), 0, own) for own in self._sort_own_boxes(term, boxes)]
        self.waves = in_waves(turns, staging)
        self.staging = max((sum(_aligned(m.nbytes) for m in _messages(wave)) for wave in self.waves), default=0)

    def _sort_own_boxes(self, term: int, boxes: list[tuple[int, Box]]) -> Iterator[OwnTerm]:
        """Note the boxes that a rank copies to itself, and yield those that it reduces."""
        for tensor, box in boxes:
            target, source = _end_of(tensor, box, True), _end_of(tensor, box, False)
            if tensor in self._reduced:
                yield OwnTerm(term, target, source)
            elif self._plans[tensor]._refreshes_ghosts and target == source:
                self._staying.append(target)
            else:
                self._copies.append((target, source))

    def in_place(self, sources: dict[int, Any], targets: dict[int, Any]) -> dict[int, Any]:
        """The sources that are their own targets, and may be: those of halo exchanges."""
        return {
            tensor: sources[tensor]
            for tensor, target in targets.items()
            if self._plans[tensor]._refreshes_ghosts and self._unfilled.get(tensor, []) is not None
            if tensor not in self._casts
            if (sources[tensor].data_ptr(), sources[tensor].stride()) == (target.data_ptr(), target.stride())
        }

    def run(self, sources: dict[int, Any], targets: dict[int, Any], staging: Any) -> None:
        """Move the data between checked shards, given by tensor. No target may overlap a source, unless in place."""
        totals = {
            tensor: Total(self._plans[tensor], targets[tensor], self._casts.get(tensor)) for tensor in self._reduced
        }
        sources, targets = self._as_moved(sources), self._as_moved(targets)
        targets.update({tensor: total.accumulator for tensor, total in totals.items()})
        self._zero_gaps(targets)
        for end in self._staying:
            if targets[end.tensor].data_ptr() != sources[end.tensor].data_ptr():
                end.of(targets[end.tensor]).copy_(end.of(sources[end.tensor]))

        waves = self.waves or [[]]
        for number, wave in enumerate(waves):
            requests, arrivals = self._open(wave, sources, targets, staging)
            for target, source in self._copies[number :: len(waves)]:  # while the messages travel
                target.of(targets[target.tensor]).copy_(source.of(sources[source.tensor]))
            for request in requests:
                request.wait()
            for term, end, values in arrivals:
                if end.tensor in totals:
                    totals[end.tensor].add(term, end.of(targets[end.tensor]), values)
                else:
                    end.of(targets[end.tensor]).copy_(values)
        for total in totals.values():
            total.finish()

    def _zero_gaps(self, targets: dict[int, Any]) -> None:
        for tensor, slabs in self._unfilled.items():
            for part in [targets[tensor]] if slabs is None else [targets[tensor].narrow(*slab) for slab in slabs]:
                part.zero_()

    def _as_moved(self, shards: dict[int, Any]) -> dict[int, Any]:
        """Views, which may be written even if they are of inference tensors. Only a cast needs to know the dtype."""
        return {tensor: x.view(x.dtype) if tensor in self._casts else as_integers(x) for tensor, x in shards.items()}

    def _open(
        self, wave: list[Message | OwnTerm], sources: dict[int, Any], targets: dict[int, Any], staging: Any
    ) -> tuple[list[Any], list[tuple[int, BoxEnd, Any]]]:
        """Start a wave. Returns its requests, and the (term, end, values) that are to be stored once they are done."""
        operations, arrivals, used = [], [], 0
        for message in wave:
            if isinstance(message, OwnTerm):
                arrivals.append((message.term, message.target, message.source.of(sources[message.source.tensor])))
                continue
            shards = targets if message.receiving else sources
            views = [end.of(shards[end.tensor]) for end, _, _ in message.pieces]
            first = message.pieces[0][0].tensor
            is_operand = message.receiving and first in self._reduced
            is_cast = self._casts.get(first, views[0].dtype) != views[0].dtype
            if len(views) == 1 and views[0].is_contiguous() and not is_operand and not is_cast:
                buffer = views[0].as_strided((views[0].numel(),), (1,)).view(torch.uint8)
            else:
                buffer = staging[used : used + message.nbytes]
                used += _aligned(message.nbytes)
                for view, (end, start, stop) in zip(views, message.pieces, strict=True):
                    dtype = self._casts.get(end.tensor) or TORCH.integer_dtype((stop - start) // view.numel())
                    slot = buffer[start:stop].view(dtype).view(view.shape)
                    if message.receiving:
                        arrivals.append((message.term, end, slot))
                    else:
                        slot.copy_(view)
            operations.append((buffer, message.peer, message.receiving))
        return self._group.start(operations) if operations else [], arrivals


def _messages(wave: list[Message | OwnTerm]) -> list[Message]:
    return [message for message in wave if isinstance(message, Message)]


def _streams(plan: ModelPlan, rank: int, receiving: bool) -> dict[tuple[int, int], list[tuple[int, Box]]]:
    """For each term and peer, the boxes with their tensors, in the order in which both ends list them."""
    streams: dict[tuple[int, int], list[tuple[int, Box]]] = {}
    for shared, tensors in plan._shared():
        if rank in (shared.dst if receiving else shared.src).mesh:
            for transfer in shared.receives(rank) if receiving else shared.sends(rank):
                key = transfer.term, transfer.src if receiving else transfer.dst
                streams.setdefault(key, []).extend(product(tensors, transfer.boxes))
    return {key: sorted(stream, key=lambda item: item[0]) for key, stream in sorted(streams.items())}


def _unfilled(plan: ModelPlan, rank: int) -> dict[int, list[gaps.Slab] | None]:
    """`gaps.unfilled`, for the tensors that have any."""
    found: dict[int, list[gaps.Slab] | None] = {}
    for shared, tensors in plan._shared():
        if rank in shared.dst.mesh:
            transfers, shape = shared.receives(rank), shared.dst.local_shape(shared.dst_shape, rank)
            slabs = gaps.unfilled(shared, shape, [t._table for t in transfers], sum(t.size for t in transfers))
            if slabs != []:
                found.update(dict.fromkeys(tensors, slabs))
    return found


def same_bits(first: Any, second: Any) -> bool:
    views = [torch.view_as_real(x) if x.element_size() > 8 else x for x in (first, second)]
    return bool(torch.equal(*map(as_integers, views)))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _end_of(tensor: int, box: Box, receiving: bool) -> BoxEnd:
    offset, strides = (box.dst_offset, box.dst_strides) if receiving else (box.src_offset, box.src_strides)
    loops = [loop for loop, length in enumerate(box.shape) if length > 1]
    return BoxEnd(tensor, offset, tuple(box.shape[loop] for loop in loops), tuple(strides[loop] for loop in loops))


def _split(end: BoxEnd, most: int) -> Iterator[BoxEnd]:
    """Parts of at most `most` elements, in order, and where possible of whole rows."""
    size = prod(end.shape)
    if size <= most:
        yield end
        return
    row = max(length for length in accumulate(reversed(end.shape), mul, initial=1) if length <= most)
    step = most // row * row
    for start in range(0, size, step):
        for offset, shape, strides, _ in packed_range(end.table(), SRC, start, start + step):
            yield BoxEnd(end.tensor, offset, shape, strides)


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
