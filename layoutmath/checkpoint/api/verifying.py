"""Check a checkpoint against itself, or against another."""

import warnings
from collections.abc import Collection

from layoutmath.checkpoint import opening
from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sinks.comparison import compare
from layoutmath.checkpoint.storage import PathLike
from layoutmath.distributed.group import SoloGroup
from layoutmath.errors import LayoutError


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
    executor, wanted = Executor(memory, threads), opening.Skip(skip)
    first = opening.open_checkpoint(source, src, model, wanted)
    both = [first]
    if other is not None:
        both.append(opening.open_checkpoint(other, dst, model, wanted, option="--to"))
        _compare_tensors(*both)
        _compare_values(*both)
    wanted.warn_of_unused(*both)
    executor.read_from(*both)
    for side in both:
        compare(executor, first, list(side.tensors.values()), read_all=other is None)
    for side in both:
        opening.check_unchanged(side._origin)
    executor.check_sums(SoloGroup())
    return first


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
    ours, theirs = ({**side._origin.notes, **side.values} for side in (first, second))
    for name in {**first.values, **second.values}:
        if name not in ours or name not in theirs:
            has, lacks = (first, second) if name in ours else (second, first)
            raise LayoutError(f"the value {name!r} is in {has.path}, but not in {lacks.path}; leave it out with --skip")
        one, two = ours[name], theirs[name]
        if not same_value(one, two):
            raise LayoutError(f"the value {name!r} is {one!r:.80} in {first.path}, but {two!r:.80} in {second.path}")
    warn_of_unread([name for name, value in first.values.items() if isinstance(value, Opaque)])


def warn_of_unread(names: Collection[str]) -> None:
    if names:
        warnings.warn(f"these are never read, and so are not compared: {listing(names, 1000)}", stacklevel=4)
