"""What we wrote: weight files with a manifest, or rank folders that were written one at a time, each with its own."""

import warnings
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from layoutmath.checkpoint.contents.checksums import Checksums
from layoutmath.checkpoint.contents.chunks import Absent, File
from layoutmath.checkpoint.contents.metadata import (
    Checkpoint,
    Contents,
    Placement,
    Shape,
    ShardSet,
    ShardTable,
    Tensor,
    TensorKind,
)
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import folders, index, manifest
from layoutmath.checkpoint.formats.common.manifest import ListedFile, Manifest
from layoutmath.checkpoint.formats.common.weight_files import format_of, join_files, warn_of_missing_names
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.sharding.assemble import assemble
from layoutmath.checkpoint.sharding.base import Placements, Sharding
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training import trees
from layoutmath.core.layout import Layout
from layoutmath.core.plan import plan
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, positions_by_value

_WRITE_AGAIN = "so these ranks were written from different sources; write them again from one"


class Native(Format):
    name, appears_whole = "layoutmath", True

    def detect(self, location: Location) -> bool:
        return bool(_manifests(location)) if location.is_dir() else location.name == manifest.NAME

    def side_files(self, folder: Location) -> list[str] | None:
        try:
            return _read(folder.files(manifest.NAME, manifest.RANK_NAME)[0]).side_files
        except LayoutError:  # a damaged output is one that people want to replace
            return []

    def read(self, source: Source) -> Checkpoint:
        folder = source.location = source.folder
        recorded = Recorded(source, _manifests(folder))
        source.origin.stem, source.origin.structure = recorded.manifest.stem, recorded.manifest.structure
        source.origin.keys = trees.keys_by_name(recorded.manifest.structure)
        source.origin.ties = recorded.manifest.ties
        files = _files(source, recorded)
        if not files:
            raise LayoutError(f"{folder} has no weight files")
        in_order = sorted(files, key=lambda file: files[file].rank)
        if source.outline:
            parts = [recorded.outline(file, files[file]) for file in in_order]
        else:
            parts = source.read_each(lambda file: recorded.read(file, files[file.location]), in_order)
        ranks: dict[int, list[Contents]] = {}
        for file, contents in zip(in_order, parts, strict=True):
            ranks.setdefault(files[file].rank, []).append(contents)

        sharding = recorded if source.spec is None else source.sharding()
        format = format_of(next(iter(files))).name
        checkpoint = assemble(folder.path, format, join_files(source, ranks), sharding, source.wanted, source.partial)
        origin = checkpoint._origin
        _check_against(recorded, checkpoint, None if sharding is recorded else source.option)
        if sharding is recorded:  # a rank whose shard of a tensor is empty can be written without any file that has it
            checkpoint.tensors |= {name: recorded.without_shards(name) for name in origin.missing_names}
            origin.missing_names = []
        elif origin.missing_ranks:
            origin.missing_names += recorded.absent({*checkpoint.tensors, *sharding.names}, source.wanted)
        if recorded.in_parts:
            recorded.check_replicas(files)
        checkpoint.values |= {name: value for name, value in recorded.manifest.values.items() if source.wanted(name)}
        warn_of_missing_names(checkpoint, sharding.label)
        return checkpoint


def _manifests(folder: Location) -> list[Location]:
    if (folder / manifest.NAME).is_file():
        return [folder / manifest.NAME]
    return [file for home in folders.rank_folders(folder).values() if (file := home / manifest.RANK_NAME).is_file()]


def _read(location: Location) -> Manifest:
    with blame(location):
        return manifest.decode(location.read_all(manifest.MAX_BYTES))


