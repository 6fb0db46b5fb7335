"""Checkpoints on disk: from any layout to any other, at the speed of a copy, in fixed memory, with no framework.

Every call in `api` is the same four steps:

    open ──────────► transform ──────► plan ──────────────► execute
    opening,         transforms,       planner, routes      executor, and one of the
    formats          sharding                               sinks: files, arrays, a comparison

1. A format reads headers from a `storage` into a table of `contents`, which says where each shard's bytes are.
2. Transforms make tensors from others, and a `sharding` says how ranks are to keep them. No byte is read yet.
3. The planner gives each kind of tensor one of the core's plans, and cuts the work into portions that fit in memory.
4. The executor fills each portion through the core's copy kernel, and hands it to a sink.

`training` knows which tensors are weights and which are an optimizer's. `live` has what `save` and `load` need in a
running job. `parsing` has the checks that every reader makes on its input.
"""

from layoutmath.checkpoint.api.diffing import Mismatch, diff
from layoutmath.checkpoint.api.inspecting import inspect
from layoutmath.checkpoint.api.loading import load
from layoutmath.checkpoint.api.resharding import Report, reshard
from layoutmath.checkpoint.api.rule_layouts import RuleLayouts
from layoutmath.checkpoint.api.saving import save
from layoutmath.checkpoint.api.sources import source_ranks
from layoutmath.checkpoint.api.verifying import verify
from layoutmath.checkpoint.contents.metadata import Checkpoint, Tensor
from layoutmath.checkpoint.live.per_rank import PerRank
from layoutmath.checkpoint.sharding.strategy import Strategy

__all__ = [
    "Checkpoint",
    "Mismatch",
    "PerRank",
    "Report",
    "RuleLayouts",
    "Strategy",
    "Tensor",
    "diff",
    "inspect",
    "load",
    "reshard",
    "save",
    "source_ranks",
    "verify",
]
