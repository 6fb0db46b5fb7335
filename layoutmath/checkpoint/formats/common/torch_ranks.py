"""Put together the trees that the ranks of a job each saved with `torch.save`. DTensors say where they belong."""

import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Opaque, Placement, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, array_tensor, as_state
from layoutmath.checkpoint.formats.containers.pickles import Call, attributes
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedDTensor, ArchivedTensor
from layoutmath.checkpoint.parsing import MAX_RANKS, blame, integer, integers
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.dtensors import Sharding, check_told_apart, layout_of
from layoutmath.errors import LayoutError

_COUNTER = re.compile(r"(^|[._])(step|steps|epoch|iteration|iter)$")
_OF_TWO_SAVES = "so the files are of different saves"


class Part(NamedTuple):
    """What one file has under a name."""

    archive: TorchFile
    leaf: Any


class Shard(NamedTuple):
    """The shard that `rank` of a placement holds."""

    rank: int
    archive: TorchFile
    tensor: ArchivedTensor


def merge(
    source: Source,
    format: str,
    archives: Sequence[TorchFile],
    split: Callable[[str, Sequence[Part]], Tensor | None] = lambda name, parts: None,
) -> Checkpoint:
    """`split` may know how a plain tensor is cut. Any other, and each value, must be the same in all that have it."""
    parts: dict[str, list[Part]] = {}
    for archive in archives:
        for name, (keys, leaf) in archive.leaves(archive.tree).items():
            parts.setdefault(name, []).append(Part(archive, leaf))
            source.origin.keys[name] = keys
    found = Checkpoint(source.location.path, format, {})
    owners: dict[object, str] = {}
    for name in filter(source.wanted, parts):
        own, leaf = parts[name], parts[name][0].leaf
        with blame(f"{source.location}: {name!r}"):
            merged = _dtensor(name, own) if isinstance(leaf, ArchivedDTensor) else split(name, own) or _same(name, own)
        if not isinstance(merged, Tensor):
            found.values[name] = merged
            continue
        found.tensors[name] = merged
        record = leaf.local if isinstance(leaf, ArchivedDTensor) else leaf
        has_elements = isinstance(record, ArchivedTensor) and record.span
        if has_elements and (owner := owners.setdefault((own[0].archive, record), name)) != name:
            source.origin.ties[name] = owner
    return found


def _same(name: str, parts: Sequence[Part]) -> Any:
    """A tensor or a value that is not cut. If ranks differ in it, it stops only those who want it."""
    first, *others = parts
    odd = next((other for other in others if not _alike(first, other)), None)
    if odd is None:
        if isinstance(first.leaf, ArchivedTensor):
            return first.archive.tensor(name, first.leaf)
        return array_tensor(name, first.leaf) if isinstance(first.leaf, np.ndarray) else as_state(first.leaf)
    if _COUNTER.search(name):
        raise LayoutError(f"it differs between {first.archive} and {odd.archive}, {_OF_TWO_SAVES}")
    return Opaque(f"different in {first.archive} and {odd.archive}, as is state of each rank or of two saves", True)


def _alike(first: Part, second: Part) -> bool:
    one, two = first.leaf, second.leaf
    if isinstance(one, ArchivedTensor) and isinstance(two, ArchivedTensor):
        same_form = (one.dtype, one.shape) == (two.dtype, two.shape)
        return same_form and first.archive.crc_of(one) == second.archive.crc_of(two)
    if isinstance(one, np.ndarray) or isinstance(two, np.ndarray):
        return type(one) is type(two) and (one.dtype, one.shape, one.tobytes()) == (two.dtype, two.shape, two.tobytes())
    return same_value(as_state(one), as_state(two))


