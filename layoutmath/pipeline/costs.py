"""Turn users' times and sizes into checked arrays."""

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


def read_table(value: ArrayLike, name: str, schedule: Schedule) -> NDArray[np.float64]:
    """A number or a table [chunk][stage], as one value for each piece. One chunk's row may stand alone."""
    table, shape = read_costs(value, name), (schedule.chunks, schedule.stages)
    if table.ndim and shape not in (table.shape, (1, *table.shape)):
        raise LayoutError(
            f"{name} has the shape {table.shape}, but must be a number or a table [chunk][stage] of the shape {shape}"
        )
    return np.asarray(np.broadcast_to(table, shape)[schedule._chunk_of, np.array(schedule.placement)])


def durations(
    forward: NDArray[np.float64],
    backward: NDArray[np.float64],
    weight: NDArray[np.float64],
    recompute: NDArray[np.float64] | float = 0.0,
) -> NDArray[np.float64]:
    """How long F, B, I and W blocks take, along a new last axis."""
    return np.stack([forward, backward + recompute, backward - weight + recompute, weight], axis=-1)
