"""The core's answers in plain Python, element by element: slow, short and easy to check by eye.

It shares no code with the core. The tests hold the two to the same results and the same refusals.
"""

from layoutmath.reference.cuts import Cut, Interleave, Mesh
from layoutmath.reference.layouts import Layout
from layoutmath.reference.plans import plan
from layoutmath.reference.tensor_maps import (
    chunk_boxes,
    opt_shard_layout,
    opt_shard_size,
    rank_shape,
    rank_slices,
    slice_index,
    tensor_strategy,
)

__all__ = [
    "Cut",
    "Interleave",
    "Layout",
    "Mesh",
    "chunk_boxes",
    "opt_shard_layout",
    "opt_shard_size",
    "plan",
    "rank_shape",
    "rank_slices",
    "slice_index",
    "tensor_strategy",
]
