"""Keep MPI moving on a receiver for as long as a sender may need it to.

MPI acknowledges each large message through a queue of fixed size, and what does not fit waits for the receiver's next
MPI call. A receiver that went on to block elsewhere, as in a gloo collective, would leave its sender waiting for good.

So when a rank has many messages in flight, a send puts a *ticket* before its header, and sends the ticket again when
its messages are done. Until that comes, a thread polls MPI on the receiver. Neither call waits for a ticket, which may
be stuck behind messages to a third rank.
"""

import sys
import threading
import time
from contextlib import suppress

from mpi4py import MPI

from layoutmath.errors import LayoutError
from layoutmath.mpi.engine import waiting
from layoutmath.mpi.engine.transport import TICKET_TAG, fetch_message

ROOM = 60  # for acknowledgements: MPICH has 64 for all of a rank's senders on its node, and Open MPI 127 for each


def few_messages(ranks_of_node: int) -> int:
    """How many a rank may have in flight without a ticket. One array and its header never need one."""
    return max(2, min(16, ROOM // ranks_of_node)) if waiting.has_threads() else sys.maxsize


class Tickets:
    """Those that one communicator's receives have seen, or have yet to see, for the second time. It outlives `free`."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._lock = comm, threading.RLock()
        self._awaited: set[tuple[int, bytes]] = set()  # each with its source
        self._early: set[tuple[int, bytes]] = set()  # that came before their receives were done
        self._is_polled = False

    def expect(self, source: int, ticket: bytes) -> None:
        """For a receive that is done."""
        with self._lock:
            self._awaited.add((source, ticket))
            if self.have_all_come() or self._is_polled:
                return
            waiting.lingering.add(self)
            with suppress(LayoutError, RuntimeError):  # there is no thread to be had, which is no reason to fail
                waiting.require_threads()
                threading.Thread(target=self._linger, name="layoutmath tickets", daemon=True).start()
                self._is_polled = True

    def have_all_come(self) -> bool:
        with self._lock:
            if self._awaited:
                self._awaited = {awaited for awaited in self._awaited if not self._take(*awaited)}
                _send_acknowledgements()  # also those of sends without tickets, which may be last in the queue
            if not self._awaited and not self._is_polled:
                waiting.lingering.discard(self)
            return not self._awaited

    def give_up(self) -> None:
        """Make no more calls of MPI."""
        with self._lock:
            self._awaited.clear()

    def _linger(self) -> None:
        while True:
            time.sleep(1e-3)
            with self._lock:
                if self.have_all_come():
                    self._is_polled = False
                    waiting.lingering.discard(self)
                    return

    def _take(self, source: int, ticket: bytes) -> bool:
        """Read no further than this one, since MPI searches all unreceived messages for a ticket that is not there."""
        status = MPI.Status()
        while (source, ticket) not in self._early:
            found = fetch_message(self._comm, source, TICKET_TAG, status)
            if found is None:
                return False
            self._early.add((source, found))
        self._early.remove((source, ticket))
        return True


def _send_acknowledgements() -> None:
    """MPICH sends one for each poll. Testing a request that is not done polls, and unlike a probe searches nothing."""
    request = MPI.Grequest.Start()
    for _ in range(ROOM):
        request.Test()
    request.Complete()
    request.Wait()