def sharded_tensor(name: str, shape: Shape, placement: Placement, shards: Sequence[Shard]) -> Tensor:
    """Each shard must be there, and have its shape. Replicas must be equal."""
    layout, dtype = placement.layout, shards[0].tensor.dtype
    primaries: dict[int, Shard] = {}
    for shard in shards:
        expected = layout.local_shape(shape, shard.rank)
        if prod(expected) and (shard.tensor.dtype, shard.tensor.shape) != (dtype, expected):
            raise LayoutError(
                f"{shard.archive} has {shard.tensor.dtype.name} {shard.tensor.shape},"
                f" but its shard of {shape} is {dtype.name} {expected}"
            )
        first = primaries.setdefault(layout.copies(shape, shard.rank)[0], shard)
        if first is not shard and 0 not in expected and not _alike(Part(*first[1:]), Part(*shard[1:])):
            raise LayoutError(f"its replicas in {first.archive} and {shard.archive} differ, {_OF_TWO_SAVES}")
    if len(shards) < (count := layout.mesh.size):
        for rank in layout.mesh.ranks:
            if prod(layout.local_shape(shape, rank)) and layout.copies(shape, rank)[0] not in primaries:
                raise LayoutError(f"the file of rank {rank} of its {count} is missing; give the folder with all")
    filled = (shard for shard in primaries.values() if shard.tensor.span)
    return stored_tensor(name, dtype, shape, placement, {rank: file.address(tensor) for rank, file, tensor in filled})


def _dtensor(name: str, parts: Sequence[Part]) -> Tensor | Opaque:
    first = parts[0].leaf
    sizes, shardings = _mesh_shape(first.mesh), _shardings(first.placements)
    if shardings is None:
        return Opaque("a DTensor with a placement other than Shard and Replicate; redistribute it before saving", True)
    if len(sizes) != len(first.placements) or 0 in sizes or prod(sizes) > MAX_RANKS:
        raise LayoutError(f"its mesh of shape {sizes} does not fit its placements")
    shards: list[Shard] = []
    for archive, leaf in parts:
        if not isinstance(leaf, ArchivedDTensor) or (leaf.shape, _mesh_shape(leaf.mesh)) != (first.shape, sizes):
            raise LayoutError(f"{parts[0].archive} and {archive} describe it differently, {_OF_TWO_SAVES}")
        if (place := attributes(leaf.mesh).get("_coordinate_on_dim")) is None:  # a rank outside its mesh
            continue
        coordinates = integers(place, "its rank's coordinates")
        if len(coordinates) != len(sizes) or any(at >= size for at, size in zip(coordinates, sizes, strict=True)):
            raise LayoutError(f"{archive} has the coordinates {coordinates} in a mesh of shape {sizes}")
        shards.append(Shard(int(np.ravel_multi_index(coordinates, sizes)), archive, leaf.local))
    if not shards:
        raise LayoutError("no file is of a rank in its mesh")
    mesh = Mesh({f"dim{axis}": size for axis, size in enumerate(sizes)})
    if len(shardings) > 2:
        check_told_apart(mesh, shardings, first.shape)
    placement = Placement(layout_of(mesh, shardings, None)) if shardings else WHOLE
    return sharded_tensor(name, first.shape, placement, shards if shardings else [s._replace(rank=0) for s in shards])


def _mesh_shape(mesh: Call) -> Shape:
    """Older releases keep a tensor of the ranks, and newer ones the shape and strides of each of its dims."""
    fields = attributes(mesh)
    if isinstance(ranks := fields.get("mesh"), ArchivedTensor):
        return ranks.shape
    layout = attributes(fields.get("_layout"))
    match layout.get("axes"), layout.get("shape"):
        case tuple(axes), _:
            dims = [attributes(axis).get("shape") for axis in axes]
        case _, tuple(shape):
            dims = [dim if isinstance(dim, tuple) else (dim,) for dim in shape]
        case _, shape:
            dims = [(shape,)]
    return tuple(prod(integers(dim, "the shape of its mesh")) for dim in dims)


def _shardings(placements: Sequence[Call]) -> tuple[Sharding, ...] | None:
    found = []
    for axis, placement in enumerate(placements):
        kind, fields = placement.name.rpartition(".")[2], attributes(placement)
        if kind in ("Shard", "_StridedShard"):
            factor = integer(fields.get("split_factor", 1), "its split factor", 1, MAX_RANKS)
            found.append((axis, integer(fields.get("dim"), "the dim of its Shard", 0, 63), factor))
        elif kind != "Replicate":
            return None
    return tuple(found)
