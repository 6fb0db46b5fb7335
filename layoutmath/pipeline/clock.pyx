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

    `delays[q]` has the times of the transfers from piece q to the next and back. Given the schedule's order of
    `events`, the stages follow it, and each transfer holds up both its sides.
    """

    def __cinit__(self, table, delays=None, events=None):
        self.blocks, self.offsets, self.forward_only = table.blocks, table.offsets, table.forward_only
        self.blocking = events is not None
        if self.blocking:
            self.events = events
        self.placement = np.array(table.placement, np.int32)
        self.stages, self.pieces = self.offsets.shape[0] - 1, self.placement.shape[0]
        self.micro_batches, self.slices = table.micro_batches, table.slices
        self.units = self.micro_batches * self.slices
        self.next_stage = np.roll(np.concatenate([self.placement, self.placement[::-1]]), -1)
        if delays is None:
            delays = np.zeros((self.pieces - 1, 2))
        if delays.shape != (self.pieces - 1, 2):
            raise LayoutError(f"delays must have 2 entries between each two of {self.pieces} pieces")
        self.delay = np.concatenate([delays[:, 0], [0.0], delays[::-1, 1], [0.0]])
        self.progress = np.empty(self.units, "f8, i4, i4")
        self.states = np.empty(self.stages, "f8, i4, i4")
        self.awake = np.empty(self.stages, np.int32)

    def end_time(self, const double[:, :, ::1] durations not None):
        """The step time, from durations by micro-batch, piece and kind. One micro-batch's may stand for all."""
        return checked_run(self, durations, NULL)

    def timeline(self, const double[:, :, ::1] durations not None):
        """The step time, and every block's start."""
        start = np.empty(self.blocks.shape[0])
        cdef double[::1] starts = start
        return checked_run(self, durations, &starts[0]), start

    def peaks(self, const double[:, ::1] activation not None):
        """By stage, the most that it ever holds, when a forward keeps `activation[micro, piece]` until its B or W.

        Without backwards, a forward keeps it only while it runs.
        """
        cdef Py_ssize_t stride = stride_of(self, activation.shape[0], activation.shape[1], 1)
        cdef const double* sizes = &activation[0, 0]
        result = np.empty(self.stages)
        cdef double[::1] peaks = result
        cdef double[KIND_COUNT] change = [1, -1, 0, -1]
        cdef const Record* record
        cdef double level, peak
        cdef int64_t i
        cdef int stage
        with nogil:
            for stage in range(self.stages):
                level = peak = 0
                for i in range(self.offsets[stage], self.offsets[stage + 1]):
                    record = &self.blocks[i]
                    level += change[record.kind] * sizes[record.micro * stride + record.piece]
                    peak = max(peak, level)
                    if self.forward_only:
                        level = 0
                peaks[stage] = peak
        return result

    cdef double run(self, Table durations, double* start, int32_t* cause) noexcept nogil:
        """The step time, or infinity if it never ends.

        Unless NULL, `start` takes every block's start and `cause` the block whose end it waited for, or -1.
        """
        cdef double latest = 0
        cdef int stage
        for stage in range(self.stages):
            self.states[stage] = StageState(0, self.offsets[stage], -1)
        if self.blocking:
            self.rendezvous(durations, start)
        else:
            self.overlap(durations, start, cause)
        for stage in range(self.stages):
            latest = max(latest, self.states[stage].free if self.states[stage].awaited < 0 else INFINITY)
        return latest

    cdef void overlap(self, Table durations, double* start, int32_t* cause) noexcept nogil:
        cdef const Record* blocks = &self.blocks[0]
        cdef Progress* progress = &self.progress[0]
        cdef StageState* states = &self.states[0]
        cdef int pieces = self.pieces, slices = self.slices, awake = self.stages
        cdef int stage, i, j, stop, unit, step, awaited, previous, ahead
        cdef double now
        for unit in range(self.units):
            progress[unit] = Progress(0, 0, -1)
        for stage in range(self.stages):
            self.awake[stage] = stage
        while awake:
            awake -= 1
            stage = self.awake[awake]
            i, now, awaited = states[stage].cursor, states[stage].free, -1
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
                    if blocks[j].kind != WEIGHT and progress[unit].passes != position(&blocks[j], pieces):
                        awaited = unit
                if awaited >= 0:
                    break
                for j in range(i, stop):
                    unit = blocks[j].micro * slices + blocks[j].slice
                    if blocks[j].kind != WEIGHT and progress[unit].arrival > now:
                        now, previous = progress[unit].arrival, progress[unit].last
                for j in range(i, stop):
                    if start:
                        start[j] = now
                    if cause:
                        cause[j], previous = previous, j
                    now += duration(durations, &blocks[j])
                for j in range(i, stop):
                    if blocks[j].kind == WEIGHT:
                        continue
                    unit, step = blocks[j].micro * slices + blocks[j].slice, position(&blocks[j], pieces)
                    progress[unit] = Progress(now + self.delay[step], step + 1, stop - 1)
                    if states[self.next_stage[step]].awaited == unit:
                        states[self.next_stage[step]].awaited = -1
                        self.awake[awake] = self.next_stage[step]
                        awake += 1
                i = stop
            states[stage] = StageState(now, i, awaited)

    cdef void rendezvous(self, Table durations, double* start) noexcept nogil:
        cdef const Record* record
        cdef StageState* state
        cdef int index, receiver
        cdef Py_ssize_t i
        for i in range(self.events.shape[0]):
            index, receiver = self.events[i, 0], self.events[i, 1]
            record = &self.blocks[index]
            state = &self.states[self.placement[record.piece]]
            if receiver >= 0:
                state.free = max(state.free, self.states[receiver].free) + self.delay[position(record, self.pieces)]
                self.states[receiver].free = state.free
            else:
                if start:
                    start[index] = state.free
                state.free += duration(durations, record)

    cdef double critical_path(self, const int32_t* cause, const double* scale, double* counts) noexcept nogil:
        """Count, by piece and kind, the chain of blocks that set the last run's time. Return its time in transfers.

        Each block counts `scale[micro]` times. Transfers must have overlapped. Under any other durations, the step
        takes at least as long as this chain does.
        """
        cdef int stage, latest = 0, i
        cdef double travel = 0
        for stage in range(self.stages):
            if self.states[stage].free > self.states[latest].free:
                latest = stage
        for i in range(self.pieces * KIND_COUNT):
            counts[i] = 0
        i = self.offsets[latest + 1] - 1
        while i >= 0:
            counts[self.blocks[i].piece * KIND_COUNT + self.blocks[i].kind] += scale[self.blocks[i].micro]
            if cause[i] >= 0:
                travel += self.transfer_time(cause[i], i)
            i = cause[i]
        return travel

    cdef double transfer_time(self, int producer, int consumer) noexcept nogil:
        """From the stage of one block to that of the next in a chain. Of a fused pair, either may be what was sent."""
        cdef int receiver = self.placement[self.blocks[consumer].piece], step
        if self.placement[self.blocks[producer].piece] == receiver:
            return 0
        step = position(&self.blocks[producer], self.pieces)
        if self.next_stage[step] != receiver:
            step = position(&self.blocks[producer - 1], self.pieces)
        return self.delay[step]


