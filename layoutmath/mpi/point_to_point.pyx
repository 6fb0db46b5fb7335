"""`send` and `recv`: a header, then each array's bytes, as messages that MPI matches by source and tag.

An operation is a generator that yields while it waits. Whoever waits for one advances all, and a thread advances them
while nobody waits, so the order in which two ranks start their operations does not matter.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t

from layoutmath.core.arrays cimport allocate_on, as_operand
from layoutmath.core.checks cimport read_int
from layoutmath.mpi.engine.arguments cimport deliver_all, read_rank
from layoutmath.mpi.engine.trees cimport names

import threading
import time
from functools import partial

import numpy as np
from mpi4py import MPI

from layoutmath.core.libraries import in_callers_state
from layoutmath.distributed.background import Handle
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import headers
from layoutmath.mpi.engine.arguments import extents
from layoutmath.mpi.engine.overlaps import check_aliases, separate
from layoutmath.mpi.engine.staging import chunk_ranges, read_range, write_range
from layoutmath.mpi.engine.transport import FIRST_FREE_TAG, TICKET_TAG, fetch_message
from layoutmath.mpi.engine.waiting import abandoned, require_threads, undelivered, wait_until
from layoutmath.mpi.tickets import Tickets, few_messages

cnp.import_array()

LARGEST_MESSAGE = 1 << 30  # bytes; Open MPI counts them in 32 bits
USUAL_MESSAGE = 16 << 20  # bytes, and so the most that a device's array needs on the host

cdef enum:
    EAGER_STEPS = 16  # that a blocking call takes before it starts to yield its core
    POLLS = 32  # of MPI in a step, since an MPI may move only a few KB in each

cdef bytes REFUSED = b"!"  # starts a header that is the sender's error instead
cdef bytes TICKET = b"#"  # starts a ticket, which a space parts from the header; see `tickets`
cdef object FINISHED = object()
cdef object BYTE = MPI.BYTE, Status = MPI.Status, test_all = MPI.Request.Testall


@cython.final
cdef class ReceiveQueue:
    """The receives for one source and tag, which take its messages in turn."""

    cdef list turns
    cdef bytes header  # of the next message, once it has come


@cython.final
cdef class PointToPoint:
    cdef public object timeout
    cdef readonly dict started, queues  # operations with their handles; and by source and tag
    cdef dict sending  # by destination and tag, the sends that have yet to start all their messages
    cdef object comm, lock, thread, tickets
    cdef int rank, size
    cdef int64_t message_bytes, first_tag, last_tag
    cdef set broken  # the sources and tags of which a message has been lost
    cdef int64_t in_flight  # the messages of all unfinished sends to other ranks
    cdef int64_t most_without_ticket, tickets_issued

    def __cinit__(self, comm, timeout, message_bytes, int ranks_of_node):
        self.comm, self.rank, self.size, self.timeout = comm, comm.rank, comm.size, timeout
        self.message_bytes = min(message_bytes or USUAL_MESSAGE, LARGEST_MESSAGE)
        self.first_tag = FIRST_FREE_TAG
        self.last_tag = ((MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) - FIRST_FREE_TAG - 1) // 2
        self.lock = threading.RLock()
        self.started, self.queues, self.sending, self.broken = {}, {}, {}, set()
        self.tickets, self.most_without_ticket = Tickets(comm), few_messages(ranks_of_node)

    def __del__(self):
        if self.started:  # detached messages, whose arrays MPI may be using
            abandoned.append(self.started)

    def send(self, x, dest, tag, async_op):
        return self.run(self._send(x, dest, tag), async_op, ("send", dest, "receive", tag))

    def recv(self, source, tag, out, async_op):
        return self.run(self._recv(source, tag, out), async_op, ("recv", source, "send", tag))

    def close(self):
        for handle in list(self.started.values()):
            if handle is not None:
                self._wait("free", "a send or recv that was started with async_op=True", handle)
        self.comm = self.tickets = None

    cdef object run(self, operation, bint async_op, tuple story):
        if async_op:
            require_threads()
            operation = _stepping(operation, in_callers_state(next))
            handle = Handle(partial(self._wait, *told(story)))
            with self.lock:
                self.started[operation] = handle
                self.advance()
                if self.started and self.thread is None:
                    self.thread = threading.Thread(target=self._work, name="layoutmath messages", daemon=True)
                    self.thread.start()
            return handle
        try:
            for _ in range(EAGER_STEPS):
                self._step(operation)
            name, awaited = told(story)
            wait_until(partial(self._step, operation), self.timeout, f"{name} on rank {self.rank}", awaited)
        except StopIteration as done:
            return done.value
        except BaseException:
            with self.lock:
                operation.close()
            raise

    cpdef _step(self, operation):
        with self.lock:
            if self.started:
                self.advance()
            next(operation)

    def _wait(self, name, awaited, handle):
        wait_until(lambda: self.advance() or handle.test(), self.timeout, f"{name} on rank {self.rank}", awaited)

    cdef int advance(self) except -1:
        with self.lock:
            for operation, handle in list(self.started.items()):
                try:
                    next(operation)
                    continue
                except StopIteration as done:
                    result, error = done.value, None
                except BaseException as failure:
                    result, error = None, failure
                del self.started[operation]
                if handle is not None:
                    handle._finish(result, error)
                if error is not None and not isinstance(error, Exception):  # Ctrl-C is for the caller too
                    raise error
        return 0

    def _work(self):
        while True:
            time.sleep(2e-4)
            with self.lock:
                if not any(self.started.values()):
                    self.thread = None
                    return
                self.advance()

    cdef tuple address(self, rank, str name, tag):
        """The rank, and MPI's tag for headers. Data has the next."""
        if self.comm is None:
            raise LayoutError("this communicator has been freed")
        cdef int64_t number = read_int(tag, "tag", 0)
        if number > self.last_tag:
            raise LayoutError(f"tag is {tag}, but must be at most {self.last_tag} with this MPI")
        return read_rank(rank, name, self.size), self.first_tag + 2 * number

    def _send(self, x, dest, tag):
        dest, tag = self.address(dest, "dest", tag)
        try:
            header, arrays, _ = headers.read(x, "x")
            arrays = [self.sendable(array, dest) for array in arrays]
        except Exception as error:
            self.detach(self._transmit(REFUSED + str(error).encode(errors="replace"), [], dest, tag))
            raise
        if dest == self.rank:
            self.detach(self._transmit(header, arrays, dest, tag))
            return
        cdef int64_t messages = self.count_messages(arrays)
        self.in_flight += messages
        ticket = None
        if self.in_flight > self.most_without_ticket:
            self.tickets_issued += 1
            ticket = TICKET + b"%d" % self.tickets_issued
            header = ticket + b" " + header
        sending = self._transmit(header, arrays, dest, tag)
        try:
            for _ in sending:
                yield
        except BaseException:  # a timeout or Ctrl-C
            self.detach(sending)
            undelivered.add(self)
            raise
        finally:  # also if cut short, since nobody may be left to do it later
            self.in_flight -= messages
            if ticket and self.comm is not None:
                self.return_ticket(ticket, dest)

    cdef int return_ticket(self, bytes ticket, dest) except -1:
        returning = _hold([self.comm.Isend((ticket, BYTE), dest, TICKET_TAG)], ticket)
        self.detach(returning)
        if returning in self.started:
            undelivered.add(self)
        return 0

    cdef int64_t count_messages(self, list arrays) except -1:
        """How many a send has in flight at most, with its header."""
        cdef int64_t count = 1
        for array in arrays:
            if cnp.PyArray_CheckExact(array):
                count += (cnp.PyArray_NBYTES(array) + self.message_bytes - 1) // self.message_bytes
            else:
                count += 1
        return count

    cdef object sendable(self, array, int dest):
        """A message to this rank itself outlasts the call, so it needs a copy."""
        if not cnp.PyArray_CheckExact(array):
            return array.to_host().copy() if dest == self.rank else array
        return array if dest != self.rank and is_packed(array) else array.copy()

    def _transmit(self, bytes header, list arrays, dest, tag):
        """A device's array goes a message at a time, and later sends with this tag wait until its last has started."""
        cdef list requests = [], held = []
        cdef list turns = self.sending.setdefault((dest, tag), [])
        turn = object()
        turns.append(turn)
        try:
            while turns[0] is not turn:
                yield
            requests.append(self.comm.Isend((header, BYTE), dest, tag))
            for array in arrays:
                if cnp.PyArray_CheckExact(array):
                    self.post(self.comm.Isend, array, dest, tag + 1, requests)
                    continue
                for start, count in chunk_ranges(array, self.message_bytes):
                    while not are_done(requests):
                        yield
                    held[:] = [read_range(array, start, count)]
                    self.post(self.comm.Isend, held[0], dest, tag + 1, requests)
            self.end_turn(turns, turn, dest, tag)
            turn = None
            while not are_done(requests):
                yield
        except BaseException:
            abandoned.append((requests, arrays, held))
            if turn is not None:
                self.end_turn(turns, turn, dest, tag)
            raise

    cdef int end_turn(self, list turns, turn, dest, tag) except -1:
        turns.remove(turn)
        if not turns:
            del self.sending[dest, tag]
        return 0

    def _recv(self, source, tag, out):
        cdef list outputs, targets, arrays, requests = [], held = []
        source, tag = address = self.address(source, "source", tag)
        cdef ReceiveQueue queue = self.queues.get(address)
        if queue is None:
            queue = self.queues[address] = ReceiveQueue()
            queue.turns = []
        turn, status = object(), Status()
        queue.turns.append(turn)
        arrays = None
        try:
            while not (queue.turns[0] is turn and self.has_header(queue, source, tag, status)):
                yield
            if queue.header.startswith(REFUSED):
                text, queue.header = queue.header, None
                raise LayoutError(f"send on rank {source}: {text[1:].decode()}")
            # Until the header is given up, an error leaves the message for the next recv.
            ticket, text = queue.header.split(b" ", 1) if queue.header.startswith(TICKET) else (None, queue.header)
            header = headers.decode(text)
            outputs = header.outputs(out, "out")
            targets = allocate(header, outputs) if out is None else accept(header, outputs, source)
            several = out is not None and len(targets) > 1
            aliases = separate(targets, extents(targets), (), header.specs("out")) if several else None
            arrays = [array if is_receivable(array) else np.empty_like(array, order="C") for array in targets]
            queue.header = None
            for array in arrays:
                if cnp.PyArray_CheckExact(array):
                    self.post(self.comm.Irecv, array, source, tag + 1, requests)
                    continue
                for start, count in chunk_ranges(array, self.message_bytes):
                    held[:] = [np.empty(count, array.dtype)]
                    self.post(self.comm.Irecv, held[0], source, tag + 1, requests)
                    while not are_done(requests):
                        yield
                    write_range(array, start, held[0])
            queue.turns.remove(turn)
            while not are_done(requests):
                yield
        except BaseException:
            if arrays is not None:
                self.detach(_hold(requests, (arrays, held)))
                self.broken.add(address)
            raise
        finally:
            if turn in queue.turns:
                queue.turns.remove(turn)
            if not queue.turns and queue.header is None and self.queues.get(address) is queue:
                del self.queues[address]
        if ticket and self.comm is not None:
            self.tickets.expect(source, ticket)
        for target, array in zip(targets, arrays):
            if target is not array:
                target[...] = array
        if aliases:
            check_aliases(aliases, targets)
        return header.assemble(deliver_all(targets, outputs)) if out is None else out

    cdef bint has_header(self, ReceiveQueue queue, source, tag, status) except -1:
        if self.broken and (source, tag) in self.broken:
            raise LayoutError(
                f"an earlier recv from rank {source} with this tag was cut short in the middle of a message, which is "
                "lost; use another tag, or make a new Communicator on all ranks"
            )
        if queue.header is None:
            queue.header = fetch_message(self.comm, source, tag, status)
        return queue.header is not None

    cdef int post(self, start, cnp.ndarray array, peer, tag, list requests) except -1:
        """Start a message for each piece of a contiguous array, which the caller keeps alive."""
        cdef int64_t n, done = 0
        while done < cnp.PyArray_NBYTES(array):
            n = min(self.message_bytes, cnp.PyArray_NBYTES(array) - done)
            memory = PyMemoryView_FromMemory(cnp.PyArray_BYTES(array) + done, n, PyBUF_WRITE)
            requests.append(start((memory, BYTE), peer, tag))
            done += n
        return 0

    cdef int detach(self, operation) except -1:
        """Take over an operation that nobody waits for. It keeps alive the arrays that MPI goes on using."""
        if next(operation, FINISHED) is not FINISHED:
            self.started[operation] = None
        return 0

    def is_idle(self):
        self.advance()
        return not self.started


