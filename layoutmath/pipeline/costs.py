"""Turn users' times and sizes into checked arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutmath.errors import LayoutError
from layoutmath.pipeline.schedules import Schedule

# Far enough below the largest float that no sum over a schedule's blocks overflows.
MAX_COST = 1e30


def read_costs(value: ArrayLike, name: str) -> NDArray[np.float64]:
    """Numbers in any shape, all from 0 to `MAX_COST`."""
    try:
        given = np.asarray(value)
    except ValueError:
        raise LayoutError(f"{name} is {value!r:.80}, whose rows differ in length; give a full table") from None
    huge = given.dtype == object and all(type(entry) in (int, float) for entry in given.flat)
    if given.dtype.kind not in "iuf" and not huge:
        raise TypeError(f"{name} must hold numbers, not {type(value).__name__} {value!r:.80}")
    with np.errstate(over="ignore"):
        valid = np.asarray((given >= 0) & (given <= MAX_COST) & (given < np.inf))
    if not valid.all():
        place = tuple(np.argwhere(~valid)[0])
        entry = name + "".join(f"[{i}]" for i in place)
        raise LayoutError(f"{entry} is {given[place]!s:.40}, but must be a number from 0 to {MAX_COST:g}")
    return given.astype(np.float64)


def read_cost(value: float, name: str) -> float:
    cost = read_costs(value, name)
    if cost.ndim:
        raise LayoutError(f"{name} has the shape {cost.shape}, but must be one number")
    return float(cost)


def read_each(value: ArrayLike, name: str, count: int, things: str) -> NDArray[np.float64]:
    """One number for each of `count` things. A lone number stands for all."""
    costs = read_costs(value, name)
    if costs.shape not in ((), (count,)):
        given = f"{len(costs)} numbers" if costs.ndim == 1 else f"the shape {costs.shape}"
        raise LayoutError(f"{name} has {given}, but there are {count} {things}; give one number, or one for each")
    return np.full(count, costs)


def read_scale(value: ArrayLike, name: str, micro_batches: int) -> NDArray[np.float64]:
    """A factor for each micro-batch."""
    scale = read_each(value, name, micro_batches, "micro-batches")
    if not scale.all():
        raise LayoutError(f"{name} is 0 for micro-batch {np.argmin(scale)}, but must be above 0")
    return scale


def read_table(value: ArrayLike, name: str, schedule: Schedule, *, by_micro_batch: bool = True) -> NDArray[np.float64]:
    """A number, a table [chunk][stage] or one [micro][chunk][stage], as rows with a value for each piece.

    There is a row for each micro-batch, or one for all. One chunk's row may stand alone.
    """
    table, shape = read_costs(value, name), (schedule.chunks, schedule.stages)
    if by_micro_batch and table.ndim == 3 and len(table) == schedule.micro_batches:
        rows, fits = len(table), all(size in (1, full) for size, full in zip(table.shape[1:], shape, strict=True))
    else:
        rows, fits = 1, table.ndim == 0 or shape in (table.shape, (1, *table.shape))
    if not fits:
        longer = f", or one [micro][chunk][stage] of the shape {(schedule.micro_batches, *shape)}"
        raise LayoutError(
            f"{name} has the shape {table.shape}, but must be a number or a table [chunk][stage] of the shape {shape}"
            f"{longer if by_micro_batch else ''}"
        )
    by_piece = np.broadcast_to(table, (rows, *shape))[:, schedule._chunk_of, np.array(schedule.placement)]
    return np.ascontiguousarray(by_piece)


def read_delays(latency: ArrayLike, name: str, placement: Sequence[int]) -> NDArray[np.float64]:
    """Row q has the times of the transfers from piece q to the next, and back.

    `latency` is a number, a table [sender][receiver], or a list whose entry s is for the link between stage s and the
    next, the last stage's next being the first.
    """
    costs, stages = read_costs(latency, name), max(placement) + 1
    senders = np.column_stack([placement[:-1], placement[1:]]).astype(np.intp)
    receivers = senders[:, ::-1]
    if costs.shape in ((), (stages, stages)):
        times = np.broadcast_to(costs, (stages, stages))[senders, receivers]
        return np.where(senders == receivers, 0.0, times)
    if costs.shape not in ((stages - 1,), (stages,)):
        raise LayoutError(
            f"{name} has the shape {costs.shape}, but must be a number, a list of the {stages - 1} links between"
            f" neighbouring stages (and then the one from the last to the first), or a table [sender][receiver]"
        )
    if stages == 2 and costs.min() != costs.max():
        raise LayoutError(f"{name} has two different numbers, but two stages have one link")
    links = {(0, stages - 1): costs[-1]} if len(costs) == stages else {}
    links |= {(stage, stage + 1): costs[stage] for stage in range(stages - 1)}
    delays = np.zeros(senders.shape)
    for piece, (low, high) in enumerate(np.sort(senders).tolist()):
        if low != high and (low, high) not in links:
            way_out = "add it at the end" if high - low == stages - 1 else "give a table [sender][receiver]"
            raise LayoutError(f"{name} has no number for the link between stages {low} and {high}; {way_out}")
        delays[piece] = links.get((low, high), 0.0)
    return delays


def durations(
    forward: NDArray[np.float64],
    backward: NDArray[np.float64],
    weight: NDArray[np.float64],
    recompute: NDArray[np.float64] | float = 0.0,
) -> NDArray[np.float64]:
    """How long F, B, I and W blocks take, along a new last axis."""
    kinds = np.broadcast_arrays(forward, backward + recompute, backward - weight + recompute, weight)
    return np.stack(kinds, axis=-1)


def scaled(costs: NDArray[np.float64], scale: NDArray[np.float64]) -> NDArray[np.float64]:
    """The costs for each micro-batch along a new first axis, which has one entry if they all cost the same."""
    return np.asarray(np.multiply.outer(scale[:1] if scale.min() == scale.max() else scale, costs))
