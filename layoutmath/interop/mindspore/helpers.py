"""Small questions that MindSpore's loaders ask about a tensor map."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.arrays import as_array
from layoutmath.core.checks import as_int, as_ints
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.core.opt_shards import opt_shard_layout
from layoutmath.core.tensor_maps import tensor_strategy
from layoutmath.errors import LayoutError


def expand_layout(
    dev_matrix: Sequence[int], tensor_map: Sequence[int | Sequence[int]], shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """A nested map as a flat map of the reshaped tensor, with a dim for each axis: `(dev_matrix, tensor_map, shape)`.

    >>> from layoutmath.interop.mindspore import expand_layout
    >>> expand_layout([2, 2, 2], [[2, 0], 1], [8, 4])
    ((2, 2, 2), (2, 0, 1), (2, 4, 4))
    """
    return opt_shard_layout(dev_matrix, tensor_map, 0, 0, shape)


def first_dim_ranks(dev_matrix: Sequence[int], axis: int, rank: int) -> range:
    """The ranks among which a loader looks for the optimizer shards of `rank`, when `axis` of the map splits dim 0.

    If that is the leftmost axis, they are those with the same coordinate on it; else all the ranks of the same stage.

    >>> from layoutmath.interop.mindspore import first_dim_ranks
    >>> first_dim_ranks([2, 4], 1, 6), first_dim_ranks([2, 4], 0, 6)
    (range(4, 8), range(0, 8))
    """
    axis, rank = as_int(axis, "axis", -1), as_int(rank, "rank")
    (ways,) = tensor_strategy(dev_matrix, [axis])
    count = prod(as_ints(dev_matrix, "dev_matrix")) // (ways if axis == len(dev_matrix) - 1 else 1)
    first = rank - rank % count
    return range(first, first + count)


def merge_fields(data: NDArray[Any], dev_matrix: Sequence[int], field: int) -> NDArray[Any]:
    """A table of `field` runs of rows, each shared among all ranks, from the ranks' slices stacked in rank order.

    >>> import numpy as np
    >>> from layoutmath.interop.mindspore import merge_fields
    >>> merge_fields(np.array([[0], [2], [1], [3]]), [2], 2).ravel()
    array([0, 1, 2, 3])
    """
    data, field = as_array(data, "data"), as_int(field, "field", 1)
    ranks = prod(as_ints(dev_matrix, "dev_matrix", 1))
    if data.ndim == 0 or len(data) % (ranks * field):
        raise LayoutError(f"data has shape {data.shape}, but its rows must divide into {ranks} ranks of {field} fields")
    layout = Layout(Mesh({"ranks": ranks}), (Cut("ranks", parts=field),))
    return layout.merge(dict(enumerate(np.split(data, ranks))), data.shape)
