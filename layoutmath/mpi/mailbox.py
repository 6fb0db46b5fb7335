"""`send` and `recv`: a header, then each array's bytes, as messages that MPI matches by source and tag.

An operation is a generator that yields while it waits. Whoever waits for one advances all, and a thread advances them
while nobody waits, so the order in which two ranks start their operations does not matter.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from layoutmath.core.arrays import as_output
from layoutmath.core.checks import as_int
from layoutmath.errors import LayoutError
from layoutmath.mpi import headers
from layoutmath.mpi.arguments import extents, match, read_rank
from layoutmath.mpi.background import Handle, abandoned, require_threads, wait_until
from layoutmath.mpi.overlaps import check_ties, separate
from layoutmath.mpi.transport import FIRST_FREE_TAG

LARGEST_MESSAGE = 1 << 30  # bytes; Open MPI counts them in 32 bits
_REFUSED = b"!"  # starts a header that is the sender's error instead

Operation = Generator[None, None, Any]


class _Inbox:
    """The receives for one source and tag, which take its messages in turn."""

    def __init__(self) -> None:
        self.turns: deque[object] = deque()
        self.header: bytes | None = None  # of the next message, once it has come


class Mailbox:
    def __init__(self, comm: MPI.Intracomm, timeout: float | None, message_bytes: int | None) -> None:
        self._comm, self._rank, self._size, self._timeout = comm, comm.rank, comm.size, timeout
        self._message_bytes = min(message_bytes or LARGEST_MESSAGE, LARGEST_MESSAGE)
        self._last_tag = ((MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) - FIRST_FREE_TAG - 1) // 2
        self._lock = threading.RLock()
        self._started: dict[Operation, Handle | None] = {}
        self._inboxes: dict[tuple[int, int], _Inbox] = {}
        self._broken: set[tuple[int, int]] = set()  # the sources and tags of which a message has been lost
        self._thread: threading.Thread | None = None
        self._freed = False

    def __del__(self) -> None:
        if self._started:  # detached messages, whose arrays MPI may be using
            abandoned.append(self._started)

    def send(self, x: Any, dest: int, tag: int, async_op: bool) -> Any:
        return self._run(self._send(x, dest, tag), async_op, "send", f"rank {dest} to receive tag {tag}")

    def recv(self, source: int, tag: int, out: Any, async_op: bool) -> Any:
        return self._run(self._recv(source, tag, out), async_op, "recv", f"rank {source} to send tag {tag}")

    def close(self) -> None:
        for handle in list(self._started.values()):
            if handle is not None:
                self._wait(handle, "free", "a send or recv that was started with async_op=True")
        self._freed = True

    def _run(self, operation: Operation, async_op: bool, name: str, awaited: str) -> Any:
        if async_op:
            require_threads()
            handle = Handle(lambda handle: self._wait(handle, name, awaited))
            with self._lock:
                self._started[operation] = handle
                self._advance()
                if self._started and self._thread is None:
                    self._thread = threading.Thread(target=self._work, name="layoutmath messages", daemon=True)
                    self._thread.start()
            return handle

        def step() -> None:
            with self._lock:
                if self._started:
                    self._advance()
                next(operation)

        try:
            wait_until(step, self._timeout, f"{name} on rank {self._rank}", awaited)
        except StopIteration as done:
            return done.value
        finally:
            with self._lock:
                operation.close()

    def _wait(self, handle: Handle, name: str, awaited: str) -> None:
        def is_done() -> bool:
            self._advance()
            return handle.test()

        wait_until(is_done, self._timeout, f"{name} on rank {self._rank}", awaited)

    def _advance(self) -> None:
        with self._lock:
            for operation, handle in list(self._started.items()):
                try:
                    next(operation)
                    continue
                except StopIteration as done:
                    result, error = done.value, None
                except Exception as failure:
                    result, error = None, failure
                del self._started[operation]
                if handle is not None:
                    handle._finish(result, error)

    def _work(self) -> None:
        while True:
            time.sleep(2e-4)
            with self._lock:
                if not any(self._started.values()):
                    self._thread = None
                    return
                self._advance()

    def _address(self, rank: int, name: str, tag: int) -> tuple[int, int]:
        """The rank, and MPI's tag for headers. Data has the next."""
        if self._freed:
            raise LayoutError("this communicator has been freed")
        if as_int(tag, "tag") > self._last_tag:
            raise LayoutError(f"tag is {tag}, but must be at most {self._last_tag} with this MPI")
        return read_rank(rank, name, self._size), FIRST_FREE_TAG + 2 * int(tag)

    def _send(self, x: Any, dest: int, tag: int) -> Operation:
        dest, tag = self._address(dest, "dest", tag)
        try:
            header, arrays = headers.read(x, "x")
            arrays = [np.array(array, order="C") if dest == self._rank else _packed(array) for array in arrays]
        except Exception as error:
            self._detach([self._comm.Isend(_REFUSED + str(error).encode(errors="replace"), dest, tag)])
            raise
        requests = [self._comm.Isend(header, dest, tag)]
        requests += [self._comm.Isend(piece, dest, tag + 1) for piece in self._pieces(arrays)]
        if dest == self._rank:
            self._detach(requests)
        else:
            yield from self._complete(requests)

    def _recv(self, source: int, tag: int, out: Any) -> Operation:
        source, tag = address = self._address(source, "source", tag)
        if address in self._broken:
            raise LayoutError(
                f"an earlier recv from rank {source} with this tag was cut short in the middle of a message, which is "
                "lost; use another tag, or make a new Communicator on all ranks"
            )
        inbox, turn = self._inboxes.get(address) or self._inboxes.setdefault(address, _Inbox()), object()
        inbox.turns.append(turn)
        try:
            while inbox.turns[0] is not turn or not self._has_header(inbox, source, tag):
                yield
            text, inbox.header = inbox.header or b"", None
            if text.startswith(_REFUSED):
                raise LayoutError(f"send on rank {source}: {text[1:].decode()}")
            header = headers.decode(text)
            try:
                targets = _targets(header, out, source)
                several = out is not None and len(targets) > 1
                ties = separate(targets, extents(targets), (), header.specs("out")) if several else []
                arrays = [array if array.flags.c_contiguous else np.empty_like(array, order="C") for array in targets]
            except BaseException:
                inbox.header = text  # the message stays for the next recv
                raise
            requests = [self._comm.Irecv(piece, source, tag + 1) for piece in self._pieces(arrays)]
        finally:
            inbox.turns.remove(turn)
            if not inbox.turns and inbox.header is None:
                del self._inboxes[address]
        try:
            yield from self._complete(requests)
        except BaseException:
            self._broken.add(address)
            raise
        for target, array in zip(targets, arrays, strict=True):
            if target is not array:
                target[...] = array
        check_ties(ties, targets)
        return header.dress(targets) if out is None else out

    def _has_header(self, inbox: _Inbox, source: int, tag: int) -> bool:
        if inbox.header is None:
            status = MPI.Status()
            message = self._comm.Improbe(source, tag, status)
            if message is None:
                return False
            text = bytearray(status.Get_count())
            message.Recv(text)
            inbox.header = bytes(text)
        return True

    def _pieces(self, arrays: Sequence[NDArray[Any]]) -> Iterator[MPI.buffer]:
        """The bytes of contiguous arrays, a message at a time. Each keeps its array alive."""
        for array in arrays:
            if array.nbytes:
                data = MPI.buffer(array.reshape(-1).view(np.uint8))
                for start in range(0, len(data), self._message_bytes):
                    yield data[start : start + self._message_bytes]

    def _complete(self, requests: list[MPI.Request]) -> Operation:
        try:
            while not MPI.Request.Testall(requests):
                yield
        except BaseException:  # a timeout or Ctrl-C: MPI goes on using the arrays
            self._detach(requests)
            raise

    def _detach(self, requests: list[MPI.Request]) -> None:
        """Hold on to messages that nobody waits for, until they are done."""

        def hold() -> Operation:
            while not MPI.Request.Testall(requests):
                yield

        self._started[hold()] = None


def _packed(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.flags.c_contiguous else array.copy()


def _targets(header: headers.Header, out: Any, source: int) -> list[NDArray[Any]]:
    if out is None:
        return list(map(np.empty, header.shapes, header.dtypes))
    targets = []
    for value, (name, shape, dtype) in zip(match(header.form, out, "out"), header.specs("out"), strict=True):
        targets.append(array := as_output(value, name))
        if (array.shape, array.dtype) != (shape, dtype):
            raise LayoutError(
                f"{name} is {array.dtype} of shape {array.shape}, but rank {source} has sent {dtype} of shape {shape}; "
                "the message is kept for the next recv"
            )
    return targets
