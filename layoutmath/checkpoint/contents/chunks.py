"""Chunks: the bytes that shards are stored in, wherever they come from.

A chunk is read by boxes that count bytes. A file is one chunk however many shards it has, so that neighbours share a
read. A new kind of chunk has only to say how it fills ranges of its bytes.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.checksums import Checksums, Progress
from layoutmath.checkpoint.storage.base import Bytes, EntryType, Location
from layoutmath.core.kernels import boxes
from layoutmath.core.kernels.boxes import DST, SRC
from layoutmath.core.kernels.copy import copy_table
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, expand, positions_by_value, starts_of

LONG_RUN = 64 << 10  # bytes that are worth a read of their own, straight to their place
ALIGNMENT = 16  # the widest element. Buffers are multiples of it, so that none ends inside an element.
_END = 1 << 62


class Ranges(NamedTuple):
    """Ranges of a chunk, ascending and disjoint, and the place of each in a buffer."""

    starts: Ints
    sizes: Ints
    places: Ints

    @staticmethod
    def one(start: int, size: int, place: int = 0) -> "Ranges":
        return Ranges(np.array([start]), np.array([size]), np.array([place]))

    def buffers(self, out: Bytes) -> Iterator[tuple[int, Bytes]]:
        """The start of each range, and the part of `out` that it fills."""
        for start, size, place in zip(*(column.tolist() for column in self), strict=True):
            yield start, out[place : place + size]

    def as_boxes(self) -> Ints:
        ones = np.ones_like(self.sizes)
        return np.column_stack([self.starts, self.places, self.sizes, ones, ones])


class Reader:
    """What one thread reads with: at most `memory` bytes of scratch buffers, and its count of the bytes read.

    `overflowed` names the tensors in which a cast has made a finite value infinite.
    `checks` is where all threads note what they read of checksums; None checks none. A `dry` reader only counts.
    """

    def __init__(self, memory: int, checks: "dict[Chunk, Progress] | None" = None, dry: bool = False) -> None:
        self.memory, self.checks, self.dry = memory, checks, dry
        self.bytes_read = 0
        self.overflowed: set[str] = set()
        self._buffers: list[Bytes] = []
        self._depth = 0

    @contextmanager
    def scratch(self) -> Iterator[Bytes]:
        """A buffer. Chunks that are made of others nest these, and each is half as long as the one around it."""
        if self._depth == len(self._buffers):
            size = self.memory >> (self._depth + 1)
            self._buffers.append(np.empty(max(size - size % ALIGNMENT, ALIGNMENT), np.uint8))
        self._depth += 1
        try:
            yield self._buffers[self._depth - 1]
        finally:
            self._depth -= 1


class Chunk:
    """Bytes that can be read in any order, from any thread. `str` names them for a message."""

    gap = 0  # bytes that are cheaper to read than to skip
    checksums: Checksums | None = None
    ranks: Collection[int] = ()  # those whose files it is in, if the checkpoint has a folder for each

    @property
    def transposed(self) -> bool:
        """Whether a range of this chunk is spread over all its storage, so that it is best read in long ones."""
        return False

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        raise NotImplementedError

    def origin(self, position: int) -> str:
        """Where this byte is stored."""
        return str(self)

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        """Copy simplified boxes of bytes from this chunk to `out`."""
        sums, progress = self.checksums, None
        if sums is not None and reader.checks is not None:
            progress = reader.checks.get(self) or reader.checks.setdefault(self, Progress.none(sums))
            wanted = progress.require(sums, *boxes.spans(table, SRC))

        def fetch(ranges: Ranges, buffer: Bytes) -> None:
            self.read_ranges(ranges, buffer, reader)
            if sums is not None and progress is not None:
                progress.add(sums, wanted, *ranges, None if reader.dry else buffer)

        lengths = boxes.run_lengths(table)
        direct = lengths >= (1 if len(table) == 1 else max(LONG_RUN, self.gap))
        for row in np.flatnonzero(direct):
            fetch(Ranges.one(table[row, SRC], lengths[row], table[row, DST]), out)

        # The scratch buffer stands for one stretch of the chunk after another. Only the needed ranges of it are read.
        table = table[~direct]
        while len(table):
            with reader.scratch() as scratch:
                position = int(table[:, SRC].min())
                inside, _ = boxes.clip(table, SRC, position, position + len(scratch))
                table, _ = boxes.clip(table, SRC, position + len(scratch), _END)
                starts, stops = _ranges_to_read(inside, self.gap, is_checked=progress is not None)
                fetch(Ranges(starts, stops - starts, starts - position), scratch)
                if not reader.dry:
                    inside[:, SRC] -= position
                    copy_table(out, scratch, inside, threads=1)


def bytes_in(table: Ints) -> int:
    return int(table[:, 2 : 2 + table.shape[1] // 3].prod(axis=1).sum())


def _ranges_to_read(table: Ints, gap: int, *, is_checked: bool) -> tuple[Ints, Ints]:
    """Boxes that take as many bytes as they span leave no gaps, so their many rows need not be listed.

    A checksum needs the gaps too. If they are only half, it is best to read them now.
    """
    starts, stops = boxes.spans(table, SRC)
    start, stop = starts.min(keepdims=True), stops.max(keepdims=True)
    if gap and bytes_in(table) * (2 if is_checked else 1) >= stop[0] - start[0]:
        return start, stop
    return boxes.source_ranges(table, gap)


class ReadItems(NamedTuple):
    """Boxes of bytes, each from one of several chunks, into one buffer."""

    table: Ints
    chunk_of: Ints
    chunks: Sequence[Chunk]

    def read(self, out: Bytes, reader: Reader) -> None:
        for number, rows in positions_by_value(self.chunk_of):
            self.chunks[number].read(self.table[rows], out, reader)

    def origin(self, place: int) -> str:
        """Where the byte at this place of the buffer is stored."""
        parts, rows = boxes.clip(self.table, DST, place, place + 1)
        return self.chunks[self.chunk_of[rows[0]]].origin(parts[0, SRC]) if len(parts) else "padding"


class File(Chunk):
    """One version of a file in a store. Every read is of the version that was there when it was opened."""

    array_starts: Sequence[int] | Ints = ()  # where its arrays are, if its format tells

    def __init__(self, location: Location) -> None:
        entry = location.entry()
        if entry is None or entry.type is not EntryType.FILE:
            raise LayoutError(f"{location} is missing, or is no file")
        self.location, self.size, self.version = location, entry.size, entry.version
        self.gap = location.store.gap

    def __str__(self) -> str:
        return str(self.location)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        reader.bytes_read += int(ranges.sizes.sum())
        if not reader.dry:
            self.location.store.read_into(self.location.path, self.version, ranges.buffers(out))

    def another(self) -> "File":
        """The same version of this file as a chunk of its own, which can have other checksums."""
        return copy.copy(self)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """For headers. At the end of the file there are fewer."""
        data = np.empty(max(min(size, self.size - offset), 0), np.uint8)
        self.location.store.read_into(self.location.path, self.version, [(offset, data)])
        return data.tobytes()

    def check_unchanged(self) -> None:
        entry = self.location.entry()
        if entry is None or entry.version != self.version:
            raise LayoutError(f"{self} was changed while the checkpoint was read; run again when it has been saved")


class Mapped(Chunk):
    """Bytes that boxes of other chunks make up. Where no box reaches, a `padded` chunk has zeros."""

    def __init__(self, items: ReadItems, *, padded: bool = False, transposed: bool = False) -> None:
        self.items, self.padded, self._transposed = items, padded, transposed
        parts = [items.chunks[number] for number in set(items.chunk_of.tolist())]
        self.ranks = {rank for part in parts for rank in part.ranks}
        self.gap = 0 if transposed else min((part.gap for part in parts), default=0)

    @staticmethod
    def joined(chunk: Chunk, starts: Sequence[int], sizes: Sequence[int]) -> "Mapped":
        """Ranges of a chunk, back to back."""
        table = Ranges(np.array(starts), np.array(sizes), starts_of(sizes)[:-1]).as_boxes()[np.array(sizes) > 0]
        return Mapped(ReadItems(table, np.zeros(len(table), np.int64), [chunk]))

    @staticmethod
    def strided(chunk: Chunk, offset: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]) -> "Mapped":
        """An array with elements, in C order. It starts at the byte `offset`, and `strides` count elements."""
        in_order = [prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
        stored = [stride * itemsize if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
        table = boxes.simplify(np.array([[offset, 0, *shape, itemsize, *stored, 1, *in_order, 1]], np.int64))
        steps = [step for step in stored if step]
        return Mapped(ReadItems(table, np.zeros(1, np.int64), [chunk]), transposed=steps != sorted(steps)[::-1])

    def __str__(self) -> str:
        return str(self.items.chunks[self.items.chunk_of[0]]) if len(self.items.table) else "padding"

    @property
    def transposed(self) -> bool:
        return self._transposed

    def origin(self, position: int) -> str:
        return self.items.origin(position)

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        is_one_range = len(self.items.table) == 1 and not self.padded and boxes.run_lengths(self.items.table)[0]
        if not is_one_range or self.checksums is not None:
            super().read(table, out, reader)
            return
        shifted = table.copy()
        shifted[:, SRC] += self.items.table[0, SRC]
        self.items.chunks[self.items.chunk_of[0]].read(shifted, out, reader)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        if self.padded and not reader.dry:
            for _, buffer in ranges.buffers(out):
                buffer.fill(0)
        stops = ranges.starts + ranges.sizes
        box_starts, box_stops = boxes.spans(self.items.table, DST)
        first = np.searchsorted(stops, box_starts, "right")
        rows, touched = expand(first, np.maximum(np.searchsorted(ranges.starts, box_stops) - first, 0))
        parts, kept = boxes.clip(self.items.table[rows], DST, ranges.starts[touched], stops[touched])
        parts[:, DST] += (ranges.places - ranges.starts)[touched[kept]]
        ReadItems(parts, self.items.chunk_of[rows[kept]], self.items.chunks).read(out, reader)


class Array(Chunk):
    """An array in memory, with any strides, as its bytes in C order."""

    def __init__(self, array: NDArray[Any], label: str) -> None:
        self.bytes, self.label = bytes_of(array), label

    def __str__(self) -> str:
        return self.label

    def read(self, table: Ints, out: Bytes, reader: Reader) -> None:
        if self.bytes.flags.c_contiguous:
            copy_table(out, self.bytes, table, threads=1)
        else:
            super().read(table, out, reader)

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        for start, buffer in ranges.buffers(out):
            copy_table(buffer, self.bytes, boxes_of_range(self.bytes.shape, SRC, start, len(buffer)), threads=1)


class Absent(Chunk):
    """Bytes that are known of, but are not here. That is an error only for whoever reads them."""

    def __init__(self, label: str, reason: str = "its bytes are not here") -> None:
        self.label, self.reason = label, reason

    def __str__(self) -> str:
        return self.label

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        raise LayoutError(f"{self.label}: {self.reason}")


def bytes_of(array: NDArray[Any]) -> Bytes:
    """A view of an array's bytes: flat if it is contiguous, and otherwise with one more dim for those of an element."""
    return array.reshape(-1).view(np.uint8) if array.flags.c_contiguous else array[..., None].view(np.uint8)


def boxes_of_range(shape: Sequence[int], side: int, start: int, size: int) -> Ints:
    """Boxes between a range of a strided array, which is on this side, and a buffer that holds just that range."""
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    table, _ = boxes.clip(np.array([[0, 0, *shape, *strides, *strides]], np.int64), side, start, start + size)
    table[:, DST if side == SRC else SRC] -= start
    return table
