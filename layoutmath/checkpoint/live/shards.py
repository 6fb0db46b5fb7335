"""A tensor of a running job as this rank's shard of it. DTensors and JAX's arrays know their own layouts."""

import sys
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.metadata import Shape
from layoutmath.core.arrays import as_array, as_operand
from layoutmath.core.layout import Layout
from layoutmath.core.libraries import library_of
from layoutmath.core.mesh import Mesh
from layoutmath.distributed import dtensors
from layoutmath.distributed.group import Group
from layoutmath.distributed.partial_values import with_reduction
from layoutmath.errors import LayoutError

Array = NDArray[Any]
Box = tuple[tuple[int, int], ...]  # a start and a stop for each dim


class Target(NamedTuple):
    """The host memory to load a shard into, and then what to call for the tensor that takes its place in the state."""

    array: Array
    finish: Callable[[], Any]


class Shard:
    """A plain array. It is whole, unless the caller gives a layout for its name."""

    layout: Layout | None = None  # its ranks count from 0 within the group
    whole_shape: Shape | None = None

    def __init__(self, value: Any, label: str) -> None:
        self.value = self.local = value
        self.label = label

    def read(self) -> Array:
        array = as_array(self.local, self.label)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def target(self) -> Target:
        operand = as_operand(self.local, self.label, True)
        if isinstance(operand, np.ndarray):
            return Target(operand, lambda: self.value)
        staged, device = np.empty(operand.shape, operand.dtype), operand.device

        def to_device() -> Any:
            device.library.assign(operand.value, (...,), device.library.from_host(staged, device))
            return self.value

        return Target(staged, to_device)


class DTensorShard(Shard):
    def __init__(self, value: Any, label: str, group: Group, given: Layout | None) -> None:
        super().__init__(value, label)
        self.whole_shape = tuple(value.shape)
        if given is not None:
            self.local = dtensors.local_shard(value, given, value.shape, group.rank, label)
            return
        own, reduction = dtensors.read_dtensor(value, None)
        if fault := dtensors.misfit(value, own):
            raise LayoutError(f"{label}: {fault}")
        if group.size == 1 and own.mesh.size > 1:
            raise LayoutError(f"{label} is a DTensor on {own.mesh.size} ranks; pass their process group as comm=")
        members = (value.device_mesh.get_rank(),) if group.size == 1 else group.ranks
        if members[group.rank] != value.device_mesh.get_rank():
            raise LayoutError(f"{label} is a DTensor, but comm does not number the ranks as torch does; pass torch's")
        self.local = value._local_tensor
        self.layout = _within(with_reduction(own, **reduction), members if type(members) is range else tuple(members))


@lru_cache(maxsize=256)
def _within(layout: Layout, members: range | tuple[int, ...]) -> Layout:
    places = {rank: place for place, rank in enumerate(members)}
    if outside := [rank for rank in layout.mesh.ranks if rank not in places]:
        raise LayoutError(f"a DTensor's mesh has rank {outside[0]}, but comm does not; pass a group with all its ranks")
    return layout.replace(mesh=Mesh(layout.mesh.axes, ranks=[places[rank] for rank in layout.mesh.ranks]))


class JaxShard(Shard):
    """What the devices of this process hold together. JAX's arrays cannot be changed, so loading makes a new one."""

    def __init__(self, value: Any, label: str, group: Group) -> None:
        super().__init__(value, label)
        self.jax = jax = sys.modules["jax"]
        if self._is_key():
            self.local = jax.random.key_data(value)
        self.shape: Shape = tuple(self.local.shape)
        self.sharding = self.local.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        if getattr(getattr(self.sharding, "spec", None), "unreduced", None):
            raise LayoutError(f"{label} is unreduced, but a checkpoint holds no partial values; reshard it first")
        self.box: Box = tuple((0, length) for length in self.shape)
        if not self.sharding.is_fully_addressable:
            if (group.rank, group.size) != (jax.process_index(), jax.process_count()):
                raise LayoutError(f"{label} spans JAX's processes; pass a comm= whose ranks are those, in their order")
            boxes = _boxes_by_process(self.sharding, self.shape)
            self.layout, self.whole_shape = Layout.from_boxes(self.shape, boxes), self.shape
            self.box = boxes[group.rank]

    def _is_key(self) -> bool:
        return bool(self.jax.dtypes.issubdtype(self.value.dtype, self.jax.dtypes.prng_key))

    def _new_array(self) -> Array:
        return np.empty([stop - start for start, stop in self.box], self.local.dtype)

    def _place(self, index: tuple[slice, ...]) -> tuple[slice, ...]:
        """A device's part of the tensor, within this process's."""
        ends = zip(_as_box(index, self.shape), self.box, strict=True)
        return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in ends)

    def read(self) -> Array:
        if self.layout is None:
            return np.asarray(self.local)
        array = self._new_array()
        for shard in self.local.addressable_shards:
            array[self._place(shard.index)] = shard.data
        return array

    def target(self) -> Target:
        array = self._new_array()

        def to_devices() -> Any:
            made = self.jax.make_array_from_callback(self.shape, self.sharding, lambda at: array[self._place(at)])
            if self._is_key():
                return self.jax.random.wrap_key_data(made, impl=self.jax.random.key_impl(self.value))
            return made

        return Target(array, to_devices)


def _as_box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def _volume(box: Box) -> int:
    return prod(stop - start for start, stop in box)


@lru_cache(maxsize=256)
def _boxes_by_process(sharding: Any, shape: Shape) -> dict[int, Box]:
    parts: dict[int, set[Box]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        parts.setdefault(device.process_index, set()).add(_as_box(index, shape))
    boxes = {}
    for process, own in sorted(parts.items()):
        boxes[process] = tuple((min(ends)[0], max(ends)[1]) for ends in zip(*own, strict=True))
        if sum(map(_volume, own)) != _volume(boxes[process]):
            raise LayoutError(
                f"under {sharding}, the devices of process {process} hold parts that are not one box;"
                " reshard to a mesh in which each process's devices are neighbours"
            )
    return boxes


def _is_of_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_of_jax(value) or library_of(value) is not None


def is_plain_array(value: Any) -> bool:
    return is_tensor(value) and not dtensors.is_dtensor(value) and not _is_of_jax(value)


def shard_of(value: Any, label: str, group: Group, given: Layout | None) -> Shard | None:
    """`given` is the caller's layout for it. A DTensor whose mesh lacks this rank gives None."""
    if dtensors.is_dtensor(value):
        return None if dtensors.is_elsewhere(value) else DTensorShard(value, label, group, given)
    return JaxShard(value, label, group) if _is_of_jax(value) else Shard(value, label)
