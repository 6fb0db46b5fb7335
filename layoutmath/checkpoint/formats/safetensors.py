"""safetensors: the length of a JSON header, the header, and then the tensors' bytes, back to back."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.formats.frame import Entries, Frame
from layoutmath.checkpoint.parsing import MAX_HEADER, as_name, as_shape, blame, expect, integers, parse_json
from layoutmath.checkpoint.stored import Checksum, Contents, Extent, Stored
from layoutmath.errors import LayoutError

_METADATA = "__metadata__"


def read(path: Path) -> Contents:
    with blame(path):
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise LayoutError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
            if length > MAX_HEADER:
                raise LayoutError(
                    f"not safetensors: its header would have {length:,} bytes; the limit is {MAX_HEADER:,}"
                )
            if 8 + length > size:
                raise LayoutError(f"the file is truncated: it ends at byte {size}, inside its header")
            header = parse_json(file.read(length))
        notes = expect(header.pop(_METADATA, None) or {}, dict, _METADATA)
        metadata = {as_name(key): expect(note, str, f"the metadata {key!r}") for key, note in notes.items()}
        tensors = {as_name(name): _entry(path, name, entry, 8 + length) for name, entry in header.items()}
        tensors = dict(sorted(tensors.items(), key=lambda item: item[1].extents))
        _check_tiling(tensors, 8 + length, size)
        _apply_mindspore_notes(path, tensors, metadata)
    return Contents(tensors, metadata=metadata)


def _entry(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    with blame(f"tensor {name!r}"):
        dtype = dtypes.look_up(dtypes.BY_SAFETENSORS, expect(entry, dict, "its entry").get("dtype"))
        shape = as_shape(entry.get("shape"))
        offsets = integers(entry.get("data_offsets"), "data_offsets")
        size = dtype.nbytes(shape)
        if len(offsets) != 2 or offsets[1] - offsets[0] != size:
            raise LayoutError(f"{dtype.name} {shape} takes {size} bytes, but data_offsets is {list(offsets[:4])}")
    return Stored(path, dtype, shape, ((data_start + offsets[0], size),))


def _check_tiling(tensors: dict[str, Stored], position: int, size: int) -> None:
    for name, stored in tensors.items():
        offset, length = stored.extents[0]
        if offset != position:
            raise LayoutError(f"tensor {name!r} starts at byte {offset}, but what comes before it ends at {position}")
        position += length
        if position > size:
            raise LayoutError(
                f"the file is truncated: it ends at byte {size}, but tensor {name!r} takes bytes [{offset}, {position})"
            )
    if position != size:
        raise LayoutError(f"bytes [{position}, {size}) follow the last tensor")


def _apply_mindspore_notes(path: Path, tensors: dict[str, Stored], metadata: dict[str, str]) -> None:
    crc = metadata.pop("crc_num", None)
    if crc is not None:
        if not (crc.isascii() and crc.isdigit() and len(crc) <= 10):
            raise LayoutError(f"crc_num is {crc!r:.40}, which is no CRC-32")
        parts: list[bytes | Extent] = []
        for name in sorted(tensors):
            parts += [name.encode(), *tensors[name].extents]
        checksum = Checksum(path, "the file", int(crc), tuple(parts))
        tensors.update({name: stored._replace(checksum=checksum) for name, stored in tensors.items()})
    for name in tensors.keys() & metadata.keys():
        if metadata[name] == dtypes.QINT4X2.ckpt and tensors[name].dtype.name == "int8":
            del metadata[name]
            tensors[name] = tensors[name]._replace(dtype=dtypes.QINT4X2)


def frame(entries: Entries, metadata: Mapping[str, str]) -> Frame:
    """Tensors follow in the order given. With wider dtypes first, each is aligned."""
    notes = dict(metadata)
    header: dict[str, Any] = {_METADATA: notes}
    end = 0
    for name, (dtype, shape) in entries.items():
        if name == _METADATA:
            raise LayoutError(f"safetensors reserves the name {name!r}; rename the tensor")
        if dtype.safetensors is None:
            raise LayoutError(f"tensor {name!r} is {dtype.name}, which safetensors cannot hold; leave it out (--skip)")
        if dtype is dtypes.QINT4X2:
            notes[name] = "Int4"
        start, end = end, end + dtype.nbytes(shape)
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise LayoutError(f"a header of {len(text):,} bytes is past the limit of safetensors, {MAX_HEADER:,}")
    data_start = 8 + len(text)
    offsets = {name: header[name]["data_offsets"] for name in entries}
    return Frame(
        data_start + end,
        [(0, len(text).to_bytes(8, "little") + text)],
        {name: ((data_start + start, stop - start),) for name, (start, stop) in offsets.items()},
    )
