"""Which rank holds which part of a tensor, and what must move when that changes.

There is one layout model, one planner and one copy kernel. A plan runs unchanged in memory, between ranks and
between files:

    tensor maps ─┐                                ┌─► in memory      plan.apply
    DTensor, JAX ├─► Layout ─► Plan ─► strided ───┼─► between ranks  layoutmath.mpi, layoutmath.interop.torch
    checkpoints ─┘                     copies     └─► between files  layoutmath.checkpoint

A `Layout` is a `Mesh` and, for each dim of the tensor, a list of `Cut`s, each dividing what the ones before it left.
`plan` finds one rank's transfers by inverting the other side's cuts, so its cost depends neither on the size of the
tensor nor on the ranks that this one has no dealings with. `layoutmath.reference` gives the same answers in plain
Python, element by element, and the tests hold every kernel to it.

Importing this package loads NumPy and the compiled core: no MPI library and no framework.
"""

from layoutmath.core.algebra.propagation import propagate
from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.kernels.copy import get_threads, set_threads
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.core.opt_shards import opt_shard_layout, opt_shard_size
from layoutmath.core.plan import Plan, plan
from layoutmath.core.tensor_maps import chunk_boxes, rank_shape, rank_slices, slice_index, tensor_strategy
from layoutmath.core.transfers import Transfer, Transfers
from layoutmath.core.values import Box, Collective, Cost, Piece, Propagation
from layoutmath.errors import LayoutError

__version__ = "0.2.0"

__all__ = [
    "Box",
    "Collective",
    "Cost",
    "Cut",
    "Interleave",
    "Layout",
    "LayoutError",
    "Mesh",
    "Piece",
    "Plan",
    "Propagation",
    "Transfer",
    "Transfers",
    "chunk_boxes",
    "get_threads",
    "opt_shard_layout",
    "opt_shard_size",
    "plan",
    "propagate",
    "rank_shape",
    "rank_slices",
    "set_threads",
    "slice_index",
    "tensor_strategy",
]
