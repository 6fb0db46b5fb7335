"""One rank's part in a collective, as plain data.

A rank runs its steps in order. Within a step everything proceeds at once, and there is at most one stream of bytes to
each peer and one from each. The two ends of a stream agree on its length and on the step's `fan_in`, and on nothing
else: each may gather or scatter the bytes as it likes.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.distributed.waves import in_waves, ring_distance

SCRATCH = -1  # the buffer that holds partial results
STEP_STAGING = 6 << 20  # bytes for the messages of one step
IN_FLIGHT = 2  # messages of one stream


class Topology:
    """Which ranks share a node, from a label for each rank. Nodes are numbered in the order of their first ranks."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        members: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            members.setdefault(label, []).append(rank)
        numbers = {label: number for number, label in enumerate(members)}
        self.size = len(labels)
        self.nodes = [tuple(ranks) for ranks in members.values()]
        self.node_of = tuple(numbers[label] for label in labels)
        self.lanes = min(map(len, self.nodes))


class Spec(NamedTuple):
    """The array that a buffer must be. `name` is how errors call it.

    With a `wire_dtype`, its elements are cast to or from that as they are read or written, and its regions count so.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    wire_dtype: np.dtype[Any] | None = None

    @property
    def wire_itemsize(self) -> int:
        return (self.dtype if self.wire_dtype is None else self.wire_dtype).itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Absent(NamedTuple):
    """Stands for a buffer that this rank does not have. `error` is for a caller that passes one all the same."""

    error: str


class Region(NamedTuple):
    """Elements `start` to `start + size` of a buffer in C order, or of `boxes` in it (see core/transfers.pxd)."""

    buffer: int
    start: int
    size: int
    itemsize: int
    boxes: NDArray[np.int64] | None = None


class Reducer(NamedTuple):
    """How operands combine. "widen" stops at the unrounded partial result, and "narrow" finishes from one."""

    dtype: np.dtype[Any]
    op: str
    divisor: int
    stage: Literal["whole", "widen", "narrow"] = "whole"


class Send(NamedTuple):
    """A stream to another rank."""

    peer: int
    regions: Sequence[Region]


class Receive(NamedTuple):
    """Fill `regions` with zeros, with a copy of what one peer sends, or with what `reducer` makes of several's.

    If this rank is among `peers`, its operand is `own`. A copy that `stays` is skipped if its two buffers are one.
    """

    peers: Sequence[int]
    regions: Sequence[Region]
    own: Sequence[Region] = ()
    reducer: Reducer | None = None
    stays: bool = False


class Step(NamedTuple):
    """`fan_in` is the most operands in any rank's reduction. In `lockstep`, no byte is written before it is sent."""

    sends: Sequence[Send]
    receives: Sequence[Receive]
    fan_in: int = 1
    lockstep: bool = False


class Vector:
    """Regions laid end to end, to be cut at any element."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.regions = [region for region in regions if region.size]
        self._starts = [0, *accumulate(region.size for region in self.regions)]
        self.size = self._starts[-1]

    def cut(self, start: int, stop: int) -> list[Region]:
        pieces = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            region, skipped = self.regions[index], start - self._starts[index]
            size = min(stop - start, region.size - skipped)
            pieces.append(Region(region.buffer, region.start + skipped, size, region.itemsize, region.boxes))
            start += size
            index += 1
        return pieces


def whole(buffer: int, spec: Spec) -> Region:
    """All of an array."""
    return Region(buffer, 0, prod(spec.shape), spec.wire_itemsize)


def slab(buffer: int, spec: Spec, axis: int, start: int, length: int) -> Region:
    """Indices `start` to `start + length` of an array along `axis`."""
    outer, inner = prod(spec.shape[:axis]), prod(spec.shape[axis + 1 :])
    size = outer * length * inner
    if outer == 1 or not size:
        return Region(buffer, start * inner, size, spec.wire_itemsize)
    counts = [*spec.shape[:axis], length, *spec.shape[axis + 1 :]]
    strides = [prod(spec.shape[dim + 1 :]) if count > 1 else 0 for dim, count in enumerate(counts)]
    box = [start * inner, start * inner, *counts, *strides, *strides]
    return Region(buffer, 0, size, spec.wire_itemsize, np.array([box], np.int64))


def count_bytes(regions: Iterable[Region]) -> int:
    return sum([region.size * region.itemsize for region in regions])


def message_size(step: Step, limit: int, staging: int) -> int:
    """The bytes in each message of a step: few enough to stage a reduction's operands, and as many sends, together."""
    return min(limit, max(staging // (2 * IN_FLIGHT * step.fan_in) // 64 * 64, 1024))


def split_step(step: Step, rank: int, size: int, cost: Callable[[int, int], int], staging: int) -> list[Step]:
    """The waves of a step, each within `staging` bytes, where a stream needs `cost(peer, its bytes)`.

    Copies take their turns by the distance from sender to receiver. The operands of a reduction must be open together,
    so those go by their receiver.
    """
    reducing = step.fan_in > 1
    streams: list[tuple[tuple[int, int], int, Send | Receive]] = []
    for send in step.sends:
        turn = send.peer if reducing else ring_distance(rank, send.peer, size)
        streams.append(((turn, 0), cost(send.peer, count_bytes(send.regions)), send))
    for index, receive in enumerate(step.receives):
        length = count_bytes(receive.regions)
        needed = sum(cost(peer, length) for peer in receive.peers)
        if reducing or not receive.peers:
            streams.append(((rank, index), needed, receive))
        else:
            streams.append(((ring_distance(receive.peers[0], rank, size), 0), needed, receive))
    if step.lockstep or sum(needed for _, needed, _ in streams) <= staging:
        return [step]
    return [
        Step([s for s in wave if isinstance(s, Send)], [r for r in wave if isinstance(r, Receive)], step.fan_in)
        for wave in in_waves(streams, staging)
    ]
