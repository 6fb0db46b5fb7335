"""Checkpoints on disk: from any layout to any other, at the speed of a copy, in fixed memory, with no framework.

    files ──► reading ──► Checkpoint ──► moves ──► stream ──► writing ──► files
                 ▲                         ▲
                 └──────── schemes ────────┘

`formats` parse headers into byte ranges. A scheme (a MindSpore strategy, a rule file, a table of layouts or our
manifest) says how ranks keep each tensor, and `assemble` checks the files against it. `moves` turns two layouts into
the core's plans, and those into steps that fit in memory. `stream` runs the steps through the core's copy kernel, and
`writing` publishes the result by one rename. `load`, `save` and `verify` use the same parts, with arrays or a
comparison at one end.
"""

from layoutmath.checkpoint.compare import verify
from layoutmath.checkpoint.convert import Report, reshard, source_ranks
from layoutmath.checkpoint.loading import load
from layoutmath.checkpoint.reading import inspect
from layoutmath.checkpoint.saving import save
from layoutmath.checkpoint.sharding.strategy import Strategy
from layoutmath.checkpoint.stored import Checkpoint, Tensor

__all__ = ["Checkpoint", "Report", "Strategy", "Tensor", "inspect", "load", "reshard", "save", "source_ranks", "verify"]
