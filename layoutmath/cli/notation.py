"""Layouts as typed on a command line. Python's parser reads the text, and nothing in it is ever run."""

import ast
import re
from collections.abc import Callable
from typing import Any

from layoutmath import Cut, Interleave, Layout, LayoutError, Mesh

CALLS: dict[str, Callable[..., Any]] = {
    "Layout": Layout,
    "Layout.from_boxes": Layout.from_boxes,
    "Layout.from_tensor_map": Layout.from_tensor_map,
    "Mesh": Mesh,
    "Cut": Cut,
    "Interleave": Interleave,
    "range": range,
}
EXAMPLE = "dp=2,tp=4:tp,_"


def parse_layout(text: str, mesh: Mesh | None = None) -> Layout:
    """A layout from its printed form or from `MESH:DIMS`, where `mesh` stands in for a missing `MESH:`."""
    text = text.strip()
    try:
        if text.startswith(("Layout(", "Layout.", "lm.Layout", "layoutmath.Layout")):
            layout = value(ast.parse(text, mode="eval").body)
            if not isinstance(layout, Layout):
                raise LayoutError("that is not a layout")
            return layout
        dims = text
        if with_mesh := re.fullmatch(r"([^{]*):(.*)", text, re.DOTALL):  # a colon within braces is a dict's
            axes, dims = with_mesh.groups()
            unsized, sizes = arguments(axes)
            if unsized:
                raise LayoutError(f"the mesh has {unsized[0]!r:.40} without a size, as in {EXAMPLE}")
            ranks = sizes.pop("ranks", None)
            mesh = Mesh(sizes, ranks=ranks)
        if mesh is None:
            raise LayoutError(f"write the mesh, a colon, then each dim's cuts, as in {EXAMPLE}")
        cuts, options = arguments(dims)
        return Layout(mesh, cuts, **options)
    except (SyntaxError, RecursionError, MemoryError):
        raise LayoutError(f"cannot read the layout {text!r:.80}; write it as printed, or as in {EXAMPLE}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise LayoutError(f"in the layout {text!r:.80}: {error}") from None


def arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    call = ast.parse(f"call({text})", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise SyntaxError(text)
    return arguments_of(call)


def arguments_of(call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    options = {keyword.arg: value(keyword.value) for keyword in call.keywords if keyword.arg}
    if len(options) < len(call.keywords):
        raise LayoutError("every option must have a name, and come once")
    return [value(argument) for argument in call.args], options


def value(node: ast.expr | None) -> Any:
    """Literals and our own constructors, with three short forms: a bare word, `a+b`, and `axis(option=...)`."""
    match node:
        case ast.Constant(constant):
            return constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.Name(word):
            return None if word == "_" else word
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(value, items))
        case ast.Dict(keys, values):
            table = dict(zip(map(value, keys), map(value, values), strict=True))
            if len(table) < len(keys):
                raise LayoutError("a key comes twice")
            return table
        case ast.BinOp(left, ast.Add(), right):
            earlier = value(left)
            return (*earlier, value(right)) if isinstance(left, ast.BinOp) else (earlier, value(right))
        case ast.Call(function):
            name = ast.unparse(function).removeprefix("lm.").removeprefix("layoutmath.")
            if name in CALLS:
                positional, options = arguments_of(node)
                return CALLS[name](*positional, **options)
            if isinstance(function, ast.Name) and not node.args:
                return Cut(name, **arguments_of(node)[1])
    raise LayoutError(f"{'**' if node is None else ast.unparse(node):.60} is not part of a layout")
