# cython: initializedcheck=False
"""Improve a split of the layers with the simulator as the judge, and prove it the best where the cases are few.

A split is the `bounds` between the pieces and a `choice` of option for every layer. Splits are compared by their
shortfall of memory first and their step time second. Most splits never reach the simulator: the critical paths of the
last few that did bound their step time from below. Work is counted in inner steps, never in seconds, so that every
machine gives the same answer.
"""

cimport cython
from libc.math cimport INFINITY, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from layoutmath.pipeline.clock cimport Clock, Table
from layoutmath.pipeline.orders cimport BACKWARD, FORWARD, INPUT, KIND_COUNT

import numpy as np

cdef double ROUNDING = 1e-12  # differences below this share are no differences
cdef int PATHS = 64  # critical paths that are remembered
cdef double HEAT = 0.003  # the worsening, as a share of the step time, that annealing at first takes in its stride


@cython.final
@cython.internal
cdef class Split:
    cdef int32_t[::1] bounds  # piece q has the layers from bounds[q] up to bounds[q + 1]
    cdef int32_t[::1] choice
    cdef double[::1] excess  # by stage: its memory over the limit, or 0
    cdef double shortfall, time

    def __cinit__(self, bounds, int layers, int stages):
        self.bounds = np.array(bounds, np.int32)
        self.choice = np.zeros(layers, np.int32)
        self.excess = np.zeros(stages)
        self.shortfall = self.time = INFINITY

    cdef void copy(self, Split other) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.bounds.shape[0]):
            self.bounds[i] = other.bounds[i]
        for i in range(self.choice.shape[0]):
            self.choice[i] = other.choice[i]
        for i in range(self.excess.shape[0]):
            self.excess[i] = other.excess[i]
        self.shortfall, self.time = other.shortfall, other.time


