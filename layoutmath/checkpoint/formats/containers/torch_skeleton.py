"""Lay out what `torch.save` would write, without the elements of its tensors.

The skeleton is the archive with each tensor's bytes left out. A zip has a CRC-32 for each member, which is known only
once its bytes have passed, so it stands twice after them: in a descriptor, and in the directory at the end.
"""

import struct
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.dtypes import Dtype
from layoutmath.checkpoint.formats.containers import pickler, zips
from layoutmath.checkpoint.formats.containers.pickles import PERSISTENT_ID, Call, Global
from layoutmath.checkpoint.formats.containers.torch_tensors import FLOAT4, STORAGE_CLASSES, TORCH_DTYPES, Shape
from layoutmath.errors import LayoutError

ALIGNMENT = 64  # of each member within the archive, as torch has it for memory mapping

_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_STORAGE_NAMES = {dtype: f"torch.{name}" for name, dtype in STORAGE_CLASSES.items()}
_FLAGS = 0x0808  # the CRC and the sizes follow the data, and names are UTF-8
_DATE = 0x21  # the first day that a zip can state, so that equal contents give equal files
_DESCRIPTOR_MARK = b"PK\7\x08"
_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY = 4, 16


@dataclass(frozen=True, slots=True)
class TensorSlot:
    """Stands for a tensor in the tree to save. `key` is the caller's; slots with equal keys share a storage."""

    key: Hashable
    dtype: Dtype
    shape: Shape


class Gap(NamedTuple):
    """The `size` bytes of the tensor `key`, in C order, go before the byte `position` of the skeleton."""

    key: Hashable
    position: int
    size: int


@dataclass(frozen=True, slots=True)
class Skeleton:
    """`data` has zeros for the tensors' CRCs, which torch takes to mean that they were not computed."""

    data: bytes
    gaps: tuple[Gap, ...]
    _crc_positions: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        """Of the whole archive."""
        return len(self.data) + sum(gap.size for gap in self.gaps)

    def with_crcs(self, crcs: Mapping[Any, int]) -> bytes:
        """`data` with the CRC-32 of each tensor, by key. Only bytes after that tensor's gap change."""
        data = bytearray(self.data)
        for position, key in self.crc_places():
            struct.pack_into("<I", data, position, crcs[key])
        return bytes(data)

    def crc_places(self) -> list[tuple[int, Any]]:
        """Each position in `data` that takes a tensor's CRC-32, and the key of that tensor."""
        pairs = zip(self.gaps, self._crc_positions, strict=True)
        return [(position, gap.key) for gap, positions in pairs for position in positions]


def torch_dtype(dtype: Dtype) -> Global:
    """What loads as this dtype."""
    if dtype not in _DTYPE_NAMES:
        raise LayoutError(f"torch has no dtype {dtype.name}")
    return Global(_DTYPE_NAMES[dtype])


