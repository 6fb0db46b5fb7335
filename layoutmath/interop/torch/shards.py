"""Accept users' tensors as a rank's shards: of the right kind, and with no output on the memory of another tensor."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from layoutmath.core.arrays import check_writable
from layoutmath.core.libraries import TORCH
from layoutmath.core.libraries.dlpack import array_at
from layoutmath.core.overlaps import Alias, find_overlaps
from layoutmath.errors import LayoutError
from layoutmath.models.plans import Shard

torch_dtype = TORCH.torch_dtype


def accept(value: Any, shard: Shard, device: Any, name: str, *, writing: bool = False) -> Any:
    """`value` as a plain tensor on the same memory, outside autograd."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise LayoutError(f"{name} is a sparse, nested or opaque tensor, but must be dense")
    dtype = torch_dtype(shard.dtype)
    if value.dtype != dtype or value.shape != shard.shape:
        raise LayoutError(
            f"{name} is {value.dtype} of shape {tuple(value.shape)}, but must be {dtype} of {shard.shape}"
        )
    if value.device != device:
        raise LayoutError(f"{name} is on the device '{value.device}', not on '{device}'; move it, or pass device=")
    value = value.wait() if isinstance(value, AsyncCollectiveTensor) else value
    if type(value.detach()) is not torch.Tensor:
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose memory may not hold its values; pass a plain tensor"
        )
    value = TORCH.accept(value, name, writing).detach()
    if writing and not value.is_contiguous():
        check_writable(_footprint(value), name)
    return value


def separate(sources: dict[int, Any], targets: dict[int, Any], names: dict[int, str]) -> list[Alias]:
    """Replace each source that a target overlaps by a copy, and the second of two aliased targets by a new tensor."""
    read, written = ([key for key, x in side.items() if x.numel()] for side in (sources, targets))
    keys, tensors = read + written, [*map(sources.__getitem__, read), *map(targets.__getitem__, written)]
    overlapped, aliases = find_overlaps(
        list(map(_extent, tensors)), len(read), lambda i: _footprint(tensors[i]), lambda i: names[keys[i]]
    )
    for index in overlapped:
        sources[keys[index]] = tensors[index].clone()
    for first, second, both in aliases:
        if tensors[first].dtype != tensors[second].dtype:
            raise LayoutError(f"{both} overlap in memory; give each its own")
        targets[keys[second]] = torch.empty_like(tensors[second])
    return [Alias(keys[first], keys[second], both) for first, second, both in aliases]


def _extent(tensor: Any) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _footprint(tensor: Any) -> NDArray[Any]:
    """An array with the tensor's addresses, for NumPy to reason about overlap. Never read it: it may be on a GPU."""
    itemsize = tensor.element_size()
    strides = [stride * itemsize for stride in tensor.stride()]
    return array_at(tensor.data_ptr(), tensor.shape, strides, np.dtype(f"V{itemsize}"), True, tensor)
