"""Whether a model's gradients are finite, and their norms, in which every array counts once."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

import numpy as np

from layoutmath.core.arrays import as_operand
from layoutmath.core.kernels.reduce import is_finite, squared_norm
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.engine.arguments import extents
from layoutmath.mpi.engine.staging import on_host


def first_not_finite(arrays: Mapping[str, Any], label: str) -> str | None:
    """What errors call the first array with an infinity or a NaN, if there is one."""
    for name, array in arrays.items():
        entry = f"{label}[{name!r}]"
        if not all(map(is_finite, on_host(as_operand(array, entry, False)))):
            return entry
    return None


def squared_norms(gradients: Mapping[str, Any]) -> list[float]:
    return [sum(map(squared_norm, on_host(operand))) for operand in _operands(gradients)]


def repeats(gradients: Mapping[str, Any]) -> list[bool]:
    """Whether each is the very memory of an earlier one, as a tied weight's gradient is."""
    operands, seen, repeated = _operands(gradients), set(), []
    for operand, extent in zip(operands, extents(operands), strict=True):
        place = extent, getattr(operand, "footprint", operand).strides
        repeated.append(place in seen)
        seen.add(place)
    return repeated


def total(squares: Sequence[float], repeated: Sequence[bool]) -> float:
    return sum(square for square, repeat in zip(squares, repeated, strict=True) if not repeat)


def gather_norms(comm: Communicator, local: float | None, share: float) -> tuple[tuple[float, ...] | None, float]:
    """Each rank's norm from its squared one, and the global norm from each rank's share of its square."""
    table = comm.all_gather(np.array([[local or 0.0, share]]), axis=0)
    return None if local is None else tuple(map(sqrt, table[:, 0])), sqrt(table[:, 1].sum())


def _operands(gradients: Mapping[str, Any]) -> list[Any]:
    return [as_operand(array, f"gradients[{name!r}]", False) for name, array in gradients.items()]
