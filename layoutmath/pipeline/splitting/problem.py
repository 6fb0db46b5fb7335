"""A model and a schedule as arrays, and a first split of the layers by dynamic programming."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.pipeline.costs import durations
from layoutmath.pipeline.layers import Layer, useful_options
from layoutmath.pipeline.schedules import Schedule
from layoutmath.pipeline.simulator import HELD

PRICES = 8  # of memory in time, for estimating a piece's recompute


class Conditions(NamedTuple):
    limits: NDArray[np.float64]  # by stage, on its memory
    time_scale: NDArray[np.float64]  # by micro-batch, a factor on every layer's times
    activation_scale: NDArray[np.float64]


class Problem:
    """Times and activations are those of one slice of a micro-batch. Short rows repeat their last entry."""

    def __init__(self, schedule: Schedule, layers: Sequence[Layer], conditions: Conditions) -> None:
        self.schedule, self.limits, self.time_scale = schedule, conditions.limits, conditions.time_scale
        if schedule.forward_only:
            layers = [replace(layer, backward=0, weight=0, recompute={}) for layer in layers]
        options = [useful_options(layer) for layer in layers]
        width = max(map(len, options))
        padded = np.array([[row[min(i, len(row) - 1)][1:] for i in range(width)] for row in options]) / schedule.slices
        times = np.array([(layer.forward, layer.backward, layer.weight) for layer in layers]) / schedule.slices

        # By layer: its options' names, count, added times and kept activations; its F, B, I and W times; its weights.
        self.names = [[name for name, _, _ in row] for row in options]
        self.options = np.array([len(row) for row in options], np.int32)
        self.extra, self.kept = padded[..., 0].copy(), padded[..., 1].copy()
        self.base = np.ascontiguousarray(durations(*times.T))
        self.parameters = np.array([layer.parameters for layer in layers])
        # Layers of one family have the same costs.
        costs = np.column_stack([self.base, self.extra, self.kept, self.parameters])
        self.family = np.unique(costs, axis=0, return_inverse=True)[1].reshape(-1).astype(np.int32)

        # By piece: its chunk. By stage and chunk: its piece, or -1.
        self.chunk_of = schedule._chunk_of.astype(np.int32)
        self.pieces_of = np.full((schedule.stages, schedule.chunks), -1, np.int32)
        self.pieces_of[np.array(schedule.placement), self.chunk_of] = np.arange(len(self.chunk_of))
        # By stage: at how many moments its memory could peak. By stage, moment and chunk: the activations it holds.
        peaks = [peak_candidates(schedule, stage, conditions.activation_scale) for stage in range(schedule.stages)]
        self.moments = np.array([len(rows) for rows in peaks], np.int32)
        self.in_flight = np.zeros((schedule.stages, self.moments.max(), schedule.chunks))
        for stage, rows in enumerate(peaks):
            self.in_flight[stage, : len(rows)] = rows

    def first_split(self) -> list[int]:
        """The bounds that least exceed the limit and, of those, spread the time most evenly.

        A piece is judged alone, as if the other chunks of its stage had average parameters and its activations; with
        one chunk a stage the shortfall is thus the least possible. A piece's recompute time is estimated by the bound
        that mixing options in fractions would give.
        """
        layers, pieces = len(self.base), len(self.chunk_of)
        prices = self.prices()
        work = range_sums(self.base[:, 0] + self.base[:, 1])
        parameters, leanest = range_sums(self.parameters), range_sums(self.kept[:, -1])
        priced = [range_sums((self.extra + price * self.kept).min(axis=1)) for price in prices]
        scale = work[0, layers] or 1.0

        # Entry j of these is for the best split of the first j layers over the pieces so far.
        shortfall, unevenness = np.full((2, layers + 1), np.inf)
        shortfall[0] = unevenness[0] = 0
        starts = np.zeros((pieces, layers + 1), np.intp)
        spare = layers - pieces + 1
        is_empty = np.tri(spare, k=-1, dtype=bool)
        for piece, stage in enumerate(self.schedule.placement):
            window = slice(piece, piece + spare), slice(piece + 1, piece + 1 + spare)
            held = self.in_flight[stage].sum(axis=1).max()
            others = (np.count_nonzero(self.pieces_of[stage] >= 0) - 1) * parameters[0, layers] / pieces
            budget = (self.limits[stage] - others - parameters[window]) / held
            recompute = np.zeros((spare, spare))
            for price, total in zip(prices, priced, strict=True):
                np.maximum(recompute, total[window] - price * np.maximum(budget, leanest[window]), out=recompute)
            worst = np.maximum(shortfall[window[0], None], (leanest[window] - budget) * held)
            worst[is_empty] = np.inf
            spread = unevenness[window[0], None] + np.square(np.square((work[window] + recompute) / scale))
            shortfall[window[1]] = worst.min(axis=0)
            spread[worst > shortfall[window[1]]] = np.inf
            unevenness[window[1]], starts[piece, window[1]] = spread.min(axis=0), piece + spread.argmin(axis=0)
        bounds = [layers]
        for row in starts[::-1]:
            bounds.append(int(row[bounds[-1]]))
        return bounds[::-1]

    def prices(self) -> list[float]:
        """A few of the rates at which the layers' options trade time for memory."""
        freed, added = -np.diff(self.kept), np.diff(self.extra)
        rates = np.unique(added[freed > 0] / freed[freed > 0])
        return [float(rates[int(i)]) for i in np.linspace(0, len(rates) - 1, min(len(rates), PRICES))]


def range_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Entry [i, j] is the sum of values[i:j]."""
    totals = np.append(0.0, np.cumsum(values))
    return np.asarray(totals - totals[:, None])


def peak_candidates(schedule: Schedule, stage: int, scale: NDArray[np.float64]) -> NDArray[np.float64]:
    """How many activations of each chunk a stage holds at the moments when, for some sizes, its memory is highest.

    An activation counts `scale[micro]` times.
    """
    blocks = schedule._blocks[schedule._span(stage)]
    if schedule.forward_only:
        return np.asarray(np.eye(schedule.chunks)[np.unique(schedule._chunk_of[blocks["piece"]])] * scale.max())
    blocks = blocks[HELD[blocks["kind"]] != 0]
    signs = HELD[blocks["kind"]]
    change = np.zeros((len(blocks), schedule.chunks))
    change[np.arange(len(blocks)), schedule._chunk_of[blocks["piece"]]] = signs * scale[blocks["micro"]]
    crests = change.cumsum(axis=0)[np.flatnonzero(np.diff(signs) < 0)]
    # A moment on the way between its two neighbours, or below another in every chunk, is never the highest alone.
    crests = crests[np.append(True, np.diff(crests, axis=0).any(axis=1))]
    is_corner = np.ones(len(crests), bool)
    is_corner[1:-1] = np.diff(crests, 2, axis=0).any(axis=1)
    return undominated(crests[is_corner])


def undominated(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """In order, the distinct rows that no other row reaches in every column."""
    kept = []
    while len(rows):
        kept.append(rows[np.argmax(rows.sum(axis=1))])
        rows = rows[(rows > kept[-1]).any(axis=1)]
    return np.unique(kept, axis=0)
