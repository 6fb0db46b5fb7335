"""Plans, by looking up who holds each element that a rank needs. Which of those ranks sends it is left open."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.reference.checks import integers, require
from layoutmath.reference.cuts import as_names
from layoutmath.reference.layouts import Layout


class Plan:
    """What any right plan must do. Elements are named by their place in the flattened source tensor."""

    def __init__(
        self, shape: Sequence[int], src: Layout, dst: Layout, axes: Sequence[int] | None, over: tuple[str, ...]
    ) -> None:
        self.shape, self.src, self.dst = tuple(integers(shape, "shape", 0)), src, dst
        self.axes = list(range(len(shape))) if axes is None else integers(axes, "axes", 0)
        require(sorted(self.axes) == list(range(len(shape))), f"axes {axes} is not an order of the dims of {shape}")
        require(set(over) <= set(src.copy_axes), f"over={over} must name axes that hold copies in src")
        self.dst_shape = tuple(self.shape[dim] for dim in self.axes)
        self.terms = src.mesh.count(over)
        self._reduces = bool(over)

        self.holders: dict[tuple[int, int], list[int]] = {}  # by (term, element)
        for rank in sorted(src.mesh.ranks):
            term = src.mesh.position(over, rank)
            for element in src.elements(shape, rank):
                if element is not None:
                    self.holders.setdefault((term, element), []).append(rank)

        original = np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape).transpose(self.axes).ravel().tolist()
        self.needs: dict[int, dict[int, int]] = {}  # by rank, then by place in its flattened shard
        for rank in dst.mesh.ranks:
            places = enumerate(dst.elements(self.dst_shape, rank))
            self.needs[rank] = {place: original[element] for place, element in places if element is not None}

    @property
    def moved(self) -> int:
        return sum(
            rank not in self.holders[term, element]
            for rank, needs in self.needs.items()
            for element in needs.values()
            for term in range(self.terms)
        )

    def apply(self, shards: Mapping[int, NDArray[Any]]) -> dict[int, NDArray[Any]]:
        require(not self._reduces, "a plan with over= has terms to reduce")
        whole = self.src.merge(shards, self.shape).transpose(self.axes)
        return {rank: self.dst.shard(whole, rank) for rank in self.dst.mesh.ranks}


def plan(
    shape: Sequence[int], src: Layout, dst: Layout, *, axes: Sequence[int] | None = None, over: str | Sequence[str] = ()
) -> Plan:
    """What each rank of `dst` needs, and which ranks of `src` hold it.

    >>> from layoutmath import reference
    >>> mesh = reference.Mesh({"x": 2})
    >>> turn = reference.plan((2, 2), reference.Layout(mesh, ("x",)), reference.Layout(mesh, (None, "x")))
    >>> turn.needs[1], turn.holders[0, 1], turn.moved
    ({0: 1, 1: 3}, [0], 2)
    """
    return Plan(shape, src, dst, axes, as_names(over))
