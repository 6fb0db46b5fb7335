"""The order in which a transposed piece travels.

In the planner's order, a slot would take one cache line from each row of the sender's shard. A tile has long runs in
both shards. Sender and receiver have the same boxes, and so find the same tiles.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.mpi.collectives.pieces import PeerBoxes

SENDER_RUN, RECEIVER_RUN = 128, 256  # elements: the sides of a tile
LEAST_TILED = 1 << 18  # elements: fewer stay in the caches in any order
MOST_LOOPS = 128  # of a box


class _Loop(NamedTuple):
    turns: int = 1
    src: int = 0  # the strides
    dst: int = 0


class _Stretches(NamedTuple):
    """Equal stretches of a loop: the offsets of the first, a loop over them, and a loop within each."""

    src: int
    dst: int
    across: _Loop
    within: _Loop


def in_tiles(pieces: list[PeerBoxes], rank: int) -> list[PeerBoxes]:
    """The same elements. A rank's copy to itself passes through no slot, and stays as it is."""
    return [
        PeerBoxes(piece.peer, piece.size, _tiled_boxes(piece.boxes))
        if piece.peer != rank and piece.size >= LEAST_TILED
        else piece
        for piece in pieces
    ]


def _tiled_boxes(boxes: NDArray[np.int64]) -> NDArray[np.int64]:
    loops = boxes.shape[1] // 3
    if loops + 2 > MOST_LOOPS:
        return boxes
    rows = []
    for src, dst, *words in boxes.tolist():
        nest = list(map(_Loop, words[:loops], words[loops : 2 * loops], words[2 * loops :]))
        for src_start, dst_start, tiled in _tiles(nest):
            counts, src_strides, dst_strides = zip(
                *(loop if loop.turns > 1 else _Loop() for loop in tiled), strict=True
            )
            rows.append([src + src_start, dst + dst_start, *counts, *src_strides, *dst_strides])
    return np.array(rows, np.int64)


def _tiles(nest: list[_Loop]) -> list[tuple[int, int, list[_Loop]]]:
    """A box as its whole tiles and up to three edges, each with its two offsets and two more loops."""
    along_src = [loop for loop in nest if loop.turns >= SENDER_RUN and loop.src == 1 and loop.dst != 1]
    along_dst = [loop for loop in nest if loop.turns >= RECEIVER_RUN and loop.dst == 1 and loop.src != 1]
    if len(along_src) != 1 or len(along_dst) != 1:
        return [(0, 0, [_Loop(), _Loop(), *nest])]
    others = [loop for loop in nest if loop not in along_src + along_dst]
    return [
        (down.src + right.src, down.dst + right.dst, [*others, down.across, right.across, down.within, right.within])
        for down, right in product(_stretches(along_src[0], SENDER_RUN), _stretches(along_dst[0], RECEIVER_RUN))
    ]


def _stretches(loop: _Loop, length: int) -> list[_Stretches]:
    count, rest = divmod(loop.turns, length)
    across = _Loop(count, length * loop.src, length * loop.dst)
    whole = _Stretches(0, 0, across, loop._replace(turns=length))
    edge = _Stretches(count * across.src, count * across.dst, _Loop(), loop._replace(turns=rest))
    return [whole, edge] if rest else [whole]