@cython.final
cdef class Search:
    """Over a `problem.Problem`, whose fields are described there, starting from a split at `bounds`."""

    cdef Clock clock
    cdef const double[:, ::1] base, extra, kept
    cdef const double[:, :, ::1] in_flight
    cdef const double[::1] parameters, limits, time_scale
    cdef const int32_t[::1] options, family, moments, chunk_of
    cdef const int32_t[:, ::1] pieces_of
    cdef double least_limit, least_scale
    cdef double units  # the slices of a step, each counted at its time scale
    cdef bint is_scaled
    cdef int layers, pieces, stages
    cdef int64_t effort
    cdef uint64_t random
    cdef Split best, current, trial
    cdef double[:, ::1] durations  # by piece and kind, at a time scale of 1
    cdef double[:, :, ::1] scaled  # the same for each micro-batch, if their times differ
    cdef double[:, ::1] level  # by stage and moment: its memory
    cdef double[:, ::1] level_before  # by layer: its stage's `level` before it was placed
    cdef double[::1] load  # by stage: its work on one slice of a micro-batch
    cdef double[::1] work_from  # by layer: the work of this one and all later ones, without recompute
    cdef double[:, ::1] paths  # a ring; each counts its blocks by piece and kind, then has its time in transfers
    cdef int paths_found
    cdef int32_t[::1] cause
    cdef int32_t[::1] members, chunk  # the layers of the stage being fitted; by layer, its chunk

    def __cinit__(self, Clock clock not None, problem, bounds):
        self.clock, self.pieces, self.stages = clock, clock.pieces, clock.stages
        self.base, self.extra, self.kept = problem.base, problem.extra, problem.kept
        self.parameters, self.options, self.family = problem.parameters, problem.options, problem.family
        self.in_flight, self.moments = problem.in_flight, problem.moments
        self.chunk_of, self.pieces_of = problem.chunk_of, problem.pieces_of
        self.limits, self.least_limit = problem.limits, problem.limits.min()
        self.time_scale, self.least_scale = problem.time_scale, problem.time_scale.min()
        self.units, self.is_scaled = clock.slices * problem.time_scale.sum(), (problem.time_scale != 1).any()
        if self.is_scaled:
            self.scaled = np.zeros((clock.micro_batches, self.pieces, KIND_COUNT))
        self.layers, self.random = self.base.shape[0], 1
        self.best, self.current, self.trial = [Split(bounds, self.layers, self.stages) for _ in range(3)]
        self.durations = np.zeros((self.pieces, KIND_COUNT))
        self.level = np.zeros((self.stages, self.in_flight.shape[1]))
        self.level_before = np.zeros((self.layers, self.in_flight.shape[1]))
        self.load = np.zeros(self.stages)
        self.paths = np.zeros((PATHS, self.pieces * KIND_COUNT + 1))
        self.cause = np.empty(clock.blocks.shape[0], np.int32)
        work = problem.base[:, FORWARD] + problem.base[:, BACKWARD]
        self.work_from = np.append(np.cumsum(work[::-1])[::-1], 0.0)
        self.members, self.chunk = np.zeros(self.layers, np.int32), np.zeros(self.layers, np.int32)
        for stage in range(self.stages):
            self.fit(stage)
        self.judge(INFINITY, 0)
        self.best.copy(self.trial)

    def result(self):
        """The best split so far: its bounds, its choices and its shortfall."""
        return list(self.best.bounds), list(self.best.choice), self.best.shortfall

    # Choosing the options of one stage of `trial`.

    cdef void fit(self, int stage) noexcept nogil:
        """Bring the stage under the limit with little recompute time: greedily, then by exchanges of two options."""
        cdef int count = 0, chunk, piece, layer, i
        self.level[stage, :] = 0
        for chunk in range(self.pieces_of.shape[1]):
            piece = self.pieces_of[stage, chunk]
            if piece < 0:
                break
            for layer in range(self.trial.bounds[piece], self.trial.bounds[piece + 1]):
                self.members[count], self.chunk[layer] = layer, chunk
                self.trial.choice[layer] = self.options[layer] - 1
                self.hold(stage, chunk, self.kept[layer, self.options[layer] - 1], self.parameters[layer])
                count += 1
        self.trial.excess[stage] = self.excess(stage)
        if self.trial.excess[stage]:
            return
        for i in range(count):
            self.choose(stage, self.members[i], 0)
        while self.excess(stage) and self.save(stage, count):
            pass
        while self.exchange(stage, count):
            pass

    cdef inline void hold(self, int stage, int chunk, double activation, double parameters) noexcept nogil:
        cdef int moment
        for moment in range(self.moments[stage]):
            self.level[stage, moment] += parameters + activation * self.in_flight[stage, moment, chunk]
        self.effort += self.moments[stage]

    cdef inline void choose(self, int stage, int layer, int option) noexcept nogil:
        self.hold(stage, self.chunk[layer], self.kept[layer, option] - self.kept[layer, self.trial.choice[layer]], 0)
        self.trial.choice[layer] = option

    cdef inline int fullest(self, int stage) noexcept nogil:
        cdef int moment, worst = 0
        for moment in range(1, self.moments[stage]):
            if self.level[stage, moment] > self.level[stage, worst]:
                worst = moment
        return worst

    cdef inline double excess(self, int stage) noexcept nogil:
        cdef double peak = self.level[stage, self.fullest(stage)]
        return peak - self.limits[stage] if peak > self.limits[stage] * (1 + ROUNDING) else 0

    cdef bint save(self, int stage, int count) noexcept nogil:
        """Take the option that frees the memory still needed at the lowest price, if there is one."""
        cdef int moment = self.fullest(stage), i, layer, now, option, best_layer = -1, best_option = 0
        cdef double needed = self.excess(stage), lowest = INFINITY, freed, price
        for i in range(count):
            layer = self.members[i]
            now = self.trial.choice[layer]
            for option in range(now + 1, self.options[layer]):
                freed = self.kept[layer, now] - self.kept[layer, option]
                freed *= self.in_flight[stage, moment, self.chunk[layer]]
                price = (self.extra[layer, option] - self.extra[layer, now]) / min(freed, needed)
                if freed > 0 and price < lowest:
                    lowest, best_layer, best_option = price, layer, option
            self.effort += self.options[layer]
        if best_layer >= 0:
            self.choose(stage, best_layer, best_option)
        return best_layer >= 0

    cdef bint exchange(self, int stage, int count) noexcept nogil:
        """Give a layer a quicker option, alone or by giving another a leaner one. Return whether time was gained."""
        cdef int i, layer, now, option
        cdef bint gained = False
        for i in range(count):
            layer = self.members[i]
            now = self.trial.choice[layer]
            for option in range(now):
                self.choose(stage, layer, option)
                if not self.excess(stage) or self.compensate(
                    stage, count, layer, (self.extra[layer, now] - self.extra[layer, option]) * (1 - 1e-9)
                ):
                    gained = True
                    break
                self.choose(stage, layer, now)
        return gained

    cdef bint compensate(self, int stage, int count, int spared, double budget) noexcept nogil:
        """Bring the stage under the limit by one change that adds less time than `budget`, if there is one."""
        cdef int moment = self.fullest(stage), i, layer, now, option
        cdef double needed = self.level[stage, moment] - self.limits[stage] * (1 + ROUNDING), held
        self.effort += count
        for i in range(count):
            layer = self.members[i]
            now, held = self.trial.choice[layer], self.in_flight[stage, moment, self.chunk[layer]]
            for option in range(now + 1, self.options[layer] if layer != spared else 0):
                if self.extra[layer, option] - self.extra[layer, now] >= budget:
                    break
                if (self.kept[layer, now] - self.kept[layer, option]) * held >= needed:
                    self.choose(stage, layer, option)
                    if not self.excess(stage):
                        return True
                    self.choose(stage, layer, now)
        return False

    # Scoring `trial`.

    cdef double sum_durations(self, int pieces) noexcept nogil:
        """Fill in the durations of the first `pieces`, and return a step time that they cannot beat."""
        cdef int piece, layer, kind, stage
        cdef double extra, lead = 0, bound = 0
        self.durations[:, :] = 0
        self.load[:] = 0
        for piece in range(pieces):
            for layer in range(self.trial.bounds[piece], self.trial.bounds[piece + 1]):
                extra = self.extra[layer, self.trial.choice[layer]]
                for kind in range(KIND_COUNT):
                    self.durations[piece, kind] += self.base[layer, kind]
                self.durations[piece, BACKWARD] += extra
                self.durations[piece, INPUT] += extra
            self.load[self.clock.placement[piece]] += self.durations[piece, FORWARD] + self.durations[piece, BACKWARD]
        for piece in range(pieces):
            if self.chunk_of[piece] == 0:
                stage = self.clock.placement[piece]
                bound = max(bound, lead * self.least_scale + self.units * self.load[stage])
            lead += self.durations[piece, FORWARD]
        self.effort += 2 * self.layers + 2 * self.pieces
        return bound

    cdef double simulate(self, double threshold) noexcept nogil:
        """The step time under `durations`, or infinity if a known path already takes `threshold`."""
        cdef const double* durations = &self.durations[0, 0]
        cdef int width = self.pieces * KIND_COUNT, age, i
        cdef double* path
        cdef double time
        for age in range(min(self.paths_found, PATHS)):
            path = &self.paths[(self.paths_found - 1 - age) % PATHS, 0]
            time = path[width]
            for i in range(width):
                time += path[i] * durations[i]
            self.effort += self.pieces
            if time >= threshold:
                return INFINITY
        self.effort += 4 * self.clock.blocks.shape[0]
        time = self.clock.run(self.by_micro_batch(), NULL, &self.cause[0])
        if not self.clock.blocking:
            path = &self.paths[self.paths_found % PATHS, 0]
            path[width] = self.clock.critical_path(&self.cause[0], &self.time_scale[0], path)
            self.paths_found += 1
        return time

    cdef Table by_micro_batch(self) noexcept nogil:
        cdef int micro, piece, kind
        if not self.is_scaled:
            return Table(&self.durations[0, 0], 0)
        for micro in range(self.clock.micro_batches):
            for piece in range(self.pieces):
                for kind in range(KIND_COUNT):
                    self.scaled[micro, piece, kind] = self.time_scale[micro] * self.durations[piece, kind]
        return Table(&self.scaled[0, 0, 0], self.pieces * KIND_COUNT)

    cdef double judge(self, double threshold, double smoothing) noexcept nogil:
        """Score the trial for annealing; infinity as soon as it is known not to get below `threshold`.

        The step time is blind to every stage but the slowest, and the shortfall to all but the fullest. A smooth mean
        over the stages, weighed by `smoothing`, shows the way across those plateaus.
        """
        cdef double bound, smooth = 0, share
        cdef int stage
        self.trial.shortfall, self.trial.time = 0, INFINITY
        for stage in range(self.stages):
            self.trial.shortfall = max(self.trial.shortfall, self.trial.excess[stage])
            smooth += self.trial.excess[stage] * self.trial.excess[stage]
        if self.trial.shortfall:
            if self.best.shortfall == 0:
                return INFINITY
            return self.least_limit + self.trial.shortfall + smoothing * sqrt(smooth)
        bound = self.sum_durations(self.pieces)
        for stage in range(self.stages):
            share = self.load[stage] * self.load[stage]
            smooth += share * share / self.stages
        smooth = smoothing * self.units * sqrt(sqrt(smooth))
        threshold = INFINITY if self.best.shortfall else threshold - smooth
        if bound < threshold:
            self.trial.time = self.simulate(threshold)
        return self.trial.time + smooth

    cdef inline bint beats_best(self, double shortfall, double time) noexcept nogil:
        if shortfall or self.best.shortfall:
            return shortfall < self.best.shortfall * (1 - ROUNDING)
        return time < self.best.time * (1 - ROUNDING)

    # Annealing: move one layer from one piece to another.

    def anneal(self, int64_t moves, int64_t effort, double smoothing):
        """Try `moves` changes to the best split, or fewer if they would take more than `effort`."""
        cdef int64_t move = 0
        cdef double progress = 0, score, trial_score, threshold
        cdef bint first_fit
        if self.pieces == 1:
            return
        with nogil:
            self.effort = 0
            self.current.copy(self.best)
            self.trial.copy(self.best)
            score = self.judge(INFINITY, smoothing)
            while progress < 1:
                move += 1
                progress = max(<double>move / moves, <double>self.effort / effort)
                if not self.propose():
                    continue
                threshold = score * (1 - HEAT * (1 - progress) * log((self.draw(1 << 20) + 1.0) / (1 << 20)))
                trial_score = self.judge(threshold, smoothing)
                first_fit = self.best.shortfall > 0 and self.trial.shortfall == 0
                if self.beats_best(self.trial.shortfall, self.trial.time):
                    self.best.copy(self.trial)
                if trial_score < threshold or first_fit:
                    self.current.copy(self.trial)
                    score = trial_score

    cdef int draw(self, int count) noexcept nogil:
        """A number below `count`, from a linear congruential generator."""
        self.random = self.random * 6364136223846793005ULL + 1442695040888963407ULL
        return (self.random >> 33) % count

    cdef bint propose(self) noexcept nogil:
        """Make `trial` a neighbour of `current`. Return False if that left a piece empty."""
        cdef int giver, taker, piece, stage
        self.trial.copy(self.current)
        self.effort += self.layers
        for _ in range(1 + self.draw(2)):
            giver = self.draw(self.pieces)
            taker = self.draw(self.pieces) if self.draw(2) else min(max(giver + self.draw(5) - 2, 0), self.pieces - 1)
            for piece in range(min(giver, taker), max(giver, taker)):
                self.trial.bounds[piece + 1] += -1 if giver < taker else 1
            if self.trial.bounds[giver] == self.trial.bounds[giver + 1]:
                return False
        for stage in range(self.stages):
            if not self.inherit(stage):
                self.fit(stage)
        return True

    cdef bint inherit(self, int stage) noexcept nogil:
        """Take the stage's options from `current`, if its layers there are of the same families."""
        cdef int chunk, piece, old, new, count, i
        for chunk in range(self.pieces_of.shape[1]):
            piece = self.pieces_of[stage, chunk]
            if piece < 0:
                break
            old, new = self.current.bounds[piece], self.trial.bounds[piece]
            count = self.trial.bounds[piece + 1] - new
            if count != self.current.bounds[piece + 1] - old:
                return False
            for i in range(count):
                if self.family[new + i] != self.family[old + i]:
                    return False
                self.trial.choice[new + i] = self.current.choice[old + i]
        return True

    # Branch and bound: place the layers one by one. A layer only ever adds time and memory.

    def exhaust(self, int64_t effort):
        """Try every split that could beat the best. Return False if that would take more than `effort`."""
        with nogil:
            self.effort = -effort
            self.level[:, :] = 0
            self.place(0, 0, 0)
        return self.effort < 0

    cdef void place(self, int layer, int piece, double shortfall) noexcept nogil:
        cdef int stage = self.clock.placement[piece], chunk = self.chunk_of[piece], option, first = 0
        cdef int layers_left = self.layers - 1 - layer, pieces_left = self.pieces - 1 - piece
        cdef size_t level_bytes = self.moments[stage] * sizeof(double)
        cdef double worst
        # Like layers in one piece are interchangeable, so their options need only be tried in ascending order.
        if layer > self.trial.bounds[piece] and self.family[layer] == self.family[layer - 1]:
            first = self.trial.choice[layer - 1]
        memcpy(&self.level_before[layer, 0], &self.level[stage, 0], level_bytes)
        for option in range(first, self.options[layer]):
            if self.effort >= 0:
                return
            self.trial.choice[layer] = option
            self.hold(stage, chunk, self.kept[layer, option], self.parameters[layer])
            self.effort += 4
            worst = max(shortfall, self.excess(stage))
            if self.beats_best(worst, -1):
                if pieces_left or not layers_left:
                    self.close(layer + 1, piece, worst)
                if layers_left > pieces_left:
                    self.place(layer + 1, piece, worst)
            # Subtracting instead would let rounding errors pile up over millions of splits.
            memcpy(&self.level[stage, 0], &self.level_before[layer, 0], level_bytes)

    cdef void close(self, int stop, int piece, double shortfall) noexcept nogil:
        """End `piece` before the layer `stop`, and go on unless what is placed already loses."""
        cdef double time = 0, shared = self.work_from[stop]
        cdef int stage, takers = 0
        self.trial.bounds[piece + 1] = stop
        if not shortfall:
            time = self.sum_durations(piece + 1)
            # The layers that are left go to the stages that still have a piece to fill: at best, evenly.
            for stage in range(self.stages):
                if self.last_piece(stage) > piece:
                    shared += self.load[stage]
                    takers += 1
            if takers:
                time = max(time, shared / takers * self.units)
            if not self.beats_best(0, time):
                return
            time = self.simulate(INFINITY if self.best.shortfall else self.best.time * (1 - ROUNDING))
        if not self.beats_best(shortfall, time):
            return
        if piece + 1 < self.pieces:
            self.place(stop, piece + 1, shortfall)
        else:
            self.trial.shortfall, self.trial.time = shortfall, time
            self.best.copy(self.trial)

    cdef inline int last_piece(self, int stage) noexcept nogil:
        cdef int chunk, last = 0
        for chunk in range(self.pieces_of.shape[1]):
            last = max(last, self.pieces_of[stage, chunk])
        return last
