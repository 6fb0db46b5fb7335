"""Time a schedule and follow its memory."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutmath.errors import LayoutError
from layoutmath.pipeline.clock import Clock
from layoutmath.pipeline.costs import durations, read_delays, read_table
from layoutmath.pipeline.schedules import Schedule, read_flag, require_schedule

# How F, B, I and W blocks change the number of activations that a stage holds.
HELD = np.array([1, -1, 0, -1])


class IdleParts(NamedTuple):
    """The idle share by cause. The four parts sum to `Simulation.idle`.

    Each is the time that its cause adds to the step, as a share of the step, with the causes brought in one at a time:
    `ideal`, `imbalance`, `recompute`, then `communication`.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("gpipe", stages=2, micro_batches=2)
    >>> pipeline.simulate(s, forward=1, backward=2, latency=0.5).idle_parts
    IdleParts(ideal=0.3, imbalance=0.0, communication=0.1, recompute=0.0)
    """

    ideal: float
    """What the schedule leaves idle when all pieces and micro-batches cost the same, and transfers nothing."""
    imbalance: float
    """What their real times add. It is negative where those suit the schedule better than equal ones."""
    communication: float
    """What `latency` and `blocking` add."""
    recompute: float
    """What recompute adds."""


class Costs(NamedTuple):
    """By micro-batch and piece. One row stands for all micro-batches."""

    forward: NDArray[np.float64]
    backward: NDArray[np.float64]
    weight: NDArray[np.float64]
    recompute: NDArray[np.float64]
    activation: NDArray[np.float64]


class Simulation:
    """What `simulate` found.

    >>> from layoutmath import pipeline
    >>> r = pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=3), forward=1, backward=2)
    >>> r.end_time, r.peak_memory, r.idle
    (12.0, (2.0, 1.0), 0.25)
    """

    schedule: Schedule
    """The schedule that was simulated."""
    end_time: float
    """When the step's last block ends."""
    peak_memory: tuple[float, ...]
    """The most that each stage holds at once."""

    def __init__(self, schedule: Schedule, clock: Clock, costs: Costs, parameters: NDArray[np.float64]) -> None:
        self.schedule, self._costs = schedule, costs
        self._resident = np.bincount(schedule.placement, parameters)
        self._durations = durations(costs.forward, costs.backward, costs.weight, costs.recompute)
        self.end_time, self._start = clock.timeline(self._durations)
        self.peak_memory = tuple((self._resident + clock.peaks(costs.activation)).tolist())

    def times(self, stage: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The start and the end of each block of `schedule.order(stage)`.

        >>> from layoutmath import pipeline
        >>> pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=2)).times(0)
        (array([0., 1., 4., 7.]), array([1., 2., 6., 9.]))
        """
        span = self.schedule._span(stage)
        blocks, start = self.schedule._blocks[span], self._start[span]
        return start.copy(), start + self._by_micro_batch(self._durations)[
            blocks["micro"], blocks["piece"], blocks["kind"]
        ]

    def memory(self, stage: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A stage's memory curve: times from 0 on, and the level from each time to the next.

        A forward takes its activation when it starts. A B or a W block frees it when it ends or, where there is none,
        the forward itself.

        >>> from layoutmath import pipeline
        >>> pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=1), parameters=10).memory(1)
        (array([0., 1., 4.]), array([10., 11., 10.]))
        """
        blocks = self.schedule._blocks[self.schedule._span(stage)]
        sizes = self._by_micro_batch(self._costs.activation)[blocks["micro"], blocks["piece"]]
        start, end = self.times(stage)
        if self.schedule.forward_only:
            times, levels = np.column_stack([start, end]), np.column_stack([sizes, np.zeros_like(sizes)])
        else:
            change = HELD[blocks["kind"]]
            times, levels = np.where(change > 0, start, end)[change != 0], np.cumsum(change * sizes)[change != 0]
        return np.append(0.0, times), self._resident[stage] + np.append(0.0, levels)

    def _by_micro_batch(self, table: NDArray[np.float64]) -> NDArray[np.float64]:
        """A view with a row for each micro-batch, also where one row stands for all."""
        return np.broadcast_to(table, (self.schedule.micro_batches, *table.shape[1:]))

    @property
    def idle(self) -> float:
        """The share of all the stages' time, up to `end_time`, that goes to neither `forward` nor `backward`."""
        return max(0.0, 1 - self._useful / self.end_time) if self.end_time else 0.0

    @cached_property
    def idle_parts(self) -> IdleParts:
        """`idle` by cause. This takes three more runs of the simulator."""
        clock = Clock(self.schedule._table)
        forward, backward, weight, *_ = self._costs
        uneven = durations(forward, backward, weight)
        ideal = clock.end_time(np.tile(uneven.mean(axis=(0, 1)), (1, uneven.shape[1], 1)))
        imbalanced = clock.end_time(uneven)
        recomputing = clock.end_time(self._durations)
        added = ideal - self._useful, imbalanced - ideal, self.end_time - recomputing, recomputing - imbalanced
        return IdleParts(*(time / self.end_time if self.end_time else 0.0 for time in added))

    @property
    def _useful(self) -> float:
        """The mean over the stages."""
        units = self.schedule.micro_batches * self.schedule.slices
        work = sum(float(cost.sum()) / len(cost) for cost in (self._costs.forward, self._costs.backward))
        return units * work / self.schedule.stages

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._durations.ndim == 2:  # pickled by version 0.1, which had no rows by micro-batch
            self._durations, self._costs = self._durations[None], Costs(*(cost[None] for cost in self._costs))

    def __repr__(self) -> str:
        found = f"end_time={self.end_time:g}, idle={self.idle:.1%}, peak_memory up to {max(self.peak_memory):g}"
        return f"<Simulation of {self.schedule.name!r}: {found}>"


