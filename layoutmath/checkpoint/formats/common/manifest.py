"""`layoutmath.json`: the layouts and the checksums of a checkpoint that we wrote. `docs/formats.md` describes it."""

import base64
import binascii
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.contents import dtypes, values
from layoutmath.checkpoint.contents.metadata import Placement, Shape
from layoutmath.checkpoint.parsing import (
    MAX_RANKS,
    as_name,
    as_names,
    as_shape,
    blame,
    expect,
    integer,
    integers,
    listing,
    parse_json,
)
from layoutmath.checkpoint.sharding.base import Placements
from layoutmath.checkpoint.training import trees
from layoutmath.core.layout import Layout
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, expand

NAME, RANK_NAME = "layoutmath.json", "layoutmath.rank.json"
VERSION = 2
MAX_BYTES = 1 << 30


class Record(NamedTuple):
    """What the manifest says of a tensor. Those that are alike share one."""

    dtype: dtypes.Dtype
    shape: Shape
    placements: Placements


class ListedFile(NamedTuple):
    rank: int
    tensors: Ints  # the number of each tensor that it has a shard of
    crcs: Ints


@dataclass
class Manifest:
    ranks: int | None
    records: dict[str, Record]
    stored_names: dict[str, str]  # of the tensors that the files call otherwise
    files: dict[str, ListedFile]
    values: dict[str, Any]
    stem: str = ""  # what the weight files of the whole model are to be called
    side_files: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    structure: Any = None  # of a nested state
    ties: dict[str, str] = field(default_factory=dict)  # for each further name of a tensor, its first


def _checksum(document: Mapping[str, Any]) -> int:
    """Of what it says, and not of its bytes, so that an editor may indent it or change its line endings."""
    return crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def encode(manifest: Manifest) -> bytes:
    kinds = Batches(manifest.records.values())
    layouts = Batches(placement.layout for record in kinds.keys for placement in record.placements).keys
    numbers = {layout: number for number, layout in enumerate(layouts)}

    def placed(placement: Placement) -> dict[str, Any]:
        transpose = {} if placement.axes is None else {"transpose": placement.axes}
        return {"layout": numbers[placement.layout], **transpose}

    document = {
        "version": VERSION,
        "ranks": manifest.ranks,
        "layouts": [layout.to_dict() for layout in layouts],
        "kinds": [
            {"dtype": dtype.name, "shape": shape, "placements": list(map(placed, placements))}
            for dtype, shape, placements in kinds.keys
        ],
        "names": list(manifest.records),
        "kind_of": kinds.batch_of.tolist(),
        "stored_names": manifest.stored_names,
        "files": {
            name: {"rank": rank, "tensors": _as_runs(tensors), "crc32": _as_base64(crcs)}
            for name, (rank, tensors, crcs) in manifest.files.items()
        },
        "values": {name: values.encode(value) for name, value in manifest.values.items()},
        "stem": manifest.stem,
        "side_files": manifest.side_files,
        "provenance": manifest.provenance,
    }
    if manifest.structure is not None:
        document["structure"] = values.encode(manifest.structure)
    if manifest.ties:
        document["ties"] = manifest.ties
    return json.dumps({**document, "crc32": _checksum(document)}, separators=(",", ":")).encode() + b"\n"


def _as_base64(crcs: Ints) -> str:
    return base64.b64encode(crcs.astype("<u4").tobytes()).decode()


