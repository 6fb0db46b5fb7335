"""Reductions in NumPy's own arithmetic, a term at a time."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.errors import LayoutError

Array = NDArray[Any]

INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
HALVES = ("float16", "bfloat16")
COMPLEX = ("complex64", "complex128")


def reduce_arrays(terms: Iterable[Array], *, op: str = "sum") -> Array:
    """The terms combined from left to right."""
    terms = list(terms)
    if len({(term.shape, term.dtype) for term in terms}) != 1:
        raise LayoutError("a reduction needs terms of one shape and dtype")
    dtype = terms[0].dtype
    _check(dtype, op)
    combine = functools.partial(_combine, op)
    with np.errstate(all="ignore"):
        wide = [term.astype(np.float32 if dtype.name in HALVES else dtype).ravel() for term in terms]
        total = functools.reduce(combine, wide)
        if dtype.name not in INTEGERS:
            parts = total.view(total.real.dtype)
            if op == "mean":
                parts /= parts.dtype.type(len(terms))
            parts[np.isnan(parts)] = np.nan
        return total.astype(dtype).reshape(terms[0].shape)


def is_finite(array: Array) -> bool:
    """Whether no element is infinite or NaN."""
    return bool(np.isfinite(_real_values(array)).all())


def squared_norm(array: Array) -> float:
    """The sum of the squared magnitudes: 16 sums of every 16th real value, and then the sum of those."""
    sums = [0.0] * 16
    for i, value in enumerate(_real_values(array).tolist()):
        sums[i % 16] += value * value
    return functools.reduce(float.__add__, sums)  # sum() compensates for rounding since Python 3.12


def _check(dtype: np.dtype[Any], op: str) -> None:
    if not isinstance(op, str):
        raise TypeError("op must be a string")
    if op not in ("sum", "mean", "max", "min", "prod"):
        raise LayoutError(f"there is no op {op!r}")
    if dtype.name not in (*INTEGERS, *HALVES, "float32", "float64", *COMPLEX) or not dtype.isnative:
        raise LayoutError(f"{dtype} cannot be reduced")
    if (op == "mean" and dtype.name in INTEGERS) or (op in ("max", "min") and dtype.name in COMPLEX):
        raise LayoutError(f"{dtype} has no {op}")


def _combine(op: str, a: Array, b: Array) -> Array:
    result = np.empty_like(a)
    if op in ("sum", "mean"):
        result[:] = a + b
    elif op == "prod" and a.dtype.kind == "c":  # NumPy's own product may fuse a multiplication and an addition
        result.real = a.real * b.real - a.imag * b.imag
        result.imag = a.real * b.imag + a.imag * b.real
    elif op == "prod":
        result[:] = a * b
    else:
        result[:] = np.maximum(a, b) if op == "max" else np.minimum(a, b)
        if a.dtype.kind == "f":
            result[(a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))] = 0.0 if op == "max" else -0.0
    return result


def _real_values(array: Array) -> NDArray[np.float64]:
    _check(array.dtype, "sum")
    with np.errstate(all="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel().view(np.float64)
