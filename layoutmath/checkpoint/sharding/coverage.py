"""Whether the shards in the files cover their tensors, and what to say if they do not."""

from layoutmath.checkpoint.contents.metadata import Checkpoint, Shape, ShardSet, Tensor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.routes import replica_groups
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError


class MissingShard(LayoutError):
    """No file has a shard that is needed."""


def first_gap(shape: Shape, shard_set: ShardSet) -> int | None:
    """A rank whose shard has elements, and is in no file."""
    layout, shape = shard_set.placement.layout, shard_set.placement.transposed(shape)
    if len(shard_set.rows) < layout.mesh.size and 0 not in shape:
        for replicas in replica_groups(shape, layout):
            if shard_set.rows.keys().isdisjoint(replicas) and layout.pieces(shape, replicas[0]):
                return replicas[0]
    return None


def check_coverage(checkpoint: Checkpoint) -> None:
    gaps = {}
    for kind in {tensor._kind for tensor in checkpoint.tensors.values()}:
        ranks = [rank for shard_set in kind.shard_sets if (rank := first_gap(kind.shape, shard_set)) is not None]
        if len(ranks) == len(kind.shard_sets):
            gaps[kind] = ranks[0]
    if gaps:
        first, *others = (tensor for tensor in checkpoint.tensors.values() if tensor._kind in gaps)
        more = f"; there are also gaps in {listing(tensor.name for tensor in others)}" if others else ""
        raise LayoutError(describe_gap(checkpoint, first, gaps[first._kind]) + more)
    if checkpoint._origin.missing_ranks:
        raise LayoutError(f"{checkpoint.path} has no files for rank {listing(checkpoint._origin.missing_ranks)}")


def describe_gap(checkpoint: Checkpoint, tensor: Tensor, rank: int) -> str:
    placement = tensor._kind.shard_sets[0].placement
    layout, shape = placement.layout, placement.transposed(tensor.shape)
    missing = sorted({*layout.copies(shape, rank)} & {*checkpoint._origin.missing_ranks})  # any may have kept it
    why = f"rank_{missing[0]} is missing" if missing else f"rank_{rank} lacks it"
    if missing[1:]:
        why += f", as is rank {listing(missing[1:])}"
    return f"{checkpoint.path}: no file holds {_describe_shard(layout, shape, rank)} of tensor {tensor.name!r}: {why}"


def _describe_shard(layout: Layout, shape: Shape, rank: int) -> str:
    """A shard's place in the tensor, as in `[3, 6) x [0, 4)`."""
    dims = []
    for runs in layout.runs(shape, rank):
        shown = [f"[{start}, {stop})" for start, stop in runs[:3]]
        dims.append("+".join([*shown, "..."] if len(runs) > 3 else shown))
    return ("a flat part of " if layout.flat else "") + (" x ".join(dims) or "its one element")
