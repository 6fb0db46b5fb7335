"""Compare stored shards with what another checkpoint, or another copy, says that they should be."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layoutmath.checkpoint import boxes, reading
from layoutmath.checkpoint.assemble import PER_RANK_STATE
from layoutmath.checkpoint.moves import BAND, Move, Step, choose_sources, in_windows, move_to, route
from layoutmath.checkpoint.parsing import listing, same_value
from layoutmath.checkpoint.reading import PathLike
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.stored import WHOLE, Checkpoint, Holding, Opaque, Placement, Stored, Tensor
from layoutmath.checkpoint.stream import MEMORY, Bytes, Stream, Worker
from layoutmath.checkpoint.team import Team
from layoutmath.core.values import Box
from layoutmath.errors import LayoutError

_Layer = list[tuple[Stored, list[Box]]]  # shards, each with its boxes into the whole tensor


class _Check(NamedTuple):
    step: Step
    layers: list[_Layer]  # each should agree with what the step makes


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
    """Check that two checkpoints, in any layouts and formats, hold the same tensors, bit for bit, and the same values.

    All the copies of each shard must agree, and all checksums hold; without `other`, only that is checked. The first
    difference raises a `LayoutError`. `src` describes `source` and `dst` describes `other`, as for `reshard`. Padding
    is not compared, nor are pickled objects, which a warning names. Returns what `inspect` does for `source`.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     checkpoint.save(folder / "a", {"w": np.array([1, 2, 3])})
    ...     checkpoint.save(folder / "b", {"w": np.array([1, 2, 4])})
    ...     checkpoint.verify(folder / "a", folder / "b")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    layoutmath.errors.LayoutError: tensor 'w' differs at [2]: 3 in ...a/rank_0/model.safetensors, but 4 in ...
    """
    if other is None and dst is not None:
        raise LayoutError(
            "--to (dst=) describes the other checkpoint, but there is none; describe this one with --from"
        )
    stream = Stream(memory, threads)
    first = reading.read(source, src, model, reading.all_but(skip))
    both = [first]
    if other is not None:
        both.append(reading.read(other, dst, model, reading.all_but(skip), option="--to"))
        _compare_tensors(*both)
        _compare_values(*both)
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


def _compare_tensors(first: Checkpoint, second: Checkpoint) -> None:
    for name in (*first.tensors, *second.tensors):
        a, b = first.tensors.get(name), second.tensors.get(name)
        if a is None or b is None:
            has, lacks = (second, first) if a is None else (first, second)
            raise LayoutError(f"tensor {name!r} is in {has.path}, but not in {lacks.path}")
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise LayoutError(
                f"tensor {name!r} is {a.dtype} {a.shape} in {first.path}, but {b.dtype} {b.shape} in {second.path}"
            )


def _compare_values(first: Checkpoint, second: Checkpoint) -> None:
    # What safetensors keeps as metadata, a .ckpt keeps as text values.
    ours, theirs = ({**side._metadata, **side.values} for side in (first, second))
    for name in {**first.values, **second.values}:
        if name not in ours or name not in theirs:
            has, lacks = (first, second) if name in ours else (second, first)
            raise LayoutError(f"the value {name!r} is in {has.path}, but not in {lacks.path}; leave it out with --skip")
        one, two = ours[name], theirs[name]
        if not same_value(one, two):
            raise LayoutError(f"the value {name!r} is {one!r:.80} in {first.path}, but {two!r:.80} in {second.path}")
    if unread := [name for name, value in first.values.items() if isinstance(value, Opaque)]:
        warnings.warn(f"these are never read, and so are not compared: {listing(unread, 1000)}", stacklevel=3)


def _layers(tensor: Tensor, holding: Holding) -> list[_Layer]:
    """Stored shards, in sets that do not overlap: as a rule the first copy of each, then the second, and so on."""
    placement = holding.placement
    stacks, covered = [], 0
    for target in route(tensor.shape, WHOLE, placement.layout, placement.axes, None).targets:
        parts = [boxes.reverse(box) for _, own in target.parts for box in own]
        covered += sum(prod(box.shape) for box in parts)
        copies = [holding.shards[rank] for rank in target.ranks if parts and rank in holding.shards]
        stacks.append([(stored, boxes.as_stored(parts, stored)) for stored in copies])
    if covered > prod(tensor.shape):  # different shards share elements, such as the repeated heads of a fused weight
        return [[shard] for stack in stacks for shard in stack]
    return [[shard for shard in layer if shard] for layer in zip_longest(*stacks)]


def _compare(stream: Stream, truth: Checkpoint, pairs: Iterable[tuple[Tensor, Holding]], advice: str = "") -> None:
    """Make each of `truth`'s tensors band by band, lay the paired holdings' shards over it, and see what changes."""
    holdings: dict[str, list[Holding]] = {}
    for tensor, holding in pairs:
        holdings.setdefault(tensor.name, []).append(holding)
    moves = [move_to(truth, truth.tensors[name], Placement(name, WHOLE), None) for name in holdings]
    choose_sources(moves)

    def checks(move: Move) -> Iterator[_Check]:
        layers = [layer for holding in holdings[move.tensor.name] for layer in _layers(move.tensor, holding)]
        # The very shards that the tensor is made from need no comparing.
        layers = [layer for layer in layers if {stored for stored, _ in layer} != set(move.sources.values())]
        turned = move.turned or any(holding.placement.axes for holding in holdings[move.tensor.name])
        cells = min(stream.room // 2, stream.room if turned else BAND) // move.tensor._dtype.cell
        return (_Check(step, layers) for step in in_windows(move, 0, cells) if layers)

    def work(worker: Worker, check: _Check) -> None:
        (_, start, stop), cell = check.step.windows[0], check.step.move.tensor._dtype.cell
        expected, found = np.split(worker.band(2 * check.step.nbytes), 2)
        worker.fill(expected, check.step)
        for layer in check.layers:
            inside = [
                (stored, clipped) for stored, parts in layer if (clipped := boxes.clip(parts, "dst", start, stop))
            ]
            if not inside:
                continue
            found[:] = expected
            for stored, parts in inside:
                worker.gather(found, stored, parts)
            if np.bitwise_xor(expected, found, out=found).max():
                at = _first_nonzero(found) // cell
                ours = expected[at * cell :][:cell]
                theirs = ours ^ found[at * cell :][:cell]
                raise LayoutError(_describe(check.step.move, layer, start + at, ours, theirs) + advice)

    stream.run((check for move in moves for check in checks(move)), work)


def _first_nonzero(data: Bytes) -> int:
    blocks = ((start, data[start : start + 4096]) for start in range(0, len(data), 4096))
    return next(start + int(block.nonzero()[0][0]) for start, block in blocks if block.any())


def _describe(move: Move, layer: _Layer, cell: int, expected: Bytes, found: Bytes) -> str:
    """`cell` is the one that differs, counted in the whole tensor."""
    dtype, shape = move.tensor._dtype, move.tensor.shape

    def value(data: Bytes) -> str:
        return f"byte 0x{data[0]:02x}" if dtype.bits < 8 else str(data.view(dtype.to_numpy())[0])

    def holder(shards: _Layer) -> Path:
        return next(stored.path for stored, parts in shards if boxes.clip(parts, "dst", cell, cell + 1))

    sources = [(move.sources[source], parts) for source, parts in move.route.targets[0].parts]
    origin = holder([(stored, boxes.as_stored(parts, stored)) for stored, parts in sources])
    element = cell * dtype.cell * 8 // dtype.bits
    index = [element // prod(shape[dim + 1 :]) % shape[dim] for dim in range(len(shape))]
    return (
        f"tensor {move.tensor.name!r} differs at {index}: {value(expected)} in {origin}, but {value(found)} in"
        f" {holder(layer)}" + " (in their bits)" * (value(expected) == value(found))
    )
