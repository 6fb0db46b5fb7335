cimport cython
from libc.stdint cimport int32_t, int64_t

from layoutmath.pipeline.orders cimport Record


# A slice of a micro-batch on its way through the model and back: 2 * pieces passes, one after the other.
cdef struct Traveller:
    double arrival  # of the input of its next pass
    int32_t passes  # that are done
    int32_t last  # the block that did the last of them


cdef struct Worker:
    double free  # when the stage has finished all it has begun
    int32_t cursor  # its next block
    int32_t awaited  # the traveller that it is stuck on, or -1


@cython.final
cdef class Clock:
    cdef const Record[::1] blocks
    cdef const int64_t[::1] offsets
    cdef const int32_t[::1] placement
    cdef const int32_t[::1] next_stage  # by pass: the stage of the next one
    cdef const double[::1] delay  # by pass: how long its result travels
    cdef const int32_t[:, ::1] events
    cdef bint blocking
    cdef int stages, pieces, slices, units
    cdef double latency
    cdef Traveller[::1] travellers
    cdef Worker[::1] workers
    cdef int32_t[::1] awake  # a stack of the stages that may be able to go on

    cdef double run(self, const double* durations, double* start, int32_t* cause) noexcept nogil
    cdef void overlap(self, const double* durations, double* start, int32_t* cause) noexcept nogil
    cdef void block(self, const double* durations, double* start) noexcept nogil
    cdef double critical_path(self, const int32_t* cause, double* counts) noexcept nogil
