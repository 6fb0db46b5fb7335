"""The one executor: threads that fill portions of a plan and hand them to a sink, each within its share of memory.

`reshard`, `load`, `save` and `verify` differ only in the chunks that a plan reads and in the sink.
"""

import resource
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint import checksums
from layoutmath.checkpoint.checksums import Piece, Progress
from layoutmath.checkpoint.chunks import ALIGNMENT, Chunk, Ranges, Reader
from layoutmath.checkpoint.parsing import integer_option, parse_size
from layoutmath.checkpoint.planner import BUFFER, CheckpointPlan, Portion
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.core.kernels.copy import get_threads
from layoutmath.distributed.group import Group
from layoutmath.models.batches import Ints
from layoutmath.models.replicas import primaries_among

MEMORY = "256M"
LEAST_MEMORY = 256
_PER_THREAD = 2 << 20  # with less memory than this for each, fewer threads do better

Task = TypeVar("Task")
ProgressCallback = Callable[[int, int], object]


class Sink:
    """Where the portions go. This one drops them."""

    spares = 0  # further buffers, each as long as the portion's, that `take` gets to work in

    def own_buffer(self, portion: Portion) -> Bytes | None:
        """The memory to make a portion in, if the sink has it. Such a portion is not given to `take`."""
        return None

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        """Called from many threads at once. The buffers are used again when it returns."""


class _Thread:
    """The memory of one thread."""

    def __init__(self, reader: Reader, budget: int) -> None:
        self.reader, self.budget = reader, budget
        self._buffer: Bytes = np.empty(0, np.uint8)

    def buffer(self, size: int) -> Bytes:
        if size > len(self._buffer):
            del self._buffer  # first, since the two together might not fit
            self._buffer = np.empty(max(size, min(BUFFER, self.budget)), np.uint8)
        return self._buffer[:size]


class Executor:
    """Shares out `memory`: each thread gets scratch buffers for reading, and a `budget` for the portion that it makes.

    With `checks`, it keeps track of the checksums of what it reads, for `check_sums`. If `dry`, it only counts bytes.
    """

    def __init__(self, memory: int | str, threads: int | None, *, checks: bool = True, dry: bool = False) -> None:
        self.memory = memory = parse_size(memory, "memory", LEAST_MEMORY)
        # Threads also wait for the disk, so two help even on one core. Each has one file open at a time.
        wanted = max(get_threads(), 2) if threads is None else integer_option(threads, "threads", 1, 1024)
        file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare_files = wanted if file_limit == resource.RLIM_INFINITY else file_limit // 4
        self.threads = max(min(wanted, memory // _PER_THREAD, spare_files), 1)
        self.scratch = min(memory // self.threads // 4, 2 * BUFFER)
        self.budget = memory // self.threads - self.scratch
        self.checks: dict[Chunk, Progress] | None = {} if checks else None
        self.dry = dry
        self.bytes_read = 0

    def run(
        self,
        plan: CheckpointPlan,
        sink: Sink,
        items: Ints | None = None,
        *,
        share: Group | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Make these items, or all. The ranks of `share` each make their part, and must have the same `budget`."""
        budget = self.budget // (1 + sink.spares) // ALIGNMENT * ALIGNMENT
        total = int(plan.sizes.sum() if items is None else plan.sizes[items].sum())
        portions = partial(_share_of, partial(plan.portions, budget, items), total, share)
        mine = total if share is None or share.size == 1 else sum(portion.nbytes for portion in portions())
        lock, done = threading.Lock(), 0

        def work(thread: _Thread, portion: Portion) -> None:
            nonlocal done
            size, own = portion.nbytes, sink.own_buffer(portion)
            memory = thread.buffer(size * (1 + sink.spares)) if own is None else own
            if plan.is_padded(portion) and not self.dry:
                memory[:size] = 0
            plan.reads(portion).read(memory[:size], thread.reader)
            if own is None:
                sink.take(portion, memory[:size], memory[size:], thread.reader)
            if progress is not None:
                with lock:
                    done += size
                    progress(done, mine)

        self._on_threads(portions(), work, self.checks)

    def _on_threads(
        self, tasks: Iterable[Task], work: Callable[[_Thread, Task], None], checks: dict[Chunk, Progress] | None
    ) -> None:
        """Tasks begin in order. After a failure no more begin, and that of the earliest task is raised."""
        numbered, lock = enumerate(tasks), threading.Lock()
        failures: list[tuple[int, BaseException]] = []

        def serve() -> None:
            number, thread = -1, _Thread(Reader(self.scratch, checks, self.dry), self.budget)
            try:
                while not failures:
                    with lock:
                        task = next(numbered, None)
                    if task is None:
                        break
                    number = task[0]
                    work(thread, task[1])
            except BaseException as error:
                failures.append((number, error))
            with lock:
                self.bytes_read += thread.reader.bytes_read

        helpers = []
        with suppress(RuntimeError):  # under a limit on memory or on processes, fewer threads do the work
            for _ in range(self.threads - 1):
                (helper := threading.Thread(target=serve)).start()
                helpers.append(helper)
        serve()
        for helper in helpers:
            helper.join()
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]

    def check_sums(self, group: Group) -> None:
        """Finish every checksum that covers something that was used: once in the group, reading what no rank has."""
        mine: dict[str, tuple[Chunk, int]] = {}
        pieces: dict[str, list[Piece]] = {}
        for chunk, progress in (self.checks or {}).items():
            assert chunk.checksums is not None
            sums = chunk.checksums
            for number in progress.pending(sums):
                key = f"{sums.owner}\0{sums.covers(number)}\0{sums.starts[number]}\0{sums.expected[number]}"
                mine[key] = chunk, number
                pieces.setdefault(key, []).extend(progress.pieces[number])
        readers: dict[str, list[int]] = {}
        for rank, theirs in enumerate(group.share(pieces)):
            for key, found in theirs.items():
                readers.setdefault(key, []).append(rank)
                if rank != group.rank and key in mine:
                    pieces[key] += map(tuple, found)
        checkers = primaries_among(((1, tuple(ranks)),) for ranks in readers.values())

        def check(thread: _Thread, key: str) -> None:
            chunk, number = mine[key]
            sums = chunk.checksums
            assert sums is not None
            found = checksums.combine(sums.parts(number), pieces[key], partial(_crc_of, chunk, thread.reader))
            if found != sums.expected[number] and not self.dry:
                if not sums.may_be_stale:
                    raise sums.mismatch(number, found)
                warnings.warn(str(sums.mismatch(number, found)), stacklevel=2)

        with group.together():
            own = (key for key, ranks in zip(readers, checkers, strict=True) if group.rank in ranks)
            self._on_threads(own, check, None)


def _share_of(portions: Callable[[], Iterator[Portion]], total: int, group: Group | None) -> Iterator[Portion]:
    """A rank's portions: a consecutive part of the bytes."""
    position = 0
    for portion in portions():
        size = portion.nbytes
        if group is None or (2 * position + size) * group.size // (2 * total) == group.rank:
            yield portion
        position += size


def _crc_of(chunk: Chunk, reader: Reader, start: int, stop: int) -> int:
    crc = 0
    with reader.scratch() as scratch:
        for offset in range(start, stop, len(scratch)):
            part = scratch[: stop - offset]
            chunk.read_ranges(Ranges.one(offset, len(part)), part, reader)
            if not reader.dry:
                crc = crc32(part.data, crc)
    return crc
