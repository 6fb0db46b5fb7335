"""The executor: threads that read, copy and write in steps, each within its share of the memory."""

import os
import re
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint import boxes, checksums
from layoutmath.checkpoint.checksums import Ledger, Piece, crc32
from layoutmath.checkpoint.moves import BAND, Step
from layoutmath.checkpoint.parsing import integer, integer_option
from layoutmath.checkpoint.stored import Checksum, Extent, Stored, locate
from layoutmath.checkpoint.team import Team
from layoutmath.core.kernels.copy import copy_table, get_threads
from layoutmath.core.values import Box
from layoutmath.errors import LayoutError
from layoutmath.models.replicas import primaries_among

Bytes = NDArray[np.uint8]
Task = TypeVar("Task")

MEMORY = "256M"
LEAST_MEMORY = 256
GAP = 4096  # bytes that are cheaper to read than to skip, since the system reads whole pages anyway
LONG_RUN = 64 << 10  # bytes that are worth a read of their own, straight to their place
_PER_THREAD = 2 << 20  # with less memory than this for each, fewer threads do better

_NOTHING: Bytes = np.empty(0, np.uint8)
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str, least: int = 1) -> int:
    """Bytes, from `4096`, `"256M"` or `"256MiB"`, which are binary, or `"5GB"`, which is decimal."""
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"{name} must be a number of bytes or text such as '256M', not {type(size).__name__}")
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise LayoutError(f"{name} is {size!r:.40}, but must be a size such as 4096, 256M or 5GB")
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        size = int(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))
    return integer(size, f"{name}, in bytes,", least)


