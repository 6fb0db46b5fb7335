"""What each kind of `[[transform]]` does to the tensors that it matched. Only metadata changes."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import WHOLE, Placement, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.parsing import integer
from layoutmath.checkpoint.transforms import address_of, casting, extract, join, reshape
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

Options = Mapping[str, Any]  # a transform's own keys, worked out; and `parts`, the number of names on its longer side
Tensors = Sequence[Tensor]


class Operation(NamedTuple):
    """`run` makes tensors from others, in order, under any names. Its `inverse` has `from` and `to` swapped."""

    run: Callable[[Tensors, Options], Tensors]
    inverse: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


class Run(NamedTuple):
    """An operation that has run on some tensors."""

    kind: str
    options: Options
    taken: Tensors
    made: Tensors


def _dim(options: Options, shape: Shape) -> int:
    if not shape:
        raise LayoutError("it has no dims")
    return integer(options.get("dim", 0), "dim", -len(shape), len(shape) - 1) % len(shape)


def _replaced(shape: Shape, dim: int, *lengths: int) -> Shape:
    return (*shape[:dim], *lengths, *shape[dim + 1 :])


@lru_cache(maxsize=256)
def _sections(dim: int, sizes: Shape) -> Placement:
    """Rank i has section i of a dim."""
    return Placement(Layout(Mesh({"part": len(sizes)}), [*[()] * dim, Cut("part", sizes=sizes)]))


def section_sizes(options: Options, total: int) -> Shape:
    """The lengths of the parts of a fused dim: as given, or else equal."""
    count, groups = options["parts"], integer(options.get("groups", 1), "groups", 1)
    sizes: Shape = options.get("sizes") or (total // count,) * count
    if "sizes" not in options and total % count:
        raise LayoutError(f"{total} does not make {count} equal parts; give their sizes")
    if len(sizes) != count or sum(sizes) != total or min(sizes) < 0:
        raise LayoutError(f"its {count} parts should have the sizes {list(sizes)}, but together they have {total}")
    if any(size % groups for size in sizes):
        raise LayoutError(f"the sizes {list(sizes)} cannot each make {groups} groups")
    return sizes


def _fuse(parts: Tensors, options: Options) -> Tensors:
    first, dim, groups = parts[0], _dim(options, parts[0].shape), options.get("groups", 1)
    total = sum(part.shape[dim] for part in parts if len(part.shape) > dim)
    sizes = section_sizes(options, total)
    for part, size in zip(parts, sizes, strict=True):
        if part.shape != _replaced(first.shape, dim, size):
            raise LayoutError(
                f"{part.name!r} should have the shape {_replaced(first.shape, dim, size)}, not {part.shape}"
            )
    shape = _replaced(first.shape, dim, total)
    if groups == 1:
        return [join(first.name, shape, _sections(dim, sizes), dict(enumerate(parts)))]
    in_group = _sections(dim + 1, tuple(size // groups for size in sizes))
    grouped = join(first.name, _replaced(shape, dim, groups, total // groups), in_group, dict(enumerate(parts)))
    return [reshape(grouped, shape)]


def _split(parts: Tensors, options: Options) -> Tensors:
    (whole,), groups = parts, options.get("groups", 1)
    dim = _dim(options, whole.shape)
    sizes = section_sizes(options, whole.shape[dim])
    shapes = [_replaced(whole.shape, dim, size) for size in sizes]
    if groups * prod(whole.shape[:dim]) == 1:
        return _consecutive(whole, shapes)
    grouped = reshape(whole, _replaced(whole.shape, dim, groups, whole.shape[dim] // groups))
    in_group = _sections(dim + 1, tuple(size // groups for size in sizes))
    return [reshape(extract(grouped, whole.name, in_group, part), shape) for part, shape in enumerate(shapes)]


def _consecutive(whole: Tensor, shapes: Sequence[Shape]) -> Tensors:
    """The tensors whose bytes follow each other in `whole`. They need no plan; experts would need thousands."""
    (chunk, offset), dtype = address_of(whole), whole._kind.dtype
    parts = []
    for shape in shapes:
        parts.append(stored_tensor(whole.name, dtype, shape, WHOLE, {0: (chunk, offset)}))
        offset += dtype.nbytes(shape)
    return parts


def _check_count(options: Options, count: int) -> None:
    if options.get("count", count) != count:
        raise LayoutError(f"there should be {options['count']} in the stack, not {count}")


def _stack(parts: Tensors, options: Options) -> Tensors:
    first = parts[0]
    _check_count(options, len(parts))
    for part in parts:
        if part.shape != first.shape:
            raise LayoutError(f"{part.name!r} has the shape {part.shape}, but {first.name!r} has {first.shape}")
    return [join(first.name, (len(parts), *first.shape), _sections(0, (1,) * len(parts)), dict(enumerate(parts)))]


def _unstack(parts: Tensors, options: Options) -> Tensors:
    (whole,) = parts
    count = integer(whole.shape[_dim({}, whole.shape)], "the length of its first dim", 1, 1 << 16)
    _check_count(options, count)
    return _consecutive(whole, [whole.shape[1:]] * count)


def _transposed(tensor: Tensor, axes: Shape) -> Tensor:
    if sorted(axes) != list(range(len(tensor.shape))):
        raise LayoutError(f"it has {len(tensor.shape)} dims, but axes is {list(axes)}")
    return extract(tensor, tensor.name, Placement(WHOLE.layout, axes))


def _transpose(parts: Tensors, options: Options) -> Tensors:
    return [_transposed(parts[0], options.get("axes") or tuple(reversed(range(len(parts[0].shape)))))]


def _rotary(parts: Tensors, head: int, to_pairs: bool) -> Tensors:
    """A head's rows are a matrix of 2 halves by `head // 2` frequencies, or its transpose."""
    (tensor,) = parts
    rows = tensor.shape[_dim({}, tensor.shape)]
    if head < 2 or head % 2 or rows % head:
        raise LayoutError(f"its {rows} rows are not whole heads of an even size, {head}")
    matrix = (2, head // 2) if to_pairs else (head // 2, 2)
    by_head = reshape(tensor, (rows // head, *matrix, prod(tensor.shape[1:])))
    return [reshape(_transposed(by_head, (0, 2, 1, 3)), tensor.shape)]


def _filled_in(shape: Shape, size: int) -> Shape:
    """With its one -1 replaced, as in NumPy."""
    known = prod(length for length in shape if length != -1)
    if shape.count(-1) > 1 or min(shape, default=0) < -1:
        raise LayoutError(f"the shape {list(shape)} may have one -1, and no other negative length")
    return tuple(size // max(known, 1) if length == -1 else length for length in shape)


def _reshape(parts: Tensors, options: Options) -> Tensors:
    (tensor,) = parts
    before, after = (_filled_in(options[key], prod(tensor.shape)) for key in ("from", "to"))
    if tensor.shape != before:
        raise LayoutError(f"its shape should be {options['from']}, not {tensor.shape}")
    return [reshape(tensor, after)]


def _pad(parts: Tensors, options: Options) -> Tensors:
    (tensor,), dim = parts, _dim(options, parts[0].shape)
    if not 0 < tensor.shape[dim] == options["from"] <= options["to"]:
        raise LayoutError(
            f"dim {dim} has the length {tensor.shape[dim]}, but is to go from {options['from']} up to {options['to']}"
        )
    cut = Cut("rank", uneven="pad", unit=options["to"])
    return [extract(tensor, tensor.name, Placement(Layout(WHOLE.layout.mesh, [*[()] * dim, cut])))]


def _trim(parts: Tensors, options: Options) -> Tensors:
    """However much padding there is: a trainer's depends on its parallel sizes."""
    length = parts[0].shape[_dim(options, parts[0].shape)]
    kept = integer(options["to"], "the length to trim it to", 0, length)
    return _split(parts, {"dim": options.get("dim", 0), "parts": 2, "sizes": (kept, length - kept)})[:1]


def _cast(parts: Tensors, options: Options) -> Tensors:
    source, target = (casting.dtype_named(options[key]) for key in ("from", "to"))
    if parts[0].dtype != source.name:
        raise LayoutError(f"it should be {source.name}, not {parts[0].dtype}")
    return casting.cast_tensors(parts, target)


OPERATIONS = {
    "rename": Operation(lambda parts, _: parts, "rename"),
    "fuse": Operation(_fuse, "split", optional=("dim", "sizes", "groups")),
    "split": Operation(_split, "fuse", optional=("dim", "sizes", "groups")),
    "stack": Operation(_stack, "unstack", optional=("count",)),
    "unstack": Operation(_unstack, "stack", optional=("count",)),
    "rotary_pairs": Operation(lambda parts, options: _rotary(parts, options["head"], True), "rotary_halves", ("head",)),
    "rotary_halves": Operation(
        lambda parts, options: _rotary(parts, options["head"], False), "rotary_pairs", ("head",)
    ),
    "transpose": Operation(_transpose, "transpose", optional=("axes",)),
    "reshape": Operation(_reshape, "reshape", ("from", "to")),
    "pad": Operation(_pad, "trim", ("from", "to"), ("dim",)),
    "trim": Operation(_trim, "pad", ("from", "to"), ("dim",)),
    "cast": Operation(_cast, "cast", ("from", "to")),
}
