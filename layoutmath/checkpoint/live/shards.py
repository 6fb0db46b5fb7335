"""A tensor of a running job as this rank's shard of it. DTensors and JAX's arrays know their own layouts."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.contents.metadata import Shape
from layoutmath.checkpoint.parsing import blame
from layoutmath.core.arrays import as_array, as_operand
from layoutmath.core.layout import Layout
from layoutmath.core.libraries import library_of
from layoutmath.core.mesh import Mesh
from layoutmath.distributed import dtensors
from layoutmath.distributed.group import Group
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
    """A model has few kinds of them, and the layout of each is worked out once, into `known`."""

    def __init__(self, value: Any, label: str, group: Group, given: Layout | None, known: dict[object, Layout]) -> None:
        super().__init__(value, label)
        self.whole_shape = tuple(value.shape)
        if given is not None:
            self.local = dtensors.local_shard(value, given, value.shape, group.rank, label)
            return
        self.local = value._local_tensor
        key = id(value.device_mesh), value._spec, self.local.shape
        if key not in known:
            with blame(label):
                known[key] = _layout_within(value, group)
        self.layout = known[key]


def _layout_within(value: Any, group: Group) -> Layout:
    own = dtensors.read_dtensor(value, None)
    if fault := dtensors.misfit(value, own):
        raise LayoutError(fault)
    if group.size == 1 and own.mesh.size > 1:
        raise LayoutError(f"it is a DTensor on {own.mesh.size} ranks; pass their process group as comm=")
    members = (value.device_mesh.get_rank(),) if group.size == 1 else group.ranks
    if members[group.rank] != value.device_mesh.get_rank():
        raise LayoutError("it is a DTensor, but comm does not number the ranks as torch does; pass torch's group")
    places = {rank: place for place, rank in enumerate(members)}
    if outside := [rank for rank in own.mesh.ranks if rank not in places]:
        raise LayoutError(f"its mesh has rank {outside[0]}, but comm does not; pass a group with all its ranks")
    mesh = Mesh(own.mesh.axes, ranks=[places[rank] for rank in own.mesh.ranks])
    return own.replace(mesh=mesh)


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
    return isinstance(value, np.ndarray) or library_of(value) is not None or _is_of_jax(value)


def is_plain_array(value: Any) -> bool:
    return is_tensor(value) and not dtensors.is_dtensor(value) and not _is_of_jax(value)


def shards_of(
    tensors: Mapping[str, Any], label: Callable[[str], str], group: Group, given: Mapping[str, Layout | None]
) -> Iterator[tuple[str, Shard]]:
    """`given` has the caller's layouts. A DTensor whose mesh lacks this rank is left out."""
    known: dict[object, Layout] = {}
    for name, value in tensors.items():
        if not dtensors.is_dtensor(value):
            yield name, JaxShard(value, label(name), group) if _is_of_jax(value) else Shard(value, label(name))
        elif not dtensors.is_elsewhere(value):
            yield name, DTensorShard(value, label(name), group, given.get(name), known)
