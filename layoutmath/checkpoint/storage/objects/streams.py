"""Files that go up while they are made, each from its start to its end, within a cap on memory.

S3 takes at most 10,000 parts of 5 MiB to 5 GiB each, and so does Google Cloud. Azure's limits are wider.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.storage.objects.requests import CONCURRENCY
from layoutmath.errors import LayoutError

LEAST_PART, MOST_PART, MOST_PARTS = 5 << 20, 5 << 30, 10_000
PIECE = 1 << 20  # bytes that are handed over at a time
_QUEUED = 2 * PIECE
_MOST_IN_FLIGHT = 8  # parts of one file

# From a file's name, its size, its pieces and the number of its parts that may be in flight, to its version.
Send = Callable[[str, int, Iterator[Bytes], int], str]


def part_size(size: int) -> int:
    return max(LEAST_PART, -(-size // (MOST_PARTS * PIECE)) * PIECE)


def _memory_for(size: int, in_flight: int) -> int:
    return min(size, in_flight * part_size(size) + _QUEUED + PIECE)


class _Abandoned(Exception):
    """Raised among a file's pieces, it makes the store discard the parts that it has."""


@dataclass
class _Stream:
    size: int
    memory: int
    written: int = 0
    queued: int = 0
    pieces: deque[Bytes] = field(default_factory=deque)


class Streams:
    """Each open file has a thread that sends it. `write` waits while those are behind, and raises their failures."""

    def __init__(self, send: Send) -> None:
        self.send = send
        self.versions: dict[str, str] = {}  # of the files that are up
        self.memory, self.in_flight = 4 * LEAST_PART, 2
        self._open: dict[str, _Stream] = {}
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def share_out(self, memory: int, size: int, wanted: int) -> int:
        """How many of `wanted` files, of up to `size` bytes, may be written side by side."""
        if part_size(size) > MOST_PART:
            raise LayoutError(f"a file would have {size:,} bytes, which no bucket takes; make more files")
        if memory < (least := _memory_for(size, 1)):
            needed = -(-2 * least // (1 << 20))
            raise LayoutError(f"a file of {size:,} bytes goes up in parts that need a --memory of {needed}M")
        lanes = max(min(wanted, memory // max(_memory_for(size, 2), 1), 4 * CONCURRENCY), 1)
        # Where there is room for one more file, the next begins while the last parts of one are in flight.
        spare = (memory // (lanes + 1) - _QUEUED - PIECE) // part_size(size)
        self.memory = memory
        self.in_flight = min(max(spare, 2 if memory >= _memory_for(size, 2) else 1), _MOST_IN_FLIGHT)
        return lanes

    def write(self, name: str, size: int, offset: int, parts: Sequence[Bytes]) -> None:
        """The file begins with the first call, and is finished by its last byte."""
        stream = self._open.get(name) or self._begin(name, size)
        assert offset == stream.written, f"{name} is written at {offset}, but has {stream.written} bytes"
        for piece in _pieces(parts):
            with self._changed:
                self._wait_for(lambda: stream.queued < _QUEUED)
                stream.pieces.append(piece)
                stream.queued += len(piece)
                stream.written += len(piece)
                self._changed.notify_all()

    def _begin(self, name: str, size: int) -> _Stream:
        stream = _Stream(size, max(_memory_for(size, self.in_flight), self.memory // (4 * CONCURRENCY)))

        def may_begin() -> bool:
            """Only a file that has all its bytes gives its memory back unasked, so no other is waited for."""
            others = self._open.values()
            fits = stream.memory + sum(other.memory for other in others) <= self.memory
            return fits or all(other.written < other.size for other in others)

        with self._changed:
            self._wait_for(may_begin)
            self._open[name] = stream
        thread = threading.Thread(target=self._send, args=(name, stream))
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return stream

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failure is not None or condition())
        if self._failure is not None:
            raise self._failure

    def _send(self, name: str, stream: _Stream) -> None:
        try:
            version = self.send(name, stream.size, self._take(stream), self.in_flight)
        except BaseException as error:
            self._fail(error)
            return
        with self._changed:
            self.versions[name] = version
            del self._open[name]
            self._changed.notify_all()

    def _take(self, stream: _Stream) -> Iterator[Bytes]:
        taken = 0
        while taken < stream.size:
            with self._changed:
                self._changed.wait_for(lambda: self._failure is not None or stream.pieces)
                if self._failure is not None:
                    raise _Abandoned
                piece = stream.pieces.popleft()
                stream.queued -= len(piece)
                self._changed.notify_all()
            taken += len(piece)
            yield piece

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until the files that have all their bytes are up."""
        with self._changed:
            self._wait_for(lambda: all(stream.written < stream.size for stream in self._open.values()))

    def close(self) -> None:
        """Give up the others."""
        self._fail(_Abandoned())
        for thread in self._threads:
            thread.join()


def _pieces(parts: Sequence[Bytes]) -> Iterator[Bytes]:
    """Copies, since the caller uses its buffers again."""
    taken: list[Bytes] = []
    room = PIECE
    for part in parts:
        while len(part) >= room:
            yield np.concatenate([*taken, part[:room]])
            taken, part, room = [], part[room:], PIECE
        taken.append(part)
        room -= len(part)
    if room < PIECE:
        yield np.concatenate(taken)
