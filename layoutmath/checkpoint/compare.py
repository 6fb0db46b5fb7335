"""Compare stored shards with what another checkpoint, or another copy, says that they should be."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint import boxes, reading
from layoutmath.checkpoint.assemble import PER_RANK_STATE
from layoutmath.checkpoint.moves import BAND, Move, Step, choose_sources, in_windows, move_to, route
from layoutmath.checkpoint.parsing import same_value
from layoutmath.checkpoint.reading import PathLike
from layoutmath.checkpoint.schemes import Spec
from layoutmath.checkpoint.stored import WHOLE, Checkpoint, Holding, Stored, Tensor
from layoutmath.checkpoint.stream import MEMORY, Bytes, Stream, Worker
from layoutmath.checkpoint.team import Team
from layoutmath.errors import LayoutError


class _Check(NamedTuple):
    step: Step
    stored: Stored  # the shard that should be what the step makes


def verify(
    source: PathLike,
    other: PathLike | None = None,
    *,
    src: Spec = None,
    dst: Spec = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    memory: int | str = MEMORY,
    threads: int | None = None,
) -> Checkpoint:
    """Check that two checkpoints, in any layouts and formats, hold the same tensors, bit for bit.

    All the copies of each shard must agree, and all checksums hold; without `other`, only that is checked. The first
    difference raises a `LayoutError`. `src` describes `source` and `dst` describes `other`, as for `reshard`. Padding
    is not compared, nor a non-tensor value that only one side has. Returns what `inspect` does for `source`.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     checkpoint.save(folder / "a", {"w": np.array([1, 2, 3])}, {})
    ...     checkpoint.save(folder / "b", {"w": np.array([1, 2, 4])}, {})
    ...     checkpoint.verify(folder / "a", folder / "b")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    layoutmath.errors.LayoutError: tensor 'w' differs at [2]: 3 in ...a/rank_0/model.safetensors, but 4 in ...
    """
    stream = Stream(memory, threads)
    first = reading.read(source, src, model, reading.all_but(skip))
    both = [first]
    if other is not None:
        both.append(reading.read(other, dst, model, reading.all_but(skip)))
        _compare_contents(*both)
    pairs = [
        (tensor, holding)
        for name, tensor in first.tensors.items()
        for side in both
        for holding in side.tensors[name]._holdings
    ]
    _compare(stream, first, pairs)
    for _, holding in pairs:
        for stored in holding.shards.values():
            stream.will_check(stored)
    stream.check_sums(Team(None))
    return first


def check_assumptions(stream: Stream, checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Tensors that the source's strategy does not know were taken to be the same on all ranks. See that they are."""
    tensors = [checkpoint.tensors[name] for name in names]
    pairs = [(tensor, tensor._holdings[0]) for tensor in tensors if tensor._holdings[0].placement.assumed]
    # A checksum may cover a whole file, which is too much to read for the step counter of a rank that is not needed.
    # A dry run reads these too, so that it refuses what the real one would.
    settings, stream.checks, stream.dry = (stream.checks, stream.dry), False, False
    _compare(stream, checkpoint, pairs, f"; {PER_RANK_STATE}")
    stream.checks, stream.dry = settings


def _compare_contents(first: Checkpoint, second: Checkpoint) -> None:
    for name in (*first.tensors, *second.tensors):
        a, b = first.tensors.get(name), second.tensors.get(name)
        if a is None or b is None:
            has, lacks = (second, first) if a is None else (first, second)
            raise LayoutError(f"tensor {name!r} is in {has.path}, but not in {lacks.path}")
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise LayoutError(
                f"tensor {name!r} is {a.dtype} {a.shape} in {first.path}, but {b.dtype} {b.shape} in {second.path}"
            )
    for name in filter(second.values.__contains__, first.values):
        one, two = first.values[name], second.values[name]
        if not same_value(one, two):
            raise LayoutError(f"the value {name!r} is {one!r:.80} in {first.path}, but {two!r:.80} in {second.path}")


def _compare(stream: Stream, truth: Checkpoint, pairs: Iterable[tuple[Tensor, Holding]], advice: str = "") -> None:
    """Each holding's shards against the tensor that it is paired with, which is one of `truth`'s."""
    moves = {move_to(truth, tensor, holding.placement, None): holding.shards for tensor, holding in pairs}
    choose_sources(list(moves))

    def checks(move: Move, shards: Mapping[int, Stored]) -> Iterator[_Check]:
        cells = min(stream.room // 2, stream.room if move.turned else BAND) // move.tensor._dtype.cell
        for index, target in enumerate(move.route.targets):
            for stored in (shards[rank] for rank in target.ranks if rank in shards):
                if not all(move.sources[source] is stored for source, _ in target.parts):
                    yield from (_Check(step, stored) for step in in_windows(move, index, cells))

    def work(worker: Worker, check: _Check) -> None:
        (_, start, stop), size = check.step.windows[0], check.step.nbytes
        found, expected = np.split(worker.band(2 * size), 2)
        everything = boxes.as_stored(boxes.whole(check.stored.shape), check.stored)
        worker.gather(found, check.stored, boxes.clip(everything, "dst", start, stop))
        expected[:] = found  # so that padding, which is not filled in, is equal
        worker.fill(expected, check.step, pad=False)
        if np.bitwise_xor(expected, found, out=expected).max():
            at = int(np.minimum(expected, 1, out=expected).argmax()) // check.stored.dtype.cell
            worker.fill(expected, check.step, pad=False)
            raise LayoutError(_describe(check, at, expected, found) + advice)

    stream.run((check for move, shards in moves.items() for check in checks(move, shards)), work)


def _describe(check: _Check, at: int, expected: Bytes, found: Bytes) -> str:
    """`at` is the cell of the step's window that differs."""
    move, dtype, window = check.step.move, check.stored.dtype, check.step.windows[0]
    target = move.route.targets[window.target]
    element = (window.start + at) * dtype.cell * 8 // dtype.bits

    def origin(parts: Iterable[tuple[int, Any]]) -> tuple[int, int]:
        clipped = ((source, boxes.clip(own, "dst", element, element + 1)) for source, own in parts)
        return next((source, inside[0].src_offset) for source, inside in clipped if inside)

    def value(data: Bytes) -> str:
        cell = data[at * dtype.cell :][: dtype.cell]
        return f"byte 0x{cell[0]:02x}" if dtype.bits < 8 else str(cell.view(dtype.to_numpy())[0])

    shape = move.placement.transposed(move.tensor.shape)
    _, flat = origin(route(shape, WHOLE, move.placement.layout, None, target.ranks[0]).targets[0].parts)
    index = move.placement.restored(tuple(flat // prod(shape[dim + 1 :]) % shape[dim] for dim in range(len(shape))))
    return (
        f"tensor {move.tensor.name!r} differs at {list(index)}: {value(expected)} in"
        f" {move.sources[origin(target.parts)[0]].path}, but {value(found)} in {check.stored.path}"
        + " (in their bits)"
        * (value(expected) == value(found))
    )
