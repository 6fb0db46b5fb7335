"""Accept users' tensors as a rank's shards: of the right kind, and with no output on the memory of another tensor."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from layoutmath.core.arrays import as_output
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.interop.torch.layouts import to_layout
from layoutmath.models.plans import Shard

_EFFORT: Any = 10_000  # steps of NumPy's search for a shared address, after which it assumes one


def torch_dtype(dtype: np.dtype[Any]) -> Any:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype) or not dtype.isnative:
        raise LayoutError(f"dtype is {dtype}, which torch lacks")
    return found


def is_elsewhere(value: Any, rank: int) -> bool:
    """Whether this is the empty DTensor that torch gives the ranks outside its mesh."""
    return isinstance(value, DTensor) and rank not in to_layout(value).mesh


def accept(value: Any, shard: Shard, layout: Layout, device: Any, name: str, *, writing: bool = False) -> Any:
    """`value` as a plain tensor on the same memory, outside autograd."""
    if isinstance(value, DTensor):
        if to_layout(value) != layout:
            raise LayoutError(f"{name} is a DTensor in {to_layout(value)}, not in {layout}; if alike, use to_local()")
        value = value._local_tensor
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
    if type(value := value.detach()) is not torch.Tensor:
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose memory may not hold its values; pass a plain tensor"
        )
    if not writing:
        return value.resolve_conj().resolve_neg()
    if value.is_conj() or value.is_neg():
        raise LayoutError(f"{name} is a lazily conjugated or negated view, which cannot be written in place")
    if not value.is_contiguous():
        as_output(_footprint(value), name)
    return value


def separate(sources: dict[int, Any], targets: dict[int, Any], names: dict[int, str]) -> list[tuple[int, int]]:
    """Replace each source that a target overlaps by a copy.

    Two targets may be one tensor, as tied weights are. The second is then replaced too, and the pair is returned, for
    their results to be compared. Targets that overlap in any other way are refused.
    """
    entries = [(side, tensor, x) for side in (sources, targets) for tensor, x in side.items() if x.numel()]
    ties = {}
    for first, second in _meeting([x for _, _, x in entries]):
        (side_a, tensor_a, a), (side_b, tensor_b, b) = entries[first], entries[second]
        if side_b is sources or not np.may_share_memory(_footprint(a), _footprint(b), max_work=_EFFORT):
            continue
        if side_a is sources:
            sources[tensor_a] = a.clone() if sources[tensor_a] is a else sources[tensor_a]
        elif (a.data_ptr(), a.shape, a.stride(), a.dtype) != (b.data_ptr(), b.shape, b.stride(), b.dtype):
            raise LayoutError(f"{names[tensor_a]} and {names[tensor_b]} overlap in memory; give each its own")
        elif tensor_b not in ties:
            ties[tensor_b], targets[tensor_b] = tensor_a, torch.empty_like(b)
    return [(first, second) for second, first in ties.items()]


def _meeting(tensors: list[Any]) -> Iterator[tuple[int, int]]:
    """The pairs of indices, lower first, of tensors whose address ranges meet."""
    starts = [x.data_ptr() for x in tensors]
    reaching: list[tuple[int, int]] = []
    for index in sorted(range(len(tensors)), key=starts.__getitem__):
        x = tensors[index]
        reaching = [(other, stop) for other, stop in reaching if stop > starts[index]]
        yield from ((min(other, index), max(other, index)) for other, _ in reaching)
        last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
        reaching.append((index, starts[index] + (last + 1) * x.element_size()))


def _footprint(tensor: Any) -> NDArray[Any]:
    """An array with the tensor's addresses, for NumPy to reason about overlap. Never read it: it may be on a GPU."""
    itemsize = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"|V{itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