cdef bint are_done(list requests) except -1:
    for _ in range(POLLS):
        if test_all(requests):
            return True
    return False


def _stepping(operation, step):
    try:
        while True:
            yield step(operation)
    except StopIteration as done:
        return done.value
    finally:  # Ctrl-C may strike in `step` itself, and leave the operation suspended
        operation.close()


def _hold(requests, arrays):
    while not are_done(requests):
        yield


cdef tuple told(tuple story):
    """A call's name, and what it waits for."""
    name, peer, verb, tag = story
    return name, f"rank {peer} to {verb} tag {tag}"


cdef inline bint is_packed(object array) noexcept:
    return cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>array)


cdef inline bint is_receivable(object operand) noexcept:
    return not cnp.PyArray_CheckExact(operand) or is_packed(operand)


cdef list allocate(header, list devices):
    return [allocate_on(device, shape, dtype) for device, shape, dtype in zip(devices, header.shapes, header.dtypes)]


cdef list accept(header, list leaves, source):
    cdef list targets = []
    for leaf, name, shape, dtype in zip(leaves, names(header.structure, "out"), header.shapes, header.dtypes):
        array = as_operand(leaf, name, True)
        if array.shape != shape or array.dtype != dtype:
            raise LayoutError(
                f"{name} is {array.dtype} of shape {array.shape}, but rank {source} has sent {dtype} of shape {shape}; "
                "the message is kept for the next recv"
            )
        targets.append(array)
    return targets
