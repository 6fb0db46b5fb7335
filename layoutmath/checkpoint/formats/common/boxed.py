"""Tensors that are stored as boxes, without a mesh. Each box gets a rank of its own."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.checkpoint.metadata import WHOLE, Address, Placement, Shape, Tensor, stored_tensor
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
