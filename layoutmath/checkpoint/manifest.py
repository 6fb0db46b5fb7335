"""`layoutmath.json`: the layouts and the checksums of a checkpoint that we wrote. `docs/formats.md` describes it."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.formats import index
from layoutmath.checkpoint.parsing import (
    MAX_RANKS,
    as_name,
    as_shape,
    blame,
    expect,
    integer,
    integers,
    listing,
    parse_json,
    read_limited,
    same_value,
)
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.stored import Checksum, Contents, Holding, Placement, Shape, Stored, Tensor
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError

VERSION = 1
MAX_BYTES = 1 << 30


class Record(NamedTuple):
    dtype: dtypes.Dtype
    shape: Shape
    placements: list[Placement]


class File(NamedTuple):
    rank: int
    checksums: dict[str, int]  # by the name in the file


def encode(
    ranks: int | None, records: Mapping[str, Record], files: Mapping[str, File], values: Mapping[str, Any]
) -> bytes:
    layouts: dict[Layout, int] = {}

    def placed(name: str, placement: Placement) -> dict[str, Any]:
        entry: dict[str, Any] = {"layout": layouts.setdefault(placement.layout, len(layouts))}
        if placement.name != name:
            entry["name"] = placement.name
        if placement.axes is not None:
            entry["transpose"] = placement.axes
        return entry

    tensors = {
        name: {"dtype": dtype.name, "shape": shape, "placements": [placed(name, entry) for entry in placements]}
        for name, (dtype, shape, placements) in records.items()
    }
    document = {
        "version": VERSION,
        "ranks": ranks,
        "layouts": [layout.to_dict() for layout in layouts],
        "tensors": tensors,
        "files": {name: {"rank": file.rank, "crc32": file.checksums} for name, file in files.items()},
        "values": dict(values),
    }
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


class Manifest(Sharding):
    """One manifest, or those of ranks that were written one at a time. It is also the scheme of its checkpoint."""

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self.label = str(paths[0])
        self.advice = f"it is damaged, or was changed after {paths[0].name} was written (then delete that file)"
        self.in_parts = len(paths) > 1
        self.records: dict[str, Record] = {}
        self.files: dict[Path, File] = {}
        self.values: dict[str, Any] = {}
        for path in paths:
            with blame(path):
                self._add(folder, parse_json(read_limited(path, MAX_BYTES)), first=path is paths[0])
        self.names = self.records
        self.by_stored_name: dict[str, list[tuple[str, Layout]]] = {}
        for name, record in self.records.items():
            for placement in record.placements:
                self.by_stored_name.setdefault(placement.name, []).append((name, placement.layout))

    def _add(self, folder: Path, document: dict[str, Any], first: bool) -> None:
        if (version := integer(document.get("version"), "version")) != VERSION:
            raise LayoutError(f"its version is {version}, but this layoutmath reads {VERSION}")
        ranks = None if document.get("ranks") is None else integer(document["ranks"], "ranks", 1, MAX_RANKS)
        if not first and ranks != self.ranks:
            raise LayoutError(f"it is for {ranks} ranks, but {self.label} is for {self.ranks}")
        self.ranks = ranks
        layouts = [_layout(entry, ranks or 1) for entry in expect(document.get("layouts"), list, "layouts")]
        for name, entry in expect(document.get("tensors"), dict, "tensors").items():
            with blame(f"tensor {name!r}"):
                record = _record(as_name(name), expect(entry, dict, "its entry"), layouts)
                if self.records.setdefault(name, record) != record:
                    raise LayoutError("the manifest of another rank describes it differently")
        for name, entry in expect(document.get("files"), dict, "files").items():
            rank = integer(expect(entry, dict, "a file's entry").get("rank"), "a file's rank", 0, (ranks or 1) - 1)
            checksums = {key: integer(crc, "crc32") for key, crc in expect(entry.get("crc32"), dict, "crc32").items()}
            self.files[index.below(folder, name)] = File(rank, checksums)
        for name, value in expect(document.get("values"), dict, "values").items():
            if not same_value(self.values.setdefault(as_name(name), value), value):
                raise LayoutError(f"the manifest of another rank has another value for {name!r}")

    def add_checksums(self, path: Path, contents: Contents) -> None:
        checksums = self.files[path].checksums
        if odd := checksums.keys() ^ contents.tensors.keys():
            raise LayoutError(
                f"{path} and its manifest disagree on whether it has {listing(sorted(odd))}: {self.advice}"
            )
        for name, stored in contents.tensors.items():
            checksum = Checksum(path, f"tensor {name!r}", checksums[name], stored.extents, self.advice)
            contents.tensors[name] = stored._replace(checksum=checksum)

    def outline(self, paths: Sequence[Path]) -> Contents:
        """What these files hold by this manifest alone, and so without byte ranges."""
        contents = Contents()
        for path in paths:
            rank = self.files[path].rank
            for stored_name in self.files[path].checksums:
                with blame(f"{self.label}: tensor {stored_name!r}"):
                    dtype, shape, placements = self.records[self.identify(stored_name, 0, rank)]
                    own = next(placement for placement in placements if rank in placement.layout.mesh)
                    contents.tensors[stored_name] = Stored(
                        path, dtype, own.layout.local_shape(own.transposed(shape), rank), ()
                    )
        return contents

    def without_shards(self, name: str) -> Tensor:
        dtype, shape, placements = self.records[name]
        return Tensor(name, shape, dtype, tuple(Holding(placement, {}) for placement in placements))

    def place(self, name: str, ndim: int) -> list[Placement]:
        return self.records[name].placements

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        for name, layout in self.by_stored_name.get(stored_name, ()):
            if rank in layout.mesh:
                return name
        raise LayoutError(f"it has no such tensor on rank {rank}")

    def check_complete(self, names: Collection[str]) -> None:
        if absent := [name for name in self.records if name not in names]:
            raise LayoutError(f"{self.label} lists {listing(absent)}, which no file has")


def _layout(entry: object, ranks: int) -> Layout:
    layout = Layout.from_dict(expect(entry, dict, "a layout"))
    if layout.mesh.size > ranks or max(layout.mesh.ranks) >= ranks:
        raise LayoutError(f"a layout has ranks beyond the checkpoint's {ranks}")
    return layout


def _record(name: str, entry: dict[str, Any], layouts: Sequence[Layout]) -> Record:
    shape = as_shape(entry.get("shape"))
    placements = []
    for item in expect(entry.get("placements"), list, "placements"):
        layout = layouts[integer(expect(item, dict, "a placement").get("layout"), "layout", 0, len(layouts) - 1)]
        axes = integers(item["transpose"], "transpose") if "transpose" in item else None
        if axes is not None and sorted(axes) != list(range(len(shape))):
            raise LayoutError(f"transpose does not have each of its {len(shape)} dims once")
        placement = Placement(as_name(item.get("name", name)), layout, axes)
        placements.append(placement._replace(declared=placement.transposed(shape)))
    if not placements:
        raise LayoutError("it has no placement")
    return Record(dtypes.look_up(dtypes.BY_NAME, entry.get("dtype")), shape, placements)
