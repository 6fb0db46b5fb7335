"""One rank's part in a collective, as plain data.

A rank runs its steps in order. Within a step everything proceeds at once, and there is at most one stream of bytes to
each peer and one from each. The two ends of a stream agree on its length and on the step's `fan_in`, and on nothing
else: each may gather or scatter the bytes as it likes.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

SCRATCH = -1  # the buffer that holds partial results
STAGING_BYTES = 6 << 20  # for the messages of one step
IN_FLIGHT = 2  # messages of one stream


class Spec(NamedTuple):
    """The array that a buffer must be. `name` is how errors call it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Span(NamedTuple):
    """Elements `start` to `start + size` of a buffer in C order, or of `boxes` in it (see core/transfers.pxd)."""

    buffer: int
    start: int
    size: int
    itemsize: int
    boxes: NDArray[np.int64] | None = None


class Fold(NamedTuple):
    """How terms combine. "widen" stops at the unrounded partial result, and "narrow" finishes from one."""

    dtype: np.dtype[Any]
    op: str
    divisor: int
    stage: Literal["whole", "widen", "narrow"] = "whole"


class Send(NamedTuple):
    """A stream to another rank."""

    peer: int
    spans: Sequence[Span]


class Receive(NamedTuple):
    """Fill `spans` with zeros, with a copy of what one peer sends, or with the `fold` of what several send.

    If this rank is among `peers`, its term is `own`.
    """

    peers: Sequence[int]
    spans: Sequence[Span]
    own: Sequence[Span] = ()
    fold: Fold | None = None


class Step(NamedTuple):
    """`fan_in` is the most terms in any rank's fold. In `lockstep`, no byte is written before it has been sent."""

    sends: Sequence[Send]
    receives: Sequence[Receive]
    fan_in: int = 1
    lockstep: bool = False


class Vector:
    """Spans laid end to end, to be cut at any element."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = [span for span in spans if span.size]
        self._starts = [0, *accumulate(span.size for span in self.spans)]
        self.size = self._starts[-1]

    def cut(self, start: int, stop: int) -> list[Span]:
        pieces = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            span, skipped = self.spans[index], start - self._starts[index]
            size = min(stop - start, span.size - skipped)
            pieces.append(Span(span.buffer, span.start + skipped, size, span.itemsize, span.boxes))
            start += size
            index += 1
        return pieces


def whole(buffer: int, spec: Spec) -> Span:
    """All of an array."""
    return Span(buffer, 0, prod(spec.shape), spec.dtype.itemsize)


def slab(buffer: int, spec: Spec, axis: int, start: int, length: int) -> Span:
    """Indices `start` to `start + length` of an array along `axis`."""
    outer, inner = prod(spec.shape[:axis]), prod(spec.shape[axis + 1 :])
    size = outer * length * inner
    if outer == 1 or not size:
        return Span(buffer, start * inner, size, spec.dtype.itemsize)
    counts = [*spec.shape[:axis], length, *spec.shape[axis + 1 :]]
    strides = [prod(spec.shape[dim + 1 :]) if count > 1 else 0 for dim, count in enumerate(counts)]
    box = [start * inner, start * inner, *counts, *strides, *strides]
    return Span(buffer, 0, size, spec.dtype.itemsize, np.array([box], np.int64))


def count_bytes(spans: Iterable[Span]) -> int:
    return sum([span.size * span.itemsize for span in spans])


def message_size(step: Step, limit: int, staging: int) -> int:
    """The bytes in each message of a step: few enough to stage a fold's terms, and as many sends, together."""
    return min(limit, max(staging // (2 * IN_FLIGHT * step.fan_in) // 64 * 64, 1024))


def in_waves(step: Step, rank: int, size: int, cost: Callable[[int, int], int], staging: int) -> Iterator[Step]:
    """Split a step whose streams need more than `staging` bytes, where one needs `cost(peer, its bytes)`.

    Each rank splits in its own places, but all take the streams in one global order. So the first unfinished stream is
    always open at both ends, and nobody waits for ever. Copies go by the distance from sender to receiver, which keeps
    all ranks busy. The terms of a fold must be open together, so folds go by their receiver.
    """
    folding = step.fan_in > 1
    streams: list[tuple[tuple[int, int], int, Send | Receive]] = []
    for send in step.sends:
        turn = send.peer if folding else (send.peer - rank) % size
        streams.append(((turn, 0), cost(send.peer, count_bytes(send.spans)), send))
    for index, receive in enumerate(step.receives):
        length = count_bytes(receive.spans)
        order = (rank, index) if folding or not receive.peers else ((rank - receive.peers[0]) % size, 0)
        streams.append((order, sum(cost(peer, length) for peer in receive.peers), receive))
    if step.lockstep or sum(stream[1] for stream in streams) <= staging:
        yield step
        return

    waves: list[list[Send | Receive]] = [[]]
    used = 0
    for _, same_turn in groupby(sorted(streams, key=lambda stream: stream[0]), key=lambda stream: stream[0]):
        together = list(same_turn)
        needed = sum(stream[1] for stream in together)
        if used and used + needed > staging:
            waves.append([])
            used = 0
        waves[-1] += [stream[2] for stream in together]
        used += needed
    for wave in waves:
        yield Step([s for s in wave if isinstance(s, Send)], [r for r in wave if isinstance(r, Receive)], step.fan_in)
