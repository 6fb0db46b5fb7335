"""Count the bytes that a plan would read, without going through each of a model's thousands of equal experts."""

from collections import defaultdict

import numpy as np

from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.executor import Executor, Sink
from layoutmath.checkpoint.planner import BUFFER, CheckpointPlan
from layoutmath.distributed.group import Group


def count_reads(executor: Executor, plan: CheckpointPlan, group: Group) -> None:
    """Add them to the `bytes_read` of an executor that is dry.

    A large tensor is read on its own. So those that are read by the same boxes, straight from files that have no
    checksums to finish, all take as many bytes as the first.
    """
    table = plan.rows.table
    is_plain = np.array([isinstance(chunk, File) and chunk.checksums is None for chunk in table.chunks], bool)
    is_large = np.bincount(plan.placed_of, plan.sizes, len(plan.placed)) > BUFFER
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for batch, members, rows in zip(plan.batches, plan.grouping.members(), plan.source_rows, strict=True):
        members, route = members[is_large[members]], batch.route
        stored = table.chunk_of[np.add.outer(plan.rows.first[members], rows)]
        key = route.plan.shape, route.table.tobytes(), route.first_box.tobytes(), route.source_of.tobytes()
        alike[key] += members[is_plain[stored].all(axis=1)].tolist()

    is_counted = np.zeros(len(plan.placed), bool)
    for entries in alike.values():
        if len(entries) < 2:
            continue
        before = executor.bytes_read
        executor.run(plan, Sink(), np.flatnonzero(plan.placed_of == entries[0]), share=group)
        executor.bytes_read += (executor.bytes_read - before) * (len(entries) - 1)
        is_counted[entries] = True
    executor.run(plan, Sink(), np.flatnonzero(~is_counted[plan.placed_of]), share=group)
