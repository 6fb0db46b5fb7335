"""Make tensors from other tensors, in metadata alone. The bytes move in the one pass that makes the output.

Renaming, reshaping, joining and extracting compose freely. Where a result is just a range of what is stored, as when
experts are stacked or unstacked, it costs nothing more to read than its source.

`casting` changes dtypes in the same way.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

from layoutmath.checkpoint.contents.chunks import Absent
from layoutmath.checkpoint.contents.metadata import WHOLE, Address, Checkpoint, Placement, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding.coverage import MissingShard
from layoutmath.errors import LayoutError

_NO_FILES = Checkpoint(Path("the source"), "", {})


def with_tensors(checkpoint: Checkpoint, tensors: list[Tensor]) -> Checkpoint:
    """The checkpoint with these tensors in place of its own."""
    by_name: dict[str, Tensor] = {}
    for tensor in tensors:
        if by_name.setdefault(tensor.name, tensor) is not tensor:
            raise LayoutError(f"{checkpoint.path}: two tensors would get the name {tensor.name!r}")
    return replace(checkpoint, tensors=by_name)


def rename(tensor: Tensor, name: str) -> Tensor:
    return Tensor(name, tensor._kind, tensor._table, tensor._first_row)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """The same elements in C order."""
    if prod(shape) != prod(tensor.shape):
        raise LayoutError(f"tensor {tensor.name!r} has the shape {tensor.shape}, which cannot become {shape}")
    return stored_tensor(tensor.name, tensor._kind.dtype, shape, WHOLE, {0: address_of(tensor)})


def extract(tensor: Tensor, name: str, placement: Placement = WHOLE, rank: int = 0) -> Tensor:
    """The shard that `rank` would have in this placement, as a whole tensor: a part, a slice or a transposition."""
    shape = placement.layout.local_shape(placement.transposed(tensor.shape), rank)
    return stored_tensor(name, tensor._kind.dtype, shape, WHOLE, {0: address_of(tensor, placement, rank)})


def join(name: str, shape: Shape, placement: Placement, parts: Mapping[int, Tensor]) -> Tensor:
    """The tensor whose shards in this placement are other tensors, by rank. This undoes `extract`.

    A part may have another shape than its shard if it has as many elements, so a stack needs no reshaping first.
    """
    first = next(iter(parts.values()))
    for rank, part in parts.items():
        expected = placement.layout.local_shape(placement.transposed(shape), rank)
        if part.dtype != first.dtype or prod(part.shape) != prod(expected):
            raise LayoutError(
                f"tensor {name!r} needs {first.dtype} {expected} from {part.name!r}, which is {part.dtype} {part.shape}"
            )
    shards = {rank: address_of(part) for rank, part in parts.items()}
    return stored_tensor(name, first._kind.dtype, shape, placement, shards)


def address_of(tensor: Tensor, placement: Placement = WHOLE, rank: int = 0) -> Address:
    """Where the bytes of a tensor, or of one rank's shard of it, can be read in C order."""
    stored = tensor._kind.shard_sets[0]
    if placement == WHOLE and stored.rows and stored.placement.axes is None and _is_whole(stored.placement):
        return tensor._address(next(iter(stored.rows.values())))
    try:
        plan = CheckpointPlan(_NO_FILES, [Placed(tensor, tensor.name, placement)], rank)
    except MissingShard as error:  # only one rank may be wanted, which has no need of it
        return Absent(f"tensor {tensor.name!r}", str(error)), 0
    return plan.address(0)


def _is_whole(placement: Placement) -> bool:
    layout = placement.layout
    return not any(layout.dims) and layout.flat is None and layout.shape is None
