"""Casts between floating-point types, one element at a time, in exact arithmetic."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.errors import LayoutError

# The bits of the significand, and the exponents of the least and the greatest normal number.
FORMATS = {
    "bfloat16": (8, -126, 127),
    "float16": (11, -14, 15),
    "float32": (24, -126, 127),
    "float64": (53, -1022, 1023),
}


def rounded(value: float, dtype: str) -> float:
    """The nearest value of `dtype`. Python rounds a tie to even."""
    if value == 0 or not math.isfinite(value):
        return value
    bits, least, greatest = FORMATS[dtype]
    exponent = max(math.frexp(value)[1] - 1, least)
    spacing = Fraction(2) ** (exponent - bits + 1)
    magnitude = round(Fraction(abs(value)) / spacing) * spacing
    return math.copysign(magnitude if magnitude < 2 ** (greatest + 1) else math.inf, value)


def cast(dst: NDArray[Any], src: NDArray[Any]) -> int:
    """Which NaN a NaN becomes is left open."""
    known_source = src.dtype.name in FORMATS or src.dtype.name.startswith("float8_")
    if dst.dtype.name not in FORMATS or not known_source or not (dst.dtype.isnative and src.dtype.isnative):
        raise LayoutError(f"there is no cast from {src.dtype} to {dst.dtype}")
    if dst.shape != src.shape:
        raise LayoutError("the shapes differ")
    overflows = 0
    for index in np.ndindex(src.shape):
        value = float(src[index])
        result = value if dst.dtype.name == "float64" else rounded(rounded(value, "float32"), dst.dtype.name)
        overflows += math.isfinite(value) and math.isinf(result)
        dst[index] = result
    return overflows
