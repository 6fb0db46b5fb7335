"""A safetensors file: the length of a JSON header, the header, and then the tensors' bytes, back to back."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from sys import intern
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.contents.metadata import ArraySpec, Contents, ShardTable
from layoutmath.checkpoint.parsing import (
    MAX_HEADER,
    as_name,
    as_names,
    as_shape,
    blame,
    expect,
    integers,
    parse_json,
    refuse_lfs_pointer,
)
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches, Ints, positions_by_value, starts_of

_METADATA = "__metadata__"
_NUMBER = "(?:[1-9][0-9]{0,17}|0)"
_ENTRY = re.compile(
    rf'"([ !#-\[\]-~]*)":{{("dtype":"\w+","shape":\[(?:{_NUMBER}(?:,{_NUMBER}){{0,63}})?\]),'
    rf'"data_offsets":\[({_NUMBER},{_NUMBER})\]}}'
)
_START = re.compile(rf'{{(?:"{_METADATA}":({{.*}}),)?')

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn": "F4",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
}
_DTYPES = {code: dtypes.BY_NAME[name] for name, code in CODES.items()}


class _Header(NamedTuple):
    """Its entries in the order of their bytes. Offsets count from the header's end."""

    names: Sequence[str]
    specs: Sequence[ArraySpec | str]  # text says why such an entry cannot be read
    spec_of: Ints
    starts: Ints
    stops: Ints
    notes: Mapping[str, str]


def read(file: File) -> Contents:
    with blame(file):
        prefix = file.read_bytes(0, 8)
        length = int.from_bytes(prefix, "little")
        refuse_lfs_pointer(prefix)
        if length > MAX_HEADER:
            raise LayoutError(f"not safetensors: its header would have {length:,} bytes; the limit is {MAX_HEADER:,}")
        if 8 + length > file.size:
            raise LayoutError(f"the file is truncated: it ends at byte {file.size}, inside its header")
        header = _parse(file.read_bytes(8, length))
        _check_tiling(header, 8 + length, file.size)

    table = ShardTable([file], np.broadcast_to(np.int64(0), len(header.names)), header.starts + 8 + length)
    readable = [(dtypes.BY_NAME["uint8"], (0,)) if isinstance(spec, str) else spec for spec in header.specs]
    contents = Contents(header.names, readable, header.spec_of, table, notes=dict(header.notes))
    if any(isinstance(spec, str) for spec in header.specs):
        for name, spec in zip(header.names, header.spec_of, strict=True):
            if isinstance(header.specs[spec], str):
                contents.unreadable[name] = f"{file}: tensor {name!r}: {header.specs[spec]}"
        contents.keep([row for row, name in enumerate(header.names) if name not in contents.unreadable])
    return contents


class _Entries(NamedTuple):
    """A header as columns, not yet checked. A kind is a dtype and a shape, and `entry` gives a row's JSON."""

    names: Sequence[str]
    kinds: Batches[Any]
    offsets: Ints
    entry: Callable[[int], Any]
    notes: object


@lru_cache(maxsize=1)
def _parse(data: bytes) -> _Header:
    """The ranks of a stage have the same header as a rule, and then share this."""
    names, kinds, offsets, entry, notes = _scan(data) or _load(data)
    notes = expect(notes or {}, dict, _METADATA)
    notes = {as_name(key): expect(note, str, f"the metadata {key!r}") for key, note in notes.items()}
    specs = [_check_entry(names[members[0]], entry(members[0])) for members in kinds.members()]
    sizes = np.array([-1 if isinstance(spec, str) else spec[0].nbytes(spec[1]) for spec in specs], np.int64)
    expected = sizes[kinds.batch_of]
    for row in np.flatnonzero((expected >= 0) & (offsets[:, 1] - offsets[:, 0] != expected)).tolist():
        _check_entry(names[row], entry(row))
    order = np.lexsort(offsets.T[::-1])
    starts, stops = offsets[order].T
    return _Header([intern(names[row]) for row in order.tolist()], specs, kinds.batch_of[order], starts, stops, notes)


