"""Write the shards of a running job. Its arrays are put together as a checkpoint's files are, and then written."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint import formats, opening
from layoutmath.checkpoint.api.resharding import reshard
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.formats.base import Output
from layoutmath.checkpoint.live import offers, snapshots
from layoutmath.checkpoint.live.replicas import check_replicas
from layoutmath.checkpoint.opening import side_files
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.storage.local import LOCAL
from layoutmath.checkpoint.training import trees
from layoutmath.distributed.background import Handle
from layoutmath.distributed.group import Group, as_group
from layoutmath.distributed.private import private_group
from layoutmath.errors import LayoutError


class _Request(NamedTuple):
    destination: Location
    format: str
    model: Location | None
    overwrite: bool
    mode: int
    executor: Executor


def save(
    output: PathLike,
    shards: Any,
    src: Spec = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    format: str = "safetensors",
    model: PathLike | None = None,
    overwrite: bool = False,
    mode: int = 0o700,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: Any = None,
    async_op: bool = False,
) -> Handle | None:
    """Write a job's state to the new folder `output`, each byte once. It appears whole, or not at all.

    Every rank of `comm`, an MPI `Communicator` or a torch process group, calls this with its `shards`. That is a dict,
    nested as deeply as you like, or a JAX pytree. It holds arrays, DTensors, plain values, a `PerRank`, and objects
    with `state_dict`, such as a module, its optimizer and a scheduler. A name is the keys joined by dots.

    - `src`: the layouts of plain arrays, as a dict of a `Layout` for each name, a strategy or a rule file. DTensors and
      JAX's arrays carry their own. What has no layout must be the same on every rank that gives it.
    - `shapes`: the whole shapes by name, in the shards' order of dims, for layouts that pad, repeat or flatten.
    - `async_op`: return a handle as soon as the shards are copied. Its `wait` raises a failure on every rank; if nobody
      waits, the next save does. A job that exits first finishes the save.

    Of the ranks that hold the same shard one writes it, chosen to even out their bytes. The other options are as for
    `reshard`.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"model": {"w": np.arange(3)}, "step": 7})
    ...     checkpoint.load(pathlib.Path(folder, "saved"))
    {'model': {'w': array([0, 1, 2])}, 'step': 7}
    """
    group = as_group(comm)
    with group.together("save(async_op=True)" if async_op else "save"):
        snapshots.finish_last()
        executor, destination = Executor(memory, threads), locate(output)
        model_folder = None if model is None else opening.model_folder(destination, model)
        if formats.writer_of(format).needs_config and not documents.read_config(model_folder):
            raise LayoutError(f"format={format!r} needs the model's config.json; give its folder as model=")
        request = _Request(destination, format, model_folder, overwrite, mode, executor)
        offer = offers.offer_of(shards, src, shapes or {}, group)
        if async_op:
            offer = offer._replace(arrays=snapshots.copy(offer.arrays))
            request = request._replace(
                destination=_anchored(destination), model=model_folder and _anchored(model_folder)
            )
    if async_op:
        return snapshots.start(partial(_save, private_group(comm), offer, request))
    _save(group, offer, request)
    return None


def _anchored(place: Location) -> Location:
    """The job may change its working directory while a thread saves."""
    return Location(LOCAL, place.path.absolute()) if place.store is LOCAL else place


def _save(group: Group, own: offers.Offer, request: _Request) -> None:
    with group.together():
        rules = offers.rules_of(own.spec, request.model)
    options = str(request.destination), request.overwrite, request.mode, request.format, request.model is None
    group.agree("the output, src or the options", (options, rules))
    offered = offers.Offers.shared(own, group)
    with group.together():
        plan = offers.plan_for(offered.descriptions, group.rank, own.spec, request.model, rules)
        output = plan.output._replace(source=replace(plan.job, values=offered.joint_values()))
        if request.model is not None:
            output = output._replace(side_files=side_files.model_files(request.model))
    with plan.reading(own.arrays):
        if group.size > 1:
            check_replicas(request.executor, group, plan.job, output.sharding.stages_stand_alone)
        if formats.writer_of(request.format).keeps_shards(output.plan):
            _write(group, output, request)
        else:
            _write_and_convert(group, output, request)


def _write(group: Group, output: Output, request: _Request) -> None:
    with group.together():
        format = formats.writer_of(request.format)
        output = output._replace(source=format.prepare(output.source))
        writer = Writer(format, output, request.destination, overwrite=request.overwrite, mode=request.mode)
    with writer.writing(group), group.together():
        writer.fill(request.executor)


def _write_and_convert(group: Group, output: Output, request: _Request) -> None:
    """For a format that needs other pieces than the ranks have: they write theirs beside it, and convert those."""
    destination, executor = request.destination, request.executor
    with ExitStack() as stack:
        with group.together():
            side_files.check_replaceable(destination, request.overwrite, output.side_files)
            scratch = stack.enter_context(destination.store.scratch(destination.path)) if group.rank == 0 else ""
        shards = Location(destination.store, Path(group.share(str(scratch))[0], "shards"))
        _write(
            group,
            _with_structure(output),
            request._replace(destination=shards, format=formats.DEFAULT),
        )
        reshard(
            str(shards),
            str(destination),
            format=request.format,
            overwrite=request.overwrite,
            mode=request.mode,
            memory=executor.memory,
            threads=executor.threads,
            comm=group,
        )


def _with_structure(output: Output) -> Output:
    """Even a flat one, by which the conversion knows a job's own keys from those of another trainer."""
    job = output.source
    structure = job._origin.structure or dict.fromkeys([*job.tensors, *job.values], trees.LEAF)
    return output._replace(source=replace(job, _origin=replace(job._origin, structure=structure)))
