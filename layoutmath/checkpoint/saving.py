"""Write the shards of a running job."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint import assemble, boxes, dtypes, folders, reading
from layoutmath.checkpoint import sharding as schemes
from layoutmath.checkpoint.checksums import crc32
from layoutmath.checkpoint.copies import every_group
from layoutmath.checkpoint.moves import BAND
from layoutmath.checkpoint.parsing import as_name, as_shape, blame, is_plain, listing
from layoutmath.checkpoint.reading import PathLike
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.sharding.base import Sharding, Table
from layoutmath.checkpoint.stored import Checkpoint, Contents, Placement, Shape, Stored
from layoutmath.checkpoint.stream import MEMORY, Bytes, Stream, Worker, bytes_of
from layoutmath.checkpoint.team import Team
from layoutmath.checkpoint.writing import Options, Slot, Writer, without_copies
from layoutmath.core.arrays import as_array
from layoutmath.core.kernels.copy import copy_table
from layoutmath.core.layout import Layout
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
    team = Team(comm)
    with team.together():
        stream = Stream(memory, threads)
        arrays, values = _sort_out(shards)
        model_folder = None if model is None else reading.model_folder(Path(output), model)
        given = {} if src is None else src
        table = {name: layout for name, layout in given.items() if layout} if schemes.is_table(given) else None
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys((table or {}).values()))}
        offer = {
            "arrays": {name: (dtypes.from_numpy(array.dtype).name, array.shape) for name, array in arrays.items()},
            "values": values,
            "layouts": [layout.to_dict() for layout in numbers],
            "table": {name: numbers[layout] for name, layout in (table or {}).items()},
            "shapes": {name: as_shape([*map(operator.index, shape)]) for name, shape in (shapes or {}).items()},
        }
    offers = team.share(offer)

    with team.together():
        scheme = schemes.resolve(given, model_folder) if table is None else _joint_table(offers)
        if (scheme.ranks or 1) != team.size:
            raise LayoutError(f"{scheme.label}: it takes {scheme.ranks or 1} ranks, but the job has {team.size}")
        job = assemble.assemble(Path("the job"), format, _contents(offers), scheme, lambda _: True, partial=False)
        if job._missing_names:
            raise LayoutError(f"there is a layout for {listing(job._missing_names)}, which no rank gave a shard of")
        placements, slots = _slots(job, scheme)
        model_files = folders.model_files(model_folder) if model_folder else []
        options = Options(format, overwrite, mode, copies=False)
        writer = Writer(Path(output), job, scheme, placements, slots, model_files, options)
        unlaid = [own[0].name for own in placements.values() if own[0].assumed and own[0].name in arrays]
        sums = {name: _crc(stream, arrays[name]) for name in unlaid if team.size > 1}
    first: dict[str, int] = {}
    for rank, theirs in enumerate(team.share(sums)):
        for name, crc in theirs.items():
            if first.setdefault(name, crc) != crc:
                raise LayoutError(f"tensor {name!r} has no layout, but is different on rank {rank}; give it one")

    def work(worker: Worker, task: tuple[int, Array, range]) -> None:
        number, array, part = task
        writer.write(worker, number, part.start * array.itemsize, _band(worker, array, part))

    mine = [(number, arrays[slot.placement.name]) for number, slot in enumerate(slots) if team.rank in slot.ranks]
    with writer.open(team), team.together():
        stream.run(((number, array, part) for number, array in mine for part in _parts(stream, array)), work)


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


def _joint_table(offers: Sequence[Mapping[str, Any]]) -> Table:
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
    return Table(table, len(offers))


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


def _contents(offers: Sequence[Mapping[str, Any]]) -> dict[int, Contents]:
    """What the ranks hold, as if it were in files already."""
    ranks, shapes = {}, _joint_shapes(offers)
    for rank, offer in enumerate(offers):
        where = Path(f"rank {rank}")
        arrays = offer["arrays"].items()
        tensors = {name: Stored(where, dtypes.BY_NAME[dtype], tuple(shape), ()) for name, (dtype, shape) in arrays}
        ranks[rank] = Contents(tensors, offer["values"], shapes=shapes)
    return ranks


def _slots(job: Checkpoint, scheme: Sharding) -> tuple[dict[str, list[Placement]], list[Slot]]:
    placements, slots = {}, []
    for tensor in sorted(job.tensors.values(), key=lambda tensor: -tensor._dtype.cell):
        holdings = [holding for holding in tensor._holdings if assemble.first_gap(tensor, holding) is None]
        if not scheme.for_mindspore:  # which loads each stage's files on their own
            holdings = [max(holdings, key=lambda holding: bool(holding.shards))]
        placements[tensor.name] = [holding.placement for holding in holdings]
        for placement, shards in holdings:
            for group in every_group(placement.transposed(tensor.shape), placement.layout):
                if ranks := tuple(filter(shards.__contains__, group)):
                    slots.append(Slot(tensor.name, placement, tensor._dtype, shards[ranks[0]].shape, ranks))
    return placements, without_copies(slots, scheme)


def _parts(stream: Stream, array: Array) -> Iterator[range]:
    length = min(stream.room, BAND) // array.itemsize
    return (range(start, min(start + length, array.size)) for start in range(0, array.size, length))


def _band(worker: Worker, array: Array, part: range) -> Bytes:
    """Some of an array's elements in C order: in place, or copied if it is strided."""
    if array.flags.c_contiguous:
        return bytes_of(array)[part.start * array.itemsize : part.stop * array.itemsize]
    band = worker.band(len(part) * array.itemsize)
    table = boxes.table(boxes.clip(boxes.whole(array.shape), "dst", part.start, part.stop))
    copy_table(band.view(array.dtype), array, table, threads=1)
    return band


def _crc(stream: Stream, array: Array) -> int:
    crc = 0
    for part in _parts(stream, array):
        crc = crc32(_band(stream.workers[0], array, part).data, crc)
    return crc
