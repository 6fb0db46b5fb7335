"""Lay out the output's files before any is written, fill them in any order, and publish them with their manifest."""

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint import checksums, folders, manifest, output
from layoutmath.checkpoint.checksums import Ledger, crc32
from layoutmath.checkpoint.copies import Group
from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.checkpoint.formats import ckpt, index, safetensors
from layoutmath.checkpoint.formats.frame import Frame
from layoutmath.checkpoint.parsing import integer_option, listing
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.stored import Checkpoint, Extent, Opaque, Placement, Shape, locate
from layoutmath.checkpoint.stream import Bytes, Worker
from layoutmath.checkpoint.team import Team
from layoutmath.errors import LayoutError
from layoutmath.models.replicas import primaries_among

FORMATS = ("safetensors", "ckpt")


class Slot(NamedTuple):
    """A shard of the tensor `name` that is to be written, to the file of each of `ranks`."""

    name: str
    placement: Placement
    dtype: Dtype
    shape: Shape
    ranks: Group

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)


def without_copies(slots: Sequence[Slot], scheme: Sharding) -> list[Slot]:
    """Each slot on one of its ranks. MindSpore, though, expects on every rank what its strategy does not list."""
    tensors = groupby(slots, key=lambda slot: (slot.name, slot.placement))
    chosen = chain(*primaries_among(tuple((slot.nbytes, slot.ranks) for slot in own) for _, own in tensors))
    return [
        slot if scheme.for_mindspore and slot.placement.assumed else slot._replace(ranks=(keeper,))
        for slot, keeper in zip(slots, chosen, strict=True)
    ]


@dataclass
class _File:
    rank: int
    slots: dict[str, int] = field(default_factory=dict)  # by the name in the file
    frame: Frame = field(init=False)


class Options(NamedTuple):
    format: str
    overwrite: bool
    mode: int
    copies: bool = True
    rank: int | None = None
    max_file_size: int = 1 << 62


