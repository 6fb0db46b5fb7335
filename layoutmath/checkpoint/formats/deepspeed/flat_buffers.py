"""Where the parameters lie in a flat buffer that ranks share. Each gets a layout, so the planner does the rest.

stages 1 and 2    the parameters follow each other,       rank 0: a a a a a b    rank 1: b b c c c .
                  and the ranks take equal parts of that
stage 3           the ranks take equal parts of each      rank 0: a a a b b c c  rank 1: a a . b . c .
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import WHOLE, Placement, Shape, ShardTable, Tensor, shared_kind
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.models.batches import Ints

_AXIS = "dp"


class _Parameter(NamedTuple):
    name: str
    shape: Shape
    placement: Placement
    ranks: range  # those whose parts have its shards
    starts: Ints  # of the shards there, in elements


class FlatBuffer:
    """The layout that a buffer of masters and those of the optimizer's states have in common.

    Each rank's part has `length` elements. Those past `used[rank]` are padding, which its file may leave out.
    """

    def __init__(self, parameters: list[_Parameter], length: int, used: Sequence[int]) -> None:
        self._parameters, self.length, self.used = parameters, length, used
        self.names = [parameter.name for parameter in parameters]

    @staticmethod
    def cut_as_a_whole(shapes: Mapping[str, Shape], gaps: Sequence[int], ranks: int) -> "FlatBuffer":
        """Stages 1 and 2. `gaps` are the unused elements after each parameter. Parts have an even length."""
        total = sum(map(prod, shapes.values())) + sum(gaps)
        length = 2 * -(-total // (2 * ranks))
        parameters, start = [], 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            stop = start + prod(shape)
            own = range(start // length, (stop - 1) // length + 1) if stop > start else range(1)
            edges = np.clip(np.arange(own.start, own.stop + 1) * length, start, stop)
            placement = _in_parts(tuple(np.diff(edges).tolist()))
            parameters.append(_Parameter(name, shape, placement, own, edges[:-1] % max(length, 1)))
            start = stop + gap
        return FlatBuffer(parameters, length, [min(max(total - rank * length, 0), length) for rank in range(ranks)])

    @staticmethod
    def cut_one_by_one(shapes: Mapping[str, Shape], ranks: int) -> "FlatBuffer":
        """Stage 3."""
        parameters, start = [], 0
        for name, shape in shapes.items():
            starts = np.broadcast_to(np.int64(start), ranks)
            parameters.append(_Parameter(name, shape, _evenly(ranks), range(ranks), starts))
            start += -(-prod(shape) // ranks)
        return FlatBuffer(parameters, start, [start] * ranks)

    def fits(self, rank: int, shape: Shape) -> bool:
        """Whether a tensor of this shape can be the rank's part."""
        return shape in ((self.length,), (self.used[rank],))

    def tensors(self, dtype: Dtype, parts: ShardTable) -> Iterator[Tensor]:
        """The parameters in a buffer, whose `parts` have a row for each rank."""
        for name, shape, placement, ranks, starts in self._parameters:
            rows = slice(ranks.start, ranks.stop)
            table = ShardTable(parts.chunks, parts.chunk_of[rows], parts.offsets[rows] + starts * dtype.bits // 8)
            yield Tensor(name, shared_kind(dtype, shape, placement, range(len(ranks))), table)


def _in_parts(sizes: tuple[int, ...]) -> Placement:
    if len(sizes) == 1:
        return WHOLE
    return Placement(Layout(Mesh({_AXIS: len(sizes)}), flat=Cut(_AXIS, sizes=sizes)))


@lru_cache(maxsize=16)
def _evenly(ranks: int) -> Placement:
    return Placement(Layout(Mesh({_AXIS: ranks}), flat=Cut(_AXIS, uneven="pad")))
