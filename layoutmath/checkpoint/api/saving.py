"""Write the shards of a running job. Its arrays are put together as a checkpoint's files are, and then written."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint import chunks, dtypes, formats, opening, side_files
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.formats.base import Output
from layoutmath.checkpoint.metadata import Checkpoint, Contents, Shape, Tensor, TensorKind, check_storable
from layoutmath.checkpoint.parsing import as_name, as_shape, blame, is_plain, listing
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sharding.assemble import assemble
from layoutmath.checkpoint.sharding.base import LayoutTable, Sharding
from layoutmath.checkpoint.sharding.coverage import first_gap
from layoutmath.checkpoint.sinks.files import ItemChecksums, Writer
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.core.arrays import as_array
from layoutmath.core.layout import Layout
from layoutmath.distributed.group import Group, as_group
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

Array = NDArray[Any]


def save(
    output: PathLike,
    shards: Mapping[str, Any],
    src: Spec = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    format: str = "safetensors",
    model: PathLike | None = None,
    overwrite: bool = False,
    mode: int = 0o700,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> None:
    """Write a job's shards to the new folder `output`, each byte once. It appears whole, or not at all.

    Every rank of `comm` calls this with its `shards`: arrays or torch CPU tensors by name, and plain values such as a
    step number. `src` is a dict of a `Layout` for each name, or a strategy or a rule file. A name without a layout must
    be the same on every rank that gives it. `shapes` are the whole shapes, with the names and the order of dims that
    `shards` has, needed only for layouts that pad, repeat or flatten. Of the ranks that hold the same shard one writes
    it, chosen to even out their bytes. The other options are as for `reshard`.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.arange(3), "step": 7})
    ...     checkpoint.load(pathlib.Path(folder, "saved"))
    {'w': array([0, 1, 2]), 'step': 7}
    """
    group = as_group(comm)
    with group.together():
        executor, destination = Executor(memory, threads), locate(output)
        writes = formats.writer_of(format)
        arrays, values = _sort_out(shards)
        model_folder = None if model is None else opening.model_folder(destination, model)
        given = {} if src is None else src
        table = {name: layout for name, layout in given.items() if layout} if shardings.is_table(given) else None
        offer = _offer(arrays, values, table or {}, shapes or {})
    offers = group.share(offer)

    with group.together():
        sharding = shardings.resolve(given, model_folder) if table is None else _joint_table(offers)
        if (sharding.ranks or 1) != group.size:
            raise LayoutError(f"{sharding.label}: it takes {sharding.ranks or 1} ranks, but the job has {group.size}")
        if sharding.has_transforms:
            raise LayoutError(f"{sharding.label} has transforms, but save writes tensors as they are; use reshard")
        job = assemble(Path("the job"), format, _contents(offers, group.rank, arrays), sharding, lambda _: True)
        if job._origin.missing_names:
            missing = listing(job._origin.missing_names)
            raise LayoutError(f"there is a layout for {missing}, which no rank gave a shard of")
        result = _plan(job, sharding, group.rank)
        if model_folder is not None:
            result = result._replace(side_files=side_files.model_files(model_folder))
        writer = Writer(writes, result, destination, overwrite=overwrite, mode=mode)
    if group.size > 1:
        group.agree("the output or the options", (str(destination), overwrite, mode, format))
        _check_unlisted(executor, group, job)
    with writer.writing(group), group.together():
        executor.run(result.plan, writer, result.items[result.ranks == group.rank])


def _sort_out(shards: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    if not isinstance(shards, Mapping) or not all(isinstance(name, str) for name in shards):
        raise TypeError("shards must be a dict of arrays and values by name")
    arrays, values = {}, {}
    for name, shard in shards.items():
        if not isinstance(shard, np.generic) and is_plain(shard):
            values[as_name(name)] = shard
            continue
        array = as_array(np.asarray(shard) if isinstance(shard, np.generic) else shard, f"shards[{name!r}]")
        with blame(f"tensor {name!r}"):
            dtypes.from_numpy(array.dtype)
        arrays[as_name(name)] = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    return arrays, values


def _offer(
    arrays: Mapping[str, Array],
    values: Mapping[str, Any],
    table: Mapping[str, Layout],
    shapes: Mapping[str, Sequence[int]],
) -> dict[str, Any]:
    """What a rank tells the others of its part."""
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(table.values()))}
    for layout in numbers:
        check_storable(layout)
    return {
        "arrays": {name: (dtypes.from_numpy(array.dtype).name, array.shape) for name, array in arrays.items()},
        "values": values,
        "layouts": [layout.to_dict() for layout in numbers],
        "table": {name: numbers[layout] for name, layout in table.items()},
        "shapes": {name: as_shape([*map(operator.index, shape)]) for name, shape in shapes.items()},
    }


def _joint_table(offers: Sequence[Mapping[str, Any]]) -> LayoutTable:
    """The layouts that any rank gave. Pipeline stages may give one name different ones, on ranks of their own."""
    table: dict[str, list[Layout]] = {}
    for rank, offer in enumerate(offers):
        layouts = [Layout.from_dict(data) for data in offer["layouts"]]
        for name, number in offer["table"].items():
            known, layout = table.setdefault(name, []), layouts[number]
            if layout not in known:
                if clash := [other for other in known if any(member in other.mesh for member in layout.mesh.ranks)]:
                    raise LayoutError(f"rank {rank} gives tensor {name!r} {layout}, but another rank gives {clash[0]}")
                known.append(layout)
    return LayoutTable(table, len(offers))


def _joint_shapes(offers: Sequence[Mapping[str, Any]]) -> dict[str, Shape]:
    """The whole shapes that any rank gave."""
    shapes: dict[str, Shape] = {}
    for rank, offer in enumerate(offers):
        for name, shape in offer["shapes"].items():
            if shapes.setdefault(name, tuple(shape)) != tuple(shape):
                raise LayoutError(f"rank {rank} gives tensor {name!r} the shape {tuple(shape)}, not {shapes[name]}")
    if unknown := [name for name in shapes if not any(name in offer["arrays"] for offer in offers)]:
        raise LayoutError(f"shapes has {listing(unknown)}, which no rank gave a shard of; use the names in shards")
    return shapes


def _contents(offers: Sequence[Mapping[str, Any]], own_rank: int, arrays: Mapping[str, Array]) -> dict[int, Contents]:
    """What each rank holds. Only this rank's arrays can be read here."""
    ranks, shapes = {}, _joint_shapes(offers)
    for rank, offer in enumerate(offers):
        elsewhere, entries = chunks.Absent(f"rank {rank}"), {}
        for name, (dtype, shape) in offer["arrays"].items():
            chunk = chunks.Array(arrays[name], f"rank {rank}") if rank == own_rank else elsewhere
            entries[name] = (dtypes.BY_NAME[dtype], tuple(shape)), (chunk, 0)
        ranks[rank] = Contents.of(entries)
        ranks[rank].values, ranks[rank].shapes = offer["values"], shapes
    return ranks


