"""Whole models at once: many named tensors, each with its shape, dtype and layout.

Everything here is arithmetic on descriptions. It needs no MPI library and no framework, and every rank gets the same
answer without a message. `layoutmath.mpi` and `layoutmath.interop.torch` run the plans.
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
