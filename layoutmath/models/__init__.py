"""Whole models at once: many named tensors, each with its shape, dtype and layout.

Everything here is arithmetic on descriptions. It needs no MPI library and no framework, and every rank gets the same
answer without a message. `layoutmath.mpi` and `layoutmath.interop.torch` run the plans.

    tables          reads a model's description, with one entry for tensors that are alike
    plans, batches  `plan_model`; tensors that are alike share a plan
    replicas        which replica sends, saves or is read
    buffers         `FlatBuffer`: an optimizer's flat buffers as layouts
    markers         `layout_from_markers`; `cut_search` finds the cuts of one dim
    relabel         the order of the target's ranks in which the least moves
    strategy_items  an entry of a MindSpore strategy as a layout
"""

from layoutmath.models.buffers import FlatBuffer
from layoutmath.models.markers import layout_from_markers, markers
from layoutmath.models.plans import ModelPlan, plan_model
from layoutmath.models.relabel import Relabelling, relabel, relabel_model
from layoutmath.models.replicas import choose_keepers, copy_groups

__all__ = [
    "FlatBuffer",
    "ModelPlan",
    "Relabelling",
    "choose_keepers",
    "copy_groups",
    "layout_from_markers",
    "markers",
    "plan_model",
    "relabel",
    "relabel_model",
]
