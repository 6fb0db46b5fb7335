"""Convert a checkpoint on disk from one layout to another."""

import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from layoutmath.checkpoint import assemble, folders, moves, reading, shapes
from layoutmath.checkpoint import sharding as schemes
from layoutmath.checkpoint.compare import check_assumptions
from layoutmath.checkpoint.copies import Group
from layoutmath.checkpoint.moves import Move, Step
from layoutmath.checkpoint.parsing import blame, integer, integer_option, listing
from layoutmath.checkpoint.reading import PathLike
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.sharding.strategy import StrategySharding
from layoutmath.checkpoint.stored import WHOLE, Checkpoint, Shape
from layoutmath.checkpoint.stream import MEMORY, Stream, Worker, parse_size
from layoutmath.checkpoint.team import Team
from layoutmath.checkpoint.writing import Options, Slot, Writer, without_copies
from layoutmath.core.cuts import Cut
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.replicas import fewest

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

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
    files: int
    bytes_read: int
    bytes_written: int
    source_ranks: tuple[int, ...]


def reshard(
    source: PathLike,
    output: PathLike,
    *,
    src: Spec = None,
    dst: Spec = None,
    format: str | None = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
    rank: int | None = None,
    copies: bool = True,
    max_file_size: int | str = MAX_FILE_SIZE,
    overwrite: bool = False,
    mode: int = 0o700,
    checksums: bool = True,
    memory: int | str = MEMORY,
    threads: int | None = None,
    comm: "Communicator | None" = None,
    dry_run: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Write the checkpoint `source` to the new folder `output`, in another layout. It appears whole, or not at all.

    `src` and `dst` give the layouts before and after. Each is a MindSpore strategy (a `Strategy`, or what makes one),
    a rule file, sizes such as `"tp=4"` for a known model, or a dict of a `Layout` for each name. `src` is needed only
    for rank folders that we did not write. With `dst` each rank gets `output/rank_N/`; without, tensors are whole.

    - `format`: `"safetensors"` or `"ckpt"`; by default `"ckpt"` only if the source is.
    - `model`: the folder with `config.json` and the tokenizer, if that is not `source`.
    - `skip`: glob patterns of names to leave out.
    - `rank`: write only `output/rank_N/`. The source then needs only the ranks that `source_ranks` lists.
    - `copies`: if false, a shard that several ranks hold is written by one.
    - `max_file_size`: above it, whole tensors go into several safetensors files, with an index.
    - `overwrite`, `mode`: replace an existing checkpoint; the permissions of new folders.
    - `checksums`: if false, those of the source are not checked.
    - `memory`, `threads`: the cap on each process's buffers, and the most threads that share it.
    - `comm`: share the work among its ranks, which all make this call.
    - `dry_run`: check everything but the checksums, and count the bytes.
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
    team = Team(comm)
    with team.together():
        stream = Stream(memory, threads, checks=checksums, dry=dry_run)
        wanted = reading.all_but(skip)
        rank = None if rank is None else integer_option(rank, "rank")
        checkpoint = reading.read(source, src, model, wanted, partial=rank is not None)
        assemble.check_state(checkpoint)
        model_folder = reading.model_folder(checkpoint.path, model)
        scheme = schemes.resolve(dst, model_folder)
        placements = moves.placements(checkpoint, scheme)
        if rank is not None:
            _check_one_rank(checkpoint, scheme, rank, copies)
        if absent := scheme.absent({*placements, *checkpoint._missing_names}, wanted):
            warnings.warn(f"{scheme.label} lists {listing(absent)}, which the source does not have", stacklevel=2)

        # Wider dtypes go first, so that every tensor is aligned in its file.
        tensors = sorted((checkpoint.tensors[name] for name in placements), key=lambda tensor: -tensor._dtype.cell)
        # Which rank keeps a shard depends on all the others.
        planned = rank if copies else None
        queue = [moves.move_to(checkpoint, tensor, to, planned) for tensor in tensors for to in placements[tensor.name]]
        slots = _slots(queue)
        if not copies:
            slots = without_copies(slots, scheme)
            if rank is not None:
                queue, slots = _only(checkpoint, queue, slots, rank)
        source_ranks = moves.choose_sources(queue)
        form = format or ("ckpt" if checkpoint.format == "ckpt" else "safetensors")
        options = Options(form, overwrite, mode, copies, rank, parse_size(max_file_size, "max_file_size"))
        model_files = folders.model_files(model_folder)
        inputs = [Path(source), checkpoint.path, *checkpoint._files, *model_files, *schemes.files_of(src, dst)]
        writer = Writer(Path(output), checkpoint, scheme, placements, slots, model_files, options, inputs)
        check_assumptions(stream, checkpoint, list(placements)[team.rank :: team.size])

    if dry_run:
        _copy(queue, stream, team, None, None)
    else:
        with writer.open(team):
            _copy(queue, stream, team, writer, progress)
    used = tuple(source_ranks) if checkpoint.ranks else ()
    return Report(
        len({slot.name for slot in slots}), len(writer.files), sum(team.share(stream.bytes_read)), writer.nbytes, used
    )


def _check_one_rank(checkpoint: Checkpoint, scheme: Sharding, rank: int, copies: bool) -> None:
    if scheme.ranks is None:
        raise LayoutError(f"rank is {rank}, but whole tensors have no ranks; give the ranks' layouts with --to")
    integer(rank, "rank", 0, scheme.ranks - 1)
    if checkpoint._missing_ranks and not copies:
        raise LayoutError("writing one rank without copies needs all the source's ranks, to tell what it keeps")
    moves.check_absent(checkpoint, scheme, rank)


def _slots(queue: Iterable[Move]) -> list[Slot]:
    """One for each target of each move, in order."""
    return [
        Slot(move.tensor.name, move.placement, move.tensor._dtype, target.shape, target.ranks)
        for move in queue
        for target in move.route.targets
    ]


def _only(checkpoint: Checkpoint, queue: list[Move], slots: list[Slot], rank: int) -> tuple[list[Move], list[Slot]]:
    kept = {(slot.name, slot.placement) for slot in slots if rank in slot.ranks}
    own = [
        moves.move_to(checkpoint, move.tensor, move.placement, rank)
        for move in queue
        if (move.tensor.name, move.placement) in kept
    ]
    return own, _slots(own)


def _share(queue: list[Move], stream: Stream, team: Team, total: int) -> Iterator[Step]:
    """This rank's steps: a consecutive part of the bytes. All ranks must cut the same steps."""
    position = 0
    for move in queue:
        for step in moves.steps(move, stream.room):
            if (2 * position + step.nbytes) * team.size // (2 * total) == team.rank:
                yield step
            position += step.nbytes


def _copy(
    queue: list[Move], stream: Stream, team: Team, writer: Writer | None, progress: Callable[[int, int], object] | None
) -> None:
    first_slot, count, total = {}, 0, 0
    for move in queue:
        first_slot[move] = count
        count += len(move.route.targets)
        total += sum(move.tensor._dtype.nbytes(target.shape) for target in move.route.targets)
    stream.room = min(team.share(stream.room))
    mine = total if team.size == 1 else sum(step.nbytes for step in _share(queue, stream, team, total))
    lock, done = threading.Lock(), 0

    def work(worker: Worker, step: Step) -> None:
        nonlocal done
        made = worker.fill(worker.band(step.nbytes), step)
        if writer is not None:
            for window, data in zip(step.windows, made, strict=True):
                writer.write(
                    worker, first_slot[step.move] + window.target, window.start * step.move.tensor._dtype.cell, data
                )
        if progress is not None:
            with lock:
                done += step.nbytes
                progress(done, mine)

    with team.together():
        stream.run(_share(queue, stream, team, total), work)
    stream.check_sums(team)


def source_ranks(
    src: Spec,
    dst: Spec,
    rank: int,
    *,
    source: PathLike | None = None,
    model: PathLike | None = None,
    skip: Collection[str] = (),
) -> list[int]:
    """The least source ranks whose files the target `rank` needs. The arguments are as for `reshard`.

    Two MindSpore strategies tell that alone, with `None` for whole tensors. Other layouts, and a source that was saved
    without copies, need the `source`, for its names and shapes. Only its headers are read; of one that we wrote, only
    `layoutmath.json`, which may be there without the rank folders.

    >>> from layoutmath import checkpoint
    >>> tp8, tp4 = ({"w": {"dev_matrix": [tp], "tensor_map": [0, -1]}} for tp in (8, 4))
    >>> checkpoint.source_ranks(tp8, tp4, 1)
    [2, 3]
    """
    if source is not None:
        return _source_ranks_of(source, src, dst, integer_option(rank, "rank"), model, reading.all_but(skip))
    if model is not None or skip:
        raise LayoutError("--model and --skip (model=, skip=) go with a checkpoint; give SRC (source=) too")
    before, after = _strategy(src, "--from (src)"), _strategy(dst, "--to (dst)")
    rank = integer_option(rank, "rank", 0, ((after and after.ranks) or 1) - 1)
    if before is None:
        return [0]
    needs: dict[tuple[Layout, Layout], list[Group]] = {}
    for name in before.staged if after is None else filter(before.staged.__contains__, after.staged):
        stage, item = next(iter(before.staged[name].items()))
        origin = before.strategy._layout(item, stage)
        for target in [WHOLE] if after is None else after.strategy.layouts(name).values():
            if rank in target.mesh and (origin, target) not in needs:
                with blame(f"parameter {name!r}"):
                    needs[origin, target] = moves.route(_stand_in(origin, target), origin, target, None, rank).sources
    return sorted(fewest(group for groups in needs.values() for group in groups)) or [0]


def _source_ranks_of(
    source: PathLike, src: Spec, dst: Spec, rank: int, model: PathLike | None, wanted: reading.Wanted
) -> list[int]:
    checkpoint = reading.read(source, src, model, wanted, outline=True)
    if checkpoint.ranks is None:
        raise LayoutError(f"{checkpoint.path} has no folder for each rank, so there are none to choose; bring it all")
    scheme = schemes.resolve(dst, reading.model_folder(checkpoint.path, model))
    placements = moves.placements(checkpoint, scheme)
    integer(rank, "rank", 0, (scheme.ranks or 1) - 1)
    queue = [
        moves.move_to(checkpoint, checkpoint.tensors[name], to, rank) for name in placements for to in placements[name]
    ]
    return moves.choose_sources(queue) or [0]


def _strategy(spec: Spec, name: str) -> StrategySharding | None:
    if spec is None:
        return None
    if schemes.is_table(spec) or schemes.is_rules(spec):
        raise LayoutError(
            f"{name} is no MindSpore strategy, so the answer depends on the tensors' names and shapes;"
            " give the checkpoint, or just its layoutmath.json, as SRC (source=)"
        )
    return schemes.of_strategy(spec)


def _stand_in(*layouts: Layout) -> Shape:
    """A shape that all the layouts cut evenly. Which ranks deal with which is then the same for any such shape."""
    shape = []
    for dim in range(max(len(layout.dims) for layout in layouts)):
        sides = [(layout.mesh, layout.dims[dim]) for layout in layouts if dim < len(layout.dims)]
        stated = [length for _, steps in sides if (length := shapes.stated_length(steps)) is not None]
        cuts = [(mesh, cut) for mesh, steps in sides for cut in steps if isinstance(cut, Cut)]
        even = prod(shapes.ways(cut, mesh) * (cut.parts if isinstance(cut.parts, int) else 1) for mesh, cut in cuts)
        shape.append(stated[0] if stated else even)
    return tuple(shape)
