"""Say what a sharding does with each pattern of names: by which rule, with which cuts, and how much each rank gets."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import Placement, Shape
from layoutmath.checkpoint.formats.base import Output
from layoutmath.models.batches import Batches

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


class Explanation(NamedTuple):
    """The `tensors` whose names differ only in numbers, and that are treated alike. `bytes` has a sum for each rank."""

    pattern: str
    tensors: int
    dtype: str
    shape: Shape
    rule: str
    cut: str
    bytes: tuple[int, ...]


def explain(output: Output) -> list[Explanation]:
    checkpoint, sharding, plan, items, ranks, *_ = output
    in_words = cache(_in_words)
    cuts = {tensor.name: in_words(placement) for tensor, _, placement in plan.placed}
    kinds = Batches(
        (_NUMBER.sub("*", name), tensor.dtype, tensor.shape, sharding.reason(name), cuts.get(name, "left out"))
        for name, tensor in checkpoint.tensors.items()
    )
    kind_of = dict(zip(checkpoint.tensors, kinds.batch_of.tolist(), strict=True))
    of_entry = np.array([kind_of[tensor.name] for tensor, _, _ in plan.placed], np.int64)
    sizes = np.zeros((len(kinds.keys), sharding.ranks or 1), np.int64)
    np.add.at(sizes, (of_entry[plan.placed_of[items]], ranks), plan.sizes[items])
    return sorted(
        Explanation(pattern, len(members), dtype, shape, rule, cut, tuple(row))
        for (pattern, dtype, shape, rule, cut), members, row in zip(
            kinds.keys, kinds.members(), sizes.tolist(), strict=True
        )
    )


def _in_words(placement: Placement) -> str:
    layout = placement.layout
    if layout.shape is not None:
        return "a table of boxes"
    steps = [f"dim {dim} by {', '.join(map(repr, cuts))}" for dim, cuts in enumerate(layout.dims) if cuts]
    if layout.flat is not None:
        steps.append(f"flattened, by {layout.flat!r}")
    if placement.axes is not None:
        steps.insert(0, f"transposed to {placement.axes}")
    return "; ".join(steps) or "whole"
