"""Convert a checkpoint on disk from one layout to another."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

from layoutmath.checkpoint import opening
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.api.conversion import explaining, resuming
from layoutmath.checkpoint.api.conversion.counting import count_reads
from layoutmath.checkpoint.api.conversion.steps import Conversion
from layoutmath.checkpoint.executor import MEMORY, Executor
from layoutmath.checkpoint.formats.base import Output
from layoutmath.checkpoint.parsing import integer_option, parse_size
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sinks.comparison import check_assumptions
from layoutmath.checkpoint.sinks.files import Writer
from layoutmath.checkpoint.storage import PathLike, locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.distributed.group import Group, as_group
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
    - `dtype`, `keep_dtype`: cast floating tensors, except those whose names match these glob patterns.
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
        conversion = Conversion(
            src=src,
            dst=dst,
            format=format,
            only=only,
            dtype=dtype,
            keep_dtype=opening.Skip(keep_dtype, "keep_dtype"),
            dequantize=dequantize,
            model=model,
            skip=opening.Skip(skip),
            rank=None if rank is None else integer_option(rank, "rank"),
            copies=copies,
            max_file_size=parse_size(max_file_size, "max_file_size"),
        )
        destination = locate(output) if rank is None else locate(output) / f"rank_{conversion.rank}"

        checkpoint, writes = conversion.open(source)
        checkpoint, sharding = conversion.transform(checkpoint, writes)
        placed = placing.place(checkpoint, sharding)
        result = conversion.plan(checkpoint, sharding, placed, writes)

        inputs = [locate(source), *shardings.files_of(src, dst), *_files_read(result)]
        writer = Writer(writes, result, destination, overwrite=overwrite, mode=mode, inputs=inputs)
        journal = resuming.journal_for(conversion, writer, mode=mode, checksums=checksums, resume=resume)
        if explain is not None:
            explain(explaining.explain(result))
        executor.read_from(checkpoint)
        check_assumptions(executor, checkpoint, [tensor for tensor, _, _ in placed[group.rank :: group.size]])

    if group.size > 1:
        _agree(group, writer, (only, overwrite, resume, mode, checksums, dry_run))
        executor.budget = min(group.share(executor.budget))

    with nullcontext() if dry_run else writer.writing(group, journal):
        with group.together():
            if dry_run:
                count_reads(executor, result.plan, group)
            else:
                writer.fill(executor, progress)
            opening.check_unchanged(checkpoint._origin)
        executor.check_sums(group)
        executor.warn_of_overflows(group, f" to {dtype}; exempt them with --keep-dtype" if dtype else "")
    return _report(writer, sum(group.share(executor.bytes_read)))


def _files_read(output: Output) -> list[Location]:
    return [*(file.location for file in output.source._origin.files), *output.side_files.values()]


def _agree(group: Group, writer: Writer, options: object) -> None:
    """Ranks that share the work must read the same files in the same layouts, and write the same."""
    read = [(str(file), file.size) for file in writer.output.source._origin.files]
    layouts = [kind.shard_sets[0].placement for kind, _ in writer.output.plan.grouping.keys]
    written = str(writer.destination), writer.digest()
    group.agree("the source, the output or the options", (read, layouts, written, options))


def _report(writer: Writer, bytes_read: int) -> Report:
    plan = writer.output.plan
    names = {plan.placed[entry].tensor.name for entry in distinct(plan.placed_of).tolist()}
    ranks = tuple(plan.source_ranks()) if writer.output.source.ranks else ()
    return Report(len(names), len(writer.files), bytes_read, writer.nbytes, ranks)
