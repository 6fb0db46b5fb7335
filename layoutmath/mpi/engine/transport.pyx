"""Links to other ranks, and the consistency check with which every call opens.

A link to a rank that shares this rank's window is a ring of slots in it: the sender packs straight into a slot, and
the receiver unpacks or reduces straight out of it. Any other link is a series of MPI messages, two in flight.

In the check each rank shows a digest of its call, and all learn one `Outcome`. A node's ranks read each other's digests
from the window, and the first rank of each node speaks for it to the other nodes. Slots may be filled before the check
is over, so that a small call takes one trip between cores and not two. Each slot bears the number of its call: those
of a call whose check failed are thrown away when their ring is next read.

A rank's part of the window holds its four signals for the check, then its ring to every other rank of the node.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint64_t
from posix.unistd cimport usleep

from layoutmath.mpi.engine.cursors cimport PackCursor, borrow, fill

import numpy as np
from mpi4py import MPI

from layoutmath.mpi.engine.waiting import note_wait

cdef extern from "layoutmath/mpi/engine/signals.h" nogil:
    void raise_signal "lm_raise"(Signal* signal, uint64_t stamp, uint64_t value) noexcept
    uint64_t stamp_of "lm_stamp"(Signal* signal) noexcept
    void relax "lm_relax"() noexcept
    double seconds "lm_seconds"() noexcept

cdef extern from "<sched.h>" nogil:
    int sched_yield() noexcept

cdef enum:
    CHECK_TAG, DATA_TAG, MEETING_TAG, STANDOFF_TAG, SENT_TAG, UNUSED_TAG, TAG_COUNT

cdef enum:
    # Each of these is a pair of signals, for odd and even calls: no rank is ever more than one check ahead of another.
    DIGEST = 0
    OUTCOME = 2
    SIGNALS = 4

    SLOTS = 4  # in a ring
    LARGEST_SLOT = 128 << 10
    SMALLEST_SLOT = 1 << 10
    LARGEST_SHARE = 4 << 20
    PAGE = 16 << 10  # shares start on a page of any common size
    SPINS = 100  # before a wait starts to yield its core

cdef double POLL_EVERY = 2e-4, SLEEP_AFTER = 5e-3  # seconds of waiting
cdef object BYTE = MPI.BYTE

GROUP_TAG, NOTICE_TAG, TICKET_TAG, FIRST_FREE_TAG = MEETING_TAG, STANDOFF_TAG, SENT_TAG, TAG_COUNT


def fetch_message(comm, source, tag, status):
    """The bytes of a message of any length, or None if it has not come."""
    message = comm.Improbe(source, tag, status)
    if message is None:
        return None
    text = bytearray(status.Get_count())
    message.Recv((text, BYTE))
    return bytes(text)


def share_bytes(int ranks):
    """Each rank's share of the window on a node of so many ranks; 0 if they are too many for one."""
    cdef Py_ssize_t slot = slot_bytes(ranks)
    if slot < SMALLEST_SLOT:
        return 0
    return (SIGNALS * sizeof(Signal) + (ranks - 1) * ring_bytes(slot) + PAGE - 1) // PAGE * PAGE


cdef Py_ssize_t slot_bytes(int ranks) noexcept:
    cdef Py_ssize_t slot = LARGEST_SLOT
    while slot and SIGNALS * sizeof(Signal) + (ranks - 1) * ring_bytes(slot) > LARGEST_SHARE:
        slot //= 2
    return slot


cdef inline size_t ring_bytes(Py_ssize_t slot) noexcept nogil:
    return sizeof(Signal) + SLOTS * (sizeof(Signal) + slot)