class Worker:
    """One thread's buffers and open files, which it has while it is entered."""

    def __init__(self, stream: "Stream") -> None:
        self.stream = stream
        self.scratch = self.buffer = _NOTHING
        self.descriptors: dict[tuple[Path, int], int] = {}  # the most recently used is last
        self.bytes_read = 0

    def band(self, size: int) -> Bytes:
        if size > len(self.buffer):
            self.buffer = _NOTHING  # let go first: the two together might not fit
            self.buffer = np.empty(max(size, min(BAND, self.stream.room)), np.uint8)
        return self.buffer[:size]

    def _open(self, path: Path, flags: int) -> int:
        descriptor = self.descriptors.pop((path, flags), None)
        if descriptor is None:
            if len(self.descriptors) >= self.stream.open_files:
                os.close(self.descriptors.pop(next(iter(self.descriptors))))
            descriptor = os.open(path, flags)
        self.descriptors[path, flags] = descriptor
        return descriptor

    def __enter__(self) -> None:
        self.scratch = np.empty(self.stream.scratch, np.uint8)

    def __exit__(self, *exception: object) -> None:
        self.scratch = self.buffer = _NOTHING
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])

    def _read_file(self, path: Path, offset: int, out: Bytes) -> None:
        self.bytes_read += len(out)
        while len(out) and not self.stream.dry:
            try:
                count = os.preadv(self._open(path, os.O_RDONLY), [out.data], offset)
            except OSError as error:
                raise _named(error, path) from None
            if not count:
                raise LayoutError(f"{path} was truncated while it was read: it has no byte {offset}")
            offset, out = offset + count, out[count:]

    def write_file(self, path: Path, offset: int, data: Bytes) -> None:
        start, size = offset, len(data)
        try:
            descriptor = self._open(path, os.O_WRONLY)
            while len(data):
                count = os.pwrite(descriptor, data.data, offset)
                offset, data = offset + count, data[count:]
        except OSError as error:
            raise _named(error, path) from None
        if size >= LONG_RUN and hasattr(os, "posix_fadvise"):
            # This starts the write to the disk now, beside the copying, and not at the final sync.
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)

    def _crc(self, data: Bytes, crc: int = 0) -> int:
        return 0 if self.stream.dry else crc32(data.data, crc)

    def read(self, stored: Stored, start: int, out: Bytes, *, count_in: bool = True) -> None:
        """Bytes of a stored array. With `count_in`, they count towards its checksum, and need not be read again."""
        for offset, length in locate(stored.extents, start, len(out)):
            part, out = out[:length], out[length:]
            self._read_file(stored.path, offset, part)
            if count_in and self.stream.checks and stored.checksum is not None:
                self.stream.seen.add((stored.checksum, stored.extents[0][0]), [(offset, length, self._crc(part))])

    def crc_of(self, path: Path, extent: Extent) -> int:
        crc, end = 0, sum(extent)
        for offset in range(extent[0], end, len(self.scratch)):
            part = self.scratch[: end - offset]
            self._read_file(path, offset, part)
            crc = self._crc(part, crc)
        return crc

    def gather(self, out: Bytes, stored: Stored, parts: Sequence[Box]) -> None:
        """Copy boxes of cells from a stored array to `out`."""
        self.stream.will_check(stored)
        cell, strided = stored.dtype.cell, []
        for box in parts:
            size = boxes.run_length(box) * cell
            if size >= (1 if len(parts) == 1 else LONG_RUN):
                self.read(stored, box.src_offset * cell, out[box.dst_offset * cell :][:size])
            else:
                strided.append(box)

        # The scratch buffer stands for one stretch of the file after another. Only the needed runs of it are read.
        length, position = len(self.scratch) // cell, 0
        while rest := boxes.clip(strided, "src", position, 1 << 62, position):
            position = min(box.src_offset for box in rest)
            inside = boxes.clip(rest, "src", position, position + length)
            runs = boxes.source_runs(inside, GAP // cell)
            for start, stop in runs:
                worth = len(runs) == 1 or (stop - start) * cell >= LONG_RUN
                self.read(stored, (position + start) * cell, self.scratch[start * cell : stop * cell], count_in=worth)
            if not self.stream.dry:
                copy_table(_as_cells(out, cell), _as_cells(self.scratch, cell), boxes.table(inside), threads=1)
            position += length

    def fill(self, out: Bytes, step: Step) -> list[Bytes]:
        """Make a step's windows in `out`, and return each one's bytes."""
        move, cell = step.move, step.move.tensor._dtype.cell
        by_source: dict[int, list[Box]] = {}
        views, at = [], 0
        for index, start, stop in step.windows:
            target = move.route.targets[index]
            views.append(out[at * cell : (at + stop - start) * cell])
            if target.padded and not self.stream.dry:
                views[-1].fill(0)
            for source, parts in target.parts:
                if inside := boxes.clip(boxes.as_stored(parts, move.sources[source]), "dst", start, stop, at):
                    by_source.setdefault(source, []).extend(inside)
            at += stop - start
        for source, parts in by_source.items():
            self.gather(out, move.sources[source], parts)
        return views


def _named(error: OSError, path: Path) -> OSError:
    return OSError(error.errno, error.strerror, str(path))


def _as_cells(data: Bytes, cell: int) -> NDArray[Any]:
    return data.view("c16" if cell == 16 else f"u{cell}")


def bytes_of(array: NDArray[Any]) -> Bytes:
    """Of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


class Stream:
    """Shares out `memory`. Each thread gets a scratch buffer for reading, and `room` bytes for what it makes."""

    def __init__(self, memory: int | str, threads: int | None, *, checks: bool = True, dry: bool = False) -> None:
        memory = parse_size(memory, "memory", LEAST_MEMORY)
        # Threads also wait for the disk, so two help even on one core.
        wanted = max(get_threads(), 2) if threads is None else integer_option(threads, "threads", 1, 1024)
        file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare_files = 1024 if file_limit == resource.RLIM_INFINITY else min(file_limit // 4, 1024)
        count = max(min(wanted, memory // _PER_THREAD, spare_files), 1)
        self.open_files = max(spare_files // count, 1)
        self.scratch = min(memory // count // 4, BAND) // 16 * 16
        self.room = (memory // count - self.scratch) // 32 * 32
        self.checks, self.dry = checks, dry
        self.seen: Ledger[tuple[Checksum, int]] = Ledger()  # by array too, so that no piece spans two
        self.workers = [Worker(self) for _ in range(count)]

    @property
    def bytes_read(self) -> int:
        return sum(worker.bytes_read for worker in self.workers)

    def will_check(self, stored: Stored) -> None:
        if self.checks and stored.checksum is not None:
            self.seen.add((stored.checksum, stored.extents[0][0]))

    def run(self, tasks: Iterable[Task], work: Callable[[Worker, Task], None]) -> None:
        """Tasks begin in order. After a failure no more begin, and that of the earliest task is raised."""
        numbered, lock = enumerate(tasks), threading.Lock()
        failures: list[tuple[int, BaseException]] = []

        def serve(worker: Worker) -> None:
            number = -1
            try:
                with worker:
                    while not failures:
                        with lock:
                            item = next(numbered, None)
                        if item is None:
                            break
                        number = item[0]
                        work(worker, item[1])
            except BaseException as error:
                failures.append((number, error))

        threads = [threading.Thread(target=serve, args=(worker,)) for worker in self.workers[1:]]
        for thread in threads:
            thread.start()
        serve(self.workers[0])
        for thread in threads:
            thread.join()
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]

    def check_sums(self, team: Team) -> None:
        """Check every checksum that covers something that was read, once in the team, reading what nobody has yet."""
        mine: dict[str, Checksum] = {}
        pieces: dict[str, list[Piece]] = {}
        for (checksum, _), own in self.seen.items():
            key = f"{checksum.path}\0{checksum.covers}\0{checksum.expected}"
            mine[key] = checksum
            pieces.setdefault(key, []).extend(own)
        self.seen = Ledger()
        readers: dict[str, list[int]] = {}
        for rank, theirs in enumerate(team.share(pieces)):
            for key, found in theirs.items():
                readers.setdefault(key, []).append(rank)
                if rank != team.rank and key in mine:
                    pieces[key] += map(tuple, found)
        owners = primaries_among(((1, tuple(ranks)),) for ranks in readers.values())

        def check(worker: Worker, key: str) -> None:
            checksum = mine[key]
            found = checksums.total(checksum.parts, pieces[key], partial(worker.crc_of, checksum.path))
            if found != checksum.expected and not self.dry:
                raise LayoutError(
                    f"{checksum.path}: the checksum of {checksum.covers} is {found:08x},"
                    f" but should be {checksum.expected:08x}: {checksum.advice}"
                )

        with team.together():
            self.run((key for key, owner in zip(readers, owners, strict=True) if team.rank in owner), check)
