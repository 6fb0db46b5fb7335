cimport cython
from libc.stdint cimport int64_t, uint64_t

from layoutmath.core.kernels.copy cimport Stores, View
from layoutmath.core.kernels.reduce cimport Reduction
from layoutmath.mpi.tapes cimport Span, Tape
from layoutmath.mpi.transport cimport Link, Transport

cdef enum Action:
    SEND, ZERO, COPY, RECEIVE, FOLD, WIDEN, NARROW


cdef struct Task:  # a steps.Send or a steps.Receive
    Action action
    const Span* spans
    const Span* own
    int64_t size  # bytes: in `spans`, or for a fold in each term
    const int* peers  # without this rank
    int peer_count
    int own_place  # of this rank among the terms, or -1
    Reduction how
    int64_t divisor


cdef struct Stage:  # a steps.Step
    const Task* tasks  # the sends come first
    int task_count, send_count
    int64_t message
    bint lockstep
    int64_t written  # bytes
    const Span* largest  # of the spans that it writes, if any


cdef struct Progress:  # of a task of the current stage
    Tape tape, own
    Link* links
    int64_t left


@cython.final
cdef class Program:
    cdef readonly int64_t scratch, staging  # bytes
    cdef View* views  # one for each buffer, which the caller fills, and one for the scratch
    cdef list blocks
    cdef Py_ssize_t buffer_count, stage_count
    cdef Stage* stages
    cdef const Stage* current  # NULL until the vote is over
    cdef Stores stores  # for the copies of the stage that was started last
    cdef Progress* progress
    cdef Link* links
    cdef const void** terms
    cdef char* workspace

    cdef void* allocate(self, Py_ssize_t count, Py_ssize_t size) except NULL
    cdef const Span* compile_spans(self, object spans, int64_t* largest_item, Stage* writer) except NULL
    cdef int compile_task(self, Stage* stage, Task* task, object stream, int rank, int64_t* largest_item) except -1
    cdef int64_t workspace_bytes(self) noexcept
    cdef int run(self, Transport transport, uint64_t digest, char* workspace) except -1 nogil
    cdef void start(self, Transport transport, const Stage* stage) noexcept nogil
    cdef int pump(self, Transport transport, const Stage* stage) except -1 nogil
    cdef int advance(self, Transport transport, const Stage* stage, int index) except -1 nogil
    cdef int fold(self, Transport transport, const Stage* stage, int index) except -1 nogil
    cdef list awaited(self, Transport transport)
