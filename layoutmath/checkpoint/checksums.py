"""CRC-32s of data read or written in any order, by any thread or rank: those of the pieces are combined."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from zlib_ng.zlib_ng import crc32, crc32_combine

from layoutmath.checkpoint.stored import Extent

__all__ = ["Ledger", "Piece", "crc32", "total"]

Piece = tuple[int, int, int]  # an offset, a length and a CRC
Key = TypeVar("Key", bound=Hashable)


class Ledger(Generic[Key]):
    """Pieces by key. One that continues another joins it, so that a pass in order keeps only one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_end: dict[Key, dict[int, Piece]] = {}

    def add(self, key: Key, pieces: Iterable[Piece] = ()) -> None:
        with self.lock:
            known = self.by_end.setdefault(key, {})
            for offset, length, crc in pieces:
                if offset in known:
                    offset, before, earlier = known.pop(offset)
                    length, crc = before + length, crc32_combine(earlier, crc, length)
                if length > known.get(offset + length, (0, 0, 0))[1]:
                    known[offset + length] = offset, length, crc

    def items(self) -> Iterator[tuple[Key, list[Piece]]]:
        return ((key, list(known.values())) for key, known in self.by_end.items())


def total(parts: Iterable[bytes | Extent], pieces: Iterable[Piece], fetch: Callable[[Extent], int]) -> int:
    """The CRC of `parts` joined. `fetch` gives that of an extent that none of the `pieces` covers."""
    known = sorted(pieces, key=lambda piece: (piece[0], -piece[1]))
    crc = 0
    for part in parts:
        if isinstance(part, bytes):
            crc = crc32(part, crc)
            continue
        position, end = part[0], sum(part)
        inside = known[bisect_left(known, (position,)) : bisect_left(known, (end,))]
        for offset, length, piece in [*inside, (end, 0, 0)]:
            if position <= offset and offset + length <= end:
                if position < offset:
                    crc = crc32_combine(crc, fetch((position, offset - position)), offset - position)
                crc, position = crc32_combine(crc, piece, length), offset + length
    return crc
