"""Find a model's own tensors in the arrays that a rank keeps under a rule file, by undoing its transforms on them.

A `Part` is what each rank has of one tensor: some indices of every dim, and a way to get those elements from its
arrays. That is a view where strides can say it, and otherwise a copy that can be written back. Arrays are only
indexed, assigned to, reshaped and swapped, so they may be NumPy's or torch's, on any device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import Shape
from layoutmath.checkpoint.sharding.base import Placements
from layoutmath.checkpoint.sharding.transforms.operations import Run
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

NOWHERE = -1  # the index of padding, or of an element of another tensor


@dataclass(frozen=True, eq=False)
class ShardIndices:
    """For each rank that has an array, the index in the tensor of each position along each dim of that array.

    Tensors that are treated alike share one, so what is `derived` from it is worked out once.
    """

    indices: Mapping[int, Sequence[Ints]]
    _derived: dict[object, Any] = field(default_factory=dict)

    @staticmethod
    def of(placements: Placements, shape: Shape) -> "ShardIndices":
        """`shape` has the dims in the placements' order."""
        indices = {}
        for layout in (placement.layout for placement in placements):
            if layout.flat is not None:
                raise LayoutError("a live move cannot undo a transform or a transposition of flat shards")
            lines = [Layout(layout.mesh, layout.dims[dim : dim + 1]) for dim in range(len(shape))]
            for rank in layout.mesh.ranks:
                indices[rank] = [
                    line.shard(np.arange(1, n + 1), rank) - 1 for line, n in zip(lines, shape, strict=True)
                ]
        return ShardIndices(indices)

    def derived(self, make: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (make, arguments)) not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]


@dataclass
class Access:
    """One rank's `arrays` by name, the parts that have been found in them, and how to write those back, last first."""

    arrays: Mapping[str, Any]
    rank: int
    found: dict["Part", Any] = field(default_factory=dict)
    write_backs: list[Callable[[], None]] = field(default_factory=list)

    def get(self, part: "Part") -> Any:
        if part not in self.found:
            self.found[part] = part.find(self)
        return self.found[part]

    def later(self, array: Any, where: Any, values: Any) -> None:
        self.write_backs.append(partial(array.__setitem__, where, values))


@dataclass(frozen=True, eq=False)
class Part:
    shards: ShardIndices
    find: Callable[[Access], Any]


def stored(name: str, shards: ShardIndices) -> Part:
    return Part(shards, lambda access: access.arrays[name])


def _along(dim: int, index: object) -> tuple[object, ...]:
    return (*[slice(None)] * dim, index)


