"""MindSpore's `.ckpt`: protobuf entries one after another, each a name and a tensor, then perhaps a CRC trailer."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.checksums import Checksums, Span
from layoutmath.checkpoint.contents.chunks import File, Mapped
from layoutmath.checkpoint.contents.metadata import Address, ArraySpec, Checkpoint, Contents, Opaque, Shape
from layoutmath.checkpoint.formats.base import FileLayout, Output
from layoutmath.checkpoint.formats.common.weight_files import WeightFiles, names_of
from layoutmath.checkpoint.formats.containers import protobuf
from layoutmath.checkpoint.parsing import MAX_HEADER, as_shape, blame, listing
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

ENTRY_BYTES = 512 << 20  # a larger tensor is written as several entries, since protobuf stops at 2 GiB
_TRAILER_MARK, _TRAILER_BYTES = b"crc_num", 17
_MAP, _TEXT = "map tensor", "str"

_CODES = {
    "qint4x2": "Int4",
    "bool": "Bool",
    **{f"int{bits}": f"Int{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UInt{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"Float{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BFloat16",
}
_DTYPES = {code: dtypes.BY_NAME[name] for name, code in _CODES.items()}


class _Blocks:
    """Slices of a file, through one small block: the fields around a tensor's data cost one read."""

    def __init__(self, file: File) -> None:
        self.file, self.start, self.block = file, 0, b""

    def __getitem__(self, index: slice, /) -> bytes:
        if not self.start <= index.start <= index.stop <= self.start + len(self.block):
            self.start = index.start
            self.block = self.file.read_bytes(index.start, max(index.stop - index.start, self.file.gap))
        return self.block[index.start - self.start : index.stop - self.start]


class _Entry(NamedTuple):
    name: str
    kind: str
    dims: Shape
    content: Span
    stop: int


class Ckpt(WeightFiles):
    name, suffix = "ckpt", ".ckpt"

    def read_file(self, file: File) -> Contents:
        data, end = _Blocks(file), file.size
        trailer = data[max(end - _TRAILER_BYTES, 0) : end]
        has_trailer = len(trailer) == _TRAILER_BYTES and trailer.startswith(_TRAILER_MARK)
        with blame(file):
            entries = list(_entries(data, end - _TRAILER_BYTES if has_trailer else end))
            contents = _contents(file, data, entries)
        file.array_starts = contents.table.offsets
        if has_trailer and entries:
            file.checksums = _checksum(file, entries, int.from_bytes(trailer[len(_TRAILER_MARK) :], "big"))
        return contents

    def holds(self, value: object) -> bool:
        """Text that comes back as it was. An entry has no lone surrogates, and no NUL at its end."""
        return isinstance(value, str) and not value.endswith("\0") and value.encode(errors="replace").decode() == value

    def values_of(self, source: Checkpoint) -> dict[str, Any]:
        """What a header noted about the model becomes text values, since a .ckpt has no other place for it."""
        notes = {key: note for key, note in source._origin.notes.items() if key != "format" or note not in ("pt", "ms")}
        return notes | super().values_of(source)

    def lay_out_files(self, output: Output, files: Mapping[str, Ints]) -> list[FileLayout]:
        is_empty = output.plan.column(target.shape == (0,) for target in output.plan.targets)
        if empty := dict.fromkeys(names_of(output, output.items[is_empty[output.items] > 0])):
            message = f"MindSpore takes a .ckpt entry of shape (0,) for a scalar, and so will misread {listing(empty)}"
            warnings.warn(f"{message}; --format safetensors has no such flaw", stacklevel=2)
        values = self.values_of(output.source)
        texts = b"".join(_text_entry(name, value) for name, value in values.items() if self.holds(value))
        return [_lay_out(output, name, items, texts) for name, items in files.items()]


def _entries(data: _Blocks, end: int) -> Iterator[_Entry]:
    for number, span in _top_fields(data, end):
        if number != 1 or isinstance(span, int):
            raise LayoutError("this is no MindSpore weight file; if it is a strategy, give it with --from")
        entry = protobuf.Message(data, span)
        name = entry.text(1, "an entry's name")
        if entry.spans(3):
            yield _Entry(name, _MAP, (), (0, 0), span[1])
            continue
        with blame(f"tensor {name!r}"):
            tensor = protobuf.Message(data, entry.span(2, "its tensor"))
            content = tensor.span(3, "its content")
            yield _Entry(name, tensor.text(2, "its dtype"), as_shape(tensor.integers(1)), content, span[1])


