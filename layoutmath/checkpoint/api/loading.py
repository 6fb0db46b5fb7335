"""Give a rank of a running job its shards."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from layoutmath.checkpoint import opening, transforms
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.live import requests
from layoutmath.checkpoint.live.shards import Array
from layoutmath.checkpoint.live.sharing import Sharing, describe_source
from layoutmath.checkpoint.live.teams import Teams
from layoutmath.checkpoint.parsing import integer, integer_option, listing
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sinks.arrays import Arrays
from layoutmath.checkpoint.sinks.comparison import check_assumptions, compare
from layoutmath.checkpoint.storage import PathLike
from layoutmath.checkpoint.transforms import casting
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.core.overlaps import Alias, find_overlaps
from layoutmath.distributed.background import wait_for_the_end
from layoutmath.distributed.group import TorchGroup, as_group
from layoutmath.distributed.private import private_group
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints


def load(
    source: PathLike,
    dst: Spec = None,
    *,
    src: Spec = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    rank: int | None = None,
    out: Any = None,
    cast: bool = False,
    checksums: bool = True,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: Any = None,
) -> Any:
    """Read one rank's shards of a checkpoint, in whatever layout it asks for, and nothing else.

    With `out`, a state such as `save` takes, this fills that state in place and returns it. Its DTensors and JAX arrays
    say which shards are wanted. What cannot be changed, such as a JAX array or a tuple, is replaced. A name that the
    checkpoint lacks is an error, and one that no rank asks for gets a warning, unless `skip` has it.

    Without `out`, the result is a dict by name, or the nested state that `save` was given. If `out` is a flat dict of
    plain arrays, they are filled and take their places in that dict.

    - `dst`: the layouts of plain arrays. A dict has a `Layout` for each name to load, or `None` for a whole tensor or a
      plain value. A strategy or a rule file loads all that `rank` holds. A tensor whose mesh lacks `rank` is left out.
    - `comm`: an MPI `Communicator` or a torch process group, all of whose ranks make this call. They share the reading
      and pass shards on, each checksum is checked once, and an error on one rank is raised on all.
    - `rank`: by default `comm`'s.
    - `cast`: convert floating tensors to the dtypes that `out` has. Otherwise another dtype is an error.
    - `memory`: caps the buffers beside the results. The other options are as for `reshard`.

    >>> import layoutmath as lm, numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> rows = lm.Layout(lm.Mesh({"tp": 3}), ("tp",))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.arange(6), "step": 7})
    ...     checkpoint.load(pathlib.Path(folder, "saved"), {"w": rows, "step": None}, rank=1)
    {'w': array([2, 3]), 'step': 7}
    """
    group = as_group(comm)
    with group.together("load"):
        wait_for_the_end()  # of a save in the background
        executor = Executor(memory, threads, checks=checksums)
        rank = None if rank is None else integer_option(rank, "rank")
        request = requests.request_for(dst, out, opening.Skip(skip), group)
        checkpoint = opening.open_checkpoint(source, src, model, request.wants)
        request.meet(checkpoint)
        executor.read_from(checkpoint)
        sharding = shardings.resolve(request.spec, checkpoint._origin.model, max(group.size, (rank or 0) + 1))
        if rank is None and comm is None and (sharding.ranks or 1) > 1:
            raise LayoutError(f"the layouts are for {sharding.ranks} ranks; say which this is with rank= or comm=")
        place = group.rank if rank is None else rank
        rank = integer(place, "rank", 0, sharding.ranks - 1) if sharding.ranks else 0
        values = request.values(place, sharding.ranks or group.size)

        checkpoint = sharding.transformed(request.narrowed())
        placed = [entry for entry in placing.place(checkpoint, sharding) if rank in entry.placement.layout.mesh]
        placed = request.chosen(placed)
        if cast:
            placed = _cast(placed, request.arrays)
        plan = CheckpointPlan(checkpoint, placed, rank)
        arrays = _outputs(plan, request)
        check_assumptions(executor, checkpoint, (tensor for tensor, _, _ in placed))
        items = _without_ties(executor, checkpoint, placed, rank, arrays) if out else np.arange(len(placed))
        what = describe_source(checkpoint, src, request.spec, checksums=checksums)

    request.warn_of_unasked(placed)
    carrier = private_group(comm) if isinstance(group, TorchGroup) else group
    outputs = list(arrays.values())
    teams = Teams(carrier, checkpoint, plan, outputs, what)
    sharing = Sharing(carrier, plan, teams.form(items, rank), what)
    teams.fill(executor)
    with group.together():
        executor.run(plan, Arrays(outputs), sharing.own)
        opening.check_unchanged(checkpoint._origin)
    executor.check_sums(group)
    sharing.spread(outputs)
    executor.warn_of_overflows(group)  # also without `cast`, which other ranks may give
    with group.together():
        return request.result(arrays, values)


def _cast(placed: Sequence[Placed], out: Mapping[str, Array]) -> list[Placed]:
    """Each floating tensor in the floating dtype that `out` has for it."""
    result = list(placed)
    wanted = Batches(out[name].dtype.name if name in out and own.dtype in TARGETS else "" for own, name, _ in placed)
    for dtype, members in zip(wanted.keys, wanted.members(), strict=True):
        if dtype in TARGETS:
            tensors = casting.cast_tensors([placed[at].tensor for at in members], dtypes.BY_NAME[dtype])
            for at, tensor in zip(members, tensors, strict=True):
                result[at] = placed[at]._replace(tensor=tensor)
    return result


def _outputs(plan: CheckpointPlan, request: requests.Request) -> dict[str, Array]:
    """The array for each item of one rank's plan."""
    arrays: dict[str, Array] = {}
    for (tensor, name, _), target in zip(plan.placed, plan.target_of.tolist(), strict=True):
        try:
            if name in arrays:
                raise LayoutError(f"the rules give this name to {tensor.name!r} too")
            dtype, shape = tensor._kind.dtype.to_numpy(), plan.targets[target].shape
            array = arrays[name] = request.arrays[name] if name in request.arrays else np.empty(shape, dtype)
            if (array.dtype, array.shape) != (dtype, shape):
                can_cast = array.shape == shape and {dtype.name, array.dtype.name} <= set(TARGETS)
                raise LayoutError(
                    f"this rank's shard is {dtype} {shape}, but out has {array.dtype} {array.shape}"
                    + ("; cast=True converts it" if can_cast else "")
                )
        except LayoutError as error:
            raise LayoutError(f"tensor {name!r}: {error}") from None
    if unfilled := [name for name in request.arrays if name not in arrays]:
        raise LayoutError(f"out has {listing(unfilled)}, but this rank loads no such tensor")
    return arrays


def _without_ties(
    executor: Executor, checkpoint: Checkpoint, placed: Sequence[Placed], rank: int, arrays: Mapping[str, Array]
) -> Ints:
    """The items to read: of those that fill one array, the first."""
    is_read = np.ones(len(placed), bool)
    for tie in _ties(arrays):
        _check_tie(executor, checkpoint, placed, rank, tie)
        is_read[tie.second] = False
    return np.flatnonzero(is_read)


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
