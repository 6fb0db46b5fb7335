"""From where ranks keep the transformed tensors, back to a layout for each of the model's own."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import Placement, Shape, Tensor, check_storable
from layoutmath.checkpoint.parsing import blame
from layoutmath.checkpoint.sharding.base import Placements
from layoutmath.checkpoint.sharding.transforms import parts
from layoutmath.checkpoint.sharding.transforms.operations import Run
from layoutmath.checkpoint.sharding.transforms.parts import Part, ShardIndices
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.cut_search import EFFORTS, Seen, search_dims


class Kept(NamedTuple):
    """A tensor as ranks keep it: under `name`, on each pipeline stage that has it."""

    tensor: Tensor
    name: str
    placements: Placements


class Traced(NamedTuple):
    """One of the model's own tensors: the layout of its `part` of the ranks' arrays, and their dtype."""

    layout: Layout
    part: Part
    dtype: str


def trace(own: Mapping[str, Tensor], runs: Sequence[Run], kept: Sequence[Kept], mesh: Mesh) -> dict[str, Traced]:
    """`runs` made the `kept` tensors from the model's `own`. Those that the rules drop are not in the result."""
    traced: dict[str, Traced] = {}
    found: dict[int, tuple[Part, str]] = {}  # by the identity of a tensor, since a step may keep its name
    shards_of = cache(ShardIndices.of)
    for tensor, name, placements in kept:
        first = placements[0]
        if own.get(tensor.name) is tensor and len(placements) == 1 and first.axes is None:
            traced[tensor.name] = Traced(first.layout, parts.stored(name, ShardIndices({})), tensor.dtype)
            continue
        with blame(f"tensor {tensor.name!r}"):
            check_storable(first.layout)
            part = parts.stored(name, shards_of(placements, first.transposed(tensor.shape)))
        for dim in part.shards.derived(_padded_dims):
            part = parts.selected(part, dim)
        found[id(tensor)] = part if first.axes is None else parts.untransposed(part, first.axes), tensor.dtype

    for run in reversed(runs):
        made = [found[id(tensor)] for tensor in run.made if id(tensor) in found]
        with blame(f"tensor {run.taken[0].name!r}"):
            if 0 < len(made) < len(run.made):
                raise LayoutError("the rules drop a part of it, and a live move takes whole tensors")
            for tensor, part in zip(
                run.taken, parts.undone(run, [part for part, _ in made]) if made else (), strict=False
            ):
                found[id(tensor)] = part, made[0][1]

    for name, tensor in own.items():
        if id(tensor) in found:
            part, dtype = found[id(tensor)]
            with blame(f"tensor {name!r}"):
                traced[name] = Traced(*_laid_out(part, tensor.shape, mesh), dtype)
    return {name: traced[name] for name in own if name in traced}


def _padded_dims(shards: ShardIndices) -> list[int]:
    lines = (line for own in shards.indices.values() for line in enumerate(own))
    return sorted({dim for dim, line in lines if (line == parts.NOWHERE).any()})


def _laid_out(part: Part, shape: Shape, mesh: Mesh) -> tuple[Layout, Part]:
    """In the order that the ranks have, if a layout can say that, which spares a copy."""
    layout = part.shards.derived(_layout, shape, mesh)
    if layout is None:
        for dim in range(len(shape)):
            part = parts.selected(part, dim, sort=True)
        layout = part.shards.derived(_layout, shape, mesh) or part.shards.derived(_table_of_boxes, shape)
    return layout, part


def _layout(shards: ShardIndices, shape: Shape, mesh: Mesh) -> Layout | None:
    seen = {rank: [Seen(len(line), line) for line in own] for rank, own in shards.indices.items()}
    holders = _holders(mesh, [rank for rank in mesh.ranks if rank in seen])
    for effort in EFFORTS:
        for layout in search_dims(holders, shape, seen, effort):
            given = ShardIndices.of((Placement(layout),), shape).indices
            if all(all(map(np.array_equal, given[rank], own)) for rank, own in shards.indices.items()):
                return layout
    return None


def _holders(mesh: Mesh, ranks: Sequence[int]) -> Mesh:
    """These ranks, along the mesh's own axes if they are a slab of it."""
    coordinates = [mesh.coordinates(rank) for rank in ranks]
    sizes = {axis: len({own[axis] for own in coordinates}) for axis in mesh.axes}
    axes = sizes if prod(sizes.values()) == len(ranks) else {"rank": len(ranks)}
    return Mesh({axis: size for axis, size in axes.items() if size > 1}, ranks=ranks)


def _table_of_boxes(shards: ShardIndices, shape: Shape) -> Layout:
    if any((np.diff(line) != 1).any() for own in shards.indices.values() for line in own):
        raise LayoutError("no layout says what the ranks have of it; cut the fused tensor part by part, with parts =")
    boxes = {
        rank: [(int(line[0]), int(line[-1]) + 1) if len(line) else (0, 0) for line in own]
        for rank, own in shards.indices.items()
    }
    return Layout.from_boxes(shape, boxes)