def _as_slice(positions: Ints) -> slice | Ints:
    """A slice gives a view."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    is_regular = len(positions) and step > 0 and (np.diff(positions) == step).all()
    return slice(int(positions[0]), int(positions[-1]) + 1, step) if is_regular else positions


def _with_dim(indices: Sequence[Ints], dim: int, *lines: Ints) -> list[Ints]:
    return [*indices[:dim], *lines, *indices[dim + 1 :]]


# Selecting positions of a dim


class Renumbering(NamedTuple):
    """`run(*arguments)` has, for each index of a dim, its index in another tensor, or `NOWHERE`."""

    run: Callable[..., Ints]
    arguments: tuple[Any, ...]


def _section(sizes: Shape, groups: int, number: int) -> Ints:
    """The indices of one part in a fused dim."""
    return np.flatnonzero(np.tile(np.repeat(np.arange(len(sizes)), np.array(sizes) // groups), groups) == number)


def _into_section(sizes: Shape, groups: int, number: int) -> Ints:
    indices = np.full(sum(sizes), NOWHERE)
    indices[_section(sizes, groups, number)] = np.arange(sizes[number])
    return indices


def _swapped_in_heads(rows: int, matrix: Shape) -> Ints:
    return np.arange(rows).reshape(-1, *matrix).swapaxes(1, 2).ravel()


def _selection(
    shards: ShardIndices, dim: int, renumbering: Renumbering | None, sort: bool
) -> tuple[ShardIndices, dict[int, slice | Ints]]:
    table = renumbering.run(*renumbering.arguments) if renumbering else None
    indices, where = {}, {}
    for rank, own in shards.indices.items():
        line = own[dim] if table is None else table[own[dim]]
        positions = np.flatnonzero(line != NOWHERE)
        if len(positions) or table is None:
            positions = positions[np.argsort(line[positions])] if sort else positions
            indices[rank], where[rank] = _with_dim(own, dim, line[positions]), _as_slice(positions)
    return ShardIndices(indices), where


def selected(part: Part, dim: int, renumbering: Renumbering | None = None, *, sort: bool = False) -> Part:
    """Without the positions of `dim` that are nowhere."""
    shards, where = part.shards.derived(_selection, dim, renumbering, sort)

    def find(access: Access) -> Any:
        array, index = access.get(part), where[access.rank]
        chosen = array[_along(dim, index)]
        if not isinstance(index, slice):
            access.later(array, _along(dim, index), chosen)
        return chosen

    return Part(shards, find)


def _members(shards: ShardIndices) -> dict[int, tuple[ShardIndices, dict[int, int]]]:
    """For each member of a stack, what ranks have of it, and at which position. Neighbours share the first."""
    positions: dict[int, dict[int, int]] = {}
    for rank, own in shards.indices.items():
        for position, member in enumerate(own[0].tolist()):
            positions.setdefault(member, {})[rank] = position
    holders = {tuple(own) for own in positions.values()}
    by_ranks = {ranks: ShardIndices({rank: shards.indices[rank][1:] for rank in ranks}) for ranks in holders}
    return {member: (by_ranks[tuple(own)], own) for member, own in positions.items()}


def _member(part: Part, number: int) -> Part:
    shards, positions = part.shards.derived(_members)[number]
    return Part(shards, lambda access: access.get(part)[positions[access.rank], ...])


# Changing the dims


def _permutation(shards: ShardIndices, axes: Shape) -> ShardIndices:
    return ShardIndices({rank: [own[axis] for axis in axes] for rank, own in shards.indices.items()})


def untransposed(part: Part, axes: Shape) -> Part:
    """The part of the tensor that, transposed by `axes`, is this one."""

    def find(access: Access) -> Any:
        array, order = access.get(part), list(axes)
        for dim in range(len(order)):
            at = order.index(dim)
            array, order[at] = array.swapaxes(dim, at), order[dim]
            order[dim] = dim
        return array

    return Part(part.shards.derived(_permutation, tuple(np.argsort(axes).tolist())), find)


def _regrouped(lines: Sequence[Ints], shape: Shape, new_shape: Shape) -> list[Ints]:
    """The same elements in the same order, as indices of another shape."""
    if not all(map(len, lines)):
        return [np.arange(0)] * len(new_shape)
    if shape and new_shape and shape[-1] == new_shape[-1]:
        return [*_regrouped(lines[:-1], shape[:-1], new_shape[:-1]), lines[-1]]
    flat = np.ravel(np.ravel_multi_index(np.ix_(*lines), shape)) if shape else np.zeros(1, np.int64)
    columns = np.unravel_index(flat, new_shape) if new_shape else ()
    new = [column[np.sort(np.unique(column, return_index=True)[1])] for column in columns]
    if new and (
        prod(map(len, new)) != len(flat) or (np.ravel_multi_index(np.ix_(*new), new_shape).ravel() != flat).any()
    ):
        raise LayoutError(f"a shard of the shape {shape} is no block of the shape {new_shape}; cut it at whole rows")
    return new


def _reshaping(shards: ShardIndices, shape: Shape, new_shape: Shape) -> ShardIndices:
    return ShardIndices({rank: _regrouped(own, shape, new_shape) for rank, own in shards.indices.items()})


def _reshaped(part: Part, shape: Shape, new_shape: Shape) -> Part:
    shards = part.shards.derived(_reshaping, shape, new_shape)

    def find(access: Access) -> Any:
        array = access.get(part)
        reshaped = array.reshape(tuple(map(len, shards.indices[access.rank])))  # a copy, if strides cannot say it
        access.write_backs.append(lambda: array.__setitem__(..., reshaped.reshape(array.shape)))
        return reshaped

    return Part(shards, find)


def _layer_of(shards: ShardIndices, number: int) -> ShardIndices:
    return ShardIndices({rank: [np.array([number]), *own] for rank, own in shards.indices.items()})


def _in_stack(part: Part, number: int) -> Part:
    return Part(part.shards.derived(_layer_of, number), lambda access: access.get(part)[None])


# Joining the parts of several tensors


def _union(first: ShardIndices, others: Sequence[ShardIndices], dim: int) -> ShardIndices:
    indices: dict[int, Sequence[Ints]] = {}
    for shards in (first, *others):
        for rank, own in shards.indices.items():
            if (earlier := indices.get(rank)) is None:
                indices[rank] = own
            elif all(map(np.array_equal, _with_dim(earlier, dim), _with_dim(own, dim))):
                indices[rank] = _with_dim(own, dim, np.concatenate([earlier[dim], own[dim]]))
            else:
                raise LayoutError("its parts are cut along different dims, so a rank's share of it is no block")
    return ShardIndices(indices)


def _joined(parts: Sequence[Part], dim: int) -> Part:
    shards = parts[0].shards.derived(_union, tuple(part.shards for part in parts[1:]), dim)

    def find(access: Access) -> Any:
        arrays = [access.get(part) for part in parts if access.rank in part.shards.indices]
        longest = max(arrays, key=lambda array: array.shape[dim])
        joined = longest[_along(dim, np.zeros(len(shards.indices[access.rank][dim]), np.int64))]  # a new array
        start = 0
        for array in arrays:
            section = joined[_along(dim, slice(start, start + array.shape[dim]))]
            section[...] = array
            access.later(array, ..., section)
            start += array.shape[dim]
        return joined

    return Part(shards, find)


def undone(run: Run, made: Sequence[Part]) -> list[Part]:
    """The parts of the tensors that an operation took, from those of the tensors that it made."""
    options, shape, first = run.options, run.taken[0].shape, made[0]
    dim, groups = options.get("dim", 0) % max(len(shape), 1), options.get("groups", 1)
    match run.kind:
        case "rename" | "cast":
            return [first]
        case "transpose":
            return [untransposed(first, options.get("axes") or tuple(reversed(range(len(shape)))))]
        case "reshape":
            return [_reshaped(first, run.made[0].shape, shape)]
        case "stack":
            return [_member(first, number) for number in range(len(run.taken))]
        case "unstack":
            return [_joined([_in_stack(part, number) for number, part in enumerate(made)], 0)]
        case "fuse" | "pad":
            sizes = tuple(tensor.shape[dim] for tensor in run.taken)
            sizes += (run.made[0].shape[dim] - sum(sizes),)  # the padding
            return [selected(first, dim, Renumbering(_into_section, (sizes, groups, n))) for n in range(len(run.taken))]
        case "split":
            sizes = tuple(tensor.shape[dim] for tensor in run.made)
            sections = [selected(part, dim, Renumbering(_section, (sizes, groups, n))) for n, part in enumerate(made)]
            return [_joined(sections, dim)]
        case "rotary_pairs" | "rotary_halves":
            matrix = (2, options["head"] // 2) if run.kind == "rotary_pairs" else (options["head"] // 2, 2)
            return [selected(first, 0, Renumbering(_swapped_in_heads, (shape[0], matrix)))]
    raise LayoutError(f"after {run.kind} the ranks do not have all of it, and a live move takes whole tensors")
