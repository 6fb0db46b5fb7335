"""Give a rank of a running job its shards."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint import assemble, boxes, moves, reading
from layoutmath.checkpoint import sharding as schemes
from layoutmath.checkpoint.compare import check_assumptions
from layoutmath.checkpoint.moves import Move, Step
from layoutmath.checkpoint.parsing import blame, integer, integer_option, listing
from layoutmath.checkpoint.reading import PathLike
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.stored import Opaque
from layoutmath.checkpoint.stream import MEMORY, Stream, Worker, bytes_of
from layoutmath.checkpoint.team import Team
from layoutmath.core.arrays import as_output
from layoutmath.core.kernels.copy import copy_table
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
    team = Team(comm)
    with team.together():
        stream = Stream(memory, threads, checks=checksums)
        kept = reading.all_but(skip)
        rank = None if rank is None else integer_option(rank, "rank")
        asked = dst if schemes.is_table(dst) else None
        checkpoint = reading.read(source, src, model, lambda name: kept(name) and (asked is None or name in asked))
        assemble.check_state(checkpoint)
        scheme = schemes.resolve(dst, reading.model_folder(checkpoint.path, model), max(team.size, (rank or 0) + 1))
        if rank is None and comm is None and (scheme.ranks or 1) > 1:
            raise LayoutError(f"the layouts are for {scheme.ranks} ranks; say which this is with rank= or comm=")
        rank = integer(team.rank if rank is None else rank, "rank", 0, scheme.ranks - 1) if scheme.ranks else 0
        values = {name: value for name, value in checkpoint.values.items() if not isinstance(value, Opaque)}
        if absent := [
            name for name in asked or () if kept(name) and name not in checkpoint.tensors and name not in values
        ]:
            raise LayoutError(f"{checkpoint.path} has no tensor or plain value {listing(absent)}")
        if lost := checkpoint.values.keys() - values.keys():
            warnings.warn(
                f"pickled objects are never loaded, so these are left out: {listing(lost, 1000)}", stacklevel=2
            )
        placements = moves.placements(checkpoint, scheme)
        queue = [
            moves.move_to(checkpoint, checkpoint.tensors[name], placement, rank)
            for name, own in placements.items()
            for placement in own
            if rank in placement.layout.mesh
        ]
        moves.choose_sources(queue)
        arrays = _outputs(queue, out or {})
        check_assumptions(stream, checkpoint, (move.tensor.name for move in queue))

    def work(worker: Worker, step: Step) -> None:
        array, (_, start, stop) = arrays[step.move.placement.name], step.windows[0]
        if array.flags.c_contiguous:
            worker.fill(bytes_of(array)[start * array.itemsize : stop * array.itemsize], step)
        else:
            band = worker.fill(worker.band(step.nbytes), step)[0].view(array.dtype)
            copy_table(array, band, boxes.table(boxes.clip(boxes.whole(array.shape), "src", start, stop)), threads=1)

    with team.together():
        stream.run((step for move in queue for step in moves.steps(move, stream.room)), work)
    stream.check_sums(team)
    return {**arrays, **(out or {}), **values}


def _outputs(queue: Sequence[Move], out: Mapping[str, Any]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for move in queue:
        name, shape = move.placement.name, move.route.targets[0].shape
        with blame(f"tensor {name!r}"):
            if name in arrays:
                raise LayoutError(f"the rules give this name to {move.tensor.name!r} too")
            dtype = move.tensor._dtype.to_numpy()
            array = arrays[name] = as_output(out[name], "out") if name in out else np.empty(shape, dtype)
            if (array.dtype, array.shape) != (dtype, shape):
                raise LayoutError(f"this rank's shard is {dtype} {shape}, but out has {array.dtype} {array.shape}")
    if unfilled := [name for name in out if name not in arrays]:
        raise LayoutError(f"out has {listing(unfilled)}, but this rank loads no such tensor")
    return arrays
