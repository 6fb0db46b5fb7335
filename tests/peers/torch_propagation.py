"""DTensor's propagation of a matrix product, without tensors. The benchmarks use it too."""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema

propagate_uncached = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding_non_cached


def product_schema(mesh, shapes, placements):
    specs = [
        DTensorSpec(mesh, tuple(each), TensorMeta(torch.Size(shape), (shape[1], 1), torch.float32))
        for shape, each in zip(shapes, placements, strict=True)
    ]
    return OpSchema(torch.ops.aten.mm.default, tuple(specs), {})