def _scan(data: bytes) -> _Entries | None:
    """A header that is spelled as safetensors itself writes it needs no object for each entry. Any other gives None."""
    head, *fields = _ENTRY.split(data.decode("latin-1"))
    names, kinds, offsets, between = (fields[column::4] for column in range(4))
    is_plain = names and data.isascii() and between.pop().rstrip(" ") == "}" and {*between} <= {","}
    if not is_plain or len({*names, _METADATA}) <= len(names) or not (start := _START.fullmatch(head)):
        return None
    try:
        notes = parse_json(start[1].encode()) if start[1] else None
    except LayoutError:
        return None
    numbers = np.fromstring(",".join(offsets), np.int64, sep=",").reshape(-1, 2)

    def entry(row: int) -> Any:
        return json.loads(f'{{{kinds[row]},"data_offsets":[{offsets[row]}]}}')

    return _Entries(names, Batches(kinds), numbers, entry, notes)


def _load(data: bytes) -> _Entries:
    entries = parse_json(data)
    notes = entries.pop(_METADATA, None)
    names = as_names(entries)
    try:
        # The text of a shape tells `true` and `1.0` from `1`, which are equal to it.
        kinds = Batches((entry["dtype"], repr(entry["shape"])) for entry in entries.values())
        offsets = np.array([entry["data_offsets"] for entry in entries.values()] or np.empty((0, 2), np.int64))
        if offsets.dtype != np.int64 or offsets.shape != (len(names), 2) or (offsets >> 62).any():
            raise ValueError
    except (KeyError, TypeError, ValueError):
        for name, entry in entries.items():
            _check_entry(name, entry)
        raise LayoutError("its data_offsets are not pairs of integers") from None
    return _Entries(names, kinds, offsets, lambda row: entries[names[row]], notes)


def _check_entry(name: str, entry: Any) -> ArraySpec | str:
    with blame(f"tensor {name!r}"):
        code = expect(expect(entry, dict, "its entry").get("dtype"), str, "its dtype")
        shape = as_shape(entry.get("shape"))
        offsets = integers(entry.get("data_offsets"), "data_offsets")
        try:
            dtype = dtypes.look_up(_DTYPES, code)
        except LayoutError as error:
            return str(error)
        size = dtype.nbytes(shape)
        if len(offsets) != 2 or offsets[1] - offsets[0] != size:
            raise LayoutError(f"{dtype.name} {shape} takes {size} bytes, but data_offsets is {list(offsets[:4])}")
    return dtype, shape


def _check_tiling(header: _Header, first: int, size: int) -> None:
    starts, ends = header.starts + first, np.append(first, header.stops + first)
    for row in np.flatnonzero((starts != ends[:-1]) | (ends[1:] > size) | (ends[1:] < starts)).tolist():
        name, start, stop = header.names[row], starts[row], ends[row + 1]
        if start != ends[row] or stop < start:
            raise LayoutError(f"tensor {name!r} starts at byte {start}, but what comes before it ends at {ends[row]}")
        raise LayoutError(
            f"the file is truncated: it ends at byte {size}, but tensor {name!r} takes bytes [{start}, {stop})"
        )
    if ends[-1] != size:
        raise LayoutError(f"bytes [{ends[-1]}, {size}) follow the last tensor")


def header(names: Sequence[str], specs: Sequence[ArraySpec], spec_of: Ints, notes: Mapping[str, str]) -> bytes:
    """All of a file that comes before its tensors, which follow in the order given."""
    if _METADATA in names:
        raise LayoutError(f"safetensors reserves the name {_METADATA!r}; rename the tensor")
    openings, sizes = {}, np.zeros(len(specs), np.int64)
    for spec, rows in positions_by_value(spec_of):
        dtype, shape = specs[spec]
        if dtype.name not in CODES:
            raise LayoutError(f"tensor {names[rows[0]]!r} is {dtype.name}, which safetensors cannot hold")
        openings[spec] = f'{{"dtype":"{CODES[dtype.name]}","shape":[{",".join(map(str, shape))}],"data_offsets":['
        sizes[spec] = dtype.nbytes(shape)
    edges = starts_of(sizes[spec_of]).tolist()
    entries = [
        f",{encode_basestring_ascii(name)}:{openings[spec]}{start},{stop}]}}"
        for name, spec, start, stop in zip(names, spec_of.tolist(), edges, edges[1:], strict=False)
    ]
    text = "".join([f'{{"{_METADATA}":', json.dumps(notes, separators=(",", ":")), *entries, "}"]).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise LayoutError(f"a header of {len(text):,} bytes is past the limit of safetensors, {MAX_HEADER:,}")
    return len(text).to_bytes(8, "little") + text
