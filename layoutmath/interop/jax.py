"""JAX's `NamedSharding` as a layout, and back.

A device's rank is its place among all devices of its platform, by ascending id. In one process that is its id. With
several processes ids may have gaps, and ranks do not.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, SingleDeviceSharding

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.partial_values import split_reduction
from layoutmath.errors import LayoutError
from layoutmath.interop.plain import check_same, is_plain, plain_cuts

__all__ = ["from_layout", "to_layout", "to_terms"]


def to_layout(x: Any) -> Layout:
    """The layout of a `NamedSharding` or of an array that has one. Like JAX, it takes only shapes that divide.

    Its `unreduced` axes hold partial sums.

    >>> import jax
    >>> from layoutmath.interop.jax import to_layout
    >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("tp",))
    >>> to_layout(jax.NamedSharding(mesh, jax.P(None, "tp")))
    Layout(Mesh({'tp': 1}), (None, 'tp'))
    """
    sharding = getattr(x, "sharding", x)
    if isinstance(sharding, SingleDeviceSharding):
        return Layout(Mesh({}, ranks=_ranks_of(list(sharding.device_set))))
    if not isinstance(sharding, NamedSharding):
        given = type(x).__name__ + ("" if sharding is x else f" with the sharding {sharding!r:.80}")
        raise TypeError(f"x must be a NamedSharding or an array that has one, not {given}")
    if isinstance(sharding.mesh, AbstractMesh):
        raise LayoutError("the sharding's mesh is abstract, so it has no devices to be ranks; use a jax.sharding.Mesh")
    if getattr(sharding, "_logical_device_ids", None) is not None:
        raise LayoutError("the sharding reorders its mesh's devices by logical ids; put that order in the mesh instead")
    spec = sharding.spec
    dims = list(getattr(spec, "partitions", spec))
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in dims):
        raise LayoutError(f"{spec} leaves a dim to the compiler; take the sharding of the resulting array instead")
    mesh = _read_mesh(sharding.mesh)
    unreduced = tuple(axis for axis in mesh.axes if axis in getattr(spec, "unreduced", ()))
    return Layout(mesh, dims, partial=unreduced)


def to_terms(x: Any) -> tuple[Layout, dict[str, Any]]:
    """As `to_layout`, but with `unreduced` apart: a layout of copies, and the options that make `reshard` reduce it.

    >>> import jax
    >>> from layoutmath.interop.jax import to_terms
    >>> mesh = jax.make_mesh((1,), ("dp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:1])
    >>> to_terms(jax.NamedSharding(mesh, jax.P(unreduced={"dp"})))
    (Layout(Mesh({'dp': 1})), {'reduce': 'sum', 'over': ('dp',)})
    """
    return split_reduction(to_layout(x))


def _ranks_of(devices: Sequence[Any]) -> list[int]:
    if not devices:
        return []
    all_ids = sorted(device.id for device in devices[0].client.devices())
    rank_by_id = {number: rank for rank, number in enumerate(all_ids)}
    return [rank_by_id[device.id] for device in devices]


def _read_mesh(mesh: Any) -> Mesh:
    return Mesh(dict(mesh.shape), ranks=_ranks_of(list(mesh.devices.flat)))


def from_layout(
    layout: Layout, *, shape: Sequence[int] | None = None, devices: Sequence[Any] | None = None, mesh: Any = None
) -> Any:
    """The `NamedSharding` that puts the same elements on each device, for every shape that JAX accepts.

    shape: also take cuts that JAX lacks, where they come to plain ones for this shape.
    devices: where to find each rank; `jax.devices()` by default.
    mesh: a `jax.sharding.Mesh` with the layout's axes and ranks. JAX combines only arrays whose meshes have the same
        axis types, which a layout does not record, so pass the mesh of your other arrays. By default a new one is
        made, whose axes are `Auto`, or `Explicit` for partial values.

    >>> import layoutmath as lm
    >>> from layoutmath.interop.jax import from_layout
    >>> tuple(from_layout(lm.Layout(lm.Mesh({"dp": 1, "tp": 1}), (("tp", "dp"), None))).spec)
    (('tp', 'dp'),)
    """
    dims = [tuple(cut.axes[0] for cut in cuts) for cuts in plain_cuts(layout, shape, "JAX", is_plain)]
    if shape is not None:
        check_same(layout, Layout(layout.mesh, dims), shape, "JAX")
    if any(op != "sum" for op in layout.partial.values()):
        raise LayoutError(f"JAX's unreduced values are sums, but the layout has {layout.partial}; reduce them first")
    if mesh is None:
        mesh = _mesh_for(layout, devices)
    elif not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    elif _read_mesh(mesh) != layout.mesh:
        raise LayoutError(f"mesh is {_read_mesh(mesh)}, but the layout is on {layout.mesh}; leave mesh= out")
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    if automatic := [axis for axis in layout.partial if types[axis] != AxisType.Explicit]:
        raise LayoutError(f"JAX has partial values only along Explicit axes, and {automatic[0]!r} of mesh is not one")
    unreduced = {"unreduced": set(layout.partial)} if layout.partial else {}
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in dims), **unreduced))


def _mesh_for(layout: Layout, devices: Sequence[Any] | None) -> Any:
    devices = list(jax.devices() if devices is None else devices)
    by_rank = dict(zip(_ranks_of(devices), devices, strict=True))
    if (absent := next((rank for rank in layout.mesh.ranks if rank not in by_rank), None)) is not None:
        raise LayoutError(f"the layout has rank {absent}, but no device has; their ranks are {list(by_rank)!r:.120}")
    axes = layout.mesh.axes
    grid = np.array([by_rank[rank] for rank in layout.mesh.ranks], object).reshape(tuple(axes.values()))
    kind = AxisType.Explicit if layout.partial else AxisType.Auto
    return jax.sharding.Mesh(grid, tuple(axes), axis_types=(kind,) * len(axes))