@cython.final
cdef class Transport:
    """A communicator's links. The ranks of each node of `topology` share `window`, which is None for one rank."""

    def __cinit__(self, comm, topology, window, timeout):
        self.comm, self.window, self.timeout = comm, window, timeout
        self.isend, self.irecv = comm.Isend, comm.Irecv
        self.requests = {}
        self.rank = comm.rank
        self.node = topology.node_of[self.rank]
        self.members = np.array(topology.nodes[self.node], np.intc)
        self.leaders = np.array([members[0] for members in topology.nodes], np.intc)
        self.places = np.full(topology.size, -1, np.intc)
        cdef int other, count = self.members.shape[0]
        for other in range(count):
            self.places[self.members[other]] = other
        self.place = self.places[self.rank]
        if count == 1:
            return

        cdef unsigned char[::1] memory = window
        self.share, self.slot = share_bytes(count), slot_bytes(count)
        if not self.share or memory.shape[0] != count * self.share:
            raise ValueError(f"a window of {memory.shape[0]} bytes does not suit {count} ranks")
        self.memory = <char*>&memory[0]
        self.rings = <Ring*>PyMem_Calloc(2 * count, sizeof(Ring))
        if not self.rings:
            raise MemoryError
        cdef size_t stride = ring_bytes(self.slot) // sizeof(Signal)
        for other in range(count):
            self.rings[other].freed = self.signal(self.place, SIGNALS) + (other - (other > self.place)) * stride
            self.rings[count + other].freed = self.signal(other, SIGNALS) + (self.place - (self.place > other)) * stride

    def __dealloc__(self):
        PyMem_Free(self.rings)

    cdef inline Signal* signal(self, int place, int which) noexcept nogil:
        return <Signal*>(self.memory + place * self.share) + which

    cdef inline Signal* slot_of(self, Ring* ring) noexcept nogil:
        """The signal of a ring's current slot. Its stamp is the slot's turn, its value the call, and data follows."""
        return <Signal*>(<char*>(ring.freed + 1) + ring.count % SLOTS * (sizeof(Signal) + self.slot))

    # The consistency check

    cdef void open_check(self, uint64_t digest) noexcept nogil:
        """Start the next call."""
        self.call += 1
        self.digest = digest
        self.awaited = -1
        self.spins = 0
        if self.memory:
            raise_signal(self.signal(self.place, DIGEST + self.call % 2), self.call, digest)

    cdef int finish_check(self) except -1 nogil:
        """Wait for all ranks' digests, and return the `Outcome`."""
        cdef bint one_node = self.leaders.shape[0] == 1
        cdef uint64_t common = self.digest
        cdef Signal* signal
        cdef int other, outcome
        if self.place and not one_node:
            signal = self.signal(0, OUTCOME + self.call % 2)
            self.awaited = self.members[0]
            while stamp_of(signal) != self.call:
                self.pause()
            return signal.value
        for other in range(self.members.shape[0]):
            if other != self.place:
                signal = self.signal(other, DIGEST + self.call % 2)
                while stamp_of(signal) != self.call:
                    self.pause()
                common = merge_digests(common, signal.value)
        if not one_node:
            common = self.merge_across_nodes(common)
        outcome = DISAGREED if common == REFUSAL else WRONG_GUESS if common == GUESS_FLAG else AGREED
        if self.memory and not one_node:
            raise_signal(self.signal(0, OUTCOME + self.call % 2), self.call, outcome)
        return outcome

    cdef uint64_t merge_across_nodes(self, uint64_t common) except? 0 nogil:
        """Dissemination: in each round, hear what a node twice as far back has heard."""
        cdef int count = self.leaders.shape[0], distance = 1
        while distance < count:
            self.told = common
            self.awaited = self.leaders[(self.node + count - distance) % count]
            self.post(&self.heard, False, &self.heard, 8, self.awaited, CHECK_TAG)
            self.post(&self.told, True, &self.told, 8, self.leaders[(self.node + distance) % count], CHECK_TAG)
            while not self.is_complete(&self.heard):
                self.pause()
            while not self.is_complete(&self.told):
                self.pause()
            common = merge_digests(common, self.heard)
            distance *= 2
        return common

    cdef list missing_from_check(self):
        """The ranks of this node that have shown no digest, or else the rank that was to bring word of the others."""
        cdef int other
        missing = [
            self.members[other]
            for other in range(self.members.shape[0])
            if self.memory and stamp_of(self.signal(other, DIGEST + self.call % 2)) != self.call
        ]
        if not missing and self.awaited >= 0:
            return [self.awaited]
        return missing

    # Streams. `push` and `pull` never wait: they do what can be done now, and say whether that was anything.

    cdef void connect(self, Link* link, int peer, bint sending, int64_t size) noexcept nogil:
        """Start a stream. If it gets no ring, the caller sets its `message` and `staging`."""
        cdef int place = self.places[peer]
        link.peer, link.size = peer, size
        link.done = link.posted = link.available = 0
        link.ring = &self.rings[place if sending else self.members.shape[0] + place] if place >= 0 else NULL

    cdef int push(self, Link* link, PackCursor* cursor) except -1 nogil:
        """Send the next slot or message of an unfinished stream."""
        cdef Ring* ring = link.ring
        if not ring:
            return self.push_message(link, cursor)
        if ring.count - ring.known_free == SLOTS:
            ring.known_free = stamp_of(ring.freed)
            if ring.count - ring.known_free == SLOTS:
                return False
        cdef Signal* slot = self.slot_of(ring)
        cdef int64_t n = min(self.slot, link.size - link.done)
        fill(cursor, <char*>(slot + 1), n, &ring.tuner)
        ring.count += 1
        raise_signal(slot, ring.count, self.call)
        link.done += n
        return True

    cdef int pull(self, Link* link, PackCursor* cursor) except -1 nogil:
        """Make more of an unfinished stream `available`. Given a cursor, messages may land straight in it instead."""
        cdef Ring* ring = link.ring
        if not ring:
            return self.pull_message(link, cursor)
        cdef Signal* slot = self.slot_of(ring)
        if link.available or stamp_of(slot) != ring.count + 1:
            return False
        if slot.value == self.call:
            link.head = <char*>(slot + 1)
            link.available = min(self.slot, link.size - link.done)
        else:
            release(ring)
        return True

    cdef void consume(self, Link* link, int64_t n) noexcept nogil:
        link.head += n
        link.done += n
        link.available -= n
        if link.ring and not link.available:
            release(link.ring)

    cdef int push_message(self, Link* link, PackCursor* cursor) except -1 nogil:
        cdef int turn = link.posted // link.message % 2
        cdef int64_t n = min(link.message, link.size - link.posted)
        cdef char* data
        if n and link.posted - link.done <= link.message:
            data = borrow(cursor, n)
            if not data:
                data = link.staging + turn * link.message
                fill(cursor, data, n, &self.tuner)
            self.post(&link.in_place[turn], True, data, n, link.peer, DATA_TAG)
            link.posted += n
            return True
        if not self.is_complete(&link.in_place[link.done // link.message % 2]):
            return False
        link.done = min(link.done + link.message, link.size)
        return True

    cdef int pull_message(self, Link* link, PackCursor* cursor) except -1 nogil:
        cdef int64_t n, oldest = link.done // link.message
        cdef int turn
        cdef char* data
        while link.posted < link.size and link.posted // link.message < oldest + 2:
            turn = link.posted // link.message % 2
            n = min(link.message, link.size - link.posted)
            # The cursor is only as far as this message if no staged one comes before it.
            data = borrow(cursor, n) if cursor and (link.posted == link.done or link.in_place[1 - turn]) else NULL
            link.in_place[turn] = data != NULL
            self.post(&link.in_place[turn], False, data or link.staging + turn * link.message, n, link.peer, DATA_TAG)
            link.posted += n
        turn = oldest % 2
        if link.available or not self.is_complete(&link.in_place[turn]):
            return False
        n = min(link.message, link.size - link.done)
        if link.in_place[turn]:
            link.done += n
        else:
            link.head, link.available = link.staging + turn * link.message, n
        return True

    cdef int post(self, void* key, bint sending, void* data, int64_t n, int peer, int tag) except -1 with gil:
        """Hand a message to MPI. `key` is any address that no other unfinished message has."""
        memory = PyMemoryView_FromMemory(<char*>data, n, PyBUF_WRITE)
        self.requests[<size_t>key] = (self.isend if sending else self.irecv)((memory, BYTE), peer, tag)
        return 0

    cdef int is_complete(self, void* key) except -1 with gil:
        if not self.requests[<size_t>key].Test():
            return False
        del self.requests[<size_t>key]
        return True

    # Waiting

    cdef int pause(self) except -1 nogil:
        """Let a moment pass: spin, then yield the core, then sleep. Whoever makes progress sets `spins` to 0."""
        if self.spins < SPINS:
            self.spins += 1
            relax()
            return 0
        cdef double now = seconds()
        if self.spins == SPINS:
            self.spins += 1
            self.idle_since = self.polled_at = now
        if now - self.polled_at > POLL_EVERY:
            self.poll(now - self.idle_since)
            self.polled_at = seconds()
        if now - self.idle_since > SLEEP_AFTER:
            usleep(50)
        else:
            sched_yield()
        return 0

    cdef int poll(self, double idle) except -1 with gil:
        PyErr_CheckSignals()
        # The rank that we wait for may itself be waiting for a message that the user has started on this rank.
        self.comm.Iprobe(MPI.ANY_SOURCE, UNUSED_TAG)
        if self.timeout is not None and idle > self.timeout:
            raise TimeoutError
        note_wait(idle)
        return 0


cdef inline uint64_t merge_digests(uint64_t a, uint64_t b) noexcept nogil:
    """Equal digests stay. Of unequal ones, all that is left is whether either was a guess."""
    return a if a == b else (a | b) & GUESS_FLAG


cdef inline void release(Ring* ring) noexcept nogil:
    ring.count += 1
    raise_signal(ring.freed, ring.count, 0)
