"""Placements as cuts, and back.

`_StridedShard(dim, split_factor=f)` has two meanings. Literally, it cuts `f` sections separately: `Cut(parts=f)`.
To FSDP2 it says that later mesh dims, whose sizes multiply to `f`, cut first. The two differ on uneven lengths. With
two cuts of a dim, some rank's shape then differs too, by which a move finds out. With more, none need.

A `DeviceMesh` whose ranks do not ascend has two meanings as well: torch's helpers go by a rank's place in the mesh, and
its collectives by that in a process group, which is sorted. Nothing tells those apart.
"""

import warnings
import weakref
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard, _StridedShard

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.interop.plain import check_same, equal_parts, plain_cuts

Strided: TypeAlias = Literal["fsdp", "literal"] | None
_Sharding: TypeAlias = tuple[int, int, int]  # a mesh dim, the tensor dim that it cuts, and its split factor

_OPS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}
_DEPEND = "depend on who made it; pass strided='fsdp' for a tensor from fully_shard, else strided='literal'"

# By id and not by value, because equal slices of one DeviceMesh have different ranks in different processes.
_meshes: dict[int, Mesh] = {}


def to_layout(x: Any, placements: Sequence[Any] | None = None, *, strided: Strided = None) -> Layout:
    """The layout of a DTensor, or of a `DeviceMesh` with `placements`. Unnamed mesh dims become "dim0", "dim1", ...

    strided: what a `_StridedShard` means. By default it is "fsdp", the order of cuts that `fully_shard` really uses,
        wherever torch itself reads it so. Pass "literal" for a tensor made by `distribute_tensor`. A rank whose shard
        has the other meaning's shape warns, and any call that moves the shards then raises on all ranks.

    >>> import torch.distributed as dist
    >>> from torch.distributed.tensor import Shard, init_device_mesh
    >>> from layoutmath.interop.torch import to_layout
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> to_layout(init_device_mesh("cpu", (1,), mesh_dim_names=("tp",)), [Shard(1)])
    Layout(Mesh({'tp': 1}), (None, Cut('tp', uneven='ceil')))
    >>> dist.destroy_process_group()
    """
    layout, reduction = to_terms(x, placements, strided=strided)
    if reduction:
        raise LayoutError(
            f"the placement on {reduction['over']} is Partial, so the shards are terms of a {reduction['reduce']} and"
            " not copies; use to_terms(), which also gives the reduce= and over= for reshard"
        )
    return layout


def to_terms(
    x: Any, placements: Sequence[Any] | None = None, *, strided: Strided = None
) -> tuple[Layout, dict[str, Any]]:
    """As `to_layout`, where placements may be `Partial`: the layout, and the options that make `reshard` reduce it.

    >>> import torch.distributed as dist
    >>> from torch.distributed.tensor import Partial, init_device_mesh
    >>> from layoutmath.interop.torch import to_terms
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> to_terms(init_device_mesh("cpu", (1,), mesh_dim_names=("dp",)), [Partial("avg")])
    (Layout(Mesh({'dp': 1})), {'reduce': 'mean', 'over': ('dp',)})
    >>> dist.destroy_process_group()
    """
    if isinstance(x, DTensor) and placements is None:
        layout, reduction = read_dtensor(x, strided)
        # To raise on these ranks alone would leave the others waiting in their next collective.
        if _StridedShard in map(type, x.placements) and (fault := misfit(x, layout)):
            warnings.warn(fault, stacklevel=2)
        return layout, reduction
    _check_strided(strided)
    if not isinstance(x, DeviceMesh) or not isinstance(placements, list | tuple):
        given = type(x).__name__ + ("" if placements is None else f" and {type(placements).__name__}")
        raise TypeError(f"pass a DTensor, or a DeviceMesh and a list of placements, not {given}")
    mesh = _read_mesh(x)
    shardings, reduction = _read_placements(mesh, placements)
    return _layout_of(mesh, shardings, strided), reduction


def _check_strided(strided: Any) -> None:
    if strided not in (None, "fsdp", "literal"):
        raise LayoutError(f"strided is {strided!r:.80}, but must be 'fsdp', 'literal' or None")


def read_dtensor(x: Any, strided: Strided) -> tuple[Layout, dict[str, Any]]:
    """`to_terms` from the label alone, which is the same on all ranks."""
    _check_strided(strided)
    spec = x._spec
    mesh = _read_mesh(spec.mesh)
    shardings, reduction = _read_placements(mesh, spec.placements)
    _check_ascending(mesh, shardings)
    if len(shardings) > 1 and not getattr(spec, "use_strided_shard_as_shard_order", True):
        strided = "literal"  # as after a view, or with an explicit order
        order = [axis for entry in spec.shard_order or () for axis in entry.mesh_dims]
        if sorted(order) == [axis for axis, _, _ in shardings]:
            shardings = tuple(sorted(shardings, key=lambda sharding: order.index(sharding[0])))
    if strided is None and len(shardings) > 2:
        _check_told_apart(mesh, shardings, spec.shape)
    return _layout_of(mesh, shardings, strided), reduction


