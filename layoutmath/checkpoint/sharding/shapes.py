"""Work out a tensor's whole shape from those of its shards, which is all that most files record."""

from collections.abc import Sequence
from math import prod

from layoutmath.checkpoint.contents.metadata import Placement, Shape
from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Steps = Sequence[Cut | Interleave]
Shapes = tuple[tuple[int, Shape], ...]  # a rank, and the shape of its shard

_WAY_OUT = "so its shards do not tell its shape; give `shape` in its rule, or `shapes` to save"


def stated_length(steps: Steps) -> int | None:
    """The length of a dim, if its first cut spells it out."""
    lengths = steps and (getattr(steps[0], "sizes", None) or steps[0].parts)
    return sum(lengths) * getattr(steps[0], "blocks", 1) if lengths and isinstance(lengths, tuple) else None


def ways(cut: Cut, mesh: Mesh) -> int:
    return cut.ways or prod(mesh.axes[axis] for axis in cut.axes)


def _piece(cut: Cut, mesh: Mesh, rank: int) -> int:
    coordinates, index = mesh.coordinates(rank), 0
    for axis in cut.axes:
        index = index * mesh.axes[axis] + coordinates[axis]
    return index % ways(cut, mesh)


def _length(mesh: Mesh, steps: Steps, dim: int, shapes: Shapes) -> int:
    if (stated := stated_length(steps)) is not None:
        return stated
    cuts = [step for step in steps if isinstance(step, Cut)]
    count = prod(ways(cut, mesh) for cut in cuts)
    if any(cut.uneven in ("pad", "repeat") for cut in cuts):
        raise LayoutError(f"dim {dim} is padded or repeated, {_WAY_OUT}")
    if all(cut.uneven == "error" and not (cut.cyclic or cut.sizes) for cut in cuts):
        return shapes[0][1][dim] * count
    lengths = {tuple(_piece(cut, mesh, rank) for cut in cuts): shape[dim] for rank, shape in reversed(shapes)}
    if len(lengths) < count:
        absent = next(rank for rank in mesh.ranks if tuple(_piece(cut, mesh, rank) for cut in cuts) not in lengths)
        raise LayoutError(f"no file holds the shard of rank {absent}, without which its uneven dim {dim} has no length")
    return sum(lengths.values())


def _whole(layout: Layout, declared: Shape | None, shapes: Shapes) -> Shape:
    known = layout.shape or declared
    if known is not None and -1 not in known:
        return known
    if layout.flat is not None:
        raise LayoutError(f"it is flattened, {_WAY_OUT}")
    ndim = len(shapes[0][1])
    if len(known or layout.dims) > ndim or len(known or shapes[0][1]) < ndim:
        raise LayoutError(f"its shards have {ndim} dims, but its layout is for {len(known or layout.dims)}")
    alike = tuple(entry for entry in shapes if len(entry[1]) == ndim)
    dims = [*layout.dims, *[()] * ndim]
    return tuple(
        _length(layout.mesh, dims[dim], dim, alike) if length == -1 else length
        for dim, length in enumerate(known or (-1,) * ndim)
    )


def whole_shape(placement: Placement, shapes: Shapes) -> Shape:
    return placement.restored(_whole(placement.layout, placement.declared, shapes))
