"""CRC-32s of data that is read or written in any order, by any thread or rank: those of the pieces are combined."""

import threading
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, expand

SHORT = 64 << 10  # bytes: a piece that is shorter is cheaper to read again than to keep track of

Span = tuple[int, int]  # a start and a stop
Piece = tuple[int, int, int]  # a start, a stop, and the CRC of the bytes between them


class Literal(NamedTuple):
    """Bytes that a checksum covers and that are not in the file."""

    size: int
    crc: int

    @staticmethod
    def of(data: bytes) -> "Literal":
        return Literal(len(data), crc32(data))

    @staticmethod
    def zeros(size: int) -> "Literal":
        crc, block, length = 0, crc32(b"\0"), 1
        while length <= size:
            if size & length:
                crc = crc32_combine(crc, block, length)
            block, length = crc32_combine(block, block, length), 2 * length
        return Literal(size, crc)


def crcs(data: Bytes, starts: Ints, sizes: Ints) -> Ints:
    """The CRC of each range of `data`."""
    view = data.data
    bounds = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.array([crc32(view[start:stop]) for start, stop in bounds], np.int64)


def add_piece(pieces: list[Piece], piece: Piece) -> None:
    """Keep them sorted, and join those that touch, so that their number does not grow with the bytes."""
    start, stop, crc = piece
    if (at := bisect_left(pieces, (stop,))) < len(pieces) and pieces[at][0] == stop:
        _, end, following = pieces.pop(at)
        stop, crc = end, crc32_combine(crc, following, end - stop)
    if (at := bisect_left(pieces, (start,))) and pieces[at - 1][1] == start:
        first, _, preceding = pieces.pop(at - 1)
        start, crc = first, crc32_combine(preceding, crc, stop - start)
    insort(pieces, (start, stop, crc))


def combine(parts: Iterable[Span | Literal], pieces: Iterable[Piece], fetch: Callable[[int, int], int]) -> int:
    """The CRC of `parts` joined. `fetch(start, stop)` gives that of bytes that none of the `pieces` covers."""
    known = sorted(pieces, key=lambda piece: (piece[0], -piece[1]))
    crc = 0
    for part in parts:
        if isinstance(part, Literal):
            crc = crc32_combine(crc, part.crc, part.size)
            continue
        position, end = part
        inside = known[bisect_left(known, (position,)) : bisect_left(known, (end,))]
        for start, stop, piece in [*inside, (end, end, 0)]:
            if position <= start and stop <= end:
                if position < start:
                    crc = crc32_combine(crc, fetch(position, start), start - position)
                crc, position = crc32_combine(crc, piece, stop - start), stop
    return crc


@dataclass(eq=False)
class Checksums:
    """The CRC-32s that ranges of a chunk must have. The ranges are ascending, and do not overlap.

    As a rule each range has its own `expected`. With `joined`, there is one for those parts together.
    """

    owner: str  # the file, for messages
    starts: Ints
    stops: Ints
    expected: Ints
    names: Sequence[str] | None = None  # the tensor that each range is; else they are "the file"
    joined: Sequence[Span | Literal] | None = None
    advice: str = "the file is damaged"
    may_be_stale: bool = False  # a mismatch is then only worth a warning

    @staticmethod
    def single(owner: str, start: int, stop: int, expected: int, name: str | None = None) -> "Checksums":
        return Checksums(owner, np.array([start]), np.array([stop]), np.array([expected]), [name] if name else None)

    def overlapping(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Every pair of one of the given ranges and one of these that share a byte, as their two numbers."""
        first = np.searchsorted(self.stops, starts, "right")
        return expand(first, np.maximum(np.searchsorted(self.starts, stops) - first, 0))

    def parts(self, number: int) -> Sequence[Span | Literal]:
        return self.joined or [(int(self.starts[number]), int(self.stops[number]))]

    def covers(self, number: int) -> str:
        return "the file" if self.names is None else f"tensor {self.names[number]!r}"

    def mismatch(self, number: int, found: int) -> LayoutError:
        return LayoutError(
            f"{self.owner}: the checksum of {self.covers(number)} is {found:08x},"
            f" but should be {self.expected[number]:08x}: {self.advice}"
        )


@dataclass
class Progress:
    """For each range of some `Checksums`: whether a read needed it, whether it is checked, and its pieces so far."""

    needed: np.ndarray[tuple[int], np.dtype[np.bool_]]
    checked: np.ndarray[tuple[int], np.dtype[np.bool_]]
    pieces: defaultdict[int, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def none(sums: Checksums) -> "Progress":
        return Progress(np.zeros(len(sums.starts), bool), np.zeros(len(sums.starts), bool))

    def require(self, sums: Checksums, starts: Ints, stops: Ints) -> Ints:
        """Note that these bytes are used, and return the numbers of the ranges that cover them."""
        numbers = sums.overlapping(starts, stops)[1]
        self.needed[numbers] = True
        return numbers

    def add(self, sums: Checksums, wanted: Ints, starts: Ints, sizes: Ints, places: Ints, data: Bytes | None) -> None:
        """Count in what was just read to `places` in `data`, as far as it is of the `wanted` ranges.

        Short ranges that were read whole are checked at once. A dry run has no data.
        """
        reads, numbers = sums.overlapping(starts, starts + sizes)
        first = np.maximum(starts[reads], sums.starts[numbers])
        lengths = np.minimum((starts + sizes)[reads], sums.stops[numbers]) - first
        whole = lengths == sums.stops[numbers] - sums.starts[numbers]
        is_wanted = np.zeros(len(sums.starts), bool)
        is_wanted[wanted] = True
        kept = np.flatnonzero(is_wanted[numbers] & (whole | (lengths >= SHORT) | (len(starts) == 1)))
        numbers, first, lengths = numbers[kept], first[kept], lengths[kept]
        at = first + (places - starts)[reads[kept]]
        found = np.zeros_like(first) if data is None else crcs(data, at, lengths)

        final = whole[kept] & (lengths < SHORT) & (sums.joined is None)
        if final.any():
            wrong = final & (found != sums.expected[numbers])
            if data is not None and wrong.any():
                raise sums.mismatch(numbers[wrong][0], found[wrong][0])
            self.checked[numbers[final]] = True
        rest = (column[~final].tolist() for column in (numbers, first, first + lengths, found))
        with self.lock:
            for number, start, stop, crc in zip(*rest, strict=True):
                if sums.joined:  # where a piece must stay within one part
                    self.pieces[0].append((start, stop, crc))
                else:
                    add_piece(self.pieces[number], (start, stop, crc))

    def pending(self, sums: Checksums) -> list[int]:
        """The checksums that cover something that was used, and that are still to be checked."""
        if sums.joined is not None:
            return [0] if self.needed.any() else []
        return [int(number) for number in np.flatnonzero(self.needed & ~self.checked)]
