"""Measure how far the values of some tensors are from those of others, in any dtypes and layouts."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.chunks import Ranges, Reader
from layoutmath.checkpoint.executor import Sink
from layoutmath.checkpoint.planner import CheckpointPlan, Portion
from layoutmath.checkpoint.storage.base import Bytes

_BLOCK = 1 << 14  # elements that are widened at a time, and stay in the cache


@dataclass
class Errors:
    """Of one tensor: how many elements are too far off, the largest error among them, and where that is in C order."""

    count: int = 0
    largest: float = -1
    position: int = 0


class ErrorMeter(Sink):
    """Compares each item of `plan` with that of `others`. Both are whole tensors, and the latter is no wider."""

    spares = 1

    def __init__(self, plan: CheckpointPlan, others: CheckpointPlan, atol: float, rtol: Sequence[tuple[float, float]]):
        """An error may be `atol`, plus `rtol[i]` times the magnitudes of the item's element and of the other's."""
        self.plan, self.others, self.atol, self.rtol = plan, others, atol, rtol
        self.errors = [Errors() for _ in others.placed]
        self._lock = threading.Lock()

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        for item, start, size, place in zip(*(column.tolist() for column in (*portion, portion.places)), strict=True):
            own_dtype, other_dtype = (plan.placed[item].tensor._kind.dtype for plan in (self.plan, self.others))
            ratio = own_dtype.bits // other_dtype.bits
            chunk, offset = self.others.address(item)
            own, other = data[place : place + size], spare[: size // ratio]
            chunk.read(Ranges.one(offset + start // ratio, len(other)).as_boxes(), other, reader)
            types = [np.uint8 if dtype.bits < 8 else dtype.to_numpy() for dtype in (own_dtype, other_dtype)]
            own, other = own.view(types[0]), other.view(types[1])
            for low in range(0, len(own), _BLOCK):
                block = slice(low, low + _BLOCK)
                if own_dtype is not other_dtype or own[block].tobytes() != other[block].tobytes():
                    self._measure(item, start // own.itemsize + low, own[block], other[block], own_dtype.bits < 8)

    def _measure(self, item: int, first: int, own: NDArray[Any], other: NDArray[Any], is_packed: bool) -> None:
        with np.errstate(all="ignore"):
            wide = np.complex128 if "c" in (own.dtype.kind, other.dtype.kind) else np.float64
            a, b = own.astype(wide), other.astype(wide)
            errors = np.abs(a - b)
            if own.dtype.kind in "iu" and other.dtype.kind in "iu" and own.itemsize == 8:
                rounded = np.flatnonzero(np.abs(a) >= 2**53)
                errors[rounded] = np.abs(own[rounded].astype(object) - other[rounded].astype(object))
            errors[(a == b) & np.isinf(a) | np.isnan(a) & np.isnan(b)] = 0
            errors[np.isnan(errors) | (errors > 0) & is_packed] = np.inf
            allowed = self.atol + self.rtol[item][0] * np.abs(a) + self.rtol[item][1] * np.abs(b)
            errors[(errors <= np.nan_to_num(allowed)) & np.isfinite(errors)] = 0
        if count := int(np.count_nonzero(errors)):
            worst, found = int(errors.argmax()), self.errors[item]
            with self._lock:
                found.count += count
                if (errors[worst], -first - worst) > (found.largest, -found.position):
                    found.largest, found.position = float(errors[worst]), first + worst
