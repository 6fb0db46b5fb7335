"""Links over a torch process group. A message is a JSON header, then the bytes of each array. Nothing is pickled."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from layoutmath.core.arrays import as_dtype
from layoutmath.core.layout import Layout
from layoutmath.core.libraries import TORCH
from layoutmath.distributed.group import TorchGroup
from layoutmath.interop.torch.single import Reshard
from layoutmath.pipeline.running.links import MessageKey, ReshardLink, Shape


class TorchLink:
    """Between two stages of one rank each."""

    def __init__(self, group: TorchGroup, sender: int, receiver: int) -> None:
        self.sender, self.receiver = group.ranks[sender], group.ranks[receiver]
        self.group = TorchGroup(group.handle, [self.sender, self.receiver])

    def send(self, key: MessageKey, value: Any, async_op: bool) -> Any:
        tensors: list[Any] = []
        header = json.dumps(flatten(value, tensors, "dx" if key.gradient else "y")).encode()
        return self.group.submit(self.transmit, header, tensors) if async_op else self.transmit(header, tensors)

    def recv(self, key: MessageKey, async_op: bool) -> Any:
        return self.group.submit(self.receive) if async_op else self.receive()

    def transmit(self, header: bytes, tensors: list[Any]) -> None:
        self.group.all_gather_bytes(header)
        staged = [tensor.to(self.wire_device(tensor)).contiguous() for tensor in tensors]
        self.exchange(staged, self.receiver, receiving=False)

    def receive(self) -> Any:
        header, _ = self.group.all_gather_bytes(b"")
        tensors: list[Any] = []
        value = allocate(json.loads(header), tensors)
        staged = [tensor.to(self.wire_device(tensor)) for tensor in tensors]
        self.exchange(staged, self.sender, receiving=True)
        for tensor, arrived in zip(tensors, staged, strict=True):
            if tensor is not arrived:
                tensor.copy_(arrived)
        return value

    def wire_device(self, tensor: Any) -> Any:
        """The tensor's own, if the group's backend serves it."""
        return self.group.device(tensor.device if tensor.device.type in self.group.device_types else None)

    def exchange(self, tensors: list[Any], peer: int, *, receiving: bool) -> None:
        as_bytes = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]
        for request in self.group.start([(data, peer, receiving) for data in as_bytes if len(data)]):
            request.wait()


def flatten(value: Any, tensors: list[Any], name: str) -> list[Any]:
    """Describe a value for JSON, and add its arrays to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(TORCH.accept(value, name, writing=False))
        return ["tensor", str(value.dtype).removeprefix("torch."), value.shape, value.device.type]
    if isinstance(value, np.ndarray | np.generic):
        TORCH.torch_dtype(value.dtype)  # refuses one that torch lacks
        tensors.append(TORCH.from_host(np.array(value, order="C"), TORCH.cpu))
        return ["array", value.dtype.name, value.shape]
    if type(value) in (list, tuple):
        return [type(value).__name__, *(flatten(item, tensors, f"{name}[{i}]") for i, item in enumerate(value))]
    if type(value) is dict:
        return [
            "dict",
            *([flatten(key, tensors, name), flatten(value[key], tensors, f"{name}[{key!r}]")] for key in value),
        ]
    if value is None or isinstance(value, int | float | str):
        return ["plain", value]
    raise TypeError(
        f"{name} is a {type(value).__name__}, but a torch group carries only tensors, NumPy arrays, numbers, text and"
        " None, in plain tuples, lists and dicts"
    )


def allocate(description: list[Any], tensors: list[Any]) -> Any:
    """The value that `flatten` described, with empty arrays, which are added to `tensors` to be filled."""
    match description:
        case ["tensor", dtype, shape, device]:
            tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device=device))
            return tensors[-1]
        case ["array", dtype, shape]:
            array = np.empty(shape, as_dtype(dtype, "the sender's dtype"))
            tensors.append(TORCH.from_host(array, TORCH.cpu))
            return array
        case ["list", *items]:
            return [allocate(item, tensors) for item in items]
        case ["tuple", *items]:
            return tuple(allocate(item, tensors) for item in items)
        case ["dict", *pairs]:
            return {allocate(key, tensors): allocate(item, tensors) for key, item in pairs}
    return description[1]


def torch_reshard_link(group: TorchGroup, src: Layout, dst: Layout, shape: Shape, dtype: Any) -> ReshardLink:
    both = TorchGroup(group.handle, [*src.mesh.ranks, *dst.mesh.ranks])

    @lru_cache(maxsize=64)
    def prepared(whole: Sequence[int]) -> Reshard:
        return Reshard(both, whole, dtype, src, dst)

    return ReshardLink(both, src.mesh.ranks, shape, lambda x, whole: prepared(tuple(whole))(x))
