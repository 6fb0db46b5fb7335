"""What counts as an integer and as a sequence of them."""

import operator
from typing import Any

import numpy as np

from layoutmath.errors import LayoutError

MAX_SIZE = 2**62
MAX_DIMS = 64


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise LayoutError(otherwise)


def integer(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    require(least <= number <= MAX_SIZE, f"{name} must be from {least} to 2**62")
    return number


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sequence(values: Any, name: str) -> list[Any]:
    if not is_sequence(values):
        raise TypeError(f"{name} must be a list, a tuple or a NumPy array, not {values!r}")
    require(len(values) <= MAX_DIMS, f"{name} has more than {MAX_DIMS} entries")
    return list(values)


def integers(values: Any, name: str, least: int) -> list[int]:
    return [integer(value, f"an entry of {name}", least) for value in sequence(values, name)]
