"""A resharding as the steps that every rank takes together, for frameworks that can only run collectives."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from layoutmath.core.checks import as_ints
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.interop.mindspore.digits import Digit, digits_of, without

Operator = tuple[str, list[int]]

RESHAPE, ALL_CONCAT, STRIDED_SLICE = "Reshape", "AllConcat", "StridedSlice"


class Step(NamedTuple):
    """An operator for all ranks at once. It leaves an array of `shape`, working by `digit` along `dim`."""

    name: str
    shape: tuple[int, ...]
    dim: int = 0
    digit: Digit = Digit(1, 1, 1)


class OperatorLists(Mapping[int, list[Operator]]):
    """For each rank, the `Reshape`, `AllConcat` and `StridedSlice` operators that take its shard from `src` to `dst`.

    Every rank has the same operators in the same order, and the members of an `AllConcat` all list the same group.
    Ranks gather only along those parts of the mesh's axes across which some rank needs data, and first slice away what
    nobody in their group needs. A rank's list is made when it is asked for.

    The layouts must split evenly, and the ranks of one must be the first ranks of the other. The smaller mesh repeats.

    dst_shape: the shape as `dst` sees it, if the tensor is reshaped on the way.

    >>> import layoutmath as lm
    >>> from layoutmath.interop.mindspore import OperatorLists
    >>> mesh = lm.Mesh({"tp": 4})
    >>> OperatorLists((8, 4), lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp")))[1]
    [('AllConcat', [0, 1, 2, 3, 0]), ('StridedSlice', [0, 1, 8, 2, 1, 1])]
    """

    def __init__(
        self, shape: Sequence[int], src: Layout, dst: Layout, *, dst_shape: Sequence[int] | None = None
    ) -> None:
        shape = as_ints(shape, "shape")
        dst_shape = shape if dst_shape is None else as_ints(dst_shape, "dst_shape")
        if prod(shape) != prod(dst_shape):
            raise LayoutError(f"dst_shape is {dst_shape}, but must have the {prod(shape)} elements of shape {shape}")
        moves = _moves(digits_of(src, shape, "src"), digits_of(dst, dst_shape, "dst"))
        self._sources = src.mesh.ranks
        self._mesh = max(src.mesh, dst.mesh, key=lambda mesh: mesh.size)
        _check_ranks(src.mesh.ranks, dst.mesh.ranks)
        first = src.mesh.ranks[0]
        self._shard_shape = src.local_shape(shape, first)
        self._steps = _steps(moves, self._shard_shape, dst.local_shape(dst_shape, first))

    def _position(self, rank: int) -> int:
        if rank not in self._mesh:
            raise KeyError(rank)
        position = 0
        for coordinate, size in zip(self._mesh.coordinates(rank).values(), self._mesh.axes.values(), strict=True):
            position = position * size + coordinate
        return position

    def source(self, rank: int) -> int:
        """The rank of `src` whose shard `rank` starts from: itself, unless `src` has too few ranks and repeats.

        >>> import layoutmath as lm
        >>> from layoutmath.interop.mindspore import OperatorLists
        >>> src, dst = (lm.Layout(lm.Mesh({"tp": size}), ("tp",)) for size in (2, 4))
        >>> OperatorLists((8,), src, dst).source(3)
        1
        """
        return self._sources[self._position(rank) % len(self._sources)]

    def __getitem__(self, rank: int) -> list[Operator]:
        position, ranks = self._position(rank), self._mesh.ranks
        operators = []
        for name, shape, dim, digit in self._steps:
            if name == RESHAPE:
                numbers = list(shape)
            elif name == ALL_CONCAT:
                first = position - digit.of(position) * digit.step
                numbers = [*ranks[first : first + digit.size * digit.step : digit.step], dim]
            else:
                begins = [digit.of(position) * n if at == dim else 0 for at, n in enumerate(shape)]
                numbers = begins + [begin + n for begin, n in zip(begins, shape, strict=True)] + [1] * len(shape)
            operators.append((name, numbers))
        return operators

    def __iter__(self) -> Iterator[int]:
        return iter(self._mesh.ranks)

    def __len__(self) -> int:
        return self._mesh.size

    def __repr__(self) -> str:
        return f"<OperatorLists for {len(self)} ranks: {', '.join(step.name for step in self._steps) or 'nothing'}>"


def _check_ranks(src: Sequence[int], dst: Sequence[int]) -> None:
    common = min(len(src), len(dst))
    if src[:common] != dst[:common] and list(src[:common]) != list(dst[:common]):
        raise LayoutError(
            f"src has ranks {reprlib.repr(src)} and dst has {reprlib.repr(dst)}, but collectives need the ranks of one"
            " to be the first ranks of the other; use a plan, which moves data between any ranks"
        )
    if max(len(src), len(dst)) % len(src):
        raise LayoutError(f"the {len(src)} ranks of src cannot repeat to fill the {len(dst)} of dst; use a plan")


class Move(NamedTuple):
    """A gather or a slice of one digit, which has `inner` elements below it in the array that a rank has by then."""

    name: str
    digit: Digit
    inner: int


def _moves(src: list[Digit], dst: list[Digit]) -> list[Move]:
    """Keep the digits that both sides have, gather the others of `src`, and slice by the others of `dst`."""
    kept = [part for ours in src for theirs in dst if (part := ours.shared(theirs))]
    gathered, sliced = without(src, kept), without(dst, kept)
    early = [digit for digit in sliced if all(digit.independent(other) for other in gathered)]
    order = [
        *((STRIDED_SLICE, digit) for digit in early),
        *((ALL_CONCAT, digit) for digit in reversed(gathered)),
        *((STRIDED_SLICE, digit) for digit in sliced if digit not in early),
    ]
    held, moves = [*kept, *gathered], []
    for name, digit in order:
        inner = digit.place // prod(other.size for other in held if other.place < digit.place)
        moves.append(Move(name, digit, inner))
        (held.remove if name == ALL_CONCAT else held.append)(digit)
    return moves


def _steps(moves: list[Move], shape: tuple[int, ...], last_shape: tuple[int, ...]) -> list[Step]:
    """Find a dim for each move, and reshape only where the array has none."""
    steps = []
    for name, digit, inner in moves:
        # Both operators work on the leading digit of a dim. `span` is the size of that dim and those after it.
        span, ways = (inner, 1) if name == ALL_CONCAT else (inner * digit.size, digit.size)
        dims = [dim for dim, n in enumerate(shape) if prod(shape[dim:]) == span and n % ways == 0]
        if not dims:
            shape, dims = (prod(shape) // span, span), [1]
            steps.append(Step(RESHAPE, shape))
        # Several dims serve only where some have length 1. Then grow one that must grow anyway.
        dim = next((dim for dim in dims if dim < len(last_shape) and shape[dim] < last_shape[dim]), dims[-1])
        length = shape[dim] * digit.size if name == ALL_CONCAT else shape[dim] // digit.size
        shape = (*shape[:dim], length, *shape[dim + 1 :])
        steps.append(Step(name, shape, dim, digit))
    return steps if shape == last_shape else [*steps, Step(RESHAPE, last_shape)]