class Writer:
    """`source` gives the tensors' dtypes and shapes, and the values. With `options.rank`, one folder is made.

    `inputs` are the folders and files that the output must stay clear of.
    """

    def __init__(
        self,
        path: Path,
        source: Checkpoint,
        scheme: Sharding,
        placements: Mapping[str, list[Placement]],
        slots: Sequence[Slot],
        model_files: Sequence[Path],
        options: Options,
        inputs: Sequence[Path] = (),
    ) -> None:
        if options.format not in FORMATS:
            raise LayoutError(f"format is {options.format!r}, but must be {' or '.join(map(repr, FORMATS))}")
        if integer_option(options.mode, "mode", 0, 0o7777) & 0o700 != 0o700:
            raise LayoutError(f"mode is {options.mode:o} in octal, but the owner needs all rights, as in 700 or 755")
        self.scheme, self.slots, self.model_files, self.options = scheme, slots, model_files, options
        self.own_folder = "" if options.rank is None else f"rank_{options.rank}"
        self.destination = Path(os.path.realpath(path / self.own_folder))
        self.inputs = inputs
        output.check_destination(self.destination, self.inputs, options.overwrite)
        self.records = {
            name: manifest.Record(source.tensors[name]._dtype, source.tensors[name].shape, own)
            for name, own in placements.items()
        }
        self.values = _plain_values(source, options.format)
        if options.format == "ckpt" and (empty := {slot.name: None for slot in slots if slot.shape == (0,)}):
            message = f"MindSpore takes a .ckpt entry of shape (0,) for a scalar, and so will misread {listing(empty)}"
            warnings.warn(f"{message}; --format safetensors has no such flaw", stacklevel=3)
        self.files = self._by_rank() if scheme.ranks else self._by_size()
        self.sinks: list[list[tuple[str, tuple[Extent, ...]]]] = [[] for _ in slots]
        for name, file in self.files.items():
            file.frame = self._frame(file, source._metadata)
            for stored_name, slot in file.slots.items():
                self.sinks[slot].append((name, file.frame.slots[stored_name]))
        self.written: Ledger[int] = Ledger()
        self.paths: dict[str, Path] = {}
        self.early = output.EarlySync()

    @property
    def nbytes(self) -> int:
        """Of the weight files."""
        return sum(file.frame.size for file in self.files.values())

    def _put(self, file: _File, number: int) -> None:
        slot = self.slots[number]
        other = file.slots.setdefault(slot.placement.name, number)
        if other != number or slot.placement.name in self.values:
            names = f"{self.slots[other].name!r} and {slot.name!r}" if other != number else f"{slot.name!r} and a value"
            raise LayoutError(
                f"{self.scheme.label} would give {names} one name on rank {file.rank}, {slot.placement.name!r}"
            )

    def _by_rank(self) -> dict[str, _File]:
        only = self.options.rank
        files = {rank: _File(rank) for rank in (range(self.scheme.ranks or 1) if only is None else [only])}
        for number, slot in enumerate(self.slots):
            for rank in filter(files.__contains__, slot.ranks):
                self._put(files[rank], number)
        return {f"rank_{rank}/model.{self.options.format}": file for rank, file in files.items()}

    def _by_size(self) -> dict[str, _File]:
        everything = _File(0)
        for number in range(len(self.slots)):
            self._put(everything, number)
        files, used = [_File(0)], 0
        for name, number in everything.slots.items():
            size = self.slots[number].nbytes
            if used and used + size > self.options.max_file_size and self.options.format == "safetensors":
                files.append(_File(0))
                used = 0
            files[-1].slots[name] = number
            used += size
        if len(files) == 1:
            return {f"model.{self.options.format}": everything}
        return {f"model-{part:05}-of-{len(files):05}.safetensors": file for part, file in enumerate(files, 1)}

    def _frame(self, file: _File, metadata: Mapping[str, str]) -> Frame:
        entries = {name: (self.slots[slot].dtype, self.slots[slot].shape) for name, slot in file.slots.items()}
        if self.options.format == "ckpt":
            return ckpt.frame(entries, {name: value for name, value in self.values.items() if ckpt.can_hold(value)})
        notes = {"format": "ms" if self.scheme.for_mindspore else "pt"}
        if not self.options.copies and self.scheme.ranks:
            notes["remove_redundancy"] = "True"
        return safetensors.frame(entries, {**metadata, **notes})

    def write(self, worker: Worker, slot: int, start: int, data: Bytes) -> None:
        """Some of a slot's bytes, to every file that has it."""
        self.written.add(slot, [(start, len(data), crc32(data.data))])
        for name, extents in self.sinks[slot]:
            rest = data
            for offset, length in locate(extents, start, len(data)):
                worker.write_file(self.paths[name], offset, rest[:length])
                rest = rest[length:]
            self.early.count(self.paths[name], len(data))

    @contextmanager
    def open(self, team: Team) -> Iterator[None]:
        """Create the files, for the team to `write` to. If the body does not raise, they are published."""
        team.agree(
            "the source, the output or the options",
            (self.inputs, self.destination, self.options, self.records, self.sinks),
        )
        staging = None
        try:
            with team.together():
                if team.rank == 0:
                    staging = output.Staging(self.destination, self.options.mode, self.inputs)
            root = Path(team.share(staging and str(staging.path))[0])
            self.paths = {name: root / Path(name).relative_to(self.own_folder) for name in self.files}
            with team.together():
                if not root.is_dir():
                    raise LayoutError(f"{self.destination.parent} is not on a file system that all ranks share")
                mine = list(self.files)[team.rank :: team.size]
                for name in mine:
                    self._create(self.paths[name], self.files[name].frame)
            yield
            with team.together():
                self.early.finish()
                for name in {*mine, *(name for slot, _ in self.written.items() for name, _ in self.sinks[slot])}:
                    output.sync(self.paths[name])
            pieces = team.share(list(self.written.items()))
            with team.together():
                if staging is not None:
                    self._add_small_files(root, pieces)
                    staging.commit(self.options.overwrite)
        finally:
            self.early.wait()
            if staging is not None:
                staging.close()

    def _create(self, path: Path, frame: Frame) -> None:
        output.make_folder(path.parent, self.options.mode, durable=False)
        with output.create_file(path, self.options.mode) as file:
            file.truncate(frame.size)
            for offset, literal in frame.literals:
                file.seek(offset)
                file.write(literal)

    def _add_small_files(self, root: Path, shared: list[Any]) -> None:
        pieces: list[list[checksums.Piece]] = [[] for _ in self.slots]
        for theirs in shared:
            for slot, own in theirs:
                pieces[slot] += map(tuple, own)

        def crc(slot: int) -> int:
            return checksums.total([(0, self.slots[slot].nbytes)], pieces[slot], _never_written)

        crcs = {slot: crc(slot) for slot, sinks in enumerate(self.sinks) if sinks}
        files = {
            name: manifest.File(file.rank, {stored_name: crcs[slot] for stored_name, slot in file.slots.items()})
            for name, file in self.files.items()
        }
        manifest_name = folders.RANK_MANIFEST if self.own_folder else folders.MANIFEST
        small = {manifest_name: manifest.encode(self.scheme.ranks, self.records, files, self.values)}
        if not self.scheme.ranks and len(files) > 1:
            homes = {stored_name: name for name, file in self.files.items() for stored_name in file.slots}
            small["model.safetensors.index.json"] = index.encode(homes, sum(slot.nbytes for slot in self.slots))
        for name, data in small.items():
            with output.create_file(root / name, self.options.mode) as file:
                file.write(data)
        for path in self.model_files:
            with path.open("rb") as original, output.create_file(root / path.name, self.options.mode) as file:
                shutil.copyfileobj(original, file)
        for name in (*small, *(path.name for path in self.model_files)):
            output.sync(root / name)


def _never_written(extent: Extent) -> int:
    raise AssertionError(f"bytes {extent} of a shard were never written")


def _plain_values(source: Checkpoint, form: str) -> dict[str, Any]:
    """The values that the manifest can keep. Say what the weight files cannot."""
    values = {name: value for name, value in source.values.items() if not isinstance(value, Opaque)}
    if lost := [name for name in source.values if name not in values]:
        warnings.warn(f"no output can hold pickled objects, so these are left out: {listing(lost, 1000)}", stacklevel=4)
    if form == "ckpt":
        values = {**source._metadata, **values}
    aside = [name for name, value in values.items() if form != "ckpt" or not ckpt.can_hold(value)]
    if aside and source._files:  # a job that saves its own values gets them back from `load`
        warnings.warn(f"{form} cannot hold {listing(aside, 1000)}; only {folders.MANIFEST} keeps them", stacklevel=4)
    return values
