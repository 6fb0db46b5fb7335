"""Calls that run on a thread while the caller computes."""

import atexit
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, final
from weakref import WeakSet

import numpy as np

from layoutmath.core.libraries import in_callers_state

GRACE = 10.0  # seconds that an exiting process gives the calls that nobody has waited for
_unfinished: set["Handle"] = set()
_to_the_end: "WeakSet[Handle]" = WeakSet()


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


class CallQueue:
    """Runs a group's calls in the order in which they were started, on a thread that ends when idle."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Handle, Callable[..., Any], tuple[Any, ...]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Handle:
        function, arguments = in_callers_state(function), snapshot(arguments)
        handle = Handle()
        with self._changed:
            self._jobs.append((handle, function, arguments))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="layoutmath collectives", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return handle

    def is_idle(self) -> bool:
        return not self._jobs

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


def run_to_the_end(function: Callable[[], Any], name: str) -> Handle:
    """Start a call on a thread of its own. A process that exits meanwhile waits for it, however long it takes."""
    handle = Handle()
    _to_the_end.add(handle)

    def run() -> None:
        try:
            handle._finish(function())
        except BaseException as error:
            handle._finish(None, error)

    threading.Thread(target=run, name=name, daemon=False).start()
    return handle


def wait_for_the_end() -> None:
    """Of the calls that `run_to_the_end` started. Their failures are left for whoever waits for them."""
    for handle in list(_to_the_end):
        handle._done.wait()


def snapshot(argument: Any) -> Any:
    """The caller may reuse its lists and dicts as soon as the call is started, though not the arrays in them."""
    if isinstance(argument, dict):
        return {key: snapshot(value) for key, value in argument.items()}
    if isinstance(argument, list):
        return list(map(snapshot, argument))
    return tuple(map(snapshot, argument)) if type(argument) is tuple else argument


def snapshot_numbers(numbers: Any) -> Any:
    """The same for counts or a shape, which are no data even if they come as an array."""
    return numbers.copy() if isinstance(numbers, np.ndarray) else numbers


@atexit.register
def finish_calls() -> bool:
    """Give the calls in flight a little time, and return whether all are done."""
    deadline = time.monotonic() + GRACE
    if all(handle._done.wait(max(deadline - time.monotonic(), 0)) for handle in list(_unfinished)):
        return True
    print("layoutmath: exiting while a call with async_op=True cannot finish", file=sys.stderr)
    return False
