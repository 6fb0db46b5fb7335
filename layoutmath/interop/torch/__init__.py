"""DTensors as layouts and back, and plans run over `torch.distributed`. Ranks are those of the default group.

    layouts         placements to cuts, and back
    model           the calls that move many tensors
    single          those for one tensor
    autograd        those that carry gradients, over MPI too; `adjoints` says which move is the backward of which
    shards          checks on users' tensors
    partial_values  reduces partial values as they arrive
    executor        a rank's transfers as messages within a cap on staging memory, and the loop that runs them

Data is moved by tensor operations and point-to-point messages alone, so it stays on the job's device.
"""

from layoutmath.interop.torch.layouts import from_layout, to_layout, to_terms
from layoutmath.interop.torch.model import ModelReshard, describe, prepare_model
from layoutmath.interop.torch.single import redistribute, reshard

__all__ = [
    "ModelReshard",
    "describe",
    "from_layout",
    "prepare_model",
    "redistribute",
    "reshard",
    "to_layout",
    "to_terms",
]
