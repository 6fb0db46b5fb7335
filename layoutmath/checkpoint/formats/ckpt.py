"""MindSpore's `.ckpt`: protobuf entries one after another, each a name and a tensor, then perhaps a CRC trailer."""

import os
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.formats import protobuf
from layoutmath.checkpoint.formats.frame import Entries, Frame
from layoutmath.checkpoint.parsing import MAX_HEADER, as_shape, blame
from layoutmath.checkpoint.stored import Checksum, Contents, Extent, Opaque, Shape, Stored
from layoutmath.errors import LayoutError

ENTRY_BYTES = 512 << 20  # a larger tensor is written as several entries, since protobuf stops at 2 GiB
_TRAILER_MARK, _TRAILER_BYTES = b"crc_num", 17
_MAP = "map tensor"


class _FileBytes:
    """Slices of a file, through one small block: the fields around a tensor's data cost one read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.start, self.block = descriptor, 0, b""

    def __getitem__(self, index: slice, /) -> bytes:
        if not self.start <= index.start <= index.stop <= self.start + len(self.block):
            self.start = index.start
            self.block = os.pread(self.descriptor, max(index.stop - index.start, 512), index.start)
        return self.block[index.start - self.start : index.stop - self.start]


class _Entry(NamedTuple):
    name: str
    kind: str
    dims: Shape
    content: Extent


def read(path: Path) -> Contents:
    with blame(path), path.open("rb", buffering=0) as file:
        data = _FileBytes(file.fileno())
        end = os.fstat(file.fileno()).st_size
        trailer = data[max(end - _TRAILER_BYTES, 0) : end]
        checksum = None
        if len(trailer) == _TRAILER_BYTES and trailer.startswith(_TRAILER_MARK):
            end -= _TRAILER_BYTES
            checksum = Checksum(path, "the file", int.from_bytes(trailer[len(_TRAILER_MARK) :], "big"), ((0, end),))
        contents = Contents()
        for name, run in groupby(list(_entries(data, end)), key=lambda entry: entry.name):
            with blame(f"tensor {name!r}"):
                if name in contents.tensors or name in contents.values:
                    raise LayoutError("it appears twice")
                first, *others = run
                if any((entry.kind, entry.dims) != (first.kind, first.dims) for entry in others):
                    raise LayoutError("its entries differ in dtype or shape")
                extents = tuple(entry.content for entry in (first, *others))
                if first.kind == _MAP:
                    contents.values[name] = Opaque("a hash-table parameter", state=True)
                elif first.kind == "str":
                    contents.values[name] = _string(data, extents)
                else:
                    contents.tensors[name] = _tensor(path, first, extents)._replace(checksum=checksum)
    return contents


def _entries(data: _FileBytes, end: int) -> Iterator[_Entry]:
    for number, span in _top_fields(data, end):
        if number != 1 or isinstance(span, int):
            raise LayoutError("this is no MindSpore weight file; if it is a strategy, give it with --from")
        entry = protobuf.Message(data, span)
        name = entry.text(1, "an entry's name")
        if entry.spans(3):
            yield _Entry(name, _MAP, (), (0, 0))
            continue
        with blame(f"tensor {name!r}"):
            tensor = protobuf.Message(data, entry.span(2, "its tensor"))
            start, stop = tensor.span(3, "its content")
            yield _Entry(name, tensor.text(2, "its dtype"), as_shape(tensor.integers(1)), (start, stop - start))


def _top_fields(data: _FileBytes, end: int) -> Iterator[tuple[int, int | protobuf.Span]]:
    """The fields of the file. Where it is cut short, name the tensor that was being written."""
    try:
        yield from protobuf.fields(data, (0, end))
    except protobuf.Overrun as overrun:
        _, name = next(protobuf.fields(data, (overrun.span[0], end)), (0, 0))
        if isinstance(name, int):
            raise
        shown = data[name[0] : min(name[1], name[0] + 200)].decode(errors="replace")
        raise LayoutError(f"tensor {shown!r}: {overrun}") from None


def _string(data: _FileBytes, extents: tuple[Extent, ...]) -> str:
    if sum(length for _, length in extents) > MAX_HEADER:
        raise LayoutError(f"the string is longer than the limit of {MAX_HEADER:,} bytes")
    try:
        return b"".join(data[start : start + length] for start, length in extents).decode("utf-32-le").rstrip("\0")
    except UnicodeDecodeError:
        raise LayoutError("the string is not UTF-32") from None


def _tensor(path: Path, entry: _Entry, extents: tuple[Extent, ...]) -> Stored:
    dtype = dtypes.look_up(dtypes.BY_CKPT, entry.kind)
    size = sum(length for _, length in extents)
    shape = () if entry.dims == (0,) and size else entry.dims  # older files give a scalar the dims [0]
    if size != dtype.nbytes(shape):
        raise LayoutError(f"{dtype.name} {shape} takes {dtype.nbytes(shape)} bytes, but the file has {size}")
    return Stored(path, dtype, shape, extents)


def _head(name: str, kind: str, dims: Shape, size: int) -> bytes:
    """An entry up to its content, which comes last."""
    tensor = protobuf.numbers(1, dims) + protobuf.nested(2, kind.encode()) + protobuf.nested(3, b"", size)
    return protobuf.nested(1, protobuf.nested(1, name.encode()) + protobuf.nested(2, tensor, size), size)


def can_hold(value: object) -> bool:
    """Whether a value is text that comes back as it was. An entry has no lone surrogates, and no NUL at its end."""
    return isinstance(value, str) and not value.endswith("\0") and value.encode(errors="replace").decode() == value


def frame(entries: Entries, strings: Mapping[str, str]) -> Frame:
    literals: list[tuple[int, bytes]] = []
    slots: dict[str, tuple[Extent, ...]] = {}
    position = 0
    for name, (dtype, shape) in entries.items():
        if dtype.ckpt is None:
            raise LayoutError(f"tensor {name!r} is {dtype.name}, which a .ckpt cannot hold; use --format safetensors")
        size = dtype.nbytes(shape)
        slots[name] = ()
        for start in range(0, size or 1, ENTRY_BYTES):
            length = min(size - start, ENTRY_BYTES)
            head = _head(name, dtype.ckpt, shape, length)
            literals.append((position, head))
            slots[name] += ((position + len(head), length),)
            position += len(head) + length
    for name, text in strings.items():
        content = (text or "\0").encode("utf-32-le")  # MindSpore reads a NumPy string, which is never zero bytes long
        entry = _head(name, "str", (0,), len(content)) + content
        literals.append((position, entry))
        position += len(entry)
    return Frame(position, literals, slots)
