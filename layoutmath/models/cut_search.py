"""Search for the cuts that explain which indices of a dim each rank was seen to hold.

Cuts are guessed from the places where the owner of the indices changes, and every guess is tried by the layout itself.
So nothing here repeats the arithmetic of a cut, and a wrong guess costs only time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations, product
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Indices: TypeAlias = NDArray[np.int64]
Steps: TypeAlias = tuple[Cut | Interleave, ...]

# The richer cuts can imitate the plainer ones, so a search tries each of these everywhere before the next.
EFFORTS = ONE_RUN, SECTIONS, REORDERED, ANY_LENGTHS = range(4)

_RULES = ("error", "ceil", "balanced", "pad", "repeat")
_FUSED = 4  # up to this many sections look like a fused weight, and more like a cyclic cut


class Seen(NamedTuple):
    """What a rank holds of one dim. A shard without elements does not show everything."""

    length: int | None  # with padding
    indices: Indices | None


def _first_of_each(values: Indices) -> Indices:
    return values[np.sort(np.unique(values, return_index=True)[1])]


def with_unit_axis(mesh: Mesh, taken: Sequence[str] = ()) -> tuple[Mesh, tuple[str]]:
    """An axis of size 1, for a cut that pads or flattens but divides nothing, and a mesh that has it."""
    name = next((name for name, size in mesh.axes.items() if size == 1 and name not in taken), "one")
    while name in taken or mesh.axes.get(name, 1) != 1:
        name += "_"
    return Mesh({**mesh.axes, name: 1}, ranks=mesh.ranks), (name,)


def search_dims(
    mesh: Mesh, shape: Sequence[int], seen: Mapping[int, Sequence[Seen]], effort: int, *, without: Sequence[str] = ()
) -> Iterator[Layout]:
    """Layouts that agree with what was seen, one for each way to give the axes, but those `without`, to dims."""
    names = list(mesh.axes)
    columns = [[seen[rank][dim] for rank in mesh.ranks] for dim in range(len(shape))]
    for dim_of in product(*_dims_of_axes(mesh, columns)):
        wider, taken, dims = mesh, list(without), []
        for dim, (n, column) in enumerate(zip(shape, columns, strict=True)):
            axes = [at for at, name in enumerate(names) if dim_of[at] == dim and name not in without]
            sizes = {names[at]: mesh.axes[names[at]] for at in axes}
            if not axes and any(entry.length not in (n, None) for entry in column):
                wider, (name,) = with_unit_axis(wider, taken)
                taken.append(name)
                sizes = {name: 1}
            steps = _Search(Mesh(sizes), n, _most_telling(mesh, column, axes), effort).run()
            if steps is None:
                break
            dims.append(steps)
        else:
            yield Layout(wider, dims)


def _dims_of_axes(mesh: Mesh, columns: Sequence[Sequence[Seen]]) -> list[list[int | None]]:
    """For each axis, the dims that it may cut. None is for holding copies."""
    grid = tuple(mesh.axes.values())

    def varies(values: Sequence[Any]) -> list[bool]:
        numbers: dict[Any, int] = {}
        table = np.array([-1 if value is None else numbers.setdefault(value, len(numbers)) for value in values])
        table = table.reshape(grid)
        return [bool(((table >= 0) & (table != table.max(at, keepdims=True))).any()) for at in range(len(grid))]

    along = [
        np.logical_or(
            varies([entry.length for entry in column]),
            varies([None if entry.indices is None else entry.indices.tobytes() for entry in column]),
        )
        for column in columns
    ]
    hides = varies([any(column[at].indices is None for column in columns) for at in range(mesh.size)])
    choices: list[list[int | None]] = []
    for at in range(len(grid)):
        dims: list[int | None] = [dim for dim in range(len(columns)) if along[dim][at]]
        if not dims:
            dims = list(range(len(columns))) if hides[at] else [None]
        elif len(dims) > 1:
            dims = []
        choices.append(dims)
    return choices


def _most_telling(mesh: Mesh, column: Sequence[Seen], axes: Sequence[int]) -> list[Seen]:
    """For each coordinate on `axes`, the entry of a rank there that shows the most."""
    grid = np.arange(mesh.size).reshape(tuple(mesh.axes.values()))
    rows = np.moveaxis(grid, axes, range(len(axes))).reshape(prod(grid.shape[at] for at in axes), -1)
    return [
        max((column[at] for at in row), key=lambda entry: (entry.indices is not None, entry.length is not None))
        for row in rows.tolist()
    ]


class _Search:
    """One dim of length `n`, on a mesh of just its axes. `seen` has an entry for each rank of that mesh."""

    def __init__(self, mesh: Mesh, n: int, seen: list[Seen], effort: int) -> None:
        self.mesh, self.n, self.seen, self.effort = mesh, n, seen, effort
        self.shown = {rank: entry.indices for rank, entry in enumerate(seen) if entry.indices is not None}
        self.visited: set[object] = set()

    def run(self) -> Steps | None:
        for start in self.orders():
            if (steps := self.extend(start, list(self.mesh.axes))) is not None:
                return steps
        return None

    def orders(self) -> Iterator[Steps]:
        """The dim's own order, then any interleaving that the shards spell out when they are laid end to end."""
        yield ()
        for axes in permutations(self.mesh.axes) if self.effort >= REORDERED else ():
            ranks = self.mesh.along(axes, 0).ranks
            order = _first_of_each(np.concatenate([np.arange(0), *(self.shown[r] for r in ranks if r in self.shown)]))
            yield from _interleavings(order, self.n)

    def held(self, layout: Layout, rank: int) -> Indices:
        (runs,) = layout.runs((self.n,), rank)
        starts, stops = np.array(runs, np.int64).reshape(-1, 2).T
        lengths = stops - starts
        indices: Indices = np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return indices

    def fits(self, layout: Layout, free: list[str]) -> bool:
        """Whether each piece is what its ranks were seen to hold between them, and no cuts have led here before."""
        pieces = []
        cut_axes = [name for name in self.mesh.axes if name not in free]
        for first in self.mesh.along(cut_axes, 0).ranks:
            held, (length,) = self.held(layout, first), layout.local_shape((self.n,), first)
            if free:
                ranks = self.mesh.along(free, first).ranks
                shown = [self.shown[rank] for rank in ranks if rank in self.shown]
                joined = np.unique(np.concatenate([held[:0], *shown]))
                agrees = np.isin(joined, held).all() and (len(joined) == len(held) or len(shown) < len(ranks))
            else:
                seen = self.seen[first]
                agrees = seen.length in (None, length) and (seen.indices is None or np.array_equal(held, seen.indices))
            if not agrees:
                return False
            pieces.append((length, held.tobytes()))
        state = (tuple(free), tuple(pieces))
        is_new = state not in self.visited
        self.visited.add(state)
        return is_new

    def extend(self, steps: Steps, free: list[str]) -> Steps | None:
        try:
            layout = Layout(self.mesh, (steps,))
            layout.local_shape((self.n,), 0)
        except LayoutError:
            return None
        if not self.fits(layout, free):
            return None
        if not free:
            return steps
        for count in range(1, len(free) + 1):
            for axes in permutations(free, count):
                rest = [name for name in free if name not in axes]
                for cut in self.guesses(layout, axes, rest):
                    if (found := self.extend((*steps, cut), rest)) is not None:
                        return found
        return None

    def guesses(self, layout: Layout, axes: tuple[str, ...], rest: list[str]) -> Iterator[Cut]:
        """Guess from what became of the first piece that the cuts so far have left, which is a largest as a rule."""
        ranks = self.mesh.along((*axes, *rest), 0).ranks
        later = prod(self.mesh.axes[name] for name in rest)
        owned = [(turn // later, self.shown[rank]) for turn, rank in enumerate(ranks) if rank in self.shown]
        padded = (self.seen[0].length or 0) * later
        return guess_cuts(axes, len(ranks) // later, self.held(layout, 0), owned, padded, self.effort)


def _interleavings(order: Indices, n: int) -> Iterator[Steps]:
    """Those that start as `order` does, with a piece of each part: of the whole dim, or within blocks such as heads."""
    jumps = np.flatnonzero(np.diff(order) != 1) + 1
    back = jumps[order[jumps] < order[jumps - 1]]
    forward = jumps[jumps < back[0]] if back.size else back
    if not forward.size:
        return
    starts = order[forward].tolist()
    groups, last_piece = starts[0] // int(forward[0]), int(back[0] - forward[-1])
    for block in dict.fromkeys([n, starts[-1] + groups * last_piece]):
        with suppress(LayoutError):
            yield (Interleave(np.diff([0, *starts, block]).tolist(), groups, blocks=n // block),)


def guess_cuts(
    axes: tuple[str, ...], count: int, piece: Indices, owned: Sequence[tuple[int, Indices]], padded: int, effort: int
) -> Iterator[Cut]:
    """Cuts that might divide `piece` among `count` coordinates as `owned` says, the plainest first.

    padded: the length of the first coordinate's share, if that is padded.
    """
    # For each element of the piece, its lowest and its highest owner.
    low, high = np.full(len(piece), count), np.full(len(piece), -1)
    order = np.argsort(piece)
    for coordinate, indices in owned:
        places = order[np.searchsorted(piece, indices, sorter=order)]
        low[places], high[places] = np.minimum(low[places], coordinate), np.maximum(high[places], coordinate)
    if not piece.size or high.min() < 0:
        yield from (Cut(axes, uneven=rule) for rule in _RULES)
        return
    for ways in range(count, 0, -1):
        if count % ways == 0 and ways > low.max() and (high - low).min() >= count - ways:
            for options in _options(low, high - (count - ways), ways, padded, effort):
                with suppress(LayoutError):  # options that do not combine
                    yield Cut(axes, ways=None if ways == count else ways, **options)


def _zigzags(owners: Indices, lengths: Indices, ways: int, effort: int) -> Iterator[dict[str, Any]]:
    """For stretches whose owners go up and down. Each turn at the last coordinate is the middle of one part."""
    if (np.abs(np.diff(owners)) != 1).any():
        return
    parts = (lengths[owners == ways - 1] * ways).tolist()
    if len(parts) > 1:
        yield {"zigzag": True, "uneven": "error", "parts": len(parts) if len(set(parts)) == 1 else parts}
        return
    units = [1, gcd(*lengths[:-1].tolist()), int(lengths[0])] if effort == ANY_LENGTHS else [1]
    for unit, rule in product(dict.fromkeys(units), ("error", "ceil", "balanced", "pad")):
        yield {"zigzag": True, "uneven": rule, "unit": unit}


def _options(low: Indices, high: Indices, ways: int, padded: int, effort: int) -> Iterator[dict[str, Any]]:
    # A stretch has the same owners throughout. A section starts wherever the first owner comes again.
    starts = np.flatnonzero(np.r_[True, (np.diff(low) != 0) | (np.diff(high) != 0)])
    lengths = np.diff(starts, append=len(low))
    opens = np.r_[True, low[starts[1:]] <= high[starts[:-1]]]
    sections = np.diff(starts[opens], append=len(low)).tolist()
    if len(sections) > 1 and effort == ONE_RUN:
        return
    if len(sections) > 1:
        yield from _zigzags(low[starts], lengths, ways, effort)
    if len(sections) > _FUSED:
        yield {"cyclic": int(lengths[0])}

    finest, of_full_ones = gcd(*lengths.tolist()), gcd(*lengths[~np.r_[opens[1:], True]].tolist())
    for unit in dict.fromkeys([1, finest, of_full_ones or 1, padded or 1]) if effort == ANY_LENGTHS else [1]:
        choices: list[Any] = [None] if len(sections) == 1 else [len(sections), sections]
        # Sections of one unit each, which every coordinate repeats, look like a single stretch.
        shared = (high - low)[starts[opens]] == ways - 1
        if len(sections) > 1 and unit == finest and shared.any() and unit * _FUSED >= max(np.array(sections)[shared]):
            split = [[unit] * (n // unit) if is_shared else [n] for n, is_shared in zip(sections, shared, strict=True)]
            choices.append([n for part in split for n in part])
        for rule, parts in product(_RULES, choices):
            yield {"uneven": rule, "unit": unit, "parts": parts}

    if len(sections) > 1:
        yield {"cyclic": int(lengths[0])}
    elif effort == ANY_LENGTHS:
        yield {"sizes": np.bincount(low, minlength=ways).tolist()}
