"""Sizes and costs for the pipeline tests, and the way from our values to the reference's."""

import numpy as np
from hypothesis import strategies as st

from layoutmath import pipeline
from layoutmath.reference import pipeline as reference

NAMES = ("gpipe", "1f1b", "vpp", "vpp2", "seqpipe", "zero_bubble", "zbv", "dualpipev")
CHUNKS = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipev": 2}


def build(name, stages, micro_batches, chunks=2, slices=2, forward_only=False):
    """A schedule with as much of `chunks` and `slices` as it can take."""
    chunks, slices = CHUNKS.get(name, chunks), slices if name == "seqpipe" else 1
    return pipeline.schedule(
        name, stages=stages, micro_batches=micro_batches, chunks=chunks, slices=slices, forward_only=forward_only
    )


def schedules(stages=5, micro_batches=12, chunks=3, slices=3, forward_only=False):
    sizes = [st.integers(1, most) for most in (stages, micro_batches, chunks, slices)]
    return st.builds(build, st.sampled_from(NAMES), *sizes, st.just(forward_only))


def with_or_without_backwards(*most):
    return schedules(*most) | schedules(*most) | schedules(*most, forward_only=True)


def tables(schedule, rng, low=0, high=9):
    return rng.integers(low, high + 1, (schedule.chunks, schedule.stages)) / 4


def plain(step):
    if isinstance(step, pipeline.Block):
        return reference.Block(step.kind, step.micro, step.piece, step.slice, step.fused)
    producer = step.piece if step.kind == "send" else step.piece + (1 if step.gradient else -1)
    return reference.Transfer("B" if step.gradient else "F", step.micro, producer, step.slice)


def plain_orders(schedule, *, transfers=False):
    steps = schedule.steps if transfers else schedule.order
    return [[plain(step) for step in steps(stage)] for stage in range(schedule.stages)]


def by_piece(schedule, table):
    """A table [chunk][stage] as a dict by piece."""
    placement = schedule.placement
    return {piece: np.asarray(table)[placement[:piece].count(stage), stage] for piece, stage in enumerate(placement)}


def by_block(schedule, table):
    """A table [micro][chunk][stage], or one that broadcasts to it, as a function of a block."""
    rows = np.broadcast_to(table, (schedule.micro_batches, schedule.chunks, schedule.stages))
    by_micro = [by_piece(schedule, row) for row in rows]
    return lambda block: by_micro[block.micro][block.piece]
