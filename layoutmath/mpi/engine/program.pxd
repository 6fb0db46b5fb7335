cimport cython
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.kernels.copy cimport Stores, View
from layoutmath.core.kernels.reduce cimport Reduction
from layoutmath.mpi.engine cimport steps
from layoutmath.mpi.engine.cursors cimport Conversion, PackCursor, Region
from layoutmath.mpi.engine.transport cimport Link, Transport

cdef enum Action:
    SEND, ZERO, COPY, RECEIVE, REDUCE, WIDEN, NARROW


cdef struct Task:  # a steps.Send or a steps.Receive
    Action action
    const Region* regions
    const Region* own
    int64_t size  # bytes: in `regions`, or for a reduction in each operand
    const int* peers  # without this rank
    int peer_count
    int own_place  # of this rank among the operands, or -1
    bint stays
    Reduction how
    int64_t divisor


cdef struct Wave:  # a steps.Step, or as much of one as the staging holds
    const Task* tasks  # the sends come first
    int task_count, send_count
    int64_t message
    bint lockstep
    int64_t written  # bytes
    const Region* largest  # of the regions that it writes, if any


cdef struct Progress:  # of a task of the current wave
    PackCursor cursor, own
    Link* links
    int64_t left


cdef struct Block:  # what comes before each allocation, in two words so as to keep its alignment
    Block* previous
    void* unused


@cython.final
cdef class Program:
    cdef readonly int64_t scratch, staging  # bytes
    cdef View* views  # one for each buffer, which the caller fills, and one for the scratch
    cdef Conversion* conversions  # likewise
    cdef Block* blocks  # the one that was allocated last
    cdef list held  # the objects that its structs point into
    cdef Py_ssize_t buffer_count, wave_count, cursor_count
    cdef Wave* waves
    cdef const Wave* current  # NULL until the consistency check is over
    cdef Stores stores  # for the copies of the wave that was started last
    cdef Progress* progress
    cdef Link* links
    cdef const void** operands
    cdef char* workspace

    cdef void* allocate(self, Py_ssize_t count, Py_ssize_t size) except NULL
    cdef const Region* compile_regions(self, object regions, int64_t* largest_item, Wave* writer) except NULL
    cdef int compile_send(self, Task* task, steps.Send send, int64_t* largest_item) except -1
    cdef int compile_receive(
        self, Wave* wave, Task* task, steps.Receive receive, int rank, int64_t* largest_item
    ) except -1
    cdef int64_t workspace_bytes(self) noexcept
    cdef int run(self, Transport transport, uint64_t digest, char* workspace) except -1 nogil
    cdef void start(self, Transport transport, const Wave* wave) noexcept nogil
    cdef int pump(self, Transport transport, const Wave* wave) except -1 nogil
    cdef int advance(self, Transport transport, const Wave* wave, int index) except -1 nogil
    cdef int reduce_some(self, Transport transport, const Wave* wave, int index) except -1 nogil
    cdef list awaited(self, Transport transport)
