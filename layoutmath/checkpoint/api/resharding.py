"""Convert a checkpoint on disk from one layout to another."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint import casting, formats, opening, side_files
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.api import explaining, resuming
from layoutmath.checkpoint.api.counting import count_reads
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.formats.base import Output
from layoutmath.checkpoint.metadata import Checkpoint
from layoutmath.checkpoint.parsing import integer, integer_option, listing, parse_size
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.sinks.comparison import check_assumptions
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.checkpoint.training import checkpoints as training
from layoutmath.distributed.group import as_group
from layoutmath.errors import LayoutError
from layoutmath.models.batches import distinct

MAX_FILE_SIZE = "5GB"


class Report(NamedTuple):
    """What `reshard` did, or would do. `source_ranks` are those that it takes shards from, if the source has ranks.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     checkpoint.save(folder / "a", {"w": np.zeros(1000)})
    ...     checkpoint.reshard(folder / "a", folder / "b", dry_run=True)
    Report(tensors=1, files=1, bytes_read=8000, bytes_written=8104, source_ranks=(0,))
    """

    tensors: int
    """The number of tensors in the output."""
    files: int
    """The number of weight files in the output."""
    bytes_read: int
    """The bytes of tensors that are read from the source."""
    bytes_written: int
    """The size of the output's weight files, headers included."""
    source_ranks: tuple[int, ...]


