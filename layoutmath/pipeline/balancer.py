"""Split a model's layers over a schedule's pieces, and choose what to recompute."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from layoutmath.errors import LayoutError
from layoutmath.pipeline.clock import Clock
from layoutmath.pipeline.costs import read_each, read_scale, scaled
from layoutmath.pipeline.layers import Layer
from layoutmath.pipeline.orders import Recipe
from layoutmath.pipeline.schedules import Schedule, from_recipe, read_flag, read_recipes, require_schedule
from layoutmath.pipeline.simulator import Costs, Simulation, make_clock, simulate_pieces
from layoutmath.pipeline.splitting.problem import Conditions, Problem
from layoutmath.pipeline.splitting.search import Search

MAX_LAYERS = 1024
NO_LIMIT = 1e100
# The search's budget, in its inner steps.
SMOOTHING = (1.0, 0.2, 0.02)  # one round of annealing each
ANNEALING_EFFORT = 50_000_000
PROOF_EFFORT = 60_000_000


@dataclass(frozen=True)
class Balance:
    """A split of a model, from `balance` or `compare`.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("1f1b", stages=2, micro_batches=8)
    >>> best = pipeline.balance(s, [pipeline.Layer(forward=1)] * 6, tail=pipeline.Layer(forward=2))
    >>> best.layers, best.simulation.end_time, best.optimal
    (((range(0, 4), range(4, 6)),), 108.0, True)
    """

    layers: tuple[tuple[range, ...], ...]
    """`layers[chunk][stage]` is a range of indices into the model's layers."""
    recompute: tuple[str | None, ...]
    """Each layer's chosen option, or None."""
    simulation: Simulation
    """The split's score, which also has its schedule."""
    optimal: bool
    """Whether the search proved that no split is better."""
    shortfall: float
    """The most memory that any stage lacks: 0, except among the results of `compare`."""


def balance(
    schedule: Schedule,
    layers: Sequence[Layer],
    *,
    head: Layer | None = None,
    tail: Layer | None = None,
    memory: ArrayLike | None = None,
    latency: ArrayLike = 0.0,
    blocking: bool = False,
    time_scale: ArrayLike = 1.0,
    activation_scale: ArrayLike = 1.0,
) -> Balance:
    """Find the split and the recompute options with the shortest step that keeps every stage within `memory`.

    The first piece also holds the `head` (an embedding) and the last the `tail` (the output and loss); those may be all
    that they hold. Every other piece gets a layer or more. If nothing fits, the error names a stage and its shortfall.

    `memory` is one limit, or one for each stage. `latency` and `blocking` are those of `simulate`. Where micro-batches
    differ, `time_scale[micro]` multiplies every layer's times, and `activation_scale[micro]` its activation.

    >>> from layoutmath import pipeline
    >>> layer = pipeline.Layer(forward=1, activation=10, recompute={"full": (1, 1)})
    >>> best = pipeline.balance(pipeline.schedule("1f1b", stages=2, micro_batches=8), [layer] * 4, memory=25)
    >>> best.recompute, best.simulation.peak_memory
    (('full', None, None, None), (22.0, 20.0))
    """
    require_schedule(schedule)
    model = LayerList(layers, head, tail)
    conditions = read_conditions(schedule, memory, time_scale, activation_scale)
    best = model.split(schedule, conditions, latency, blocking)
    if best.shortfall:
        stage = int(np.argmax(best.simulation.peak_memory - conditions.limits))
        proof = "nothing fits" if best.optimal else "the search found nothing that fits"
        raise LayoutError(
            f"{proof} in memory={conditions.limits[stage]:g}: in the nearest split, stage {stage} needs"
            f" {best.simulation.peak_memory[stage]:g}, which is {best.shortfall:g} more; add memory, stages or a leaner"
            " recompute option"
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
    memory: ArrayLike | None = None,
    latency: ArrayLike = 0.0,
    blocking: bool = False,
    time_scale: ArrayLike = 1.0,
    activation_scale: ArrayLike = 1.0,
    forward_only: bool = False,
) -> list[Balance]:
    """Balance a model under every schedule, and rank them: the quickest first, and those that do not fit last.

    `chunks` and `slices` go to the schedules that leave them open. One with more pieces than there are layers is left
    out, as is `seqpipe` without slices. The other arguments are those of `schedule` and `balance`.

    >>> from layoutmath import pipeline
    >>> ranking = pipeline.compare([pipeline.Layer(forward=1, activation=1)] * 8, stages=2, micro_batches=4, memory=8)
    >>> [(b.simulation.schedule.name, b.simulation.end_time, b.shortfall) for b in (ranking[0], ranking[-1])]
    [('zero_bubble', 50.0, 0.0), ('gpipe', 60.0, 8.0)]
    """
    model, forward_only = LayerList(layers, head, tail), read_flag(forward_only, "forward_only")
    recipes = model.possible(read_recipes(None, stages, micro_batches, chunks, slices))
    conditions = read_conditions(recipes[0], memory, time_scale, activation_scale)
    results = [model.split(from_recipe(recipe, forward_only), conditions, latency, blocking) for recipe in recipes]
    return sorted(results, key=lambda result: ranking(result.simulation, result.shortfall))


