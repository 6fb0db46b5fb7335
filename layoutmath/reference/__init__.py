"""The core's answers in plain Python, element by element: slow, short and easy to check by eye.

It shares no code with the core. The tests hold the two to the same results and the same refusals. Only the twins
of the tensor-map kernels are public; the rest follows the tests' needs.
"""

from layoutmath.reference.cuts import Cut as Cut
from layoutmath.reference.cuts import Interleave as Interleave
from layoutmath.reference.cuts import Mesh as Mesh
from layoutmath.reference.layouts import Layout as Layout
from layoutmath.reference.plans import plan as plan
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
    "chunk_boxes",
    "opt_shard_layout",
    "opt_shard_size",
    "rank_shape",
    "rank_slices",
    "slice_index",
    "tensor_strategy",
]
