"""Cut a plan's strided boxes down to the part that a buffer holds, and find the bytes that they need from a file."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.stored import Shape, Stored
from layoutmath.core.values import Box
from layoutmath.errors import LayoutError

Side = Literal["src", "dst"]
Loop = tuple[int, int, int]  # a count, and its strides in the source and in the destination


def _box(src: int, dst: int, loops: Sequence[Loop]) -> Box:
    counts, src_strides, dst_strides = zip(*loops, strict=True) if loops else ((), (), ())
    return Box(counts, src, src_strides, dst, dst_strides)


def _loops(box: Box) -> list[Loop]:
    """Those that do repeat."""
    return [loop for loop in zip(box.shape, box.src_strides, box.dst_strides, strict=True) if loop[0] > 1]


def _c_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def whole(shape: Shape) -> list[Box]:
    """An array onto itself."""
    return [Box(shape, 0, _c_strides(shape), 0, _c_strides(shape))] if prod(shape) else []


def reverse(box: Box) -> Box:
    return Box(box.shape, box.dst_offset, box.dst_strides, box.src_offset, box.src_strides)


def _merged(box: Box) -> Box:
    """The same box, in as few loops as it takes."""
    loops: list[Loop] = []
    for count, src, dst in sorted(_loops(box), key=lambda loop: loop[2]):
        if loops and (src, dst) == (loops[-1][0] * loops[-1][1], loops[-1][0] * loops[-1][2]):
            loops[-1] = (count * loops[-1][0], *loops[-1][1:])
        else:
            loops.append((count, src, dst))
    return _box(box.src_offset, box.dst_offset, loops[::-1])


def as_stored(boxes: Iterable[Box], stored: Stored) -> list[Box]:
    """Boxes of a shard's elements in C order, as boxes of the cells that its file has."""
    if stored.strides is not None:
        boxes = [_restrided(box, stored.shape, stored.strides) for box in boxes]
    merged = [_merged(box) for box in boxes]
    return [_packed(box, stored) for box in merged] if stored.dtype.bits < 8 else merged


def _restrided(box: Box, shape: Shape, strides: Shape) -> Box:
    def moved(flat: int) -> int:
        return sum(flat // step % length * stride for step, length, stride in zip(steps, shape, strides, strict=True))

    steps = _c_strides(shape)
    return box._replace(src_offset=moved(box.src_offset), src_strides=tuple(map(moved, box.src_strides)))


def _packed(box: Box, stored: Stored) -> Box:
    """Elements that are narrower than a byte can move only in runs that begin and end with one."""

    def in_bytes(*elements: int) -> list[int]:
        if any(count * stored.dtype.bits % 8 for count in elements):
            raise LayoutError(f"{stored.dtype.name} is packed below a byte, and this layout would cut or turn a byte")
        return [count * stored.dtype.bits // 8 for count in elements]

    *outer, (count, src_step, dst_step) = _loops(box) or [(1, 1, 1)]
    src, dst, run = in_bytes(box.src_offset, box.dst_offset, count if src_step == dst_step == 1 else 1)
    strides = [in_bytes(*loop[1:]) for loop in outer]
    return _box(src, dst, [*((loop[0], a, b) for loop, (a, b) in zip(outer, strides, strict=True)), (run, 1, 1)])


def stays(box: Box) -> bool:
    """Whether it puts every element where it was."""
    return box.src_offset == box.dst_offset and all(src == dst for _, src, dst in _loops(box))


def run_length(box: Box) -> int:
    """The size of a box that is one run on both sides, or else 0."""
    loops = _loops(box)
    return prod(box.shape) if not loops or (len(loops) == 1 and loops[0][1:] == (1, 1)) else 0


def clip(boxes: Iterable[Box], side: Side, start: int, stop: int, to: int = 0) -> list[Box]:
    """The parts of `boxes` that lie in `[start, stop)` on one side, moved on that side so that `start` is at `to`."""
    which = 1 if side == "src" else 2

    def parts(src: int, dst: int, loops: list[Loop]) -> Iterator[Box]:
        first = src if which == 1 else dst
        last = first + sum((loop[0] - 1) * loop[which] for loop in loops)
        if start <= first and last < stop:
            yield _box(src + (to - start) * (which == 1), dst + (to - start) * (which == 2), loops)
        elif first < stop and start <= last:
            # Of the outermost loop's turns, those in the middle are inside, and those at either end reach over.
            (count, src_step, dst_step), *inner = loops
            step = loops[0][which]
            reach = last - first - (count - 1) * step
            touching = range(max(-((first + reach - start) // step), 0), min((stop - 1 - first) // step + 1, count))
            low, high = max(-((first - start) // step), 0), min((stop - 1 - first - reach) // step + 1, count)
            ends: Iterable[int] = touching
            if low < high:
                yield from parts(src + low * src_step, dst + low * dst_step, [(high - low, src_step, dst_step), *inner])
                ends = (*range(touching.start, low), *range(high, touching.stop))
            for turn in ends:
                yield from parts(src + turn * src_step, dst + turn * dst_step, inner)

    return [
        part
        for box in boxes
        for part in parts(box.src_offset, box.dst_offset, sorted(_loops(box), key=lambda loop: -loop[which]))
    ]


def source_runs(boxes: Iterable[Box], gap: int) -> list[tuple[int, int]]:
    """The `(start, stop)` runs that cover the boxes' source side, in order. Gaps of at most `gap` are covered too."""
    starts, stops = [], []
    for box in boxes:
        first, length = np.array([box.src_offset]), 1
        for count, step, _ in sorted(_loops(box), key=lambda loop: loop[1]):
            if step - length <= gap:
                length += (count - 1) * step
            else:
                first = np.add.outer(np.arange(count) * step, first).ravel()
        starts.append(first)
        stops.append(first + length)
    start, stop = np.sort(np.concatenate(starts)), np.sort(np.concatenate(stops))
    apart = start[1:] - stop[:-1] > gap
    return list(
        zip([int(start[0]), *start[1:][apart].tolist()], [*stop[:-1][apart].tolist(), int(stop[-1])], strict=True)
    )


def table(boxes: Sequence[Box]) -> NDArray[np.int64]:
    """As the copy kernel takes them."""
    loops = max(len(box.shape) for box in boxes)
    rows = []
    for box in boxes:
        ones, zeros = (1,) * (loops - len(box.shape)), (0,) * (loops - len(box.shape))
        rows.append(
            (box.src_offset, box.dst_offset, *ones, *box.shape, *zeros, *box.src_strides, *zeros, *box.dst_strides)
        )
    return np.array(rows, np.int64)
