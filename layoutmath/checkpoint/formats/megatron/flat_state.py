"""Give names to the distributed optimizer's flat buffers, which store none.

The order of parameters in a buffer depends on the release, the layers' implementation and the parallel sizes, so it
is never assumed. A master, rounded to its weight's dtype, *is* that weight. So we walk along each buffer of masters,
and at each step look for the one shard of a weight that begins and ends as the buffer does there. The moments lie as
the masters do. If no shard fits, or several do, the state stays without names.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.contents.metadata import Address, Checkpoint, Tensor, stored_tensor
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.samples import bytes_at
from layoutmath.checkpoint.formats.megatron import names
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.training.spellings import is_flat_buffer
from layoutmath.checkpoint.transforms import address_of, with_tensors
from layoutmath.errors import LayoutError

MASTERS = "param"  # the last key in the name of a buffer of them

_SAMPLE = 1024  # the elements that are compared at each end of a shard
_ALIGNMENT = 64  # parameters start at multiples of this many elements of their bucket


class _Shard(NamedTuple):
    """The `size` elements of a weight that `rank` of its layout has."""

    name: str
    rank: int
    size: int
    dtype: Dtype
    address: Address


def declare(source: Source, tensors: Mapping[str, Tensor]) -> None:
    """Each name is one key, and the buffers are apart from the weights. `with_names` is for whoever needs them."""
    source.origin.keys = {name: ("optimizer", name) if is_flat_buffer(name) else (name,) for name in tensors}


def with_names(checkpoint: Checkpoint) -> Checkpoint:
    """With each parameter's states in place of the buffers."""
    if not any(map(is_flat_buffer, checkpoint.tensors)):
        return checkpoint
    others = [tensor for name, tensor in checkpoint.tensors.items() if not is_flat_buffer(name)]
    weights = {tensor.name: tensor for tensor in others if names.is_trained(tensor.name)}
    buffers: dict[str, dict[str, Tensor]] = {}
    for name in filter(is_flat_buffer, checkpoint.tensors):
        buffer, _, kind = name.rpartition(".")
        buffers.setdefault(buffer, {})[kind] = checkpoint.tensors[name]
    try:
        return with_tensors(checkpoint, [*others, *_states(weights, buffers)])
    except _Unproven as error:
        why = (
            f"the optimizer's state is flat and has no names, and its order cannot be proven: {error}; have Megatron"
            " save it with --dist-ckpt-optim-fully-reshardable, or take --only weights"
        )
        return replace(checkpoint, _origin=replace(checkpoint._origin, unnamed=why))


class _Unproven(LayoutError):
    """As opposed to a file that cannot be read."""


def _states(weights: Mapping[str, Tensor], buffers: Mapping[str, Mapping[str, Tensor]]) -> Iterator[Tensor]:
    """Each state of each weight, cut as that weight is."""
    dtypes = {kind: tensor._kind.dtype for kinds in buffers.values() for kind, tensor in kinds.items()}
    finder = _Finder(weights)
    places: dict[tuple[str, int], tuple[dict[str, Address], int]] = {}
    for buffer, kinds in buffers.items():
        if MASTERS not in kinds or kinds[MASTERS].dtype != "float32":
            raise _Unproven(f"{buffer!r} has no float32 masters to tell it by")
        forms = {kind: (tensor._kind.dtype, tensor.shape) for kind, tensor in kinds.items()}
        if forms != {kind: (dtype, kinds[MASTERS].shape) for kind, dtype in dtypes.items()}:
            raise _Unproven(f"the states of {buffer!r} do not go together")
        addresses = {kind: address_of(tensor) for kind, tensor in kinds.items()}
        for shard, start in finder.walk(kinds[MASTERS], addresses[MASTERS]):
            places.setdefault((shard.name, shard.rank), (addresses, start))

    for name, weight in weights.items():
        placement, ranks = weight._kind.shard_sets[0]
        if any((name, rank) not in places for rank in ranks):
            raise _Unproven(f"no buffer has the masters of {name!r}")
        for kind, dtype in dtypes.items():
            own = {rank: places[name, rank] for rank in ranks}
            shards = {rank: _advanced(addresses[kind], dtype, start) for rank, (addresses, start) in own.items()}
            yield stored_tensor(f"optimizer.state.{kind}.{name}", dtype, weight.shape, placement, shards)


class _Finder:
    """Knows every shard of the weights by its first elements."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.by_head: dict[tuple[Dtype, int], dict[bytes, list[_Shard]]] = {}
        for name, weight in weights.items():
            dtype, (placement, rows) = weight._kind.dtype, weight._kind.shard_sets[0]
            for rank, row in rows.items():
                size = prod(placement.layout.local_shape(weight.shape, rank))
                shard, count = _Shard(name, rank, size, dtype, weight._address(row)), min(size, _SAMPLE)
                head = _read(shard.address, dtype, 0, count).tobytes()
                self.by_head.setdefault((dtype, count), {}).setdefault(head, []).append(shard)

    def walk(self, masters: Tensor, address: Address) -> Iterator[tuple[_Shard, int]]:
        """Each shard in a buffer, with its first element there."""
        length, previous, end = prod(masters.shape), 0, 0
        while end < length:
            # A buffer may be several buckets without their padding, and a parameter several shards without any.
            starts = dict.fromkeys([_aligned(end), previous + _aligned(end - previous), end])
            fits = ((start, self._shards_at(masters, address, start)) for start in starts if start < length)
            start, found = next(((start, found) for start, found in fits if found), (end, []))
            if not found and _aligned(end) >= length:
                return
            if not found:
                raise _Unproven(f"at element {start}, {masters.name!r} has the values of no weight")
            if len(found) > 1:
                raise _Unproven(f"shards of {found[0].name!r} and {found[1].name!r} have the same values")
            yield found[0], start
            previous, end = start, start + found[0].size

    def _shards_at(self, masters: Tensor, address: Address, start: int) -> list[_Shard]:
        remaining = prod(masters.shape) - start

        def rounded(first: int, count: int, dtype: Dtype) -> bytes:
            values = _read(address, masters._kind.dtype, start + first, count).view(np.float32)
            with np.errstate(all="ignore"):  # the gaps have any bits
                return values.astype(dtype.to_numpy()).tobytes()

        found = []
        for (dtype, count), shards in self.by_head.items():
            if count > remaining:
                continue
            for shard in shards.get(rounded(0, count, dtype), ()):
                last = shard.size - count
                tail = _read(shard.address, dtype, last, count).tobytes()
                if shard.size <= remaining and rounded(last, count, dtype) == tail:
                    found.append(shard)
        return found


def _read(address: Address, dtype: Dtype, start: int, count: int) -> Bytes:
    return bytes_at(address, dtype.nbytes((start,)), dtype.nbytes((count,)))


def _advanced(address: Address, dtype: Dtype, elements: int) -> Address:
    return address[0], address[1] + dtype.nbytes((elements,))


def _aligned(position: int) -> int:
    return position + -position % _ALIGNMENT
