"""A DTensor's placements as a layout, and its local tensor as a shard. Whoever has one has imported torch.

`_StridedShard(dim, split_factor=f)` has two meanings. Literally, it cuts `f` sections separately: `Cut(parts=f)`.
To FSDP2 it says that later mesh dims, whose sizes multiply to `f`, cut first. The two differ on uneven lengths. With
two cuts of a dim, some rank's shape then differs too, by which a move finds out. With more, none need.

A `DeviceMesh` whose ranks do not ascend has two meanings as well: torch's helpers go by a rank's place in the mesh, and
its collectives by that in a process group, which is sorted. Nothing tells those apart.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Strided: TypeAlias = Literal["fsdp", "literal"] | None
Sharding: TypeAlias = tuple[int, int, int]  # a mesh dim, the tensor dim that it cuts, and its split factor
PartialOps: TypeAlias = tuple[tuple[str, str], ...]  # each axis that holds partial values, with its op

OPS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}
_DEPEND = "depend on who made it; pass strided='fsdp' for a tensor from fully_shard, else strided='literal'"

# By id and not by value, because equal slices of one DeviceMesh have different ranks in different processes.
_meshes: dict[int, Mesh] = {}


def is_dtensor(value: Any) -> bool:
    return isinstance(value, _dtensor_type())


def any_dtensor(values: Iterable[Any]) -> bool:
    return any(issubclass(kind, _dtensor_type()) for kind in set(map(type, values)))


def _dtensor_type() -> Any:
    """No type at all, unless torch has been imported."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_elsewhere(value: Any) -> bool:
    """Whether this is the empty DTensor that torch gives the ranks outside its mesh."""
    return is_dtensor(value) and value.device_mesh.get_coordinate() is None


def is_strided(x: Any) -> bool:
    return _placement_types()._StridedShard in map(type, x.placements)


def _placement_types() -> Any:
    return sys.modules["torch.distributed.tensor.placement_types"]


def local_shard(value: Any, layout: Layout, shape: Sequence[int], rank: int, name: str) -> Any:
    """The local tensor of a DTensor, if that is what `layout` gives `rank`. Anything else is returned as it is.

    `rank` is this process's in `layout`. It need not be the one that torch has for it.
    """
    if not is_dtensor(value):
        return value
    if value.shape != tuple(shape):
        raise LayoutError(f"{name} is a DTensor of shape {tuple(value.shape)}, but the shape is {tuple(shape)}")
    torch_rank = value.device_mesh.get_rank()
    for strided in ("fsdp", "literal"):  # by passing `layout`, the caller has chosen
        own = read_dtensor(value, strided)
        if own.partial != layout.partial:
            raise LayoutError(
                f"{name} is a DTensor in {value.placements}, but its layout has the partial values {layout.partial};"
                " take the layout from to_layout(), since a Partial holds no copies"
            )
        identical = own == layout and rank == torch_rank
        comparable = layout.flat is None and not layout._halos and torch_rank in own.mesh
        if identical or (comparable and own.runs(shape, torch_rank) == layout.runs(shape, rank)):
            if fault := misfit(value, own):
                raise LayoutError(f"{name}: {fault}")
            return value._local_tensor
    raise LayoutError(f"{name} is a DTensor in {value.placements} on {own.mesh}, so it lacks its shard of {layout}")


def check_strided(strided: Any) -> None:
    if strided not in (None, "fsdp", "literal"):
        raise LayoutError(f"strided is {strided!r:.80}, but must be 'fsdp', 'literal' or None")


def read_dtensor(x: Any, strided: Strided) -> Layout:
    """The layout that a DTensor's placements give, which is the same on all ranks. Its shard is not looked at."""
    check_strided(strided)
    spec = x._spec
    mesh = read_mesh(spec.mesh)
    shardings, partial = read_placements(mesh, spec.placements)
    check_ascending(mesh, shardings)
    if len(shardings) > 1 and not getattr(spec, "use_strided_shard_as_shard_order", True):
        strided = "literal"  # as after a view, or with an explicit order
        order = [axis for entry in spec.shard_order or () for axis in entry.mesh_dims]
        if sorted(order) == [axis for axis, _, _ in shardings]:
            shardings = tuple(sorted(shardings, key=lambda sharding: order.index(sharding[0])))
    if strided is None and len(shardings) > 2:
        check_told_apart(mesh, shardings, spec.shape)
    return layout_of(mesh, shardings, strided, partial)


def checked_layout(x: Any, strided: Strided) -> Layout:
    """The layout of a DTensor, with its partial values. It raises on a rank whose shard does not fit."""
    layout = read_dtensor(x, strided)
    if fault := misfit(x, layout):
        raise LayoutError(fault)
    return layout


def misfit(x: Any, layout: Layout) -> str | None:
    """What is wrong, if this rank's shard of a DTensor has another shape than `layout` gives it."""
    rank, found = x.device_mesh.get_rank(), tuple(x._local_tensor.shape)
    if rank not in layout.mesh or found == (expected := layout.local_shape(x.shape, rank)):
        return None
    way_out = (
        "On uneven sizes pass strided='literal' for a tensor from distribute_tensor, and 'fsdp' for fully_shard's"
        if is_strided(x)
        else "Give DTensor.from_local the whole tensor's shape=, and shards as torch.chunk cuts them"
    )
    return f"rank {rank} has a shard of shape {found}, but {x.placements} gives it {expected}. {way_out}"


