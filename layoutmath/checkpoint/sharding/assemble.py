"""Put together what each rank's files hold, by a sharding, and refuse whatever does not add up.

The shards of all ranks are sorted into one table, tensor by tensor. Tensors whose shards have the same ranks, dtypes
and shapes, and the same placements, are of one kind, and the checks run once for each kind.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import (
    ArraySpec,
    Checkpoint,
    Contents,
    Shape,
    ShardSet,
    ShardTable,
    Tensor,
    TensorKind,
)
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.parsing import as_shape, listing
from layoutmath.checkpoint.sharding.base import Placements, Sharding, check_shape
from layoutmath.checkpoint.sharding.coverage import check_coverage
from layoutmath.checkpoint.sharding.shapes import whole_shape
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, starts_of

PER_RANK_STATE = "per-rank state cannot be resharded: give it a layout with --from, or leave it out with --skip"

Wanted = Callable[[str], bool]


class _Shard(NamedTuple):
    """A row of the table, spelled out for the checks."""

    row: int
    spec: ArraySpec
    file: str


class _Shards:
    """The shards of all ranks, sorted by tensor and then by rank. Those of tensor t are the rows from `edges[t]`."""

    def __init__(self, ranks: Mapping[int, Contents], sharding: Sharding, wanted: Wanted) -> None:
        numbers: dict[str | None, int] = {}
        self.stated: dict[str | None, Shape] = {}  # the whole shapes that ranks gave, with the shards' order of dims
        specs = Batches(chain.from_iterable(contents.specs for contents in ranks.values()))
        first_specs = starts_of([len(contents.specs) for contents in ranks.values()])
        tensor_of, keys = [], []
        previous = None
        for (rank, contents), first_spec in zip(ranks.items(), first_specs, strict=False):
            names = _identify(contents, rank, sharding, wanted) if sharding.identifies else contents.names
            if names is not previous:  # as a rule, the ranks of a stage have the very same header
                own, previous = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32), names
                given = zip(names, map(contents.shapes.get, contents.names), strict=True) if contents.shapes else ()
                self.stated |= {name: shape for name, shape in given if shape is not None}
            tensor_of.append(own)
            keys.append(np.empty((len(own), 2), np.int32))
            keys[-1][:, 0], keys[-1][:, 1] = rank, specs.batch_of[contents.spec_of + first_spec]

        tensors = np.concatenate(tensor_of)
        order = np.argsort(tensors, kind="stable")
        self.names, self.specs = list(numbers), specs.keys
        self.edges = starts_of(np.bincount(tensors, minlength=len(numbers)))
        self.keys = np.concatenate(keys)[order]  # each row's rank and spec
        self.table = ShardTable.join([contents.table for contents in ranks.values()]).take(order)

    def ndims(self) -> list[int]:
        """For each tensor, the most that a shard of it has."""
        of_spec = np.array([len(shape) for _, shape in self.specs], np.int8)
        return list(np.maximum.reduceat(of_spec[self.keys[:, 1]], self.edges[:-1]).tolist()) if self.names else []

    def spelled_out(self, start: int, stop: int) -> dict[int, _Shard]:
        found: dict[int, _Shard] = {}
        for row, (rank, spec) in enumerate(self.keys[start:stop].tolist()):
            if rank in found:
                raise LayoutError(f"two tensors of rank {rank} would both be read as this one")
            found[rank] = _Shard(row, self.specs[spec], str(self.table.address(start + row)[0]))
        return found


def assemble(
    path: Path, format: str, ranks: Mapping[int, Contents], sharding: Sharding, wanted: Wanted, partial: bool = False
) -> Checkpoint:
    """With `partial`, ranks and shards may be missing: whoever needs one will say so."""
    for rank, contents in ranks.items():
        for chunk in contents.table.chunks:
            chunk.ranks = (rank,)
        for name in filter(wanted, contents.unreadable):
            raise LayoutError(contents.unreadable[name])
    distinct = {id(contents.names): contents.names for contents in ranks.values()}
    sharding.meet(set().union(*distinct.values()))
    count = sharding.ranks or 1
    if max(ranks) >= count:
        raise LayoutError(f"{path} has rank {max(ranks)}, but {sharding.label} is for {count} ranks")
    checkpoint = Checkpoint(path, format, {}, _values(path, ranks, wanted), sharding.ranks)
    checkpoint._origin.missing_ranks = [rank for rank in range(count) if rank not in ranks]

    shards = _Shards(ranks, sharding, wanted)
    checkpoint.tensors = _tensors(path, shards, sharding, wanted)
    found = {name for name in shards.names if name is not None}
    if not partial:
        check_coverage(checkpoint)
    if partial and checkpoint._origin.missing_ranks:
        sharding.check_partial(ranks.keys())
    else:
        sharding.check_complete(found)
    checkpoint._origin.missing_names = sharding.absent(found, wanted)
    return checkpoint


def _identify(contents: Contents, rank: int, sharding: Sharding, wanted: Wanted) -> Sequence[str | None]:
    """The tensor that each array is a shard of; None for one that is neither known nor wanted."""
    ndims = np.array([len(shape) for _, shape in contents.specs], np.int8)[contents.spec_of].tolist()
    names: list[str | None] = []
    for row, (stored_name, ndim) in enumerate(zip(contents.names, ndims, strict=True)):
        stated = contents.shapes.get(stored_name)
        try:
            names.append(sharding.identify(stored_name, ndim if stated is None else len(stated), rank))
        except LayoutError as error:
            if wanted(stored_name):
                file = contents.table.address(row)[0]
                raise LayoutError(f"{file}: tensor {stored_name!r}: {sharding.label}: {error}") from None
            names.append(None)
    return names


def _values(path: Path, ranks: Mapping[int, Contents], wanted: Wanted) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for rank, contents in ranks.items():
        for name in filter(wanted, contents.values):
            value = contents.values[name]
            if not same_value(values.setdefault(name, value), value):
                raise LayoutError(f"{path}: the value {name!r} is different on rank {rank}; {PER_RANK_STATE}")
    return values


def _tensors(path: Path, shards: _Shards, sharding: Sharding, wanted: Wanted) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    kinds: dict[object, TensorKind] = {}
    with_strays: set[TensorKind] = set()
    keys, width, edges = shards.keys.tobytes(), shards.keys.itemsize * 2, shards.edges.tolist()
    for name, ndim, start, stop in zip(shards.names, shards.ndims(), edges, edges[1:], strict=False):
        if name is None or not wanted(name):
            continue
        try:
            stated = shards.stated.get(name)
            stored_name, placements = sharding.place(name, ndim if stated is None else len(stated))
            if not placements:
                continue
            key = keys[start * width : stop * width], stated, placements
            kind = kinds.get(key)
            if kind is None:
                kind = kinds[key] = _kind(shards.spelled_out(start, stop), stated, placements, sharding)
                if len({row for shard_set in kind.shard_sets for row in shard_set.rows.values()}) < stop - start:
                    with_strays.add(kind)
        except LayoutError as error:
            raise LayoutError(f"{path}: tensor {name!r}: {error}") from None
        tensors[name] = Tensor(name, kind, shards.table, start, stored_name)
    if with_strays:
        names = listing(name for name, tensor in tensors.items() if tensor._kind in with_strays)
        warnings.warn(f"{path}: ignoring {names} on ranks of stages that do not own it", stacklevel=2)
    return tensors


def _on_mesh(shards: Mapping[int, _Shard], mesh: Mesh) -> dict[int, _Shard]:
    """Either may be much the smaller, and only that one is gone through."""
    ranks = sorted(mesh.ranks) if mesh.size < len(shards) else shards
    return {rank: shards[rank] for rank in ranks if rank in shards and rank in mesh}


def _kind(shards: Mapping[int, _Shard], stated: Shape | None, placements: Placements, sharding: Sharding) -> TensorKind:
    if stated is not None:
        for placement in placements:
            check_shape(placement, stated)
        placements = tuple(placement._replace(declared=stated) for placement in placements)
    stages = [(placement, _on_mesh(shards, placement.layout.mesh)) for placement in placements]
    outside = shards.keys() - {rank for _, own in stages for rank in own}
    if outside and (not sharding.stages_stand_alone or len(outside) == len(shards)):
        raise LayoutError(f"rank {min(outside)} has it, but is not in its layout by {sharding.label}")

    fullest, its_shards = max(stages, key=lambda stage: len(stage[1]) / stage[0].layout.mesh.size)
    first = next(iter(its_shards.values()))
    dtype, first_shape = first.spec
    for placement, own in stages:
        for _, (own_dtype, own_shape), file in own.values():
            if own_dtype != dtype or (placement.assumed and own_shape != first_shape):
                advice = f"; {PER_RANK_STATE}" if placement.assumed else ""
                raise LayoutError(
                    f"it is {dtype.name} {first_shape} in {first.file},"
                    f" but {own_dtype.name} {own_shape} in {file}{advice}"
                )

    local_shapes = tuple((rank, shard.spec[1]) for rank, shard in its_shards.items())
    shape = as_shape(whole_shape(fullest, local_shapes), "its whole shape")
    for placement, own in stages:
        transposed = placement.transposed(shape)
        check_shape(placement, transposed)
        for rank, (_, (_, found), file) in own.items():
            if found != (expected := placement.layout.local_shape(transposed, rank)):
                raise LayoutError(
                    f"its shard in {file} has shape {found}, but rank {rank} should hold {expected} of {transposed}"
                )
    rows = (ShardSet(placement, {rank: shard.row for rank, shard in own.items()}) for placement, own in stages)
    return TensorKind(dtype, shape, tuple(rows))
