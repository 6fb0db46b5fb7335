cimport cython
from libc.stdint cimport int64_t, uint64_t

from layoutmath.mpi.engine.cursors cimport StoreTuner, PackCursor

cdef extern from "layoutmath/mpi/engine/signals.h" nogil:
    ctypedef struct Signal "lm_signal":
        uint64_t value

cdef enum:
    REFUSAL = 0  # the digest of a rank that will not take part in a call
    GUESS_FLAG = 1  # the lowest bit, which is set in the digest of a guess alone

cdef enum Outcome:  # of a consistency check; the same on all ranks
    DISAGREED, WRONG_GUESS, AGREED


cdef struct Ring:  # this rank's end of the slots from one rank of its node to another
    Signal* freed  # stamped by the reader with the number of slots that it is done with; the slots follow
    uint64_t count  # slots that this end has passed
    uint64_t known_free  # the writer's last sight of `freed`
    StoreTuner tuner  # the writer's


cdef struct Link:  # one end of a stream
    int peer
    int64_t size, done  # bytes: in all, and those that are sent or consumed
    char* head  # bytes that have arrived and await `consume`
    int64_t available
    Ring* ring  # NULL for messages, to which the rest applies
    int64_t message, posted  # bytes: in each message, and in all that were handed to MPI
    char* staging  # room for two messages
    bint[2] in_place  # whether each of the two is being received straight into its array


@cython.final
cdef class Transport:
    cdef public object timeout
    cdef object comm
    cdef int rank
    cdef readonly dict requests
    cdef object window, isend, irecv
    cdef int[::1] places  # of each rank in this rank's node, or -1
    cdef int[::1] members, leaders
    cdef int place, node
    cdef char* memory
    cdef Py_ssize_t share, slot
    cdef Ring* rings  # to each place, then from each
    cdef StoreTuner tuner  # for staging messages, which MPI may have another rank read
    cdef uint64_t call, digest
    cdef uint64_t told, heard  # digests: to another node, and from one
    cdef int awaited, spins
    cdef double idle_since, polled_at

    cdef Signal* signal(self, int place, int which) noexcept nogil
    cdef Signal* slot_of(self, Ring* ring) noexcept nogil
    cdef void open_check(self, uint64_t digest) noexcept nogil
    cdef int finish_check(self) except -1 nogil
    cdef uint64_t merge_across_nodes(self, uint64_t common) except? 0 nogil
    cdef list missing_from_check(self)

    cdef void connect(self, Link* link, int peer, bint sending, int64_t size) noexcept nogil
    cdef int push(self, Link* link, PackCursor* cursor) except -1 nogil
    cdef int pull(self, Link* link, PackCursor* cursor) except -1 nogil
    cdef void consume(self, Link* link, int64_t n) noexcept nogil
    cdef int push_message(self, Link* link, PackCursor* cursor) except -1 nogil
    cdef int pull_message(self, Link* link, PackCursor* cursor) except -1 nogil
    cdef int post(self, void* key, bint sending, void* data, int64_t n, int peer, int tag) except -1 with gil
    cdef int is_complete(self, void* key) except -1 with gil

    cdef int pause(self) except -1 nogil
    cdef int poll(self, double idle) except -1 with gil