class Recorded(Sharding):
    """The sharding that one manifest records, or those of several ranks together."""

    def __init__(self, source: Source, locations: Sequence[Location]) -> None:
        first, *others = (source.open(location).location for location in locations)
        self.manifest = _read(first)
        self.label, self.ranks, self.names = str(first), self.manifest.ranks, self.manifest.records
        self.advice = f"it is damaged, or was changed after {first.name} was written (then delete that file)"
        self.in_parts, self.wanted = bool(others), source.wanted
        for location in others:
            other = _read(location)
            with blame(location):
                self._add(other)
        renames = self.manifest.stored_names
        self.logical_names = list(self.names)
        self.stored_names = [renames.get(name, name) for name in self.names] if renames else self.logical_names
        self.identifies = bool(renames)
        self._by_stored_name: dict[str, list[str]] = {}
        if renames:
            for name, stored_name in zip(self.names, self.stored_names, strict=True):
                self._by_stored_name.setdefault(stored_name, []).append(name)

    def _add(self, other: Manifest) -> None:
        own = self.manifest
        if other.ranks != own.ranks:
            raise LayoutError(f"it is for {other.ranks} ranks, but {self.label} is for {own.ranks}")
        for name, record in other.records.items():
            is_new = name not in own.records
            renamed_alike = is_new or own.stored_names.get(name) == other.stored_names.get(name)
            if own.records.setdefault(name, record) != record or not renamed_alike:
                raise LayoutError(f"tensor {name!r}: the manifest of another rank describes it differently")
        for name, value in other.values.items():
            if not same_value(own.values.setdefault(name, value), value):
                raise LayoutError(f"the manifest of another rank has another value for {name!r}")
        for what, mark in other.provenance.items():
            if own.provenance.setdefault(what, mark) != mark:
                raise LayoutError(f"its source's {what} is not the one that {self.label} records, {_WRITE_AGAIN}")
        own.stored_names |= other.stored_names
        own.ties |= other.ties
        numbers = {name: number for number, name in enumerate(own.records)}
        renumbered = np.array([numbers[name] for name in other.records], np.int64)
        own.files |= {name: file._replace(tensors=renumbered[file.tensors]) for name, file in other.files.items()}

    def names_in(self, listed: ListedFile) -> list[str]:
        return [self.stored_names[number] for number in listed.tensors.tolist()]

    def read(self, file: File, listed: ListedFile) -> Contents:
        """A file's contents, with the checksums that the manifest has for them."""
        location = file.location
        contents, names, crcs = format_of(location).read_file(file), self.names_in(listed), listed.crcs
        if contents.names != names:
            if odd := set(names).symmetric_difference(contents.names):
                raise LayoutError(
                    f"{location} and its manifest disagree on whether it has {listing(sorted(odd))}: {self.advice}"
                )
            rows = {name: row for row, name in enumerate(names)}
            crcs = crcs[[rows[name] for name in contents.names]]
        starts, sizes = contents.table.offsets, contents.sizes()
        for chunk, own in positions_by_value(contents.table.chunk_of):
            own_names = contents.names if len(own) == len(starts) else [contents.names[row] for row in own]
            contents.table.chunks[chunk].checksums = Checksums(
                str(location), starts[own], starts[own] + sizes[own], crcs[own], own_names, advice=self.advice
            )
        return contents

    def outline(self, location: Location, listed: ListedFile) -> Contents:
        """What a file holds by the manifest alone, and so without its bytes."""
        records = Batches(self.manifest.records[self.logical_names[number]] for number in listed.tensors.tolist())
        specs = []
        for dtype, shape, placements in records.keys:
            own = next((placement for placement in placements if listed.rank in placement.layout.mesh), None)
            if own is None:
                raise LayoutError(f"{self.label} lists a tensor in {location} that rank {listed.rank} does not hold")
            specs.append((dtype, own.layout.local_shape(own.transposed(shape), listed.rank)))
        nowhere = np.zeros_like(listed.tensors)
        table = ShardTable([Absent(str(location))], nowhere, nowhere)
        return Contents(self.names_in(listed), specs, records.batch_of, table)

    def without_shards(self, name: str) -> Tensor:
        dtype, shape, placements = self.manifest.records[name]
        kind = TensorKind(dtype, shape, tuple(ShardSet(placement, {}) for placement in placements))
        return Tensor(name, kind, ShardTable.of([]), 0, self.manifest.stored_names.get(name))

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        return self.manifest.stored_names.get(name, name), self.manifest.records[name].placements

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        for name in self._by_stored_name.get(stored_name, ()):
            if any(rank in placement.layout.mesh for placement in self.manifest.records[name].placements):
                return name
        raise LayoutError(f"it has no such tensor on rank {rank}")

    def check_complete(self, names: Collection[str]) -> None:
        if absent := self.absent(names, self.wanted):
            raise LayoutError(f"{self.label} lists {listing(absent)}, which no file has")

    def check_replicas(self, files: dict[Location, ListedFile]) -> None:
        """Ranks that were written one at a time may come from different steps. Their replicas' checksums show it."""
        records = Batches(self.manifest.records.values())
        shards: list[Ints] = []  # for each shard in a file: its tensor, its first replica, its CRC and its file
        for number, (rank, tensors, crcs) in enumerate(files.values()):
            primary = np.array([_first_replica(record, rank) for record in records.keys], np.int64)
            shards.append(
                np.column_stack([tensors, primary[records.batch_of[tensors]], crcs, np.full_like(crcs, number)])
            )
        table = np.concatenate(shards)
        table = table[np.lexsort(table.T[1::-1])]
        steps = np.diff(table, axis=0)
        for row in np.flatnonzero((steps[:, 0] == 0) & (steps[:, 1] == 0) & (steps[:, 2] != 0)):
            if self.wanted(name := self.logical_names[table[row, 0]]):
                first, second = (list(files)[number] for number in table[row : row + 2, 3])
                raise LayoutError(f"the copies of tensor {name!r} in {first} and {second} differ, {_WRITE_AGAIN}")