@lru_cache(maxsize=64)
def _unsorted_axes(mesh: Mesh) -> list[int]:
    ranks = np.reshape(mesh.ranks, tuple(mesh.axes.values()))
    return [axis for axis in range(ranks.ndim) if (np.diff(ranks, axis=axis) < 0).any()]


def check_ascending(mesh: Mesh, shardings: tuple[Sharding, ...]) -> None:
    for axis in _unsorted_axes(mesh):
        if any(axis == sharded for sharded, _, _ in shardings):
            raise LayoutError(
                f"the ranks of {mesh!r:.120} do not ascend along {list(mesh.axes)[axis]!r}, so it is not defined where"
                " a DTensor's shards lie: torch's checkpoints go by the mesh's order, but its collectives by the ranks'"
                " numbers. Sort the mesh, or move plain tensors with a Layout in the order that you mean"
            )


@lru_cache(maxsize=256)
def check_told_apart(mesh: Mesh, shardings: tuple[Sharding, ...], shape: tuple[int, ...]) -> None:
    """Refuse a shape for which the two meanings give every rank the same shape, but not the same elements."""
    fsdp, literal = (layout_of(mesh, shardings, strided) for strided in (None, "literal"))
    if fsdp == literal or max(map(len, fsdp.dims)) < 3:
        return
    alike = all(fsdp.local_shape(shape, rank) == literal.local_shape(shape, rank) for rank in mesh.ranks)
    if alike and any(fsdp.runs(shape, rank) != literal.runs(shape, rank) for rank in mesh.ranks):
        raise LayoutError(f"for shape {tuple(shape)}, the elements of a _StridedShard {_DEPEND}")


def read_mesh(device_mesh: Any) -> Mesh:
    mesh = _meshes.get(id(device_mesh))
    if mesh is None:
        ranks = device_mesh.mesh
        names = device_mesh.mesh_dim_names or [f"dim{axis}" for axis in range(ranks.ndim)]
        mesh = _meshes[id(device_mesh)] = Mesh(dict(zip(names, ranks.shape, strict=True)), ranks=ranks.numpy().ravel())
        weakref.finalize(device_mesh, _meshes.pop, id(device_mesh), None)
    return mesh


def read_placements(mesh: Mesh, placements: Sequence[Any]) -> tuple[tuple[Sharding, ...], PartialOps]:
    axes, types = mesh.axes, _placement_types()
    if len(placements) != len(axes):
        raise LayoutError(f"placements is {placements}, but must have one entry for each mesh dim of {axes}")
    shardings, ops = [], {}
    for axis, (name, placement) in enumerate(zip(axes, placements, strict=True)):
        kind = type(placement)  # exactly: a subclass stores its shards in a way of its own
        if kind is types.Shard:
            shardings.append((axis, placement.dim, 1))
        elif kind is types._StridedShard:
            shardings.append((axis, placement.dim, int(placement.split_factor)))
        elif kind is types.Partial and placement.reduce_op in OPS:
            ops[name] = OPS[placement.reduce_op]
        elif not isinstance(placement, types.Placement):
            raise TypeError(f"placements must hold placements, not {kind.__name__} {placement!r:.80}")
        elif kind is not types.Replicate:
            raise LayoutError(f"no layout or reduction means {placement!r}; redistribute the tensor in torch first")
    if len(set(ops.values())) > 1:
        raise LayoutError(f"placements is {placements}, but a tensor is reduced by one op only")
    return tuple(shardings), tuple(ops.items())


@lru_cache(maxsize=256)  # a model has few layouts, and those that are one object are the quickest to compare
def layout_of(mesh: Mesh, shardings: tuple[Sharding, ...], strided: Strided, partial: PartialOps = ()) -> Layout:
    names, sizes = list(mesh.axes), list(mesh.axes.values())
    dims: list[list[tuple[int, int]]] = []  # for each tensor dim, its mesh dims in cutting order with their parts
    reordered = set()
    for axis, dim, factor in reversed(shardings):
        if dim < 0:
            raise LayoutError(f"a placement has dim {dim}, but without a tensor dims must count from 0")
        dims += [[] for _ in range(dim + 1 - len(dims))]
        later = dims[dim]
        place = 0 if strided == "literal" else _count_making(factor, [sizes[other] for other, _ in later])
        later.insert(place, (axis, 1 if place else factor))
        if place:
            reordered.add(dim)
    if strided is None and (unclear := [dim for dim in reordered if any(parts > 1 for _, parts in dims[dim])]):
        raise LayoutError(
            f"dim {unclear[0]} has a _StridedShard that may give an order of cuts and one that cannot, so its elements"
            f" {_DEPEND}"
        )
    cuts = [
        [Cut(names[axis], uneven="ceil", parts=parts if parts != 1 else None) for axis, parts in dim] for dim in dims
    ]
    return Layout(mesh, cuts, partial=dict(partial))


def _count_making(factor: int, sizes: list[int]) -> int:
    """How many of the first `sizes` multiply to `factor`, or 0."""
    return next((count for count in range(len(sizes) + 1) if prod(sizes[:count]) == factor), 0)
