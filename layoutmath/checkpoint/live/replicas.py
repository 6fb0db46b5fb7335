"""One of the ranks that give a shard writes it. Where no layout says that the others' are equal, check it."""

import numpy as np

from layoutmath.checkpoint.contents.metadata import Checkpoint, Tensor, TensorKind
from layoutmath.checkpoint.executor import Executor
from layoutmath.checkpoint.live.offers import DIFFERS
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sinks.item_checksums import ItemChecksums
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError


def check_replicas(executor: Executor, group: Group, job: Checkpoint, stages_stand_alone: bool) -> None:
    with group.together():
        own, keys = [], []
        stages: dict[TensorKind, tuple[TensorKind, str] | None] = {}
        for tensor in job.tensors.values():
            if tensor._kind not in stages:
                stages[tensor._kind] = _own_stage(tensor._kind, group.rank, stages_stand_alone)
            if (stage := stages[tensor._kind]) is not None:
                kind, key = stage
                on_stage = Tensor(tensor.name, kind, tensor._table, tensor._first_row)
                own.append(Placed(on_stage, tensor.name, kind.shard_sets[0].placement))
                keys.append(key)
        plan = CheckpointPlan(job, own, group.rank, prefer=group.rank)
        sums = ItemChecksums(plan.sizes)
        executor.run(plan, sums)
        crcs = sums.of(np.arange(len(own))).tolist()
    found = group.share_distinct([[entry.name, key, crc] for entry, key, crc in zip(own, keys, crcs, strict=True)])
    first: dict[tuple[str, str], int] = {}
    for rank, theirs in zip(found.first_ranks, found.values, strict=True):
        for name, key, crc in theirs:
            if first.setdefault((name, key), crc) == crc:
                continue
            if job.tensors[name]._kind.shard_sets[0].placement.assumed:
                way_out = f"give it one, or {DIFFERS}"
                raise LayoutError(f"tensor {name!r} has no layout, but is different on rank {rank}; {way_out}")
            raise LayoutError(
                f"tensor {name!r} is on several meshes, but is different on that of rank {rank}; give each mesh's a"
                " name of its own, or one layout for all"
            )


def _own_stage(kind: TensorKind, rank: int, stages_stand_alone: bool) -> tuple[TensorKind, str] | None:
    """If this rank's shard is to be compared: the kind with only its mesh, and a key that equal shards share."""
    if not kind.shard_sets[0].placement.assumed and (len(kind.shard_sets) == 1 or stages_stand_alone):
        return None
    for shard_set in kind.shard_sets:
        if rank in shard_set.rows:
            layout, axes, *_ = shard_set.placement
            cuts = axes, layout.dims, layout.flat, layout.mesh.axes, layout.mesh.coordinates(rank)
            is_by_cuts = layout.shape is None and not shard_set.placement.assumed
            key = cuts if is_by_cuts else layout.runs(shard_set.placement.transposed(kind.shape), rank)
            return TensorKind(kind.dtype, kind.shape, (shard_set,)), repr(key)
    return None
