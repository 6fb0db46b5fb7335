"""Fill arrays in memory, one for each item."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from layoutmath.checkpoint.contents.chunks import Reader, boxes_of_range, bytes_of
from layoutmath.checkpoint.executor import Sink
from layoutmath.checkpoint.planner import Portion
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.core.kernels.boxes import DST
from layoutmath.core.kernels.copy import copy_table


class Arrays(Sink):
    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        self.bytes = [bytes_of(array) for array in arrays]

    def own_buffer(self, portion: Portion) -> Bytes | None:
        target = self.bytes[int(portion.items[0])]
        if len(portion.items) == 1 and target.flags.c_contiguous:
            return target[int(portion.starts[0]) :][: portion.nbytes]
        return None

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        for item, start, size, place in zip(*(column.tolist() for column in (*portion, portion.places)), strict=True):
            target, made = self.bytes[item], data[place : place + size]
            if target.flags.c_contiguous:
                target[start : start + size] = made
            else:
                copy_table(target, made, boxes_of_range(target.shape, DST, start, size), threads=1)
