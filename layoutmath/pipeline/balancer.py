"""Split a model's layers over a schedule's pieces, and choose what to recompute."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from layoutmath.core.checks import as_int
from layoutmath.errors import LayoutError
from layoutmath.pipeline.costs import read_cost
from layoutmath.pipeline.layers import Layer
from layoutmath.pipeline.orders import FIXED_CHUNKS, NAMES
from layoutmath.pipeline.problem import Problem
from layoutmath.pipeline.schedules import Schedule, require_schedule, schedule
from layoutmath.pipeline.search import Search
from layoutmath.pipeline.simulator import Simulation, make_clock, simulate

MAX_LAYERS = 1024
NO_LIMIT = 1e100
# The search's budget, in its inner steps.
SMOOTHING = (1.0, 0.2, 0.02)  # one round of annealing each
ANNEALING_EFFORT = 50_000_000
PROOF_EFFORT = 60_000_000


@dataclass(frozen=True)
class Balance:
    """A split of a model. `layers[chunk][stage]` is a range of indices into the model's layers.

    `recompute` has each layer's chosen option, or None. `simulation` is the split's score, and has its schedule.
    `optimal` says whether the search proved that no split is better. `shortfall` is the memory that the fullest stage
    lacks: 0, except among the results of `compare`.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("1f1b", stages=2, micro_batches=8)
    >>> best = pipeline.balance(s, [pipeline.Layer(forward=1)] * 6, tail=pipeline.Layer(forward=2))
    >>> best.layers, best.simulation.end_time, best.optimal
    (((range(0, 4), range(4, 6)),), 108.0, True)
    """

    layers: tuple[tuple[range, ...], ...]
    recompute: tuple[str | None, ...]
    simulation: Simulation
    optimal: bool
    shortfall: float


def balance(
    schedule: Schedule,
    layers: Sequence[Layer],
    *,
    head: Layer | None = None,
    tail: Layer | None = None,
    memory: float | None = None,
    latency: float = 0.0,
    blocking: bool = False,
) -> Balance:
    """Find the split and the recompute options with the shortest step that keeps every stage within `memory`.

    The first piece also holds the `head` (an embedding) and the last the `tail` (the output and loss); those may be all
    that they hold. Every other piece gets a layer or more. If nothing fits, the error names a stage and its shortfall.

    >>> from layoutmath import pipeline
    >>> layer = pipeline.Layer(forward=1, activation=10, recompute={"full": (1, 1)})
    >>> best = pipeline.balance(pipeline.schedule("1f1b", stages=2, micro_batches=8), [layer] * 4, memory=25)
    >>> best.recompute, best.simulation.peak_memory
    (('full', None, None, None), (22.0, 20.0))
    """
    require_schedule(schedule)
    best = Model(layers, head, tail).split(schedule, memory, latency, blocking)
    if best.shortfall:
        peaks = best.simulation.peak_memory
        proof = "nothing fits" if best.optimal else "the search found nothing that fits"
        raise LayoutError(
            f"{proof} in memory={memory:g}: in the nearest split, stage {np.argmax(peaks)} needs {max(peaks):g},"
            f" which is {best.shortfall:g} more; add memory, stages or a leaner recompute option"
        )
    return best


def compare(
    layers: Sequence[Layer],
    *,
    stages: int,
    micro_batches: int,
    chunks: int = 2,
    slices: int = 1,
    head: Layer | None = None,
    tail: Layer | None = None,
    memory: float | None = None,
    latency: float = 0.0,
    blocking: bool = False,
) -> list[Balance]:
    """Balance a model under every schedule, and rank them: the quickest first, and those that do not fit last.

    `chunks` and `slices` go to the schedules that leave them open. One with more pieces than there are layers is left
    out, as is `seqpipe` without slices.

    >>> from layoutmath import pipeline
    >>> ranking = pipeline.compare([pipeline.Layer(forward=1, activation=1)] * 8, stages=2, micro_batches=4, memory=8)
    >>> [(b.simulation.schedule.name, b.simulation.end_time, b.shortfall) for b in (ranking[0], ranking[-1])]
    [('zero_bubble', 50.0, 0.0), ('gpipe', 60.0, 8.0)]
    """
    model = Model(layers, head, tail)
    candidates = model.possible(all_schedules(stages, micro_batches, chunks, slices))
    return sorted((model.split(candidate, memory, latency, blocking) for candidate in candidates), key=ranking)


def ranking(result: Balance) -> tuple[float, float, float]:
    return result.shortfall, result.simulation.end_time, max(result.simulation.peak_memory)


def sized(name: str, stages: int, micro_batches: int, chunks: int, slices: int) -> Schedule:
    """A schedule with as much of `chunks` and `slices` as it leaves open."""
    chunks, slices = FIXED_CHUNKS.get(name, chunks), slices if name == "seqpipe" else 1
    return schedule(name, stages=stages, micro_batches=micro_batches, chunks=chunks, slices=slices)


def all_schedules(stages: int, micro_batches: int, chunks: int, slices: int) -> list[Schedule]:
    names = [name for name in NAMES if name != "seqpipe" or as_int(slices, "slices", 1) > 1]
    return [sized(name, stages, micro_batches, chunks, slices) for name in names]


class Model:
    """The head, the layers and the tail as one checked list."""

    def __init__(self, layers: Sequence[Layer], head: Layer | None, tail: Layer | None) -> None:
        if not isinstance(layers, list | tuple):
            raise TypeError(f"layers must be a list of Layer, not {type(layers).__name__} {layers!r:.80}")
        if len(layers) > MAX_LAYERS:
            raise LayoutError(f"there are {len(layers)} layers, but the limit is {MAX_LAYERS}; merge neighbours")
        ends = {name: layer for name, layer in (("head", head), ("tail", tail)) if layer is not None}
        for name, layer in (ends | {f"layers[{i}]": layer for i, layer in enumerate(layers)}).items():
            if not isinstance(layer, Layer):
                raise TypeError(f"{name} must be a Layer, not {type(layer).__name__} {layer!r:.80}")
            if layer.recompute and name in ends:
                raise LayoutError(f"{name} has recompute options; to have one chosen, make it one of the layers")
        self.layers = [layer for layer in (head, *layers, tail) if layer is not None]
        self.body = range(head is not None, len(self.layers) - (tail is not None))

    def possible(self, schedules: list[Schedule]) -> list[Schedule]:
        """Those that there are layers enough for. If none, all of them, so that `split` says why."""
        return [schedule for schedule in schedules if len(schedule.placement) <= len(self.layers)] or schedules

    def split(self, schedule: Schedule, memory: float | None, latency: float, blocking: bool) -> Balance:
        pieces = len(schedule.placement)
        if pieces > len(self.layers):
            raise LayoutError(
                f"{schedule.name} cuts the model into {pieces} pieces, but it has only {len(self.layers)} layers, head"
                " and tail included; use fewer stages or chunks"
            )
        problem = Problem(schedule, self.layers, NO_LIMIT if memory is None else read_cost(memory, "memory"))
        search = Search(make_clock(schedule, latency, blocking), problem, problem.first_split())
        for smoothing in SMOOTHING:
            search.anneal(20 * pieces * len(self.layers), ANNEALING_EFFORT, smoothing)
        optimal = search.exhaust(PROOF_EFFORT)
        bounds, choices, shortfall = search.result()

        names = [options[choice] for options, choice in zip(problem.names, choices, strict=True)]
        simulation = self.score(schedule, bounds, names, latency, blocking)
        body = [min(max(bound, self.body.start), self.body.stop) - self.body.start for bound in bounds]
        ranges = [range(start, stop) for start, stop in pairwise(body)] + [range(0)]  # the last for absent chunks
        return Balance(
            layers=tuple(tuple(ranges[piece] for piece in row) for row in problem.pieces_of.T),
            recompute=tuple(names[self.body.start : self.body.stop]),
            simulation=simulation,
            optimal=optimal or (shortfall > 0 and schedule.chunks == 1),
            shortfall=max(simulation.peak_memory) - problem.limit if shortfall else 0.0,
        )

    def score(
        self, schedule: Schedule, bounds: list[int], names: list[str | None], latency: float, blocking: bool
    ) -> Simulation:
        rows = []
        for layer, name in zip(self.layers, names, strict=True):
            recompute, activation = (0.0, layer.activation) if name is None else layer.recompute[name]
            rows.append((layer.forward, layer.backward, layer.weight, recompute, activation, layer.parameters))
        tables = np.zeros((6, schedule.chunks, schedule.stages))
        tables[:, schedule._chunk_of, np.array(schedule.placement)] = np.add.reduceat(np.array(rows), bounds[:-1]).T
        costs = zip(("forward", "backward", "weight", "recompute", "activation", "parameters"), tables, strict=True)
        return simulate(schedule, **dict(costs), latency=latency, blocking=blocking)
