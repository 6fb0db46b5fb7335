"""Flat optimizer buffers: where each parameter lies when a framework joins many and cuts the result into ranges."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import lcm, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.arrays import as_array, like
from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.models.tables import Shapes, naming, some

Shape: TypeAlias = tuple[int, ...]


class _Rule(NamedTuple):
    """How a framework fills a bucket. All counts are of elements."""

    align: int = 1  # each parameter starts at a multiple of this
    pad_to: int = 1  # the bucket's length is a multiple of this
    range_unit: int = 1  # and each rank's range is a multiple of this
    reverse: bool = False


_RULES = {
    "zero2": _Rule(range_unit=2),
    "zero3": _Rule(),  # has no buckets: each parameter is padded and cut by itself
    "fsdp1": _Rule(),
    "megatron": _Rule(align=64, pad_to=128, reverse=True),
}


class FlatBuffer:
    """The 1-D buffer in which each rank keeps its share of many parameters, or of their gradients or Adam state.

    A rank's buffer is its range of the first bucket, then of the second, and so on. Each parameter gets an ordinary
    `Layout`, whose shards are the `views` of the buffers, so the state moves like any other tensor.

    buckets: `{name: global shape}` in the model's order, or a list of those: parameter groups, FSDP units or buckets.
    mesh, axis: the ranks, and the data-parallel axis, or tuple of axes, that cuts the buffer.
    rule: "zero2", "zero3", "fsdp1" or "megatron".
    layouts: by name, the tensor-parallel layouts on `mesh`, whose shards go into the buckets. Others go in whole.
    align: start each parameter at a multiple of this many elements. By default 64 for "megatron", and else 1. For
        FSDP1 with `use_orig_params=True`, pass `16 // itemsize`.
    pad_to: also pad each bucket to a multiple of this many elements.
    bucket_size: close a bucket, and start another, once it has this many elements.

    The attributes `shapes` and `layouts` are dicts by name, in the order of the buffer.

    >>> import layoutmath as lm
    >>> from layoutmath.models import FlatBuffer
    >>> flat = FlatBuffer({"a": (5,), "b": (2, 3)}, lm.Mesh({"dp": 3}), "dp", rule="fsdp1")
    >>> flat.layouts["b"]
    Layout(Mesh({'dp': 3}), flat=Cut('dp', sizes=(0, 3, 3)))
    >>> flat.slices(1)
    {'a': slice(0, 1, None), 'b': slice(1, 4, None)}
    """

    def __init__(
        self,
        buckets: Shapes | Sequence[Shapes],
        mesh: Mesh,
        axis: str | Sequence[str],
        *,
        rule: str,
        layouts: Mapping[str, Layout] | None = None,
        align: int | None = None,
        pad_to: int | None = None,
        bucket_size: int | None = None,
    ) -> None:
        self._padded = Layout(mesh, flat=Cut(axis, uneven="pad"))  # refuses a wrong mesh or axis
        self._axes = Cut(axis).axes
        self._ranks = prod(mesh.axes[name] for name in self._axes)
        self._rule = rule
        packing = _read_rule(rule, align=align, pad_to=pad_to, bucket_size=bucket_size)
        groups = _read_buckets(buckets, packing.reverse)
        self.shapes: dict[str, Shape] = {name: shape for group in groups for name, shape in group.items()}
        blocks = self._read_layouts({} if layouts is None else layouts)
        self.layouts: dict[str, Layout] = {}
        # For each parameter: its bucket's offset in the buffer, a rank's share of the bucket, and its start there.
        self._places: dict[str, tuple[int, int, int]] = {}
        self._size = 0
        if rule == "zero3":
            for name, block in blocks.items():
                self.layouts[name] = block.replace(flat=self._padded.flat)
            return
        lengths = {name: prod(block.local_shape(self.shapes[name], mesh.ranks[0])) for name, block in blocks.items()}
        limit = None if bucket_size is None else as_int(bucket_size, "bucket_size", 1)
        multiple = lcm(packing.pad_to, packing.range_unit * self._ranks)
        for group in groups:
            for starts, end in _fill({name: lengths[name] for name in group}, packing.align, limit):
                share = _round_up(end, multiple) // self._ranks
                for name, start in starts.items():
                    self._places[name] = (self._size, share, start)
                    self.layouts[name] = self._layout(name, blocks[name], start, lengths[name], share)
                self._size += share

    def _read_layouts(self, layouts: Mapping[str, Layout]) -> dict[str, Layout]:
        if not isinstance(layouts, Mapping):
            raise TypeError(f"layouts must be a dict of Layouts by name, not {type(layouts).__name__} {layouts!r:.80}")
        if unknown := [name for name in layouts if name not in self.shapes]:
            raise LayoutError(f"layouts has {some(unknown)}, which is in no bucket; correct or remove them")
        mesh = self._padded.mesh
        whole = Layout(mesh)
        blocks = {name: layouts.get(name, whole) for name in self.shapes}
        for name, block in blocks.items():
            with naming(name):
                if not isinstance(block, Layout):
                    raise TypeError(f"its layout must be a Layout, not {type(block).__name__} {block!r:.80}")
                if block.mesh != mesh or block.flat is not None or not set(self._axes) <= set(block.copy_axes):
                    raise LayoutError(
                        f"its layout is {block!r:.200}, but must be on {mesh!r:.80}, have no flat cut, and leave"
                        f" {self._axes} to the buffer"
                    )
                block.local_shape(self.shapes[name], mesh.ranks[0])
        return blocks

    def _layout(self, name: str, block: Layout, start: int, length: int, share: int) -> Layout:
        first, skipped = divmod(start, share) if length else (0, 0)
        layout = block.replace(flat=_ranges(self._axes, self._ranks, first, skipped, length, share))
        try:
            layout.local_shape(self.shapes[name], block.mesh.ranks[0])
        except LayoutError:
            raise LayoutError(
                f"tensor {name!r}: its shards in {block!r:.200} differ in size, so ranks would have different buckets;"
                " split it evenly or with uneven='pad'"
            ) from None
        return layout

    def slices(self, rank: int) -> dict[str, slice]:
        """For each parameter, where its shard is in a rank's buffer. The slice is empty if the rank has none of it.

        >>> import layoutmath as lm
        >>> from layoutmath.models import FlatBuffer
        >>> FlatBuffer({"a": (5,), "b": (3,)}, lm.Mesh({"dp": 2}), "dp", rule="zero3").slices(1)
        {'a': slice(0, 3, None), 'b': slice(3, 5, None)}
        """
        mesh = self._padded.mesh
        coordinates, sizes = mesh.coordinates(rank), mesh.axes
        place = 0
        for axis in self._axes:
            place = place * sizes[axis] + coordinates[axis]
        slices, offset = {}, 0
        for name, layout in self.layouts.items():
            if name in self._places:
                base, share, start = self._places[name]
                offset = base + min(max(start - place * share, 0), share)
            (length,) = layout.local_shape(self.shapes[name], rank)
            slices[name] = slice(offset, offset + length)
            offset += length
        return slices

    def size(self, rank: int) -> int:
        """The length of a rank's buffer, padding included.

        >>> import layoutmath as lm
        >>> from layoutmath.models import FlatBuffer
        >>> FlatBuffer({"a": (5,), "b": (3,)}, lm.Mesh({"dp": 2}), "dp", rule="megatron").size(0)
        64
        """
        return max([self._size, *(part.stop for part in self.slices(rank).values())])

    def views(self, buffer: NDArray[Any], rank: int) -> dict[str, NDArray[Any]]:
        """Each parameter's shard, as a view of a rank's buffer. Write into them to fill it.

        >>> import layoutmath as lm, numpy as np
        >>> from layoutmath.models import FlatBuffer
        >>> FlatBuffer({"a": (5,), "b": (2,)}, lm.Mesh({"dp": 2}), "dp", rule="fsdp1").views(np.arange(4), 1)
        {'a': array([0]), 'b': array([1, 2])}
        """
        shape, size = as_array(buffer, "buffer").shape, self.size(rank)
        if shape != (size,):
            raise LayoutError(
                f"buffer has shape {shape}, but rank {rank}'s has ({size},); check the rule, the buckets and align="
            )
        return {name: buffer[part] for name, part in self.slices(rank).items()}

    def pack(self, shards: Mapping[str, NDArray[Any]], rank: int) -> NDArray[Any]:
        """A rank's new buffer, from its shard of every parameter, with zeros between them.

        >>> import layoutmath as lm, numpy as np
        >>> from layoutmath.models import FlatBuffer
        >>> flat = FlatBuffer({"a": (5,)}, lm.Mesh({"dp": 2}), "dp", rule="zero2")
        >>> flat.pack({"a": flat.layouts["a"].shard(np.arange(1, 6), 1)}, 1)
        array([5, 0, 0, 0])
        """
        if not isinstance(shards, Mapping):
            raise TypeError(f"shards must be a dict of arrays by name, not {type(shards).__name__} {shards!r:.80}")
        if odd := set(shards) ^ set(self.shapes):
            raise LayoutError(f"shards must have exactly the names of the buffer, but they differ in {some(odd)}")
        arrays = {name: as_array(shards[name], f"shards[{name!r}]") for name in self.shapes}
        first = next(iter(arrays))
        buffer = np.zeros(self.size(rank), arrays[first].dtype)
        for name, part in self.slices(rank).items():
            array, shape = arrays[name], (part.stop - part.start,)
            if (array.shape, array.dtype) != (shape, buffer.dtype):
                raise LayoutError(
                    f"shards[{name!r}] is {array.dtype} {array.shape}, but must be {buffer.dtype} {shape} on rank"
                    f" {rank}; it is the shard by layouts[{name!r}], and a buffer has one dtype"
                )
            buffer[part] = array
        packed: NDArray[Any] = like(buffer, shards[first])
        return packed

    def __repr__(self) -> str:
        return f"<FlatBuffer of {len(self.shapes)} parameters, cut {self._ranks} ways by rule {self._rule!r}>"


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _read_rule(rule: str, **options: int | None) -> _Rule:
    if not isinstance(rule, str):
        raise TypeError(f"rule must be one of {tuple(_RULES)}, not {type(rule).__name__} {rule!r:.80}")
    if rule not in _RULES:
        raise LayoutError(f"rule is {rule!r:.80}, but must be one of {tuple(_RULES)}")
    given = {name: as_int(value, name, 1) for name, value in options.items() if value is not None}
    if rule == "zero3" and given:
        raise LayoutError(
            f"rule 'zero3' cuts each parameter by itself, so {next(iter(given))}= has no meaning; drop it"
        )
    usual = _RULES[rule]
    return usual._replace(align=given.get("align", usual.align), pad_to=lcm(usual.pad_to, given.get("pad_to", 1)))


def _read_buckets(buckets: Shapes | Sequence[Shapes], reverse: bool) -> list[dict[str, Shape]]:
    groups: list[dict[str, Shape]] = []
    seen: set[str] = set()
    for bucket in buckets if isinstance(buckets, list | tuple) else [buckets]:
        if not isinstance(bucket, Mapping):
            raise TypeError(f"a bucket must be a dict of shapes by name, not {type(bucket).__name__} {bucket!r:.80}")
        if repeated := seen.intersection(bucket):
            raise LayoutError(f"{some(repeated)} is in two buckets; list a shared parameter once")
        seen.update(bucket)
        names = list(bucket)[:: -1 if reverse else 1]
        groups.append({name: as_ints(bucket[name], f"the shape of {name!r}") for name in names})
    if not seen:
        raise LayoutError("buckets has no parameters; pass {name: shape}")
    return groups


def _fill(lengths: Mapping[str, int], align: int, limit: int | None) -> Iterator[tuple[dict[str, int], int]]:
    """For each bucket, where its parameters start and where the last one ends."""
    starts: dict[str, int] = {}
    end = 0
    for name, length in lengths.items():
        starts[name] = _round_up(end, align)
        end = starts[name] + length
        if limit is not None and end >= limit:
            yield starts, end
            starts, end = {}, 0
    yield starts, end


def _ranges(axes: tuple[str, ...], ranks: int, first: int, skipped: int, length: int, share: int) -> Cut:
    """The cut of `length` elements that begin `skipped` into the range of rank number `first`."""
    head = min(length, share - skipped)
    full, tail = divmod(length - head, share) if share else (0, 0)
    return _sized_cut(axes, ranks, first, (head, *[share] * full, *([tail] if tail else [])))


@lru_cache(maxsize=4096)
def _sized_cut(axes: tuple[str, ...], ranks: int, first: int, sizes: Shape) -> Cut:
    """A cut costs a number for every rank, so parameters that have the same one share it."""
    return Cut(axes, sizes=(0,) * first + sizes + (0,) * (ranks - first - len(sizes)))
