"""Calls that run while the caller computes, and how a job ends when something goes wrong.

MPI's own non-blocking calls only progress inside other MPI calls, so ours run on a thread.
"""

import atexit
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn, final

import numpy as np
from mpi4py import MPI

from layoutmath.errors import LayoutError

GRACE = 10.0  # seconds that an exiting process gives the calls that nobody has waited for
_unfinished: set["Handle"] = set()
abandoned: list[Any] = []  # holds for ever what MPI may still read or write after a call was cut short


@final
class Handle:
    """A call that was started with `async_op=True`. Leave its arrays alone until it is done.

    >>> import numpy as np
    >>> from layoutmath.mpi import Communicator
    >>> handle = Communicator().all_reduce(np.arange(3), async_op=True)
    >>> handle.wait()
    array([0, 1, 2])
    >>> handle.test()
    True
    """

    def __init__(self, drive: Callable[["Handle"], None] | None = None) -> None:
        self._drive = drive
        self._done = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        self._waited = False
        _unfinished.add(self)

    def test(self) -> bool:
        """Whether the call is done, so that `wait` will return or raise at once."""
        return self._done.is_set()

    def wait(self) -> Any:
        """Wait for the call, and return its result or raise its error."""
        if self._drive is not None:
            self._drive(self)
        self._done.wait()
        self._waited = True
        if self._error is not None:
            raise self._error
        return self._result

    def _finish(self, result: Any, error: BaseException | None = None) -> None:
        self._result, self._error = result, error
        _unfinished.discard(self)
        self._done.set()

    def __del__(self) -> None:
        if self._error is not None and not self._waited:
            warnings.warn(f"nobody waited for a call that failed: {self._error}", RuntimeWarning, stacklevel=1)


class Worker:
    """Runs a communicator's collectives in the order in which they were started, on a thread that ends when idle."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Handle, Callable[..., Any], tuple[Any, ...]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Handle:
        require_threads()
        handle = Handle()
        with self._changed:
            self._jobs.append((handle, function, tuple(map(snapshot, arguments))))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="layoutmath collectives", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return handle

    def drain(self) -> None:
        """Wait for all jobs, unless the caller is one."""
        if self._jobs and threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._jobs, timeout=1):
                    self._thread = None
                    return
            self._run_first()

    def _run_first(self) -> None:
        handle, function, arguments = self._jobs[0]
        try:
            handle._finish(function(*arguments))
        except BaseException as error:
            handle._finish(None, error)
        with self._changed:
            self._jobs.popleft()
            self._changed.notify_all()


def snapshot(argument: Any, depth: int = 2) -> Any:
    """The caller may reuse its lists and dicts as soon as the call is started, though not the arrays in them."""
    if depth and isinstance(argument, dict):
        return argument.copy()
    if depth and (isinstance(argument, list) or type(argument) is tuple):  # `all_to_all` takes a list of lists
        entries = [snapshot(entry, depth - 1) for entry in argument]
        return entries if isinstance(argument, list) else tuple(entries)
    return argument


def snapshot_numbers(numbers: Any) -> Any:
    """The same for counts or a shape, which are no data even if they come as an array."""
    return numbers.copy() if isinstance(numbers, np.ndarray) else numbers


def require_threads() -> None:
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise LayoutError(
            "async_op=True needs MPI to be started with MPI_THREAD_MULTIPLE, as mpi4py does by default; "
            "leave mpi4py.rc.thread_level as it is, or call without async_op"
        )


def wait_until(is_done: Callable[[], object], timeout: float | None, who: str, what: str) -> None:
    """Poll, yielding the core at first and then sleeping."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            raise TimeoutError(f"{who} has waited {timeout:g} s for {what}")
        if waited > 0.02:
            time.sleep(1e-4)
        else:
            os.sched_yield()


def wait_for(request: MPI.Request, timeout: float | None, who: str, what: str) -> None:
    """Wait for a request, which keeps its buffers alive."""
    try:
        wait_until(request.Test, timeout, who, what)
    except BaseException:
        abandoned.append(request)
        raise


def abort(status: int) -> NoReturn:
    """End all ranks of the job."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    time.sleep(0.2)  # a launcher drops the output that it has not forwarded yet
    MPI.COMM_WORLD.Abort(status)


@cache
def abort_on_uncaught_exception() -> None:
    """Otherwise the rank would wait in MPI_Finalize for ranks that are waiting for it."""
    show = sys.excepthook

    def show_and_abort(*exception: Any) -> None:
        try:
            show(*exception)
        finally:
            if MPI.Is_initialized() and not MPI.Is_finalized() and not hasattr(sys, "ps1"):
                abort(130 if isinstance(exception[1], KeyboardInterrupt) else 1)

    sys.excepthook = show_and_abort


@atexit.register
def _finish_calls() -> None:
    """MPI must not be finalized under a thread that is still using it."""
    deadline = time.monotonic() + GRACE
    for handle in list(_unfinished):
        if not handle._done.wait(max(deadline - time.monotonic(), 0)) and not MPI.Is_finalized():
            print("layoutmath: exiting while a call with async_op=True cannot finish; ending the job", file=sys.stderr)
            abort(1)