def _top_fields(data: _Blocks, end: int) -> Iterator[tuple[int, int | Span]]:
    """The fields of the file. Where it is cut short, name the tensor that was being written."""
    try:
        yield from protobuf.fields(data, (0, end))
    except protobuf.Overrun as overrun:
        _, name = next(protobuf.fields(data, (overrun.span[0], end)), (0, 0))
        if isinstance(name, int):
            raise
        shown = data[name[0] : min(name[1], name[0] + 200)].decode(errors="replace")
        raise LayoutError(f"tensor {shown!r}: {overrun}") from None


def _contents(file: File, data: _Blocks, entries: Sequence[_Entry]) -> Contents:
    arrays: dict[str, tuple[ArraySpec, Address]] = {}
    values: dict[str, Any] = {}
    unreadable: dict[str, str] = {}
    for name, run in groupby(entries, key=lambda entry: entry.name):
        with blame(f"tensor {name!r}"):
            if name in arrays or name in values:
                raise LayoutError("it appears twice")
            first, *others = run
            if any((entry.kind, entry.dims) != (first.kind, first.dims) for entry in others):
                raise LayoutError("its entries differ in dtype or shape")
            spans = [entry.content for entry in (first, *others)]
            if first.kind == _MAP:
                values[name] = Opaque("a hash-table parameter, per-rank state that cannot be resharded", state=True)
            elif first.kind == _TEXT:
                values[name] = _text(data, spans)
            elif first.kind in _DTYPES:
                arrays[name] = _array(file, first, spans)
            else:
                unreadable[name] = f"{file}: tensor {name!r}: {dtypes.unknown(_DTYPES, first.kind)}"
    contents = Contents.of(arrays)
    contents.values, contents.unreadable = values, unreadable
    return contents


def _text(data: _Blocks, spans: Sequence[Span]) -> str:
    if sum(stop - start for start, stop in spans) > MAX_HEADER:
        raise LayoutError(f"the string is longer than the limit of {MAX_HEADER:,} bytes")
    try:
        return b"".join(data[start:stop] for start, stop in spans).decode("utf-32-le").rstrip("\0")
    except UnicodeDecodeError:
        raise LayoutError("the string is not UTF-32") from None


def _array(file: File, entry: _Entry, spans: Sequence[Span]) -> tuple[ArraySpec, Address]:
    dtype, starts, sizes = _DTYPES[entry.kind], [start for start, _ in spans], [stop - start for start, stop in spans]
    size = sum(sizes)
    shape = () if entry.dims == (0,) and size else entry.dims  # older files give a scalar the dims [0]
    if size != dtype.nbytes(shape):
        raise LayoutError(f"{dtype.name} {shape} takes {dtype.nbytes(shape)} bytes, but the file has {size}")
    return (dtype, shape), (file, starts[0]) if len(spans) == 1 else (Mapped.joined(file, starts, sizes), 0)


def _checksum(file: File, entries: Sequence[_Entry], expected: int) -> Checksums:
    """One CRC over all the entries, but for hash tables, which MindSpore writes without counting them in."""
    sums = Checksums.single(str(file), 0, entries[-1].stop, expected % 2**62)
    if any(entry.kind == _MAP for entry in entries):
        spans = zip([0, *(entry.stop for entry in entries)], entries, strict=False)
        counted = [(start, entry.stop) for start, entry in spans if entry.kind != _MAP]
        starts, stops = np.array(counted, np.int64).reshape(-1, 2).T
        sums.starts, sums.stops, sums.joined = starts, stops, counted
    return sums


def _head(name: str, kind: str, dims: Shape, size: int) -> bytes:
    """An entry up to its content, which comes last."""
    tensor = protobuf.numbers(1, dims) + protobuf.nested(2, kind.encode()) + protobuf.nested(3, b"", size)
    return protobuf.nested(1, protobuf.nested(1, name.encode()) + protobuf.nested(2, tensor, size), size)


def _text_entry(name: str, text: str) -> bytes:
    content = (text or "\0").encode("utf-32-le")  # MindSpore reads a NumPy string, which is never zero bytes long
    return _head(name, _TEXT, (0,), len(content)) + content


def _lay_out(output: Output, file: str, items: Ints, texts: bytes) -> FileLayout:
    skeleton, gaps = bytearray(), []
    targets = [output.plan.targets[target] for target in output.plan.target_of[items]]
    for item, name, target in zip(items.tolist(), names_of(output, items), targets, strict=True):
        if target.dtype.name not in _CODES:
            raise LayoutError(
                f"tensor {name!r} is {target.dtype.name}, which a .ckpt cannot hold; use --format safetensors"
            )
        for start in range(0, target.nbytes or 1, ENTRY_BYTES):
            size = min(target.nbytes - start, ENTRY_BYTES)
            skeleton += _head(name, _CODES[target.dtype.name], target.shape, size)
            gaps.append((item, len(skeleton), size, start))
    return FileLayout(file, bytes(skeleton + texts), *np.array(gaps, np.int64).reshape(-1, 4).T)


FORMAT = Ckpt()