def _plan(job: Checkpoint, sharding: Sharding, rank: int) -> Output:
    """Every shard stays in its placement, and is written by one of the ranks that gave it."""
    placed = []
    stages: dict[TensorKind, list[TensorKind]] = {}
    for tensor in placing.in_file_order(job):
        if tensor._kind not in stages:
            stages[tensor._kind] = _stages_to_write(tensor._kind, sharding)
        for kind in stages[tensor._kind]:
            on_stage = Tensor(tensor.name, kind, tensor._table, tensor._first_row)
            placed.append(Placed(on_stage, tensor._stored_name, kind.shard_sets[0].placement))
    plan = CheckpointPlan(job, placed, prefer=rank)
    return Output.without_replicas(job, sharding, plan, *plan.holders(only_stored=True))._replace(for_rank=rank)


def _stages_to_write(kind: TensorKind, sharding: Sharding) -> list[TensorKind]:
    whole = [shard_set for shard_set in kind.shard_sets if first_gap(kind.shape, shard_set) is None]
    if not sharding.stages_stand_alone:
        whole = [max(whole, key=lambda shard_set: bool(shard_set.rows))]
    return [TensorKind(kind.dtype, kind.shape, (shard_set,)) for shard_set in whole]


def _check_unlisted(executor: Executor, group: Group, job: Checkpoint) -> None:
    """A tensor without a layout must be the same on every rank that gives it."""
    with group.together():
        stored = ((tensor, tensor._kind.shard_sets[0]) for tensor in job.tensors.values())
        own = [Placed(tensor, tensor.name, at) for tensor, (at, rows) in stored if at.assumed and group.rank in rows]
        plan = CheckpointPlan(job, own, group.rank, prefer=group.rank)
        sums = ItemChecksums(plan.sizes)
        executor.run(plan, sums)
        crcs = dict(zip((entry.name for entry in own), sums.of(np.arange(len(own))).tolist(), strict=True))
    first: dict[str, int] = {}
    for rank, theirs in enumerate(group.share(crcs)):
        for name, crc in theirs.items():
            if first.setdefault(name, crc) != crc:
                raise LayoutError(f"tensor {name!r} has no layout, but is different on rank {rank}; give it one")
