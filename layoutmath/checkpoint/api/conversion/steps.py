"""From the options of `reshard` to its output, in metadata alone: open, transform, plan."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layoutmath.checkpoint import formats, opening
from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents.metadata import CONFIG, Checkpoint
from layoutmath.checkpoint.formats.base import Format, Output
from layoutmath.checkpoint.opening import Skip, side_files
from layoutmath.checkpoint.parsing import integer, listing
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.storage import PathLike
from layoutmath.checkpoint.training import checkpoints as training
from layoutmath.checkpoint.training.spellings import optimizer_root
from layoutmath.checkpoint.transforms import casting
from layoutmath.errors import LayoutError

_CALLER = 3  # of `reshard`, for a warning from one of its steps


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The arguments of `reshard` that decide what is written."""

    src: Spec
    dst: Spec
    format: str | None
    only: str | None
    dtype: str | None
    keep_dtype: Skip
    dequantize: bool
    model: PathLike | None
    skip: Skip
    rank: int | None
    copies: bool
    max_file_size: int

    def open(self, source: PathLike) -> tuple[Checkpoint, Format]:
        """The source, and the format to write it in."""
        resumes = bool(self.format and formats.writer_of(self.format).resumes)
        checkpoint = opening.open_checkpoint(
            source,
            self.src,
            self.model,
            self.skip,
            partial=self.rank is not None,
            needs_optimizer=resumes or training.is_of_optimizer(self.only),
        )
        self.skip.warn_of_unused(checkpoint)
        checkpoint._origin.skipped = self.skip.has_matched
        return checkpoint, formats.writer_of(self.format or formats.default_for(checkpoint.format))

    def transform(self, checkpoint: Checkpoint, format: Format) -> tuple[Checkpoint, Sharding]:
        """The tensors of the output, and how its ranks are to keep them."""
        if not format.takes_layouts and (self.dst is not None or self.rank is not None):
            flag = "--rank" if self.dst is None else "--to"
            raise LayoutError(f"{format.name} has whole tensors, which its reader splits as it needs; leave out {flag}")
        if self.dequantize:
            from layoutmath.checkpoint.sharding.transforms import dequantising  # start-up time that others can spare

            checkpoint = dequantising.dequantised(checkpoint, casting.dtype_named(self.dtype or "bfloat16"))
        checkpoint = format.prepare(training.only(checkpoint, self.only))
        checkpoint = self._cast(checkpoint, format)
        placing.check_state(checkpoint)
        sharding = shardings.resolve(format.layouts(self.dst), checkpoint._origin.config or checkpoint._origin.model)
        return sharding.transformed(checkpoint), sharding

    def plan(self, checkpoint: Checkpoint, sharding: Sharding, placed: Sequence[Placed], format: Format) -> Output:
        """Each shard and each other file of the output. A warning names what is missing from it."""
        origin = checkpoint._origin
        if absent := sharding.absent({*checkpoint.tensors, *origin.missing_names}, self.skip):
            message = f"{sharding.label} lists {listing(absent)}, which the source does not have"
            warnings.warn(message, stacklevel=_CALLER)
        if not origin.missing_ranks:
            sharding.review(checkpoint.tensors, self.skip.skipped)
        if self.rank is not None:
            _check_one_rank(checkpoint, sharding, self.rank, self.copies)

        output = _shards(checkpoint, sharding, placed, self.rank, self.copies)._replace(
            max_file_size=self.max_file_size,
            side_files=side_files.carried(origin, shardings.files_of(self.src, self.dst)),
            provenance={} if self.rank is None else opening.provenance(origin),
        )
        if self.format is None and sharding.ranks is None and CONFIG in output.side_files:
            training.warn_of_prefix(checkpoint)
        if not format.keeps_notes and (notes := [key for key in origin.notes if key != "format"]):
            message = f"{format.name} has no place for the notes {listing(notes)} of the source's headers"
            warnings.warn(message, stacklevel=_CALLER)
        return output

    def _cast(self, checkpoint: Checkpoint, format: Format) -> Checkpoint:
        if self.dtype is None:
            if self.keep_dtype.names:
                raise LayoutError("--keep-dtype exempts names from a cast, but there is none; give --dtype too")
            return checkpoint
        cast = casting.cast_checkpoint(checkpoint, casting.dtype_named(self.dtype), self.keep_dtype)
        self.keep_dtype.warn_of_unused(cast)
        if format.resumes:
            _warn_of_rounded_state(checkpoint, cast)
        return cast


def _warn_of_rounded_state(before: Checkpoint, after: Checkpoint) -> None:
    """In float16, most of Adam's second moments are zero, and its next step is far too long."""
    narrowed = (name for name, tensor in after.tensors.items() if tensor.nbytes < before.tensors[name].nbytes)
    if root := next(filter(None, map(optimizer_root, narrowed)), None):
        warnings.warn(
            f"--dtype rounds the optimizer's state too, so training will not go on as it would have; exempt it with"
            f" --keep-dtype '{root}*'",
            stacklevel=_CALLER + 2,
        )


def _check_one_rank(checkpoint: Checkpoint, sharding: Sharding, rank: int, copies: bool) -> None:
    if sharding.ranks is None:
        raise LayoutError(f"rank is {rank}, but whole tensors have no ranks; give the ranks' layouts with --to")
    integer(rank, "rank", 0, sharding.ranks - 1)
    if checkpoint._origin.missing_ranks and not copies:
        raise LayoutError("writing one rank without copies needs all the source's ranks, to tell what it keeps")
    placing.check_absent(checkpoint, sharding, rank)


def _shards(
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
