"""Time a schedule and follow its memory."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutmath.errors import LayoutError
from layoutmath.pipeline.clock import Clock
from layoutmath.pipeline.costs import durations, read_cost, read_table
from layoutmath.pipeline.schedules import Schedule, require_schedule

# How F, B, I and W blocks change the number of activations that a stage holds.
HELD = np.array([1, -1, 0, -1])


class IdleParts(NamedTuple):
    """The idle share by cause. The four parts sum to `Simulation.idle`.

    Each is the time that its cause adds to the step, as a share of the step, with the causes brought in one at a time:
    equal pieces and free transfers (`ideal`), the pieces' real times (`imbalance`), `recompute`, then `communication`.
    `imbalance` is negative where uneven pieces suit the schedule better than equal ones.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("gpipe", stages=2, micro_batches=2)
    >>> pipeline.simulate(s, forward=1, backward=2, latency=0.5).idle_parts
    IdleParts(ideal=0.3, imbalance=0.0, communication=0.1, recompute=0.0)
    """

    ideal: float
    imbalance: float
    communication: float
    recompute: float


class Costs(NamedTuple):
    """By piece, for one slice of a micro-batch."""

    forward: NDArray[np.float64]
    backward: NDArray[np.float64]
    weight: NDArray[np.float64]
    recompute: NDArray[np.float64]
    activation: NDArray[np.float64]


class Simulation:
    """What `simulate` found: the `end_time` of the step, each stage's `peak_memory`, and the `schedule` itself.

    >>> from layoutmath import pipeline
    >>> r = pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=3), forward=1, backward=2)
    >>> r.end_time, r.peak_memory, r.idle
    (12.0, (2.0, 1.0), 0.25)
    """

    def __init__(self, schedule: Schedule, clock: Clock, costs: Costs, parameters: NDArray[np.float64]) -> None:
        self.schedule, self._costs = schedule, costs
        self._resident = np.bincount(schedule.placement, parameters)
        self._durations = durations(costs.forward, costs.backward, costs.weight, costs.recompute)
        self.end_time, self._start = clock.timeline(self._durations)
        self.peak_memory: tuple[float, ...] = tuple((self._resident + clock.peaks(costs.activation)).tolist())

    def times(self, stage: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The start and the end of each block of `schedule.order(stage)`.

        >>> from layoutmath import pipeline
        >>> pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=2)).times(0)
        (array([0., 1., 4., 7.]), array([1., 2., 6., 9.]))
        """
        span = self.schedule._span(stage)
        blocks, start = self.schedule._blocks[span], self._start[span]
        return start.copy(), start + self._durations[blocks["piece"], blocks["kind"]]

    def memory(self, stage: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A stage's memory curve: times from 0 on, and the level from each time to the next.

        A forward takes its activation when it starts. A B or a W block frees it when it ends.

        >>> from layoutmath import pipeline
        >>> pipeline.simulate(pipeline.schedule("1f1b", stages=2, micro_batches=1), parameters=10).memory(1)
        (array([0., 1., 4.]), array([10., 11., 10.]))
        """
        blocks = self.schedule._blocks[self.schedule._span(stage)]
        change = HELD[blocks["kind"]]
        times = np.where(change > 0, *self.times(stage))[change != 0]
        levels = np.cumsum(change * self._costs.activation[blocks["piece"]])[change != 0]
        return np.append(0.0, times), self._resident[stage] + np.append(0.0, levels)

    @property
    def idle(self) -> float:
        """The share of all the stages' time, up to `end_time`, that goes to neither `forward` nor `backward`."""
        return max(0.0, 1 - self._useful / self.end_time) if self.end_time else 0.0

    @cached_property
    def idle_parts(self) -> IdleParts:
        """`idle` by cause. This takes three more runs of the simulator."""
        clock = Clock(self.schedule)
        forward, backward, weight, *_ = self._costs
        uneven = durations(forward, backward, weight)
        ideal = clock.end_time(np.tile(uneven.mean(axis=0), (len(uneven), 1)))
        imbalanced = clock.end_time(uneven)
        recomputing = clock.end_time(self._durations)
        added = ideal - self._useful, imbalanced - ideal, self.end_time - recomputing, recomputing - imbalanced
        return IdleParts(*(time / self.end_time if self.end_time else 0.0 for time in added))

    @property
    def _useful(self) -> float:
        """The mean over the stages."""
        units = self.schedule.micro_batches * self.schedule.slices
        return units * float(self._costs.forward.sum() + self._costs.backward.sum()) / self.schedule.stages

    def __repr__(self) -> str:
        found = f"end_time={self.end_time:g}, idle={self.idle:.1%}, peak_memory up to {max(self.peak_memory):g}"
        return f"<Simulation of {self.schedule.name!r}: {found}>"


def make_clock(schedule: Schedule, latency: float, blocking: bool) -> Clock:
    if not isinstance(blocking, bool | np.bool_):
        raise TypeError(f"blocking must be True or False, not {blocking!r:.80}")
    return Clock(schedule, read_cost(latency, "latency"), bool(blocking))


def simulate(
    schedule: Schedule,
    *,
    forward: ArrayLike = 1.0,
    backward: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    recompute: ArrayLike = 0.0,
    activation: ArrayLike = 1.0,
    parameters: ArrayLike = 0.0,
    latency: float = 0.0,
    blocking: bool = False,
) -> Simulation:
    """Time one step. Each cost is a number or a table [chunk][stage], for one piece and one whole micro-batch.

    `backward` is twice `forward` unless given. `weight` is the time within `backward` that a W block takes, by default
    half. `recompute` is time added to every B or I block. A forward holds `activation` until its B or W block ends, and
    a stage always holds the `parameters` of all its chunks. Slices share their micro-batch's times and activation.

    A transfer between stages delays its consumer by `latency` and holds up nothing else. With `blocking`, it waits for
    both stages to reach it in `schedule.steps`, and then holds both for `latency`.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("vpp", stages=4, micro_batches=8, chunks=2)
    >>> pipeline.simulate(s, forward=1, backward=2, activation=10)
    <Simulation of 'vpp': end_time=57, idle=15.8%, peak_memory up to 110>
    """
    require_schedule(schedule)
    forwards = read_table(forward, "forward", schedule)
    backwards = 2 * forwards if backward is None else read_table(backward, "backward", schedule)
    weights = backwards / 2 if weight is None else read_table(weight, "weight", schedule)
    if (weights > backwards).any():
        piece = int(np.argmax(weights > backwards))
        raise LayoutError(
            f"weight is {weights[piece]:g} for chunk {schedule._chunk_of[piece]} of stage {schedule.placement[piece]},"
            f" but it is a part of backward, which is {backwards[piece]:g} there"
        )
    recomputes = read_table(recompute, "recompute", schedule)
    activations = read_table(activation, "activation", schedule)
    costs = Costs(*(cost / schedule.slices for cost in (forwards, backwards, weights, recomputes, activations)))
    resident = read_table(parameters, "parameters", schedule)
    return Simulation(schedule, make_clock(schedule, latency, blocking), costs, resident)
