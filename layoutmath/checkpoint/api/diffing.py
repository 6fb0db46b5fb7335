"""List all that differs between two checkpoints."""

from collections.abc import Collection, Iterator
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint import opening
from layoutmath.checkpoint.api.verifying import warn_of_unread
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Opaque, Tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.parsing import blame
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sinks.errors import ErrorMeter, Errors
from layoutmath.checkpoint.storage import PathLike
from layoutmath.checkpoint.training import checkpoints as training
from layoutmath.checkpoint.training.state import EMBEDDING, HEAD
from layoutmath.distributed.group import SoloGroup
from layoutmath.errors import LayoutError


class Mismatch(NamedTuple):
    """A tensor or a value that differs: its `name`, and a sentence that says `how`.

    Where the elements of two tensors were compared, `elements` counts those beyond the tolerance, and the largest error
    among them is `max_error`, at `position`. It is infinite where only one of the two is finite, or only one is NaN.

    >>> from layoutmath.checkpoint import Mismatch
    >>> Mismatch("w", "only in the first").max_error is None
    True
    """

    name: str
    how: str
    elements: int | None = None
    max_error: float | None = None
    position: tuple[int, ...] | None = None


def diff(
    source: PathLike,
    other: PathLike,
    *,
    src: Spec = None,
    dst: Spec = None,
    only: str | None = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    atol: float = 0,
    rtol: float = 0,
    memory: int | str = MEMORY,
    threads: int | None = None,
) -> list[Mismatch]:
    """Every tensor and value that differs between two checkpoints, in any formats, layouts and dtypes, by name.

    Elements are compared as numbers, and NaN equals NaN. `a` of `source` and `b` of `other` differ if
    `abs(a - b) > atol + rtol * abs(b)`. `src` describes `source` and `dst` describes `other`; they and the other
    options are as for `reshard`. `only` applies to both, so their trainers' names need not agree.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     checkpoint.save(folder / "a", {"w": np.array([1, 2, 3], "float16")})
    ...     checkpoint.save(folder / "b", {"w": np.array([1, 2.01, 3.5], "float32")})
    ...     [mismatch] = checkpoint.diff(folder / "a", folder / "b", atol=0.1)
    >>> mismatch.name, mismatch.how
    ('w', '1 of 3 elements, by up to 0.5, at [2]')
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not isinstance(tolerance, Real):
            raise TypeError(f"{name} must be a number, not {type(tolerance).__name__} {tolerance!r:.40}")
        if not 0 <= float(tolerance) < np.inf:
            raise LayoutError(f"{name} is {tolerance}, but must be finite and not negative")
    executor, wanted = Executor(memory, threads), opening.Skip(skip)
    needs_optimizer = training.is_of_optimizer(only)
    first = opening.open_checkpoint(source, src, model, wanted, needs_optimizer=needs_optimizer)
    second = opening.open_checkpoint(other, dst, model, wanted, option="--to", needs_optimizer=needs_optimizer)
    wanted.warn_of_unused(first, second)
    executor.read_from(first, second)
    if only is not None:
        first, second = _named_alike(training.only(first, only), training.only(second, only))
    for side in (first, second):
        placing.check_state(side)

    found = list(_without_reading(first, second))
    pairs = [(a, b) for name, a in first.tensors.items() if (b := second.tensors.get(name)) and _comparable(a, b)]
    # The wider of each pair is made in the executor's buffers, so that the other fits in a spare one.
    swapped = [b._kind.dtype.bits > a._kind.dtype.bits for a, b in pairs]
    wider = [b if swap else a for (a, b), swap in zip(pairs, swapped, strict=True)]
    narrower = [a if swap else b for (a, b), swap in zip(pairs, swapped, strict=True)]
    plan, others = (CheckpointPlan(first, [Placed(own, own.name, WHOLE) for own in side]) for side in (wider, narrower))
    meter = ErrorMeter(plan, others, atol, [(rtol, 0) if swap else (0, rtol) for swap in swapped])
    executor.run(plan, meter)
    for side in (first, second):
        opening.check_unchanged(side._origin)
    executor.check_sums(SoloGroup())
    found += [_measured(tensor, errors) for tensor, errors in zip(wider, meter.errors, strict=True) if errors.count]
    return sorted(found)


def _named_alike(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """An export has transformers' names where its run has the trainer's, and a tied head only as the embedding."""
    are_disjoint = first.tensors.keys().isdisjoint(second.tensors)
    if are_disjoint and (config := documents.config_of(first._origin) or documents.config_of(second._origin)):
        first, second = (_as_exported(side, config) for side in (first, second))
    return _with_head_of(first, second), _with_head_of(second, first)


def _as_exported(side: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    with blame(side.path):
        return training.as_transformers_has_them(side, config)


def _with_head_of(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    """If only `other` has a head, and the configuration of `side` ties it, the embedding stands for it."""
    embedding = side.tensors.get(other._origin.ties.get(HEAD, EMBEDDING))
    lacks_head = HEAD in other.tensors and HEAD not in side.tensors
    if not lacks_head or embedding is None or not documents.ties_head(documents.config_of(side._origin)):
        return side
    return training.with_parameters(side, side.tensors | {HEAD: embedding}, {})


def _comparable(a: Tensor, b: Tensor) -> bool:
    """Elements that are packed below a byte are compared by their bits."""
    is_packed = min(a._kind.dtype.bits, b._kind.dtype.bits) < 8
    return a.shape == b.shape and (a.dtype == b.dtype or not is_packed)


def _measured(tensor: Tensor, errors: Errors) -> Mismatch:
    if tensor._kind.dtype.bits < 8:
        return Mismatch(tensor.name, f"{errors.count:,} of {tensor.nbytes:,} bytes of packed elements")
    index = [int(at) for at in np.unravel_index(errors.position, tensor.shape)]
    how = f"{errors.count:,} of {prod(tensor.shape):,} elements, by up to {errors.largest:.3g}, at {index}"
    return Mismatch(tensor.name, how, errors.count, errors.largest, tuple(index))


def _without_reading(first: Checkpoint, second: Checkpoint) -> Iterator[Mismatch]:
    """What the tables of contents show."""
    ours, theirs = ({**side.values, **side.tensors} for side in (first, second))
    unread = []
    for name in {**ours, **theirs}:
        a, b = ours.get(name), theirs.get(name)
        if name not in ours or name not in theirs:
            yield Mismatch(name, f"only in the {'first' if name in ours else 'second'}")
        elif isinstance(a, Opaque) and isinstance(b, Opaque):
            unread.append(name)
        elif _differ_in_headers(a, b):
            yield Mismatch(name, f"{_shown(a)} in the first, but {_shown(b)} in the second")
    warn_of_unread(unread)


def _differ_in_headers(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not _comparable(a, b)
    return isinstance(a, Tensor) or isinstance(b, Tensor) or not same_value(a, b)


def _shown(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} {leaf.shape}"
    return leaf.what if isinstance(leaf, Opaque) else f"{leaf!r:.80}"
