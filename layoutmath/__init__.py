"""Which rank holds which part of a tensor, and what must move when that changes."""

from layoutmath.core.copy import get_threads, set_threads
from layoutmath.core.opt_shards import opt_shard_layout, opt_shard_size
from layoutmath.core.tensor_maps import chunk_boxes, rank_shape, rank_slices, slice_index, tensor_strategy
from layoutmath.errors import LayoutError

__all__ = [
    "LayoutError",
    "chunk_boxes",
    "get_threads",
    "opt_shard_layout",
    "opt_shard_size",
    "rank_shape",
    "rank_slices",
    "set_threads",
    "slice_index",
    "tensor_strategy",
]
