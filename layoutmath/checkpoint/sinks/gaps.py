"""Where in the files the bytes of a portion go, and in which order files that cannot seek are filled."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint.formats.base import FileLayout
from layoutmath.checkpoint.planner import Portion
from layoutmath.models.batches import Ints, expand, positions_by_value, starts_of


class Stretch(NamedTuple):
    """The `before` bytes of skeleton that end at `position`, and then `size` bytes from `place` in the buffer."""

    position: int
    before: int
    place: int
    size: int


class Write(NamedTuple):
    file: int
    offset: int
    stretches: Sequence[Stretch]


class Gaps:
    """The gaps of some files that take any bytes, file by file. `order` has the selected ones item by item.

    What a skeleton has before a gap is written with it, so that small neighbours are one write.
    """

    def __init__(self, files: Sequence[FileLayout], items: int) -> None:
        count = sum(np.count_nonzero(file.sizes) for file in files)
        self.item, self.file = np.empty((2, count), np.int32)
        self.start, self.size, self.position, self.offset = np.empty((4, count), np.int64)
        rows = slice(0, 0)
        for number, file in enumerate(files):
            filled = np.flatnonzero(file.sizes)
            rows = slice(rows.stop, rows.stop + len(filled))
            self.item[rows], self.file[rows] = file.items[filled], number
            self.start[rows], self.size[rows] = file.starts[filled], file.sizes[filled]
            self.position[rows] = file.positions[filled]
            self.offset[rows] = self.position[rows] + starts_of(self.size[rows])[:-1]
        self.items = items
        self.select(np.arange(count, dtype=np.int32))

    def select(self, gaps: Ints) -> Ints:
        """Fill only these from now on. Returns their items."""
        counts = np.bincount(self.item[gaps], minlength=self.items)
        self.order = gaps[np.argsort(self.item[gaps], kind="stable")]
        self.first_of_item = starts_of(counts)
        return np.flatnonzero(counts)

    def _between(self, gaps: Ints) -> Ints:
        """For each gap, the bytes of skeleton since the one before it in its file, or since the file's start."""
        follows = (gaps > 0) & (self.file[gaps - 1] == self.file[gaps])
        between: Ints = self.position[gaps] - np.where(follows, self.position[gaps - 1], 0)
        return between

    def writes(self, portion: Portion) -> Iterator[Write]:
        """One for each stretch of a file, in the order of the files and of their bytes."""
        first = self.first_of_item[portion.items]
        ranges, rows = expand(first, self.first_of_item[portion.items + 1] - first)
        in_file_order = np.argsort(self.order[rows], kind="stable")
        ranges, gap = ranges[in_file_order], self.order[rows[in_file_order]]
        starts = np.maximum(portion.starts[ranges], self.start[gap])
        sizes = np.minimum((portion.starts + portion.sizes)[ranges], self.start[gap] + self.size[gap]) - starts
        ranges, gap, starts, sizes = (column[sizes > 0] for column in (ranges, gap, starts, sizes))
        if not len(gap):
            return
        places = starts + (portion.places - portion.starts)[ranges]
        before = np.where(starts == self.start[gap], self._between(gap), 0)
        offsets = self.offset[gap] + starts - self.start[gap] - before

        files = self.file[gap]
        new_write = np.append(True, (files[1:] != files[:-1]) | (offsets[1:] != (offsets + before + sizes)[:-1]))
        new_run = new_write | (before > 0) | np.append(True, places[1:] != (places + sizes)[:-1])
        heads = np.flatnonzero(new_run)
        columns = self.position[gap[heads]], before[heads], places[heads], np.add.reduceat(sizes, heads)
        stretches = list(map(Stretch, *(column.tolist() for column in columns)))
        for start, stop in pairwise([*np.flatnonzero(new_write[heads]).tolist(), len(stretches)]):
            yield Write(int(files[heads[start]]), int(offsets[heads[start]]), stretches[start:stop])

    def passes(self, tensor_of: Ints, side_by_side: Callable[[int], int]) -> list[Ints]:
        """The gaps in groups, such that the portions of one group after another fill each file from start to end.

        A pass goes through its tensors in order. Files that are open at once each take a lane, and a pass has as many
        lanes as `side_by_side` allows of those that are wanted. A file that goes back to an earlier tensor stays open,
        and goes on in the next pass.
        """
        tensors, item, stops = tensor_of[self.item], self.item, self.start + self.size
        goes_on = (tensors[1:] > tensors[:-1]) | ((item[1:] == item[:-1]) & (self.start[1:] >= stops[:-1]))
        turns = np.cumsum(np.append(False, ~goes_on))[: len(item)]
        firsts, lasts = (np.flatnonzero(np.diff(self.file, **{end: -1})) for end in ("prepend", "append"))
        goes_back = turns[lasts] > turns[firsts]
        lanes = _lanes(np.where(goes_back, -1, tensors[firsts]), np.where(goes_back, len(tensor_of), tensors[lasts]))
        groups = lanes // side_by_side(int(lanes.max(initial=0)) + 1)
        numbers = turns + np.repeat(groups * len(item) - turns[firsts], lasts - firsts + 1)
        return [gaps for _, gaps in positions_by_value(numbers)]


def _lanes(firsts: Ints, lasts: Ints) -> Ints:
    """The fewest lanes for these closed intervals, such that those of one lane do not meet."""
    lanes = np.zeros(len(firsts), np.int64)
    busy: list[tuple[int, int]] = []  # the end of each lane, and its number
    for number in np.argsort(firsts, kind="stable").tolist():
        lanes[number] = heapq.heappop(busy)[1] if busy and busy[0][0] < firsts[number] else len(busy)
        heapq.heappush(busy, (int(lasts[number]), int(lanes[number])))
    return lanes
