"""DTensors as layouts and back. `layoutmath.distributed.dtensors` reads the placements."""

import warnings
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Partial, Replicate, Shard, _StridedShard

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.dtensors import (
    OPS,
    Sharding,
    Strided,
    check_ascending,
    check_strided,
    is_strided,
    layout_of,
    misfit,
    read_dtensor,
    read_mesh,
    read_placements,
)
from layoutmath.distributed.partial_values import split_reduction
from layoutmath.errors import LayoutError
from layoutmath.interop.plain import check_same, equal_parts, plain_cuts

_TORCH_OPS = {ours: theirs for theirs, ours in OPS.items()}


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
    if isinstance(x, DTensor) and placements is None:
        layout = read_dtensor(x, strided)
        # To raise on these ranks alone would leave the others waiting in their next collective.
        if is_strided(x) and (fault := misfit(x, layout)):
            warnings.warn(fault, stacklevel=2)
        return layout
    check_strided(strided)
    if not isinstance(x, DeviceMesh) or not isinstance(placements, list | tuple):
        given = type(x).__name__ + ("" if placements is None else f" and {type(placements).__name__}")
        raise TypeError(f"pass a DTensor, or a DeviceMesh and a list of placements, not {given}")
    mesh = read_mesh(x)
    shardings, partial = read_placements(mesh, placements)
    return layout_of(mesh, shardings, strided, partial)


def to_terms(
    x: Any, placements: Sequence[Any] | None = None, *, strided: Strided = None
) -> tuple[Layout, dict[str, Any]]:
    """As `to_layout`, but with `Partial` apart: a layout of copies, and the options that make `reshard` reduce it.

    >>> import torch.distributed as dist
    >>> from torch.distributed.tensor import Partial, init_device_mesh
    >>> from layoutmath.interop.torch import to_terms
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> to_terms(init_device_mesh("cpu", (1,), mesh_dim_names=("dp",)), [Partial("avg")])
    (Layout(Mesh({'dp': 1})), {'reduce': 'mean', 'over': ('dp',)})
    >>> dist.destroy_process_group()
    """
    return split_reduction(to_layout(x, placements, strided=strided))


def read_target(device_mesh: Any, placements: Any, ndim: int, strided: Strided) -> tuple[Layout, list[Any]]:
    """The layout for a new DTensor of `ndim` dims, and its placements with dims counted from 0."""
    if not isinstance(device_mesh, DeviceMesh) or not isinstance(placements, list | tuple):
        given = f"{type(device_mesh).__name__} and {type(placements).__name__}"
        raise TypeError(f"mesh and placements must be a DeviceMesh and a list of placements, not {given}")
    placements = [Shard(p.dim + ndim) if type(p) is Shard and -ndim <= p.dim < 0 else p for p in placements]
    mesh = read_mesh(device_mesh)
    shardings, partial = read_placements(mesh, placements)
    check_ascending(mesh, shardings)
    return layout_of(mesh, shardings, strided, partial), placements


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
    check_ascending(layout.mesh, shardings)
    try:
        nearest = layout_of(layout.mesh, shardings, None)
    except LayoutError:
        raise LayoutError(f"DTensor cannot say both an order of cuts and parts on one dim, as {layout} has") from None
    if shape is not None:
        check_same(layout, nearest, shape, "DTensor")
    elif _dividing(layout.mesh, nearest.dims) != _dividing(layout.mesh, dims):
        raise LayoutError(f"DTensor would read the parts in {layout} as an order of cuts; pass shape= if it divides")

    sizes = tuple(layout.mesh.axes.values()) or (1,)  # a DeviceMesh has at least one dim
    placements = [Replicate() for _ in sizes]
    for axis, name in enumerate(layout.mesh.axes):
        if name in layout.partial:
            placements[axis] = Partial(_TORCH_OPS[layout.partial[name]])
    for axis, dim, factor in shardings:
        placements[axis] = Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)
    if mesh is None:
        ranks = torch.tensor(layout.mesh.ranks, device="cpu").reshape(sizes)
        mesh = DeviceMesh(device_type, ranks, mesh_dim_names=tuple(layout.mesh.axes) or None)
    elif not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    elif (tuple(mesh.shape), read_mesh(mesh).ranks) != (sizes, layout.mesh.ranks):
        raise LayoutError(f"mesh is {read_mesh(mesh)}, but the layout is on {layout.mesh}; leave mesh= out")
    return mesh, tuple(placements)


def _is_exact(cut: Cut) -> bool:
    if not set(cut._options) <= {"uneven", "parts"} or (isinstance(cut.parts, tuple) and not equal_parts(cut)):
        return False
    return cut.uneven == "error" or (cut.uneven == "ceil" and len(cut.axes) == 1)


def _shardings_of(mesh: Mesh, dims: list[list[Cut]]) -> tuple[Sharding, ...]:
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
