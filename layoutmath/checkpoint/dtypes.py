"""The element types that checkpoints hold, and what each format calls them."""

import importlib
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.errors import LayoutError


class Dtype(NamedTuple):
    """An element type. `name` is NumPy's or ml_dtypes', and torch's; a format that lacks the type has `None`."""

    name: str
    bits: int
    safetensors: str | None
    ckpt: str | None = None

    @property
    def cell(self) -> int:
        """The bytes that are moved as one: an element, or one byte of elements that are narrower."""
        return max(self.bits // 8, 1)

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


# MindSpore's pair of 4-bit integers is one element of one byte. In safetensors it is I8, with a note in the metadata.
QINT4X2 = Dtype("qint4x2", 8, "I8", "Int4")

_ALL = (
    QINT4X2,
    Dtype("bool", 8, "BOOL", "Bool"),
    *(Dtype(f"int{bits}", bits, f"I{bits}", f"Int{bits}") for bits in (8, 16, 32, 64)),
    *(Dtype(f"uint{bits}", bits, f"U{bits}", f"UInt{bits}") for bits in (8, 16, 32, 64)),
    *(Dtype(f"float{bits}", bits, f"F{bits}", f"Float{bits}") for bits in (16, 32, 64)),
    Dtype("bfloat16", 16, "BF16", "BFloat16"),
    Dtype("complex64", 64, "C64"),
    Dtype("complex128", 128, None),
    Dtype("float8_e4m3fn", 8, "F8_E4M3"),
    Dtype("float8_e5m2", 8, "F8_E5M2"),
    Dtype("float8_e8m0fnu", 8, "F8_E8M0"),
    Dtype("float8_e4m3fnuz", 8, "F8_E4M3FNUZ"),
    Dtype("float8_e5m2fnuz", 8, "F8_E5M2FNUZ"),
    Dtype("float4_e2m1fn", 4, "F4"),
    Dtype("float6_e2m3fn", 6, "F6_E2M3"),
    Dtype("float6_e3m2fn", 6, "F6_E3M2"),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors and dtype is not QINT4X2}
BY_CKPT = {dtype.ckpt: dtype for dtype in _ALL if dtype.ckpt}


def look_up(table: dict[str, Dtype], code: object) -> Dtype:
    if not isinstance(code, str) or code not in table:
        raise LayoutError(f"the dtype {code!r:.60} is none of {', '.join(table)}")
    return table[code]


def from_numpy(dtype: np.dtype[Any]) -> Dtype:
    found = look_up(BY_NAME, dtype.name)
    if found.bits < 8:
        raise LayoutError(f"NumPy spends a byte on each {dtype.name}, which files pack; view the array as uint8")
    return found
