"""Tell a rank that waits in `along` when the others will never come, because they found theirs in the cache.

A cached `along` must not communicate: a pipeline stage may look its group up as often as it likes. So one rank may go
on into a collective of its cached group, while another member waits for it in a first `along`. After a while the former
sends the group's members the number of its collective. A member that has not reached that number, and is itself
waiting for the sender, knows that neither will ever move.
"""

import threading
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

from layoutmath.distributed.calls import Call, Refusal, digest_of
from layoutmath.errors import LayoutError
from layoutmath.mpi.engine import waiting
from layoutmath.mpi.engine.exchange import Engine
from layoutmath.mpi.engine.transport import NOTICE_TAG


class StandoffWatch:
    """For the groups that `along` has made of one communicator."""

    def __init__(self, parent: Engine) -> None:
        self._parent = parent
        self.groups: dict[tuple[int, ...], Engine] = {}  # by their ranks
        self._thread: threading.Thread | None = None  # the last one to call `along`
        self._waiting: tuple[Container[int], Call | Refusal] | None = None
        self._reported: tuple[int, int] | None = None
        self._notices: dict[int, tuple[Engine, int]] = {}  # each sender's last: its group, and the collective's number
        self._sent: list[MPI.Request] = []
        self._next_sweep = 0.0

    def note_look_up(self) -> None:
        self._thread = threading.current_thread()
        if time.monotonic() > self._next_sweep:  # notices about a rank that was only slow must not pile up
            self._next_sweep = time.monotonic() + waiting.PATIENCE
            waiting.watchers.add(self)
            self._read_notices()

    @contextmanager
    def waiting_for(self, ranks: Container[int], own: Call | Refusal) -> Iterator[None]:
        self._thread, self._waiting = threading.current_thread(), (ranks, own)
        waiting.watchers.add(self)
        try:
            yield
        finally:
            self._waiting = None

    def on_long_wait(self) -> None:
        if threading.current_thread() is not self._thread or not self._parent.comm or not self.groups:
            return
        if self._waiting is None:
            self._report()
            return
        awaited, own = self._waiting
        if isinstance(own, Refusal):  # this call fails whether or not the others come to hear of it
            raise own.error
        self._read_notices()
        for sender, (group, number) in self._notices.items():
            if sender in awaited and group.comm and group.calls_begun < number and group.queue.is_idle():
                raise LayoutError(
                    f"along on rank {self._parent.rank}: rank {sender} took a group from its cache instead, and waits "
                    "for this rank in a collective there; pass the same mesh and axes on all ranks"
                )

    def _report(self) -> None:
        for ranks, group in self.groups.items():
            notice = digest_of(str(ranks)), group.calls_begun
            if group.busy and group.queue.is_idle() and notice != self._reported:
                self._reported = notice
                self._sent = [request for request in self._sent if not request.Test()]
                for rank in set(ranks) - {self._parent.rank}:
                    self._sent.append(self._parent.comm.Isend(np.array(notice, np.uint64), rank, NOTICE_TAG))

    def _read_notices(self) -> None:
        status, notice = MPI.Status(), np.empty(2, np.uint64)
        while message := self._parent.comm.Improbe(MPI.ANY_SOURCE, NOTICE_TAG, status):
            message.Recv(notice)
            digest, number = notice.tolist()
            for ranks, group in self.groups.items():
                if digest_of(str(ranks)) == digest:
                    self._notices[status.source] = group, number
