"""The one executor: threads that fill portions of a plan and hand them to a sink, each within its share of memory.

`reshard`, `load`, `save` and `verify` differ only in the chunks that a plan reads and in the sink.
"""

import resource
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.contents import checksums
from layoutmath.checkpoint.contents.checksums import Checksums, Piece, Progress
from layoutmath.checkpoint.contents.chunks import ALIGNMENT, Chunk, Ranges, Reader
from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.parsing import integer_option, listing, parse_size
from layoutmath.checkpoint.planner import BUFFER, CheckpointPlan, Portion
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.core.kernels.copy import get_threads
from layoutmath.distributed.group import Group
from layoutmath.models.batches import Ints
from layoutmath.models.replicas import primaries_among

MEMORY = "256M"
LEAST_MEMORY = 256
_PER_THREAD = 2 << 20  # with less memory than this for each, fewer threads do better
_PER_REQUEST = 16 << 20  # the same, where each read is a request; and the length of a portion there

Task = TypeVar("Task")
ProgressCallback = Callable[[int, int], object]


class Sink:
    """Where the portions go. This one drops them."""

    spares = 0  # further buffers, each as long as the portion's, that `take` gets to work in
    in_order = False  # whether `take` gets one portion at a time, in their order

    def own_buffer(self, portion: Portion) -> Bytes | None:
        """The memory to make a portion in, if the sink has it. Such a portion is not given to `take`."""
        return None

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        """Called from many threads at once, unless `in_order`. The buffers are used again when it returns."""


