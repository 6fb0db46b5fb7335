"""Apply a sharding to a checkpoint: where each of its tensors is to go."""

from collections.abc import Sequence
from math import prod

from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque, Placement, Shape, Tensor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.planner import Placed
from layoutmath.checkpoint.sharding.base import Placements, Sharding, check_shape
from layoutmath.errors import LayoutError


def place(checkpoint: Checkpoint, sharding: Sharding) -> list[Placed]:
    """An entry for each tensor on each stage that gets it. Wider dtypes come first, so that a file aligns them all."""
    sharding.meet(checkpoint.tensors)
    placed: list[Placed] = []
    checked: set[object] = set()
    tensors = in_file_order(checkpoint)
    answers = sharding.place_all([tensor.name for tensor in tensors], [len(tensor._kind.shape) for tensor in tensors])
    for tensor in tensors:
        try:
            stored_name, placements = next(answers)
            is_new = (tensor._kind, placements) not in checked
            if is_new:
                for placement in placements:
                    check_shape(placement, placement.transposed(tensor.shape), sharding.advice)
        except LayoutError as error:
            raise LayoutError(f"{sharding.label}: tensor {tensor.name!r} of shape {tensor.shape}: {error}") from None
        if is_new:
            _refuse_guesses(checkpoint, tensor, placements, sharding)
            checked.add((tensor._kind, placements))
        for placement in placements:
            placed.append(Placed(tensor, stored_name, placement))
    return placed


def in_file_order(checkpoint: Checkpoint) -> list[Tensor]:
    return sorted(checkpoint.tensors.values(), key=lambda tensor: -max(tensor._kind.dtype.bits, 8))


def splits(placement: Placement, shape: Shape) -> bool:
    layout, shape = placement.layout, placement.transposed(shape)
    return prod(shape) > 0 and len(layout.copies(shape, layout.mesh.ranks[0])) < layout.mesh.size


def _refuse_guesses(checkpoint: Checkpoint, tensor: Tensor, targets: Placements, sharding: Sharding) -> None:
    """No side may have to guess at a tensor that the other one splits."""
    source = tensor._kind.shard_sets[0].placement
    if source.assumed and source.layout.mesh.size > 1 and any(splits(target, tensor.shape) for target in targets):
        raise LayoutError(
            f"{sharding.label} splits tensor {tensor.name!r}, but the source's strategy does not know it, so"
            f" {tensor.shape} may or may not be its whole shape; add it there, or leave it out with --skip"
        )
    if targets and targets[0].assumed and splits(source, tensor.shape):
        raise LayoutError(
            f"tensor {tensor.name!r} is split in {checkpoint.path}, but {sharding.label} does not know it;"
            " add it there, or leave it out with --skip"
        )


def check_state(checkpoint: Checkpoint) -> None:
    for name, value in checkpoint.values.items():
        if isinstance(value, Opaque) and value.state:
            raise LayoutError(f"{checkpoint.path}: {name!r} is {value.what}; leave it out with --skip")


def check_absent(checkpoint: Checkpoint, sharding: Sharding, rank: int) -> None:
    """Refuse to write `rank` without a tensor that it may need, and that a missing source rank may have."""
    missing: Sequence[int] = checkpoint._origin.missing_ranks
    if not missing:
        return
    for name in checkpoint._origin.missing_names:
        if sharding.may_give(name, rank):
            raise LayoutError(
                f"{checkpoint.path}: no file holds tensor {name!r}, and rank {listing(missing)} is missing;"
                " bring the ranks that have it"
            )
