"""Give a rank of a running job its shards."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint import opening, transforms
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.metadata import Checkpoint, Opaque
from layoutmath.checkpoint.parsing import integer, integer_option, listing
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sinks.arrays import Arrays
from layoutmath.checkpoint.sinks.comparison import check_assumptions, compare
from layoutmath.checkpoint.storage import PathLike
from layoutmath.core.arrays import as_output
from layoutmath.core.overlaps import Alias, find_overlaps
from layoutmath.distributed.group import as_group
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

Array = NDArray[Any]


def load(
    source: PathLike,
    dst: Spec = None,
    *,
    src: Spec = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    rank: int | None = None,
    out: Mapping[str, Any] | None = None,
    checksums: bool = True,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> dict[str, Any]:
    """Read one rank's shards of a checkpoint, in whatever layout it asks for, and nothing else.

    `dst` is a dict of a `Layout` for each name to load, or `None` for a whole tensor or a plain value; a name that the
    checkpoint lacks is an error. Or it is a strategy or a rule file, which loads all that `rank` holds; or `None`,
    which loads everything whole. A tensor whose mesh lacks `rank` is not in the result.

    `rank` is by default `comm`'s. With `comm`, all its ranks call this, they check each checksum once between them,
    and an error on one is raised on all. `out` has arrays or torch CPU tensors to fill in place, by name. `memory` caps
    the buffers beside the results. The other options are as for `reshard`.

    >>> import layoutmath as lm, numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> rows = lm.Layout(lm.Mesh({"tp": 3}), ("tp",))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.arange(6), "step": 7})
    ...     checkpoint.load(pathlib.Path(folder, "saved"), {"w": rows, "step": None}, rank=1)
    {'w': array([2, 3]), 'step': 7}
    """
    group = as_group(comm)
    with group.together():
        executor = Executor(memory, threads, checks=checksums)
        kept = opening.Skip(skip)
        rank = None if rank is None else integer_option(rank, "rank")
        asked = dst if shardings.is_table(dst) else None
        checkpoint = opening.open_checkpoint(
            source, src, model, lambda name: kept(name) and (asked is None or name in asked)
        )
        placing.check_state(checkpoint)
        sharding = shardings.resolve(dst, checkpoint._origin.model, max(group.size, (rank or 0) + 1))
        if rank is None and comm is None and (sharding.ranks or 1) > 1:
            raise LayoutError(f"the layouts are for {sharding.ranks} ranks; say which this is with rank= or comm=")
        rank = integer(group.rank if rank is None else rank, "rank", 0, sharding.ranks - 1) if sharding.ranks else 0
        values = _values(checkpoint, list(filter(kept, asked or ())))
        kept.warn_of_unused(checkpoint)

        checkpoint = sharding.transformed(checkpoint)
        placed = [entry for entry in placing.place(checkpoint, sharding) if rank in entry.placement.layout.mesh]
        plan = CheckpointPlan(checkpoint, placed, rank)
        arrays = _outputs(plan, out or {})
        check_assumptions(executor, checkpoint, (tensor for tensor, _, _ in placed))
        items = np.ones(len(placed), bool)
        for tie in _ties(arrays) if out else ():
            _check_tie(executor, checkpoint, placed, rank, tie)
            items[tie.second] = False

    with group.together():
        executor.run(plan, Arrays(list(arrays.values())), np.flatnonzero(items))
        opening.check_unchanged(checkpoint._origin)
    executor.check_sums(group)
    return {**arrays, **(out or {}), **values}


def _values(checkpoint: Checkpoint, asked: Sequence[str]) -> dict[str, Any]:
    values = {name: value for name, value in checkpoint.values.items() if not isinstance(value, Opaque)}
    if absent := [name for name in asked if name not in checkpoint.tensors and name not in values]:
        raise LayoutError(f"{checkpoint.path} has no tensor or plain value {listing(absent)}")
    if lost := [name for name in checkpoint.values if name not in values]:
        warnings.warn(f"pickled objects are never loaded, so these are left out: {listing(lost, 1000)}", stacklevel=3)
    return values


def _outputs(plan: CheckpointPlan, out: Mapping[str, Any]) -> dict[str, Array]:
    """The array for each item of one rank's plan."""
    arrays: dict[str, Array] = {}
    for (tensor, name, _), target in zip(plan.placed, plan.target_of.tolist(), strict=True):
        try:
            if name in arrays:
                raise LayoutError(f"the rules give this name to {tensor.name!r} too")
            dtype, shape = tensor._kind.dtype.to_numpy(), plan.targets[target].shape
            array = arrays[name] = as_output(out[name], "out") if name in out else np.empty(shape, dtype)
            if (array.dtype, array.shape) != (dtype, shape):
                raise LayoutError(f"this rank's shard is {dtype} {shape}, but out has {array.dtype} {array.shape}")
        except LayoutError as error:
            raise LayoutError(f"tensor {name!r}: {error}") from None
    if unfilled := [name for name in out if name not in arrays]:
        raise LayoutError(f"out has {listing(unfilled)}, but this rank loads no such tensor")
    return arrays


def _ties(arrays: Mapping[str, Array]) -> list[Alias]:
    """Outputs that are one array. Those that overlap in any other way are refused."""
    names, listed = list(arrays), list(arrays.values())
    return find_overlaps(list(map(_addresses, listed)), 0, listed.__getitem__, lambda at: f"out[{names[at]!r}]")[1]


def _addresses(array: Array) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return first, first + (sum(map(abs, reaches)) + array.itemsize if array.size else 0)


def _check_tie(executor: Executor, checkpoint: Checkpoint, placed: Sequence[Placed], rank: int, tie: Alias) -> None:
    """Before the array is touched, see that both names would put the same into it."""
    name = placed[tie.first].name
    first, second = (
        transforms.extract(placed[at].tensor, name, placed[at].placement, rank) for at in (tie.first, tie.second)
    )
    compare(executor, transforms.with_tensors(checkpoint, [first]), [second], explain=lambda _: str(tie.broken()))
