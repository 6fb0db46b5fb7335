"""Plans, by looking up who holds each element that a rank needs. Which of those ranks sends it is left open."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.reference.checks import integers, require
from layoutmath.reference.cuts import as_names
from layoutmath.reference.layouts import Layout, reduce_values


class Plan:
    """What any right plan must do. Elements are named by their place in the flattened source tensor."""

    def __init__(
        self, shape: Sequence[int], src: Layout, dst: Layout, axes: Sequence[int] | None, over: tuple[str, ...]
    ) -> None:
        self.shape, self.src, self.dst = tuple(integers(shape, "shape", 0)), src, dst
        self.axes = list(range(len(shape))) if axes is None else integers(axes, "axes", 0)
        require(sorted(self.axes) == list(range(len(shape))), f"axes {axes} is not an order of the dims of {shape}")
        src.check_terms(over)
        self.dst_shape = tuple(self.shape[dim] for dim in self.axes)
        self._over = over

        cut_axes = {axis for layout in (src, dst) for cut in layout.cuts for axis in cut.axes}
        have_cuts = type(src) is Layout and type(dst) is Layout
        self.kept = tuple(
            axis
            for axis in src.mesh.axes
            if have_cuts and axis in src.partial and axis not in (*cut_axes, *over)
            if (dst.partial.get(axis), dst.mesh.axes.get(axis)) == (src.op, src.mesh.axes[axis])
        )
        reduced = (*(axis for axis in src.mesh.axes if axis in src.partial and axis not in (*self.kept, *over)), *over)
        new = [axis for axis in dst.partial if axis not in self.kept]
        require(not new or dst.op != "prod", "a plan cannot split values into factors")
        self.reduce = src.op if reduced else None

        # By element and by coordinate on the kept axes: for each term, the (rank, place) of its replicas.
        self.sources: dict[tuple[int, int], list[list[tuple[int, int]]]] = {}
        for element, terms in src.terms(shape, reduced).items():
            for kept in range(src.mesh.count(self.kept)):
                self.sources[element, kept] = [
                    [(rank, place) for rank, place in replicas if src.mesh.position(self.kept, rank) == kept]
                    for replicas in terms.values()
                ]

        original = np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape).transpose(self.axes).ravel().tolist()
        self.needs: dict[int, dict[int, tuple[int, int]]] = {}  # by rank and place in its shard: a key of `sources`
        for rank in dst.mesh.ranks:
            places = enumerate(dst.filled(self.dst_shape, rank, new if dst.op == "sum" else ()))
            kept = dst.mesh.position(self.kept, rank)
            self.needs[rank] = {place: (original[element], kept) for place, element in places if element is not None}

    def lacking(self, rank: int) -> int:
        """How many values a rank of dst must get from others."""
        return sum(rank not in dict(replicas) for key in self.needs[rank].values() for replicas in self.sources[key])

    @property
    def moved(self) -> int:
        return sum(map(self.lacking, self.needs))

    def apply(self, shards: Mapping[int, NDArray[Any]]) -> dict[int, NDArray[Any]]:
        require(not self._over, "a plan with over= names no op")
        self.src.check_shards(shards, self.shape)
        results = {}
        for rank, needs in self.needs.items():
            results[rank] = np.zeros(self.dst.local_shape(self.dst_shape, rank), shards[self.src.mesh.ranks[0]].dtype)
            for place, key in needs.items():
                results[rank].flat[place] = reduce_values(
                    [first for first, *_ in self.sources[key]], shards, self.reduce
                )
        return results


def plan(
    shape: Sequence[int], src: Layout, dst: Layout, *, axes: Sequence[int] | None = None, over: str | Sequence[str] = ()
) -> Plan:
    """What each rank of `dst` needs, and which ranks of `src` hold it.

    >>> from layoutmath import reference
    >>> mesh = reference.Mesh({"x": 2})
    >>> turn = reference.plan((2, 2), reference.Layout(mesh, ("x",)), reference.Layout(mesh, (None, "x")))
    >>> turn.needs[1], turn.sources[1, 0], turn.moved
    ({0: (1, 0), 1: (3, 0)}, [[(0, 1)]], 2)
    """
    return Plan(shape, src, dst, axes, as_names(over))