def read_target(device_mesh: Any, placements: Any, ndim: int, strided: Strided) -> tuple[Layout, list[Any]]:
    """The layout for a new DTensor of `ndim` dims, and its placements with dims counted from 0."""
    if not isinstance(device_mesh, DeviceMesh) or not isinstance(placements, list | tuple):
        given = f"{type(device_mesh).__name__} and {type(placements).__name__}"
        raise TypeError(f"mesh and placements must be a DeviceMesh and a list of placements, not {given}")
    placements = [Shard(p.dim + ndim) if type(p) is Shard and -ndim <= p.dim < 0 else p for p in placements]
    mesh = _read_mesh(device_mesh)
    shardings, reduction = _read_placements(mesh, placements)
    if reduction:
        raise LayoutError(f"placements is {placements}, but a result cannot be Partial; use Replicate()")
    _check_ascending(mesh, shardings)
    return _layout_of(mesh, shardings, strided), placements


def misfit(x: Any, layout: Layout) -> str | None:
    """What is wrong, if this rank's shard of a DTensor has another shape than `layout` gives it."""
    rank, found = x.device_mesh.get_rank(), tuple(x._local_tensor.shape)
    if rank not in layout.mesh or found == (expected := layout.local_shape(x.shape, rank)):
        return None
    way_out = (
        "On uneven sizes pass strided='literal' for a tensor from distribute_tensor, and 'fsdp' for fully_shard's"
        if _StridedShard in map(type, x.placements)
        else "Give DTensor.from_local the whole tensor's shape=, and shards as torch.chunk cuts them"
    )
    return f"rank {rank} has a shard of shape {found}, but {x.placements} gives it {expected}. {way_out}"


@lru_cache(maxsize=64)
def _unsorted_axes(mesh: Mesh) -> list[int]:
    ranks = np.reshape(mesh.ranks, tuple(mesh.axes.values()))
    return [axis for axis in range(ranks.ndim) if (np.diff(ranks, axis=axis) < 0).any()]


def _check_ascending(mesh: Mesh, shardings: tuple[_Sharding, ...]) -> None:
    for axis in _unsorted_axes(mesh):
        if any(axis == sharded for sharded, _, _ in shardings):
            raise LayoutError(
                f"the ranks of {mesh!r:.120} do not ascend along {list(mesh.axes)[axis]!r}, so it is not defined where"
                " a DTensor's shards lie: torch's checkpoints go by the mesh's order, but its collectives by the ranks'"
                " numbers. Sort the mesh, or move plain tensors with a Layout in the order that you mean"
            )


@lru_cache(maxsize=256)
def _check_told_apart(mesh: Mesh, shardings: tuple[_Sharding, ...], shape: tuple[int, ...]) -> None:
    """Refuse a shape for which the two meanings give every rank the same shape, but not the same elements."""
    fsdp, literal = (_layout_of(mesh, shardings, strided) for strided in (None, "literal"))
    if fsdp == literal or max(map(len, fsdp.dims)) < 3:
        return
    alike = all(fsdp.local_shape(shape, rank) == literal.local_shape(shape, rank) for rank in mesh.ranks)
    if alike and any(fsdp.runs(shape, rank) != literal.runs(shape, rank) for rank in mesh.ranks):
        raise LayoutError(f"for shape {tuple(shape)}, the elements of a _StridedShard {_DEPEND}")


def _read_mesh(device_mesh: Any) -> Mesh:
    mesh = _meshes.get(id(device_mesh))
    if mesh is None:
        ranks = device_mesh.mesh
        names = device_mesh.mesh_dim_names or [f"dim{axis}" for axis in range(ranks.ndim)]
        mesh = _meshes[id(device_mesh)] = Mesh(dict(zip(names, ranks.shape, strict=True)), ranks=ranks.numpy().ravel())
        weakref.finalize(device_mesh, _meshes.pop, id(device_mesh), None)
    return mesh


def _read_placements(mesh: Mesh, placements: Sequence[Any]) -> tuple[tuple[_Sharding, ...], dict[str, Any]]:
    axes = mesh.axes
    if len(placements) != len(axes):
        raise LayoutError(f"placements is {placements}, but must have one entry for each mesh dim of {axes}")
    shardings, terms = [], {}
    for axis, (name, placement) in enumerate(zip(axes, placements, strict=True)):
        kind = type(placement)  # exactly: a subclass stores its shards in a way of its own
        if kind is Shard:
            shardings.append((axis, placement.dim, 1))
        elif kind is _StridedShard:
            shardings.append((axis, placement.dim, int(placement.split_factor)))
        elif kind is Partial and placement.reduce_op in _OPS:
            terms[name] = _OPS[placement.reduce_op]
        elif not isinstance(placement, Placement):
            raise TypeError(f"placements must hold placements, not {kind.__name__} {placement!r:.80}")
        elif kind is not Replicate:
            raise LayoutError(f"no layout or reduction means {placement!r}; redistribute the tensor in torch first")
    if not terms:
        return tuple(shardings), {}
    op, *others = set(terms.values())
    if others:
        raise LayoutError(f"placements is {placements}, but a tensor is reduced by one op only")
    return tuple(shardings), {"reduce": op, "over": tuple(terms)}