cdef inline double duration(Table durations, const Record* record) noexcept nogil:
    return durations.values[record.micro * durations.stride + record.piece * KIND_COUNT + record.kind]


cdef inline int position(const Record* record, int pieces) noexcept nogil:
    """How many passes of its micro-batch come before an F, B or I block."""
    return record.piece if record.kind == FORWARD else 2 * pieces - 1 - record.piece


cdef Py_ssize_t stride_of(Clock clock, Py_ssize_t rows, Py_ssize_t pieces, int width) except -1:
    if rows not in (1, clock.micro_batches) or pieces != clock.pieces:
        raise LayoutError(f"a table of costs must have 1 or {clock.micro_batches} rows of {clock.pieces} pieces")
    return 0 if rows == 1 else pieces * width


cdef double checked_run(Clock clock, const double[:, :, ::1] durations, double* start) except -1:
    cdef Py_ssize_t stride = stride_of(clock, durations.shape[0], durations.shape[1], KIND_COUNT)
    cdef double time
    if durations.shape[2] != KIND_COUNT:
        raise LayoutError(f"durations must have {KIND_COUNT} entries for each piece")
    with nogil:
        time = clock.run(Table(&durations[0, 0, 0], stride), start, NULL)
    if not time < INFINITY:
        raise LayoutError("the step never ends: the schedule deadlocks")
    return time
