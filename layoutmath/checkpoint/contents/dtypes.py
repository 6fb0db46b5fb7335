"""The element types that checkpoints hold."""

import importlib
from collections.abc import Iterable
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.errors import LayoutError


class Dtype(NamedTuple):
    """An element type. `name` is NumPy's or ml_dtypes', and torch's."""

    name: str
    bits: int

    def nbytes(self, shape: Iterable[int]) -> int:
        size, spare_bits = divmod(prod(shape) * self.bits, 8)
        if spare_bits:
            raise LayoutError(f"a shard of {self.name} with shape {tuple(shape)} does not fill whole bytes")
        return size

    def to_numpy(self) -> np.dtype[Any]:
        if self.bits < 8:
            raise LayoutError(f"{self.name} is packed below a byte, which no NumPy array is; it can only be resharded")
        if self.name.startswith(("bfloat", "float8")):
            importlib.import_module("ml_dtypes")  # which teaches NumPy these names
        return np.dtype("int8" if self is QINT4X2 else self.name)


QINT4X2 = Dtype("qint4x2", 8)  # MindSpore's pair of 4-bit integers, which is one element of one byte

_ALL = (
    QINT4X2,
    Dtype("bool", 8),
    *(Dtype(f"{kind}{bits}", bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(Dtype(f"float{bits}", bits) for bits in (16, 32, 64)),
    Dtype("bfloat16", 16),
    *(Dtype(f"complex{bits}", bits) for bits in (64, 128)),
    *(Dtype(f"float8_{kind}", 8) for kind in ("e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz")),
    Dtype("float4_e2m1fn", 4),
    *(Dtype(f"float6_{kind}", 6) for kind in ("e2m3fn", "e3m2fn")),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}


def unknown(table: dict[str, Dtype], code: object) -> str:
    return f"the dtype {code!r:.60} is none of {', '.join(table)}"


def look_up(table: dict[str, Dtype], code: object) -> Dtype:
    if not isinstance(code, str) or code not in table:
        raise LayoutError(unknown(table, code))
    return table[code]


@cache  # NumPy is slow to tell a dtype's name
def from_numpy(dtype: np.dtype[Any]) -> Dtype:
    found = look_up(BY_NAME, dtype.name)
    if found.bits < 8:
        raise LayoutError(f"NumPy spends a byte on each {dtype.name}, which files pack; view the array as uint8")
    return found
