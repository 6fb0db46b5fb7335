"""One item of a `.distcp` file: a whole `torch.save` archive, which is an uncompressed zip, at some offset."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.formats import pickles
from layoutmath.checkpoint.parsing import MAX_HEADER, as_shape, blame, integer, integers, is_plain
from layoutmath.checkpoint.stored import Checksum, Extent, Opaque, Shape, Stored
from layoutmath.errors import LayoutError

TORCH_DTYPES = {f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()}
_STORAGES = {
    f"torch.{kind}Storage": dtypes.BY_NAME[name]
    for kind, name in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}
_TYPED, _UNTYPED = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_ALLOWED = {_TYPED, _UNTYPED, "torch.storage.UntypedStorage", "collections.OrderedDict", *_STORAGES, *TORCH_DTYPES}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip member: its mark, and the lengths of its name and extra field


class _Window(io.RawIOBase):
    """An extent of a file, as a file."""

    def __init__(self, file: BinaryIO, extent: Extent) -> None:
        self.file, (self.start, self.size), self.position = file, extent, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self.position = max(offset + (0, self.position, self.size)[whence], 0)
        return self.position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self.size - self.position, 0)
        wanted = left if size < 0 else min(size, left)
        if wanted > MAX_HEADER:
            raise LayoutError(f"the archive has a header larger than the limit of {MAX_HEADER:,} bytes")
        self.file.seek(self.start + min(self.position, self.size))
        self.position += wanted
        return self.file.read(wanted)


class _Archive:
    def __init__(self, window: _Window) -> None:
        self.window = window
        try:
            with zipfile.ZipFile(window) as archive:
                self.members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise LayoutError(f"not a torch.save archive ({error})") from None

    def locate(self, name: str) -> tuple[Extent, int]:
        """The extent of a member in the outer file, and its CRC-32, which is 0 if torch did not compute it."""
        member = self.members.get(name)
        if member is None or member.compress_type != zipfile.ZIP_STORED:
            raise LayoutError(f"the archive has no uncompressed member {name!r:.80}")
        self.window.seek(member.header_offset)
        mark, *lengths = _LOCAL_HEADER.unpack(self.window.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
        start = self.window.position + sum(lengths)
        if mark != b"PK\3\4" or start + member.file_size > self.window.size:
            raise LayoutError(f"the archive's member {name!r:.80} is damaged")
        return (self.window.start + start, member.file_size), member.CRC

    def read(self, name: str) -> bytes:
        (offset, size), crc = self.locate(name)
        self.window.seek(offset - self.window.start)
        data = self.window.read(size)
        if crc and zlib.crc32(data) != crc:
            raise LayoutError(f"the checksum of the archive's member {name!r} is wrong: the file is damaged")
        return data


@contextmanager
def _open(path: Path, extent: Extent, name: str) -> Iterator[_Archive]:
    with blame(f"{path}: {name!r} at bytes [{extent[0]}, {sum(extent)})"), path.open("rb") as file:
        yield _Archive(_Window(file, extent))


def read_value(path: Path, extent: Extent, name: str) -> Any:
    """Numbers, text, and lists and tables of them. Any other object is `Opaque`."""
    with _open(path, extent, name) as archive:
        data = archive.read("data.pkl")
    try:
        value = pickles.load(data, {"collections.OrderedDict"})
    except LayoutError:
        return Opaque("a pickled object")
    return value if is_plain(value) else Opaque("a pickled object")


def read_tensor(path: Path, extent: Extent, name: str, dtype: dtypes.Dtype, shape: Shape) -> Stored:
    """The place of a shard that has elements. The dtype and the shape are those that the metadata promised."""
    with _open(path, extent, name) as archive:
        if "byteorder" in archive.members and archive.read("byteorder") != b"little":
            raise LayoutError("the elements are big-endian; save the checkpoint again on a little-endian machine")
        key, found, first, sizes, strides = _describe(pickles.load(archive.read("data.pkl"), _ALLOWED))
        if (found, sizes) != (dtype, shape):
            raise LayoutError(f"the shard is {found.name} {sizes}, but the metadata says {dtype.name} {shape}")
        (offset, size), crc = archive.locate(f"data/{key}")
        reach = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if (first + reach) * dtype.cell > size:
            raise LayoutError(f"the shard needs {(first + reach) * dtype.cell} bytes, but its storage has {size}")
    in_c_order = all(shape[dim] == 1 or strides[dim] == prod(shape[dim + 1 :]) for dim in range(len(shape)))
    extents = ((offset + first * dtype.cell, reach * dtype.cell),)
    checksum = Checksum(path, f"tensor {name!r} at byte {offset}", crc, ((offset, size),)) if crc else None
    return Stored(path, dtype, shape, extents, None if in_c_order else strides, checksum)


def _describe(call: Any) -> tuple[str, dtypes.Dtype, int, Shape, Shape]:
    """A tensor's storage key, dtype, first element, shape and strides."""
    match call:
        case pickles.Call(
            name=name,
            arguments=(
                pickles.Call(name=pickles.PERSISTENT, arguments=("storage", pickles.Global(storage), str(key), *_)),
                first,
                sizes,
                strides,
                _,
                _,
                *rest,
            ),
        ) if name in (_TYPED, _UNTYPED):
            if name == _TYPED:
                dtype = dtypes.look_up(_STORAGES, storage)
            else:
                dtype = dtypes.look_up(TORCH_DTYPES, getattr(rest.pop(0), "name", None) if rest else None)
            if any(rest):
                raise LayoutError("the tensor has a pending conjugation or negation; resolve it before saving")
            shape, steps = as_shape(sizes), integers(strides, "the strides")
            if len(shape) == len(steps):
                return key, dtype, integer(first, "the storage offset"), shape, steps
    raise LayoutError("the item is not a dense tensor")
