"""Layouts, by listing every element of every rank. An element is named by its place in the flattened tensor."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.reference.checks import integer, integers, require
from layoutmath.reference.cuts import RULES, Cut, Indices, Interleave, Mesh, as_names
from layoutmath.reference.reduce import reduce_arrays
from layoutmath.reference.tensor_maps import opt_shard_size, read_tensor_map

Step = str | Cut | Interleave
Partial = str | Sequence[str] | Mapping[str, str]


class Ghost(NamedTuple):
    """A ghost cell, as far as one dim goes. Replicas have equal ones."""

    axes: tuple[str, ...]  # of the cut that has the halo
    pieces: tuple[int, ...]  # which piece of each of the dim's cuts it frames
    at: int  # before it wraps round


@dataclass
class Shard:
    """What one rank holds."""

    dims: list[Indices]  # the block's indices on each dim, before any flat cut
    elements: Indices  # in storage order
    shape: tuple[int, ...]
    identity: list[object]  # equal on ranks that hold the same shard by construction
    ghosts: list[tuple[Ghost, ...]]  # for each of `elements`, an entry for each dim in which it is a ghost cell

    @property
    def ghost_axes(self) -> list[set[str]]:
        return [{axis for ghost in ghosts for axis in ghost.axes} for ghosts in self.ghosts]


def _block(shape: Sequence[int], dims: list[Indices], identity: list[object]) -> Shard:
    number: dict[tuple[int | None, ...], int] = {index: i for i, index in enumerate(np.ndindex(*shape))}
    elements = [number.get(index) for index in itertools.product(*dims)]
    return Shard(dims, elements, tuple(map(len, dims)), identity, [()] * len(elements))


def _runs(indices: Indices) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for index in indices:
        if index is not None:
            start = runs.pop()[0] if runs and runs[-1][1] == index else index
            runs.append((start, index + 1))
    return runs


class Layout:
    """A mesh and, for each dim, the cuts that divide it in turn.

    >>> from layoutmath import reference
    >>> columns = reference.Layout(reference.Mesh({"tp": 2}), (None, "tp"), uneven="pad")
    >>> columns.elements((2, 3), 1)
    [2, None, 5, None]
    """

    def __init__(
        self,
        mesh: Mesh,
        dims: Sequence[Step | Sequence[Step] | None] = (),
        *,
        uneven: str = "error",
        flat: Cut | str | None = None,
        partial: Partial = (),
    ) -> None:
        require(uneven in RULES, f"uneven must be one of {RULES}")
        self.mesh = mesh
        self.flat = None if flat is None else self._resolve(flat, uneven)
        self.dims: list[list[Cut | Interleave]] = []
        for entry in dims:
            steps = [] if entry is None else [entry] if isinstance(entry, Step) else list(entry)
            require(not any(isinstance(step, Interleave) for step in steps[1:]), "an Interleave must stand first")
            self.dims.append([step if isinstance(step, Interleave) else self._resolve(step, uneven) for step in steps])
        cuts = [step for step in [*itertools.chain(*self.dims), self.flat] if isinstance(step, Cut)]
        named = as_names([name for cut in cuts for name in cut.axes])
        self.partial = dict(partial) if isinstance(partial, Mapping) else dict.fromkeys(as_names(partial), "sum")
        self.op = next(iter(self.partial.values()), None)
        require(set(self.partial.values()) <= {self.op} & {"sum", "mean", "max", "min", "prod"}, "partial needs one op")
        self.cuts = cuts
        self.check_terms(tuple(self.partial))
        self.copy_axes = tuple(name for name in mesh.axes if name not in named and name not in self.partial)
        for steps_of_dim in self.dims:
            self._check_halo(steps_of_dim)
        require(self.flat is None or not any(any(cut.ghosts) for cut in cuts), "flat does not go with a halo")
        self._known: dict[tuple[int, ...], dict[int, Shard]] = {}

    def check_terms(self, axes: Sequence[str]) -> None:
        """Partial values lie along axes on which an element can be stored more than once."""
        self.mesh.count(axes)
        for cut in self.cuts:
            if set(cut.axes) & set(axes):
                require(set(cut.axes) <= set(axes), "all axes of a cut hold partial values, or none")
                require(cut.uneven == "repeat" or cut.ways or any(cut.ghosts), "the cut stores each element once")

    @staticmethod
    def _check_halo(steps: list[Cut | Interleave]) -> None:
        framing = [i for i, step in enumerate(steps) if isinstance(step, Cut) and any(step.ghosts)]
        if framing:
            require(framing == [len(steps) - 1], "a halo belongs to the last cut of its dim")
            for step in steps:
                is_one_range = isinstance(step, Cut) and not (step.parts or step.cyclic or step.zigzag)
                require(is_one_range and getattr(step, "uneven", None) not in ("pad", "repeat"), "a halo needs ranges")

    def _resolve(self, step: Cut | str, uneven: str) -> Cut:
        cut = Cut(step) if isinstance(step, str) else step
        count = self.mesh.count(cut.axes)
        require(cut.sizes is None or len(cut.sizes) == count, f"sizes must have {count} entries")
        require(cut.ways is None or count % cut.ways == 0, f"ways must divide {count}")
        return cut if cut.stands_alone else replace(cut, uneven=cut.uneven or uneven)

    @staticmethod
    def from_tensor_map(dev_matrix: Any, tensor_map: Any, *, opt_shard_size: int = 0, first_rank: int = 0) -> "Layout":
        return _from_tensor_map(dev_matrix, tensor_map, opt_shard_size, integer(first_rank, "first_rank", 0))

    @staticmethod
    def from_boxes(
        shape: Sequence[int], boxes: Mapping[int, Sequence[Sequence[int]]], *, partial: Partial = ()
    ) -> "Layout":
        return _Table(shape, boxes, partial)

    def _take(self, cut: Cut, items: Indices, rank: int, identity: list[object]) -> Indices:
        """The rank's piece of `items`. Which piece that was is noted in `identity`."""
        count, coordinate = self.mesh.count(cut.axes), self.mesh.position(cut.axes, rank)
        pieces = cut.divide(list(range(len(items))), count)
        mine = pieces[coordinate]
        identity.append(pieces.index(mine) if cut.uneven == "repeat" and mine else coordinate % (cut.ways or count))
        return [None if place is None else items[place] for place in mine]

    def _place(self, shape: tuple[int, ...], rank: int) -> Shard:
        require(not any(self.dims[len(shape) :]), f"the layout cuts more dims than shape {shape} has")
        dims: list[Indices] = [list(range(n)) for n in shape]
        identity: list[object] = []
        for dim, steps in enumerate(self.dims):
            for step in steps:
                if isinstance(step, Interleave):
                    dims[dim] = step.reorder(dims[dim])
                else:
                    dims[dim] = self._take(step, dims[dim], rank, identity)
        shard = _block(shape, dims, identity)
        if self.flat is not None:
            shard.elements = self._take(self.flat, shard.elements, rank, identity)
            shard.shape, shard.ghosts = (len(shard.elements),), [()] * len(shard.elements)
        if any(any(cut.ghosts) for cut in self.cuts):
            self._frame(shard, shape, rank)
        return shard

    def _frame(self, shard: Shard, shape: tuple[int, ...], rank: int) -> None:
        """Put the ghost cells around a shard. Its `dims` stay those that it owns."""
        dims = list(shard.dims)
        ghosts: list[list[Ghost | None]] = [[None] * len(indices) for indices in dims]
        for dim, steps in enumerate(self.dims):
            cuts = [step for step in steps if isinstance(step, Cut)]
            if not cuts or not any(cuts[-1].ghosts):
                continue
            n, start, length, pieces = shape[dim], 0, shape[dim], []
            for cut in cuts:
                count = self.mesh.count(cut.axes)
                lengths = [len(piece) for piece in cut.divide([0] * length, count)]
                piece = self.mesh.position(cut.axes, rank) % (cut.ways or count)
                start, length = start + sum(lengths[:piece]), lengths[piece]
                pieces.append(piece)
            before, after = cuts[-1].ghosts
            framed = range(start - before, start + length + after)
            dims[dim] = [i % n if 0 <= i < n or (n and cuts[-1].periodic) else None for i in framed]
            owned = range(start, start + length)
            ghosts[dim] = [None if i in owned else Ghost(cuts[-1].axes, tuple(pieces), i) for i in framed]
        block = _block(shape, dims, [])
        shard.elements, shard.shape = block.elements, block.shape
        shard.ghosts = [tuple(filter(None, by_dim)) for by_dim in itertools.product(*ghosts)]

    def _shard(self, shape: Sequence[int], rank: int) -> Shard:
        """All ranks are placed together, so a shape that fails on one fails on all."""
        key = tuple(integers(shape, "shape", 0))
        if key not in self._known:
            self._known[key] = {other: self._place(key, other) for other in self.mesh.ranks}
        self.mesh.coordinates(rank)
        return self._known[key][rank]

    def elements(self, shape: Sequence[int], rank: int) -> Indices:
        """For each place in the flattened shard, the place in the flattened tensor; None for padding."""
        return self._shard(shape, rank).elements

    def terms(
        self, shape: Sequence[int], axes: Sequence[str]
    ) -> dict[int, dict[tuple[object, ...], list[tuple[int, int]]]]:
        """For each element, its partial values along `axes`; and for each of those the (rank, place) of every replica.

        An element's first term is the one that is no ghost cell and has the lowest coordinates.
        """
        found: dict[int, dict[tuple[object, ...], list[tuple[int, int]]]] = {}
        for rank in self.mesh.ranks:
            shard = self._shard(shape, rank)
            for place, (element, ghost_axes) in enumerate(zip(shard.elements, shard.ghost_axes, strict=True)):
                if element is not None and ghost_axes <= set(axes):
                    term = (shard.ghosts[place], self.mesh.position(axes, rank))
                    found.setdefault(element, {}).setdefault(term, []).append((rank, place))
        return {element: dict(sorted(terms.items())) for element, terms in found.items()}

    def is_read(self, shape: Sequence[int], rank: int) -> list[bool]:
        """For each place in the flattened shard: false for padding, and for ghost cells that are not partial values."""
        shard = self._shard(shape, rank)
        places = zip(shard.elements, shard.ghost_axes, strict=True)
        return [element is not None and ghost_axes <= set(self.partial) for element, ghost_axes in places]

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return self._shard(shape, rank).shape

    def runs(self, shape: Sequence[int], rank: int) -> tuple[list[tuple[int, int]], ...]:
        return tuple(_runs(indices) for indices in self._shard(shape, rank).dims)

    def slices(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        runs = self.runs(shape, rank)
        require(self.flat is None and all(len(dim) <= 1 for dim in runs), f"the shard of rank {rank} is not one box")
        return tuple(slice(*dim[0]) if dim else slice(n, n) for dim, n in zip(runs, shape, strict=True))

    def boxes(self, shape: Sequence[int]) -> NDArray[np.int64]:
        table = [[(span.start, span.stop) for span in self.slices(shape, rank)] for rank in self.mesh.ranks]
        return np.array(table, np.int64).reshape(self.mesh.size, len(shape), 2)

    def copies(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        identity = self._shard(shape, rank).identity
        term = self.mesh.position(tuple(self.partial), rank)
        same_term = [other for other in self.mesh.ranks if self.mesh.position(tuple(self.partial), other) == term]
        return tuple(other for other in sorted(same_term) if self._shard(shape, other).identity == identity)

    def filled(self, shape: Sequence[int], rank: int, axes: Sequence[str]) -> Indices:
        """`elements`, with None for all but the first of the partial values along `axes`."""
        shard = self._shard(shape, rank)
        if not axes:
            return shard.elements
        terms, own = self.terms(shape, axes), self.mesh.position(axes, rank)
        result: Indices = []
        for element, ghost_axes in zip(shard.elements, shard.ghost_axes, strict=True):
            is_first = element is not None and not ghost_axes & set(axes) and next(iter(terms[element]))[1] == own
            result.append(element if is_first else None)
        return result

    def shard(self, array: NDArray[Any], rank: int) -> NDArray[Any]:
        result = np.zeros(self.local_shape(array.shape, rank), array.dtype)
        filled = self.filled(array.shape, rank, tuple(self.partial) if self.op in ("sum", "prod") else ())
        for place, element in enumerate(self.elements(array.shape, rank)):
            if element is not None and filled[place] is not None:
                result.flat[place] = array.flat[element]
            elif element is not None and self.op == "prod":
                result.flat[place] = 1
        return result

    def merge(self, shards: Mapping[int, NDArray[Any]], shape: Sequence[int]) -> NDArray[Any]:
        self.check_shards(shards, shape)
        terms = self.terms(shape, tuple(self.partial))
        result = np.zeros(integers(shape, "shape", 0), shards[self.mesh.ranks[0]].dtype)
        for element, replicas in terms.items():
            result.flat[element] = reduce_values([first for first, *_ in replicas.values()], shards, self.op)
        return result

    def check_shards(self, shards: Mapping[int, NDArray[Any]], shape: Sequence[int]) -> None:
        require(set(shards) == set(self.mesh.ranks), "there must be a shard for each rank of the mesh, and no other")
        require(len({shard.dtype for shard in shards.values()}) == 1, "the shards differ in dtype")
        for rank, shard in shards.items():
            require(shard.shape == self.local_shape(shape, rank), f"the shard of rank {rank} has the wrong shape")


def reduce_values(places: list[tuple[int, int]], shards: Mapping[int, NDArray[Any]], op: str | None) -> Any:
    """Reduce the values at some (rank, place)."""
    values = [shards[rank].flat[place : place + 1] for rank, place in places]
    return values[0][0] if op is None else reduce_arrays(values, op=op)[0]


class _Table(Layout):
    """An explicit box for each rank, for one shape."""

    def __init__(self, shape: Sequence[int], boxes: Mapping[int, Sequence[Sequence[int]]], partial: Partial) -> None:
        super().__init__(Mesh({"rank": len(boxes)}, ranks=sorted(boxes)), partial=partial)
        self.copy_axes = ()
        self._shape = tuple(integers(shape, "shape", 0))
        self._boxes = {rank: [integers(span, "a box", 0) for span in box] for rank, box in boxes.items()}
        for box in self._boxes.values():
            require(len(box) == len(shape), f"the box {box} does not have the dims of shape {shape}")
            for span, n in zip(box, shape, strict=True):
                require(len(span) == 2 and span[0] <= span[1] <= n, f"{span} is not a range within {n}")
        held = {element for rank in boxes for element in self.elements(shape, rank)}
        require(len(held) == prod(shape), "the boxes leave a gap")

    def _place(self, shape: tuple[int, ...], rank: int) -> Shard:
        require(shape == self._shape, f"the boxes are for shape {self._shape}, not {shape}")
        return _block(shape, [list(range(*span)) for span in self._boxes[rank]], [self._boxes[rank]])

    def slices(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        self._shard(shape, rank)
        return tuple(slice(*span) for span in self._boxes[rank])


def _from_tensor_map(dev_matrix: Any, tensor_map: Any, size: int, first_rank: int) -> Layout:
    sizes, values = read_tensor_map(dev_matrix, tensor_map)
    axes = {str(len(sizes) - 1 - position): n for position, n in enumerate(sizes)}
    mesh = Mesh(axes, ranks=range(first_rank, first_rank + prod(sizes)))
    dims = [[Cut(str(value)) for value in dim if value != -1] for dim in values]
    pieces = opt_shard_size(dev_matrix, tensor_map, size)
    if pieces > 1:
        require(dims, "a scalar has no rows for optimizer shards")
        dims[0].append(Cut(Layout(mesh, dims).copy_axes, ways=pieces))
    return Layout(mesh, dims)
