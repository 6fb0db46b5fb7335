"""Count the bytes that a plan would read, without going through each of a model's thousands of equal experts."""

import numpy as np

from layoutmath.checkpoint.chunks import File
from layoutmath.checkpoint.executor import Executor, Sink
from layoutmath.checkpoint.planner import BUFFER, CheckpointPlan
from layoutmath.distributed.group import Group


def count_reads(executor: Executor, plan: CheckpointPlan, group: Group) -> None:
    """Add them to the `bytes_read` of an executor that is dry.

    A large tensor is read on its own. So among the large tensors of a batch, those that come straight from files and
    have no checksums to finish all take as many bytes as the first.
    """
    table = plan.rows.table
    is_plain = np.array([isinstance(chunk, File) and chunk.checksums is None for chunk in table.chunks], bool)
    is_large = np.bincount(plan.placed_of, plan.sizes, len(plan.placed)) > BUFFER
    is_counted = np.zeros(len(plan.placed), bool)
    for members, rows in zip(plan.grouping.members(), plan.source_rows, strict=True):
        members = members[is_large[members]]
        alike = members[is_plain[table.chunk_of[np.add.outer(plan.rows.first[members], rows)]].all(axis=1)]
        if len(alike) > 1:
            before = executor.bytes_read
            executor.run(plan, Sink(), np.flatnonzero(plan.placed_of == alike[0]), share=group)
            executor.bytes_read += (executor.bytes_read - before) * (len(alike) - 1)
            is_counted[alike] = True
    executor.run(plan, Sink(), np.flatnonzero(~is_counted[plan.placed_of]), share=group)
