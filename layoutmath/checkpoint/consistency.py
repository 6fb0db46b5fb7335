"""Mistakes that a manifest can expose without reading a tensor: a wrong `--from`, and ranks from different sources."""

from collections.abc import Sequence
from functools import lru_cache

from layoutmath.checkpoint import boxes
from layoutmath.checkpoint.copies import every_group
from layoutmath.checkpoint.manifest import Manifest
from layoutmath.checkpoint.stored import Checkpoint, Placement, Shape
from layoutmath.core.layout import Layout
from layoutmath.core.plan import plan
from layoutmath.errors import LayoutError


def check_layouts(manifest: Manifest, checkpoint: Checkpoint, option: str) -> None:
    """`checkpoint` was read by another scheme, which must not contradict what the manifest recorded."""
    for name, tensor in checkpoint.tensors.items():
        record = manifest.records.get(name)
        if record is not None and (record.dtype, record.shape) != (tensor._dtype, tensor.shape):
            raise LayoutError(
                f"{manifest.label} has tensor {name!r} as {record.dtype.name} {record.shape}, but it reads as"
                f" {tensor.dtype} {tensor.shape}; with a manifest, {option} is not needed"
            )
        if record is not None and not all(
            any(_same_places(given, known, tensor.shape, tuple(shards)) for known in record.placements)
            for given, shards in tensor._holdings
            if shards
        ):
            raise LayoutError(
                f"{manifest.label} has tensor {name!r} in another layout than {option} says; leave out {option}"
            )


def _same_places(first: Placement, second: Placement, shape: Shape, ranks: Sequence[int]) -> bool:
    return first.axes == second.axes and _same_shards(first.layout, second.layout, first.transposed(shape), ranks)


@lru_cache(maxsize=256)
def _same_shards(first: Layout, second: Layout, shape: Shape, ranks: Sequence[int]) -> bool:
    """Whether each of `ranks` has the same elements in the same order: nothing moves, even within it."""
    if not all(rank in second.mesh for rank in ranks):
        return False
    moving = plan(shape, first, second)
    return all(
        transfer.src == rank and all(map(boxes.stays, transfer.boxes))
        for rank in ranks
        for transfer in moving.receives(rank)
    )


def check_copies(checkpoint: Checkpoint) -> None:
    """Ranks that were written one at a time may come from different steps. The checksums of their copies show it."""
    for name, tensor in checkpoint.tensors.items():
        for placement, shards in tensor._holdings:
            for group in every_group(placement.transposed(tensor.shape), placement.layout):
                sums = {shard.checksum and shard.checksum.expected: shard for shard in map(shards.get, group) if shard}
                if len(sums) > 1:
                    first, second, *_ = (shard.path for shard in sums.values())
                    raise LayoutError(
                        f"the copies of tensor {name!r} in {first} and {second} differ, so these ranks were written"
                        " from different sources; write them again from one"
                    )
