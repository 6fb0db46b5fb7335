"""Tensors that are stored as boxes, without a mesh. Each box gets a rank of its own."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import WHOLE, Address, Placement, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.transforms import address_of
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


class StoredBox(NamedTuple):
    offsets: Shape
    sizes: Shape
    address: Address


def boxed_tensor(name: str, dtype: Dtype, shape: Shape, boxes: Sequence[StoredBox]) -> Tensor:
    """The boxes must cover the tensor. Equal ones are replicas, and no others may overlap."""
    if any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
        raise LayoutError(f"a shard's offsets or sizes do not have the {len(shape)} dims of the tensor")
    filled = sorted((box for box in boxes if prod(box.sizes)), key=lambda box: box.offsets)
    placement = _placement(shape, tuple((box.offsets, box.sizes) for box in filled))
    return stored_tensor(name, dtype, shape, placement, {rank: box.address for rank, box in enumerate(filled)})


def boxes_of(tensor: Tensor) -> list[StoredBox]:
    """Its shards, if each is a box; and else the whole of it."""
    placement, rows = tensor._kind.shard_sets[0]
    found = [(box_of(placement, tensor.shape, rank), tensor._address(row)) for rank, row in rows.items()]
    boxes = [StoredBox(*box, address) for box, address in found if box is not None]
    return boxes if len(boxes) == len(rows) else [StoredBox((0,) * len(tensor.shape), tensor.shape, address_of(tensor))]


def box_of(placement: Placement, shape: Shape, rank: int) -> tuple[Shape, Shape] | None:
    """The offsets and the sizes of a rank's shard, if that is one box of the tensor and has no padding."""
    if placement.axes is not None or placement.layout.flat is not None:
        return None
    runs = placement.layout.runs(shape, rank)
    if any(len(own) != 1 for own in runs):
        return None
    sizes = tuple(stop - start for ((start, stop),) in runs)
    return (
        (tuple(start for ((start, _),) in runs), sizes) if sizes == placement.layout.local_shape(shape, rank) else None
    )


@lru_cache(maxsize=256)
def _placement(shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> Placement:
    if (not prod(shape) and not boxes) or boxes == (((0,) * len(shape), shape),):
        return WHOLE
    if not boxes:
        raise LayoutError(f"no shard holds any of its shape {shape}")
    table = [[(start, start + size) for start, size in zip(*box, strict=True)] for box in boxes]
    layout = Layout.from_boxes(shape, dict(enumerate(table)))
    if sum(prod(sizes) for _, sizes in set(boxes)) > prod(shape):
        raise LayoutError("its shards overlap, so the files come from more than one save")
    return Placement(layout)
