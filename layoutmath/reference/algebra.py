"""Reshapes, einsums and collectives, by doing them on the ranks' lists of elements and trying every candidate."""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.reference.checks import require
from layoutmath.reference.cuts import Indices, Mesh
from layoutmath.reference.layouts import Layout
from layoutmath.reference.plans import Plan, plan

Collective = tuple[str, tuple[str, ...], int | None, int | None]


def _shard_of_names(layout: Layout, shape: Sequence[int], rank: int) -> NDArray[Any]:
    return np.array(layout.elements(shape, rank), object).reshape(layout.local_shape(shape, rank))


def transpose(layout: Layout, shape: Sequence[int], axes: Sequence[int]) -> dict[int, Indices]:
    """The `elements` that each rank has of the transposed tensor, once it has transposed its shard."""
    order = np.arange(prod(shape)).reshape(shape).transpose(axes).ravel().tolist()
    renamed = {old: new for new, old in enumerate(order)}
    shards = {rank: _shard_of_names(layout, shape, rank).transpose(axes) for rank in layout.mesh.ranks}
    return {rank: [renamed.get(element) for element in shard.flat] for rank, shard in shards.items()}


def reshape(layout: Layout, shape: Sequence[int], new_shape: Sequence[int]) -> dict[int, list[list[int]]]:
    """The indices that each rank has on each new dim. It is refused unless they make up its shard, in its order.

    That is what any layout needs, so the core may succeed only where this does. Padding and ghost cells are not taken.

    >>> from layoutmath import reference
    >>> from layoutmath.reference.algebra import reshape
    >>> reshape(reference.Layout(reference.Mesh({"tp": 2}), (None, "tp")), (2, 4), (8,))
    {0: [[0, 1, 4, 5]], 1: [[2, 3, 6, 7]]}
    """
    require(prod(shape) == prod(new_shape), f"{shape} and {new_shape} differ in size")
    index_of = dict(enumerate(np.ndindex(*new_shape)))
    result = {}
    for rank in layout.mesh.ranks:
        indices = [index_of[element] for element in layout.elements(shape, rank) if element is not None]
        result[rank] = [list(dict.fromkeys(index[dim] for index in indices)) for dim in range(len(new_shape))]
        require(list(itertools.product(*result[rank])) == indices, f"the shard of rank {rank} is no block")
    return result


def _arrangements(axes: Sequence[str], places: Sequence[Any]) -> Iterator[dict[Any, list[str]]]:
    """Every way to put each axis in one of the places, in every order."""
    if not axes:
        yield {place: [] for place in places}
        return
    for others in _arrangements(axes[1:], places):
        for place, listed in others.items():
            for at in range(len(listed) + 1):
                yield others | {place: [*listed[:at], axes[0], *listed[at:]]}


def fewest_moved(
    terms: Sequence[str], shapes: Sequence[Sequence[int]], layouts: Sequence[Layout], itemsizes: Sequence[int]
) -> int:
    """The fewest bytes that bring an einsum's operands, labelled by `terms`, to plain cuts that fit each other.

    Each mesh axis cuts one label, or stays a partial sum in one operand, or holds replicas. Cuts may be uneven if one
    of the operands' may be.
    """
    mesh = layouts[0].mesh
    uneven = "ceil" if any(cut.uneven != "error" for layout in layouts for cut in layout.cuts) else "error"
    operands = [dict(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    lengths = {label: n for operand in operands for label, n in operand.items() if n != 1}
    labels = sorted(label for label in set("".join(terms)) if all(term.count(label) < 2 for term in terms))
    known: dict[str, int] = {}

    def moved(index: int, choice: dict[Any, list[str]]) -> int:
        dims = [
            choice.get(label) if operands[index][label] == lengths.get(label, 1) else None for label in terms[index]
        ]
        if (key := repr((index, dims, sorted(choice[index])))) not in known:
            target = Layout(mesh, dims, uneven=uneven, partial=choice[index])
            known[key] = plan(shapes[index], layouts[index], target).moved * itemsizes[index]
        return known[key]

    def is_valid(choice: dict[Any, list[str]]) -> bool:
        divides = all(lengths.get(label, 1) % mesh.count(choice[label]) == 0 for label in labels)
        stays_partial = all(set(choice[index]) <= set(layout.partial) for index, layout in enumerate(layouts))
        return stays_partial and (divides or uneven == "ceil")

    choices = filter(is_valid, _arrangements(list(mesh.axes), [*labels, *range(len(terms)), None]))
    return min(sum(moved(index, choice) for index in range(len(terms))) for choice in choices)


def _run(collective: Collective, mesh: Mesh, shards: dict[int, NDArray[Any]], rank: int) -> NDArray[Any]:
    """What a rank gets from a collective of equal blocks. NumPy raises ValueError where they are not equal."""
    kind, axes, gather_dim, scatter_dim = collective
    blocks = list(np.stack([shards[member] for member in mesh.along(axes, rank).ranks]))
    if scatter_dim is not None:
        blocks = [np.split(block, len(blocks), scatter_dim)[mesh.position(axes, rank)] for block in blocks]
    return np.sum(blocks, axis=0) if "reduce" in kind else np.concatenate(blocks, gather_dim)


def collectives(move: Plan, shards: dict[int, NDArray[Any]]) -> list[Collective]:
    """Every collective that gives what a plan of sums does for these shards, whose values should all differ."""
    mesh, dims = move.src.mesh, range(len(next(iter(shards.values())).shape))
    wanted = move.apply(shards)
    kinds: list[tuple[str, int | None, int | None]] = [("all_reduce", None, None)]
    kinds += [("all_gather", dim, None) for dim in dims] + [("reduce_scatter", None, dim) for dim in dims]
    kinds += [("all_to_all", gather_dim, scatter_dim) for gather_dim, scatter_dim in itertools.permutations(dims, 2)]
    names = [name for name, size in mesh.axes.items() if size > 1]
    groups = [axes for count in range(len(names)) for axes in itertools.permutations(names, count + 1)]

    def does_the_same(collective: Collective) -> bool:
        try:
            return all(np.array_equal(_run(collective, mesh, shards, rank), wanted[rank]) for rank in mesh.ranks)
        except ValueError:
            return False

    candidates = [(kind, axes, gather_dim, scatter_dim) for kind, gather_dim, scatter_dim in kinds for axes in groups]
    return list(filter(does_the_same, candidates)) if set(wanted) == set(shards) else []
