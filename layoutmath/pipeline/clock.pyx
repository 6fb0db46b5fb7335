# cython: initializedcheck=False
"""The simulator's loops: when each block runs, and how high each stage's memory climbs.

A stage runs its blocks in order, and a micro-batch meets the pieces in order, so a block can start once its stage and
its micro-batch have both come up to it. Each stage goes on until it must wait for a micro-batch, and the stage that
delivers that one wakes it. The cost is linear in the blocks, and the state is a few numbers per stage and micro-batch.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from layoutmath.pipeline.orders cimport FORWARD, KIND_COUNT, WEIGHT, Record

import numpy as np

from layoutmath.errors import LayoutError

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) noexcept nogil

# Every stage is a stream through memory, and a processor follows only a few by itself: fetch this many blocks ahead.
cdef enum:
    AHEAD = 8


@cython.final
cdef class Clock:
    """Times a checked schedule, as often as asked. It holds scratch space, so each thread needs its own.

    With `blocking`, the stages follow the schedule's order of events, and each transfer holds up both its sides.
    """

    def __cinit__(self, schedule, double latency=0, bint blocking=False):
        self.blocks, self.offsets = schedule._blocks, schedule._offsets
        self.latency, self.blocking = latency, blocking
        if blocking:
            self.events = schedule._events
        self.placement = np.array(schedule.placement, np.int32)
        self.stages, self.pieces = self.offsets.shape[0] - 1, self.placement.shape[0]
        self.slices, self.units = schedule.slices, schedule.slices * schedule.micro_batches
        route = np.concatenate([self.placement, self.placement[::-1]])
        self.next_stage = np.roll(route, -1)
        self.delay = np.where(route == self.next_stage, 0.0, latency)
        self.travellers = np.empty(self.units, "f8, i4, i4")
        self.workers = np.empty(self.stages, "f8, i4, i4")
        self.awake = np.empty(self.stages, np.int32)

    def end_time(self, const double[:, ::1] durations not None):
        """The step time, from a table of durations by piece and kind."""
        return checked_run(self, durations, NULL)

    def timeline(self, const double[:, ::1] durations not None):
        """The step time, and every block's start."""
        start = np.empty(self.blocks.shape[0])
        cdef double[::1] starts = start
        return checked_run(self, durations, &starts[0]), start

    def peaks(self, const double[::1] activation not None):
        """By stage, the most that it ever holds, when a forward keeps `activation[piece]` until its B or W."""
        if activation.shape[0] != self.pieces:
            raise LayoutError(f"activation has {activation.shape[0]} entries for {self.pieces} pieces")
        result = np.empty(self.stages)
        cdef double[::1] peaks = result
        cdef double[KIND_COUNT] change = [1, -1, 0, -1]
        cdef double level, peak
        cdef int64_t i
        cdef int stage
        with nogil:
            for stage in range(self.stages):
                level = peak = 0
                for i in range(self.offsets[stage], self.offsets[stage + 1]):
                    level += change[self.blocks[i].kind] * activation[self.blocks[i].piece]
                    peak = max(peak, level)
                peaks[stage] = peak
        return result

    cdef double run(self, const double* durations, double* start, int32_t* cause) noexcept nogil:
        """The step time, or infinity if it never ends.

        Unless NULL, `start` takes every block's start and `cause` the block whose end it waited for, or -1.
        """
        cdef double latest = 0
        cdef int stage
        for stage in range(self.stages):
            self.workers[stage] = Worker(0, self.offsets[stage], -1)
        if self.blocking:
            self.block(durations, start)
        else:
            self.overlap(durations, start, cause)
        for stage in range(self.stages):
            latest = max(latest, self.workers[stage].free if self.workers[stage].awaited < 0 else INFINITY)
        return latest

    cdef void overlap(self, const double* durations, double* start, int32_t* cause) noexcept nogil:
        cdef const Record* blocks = &self.blocks[0]
        cdef Traveller* travellers = &self.travellers[0]
        cdef Worker* workers = &self.workers[0]
        cdef int pieces = self.pieces, slices = self.slices, awake = self.stages
        cdef int stage, i, j, stop, unit, step, awaited, previous, ahead
        cdef double now
        for unit in range(self.units):
            travellers[unit] = Traveller(0, 0, -1)
        for stage in range(self.stages):
            self.awake[stage] = stage
        while awake:
            awake -= 1
            stage = self.awake[awake]
            i, now, awaited = workers[stage].cursor, workers[stage].free, -1
            while i < self.offsets[stage + 1]:
                ahead = min(i + AHEAD, self.offsets[stage + 1])
                prefetch(blocks + ahead)
                if start:
                    prefetch(start + ahead)
                # A fused pair waits for both of its inputs, and delivers both results at its end.
                stop = i + 1 + blocks[i].fused
                previous = i - 1 if i > self.offsets[stage] else -1
                for j in range(i, stop):
                    unit = blocks[j].micro * slices + blocks[j].slice
                    if blocks[j].kind != WEIGHT and travellers[unit].passes != position(&blocks[j], pieces):
                        awaited = unit
                if awaited >= 0:
                    break
                for j in range(i, stop):
                    unit = blocks[j].micro * slices + blocks[j].slice
                    if blocks[j].kind != WEIGHT and travellers[unit].arrival > now:
                        now, previous = travellers[unit].arrival, travellers[unit].last
                for j in range(i, stop):
                    if start:
                        start[j] = now
                    if cause:
                        cause[j], previous = previous, j
                    now += durations[blocks[j].piece * KIND_COUNT + blocks[j].kind]
                for j in range(i, stop):
                    if blocks[j].kind == WEIGHT:
                        continue
                    unit, step = blocks[j].micro * slices + blocks[j].slice, position(&blocks[j], pieces)
                    travellers[unit] = Traveller(now + self.delay[step], step + 1, stop - 1)
                    if workers[self.next_stage[step]].awaited == unit:
                        workers[self.next_stage[step]].awaited = -1
                        self.awake[awake] = self.next_stage[step]
                        awake += 1
                i = stop
            workers[stage] = Worker(now, i, awaited)

    cdef void block(self, const double* durations, double* start) noexcept nogil:
        cdef const Record* record
        cdef Worker* worker
        cdef int index, receiver
        cdef Py_ssize_t i
        for i in range(self.events.shape[0]):
            index, receiver = self.events[i, 0], self.events[i, 1]
            record = &self.blocks[index]
            worker = &self.workers[self.placement[record.piece]]
            if receiver >= 0:
                worker.free = max(worker.free, self.workers[receiver].free) + self.latency
                self.workers[receiver].free = worker.free
            else:
                if start:
                    start[index] = worker.free
                worker.free += durations[record.piece * KIND_COUNT + record.kind]

    cdef double critical_path(self, const int32_t* cause, double* counts) noexcept nogil:
        """Count, by piece and kind, the chain of blocks that set the last run's time. Return its time in transfers.

        Transfers must have overlapped. Under any other durations, the step takes at least as long as this chain does.
        """
        cdef int stage, latest = 0, i
        cdef double travel = 0
        for stage in range(self.stages):
            if self.workers[stage].free > self.workers[latest].free:
                latest = stage
        for i in range(self.pieces * KIND_COUNT):
            counts[i] = 0
        i, stage = self.offsets[latest + 1] - 1, latest
        while i >= 0:
            counts[self.blocks[i].piece * KIND_COUNT + self.blocks[i].kind] += 1
            if self.placement[self.blocks[i].piece] != stage:
                travel += self.latency
            i, stage = cause[i], self.placement[self.blocks[i].piece]
        return travel


cdef inline int position(const Record* record, int pieces) noexcept nogil:
    """How many passes of its micro-batch come before an F, B or I block."""
    return record.piece if record.kind == FORWARD else 2 * pieces - 1 - record.piece


cdef double checked_run(Clock clock, const double[:, ::1] durations, double* start) except -1:
    cdef double time
    if durations.shape[0] != clock.pieces or durations.shape[1] != KIND_COUNT:
        raise LayoutError(f"durations must have {KIND_COUNT} entries for each of {clock.pieces} pieces")
    with nogil:
        time = clock.run(&durations[0, 0], start, NULL)
    if not time < INFINITY:
        raise LayoutError("the step never ends: the schedule deadlocks")
    return time
