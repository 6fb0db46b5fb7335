"""A layout as MindSpore's own `Layout`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.interop.mindspore.intake import VIRTUAL_AXIS
from layoutmath.interop.plain import check_same, is_plain, plain_cuts

WHOLE = "None"  # MindSpore's name for a dim that is not split


def from_layout(layout: Layout, *, shape: Sequence[int] | None = None) -> Any:
    """The `mindspore.parallel.Layout` that puts the same elements on each rank, for every shape that MindSpore accepts.

    A cut with `ways=` splits its axis in two, of which the slower, named `<axis>_copies`, holds copies.

    shape: the tensor's shape. MindSpore wants an entry for every dim, and without a shape the map ends at the last dim
        that is cut. It also lets through cuts that MindSpore lacks, where they come to plain ones for this shape.

    >>> import layoutmath as lm
    >>> from layoutmath.interop.mindspore import from_layout
    >>> layout = lm.Layout(lm.Mesh({"dp": 2, "tp": 4}), (("tp", "dp"),))
    >>> from_layout(layout, shape=(8, 3)).to_dict()["tensor_map"]  # doctest: +SKIP
    ((0, 1), -1)
    >>> from_layout(lm.Layout(layout.mesh, (lm.Cut("tp", cyclic=1),)))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    layoutmath.errors.LayoutError: MindSpore cannot say Cut('tp', cyclic=1), on dim 0. ...
    """
    plain_cuts(layout, (), "MindSpore", is_plain)  # refuses what no shape would let through
    if layout.partial:
        raise LayoutError(f"MindSpore's layouts have no partial values, such as {layout.partial}; reduce them first")
    split = _without_ways(layout)
    dims = [tuple(cut.axes[0] for cut in cuts) for cuts in plain_cuts(split, shape, "MindSpore", is_plain)]
    if shape is not None:
        check_same(layout, Layout(split.mesh, dims), shape, "MindSpore")
        dims += [()] * (len(shape) - len(dims))
    axes = split.mesh.axes or {"world": 1}
    if reserved := {WHOLE, VIRTUAL_AXIS} & set(axes):
        raise LayoutError(f"the axis name {reserved.pop()!r} means something else to MindSpore; rename the axis")
    try:
        parallel = import_module("mindspore.parallel")
    except ImportError as error:
        raise ImportError("from_layout() makes a MindSpore object; pip install mindspore") from error
    made = parallel.Layout(tuple(axes.values()), tuple(axes), list(layout.mesh.ranks))
    return made(*(names[0] if len(names) == 1 else names or WHOLE for names in dims))


def _without_ways(layout: Layout) -> Layout:
    """The same layout, with each `ways=` as a cut along just the fastest axes, or the fastest part of one."""
    axes = layout.mesh.axes
    dims: list[list[Cut | Interleave]] = [[] for _ in layout.dims]
    for steps, new_steps in zip(layout.dims, dims, strict=True):
        for step in steps:
            if isinstance(step, Interleave) or step.ways is None:
                new_steps.append(step)
                continue
            names: list[str] = []
            need = step.ways
            for name in reversed(step.axes):
                if need == 1:
                    break
                if need % axes[name] and axes[name] % need:
                    raise LayoutError(f"MindSpore cannot say {step}: its ways do not line up with the axes {axes}")
                if need < axes[name]:
                    axes = _split_axis(axes, name, need)
                names.insert(0, name)
                need //= axes[name]
            if names:
                options: dict[str, Any] = {**step._options, "ways": None}
                new_steps.append(Cut(names, **options))
    return Layout(Mesh(axes, ranks=layout.mesh.ranks), dims)


def _split_axis(axes: dict[str, int], name: str, size: int) -> dict[str, int]:
    copies = f"{name}_copies"
    while copies in axes:
        copies += "_"
    pairs, at = list(axes.items()), list(axes).index(name)
    return dict([*pairs[:at], (copies, axes[name] // size), (name, size), *pairs[at + 1 :]])
