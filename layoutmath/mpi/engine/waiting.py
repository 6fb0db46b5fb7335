"""Waiting for MPI under a timeout, and how a job ends when something goes wrong."""

import atexit
import ctypes
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn
from weakref import WeakSet

from mpi4py import MPI

from layoutmath.distributed import background
from layoutmath.errors import LayoutError

PATIENCE = 5.0  # seconds of waiting, after which the `watchers` are asked whether it is in vain
watchers: WeakSet[Any] = WeakSet()
abandoned: list[Any] = []  # holds for ever what MPI may still read or write after a call was cut short
undelivered: set[Any] = set()  # each communicator's `PointToPoint`, if it has a message that nobody waits for
lingering: set[Any] = set()  # each communicator's `Tickets`, while a sender may need this rank to poll


def has_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def require_threads() -> None:
    """MPI's own non-blocking calls only progress inside other MPI calls, so ours run on a thread."""
    if not has_threads():
        raise LayoutError(
            "async_op=True needs MPI to be started with MPI_THREAD_MULTIPLE, as mpi4py does by default; "
            "leave mpi4py.rc.thread_level as it is, or call without async_op"
        )
    _finalize_after_threads()


@cache
def _finalize_after_threads() -> None:
    """The first thing that `MPI.Finalize()` does is to delete the attributes of `COMM_SELF`."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_before_finalize), True)


def _before_finalize(*_: Any) -> None:
    background.wait_for_the_end()
    _stop_lingering()


def _stop_lingering() -> None:
    """Give the senders a little time, and then leave MPI alone."""
    _give_grace(lingering, lambda tickets: tickets.have_all_come())
    for tickets in list(lingering):
        tickets.give_up()


def _give_grace(unfinished: set[Any], is_done: Callable[[Any], bool]) -> None:
    """Wait a limited time for all of these. Each is asked in every round, since asking is what advances it."""
    with suppress(TimeoutError):
        wait_until(lambda: sum(not is_done(each) for each in list(unfinished)) == 0, background.GRACE, "", "")


def wait_until(is_done: Callable[[], object], timeout: float | None, who: str, what: str) -> None:
    """Poll, yielding the core at first and then sleeping."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            raise TimeoutError(f"{who} has waited {timeout:g} s for {what}")
        note_wait(waited)
        if waited > 0.02:
            time.sleep(1e-4)
        else:
            os.sched_yield()


def note_wait(seconds: float) -> None:
    if seconds > PATIENCE:
        for watcher in list(watchers):
            watcher.on_long_wait()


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
    """MPI must not be finalized under a thread that is still using it, nor lose memory that it has yet to send."""
    if MPI.Is_finalized():
        return
    if not background.finish_calls():
        abort(1)
    _give_grace(undelivered, lambda sender: sender.is_idle())
    _stop_lingering()
    # Python frees its objects before MPI is finalized, and the other ranks may ask for these until then.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((abandoned, undelivered)))