@lru_cache(maxsize=256)  # a model has few layouts, and those that are one object are the quickest to compare
def _layout_of(mesh: Mesh, shardings: tuple[_Sharding, ...], strided: Strided) -> Layout:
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
    return Layout(mesh, cuts)


def _count_making(factor: int, sizes: list[int]) -> int:
    """How many of the first `sizes` multiply to `factor`, or 0."""
    return next((count for count in range(len(sizes) + 1) if prod(sizes[:count]) == factor), 0)


def from_layout(
    layout: Layout, *, shape: Sequence[int] | None = None, mesh: Any = None, device_type: str = "cpu"
) -> tuple[Any, tuple[Any, ...]]:
    """The `DeviceMesh` and the placements that `to_layout` reads as this layout. Other orders are written as by FSDP2.

    shape: also take cuts that torch lacks, where they come to plain ones for this shape.
    mesh: a `DeviceMesh` with the layout's ranks. Without one, a mesh of `device_type` is made, which creates process
        groups, so all ranks of the job must call.

    >>> import layoutmath as lm, torch.distributed as dist
    >>> from layoutmath.interop.torch import from_layout
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> from_layout(lm.Layout(lm.Mesh({"dp": 1, "tp": 1}), (None, "tp")))[1]
    (Replicate(), Shard(dim=1))
    >>> dist.destroy_process_group()
    """
    dims = plain_cuts(layout, shape, "DTensor", _is_exact)
    shardings = _shardings_of(layout.mesh, dims)
    _check_ascending(layout.mesh, shardings)
    try:
        nearest = _layout_of(layout.mesh, shardings, None)
    except LayoutError:
        raise LayoutError(f"DTensor cannot say both an order of cuts and parts on one dim, as {layout} has") from None
    if shape is not None:
        check_same(layout, nearest, shape, "DTensor")
    elif _dividing(layout.mesh, nearest.dims) != _dividing(layout.mesh, dims):
        raise LayoutError(f"DTensor would read the parts in {layout} as an order of cuts; pass shape= if it divides")

    sizes = tuple(layout.mesh.axes.values()) or (1,)  # a DeviceMesh has at least one dim
    placements = [Replicate() for _ in sizes]
    for axis, dim, factor in shardings:
        placements[axis] = Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)
    if mesh is None:
        ranks = torch.tensor(layout.mesh.ranks, device="cpu").reshape(sizes)
        mesh = DeviceMesh(device_type, ranks, mesh_dim_names=tuple(layout.mesh.axes) or None)
    elif not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    elif (tuple(mesh.shape), _read_mesh(mesh).ranks) != (sizes, layout.mesh.ranks):
        raise LayoutError(f"mesh is {_read_mesh(mesh)}, but the layout is on {layout.mesh}; leave mesh= out")
    return mesh, tuple(placements)


def _is_exact(cut: Cut) -> bool:
    if not set(cut._options) <= {"uneven", "parts"} or (isinstance(cut.parts, tuple) and not equal_parts(cut)):
        return False
    return cut.uneven == "error" or (cut.uneven == "ceil" and len(cut.axes) == 1)


def _shardings_of(mesh: Mesh, dims: list[list[Cut]]) -> tuple[_Sharding, ...]:
    """A cut's split factor is its parts, times the size of each later mesh dim that cuts before it."""
    names, sizes = list(mesh.axes), list(mesh.axes.values())
    shardings = []
    for dim, cuts in enumerate(dims):
        order = [names.index(cut.axes[0]) for cut in cuts]
        for place, (axis, cut) in enumerate(zip(order, cuts, strict=True)):
            overtaken = prod(sizes[other] for other in order[:place] if other > axis)
            shardings.append((axis, dim, overtaken * (equal_parts(cut) or 1) if sizes[axis] > 1 else 1))
    return tuple(sorted(shardings))


def _dividing(mesh: Mesh, dims: Sequence[Sequence[Any]]) -> list[tuple[int, tuple[str, ...], Any]]:
    """The cuts that make more than one piece, in order."""
    return [(dim, cut.axes, cut.parts) for dim, cuts in enumerate(dims) for cut in cuts if mesh.axes[cut.axes[0]] > 1]
