cimport cython
from libc.stdint cimport int32_t, int64_t

from layoutmath.pipeline.orders cimport Record


# How far a slice of a micro-batch has come on its way through the model and back: 2 * pieces passes, in turn.
cdef struct Progress:
    double arrival  # of the input of its next pass
    int32_t passes  # that are done
    int32_t last  # the block that did the last of them


cdef struct StageState:
    double free  # when the stage has finished all it has begun
    int32_t cursor  # its next block
    int32_t awaited  # the slice that it is stuck on, or -1


# Costs by micro-batch, piece and, for durations, kind.
cdef struct Table:
    const double* values
    Py_ssize_t stride  # from one micro-batch to the next; 0 if all cost the same


@cython.final
cdef class Clock:
    cdef const Record[::1] blocks
    cdef const int64_t[::1] offsets
    cdef const int32_t[::1] placement
    cdef const int32_t[::1] next_stage  # by pass: the stage of the next one
    cdef const double[::1] delay  # by pass: how long its result travels
    cdef const int32_t[:, ::1] events
    cdef bint blocking, forward_only
    cdef int stages, pieces, micro_batches, slices, units
    cdef Progress[::1] progress
    cdef StageState[::1] states
    cdef int32_t[::1] awake  # a stack of the stages that may be able to go on

    cdef double run(self, Table durations, double* start, int32_t* cause) noexcept nogil
    cdef void overlap(self, Table durations, double* start, int32_t* cause) noexcept nogil
    cdef void rendezvous(self, Table durations, double* start) noexcept nogil
    cdef double critical_path(self, const int32_t* cause, const double* scale, double* counts) noexcept nogil
    cdef double transfer_time(self, int producer, int consumer) noexcept nogil
