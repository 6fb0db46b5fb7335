"""Find the members of an uncompressed zip that lies anywhere in a file.

A Distributed Checkpoint is a zip for each shard, and its files may be in an object store. So this reads a small zip in
two requests and a tenth of the time that `zipfile` takes, which also does not tell where a member's bytes are.
"""

import struct
import zlib
from typing import NamedTuple, Protocol

from layoutmath.errors import LayoutError

MAX_READ = 100_000_000  # bytes of a directory or of a member that is read whole

LOCAL_MARK, ENTRY_MARK, END_MARK, END64_MARK, LOCATOR_MARK = b"PK\3\4", b"PK\1\2", b"PK\5\6", b"PK\6\6", b"PK\6\7"
IN_ZIP64 = 0xFFFFFFFF  # stands for a size or an offset that is in the entry's extra field
ZIP64_FIELD = 1

_LOCAL = struct.Struct("<4s22xHH")  # mark, lengths of the name and the extra field
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")  # mark, method, CRC, packed size, size, three lengths, offset
_END = struct.Struct("<12xII2x")  # size and offset of the directory
_LOCATOR = struct.Struct("<4s4xQ4x")  # mark, offset of the zip64 end
_END64 = struct.Struct("<4s36xQQ")  # mark, size and offset of the directory
_MAX_COMMENT = 0xFFFF
_EDGE = 1536  # bytes at each end that hold all but the elements of an archive of one tensor


class Source(Protocol):
    """A file. Its `str` names it."""

    @property
    def size(self) -> int: ...

    def read_bytes(self, offset: int, size: int, /) -> bytes: ...


class Member(NamedTuple):
    """Where a member's bytes are in the source, and their CRC-32, which is 0 if the writer did not compute it."""

    offset: int
    size: int
    crc: int


class Window:
    """A range of a source, whose two ends are read once."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        if start + size > source.size:
            raise LayoutError(f"the file is truncated: it ends at byte {source.size}, before byte {start + size}")
        self.source, self.start, self.size = source, start, size
        if size <= 2 * _EDGE:
            self._head = self._tail = source.read_bytes(start, size)
        else:
            self._head, self._tail = source.read_bytes(start, _EDGE), source.read_bytes(start + size - _EDGE, _EDGE)

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise LayoutError("the archive is truncated or damaged: it points past its own end")
        if size > MAX_READ:
            raise LayoutError(f"the archive's description is larger than the limit of {MAX_READ:,} bytes")
        if offset + size <= len(self._head):
            return self._head[offset : offset + size]
        in_tail = offset - (self.size - len(self._tail))
        if in_tail >= 0:
            return self._tail[in_tail : in_tail + size]
        return self.source.read_bytes(self.start + offset, size)


class Zip:
    """The members go by their names inside the one top folder, which torch names after the file."""

    def __init__(self, window: Window) -> None:
        self._window = window
        try:
            self._entries = _parse_directory(window.read(*self._find_directory()))
        except struct.error:
            raise LayoutError("the archive's directory is damaged") from None

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def locate(self, name: str) -> Member:
        if name not in self._entries:
            raise LayoutError(f"the archive has no member {name!r:.80}")
        header, size, crc, compressed = self._entries[name]
        if compressed:
            raise LayoutError("the archive was compressed after torch saved it; load it with torch and save it again")
        mark, name_length, extra_length = _LOCAL.unpack(self._window.read(header, _LOCAL.size))
        start = header + _LOCAL.size + name_length + extra_length
        if mark != LOCAL_MARK or start + size > self._window.size:
            raise LayoutError(f"the archive's member {name!r:.80} is damaged")
        return Member(self._window.start + start, size, crc)

    def read(self, name: str) -> bytes:
        offset, size, crc = self.locate(name)
        data = self._window.read(offset - self._window.start, size)
        if crc and zlib.crc32(data) != crc:
            raise LayoutError(f"the checksum of the archive's member {name!r} is wrong: the file is damaged")
        return data

    def _find_directory(self) -> tuple[int, int]:
        window = self._window
        for reach in (_LOCATOR.size + _END.size, _LOCATOR.size + _END.size + _MAX_COMMENT):
            tail = window.read(max(window.size - reach, 0), min(reach, window.size))
            end = tail.rfind(END_MARK, 0, max(len(tail) - _END.size + len(END_MARK), 0))
            if end >= _LOCATOR.size:
                break
        else:
            raise LayoutError("the archive is truncated: its directory, which torch.save writes last, is missing")
        mark, end64 = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)
        if mark != LOCATOR_MARK:
            size, offset = _END.unpack_from(tail, end)
            return offset, size
        mark, size, offset = _END64.unpack(window.read(end64, _END64.size))
        if mark != END64_MARK:
            raise LayoutError("the archive's directory is damaged")
        return offset, size


def _parse_directory(data: bytes) -> dict[str, tuple[int, int, int, bool]]:
    """For each member, where its header is, its size, its CRC and whether it is compressed."""
    entries = {}
    at = 0
    while at < len(data):
        mark, method, crc, packed, size, name_length, extra_length, comment_length, header = _ENTRY.unpack_from(
            data, at
        )
        if mark != ENTRY_MARK:
            raise LayoutError("the archive's directory is damaged")
        name_start = at + _ENTRY.size
        extra_start = name_start + name_length
        if IN_ZIP64 in (size, packed, header):
            size, packed, header = _widen((size, packed, header), data[extra_start : extra_start + extra_length])
        name = data[name_start:extra_start].partition(b"/")[2].decode(errors="replace")
        entries[name] = header, size, crc, method != 0 or packed != size
        at = extra_start + extra_length + comment_length
    return entries


def _widen(numbers: tuple[int, int, int], extra: bytes) -> list[int]:
    """The zip64 field holds, in order, those of an entry's numbers that did not fit."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != ZIP64_FIELD:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if number == IN_ZIP64 else number for number in numbers]
