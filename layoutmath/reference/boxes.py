"""Tables of strided boxes, as lists of the pairs of positions that they copy."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]  # a position in src, and one in dst


def pairs(table: NDArray[np.int64]) -> list[Pair]:
    found = []
    for row in table:
        counts, src_strides, dst_strides = row[2:].reshape(3, table.shape[1] // 3).tolist()
        for turns in itertools.product(*map(range, counts)):
            src = int(row[0]) + sum(turn * stride for turn, stride in zip(turns, src_strides, strict=True))
            dst = int(row[1]) + sum(turn * stride for turn, stride in zip(turns, dst_strides, strict=True))
            found.append((src, dst))
    return found


def clip(table: NDArray[np.int64], side: int, start: int, stop: int) -> list[Pair]:
    return [pair for pair in pairs(table) if start <= pair[side] < stop]


def source_ranges(table: NDArray[np.int64], gap: int) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for position in sorted({src for src, _ in pairs(table)}):
        continues = bool(ranges) and position - ranges[-1][1] <= gap
        start = ranges.pop()[0] if continues else position
        ranges.append((start, position + 1))
    return ranges


def restride(table: NDArray[np.int64], side: int, shape: Sequence[int], strides: Sequence[int]) -> list[Pair]:
    places = [int(np.dot(index, strides)) for index in np.ndindex(*shape)]
    return [(places[src], dst) if side == 0 else (src, places[dst]) for src, dst in pairs(table)]