def make_clock(schedule: Schedule, latency: ArrayLike, blocking: bool) -> Clock:
    delays = read_delays(latency, "latency", schedule.placement)
    return Clock(schedule._table, delays, schedule._events if read_flag(blocking, "blocking") else None)


def simulate(
    schedule: Schedule,
    *,
    forward: ArrayLike = 1.0,
    backward: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    recompute: ArrayLike = 0.0,
    activation: ArrayLike = 1.0,
    parameters: ArrayLike = 0.0,
    latency: ArrayLike = 0.0,
    blocking: bool = False,
) -> Simulation:
    """Time one step. Each cost is a number or a table `[chunk][stage]`, for one piece and one whole micro-batch.

    Where micro-batches differ, a cost is a table `[micro][chunk][stage]`, whose last two sizes may be 1.
    `backward` is twice `forward` unless given. `weight` is the time within `backward` that a W block takes, by default
    half. `recompute` is time added to every B or I block. A forward holds `activation` until its B or W block ends, and
    a stage always holds the `parameters` of all its chunks. Slices share their micro-batch's times and activation.

    A transfer between stages delays its consumer by `latency` and holds up nothing else. With `blocking`, it waits for
    both stages to reach it in `schedule.steps`, and then holds both for `latency`. Where links differ, `latency[s]` is
    for the link between stage `s` and the next, or `latency[sender][receiver]` for any two stages.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("vpp", stages=4, micro_batches=8, chunks=2)
    >>> pipeline.simulate(s, forward=1, backward=2, activation=10)
    <Simulation of 'vpp': end_time=57, idle=15.8%, peak_memory up to 110>
    """
    require_schedule(schedule)
    forwards = read_table(forward, "forward", schedule)
    backwards = 2 * forwards if backward is None else read_table(backward, "backward", schedule)
    weights = backwards / 2 if weight is None else read_table(weight, "weight", schedule)
    check_weights(schedule, weights, backwards)
    recomputes = read_table(recompute, "recompute", schedule)
    activations = read_table(activation, "activation", schedule)
    resident = read_table(parameters, "parameters", schedule, by_micro_batch=False)[0]
    costs = Costs(forwards, backwards, weights, recomputes, activations)
    return simulate_pieces(schedule, make_clock(schedule, latency, blocking), costs, resident)


def simulate_pieces(schedule: Schedule, clock: Clock, costs: Costs, parameters: NDArray[np.float64]) -> Simulation:
    """`simulate`, from the checked costs of whole micro-batches."""
    if schedule.forward_only:
        nothing = np.zeros((1, len(parameters)))
        costs = costs._replace(backward=nothing, weight=nothing, recompute=nothing)
    return Simulation(schedule, clock, Costs(*(cost / schedule.slices for cost in costs)), parameters)


def check_weights(schedule: Schedule, weights: NDArray[np.float64], backwards: NDArray[np.float64]) -> None:
    weights, backwards = np.broadcast_arrays(weights, backwards)
    if (weights > backwards).any():
        micro, piece = np.argwhere(weights > backwards)[0]
        where = f"chunk {schedule._chunk_of[piece]} of stage {schedule.placement[piece]}"
        if len(weights) > 1:
            where = f"micro-batch {micro} on {where}"
        raise LayoutError(
            f"weight is {weights[micro, piece]:g} for {where}, but it is a part of backward, which is"
            f" {backwards[micro, piece]:g} there"
        )
