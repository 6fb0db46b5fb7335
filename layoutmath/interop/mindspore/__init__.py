"""MindSpore's layouts, in and out, and the helpers that a framework keeps around them.

Only `from_layout` imports MindSpore. Everything else takes and gives plain values, and works without it.

    intake, export  `to_layout` and `from_layout`
    helpers         what MindSpore's loaders ask about a tensor map
    redundancy      which ranks hold the same data, and which of them saves it
    operators       a reshard as lists of collectives; `digits` is the arithmetic for that
    interpreter     runs such lists in one process
"""

from layoutmath.interop.mindspore.export import from_layout
from layoutmath.interop.mindspore.helpers import expand_layout, first_dim_ranks, merge_fields
from layoutmath.interop.mindspore.intake import parameter_shape, to_layout
from layoutmath.interop.mindspore.interpreter import apply_operators
from layoutmath.interop.mindspore.operators import OperatorLists
from layoutmath.interop.mindspore.redundancy import parameter_redundancy, remove_redundancy

__all__ = [
    "OperatorLists",
    "apply_operators",
    "expand_layout",
    "first_dim_ranks",
    "from_layout",
    "merge_fields",
    "parameter_redundancy",
    "parameter_shape",
    "remove_redundancy",
    "to_layout",
]
