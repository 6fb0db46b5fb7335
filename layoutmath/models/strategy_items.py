"""One parameter's entry in a MindSpore strategy, and the layout that it stands for."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.opt_shards import opt_shard_size
from layoutmath.core.tensor_maps import tensor_strategy
from layoutmath.errors import LayoutError

Ints = tuple[int, ...]


class Item(NamedTuple):
    """One parameter's entry, in MindSpore's own words."""

    dev_matrix: Ints
    tensor_map: tuple[int | Ints, ...]
    param_split_shape: Ints = ()
    field: int = 0
    opt_weight_shard_step: int = 0
    opt_weight_shard_size: int = 0
    indices_offset: Ints = ()
    tensor_shape: Ints | None = None


@lru_cache(maxsize=1024)
def to_layout(item: Item, *, first_rank: int = 0, ranks: int | None = None) -> Layout:
    """The layout of `item` on `ranks` ranks from `first_rank`. A smaller device matrix repeats, as in MindSpore."""
    dev_matrix, tensor_map = item.dev_matrix, item.tensor_map
    split = tensor_strategy(dev_matrix, tensor_map)
    size = item.opt_weight_shard_size if item.opt_weight_shard_step else 0
    size = opt_shard_size(dev_matrix, tensor_map, size) if size else 0
    if ranks is not None and ranks != prod(dev_matrix):
        if ranks % prod(dev_matrix):
            raise LayoutError(f"its dev_matrix {list(dev_matrix)} does not fit the {ranks} ranks of a stage")
        dev_matrix = (ranks // prod(dev_matrix), *dev_matrix)
    layout = Layout.from_tensor_map(dev_matrix, tensor_map, opt_shard_size=size, first_rank=first_rank)
    if not split or split[0] == 1 or not (item.param_split_shape or item.field > 0):
        return layout

    # Replace the even cuts of dim 0 by the special one. The optimizer's cut still follows.
    even = Layout.from_tensor_map(dev_matrix, tensor_map).dims[0]
    axes = [axis for cut in even if isinstance(cut, Cut) for axis in cut.axes]
    rows = (
        Cut(axes, sizes=_rows(item.param_split_shape, split)) if item.param_split_shape else Cut(axes, parts=item.field)
    )
    return Layout(layout.mesh, ((rows, *layout.dims[0][len(even) :]), *layout.dims[1:]))


def _rows(slices: Ints, split: Ints) -> Ints:
    """`param_split_shape` counts the rows of every slice. Slices that lie side by side have the same rows."""
    beside = prod(split[1:])
    rows = slices[::beside]
    if len(slices) != prod(split) or any(count != rows[index // beside] for index, count in enumerate(slices)):
        raise LayoutError(f"param_split_shape {list(slices)!s:.80} does not give the rows of {list(split)} slices")
    return rows
