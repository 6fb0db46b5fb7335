"""The way back to a framework: a layout in the few kinds of cut that frameworks have, or the reason why not."""

from collections.abc import Callable, Sequence

from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


def plain_cuts(
    layout: Layout, shape: Sequence[int] | None, framework: str, is_exact: Callable[[Cut], bool]
) -> list[list[Cut]]:
    """For each dim, cuts of one axis each with no option but equal `parts`: the nearest that a framework can come.

    `is_exact` says which cuts the framework has for every shape. With a `shape` the others pass too, and the caller
    must hold what it makes of them to `check_same`.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    if layout.shape is not None:
        raise LayoutError(f"{framework} has no table of boxes; reshard to a layout that is made of cuts")
    if layout.flat is not None:
        raise LayoutError(f"{framework} has no flat cut, such as {layout.flat}; reshard to a layout without one")
    if layout._halos:
        raise LayoutError(f"{framework} has no ghost cells; reshard to a layout without halo=")
    dims: list[list[Cut]] = [[] for _ in layout.dims]
    for dim, steps in enumerate(layout.dims):
        for step in steps:
            if shape is None and (isinstance(step, Interleave) or not is_exact(step)):
                raise LayoutError(
                    f"{framework} cannot say {step}, on dim {dim}. Pass shape= if it comes to a plain cut for your"
                    " tensor, or reshard to a layout without it"
                )
            if isinstance(step, Cut) and step.axes[0] in layout.partial:
                raise LayoutError(f"{framework} cannot both cut and reduce along {step.axes}; reduce the values first")
            if isinstance(step, Cut) and step.ways != 1:
                dims[dim] += [Cut(axis, parts=equal_parts(step)) for axis in step.axes]
    return dims


def is_plain(cut: Cut) -> bool:
    """Exact in a framework that takes only shapes that divide, since on those the uneven rules all agree."""
    return set(cut._options) <= {"uneven"}


def equal_parts(cut: Cut) -> int | None:
    """Into how many equal sections a cut first divides its dim; None for one, or for unequal ones."""
    count = cut.parts
    if isinstance(count, tuple):
        count = len(count) if len(set(count)) == 1 else None
    return None if count == 1 else count


def check_same(layout: Layout, nearest: Layout, shape: Sequence[int], framework: str) -> None:
    """Refuse unless every rank has the same shard in both layouts, which have the same ranks."""
    for rank in layout.mesh.ranks:
        ours = layout.runs(shape, rank), layout.local_shape(shape, rank)
        try:
            theirs = nearest.runs(shape, rank), nearest.local_shape(shape, rank)
        except LayoutError:
            raise LayoutError(f"{framework} cuts only evenly, and shape {tuple(shape)} does not divide") from None
        if ours != theirs:
            raise LayoutError(
                f"{framework} cannot say {layout} for shape {tuple(shape)}: rank {rank} has {ours[0]!r:.120} in a shard"
                f" of shape {ours[1]}, and would get {theirs[0]!r:.120} in {theirs[1]}; reshard to a plainer layout"
            )