class _Turns:
    """Which of the numbered tasks have ended, and how."""

    def __init__(self) -> None:
        self.failures: list[tuple[int, BaseException]] = []
        self._next = 0  # if the tasks wait for their turns
        self._changed = threading.Condition()

    def wait_for(self, number: int) -> bool:
        """Until the tasks before this one have ended. False if any has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self.failures or self._next == number)
        return not self.failures

    def end(self, number: int, failure: BaseException | None = None) -> None:
        with self._changed:
            self._next = number + 1
            if failure is not None:
                self.failures.append((number, failure))
            self._changed.notify_all()


class _Thread:
    """The memory of one thread, and the number of its task."""

    def __init__(self, reader: Reader, budget: int, turns: _Turns) -> None:
        self.reader, self.budget, self.turns = reader, budget, turns
        self.task = -1
        self._buffer: Bytes = np.empty(0, np.uint8)

    def buffer(self, size: int) -> Bytes:
        if size > len(self._buffer):
            del self._buffer  # first, since the two together might not fit
            self._buffer = np.empty(max(size, min(BUFFER, self.budget)), np.uint8)
        return self._buffer[:size]

    def wait_for_turn(self) -> bool:
        return self.turns.wait_for(self.task)


class Executor:
    """Shares out `memory`: each thread gets scratch buffers for reading, and a `budget` for the portion that it makes.

    With `checks`, it keeps track of the checksums of what it reads, for `check_sums`. If `dry`, it only counts bytes.
    """

    def __init__(self, memory: int | str, threads: int | None, *, checks: bool = True, dry: bool = False) -> None:
        self.memory = parse_size(memory, "memory", LEAST_MEMORY)
        self._most_threads = None if threads is None else integer_option(threads, "threads", 1, 1024)
        self._requests = 0  # that are worth making at once
        self._share_out(self.memory)
        self.checks: dict[Chunk, Progress] | None = {} if checks else None
        self._told: dict[tuple[Chunk, int], int] = {}  # of the pieces of each checksum, how many `new_pieces` has given
        self.dry = dry
        self.bytes_read = 0
        self.overflowed: set[str] = set()  # of all its readers

    def _share_out(self, memory: int) -> None:
        # Threads also wait for the disk, so two help even on one core. Each has one file open at a time.
        wanted = self._most_threads or max(2, min(self._requests, memory // _PER_REQUEST) or get_threads())
        file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare_files = wanted if file_limit == resource.RLIM_INFINITY else file_limit // 4
        self.threads = max(min(wanted, memory // _PER_THREAD, spare_files), 1)
        each = memory // self.threads
        self.scratch = each // 2 if self._requests else min(each // 4, 2 * BUFFER)
        self.budget = each - self.scratch
        self.length = _PER_REQUEST if self._requests else BUFFER

    def read_from(self, *sources: Checkpoint) -> None:
        """Over a network, there are more threads and longer reads."""
        places = [source._origin.location for source in sources]
        self._requests = max((place.store.concurrency for place in places if place is not None), default=0)
        self._share_out(self.memory)

    def lend_half(self) -> int:
        """Leave half of the memory to the sink, and return its size."""
        self._share_out(self.memory // 2)
        return self.memory // 2

    @contextmanager
    def half_lent(self) -> Iterator[int]:
        """The same for a while."""
        yield self.lend_half()
        self._share_out(self.memory)

    def _portions(self, plan: CheckpointPlan, sink: Sink, items: Ints | None, share: Group | None) -> Iterator[Portion]:
        """A rank's portions: a consecutive part of the bytes."""
        budget = self.budget // (1 + sink.spares) // ALIGNMENT * ALIGNMENT
        total, position = _bytes_of(plan, items), 0
        for portion in plan.portions(budget, items, self.length):
            size = portion.nbytes
            if share is None or (2 * position + size) * share.size // (2 * total) == share.rank:
                yield portion
            position += size

    def bytes_to_make(self, plan: CheckpointPlan, sink: Sink, items: Ints | None, share: Group | None) -> int:
        """What this rank would make in a `run`."""
        if share is None or share.size == 1:
            return _bytes_of(plan, items)
        return sum(portion.nbytes for portion in self._portions(plan, sink, items, share))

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
        mine = 0 if progress is None else self.bytes_to_make(plan, sink, items, share)
        report = None if progress is None else lambda done: progress(done, mine)
        self.make(plan, self._portions(plan, sink, items, share), sink, report)

    def make(
        self,
        plan: CheckpointPlan,
        portions: Iterable[Portion],
        sink: Sink,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        """`progress` is told the bytes that have been made so far."""
        lock, done = threading.Lock(), 0

        def work(thread: _Thread, portion: Portion) -> None:
            nonlocal done
            size, own = portion.nbytes, sink.own_buffer(portion)
            memory = thread.buffer(size * (1 + sink.spares)) if own is None else own
            if plan.is_padded(portion) and not self.dry:
                memory[:size] = 0
            plan.reads(portion).read(memory[:size], thread.reader)
            if own is None and (not sink.in_order or thread.wait_for_turn()):
                sink.take(portion, memory[:size], memory[size:], thread.reader)
            if progress is not None:
                with lock:
                    done += size
                    progress(done)

        self._on_threads(portions, work, self.checks)

    def _on_threads(
        self, tasks: Iterable[Task], work: Callable[[_Thread, Task], None], checks: dict[Chunk, Progress] | None
    ) -> None:
        """Tasks begin in order. After a failure no more begin, and that of the earliest task is raised."""
        numbered, lock, turns = enumerate(tasks), threading.Lock(), _Turns()
        failures = turns.failures

        def serve() -> None:
            thread = _Thread(Reader(self.scratch, checks, self.dry), self.budget, turns)
            try:
                while not failures:
                    with lock:
                        task = next(numbered, None)
                    if task is None:
                        break
                    thread.task = task[0]
                    work(thread, task[1])
                    turns.end(thread.task)
            except BaseException as error:
                turns.end(thread.task, error)
            with lock:
                self.bytes_read += thread.reader.bytes_read
                self.overflowed |= thread.reader.overflowed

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

    def new_pieces(self) -> dict[str, list[Piece]]:
        """What has been read of each checksum since the last call."""
        found: dict[str, list[Piece]] = {}
        for chunk, progress in (self.checks or {}).items():
            assert chunk.checksums is not None
            for number, pieces in progress.pieces.items():
                if (told := self._told.get((chunk, number), 0)) < len(pieces):
                    found.setdefault(_key(chunk.checksums, number), []).extend(pieces[told:])
                    self._told[chunk, number] = len(pieces)
        return found

    def assume_read(self, plan: CheckpointPlan, items: Ints, pieces: Mapping[str, list[Piece]]) -> None:
        """An earlier run made these items and saw these `pieces`. `check_sums` is to finish their checksums too."""
        if self.checks is None:
            return
        dry = Executor(self.memory, self.threads, dry=True)
        dry.run(plan, Sink(), items)
        for chunk, used in (dry.checks or {}).items():
            assert chunk.checksums is not None
            progress = self.checks.setdefault(chunk, Progress.none(chunk.checksums))
            progress.needed |= used.needed
            for number in progress.pending(chunk.checksums):
                progress.pieces[number] += pieces.get(_key(chunk.checksums, number), ())
                self._told[chunk, number] = len(progress.pieces[number])

    def warn_of_overflows(self, group: Group, advice: str = "") -> None:
        """On every rank, of those of any."""
        if names := sorted(set().union(*group.share(sorted(self.overflowed)))):
            warnings.warn(f"finite values of {listing(names, 1000)} became infinite in the cast{advice}", stacklevel=3)

    def check_sums(self, group: Group) -> None:
        """Finish every checksum that covers something that was used: once in the group, reading what no rank has."""
        mine: dict[str, tuple[Chunk, int]] = {}
        pieces: dict[str, list[Piece]] = {}
        for chunk, progress in (self.checks or {}).items():
            assert chunk.checksums is not None
            sums = chunk.checksums
            for number in progress.pending(sums):
                key = _key(sums, number)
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


def _bytes_of(plan: CheckpointPlan, items: Ints | None) -> int:
    return int(plan.sizes.sum() if items is None else plan.sizes[items].sum())


def _key(sums: Checksums, number: int) -> str:
    """The same in every process."""
    return f"{sums.owner}\0{sums.covers(number)}\0{sums.starts[number]}\0{sums.expected[number]}"


def _crc_of(chunk: Chunk, reader: Reader, start: int, stop: int) -> int:
    crc = 0
    with reader.scratch() as scratch:
        for offset in range(start, stop, len(scratch)):
            part = scratch[: stop - offset]
            chunk.read_ranges(Ranges.one(offset, len(part)), part, reader)
            if not reader.dry:
                crc = crc32(part.data, crc)
    return crc