def reshard(
    source: PathLike,
    output: PathLike,
    *,
    src: Spec = None,
    dst: Spec = None,
    format: str | None = None,
    only: str | None = None,
    dtype: str | None = None,
    keep_dtype: Collection[str] = (),
    dequantize: bool = False,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    rank: int | None = None,
    copies: bool = True,
    max_file_size: int | str = MAX_FILE_SIZE,
    overwrite: bool = False,
    resume: bool = False,
    mode: int = 0o700,
    checksums: bool = True,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: Any = None,
    dry_run: bool = False,
    explain: Callable[[list[explaining.Explanation]], object] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Write the checkpoint `source` to the new folder `output`, in another layout. It appears whole, or not at all.

    `src` and `dst` give the layouts before and after. Each is a MindSpore strategy (a `Strategy`, or what makes one),
    a rule file, sizes such as `"tp=4"` for a known model, or a dict of a `Layout` for each name. `src` is needed only
    for rank folders that we did not write. With `dst` each rank gets `output/rank_N/`; without, tensors are whole.

    - `format`: `"safetensors"` or `"ckpt"`, by default `"ckpt"` only if the source is; `"huggingface"`, a folder that
      transformers loads; or what a trainer resumes from, such as `"dcp"` or `"deepspeed"`.
    - `only`: one tensor for each parameter, under the model's own name: `"weights"`, `"master"`, or a state of the
      optimizer, such as `"exp_avg"`.
    - `dtype`, `keep_dtype`: cast floating tensors, but for the names in the output that match these glob patterns.
    - `dequantize`: multiply FP8 weights by their scales, into `dtype` or else bfloat16.
    - `model`: the folder with `config.json` and the tokenizer, if that is not `source`.
    - `skip`: glob patterns of names to leave out.
    - `rank`: write only `output/rank_N/`. The source then needs only the ranks that `source_ranks` lists.
    - `copies`: if false, a shard that several ranks hold is written by one.
    - `max_file_size`: above it, whole tensors go into several safetensors files, with an index.
    - `overwrite`, `mode`: replace an existing checkpoint; the permissions of new folders.
    - `resume`: go on from where a killed run stopped, if there was one, and keep what this run has made if it fails.
    - `checksums`: if false, those of the source are not checked.
    - `memory`, `threads`: the cap on each process's buffers, and the most threads that share it.
    - `comm`: an MPI `Communicator` or a torch process group, whose ranks all make this call and share the work.
    - `dry_run`: check everything but the checksums, and count the bytes.
    - `explain`: called before any tensor is read, with a named tuple for each `pattern` of names: its number of
      `tensors`, their `dtype` and `shape`, the `rule` that they fall under, their `cut`, and the `bytes` of each rank.
    - `progress`: called with this process's bytes done and its total, from any thread but one at a time.

    >>> import layoutmath as lm, numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> rows = lm.Layout(lm.Mesh({"tp": 3}), ("tp",))
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     checkpoint.save(folder / "whole", {"w": np.arange(6)})
    ...     report = checkpoint.reshard(folder / "whole", folder / "tp3", dst={"w": rows})
    ...     checkpoint.load(folder / "tp3" / "rank_1")
    {'w': array([2, 3])}
    """
    group = as_group(comm)
    with group.together():
        executor = Executor(memory, threads, checks=checksums, dry=dry_run)
        rank = None if rank is None else integer_option(rank, "rank")
        destination = locate(output) if rank is None else locate(output) / f"rank_{rank}"
        wanted = opening.Skip(skip)
        needs_optimizer = training.is_of_optimizer(only) or bool(format and formats.writer_of(format).resumes)
        checkpoint = opening.open_checkpoint(
            source, src, model, wanted, partial=rank is not None, needs_optimizer=needs_optimizer
        )
        wanted.warn_of_unused(checkpoint)
        executor.read_from(checkpoint)
        checkpoint._origin.skipped = wanted.has_matched
        checkpoint = _dequantised(checkpoint, dtype) if dequantize else checkpoint
        writes = formats.writer_of(format or formats.default_for(checkpoint.format))
        if dst is not None and not writes.takes_layouts:
            raise LayoutError(f"{format} has whole tensors, which its reader splits as it needs; leave out --to")
        checkpoint = _cast(writes.prepare(training.only(checkpoint, only)), dtype, keep_dtype)
        origin = checkpoint._origin
        placing.check_state(checkpoint)

        sharding = shardings.resolve(writes.layouts(dst), origin.config or origin.model)
        checkpoint = sharding.transformed(checkpoint)
        placed = placing.place(checkpoint, sharding)
        if absent := sharding.absent({*checkpoint.tensors, *origin.missing_names}, wanted):
            warnings.warn(f"{sharding.label} lists {listing(absent)}, which the source does not have", stacklevel=2)
        if not origin.missing_ranks:
            sharding.review(checkpoint.tensors, wanted.skipped)
        if rank is not None:
            _check_one_rank(checkpoint, sharding, rank, copies)

        layout_files = shardings.files_of(src, dst)
        result = _plan(checkpoint, sharding, placed, rank, copies)._replace(
            max_file_size=parse_size(max_file_size, "max_file_size"),
            side_files=side_files.carried(origin, layout_files),
            provenance={} if rank is None else opening.provenance(origin),
        )
        if format is None and sharding.ranks is None and "config.json" in result.side_files:
            training.warn_of_prefix(checkpoint)
        if not writes.keeps_notes and (notes := [key for key in origin.notes if key != "format"]):
            warnings.warn(f"{format} has no place for the notes {listing(notes)} of the source's headers", stacklevel=2)
        inputs = [locate(source), *(file.location for file in origin.files), *result.side_files.values(), *layout_files]
        writer = Writer(writes, result, destination, overwrite=overwrite, mode=mode, inputs=inputs)
        choices: dict[str, object] = {
            **{"format": writes.name, "only": only, "dtype": dtype, "dequantize": dequantize, "rank": rank},
            **{"skip": sorted(wanted.names), "keep_dtype": sorted(opening.Skip(keep_dtype).names), "mode": mode},
            **{"no_copies": copies, "max_file_size": result.max_file_size, "no_checksums": checksums},
        }
        journal = resuming.journal_for(writer, src, dst, choices, resume=resume)
        if explain is not None:
            explain(explaining.explain(result))
        check_assumptions(executor, checkpoint, [tensor for tensor, _, _ in placed[group.rank :: group.size]])

    if group.size > 1:
        read = [(str(file), file.size) for file in origin.files]
        stored = [kind.shard_sets[0].placement for kind, _ in result.plan.grouping.keys]
        options = str(destination), only, stored, overwrite, resume, mode, checksums, dry_run
        group.agree("the source, the output or the options", (read, options, writer.digest()))
        executor.budget = min(group.share(executor.budget))

    def execute(run: Callable[[], None]) -> None:
        with group.together():
            run()
            opening.check_unchanged(origin)
        executor.check_sums(group)
        may_cast = dtype is not None or sharding.has_transforms
        if may_cast and (
            names := sorted(journal.earlier.overflowed.union(*group.share(casting.overflowed(checkpoint))))
        ):
            how = " with --keep-dtype" if dtype else ""
            message = (
                f"finite values of {listing(names, 1000)} became infinite in {dtype or 'the cast'}; exempt them{how}"
            )
            warnings.warn(message, stacklevel=3)

    if dry_run:
        execute(lambda: count_reads(executor, result.plan, group))
    else:
        with writer.writing(group, journal):
            execute(lambda: writer.fill(executor, progress))
    written = {result.plan.placed[entry].tensor.name for entry in distinct(result.plan.placed_of).tolist()}
    used = tuple(result.plan.source_ranks()) if checkpoint.ranks else ()
    return Report(len(written), len(writer.files), sum(group.share(executor.bytes_read)), writer.nbytes, used)


def _dequantised(checkpoint: Checkpoint, dtype: str | None) -> Checkpoint:
    from layoutmath.checkpoint.sharding.transforms import dequantising  # start-up time that other runs can spare

    return dequantising.dequantised(checkpoint, casting.dtype_named(dtype or "bfloat16"))


def _cast(checkpoint: Checkpoint, dtype: str | None, keep_dtype: Collection[str]) -> Checkpoint:
    is_cast = opening.Skip(keep_dtype, "keep_dtype")
    if dtype is None:
        if is_cast.names:
            raise LayoutError("--keep-dtype exempts names from a cast, but there is none; give --dtype too")
        return checkpoint
    checkpoint = casting.cast_checkpoint(checkpoint, casting.dtype_named(dtype), is_cast)
    is_cast.warn_of_unused(checkpoint)
    return checkpoint


def _check_one_rank(checkpoint: Checkpoint, sharding: Sharding, rank: int, copies: bool) -> None:
    if sharding.ranks is None:
        raise LayoutError(f"rank is {rank}, but whole tensors have no ranks; give the ranks' layouts with --to")
    integer(rank, "rank", 0, sharding.ranks - 1)
    if checkpoint._origin.missing_ranks and not copies:
        raise LayoutError("writing one rank without copies needs all the source's ranks, to tell what it keeps")
    placing.check_absent(checkpoint, sharding, rank)


def _plan(
    checkpoint: Checkpoint, sharding: Sharding, placed: Sequence[Placed], rank: int | None, copies: bool
) -> Output:
    if copies:
        plan = CheckpointPlan(checkpoint, placed, rank)
        return Output(checkpoint, sharding, plan, *plan.holders(), only_rank=rank)
    # Which rank writes a shard depends on all the others.
    everything = CheckpointPlan(checkpoint, placed)
    output = Output.without_replicas(checkpoint, sharding, everything, *everything.holders())
    if rank is None:
        return output
    kept = np.zeros(len(placed), bool)
    kept[everything.placed_of[output.items[output.ranks == rank]]] = True
    plan = CheckpointPlan(checkpoint, placed, rank, only=kept)
    items, ranks = plan.holders()
    return output._replace(plan=plan, items=items, ranks=ranks, only_rank=rank)
