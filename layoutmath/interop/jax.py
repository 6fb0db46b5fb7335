"""JAX's `NamedSharding` as a layout, and back. Ranks are device ids."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.interop.plain import check_same, plain_cuts

__all__ = ["from_layout", "to_layout", "to_terms"]


def to_layout(x: Any) -> Layout:
    """The layout of a `NamedSharding` or of an array that has one. Like JAX, it takes only shapes that divide.

    >>> import jax
    >>> from layoutmath.interop.jax import to_layout
    >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("tp",))
    >>> to_layout(jax.NamedSharding(mesh, jax.P(None, "tp")))
    Layout(Mesh({'tp': 1}), (None, 'tp'))
    """
    layout, reduction = to_terms(x)
    if reduction:
        raise LayoutError(
            f"the sharding is unreduced over {reduction['over']}, so its shards are terms of a sum and not copies;"
            " use to_terms(), which also gives the reduce= and over= for reshard"
        )
    return layout


def to_terms(x: Any) -> tuple[Layout, dict[str, Any]]:
    """As `to_layout`, for a sharding that may have `unreduced` axes: the layout, and the options for `reshard`.

    >>> import jax
    >>> from layoutmath.interop.jax import to_terms
    >>> mesh = jax.make_mesh((1,), ("dp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:1])
    >>> to_terms(jax.NamedSharding(mesh, jax.P(unreduced={"dp"})))
    (Layout(Mesh({'dp': 1})), {'reduce': 'sum', 'over': ('dp',)})
    """
    sharding = getattr(x, "sharding", x)
    if isinstance(sharding, SingleDeviceSharding):
        return Layout(Mesh({}, ranks=[device.id for device in sharding.device_set])), {}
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
    mesh = Mesh(dict(sharding.mesh.shape), ranks=sharding.mesh.device_ids.reshape(-1))
    over = tuple(axis for axis in mesh.axes if axis in getattr(spec, "unreduced", ()))
    return Layout(mesh, dims), {"reduce": "sum", "over": over} if over else {}


def from_layout(layout: Layout, *, shape: Sequence[int] | None = None, devices: Sequence[Any] | None = None) -> Any:
    """The `NamedSharding` that puts the same elements on each device, for every shape that JAX accepts.

    shape: also take cuts that JAX lacks, where they come to plain ones for this shape.
    devices: where to find each rank by its id; `jax.devices()` by default.

    >>> import layoutmath as lm
    >>> from layoutmath.interop.jax import from_layout
    >>> tuple(from_layout(lm.Layout(lm.Mesh({"dp": 1, "tp": 1}), (("tp", "dp"), None))).spec)
    (('tp', 'dp'),)
    """
    dims = [tuple(cut.axes[0] for cut in cuts) for cuts in plain_cuts(layout, shape, "JAX", _is_exact)]
    if shape is not None:
        check_same(layout, Layout(layout.mesh, dims), shape, "JAX")
    by_id = {device.id: device for device in (jax.devices() if devices is None else devices)}
    if (absent := next((rank for rank in layout.mesh.ranks if rank not in by_id), None)) is not None:
        raise LayoutError(f"the layout has rank {absent}, but no device has that id; the ids are {list(by_id)!r:.120}")
    axes = layout.mesh.axes
    grid = np.array([by_id[rank] for rank in layout.mesh.ranks], object).reshape(tuple(axes.values()))
    return NamedSharding(jax.sharding.Mesh(grid, tuple(axes)), PartitionSpec(*(names or None for names in dims)))


def _is_exact(cut: Cut) -> bool:
    """The uneven rules all agree on the shapes that divide, and JAX refuses the others itself."""
    return set(cut._options) <= {"uneven"}
