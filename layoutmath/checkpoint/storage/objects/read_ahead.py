"""Small reads, such as those of headers, share requests: the longer a file is read in order, the more is fetched."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from layoutmath.checkpoint.storage.base import Bytes

SMALL = 64 << 10  # bytes of a read that goes through here
_BLOCK = 16 << 10
_MOST_AHEAD = 64  # blocks
_MOST_KEPT = 1024


class ReadAhead:
    """The blocks that were last used, of all files together. It may be used from many threads."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Hashable, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, file: Hashable, size: int, offset: int, out: Bytes, fetch: Callable[[int, Bytes], None]) -> None:
        """Fill `out` from a file of `size` bytes. `fetch` does the same by a request."""
        last = (offset + len(out) - 1) // _BLOCK
        while len(out):
            number, skipped = divmod(offset, _BLOCK)
            data = self._kept(file, number) or self._fetch(file, size, number, last, fetch)
            part = np.frombuffer(data, np.uint8)[skipped : skipped + len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]

    def _kept(self, file: Hashable, number: int) -> bytes | None:
        with self._lock:
            if (file, number) in self._blocks:
                self._blocks.move_to_end((file, number))
            return self._blocks.get((file, number))

    def _fetch(self, file: Hashable, size: int, first: int, last: int, fetch: Callable[[int, Bytes], None]) -> bytes:
        """These blocks, or else as many as are kept just before them."""
        behind = 0
        while behind < _MOST_AHEAD and (file, first - behind - 1) in self._blocks:
            behind += 1
        buffer = np.empty(min(max(last + 1, first + behind) * _BLOCK, size) - first * _BLOCK, np.uint8)
        fetch(first * _BLOCK, buffer)
        with self._lock:
            for number, start in enumerate(range(0, len(buffer), _BLOCK), first):
                self._blocks[file, number] = buffer[start : start + _BLOCK].tobytes()
            while len(self._blocks) > _MOST_KEPT:
                self._blocks.popitem(last=False)
        return buffer.tobytes()
