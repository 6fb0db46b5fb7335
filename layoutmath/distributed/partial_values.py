"""`reduce=` and `over=`, which are another way to say `Layout(partial=)`."""

from typing import Any

from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


def with_reduction(src: Layout, reduce: Any = None, over: Any = None) -> Layout:
    """`src`, with partial values along `over`: by default wherever ranks store the same element, ghost cells aside."""
    if not isinstance(src, Layout):
        raise TypeError(f"src must be a Layout, not {type(src).__name__} {src!r:.80}")
    if reduce is None:
        if over is not None:
            raise LayoutError(f"over is {over!r:.80}, but there is nothing to reduce; pass reduce= too")
        return src
    if any(op != reduce for op in src.partial.values()):
        raise LayoutError(f"reduce is {reduce!r:.80}, but src has the partial values {src.partial}; leave reduce= out")
    if over is None:
        over = () if src.partial else src._duplicating_axes
    if not isinstance(over, str | tuple | list):
        raise TypeError(f"over must be an axis name or a tuple of names, not {type(over).__name__} {over!r:.80}")
    axes = [over] if isinstance(over, str) else list(over)
    if not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"over must hold axis names, which are strings, not {over!r:.80}")
    if len(set(axes)) < len(axes):
        raise LayoutError(f"over is {over!r:.80}, which names an axis twice; name each axis once")
    try:
        return src.replace(partial={**src.partial, **dict.fromkeys(axes, reduce)})
    except LayoutError as error:
        raise LayoutError(f"over is {over!r:.80}: {error}") from None


def split_reduction(layout: Layout) -> tuple[Layout, dict[str, Any]]:
    """The inverse of `with_reduction`: a layout of copies, and the options that reduce it."""
    if not layout.partial:
        return layout, {}
    (op,) = set(layout.partial.values())
    return layout.replace(partial=()), {"reduce": op, "over": tuple(layout.partial)}
