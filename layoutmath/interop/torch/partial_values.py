"""Reduce partial values with tensor operations, in the order of their terms, and narrow floats in float32."""

from typing import Any

import torch

from layoutmath.core.plan import Plan
from layoutmath.errors import LayoutError

_COMBINE = {"sum": torch.add, "mean": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


class Total:
    """A new shard while its terms arrive. `accumulator` is the shard itself, unless it needs a wider dtype."""

    def __init__(self, plan: Plan, shard: Any, dtype: Any = None) -> None:
        """`dtype` is that of the terms, if the shard has another."""
        self._dtype = shard.dtype if dtype is None else dtype
        self._op, self._terms, self._shard = str(plan.reduce), plan.terms, shard
        wide = _wide(self._dtype)
        if wide == self._dtype == shard.dtype and not shard.is_inference():
            self.accumulator = shard
        else:
            self.accumulator = torch.empty(shard.shape, dtype=wide, device=shard.device)
        if self._terms is None:
            self.accumulator.zero_()

    def add(self, term: int, part: Any, bits: Any) -> None:
        """Reduce a term into `part` of the accumulator. `bits` are its values, as integers of their size."""
        values = bits.view(self._dtype)
        if term == 0 and self._terms is not None:
            part.copy_(values)
        else:
            _COMBINE[self._op](part, values.to(part.dtype), out=part)

    def finish(self) -> None:
        if self._op == "mean":
            self.accumulator /= self._terms
        if self.accumulator is not self._shard:
            with torch.inference_mode(self._shard.is_inference()):
                is_cast = self._dtype != self._shard.dtype
                self._shard.copy_(self.accumulator.to(self._dtype) if is_cast else self.accumulator)


def _wide(dtype: Any) -> Any:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def check_reduction(reduce: Any, dtype: Any, device: Any) -> None:
    if reduce not in _COMBINE:
        raise LayoutError(f"reduce is {reduce!r:.80}, but must be one of {tuple(_COMBINE)}")
    if reduce == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise LayoutError(f"a mean of {dtype} would be rounded; use reduce='sum', or convert to floats first")
    sample = torch.zeros(1, dtype=_wide(dtype), device=device)
    try:
        _COMBINE[reduce](sample, sample)
    except RuntimeError as error:
        raise LayoutError(f"torch has no {reduce} of {dtype} on '{device}' ({error})") from None