def ranking(simulation: Simulation, shortfall: float) -> tuple[float, float, float]:
    return shortfall, simulation.end_time, max(simulation.peak_memory)


def read_conditions(
    sizes: Schedule | Recipe, memory: ArrayLike | None, time_scale: ArrayLike, activation_scale: ArrayLike
) -> Conditions:
    return Conditions(
        np.full(sizes.stages, NO_LIMIT) if memory is None else read_each(memory, "memory", sizes.stages, "stages"),
        read_scale(time_scale, "time_scale", sizes.micro_batches),
        read_scale(activation_scale, "activation_scale", sizes.micro_batches),
    )


class LayerList:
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
        first = 0 if head is None else 1
        self.body = range(first, first + len(layers))

    def possible(self, recipes: list[Recipe]) -> list[Recipe]:
        """Those that there are layers enough for. If there is none, the error is about the first."""
        enough = [recipe for recipe in recipes if recipe.stages * recipe.chunks <= len(self.layers)]
        if not enough:
            self.check_pieces(recipes[0].name, recipes[0].stages * recipes[0].chunks)
        return enough

    def check_pieces(self, name: str, pieces: int) -> None:
        if pieces > len(self.layers):
            raise LayoutError(
                f"{name} cuts the model into {pieces} pieces, but it has only {len(self.layers)} layers, head and tail"
                " included; use fewer stages or chunks"
            )

    def split(self, schedule: Schedule, conditions: Conditions, latency: ArrayLike, blocking: bool) -> Balance:
        pieces = len(schedule.placement)
        self.check_pieces(schedule.name, pieces)
        clock = make_clock(schedule, latency, blocking)
        problem = Problem(schedule, self.layers, conditions)
        search = Search(clock, problem, problem.first_split())
        for smoothing in SMOOTHING:
            search.anneal(20 * pieces * len(self.layers), ANNEALING_EFFORT, smoothing)
        optimal = search.exhaust(PROOF_EFFORT)
        bounds, choices, shortfall = search.result()

        names = [options[choice] for options, choice in zip(problem.names, choices, strict=True)]
        simulation = self.score(schedule, clock, conditions, bounds, names)
        body = [min(max(bound, self.body.start), self.body.stop) - self.body.start for bound in bounds]
        ranges = [range(start, stop) for start, stop in pairwise(body)] + [range(0)]  # the last for absent chunks
        return Balance(
            layers=tuple(tuple(ranges[piece] for piece in row) for row in problem.pieces_of.T),
            recompute=tuple(names[self.body.start : self.body.stop]),
            simulation=simulation,
            optimal=optimal or (shortfall > 0 and schedule.chunks == 1),
            shortfall=float(max(simulation.peak_memory - conditions.limits)) if shortfall else 0.0,
        )

    def score(
        self, schedule: Schedule, clock: Clock, conditions: Conditions, bounds: list[int], names: list[str | None]
    ) -> Simulation:
        rows = []
        for layer, name in zip(self.layers, names, strict=True):
            recompute, activation = (0.0, layer.activation) if name is None else layer.recompute[name]
            rows.append((layer.forward, layer.backward, layer.weight, recompute, activation, layer.parameters))
        *times, activations, parameters = np.add.reduceat(np.array(rows), bounds[:-1]).T
        forwards, backwards, weights, recomputes = (scaled(time, conditions.time_scale) for time in times)
        costs = Costs(forwards, backwards, weights, recomputes, scaled(activations, conditions.activation_scale))
        return simulate_pieces(schedule, clock, costs, parameters)