def in_torch_elements(dtype: Dtype, lengths: Shape) -> Shape:
    """A shape or offsets as torch counts them: float4 in pairs."""
    if dtype is not FLOAT4:
        return lengths
    if not lengths or lengths[-1] % 2:
        raise LayoutError(f"torch keeps float4 in pairs along the last dim, which {lengths} would split")
    return (*lengths[:-1], lengths[-1] // 2)


def lay_out(tree: Any) -> Skeleton:
    """The archive of `tree`: what `pickler.dumps` takes, with a `TensorSlot` for each tensor."""
    slots: dict[Hashable, tuple[int, TensorSlot]] = {}

    def rebuild(slot: object) -> Call:
        if not isinstance(slot, TensorSlot):
            raise TypeError(f"a {type(slot).__name__} cannot be saved as data")
        number, first = slots.setdefault(slot.key, (len(slots), slot))
        if (first.dtype, prod(first.shape)) != (slot.dtype, prod(slot.shape)):
            raise LayoutError(f"two tensors of different sizes or dtypes have the key {slot.key!r}")
        return _rebuild_call(slot, str(number))

    archive = _ZipSkeleton()
    archive.add("data.pkl", pickler.dumps(tree, replace=rebuild))
    archive.add("byteorder", b"little")
    for number, slot in slots.values():
        archive.add_gap(f"data/{number}", slot.key, slot.dtype.nbytes(slot.shape))
    archive.add("version", b"3\n")
    return archive.finish()


def _rebuild_call(slot: TensorSlot, key: str) -> Call:
    """Dtypes that are newer than torch's typed storages have a storage of bytes, and are named apart."""
    shape = in_torch_elements(slot.dtype, slot.shape)
    strides = tuple(prod(max(length, 1) for length in shape[dim + 1 :]) for dim in range(len(shape)))
    view = (0, shape, strides, False, Call("collections.OrderedDict"))

    def storage(kind: str, count: int) -> Call:
        return Call(PERSISTENT_ID, (("storage", Global(kind), key, "cpu", count),))

    if slot.dtype in _STORAGE_NAMES:
        return Call("torch._utils._rebuild_tensor_v2", (storage(_STORAGE_NAMES[slot.dtype], prod(shape)), *view))
    untyped = storage("torch.storage.UntypedStorage", slot.dtype.nbytes(slot.shape))
    return Call("torch._utils._rebuild_tensor_v3", (untyped, *view, torch_dtype(slot.dtype)))


class _ZipSkeleton:
    def __init__(self) -> None:
        self.data, self.directory = bytearray(), bytearray()
        self.members = 0
        self.left_out = 0  # the bytes of the gaps so far
        self.gaps: list[Gap] = []
        self.crc_positions: list[tuple[int, int]] = []  # in the data and in the directory

    def add(self, name: str, contents: bytes) -> None:
        header = self._begin(name, len(contents))
        self.data += contents
        self._end(name, header, len(contents), zlib.crc32(contents))

    def add_gap(self, name: str, key: Hashable, size: int) -> None:
        header = self._begin(name, size)
        self.gaps.append(Gap(key, len(self.data), size))
        self.crc_positions.append((len(self.data) + _CRC_IN_DESCRIPTOR, len(self.directory) + _CRC_IN_ENTRY))
        self.left_out += size
        self._end(name, header, size, 0)

    def _begin(self, name: str, size: int) -> int:
        """Write a member's header, and return where it is in the archive."""
        header, path = len(self.data) + self.left_out, _path(name)
        wide = size >= zips.IN_ZIP64
        extra = struct.pack("<HHQQ", zips.ZIP64_FIELD, 16, 0, 0) if wide else b""
        fixed = struct.pack("<4sHHHHHIII", zips.LOCAL_MARK, _version(wide), _FLAGS, 0, 0, _DATE, 0, 0, 0)
        padding = -(header + len(fixed) + 4 + len(path) + len(extra) + 4) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        self.data += fixed + struct.pack("<HH", len(path), len(extra)) + path + extra
        return header

    def _end(self, name: str, header: int, size: int, crc: int) -> None:
        """Write a member's descriptor, and its entry in the directory."""
        self.data += struct.pack("<4sIQQ" if size >= zips.IN_ZIP64 else "<4sIII", _DESCRIPTOR_MARK, crc, size, size)
        wide = [number for number in (size, size, header) if number >= zips.IN_ZIP64]
        extra = struct.pack(f"<HH{len(wide)}Q", zips.ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
        path, version, narrow_size = _path(name), _version(bool(wide)), min(size, zips.IN_ZIP64)
        self.directory += struct.pack("<4sHHHHHH", zips.ENTRY_MARK, version, version, _FLAGS, 0, 0, _DATE)
        self.directory += struct.pack("<IIIHH", crc, narrow_size, narrow_size, len(path), len(extra))
        self.directory += struct.pack("<10xI", min(header, zips.IN_ZIP64)) + path + extra
        self.members += 1

    def finish(self) -> Skeleton:
        """Like torch, this always ends with the zip64 records."""
        start, size, count = len(self.data) + self.left_out, len(self.directory), self.members
        end = struct.pack(
            "<4sQHH8xQQQQ", zips.END64_MARK, 44, _version(True), _version(True), count, count, size, start
        )
        end += struct.pack("<4sIQI", zips.LOCATOR_MARK, 0, start + size, 1)
        few = min(count, 0xFFFF)
        end += struct.pack("<4s4xHHII2x", zips.END_MARK, few, few, size, min(start, zips.IN_ZIP64))
        positions = tuple((in_data, len(self.data) + in_directory) for in_data, in_directory in self.crc_positions)
        return Skeleton(bytes(self.data + self.directory + end), tuple(self.gaps), positions)


def _path(name: str) -> bytes:
    return f"archive/{name}".encode()


def _version(zip64: bool) -> int:
    """Of the zip format, that a reader needs."""
    return 45 if zip64 else 20