def _first_replica(record: manifest.Record, rank: int) -> int:
    for placement in record.placements:
        if rank in placement.layout.mesh:
            return placement.layout.copies(placement.transposed(record.shape), rank)[0]
    return rank


def _files(source: Source, recorded: Recorded) -> dict[Location, ListedFile]:
    """Those that the manifest lists and that are there. Whether a rank's folder may be missing is decided later."""
    with blame(recorded.label):
        listed = {index.below(source.location, name): file for name, file in recorded.manifest.files.items()}
    files = {location: file for location, file in listed.items() if source.outline or location.is_file()}
    if recorded.ranks is None:
        for location in listed.keys() - files.keys():
            if lost := list(filter(source.wanted, recorded.names_in(listed[location]))):
                raise LayoutError(f"{location} is missing, and with it {listing(lost)}")
    homes = [] if source.outline else list(dict.fromkeys(location.parent for location in files))
    if others := [file for home in homes for file in folders.weight_files(home) if file not in listed]:
        names = listing(map(str, others), 2)
        warnings.warn(f"{source.location}: ignoring {names}, which the manifest does not list", stacklevel=2)
        source.explain(others)
    source.explain(source.location.files(index.name_for(recorded.manifest.stem or "*", ".*")))
    return files


def _check_against(recorded: Recorded, checkpoint: Checkpoint, option: str | None) -> None:
    """What was read, perhaps by the layouts of `option`, must not contradict the manifest."""
    checked: set[tuple[int, TensorKind]] = set()
    for name, tensor in checkpoint.tensors.items():
        record = recorded.manifest.records.get(name)
        if record is None or (id(record), tensor._kind) in checked:
            continue
        checked.add((id(record), tensor._kind))
        if (record.dtype, record.shape) != (tensor._kind.dtype, tensor.shape):
            raise LayoutError(
                f"{recorded.label} has tensor {name!r} as {record.dtype.name} {record.shape}, but it reads as"
                f" {tensor.dtype} {tensor.shape}"
                + (f"; with a manifest, {option} is not needed" if option else f": {recorded.advice}")
            )
        if option is None:
            continue
        for given, rows in tensor._kind.shard_sets:
            if rows and not any(_same_places(given, known, tensor.shape, tuple(rows)) for known in record.placements):
                raise LayoutError(
                    f"{recorded.label} has tensor {name!r} in another layout than {option} says; leave out {option}"
                )


def _same_places(first: Placement, second: Placement, shape: Shape, ranks: Sequence[int]) -> bool:
    return first.axes == second.axes and _same_shards(first.layout, second.layout, first.transposed(shape), ranks)


@lru_cache(maxsize=256)
def _same_shards(first: Layout, second: Layout, shape: Shape, ranks: Sequence[int]) -> bool:
    """Whether each of `ranks` has the same elements in the same order: nothing moves, even within it."""
    if not all(rank in second.mesh for rank in ranks):
        return False
    moving = plan(shape, first, second)
    return all(
        transfer.src == rank and (box.src_offset, box.src_strides) == (box.dst_offset, box.dst_strides)
        for rank in ranks
        for transfer in moving.receives(rank)
        for box in transfer.boxes
    )


FORMAT = Native()
