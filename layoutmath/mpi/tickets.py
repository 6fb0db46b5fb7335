"""Keep MPI moving on a receiver for as long as a sender may need it to.

MPI acknowledges each large message through a queue of fixed size, and what does not fit waits for the receiver's next
MPI call. A receiver that went on to block elsewhere, as in a gloo collective, would leave its sender waiting for good.

So when a rank has many messages in flight, a send puts a *ticket* before its header, and sends the ticket again when
its messages are done. Until that comes, a thread polls MPI on the receiver. Neither call waits for a ticket, which may
be stuck behind messages to a third rank.
"""

import threading
import time
from contextlib import suppress

from mpi4py import MPI

from layoutmath.distributed import background
from layoutmath.mpi.engine import waiting
from layoutmath.mpi.engine.transport import TICKET_TAG

ROOM = 60  # for acknowledgements: MPICH has 64 for all of a rank's senders on its node, and Open MPI 127 for each


def few_messages(ranks_of_node: int) -> int:
    """How many a rank may have in flight without a ticket. One array and its header never need one."""
    return max(2, min(16, ROOM // ranks_of_node))


class Tickets:
    """Those that one communicator's receives have seen, or have yet to see, for the second time."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._lock = comm, threading.RLock()
        self._awaited: set[tuple[int, bytes]] = set()  # each with its source
        self._early: set[tuple[int, bytes]] = set()  # that came before their receives were done
        self._thread: threading.Thread | None = None

    def expect(self, source: int, ticket: bytes) -> None:
        """For a receive that is done."""
        with self._lock:
            self._awaited.add((source, ticket))
            if self._have_all_come():
                return
            waiting.lingering.add(self)
            if self._thread is None and waiting.has_threads():
                waiting.require_threads()
                self._thread = threading.Thread(target=self._linger, name="layoutmath tickets", daemon=True)
                self._thread.start()

    def finish(self) -> None:
        """Give the senders a little time, and then make no more calls of MPI."""
        with suppress(TimeoutError):
            waiting.wait_until(self._have_all_come, background.GRACE, "", "")
        with self._lock:
            self._awaited.clear()
            waiting.lingering.discard(self)

    def _linger(self) -> None:
        while True:
            time.sleep(1e-3)
            with self._lock:
                if self._have_all_come():
                    self._thread = None
                    return

    def _have_all_come(self) -> bool:
        with self._lock:
            if self._awaited:
                self._read_tickets()
                # MPICH sends one acknowledgement for each poll, and those of sends without tickets may come last.
                for _ in range(ROOM):
                    self._comm.Iprobe(MPI.ANY_SOURCE, TICKET_TAG)
            if not self._awaited:
                waiting.lingering.discard(self)
            return not self._awaited

    def _read_tickets(self) -> None:
        status = MPI.Status()
        while message := self._comm.Improbe(MPI.ANY_SOURCE, TICKET_TAG, status):
            ticket = bytearray(status.Get_count())
            message.Recv(ticket)
            self._early.add((status.source, bytes(ticket)))
        come = self._awaited & self._early
        self._awaited -= come
        self._early -= come
