"""One order for all the blocks and transfers of a step.

Stages that each follow their part of one order cannot deadlock, even when every transfer blocks both sides: the
earliest unfinished event always has all its stages waiting at it. To lose little time as well, we time the schedule
with nominal costs, and put each transfer at the first moment when both of its stages are between blocks.
"""

import numpy as np
from numpy.typing import NDArray

from layoutmath.pipeline.clock import Clock
from layoutmath.pipeline.orders import KINDS, BlockTable

NOMINAL = np.array([1.0, 2.0, 1.0, 1.0])  # F, B, I and W


def order_events(table: BlockTable) -> NDArray[np.int32]:
    """Rows of (block, receiver): send the block's result to that stage or, for -1, run the block."""
    blocks, placement = table.blocks, np.array(table.placement)
    end_time, start = Clock(table).timeline(np.tile(NOMINAL, (1, len(placement), 1)))
    end = start + NOMINAL[blocks["kind"]]
    fused = np.flatnonzero(blocks["fused"])
    start[fused + 1], end[fused] = start[fused], end[fused + 1]
    stage = placement[blocks["piece"]]
    producer, consumer = dependencies(table)
    crossing = stage[producer] != stage[consumer]
    producer, consumer = producer[crossing], consumer[crossing]

    # With the stages' timelines laid end to end, one search finds the block that any stage is running at any moment.
    origin = stage * (end_time + 1)
    all_starts, all_ends = origin + start, origin + end
    moment, deadline = end[producer], start[consumer]
    unsettled = np.flatnonzero(moment < deadline)
    while len(unsettled):
        before = moment[unsettled]
        for side in (consumer, producer):
            zero = origin[side[unsettled]]
            running = np.searchsorted(all_starts, zero + moment[unsettled]) - 1
            free = np.where(running < 0, 0, all_ends[running] - zero)
            moment[unsettled] = np.clip(free, moment[unsettled], deadline[unsettled])
        unsettled = unsettled[moment[unsettled] > before]

    # Within a moment come the even links, the odd links, then the blocks, so that transfers do not queue in a chain.
    link = np.minimum(blocks["piece"][producer], blocks["piece"][consumer])
    order = np.argsort(np.concatenate([3 * start + 2, 3 * moment + link % 2]), kind="stable")
    events = np.empty((len(order), 2), np.int32)
    events[:, 0] = np.concatenate([np.arange(len(blocks)), producer])[order]
    events[:, 1] = np.concatenate([np.full(len(blocks), -1), stage[consumer]])[order]
    return events


def dependencies(table: BlockTable) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The blocks that hand a result to a neighbouring piece, and the blocks that take those results."""
    passing = np.flatnonzero(table.blocks["kind"] != KINDS.index("W"))
    blocks = table.blocks[passing]
    index = np.empty((2, table.micro_batches, table.slices, len(table.placement)), np.intp)
    is_backward = (blocks["kind"] != KINDS.index("F")).astype(np.intp)
    index[is_backward, blocks["micro"], blocks["slice"], blocks["piece"]] = passing
    forward, backward = index
    if table.forward_only:
        return forward[..., :-1].ravel(), forward[..., 1:].ravel()
    producer = np.concatenate([forward[..., :-1], backward[..., 1:]], axis=None)
    consumer = np.concatenate([forward[..., 1:], backward[..., :-1]], axis=None)
    return producer, consumer