def _as_runs(numbers: Ints) -> list[int]:
    """The first of each run of consecutive numbers, and then its length."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return list(np.column_stack([numbers[starts], np.diff(starts, append=len(numbers))]).ravel().tolist())


def decode(data: bytes) -> Manifest:
    document = parse_json(data)
    version = integer(document.get("version"), "version")
    if version not in (1, VERSION):
        raise LayoutError(f"its version is {version}, but this layoutmath reads 1 and {VERSION}; upgrade it")
    if version > 1 and document.pop("crc32", None) != _checksum(document):
        raise LayoutError(
            "its checksum is wrong, so it is damaged or was edited; copy it again, or delete it and give --from"
        )
    ranks = None if document.get("ranks") is None else integer(document["ranks"], "ranks", 1, MAX_RANKS)
    layouts = [_layout(entry, ranks or 1) for entry in _list(document, "layouts")]
    plain = expect(document.get("values"), dict, "values")
    manifest = Manifest(ranks, {}, {}, {}, dict(zip(as_names(plain), plain.values(), strict=True)))
    (_read_version_1 if version == 1 else _read_version_2)(document, layouts, manifest)
    if odd := [name for name, value in manifest.values.items() if not values.is_plain(value, MAX_BYTES)]:
        raise LayoutError(f"the value {listing(odd)} is nested too deeply, or too large")
    return manifest


def _read_version_2(document: dict[str, Any], layouts: Sequence[Layout], manifest: Manifest) -> None:
    kinds = [_record(expect(entry, dict, "a kind"), layouts) for entry in _list(document, "kinds")]
    names, kind_of = as_names(_list(document, "names")), integers(document.get("kind_of"), "kind_of")
    if len(set(names)) != len(kind_of) or len(names) != len(kind_of) or max(kind_of, default=-1) >= len(kinds):
        raise LayoutError("it does not have one kind for each name")
    manifest.records = {name: kinds[kind] for name, kind in zip(names, kind_of, strict=True)}
    for name, entry in expect(document.get("files"), dict, "files").items():
        rank = _rank(entry, manifest)
        try:
            crcs = np.frombuffer(base64.b64decode(expect(entry.get("crc32"), str, "crc32")), "<u4").astype(np.int64)
        except (binascii.Error, ValueError):
            raise LayoutError(f"the checksums of {name!r} are not base64") from None
        runs = integers(entry.get("tensors"), "a file's tensors")
        starts, counts = np.array(runs[::2], np.int64), np.array(runs[1::2], np.int64)
        if len(runs) % 2 or sum(runs[1::2]) != len(crcs) or (starts + counts > len(names)).any():
            raise LayoutError(f"it does not have a name and a checksum for each tensor of {name!r}")
        manifest.files[name] = ListedFile(rank, expand(starts, counts)[1], crcs)
    stored_names = expect(document.get("stored_names"), dict, "stored_names")
    manifest.stored_names = dict(zip(stored_names, as_names(stored_names.values()), strict=True))
    manifest.stem = as_name(document.get("stem"))
    manifest.side_files = [expect(name, str, "a side file") for name in _list(document, "side_files")]
    manifest.values = {name: values.decode(data) for name, data in manifest.values.items()}
    manifest.structure = trees.decode(document.get("structure"))
    ties = expect(document.get("ties", {}), dict, "ties")
    manifest.ties = dict(zip(ties, as_names(ties.values()), strict=True))
    manifest.provenance = expect(document.get("provenance"), dict, "provenance")


def _read_version_1(document: dict[str, Any], layouts: Sequence[Layout], manifest: Manifest) -> None:
    """It has an entry for each tensor and each shard, and no checksum of its own."""
    kinds: dict[Record, Record] = {}
    by_stored_name: dict[str, list[tuple[int, Record]]] = {}
    for number, (name, entry) in enumerate(expect(document.get("tensors"), dict, "tensors").items()):
        with blame(f"tensor {name!r}"):
            record = _record(expect(entry, dict, "its entry"), layouts)
            manifest.records[as_name(name)] = record = kinds.setdefault(record, record)
            stored_name = as_name(entry["placements"][0].get("name", name))
        if stored_name != name:
            manifest.stored_names[name] = stored_name
        by_stored_name.setdefault(stored_name, []).append((number, record))

    def number_of(stored_name: str, rank: int) -> int:
        for number, record in by_stored_name.get(stored_name, ()):
            if any(rank in placement.layout.mesh for placement in record.placements):
                return number
        raise LayoutError(f"it has a checksum for {stored_name!r} on rank {rank}, but no such tensor there")

    for name, entry in expect(document.get("files"), dict, "files").items():
        rank, crcs = _rank(entry, manifest), expect(entry.get("crc32"), dict, "crc32")
        tensors = np.array([number_of(stored_name, rank) for stored_name in crcs], np.int64)
        manifest.files[name] = ListedFile(rank, tensors, np.array(integers(list(crcs.values()), "crc32"), np.int64))


def _list(table: Mapping[str, Any], key: str) -> list[Any]:
    return expect(table.get(key), list, key)


def _rank(entry: object, manifest: Manifest) -> int:
    return integer(expect(entry, dict, "a file's entry").get("rank"), "a file's rank", 0, (manifest.ranks or 1) - 1)


def _layout(entry: object, ranks: int) -> Layout:
    layout = Layout.from_dict(expect(entry, dict, "a layout"))
    if layout.mesh.size > ranks or max(layout.mesh.ranks) >= ranks:
        raise LayoutError(f"a layout has ranks beyond the checkpoint's {ranks}")
    return layout


def _record(entry: dict[str, Any], layouts: Sequence[Layout]) -> Record:
    shape = as_shape(entry.get("shape"))
    placements = []
    for item in _list(entry, "placements"):
        if unknown := expect(item, dict, "a placement").keys() - {"layout", "name", "transpose"}:
            raise LayoutError(f"a placement has the unknown key {listing(unknown)}, so the manifest is damaged")
        layout = layouts[integer(item.get("layout"), "layout", 0, len(layouts) - 1)]
        axes = integers(item["transpose"], "transpose") if "transpose" in item else None
        if axes is not None and sorted(axes) != list(range(len(shape))):
            raise LayoutError(f"transpose does not have each of its {len(shape)} dims once")
        placements.append(Placement(layout, axes, declared=Placement(layout, axes).transposed(shape)))
    if not placements:
        raise LayoutError("it has no placement")
    return Record(dtypes.look_up(dtypes.BY_NAME, entry.get("dtype")), shape, tuple(placements))
