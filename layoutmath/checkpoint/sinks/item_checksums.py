"""The CRC-32 of each item of a plan, from its parts in any order."""

import contextlib
import threading
from collections import defaultdict

import numpy as np

from layoutmath.checkpoint.contents import checksums
from layoutmath.checkpoint.contents.checksums import Piece
from layoutmath.checkpoint.contents.chunks import Reader
from layoutmath.checkpoint.executor import Sink
from layoutmath.checkpoint.planner import Portion
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.distributed.group import Group
from layoutmath.models.batches import Ints, distinct


class ItemChecksums(Sink):
    """Its tables have a row for each piece: an item, a start, a stop and a CRC."""

    def __init__(self, sizes: Ints) -> None:
        self.sizes = sizes
        self.whole = np.where(sizes > 0, -1, 0)  # the CRCs that are known
        self.pieces: defaultdict[int, list[Piece]] = defaultdict(list)  # of the other items
        self.lock = threading.Lock()

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        items, starts, sizes = portion
        self.add(np.column_stack([items, starts, starts + sizes, checksums.crcs(data, portion.places, sizes)]))

    def add(self, table: Ints) -> None:
        is_whole = table[:, 2] - table[:, 1] == self.sizes[table[:, 0]]
        self.whole[table[is_whole, 0]] = table[is_whole, 3]
        with self.lock:
            for item, start, stop, crc in table[~is_whole].tolist():
                self.pieces[item].append((start, stop, crc))

    def table(self, items: Ints) -> Ints:
        """What is known of these items."""
        whole, others = items[self.whole[items] >= 0], np.intersect1d(items[self.whole[items] < 0], list(self.pieces))
        pieces = [(item, *piece) for item in others.astype(np.int64).tolist() for piece in self.pieces[item]]
        rows = np.column_stack([whole, np.zeros_like(whole), self.sizes[whole], self.whole[whole]])
        return np.concatenate([rows, np.array(pieces, np.int64).reshape(-1, 4)])

    def gather(self, group: Group) -> None:
        """Learn what the other ranks took."""
        if group.size > 1:
            tables = group.all_gather_bytes(self.table(np.flatnonzero(self.sizes)).tobytes())
            self.pieces.clear()
            self.add(np.frombuffer(b"".join(tables), np.int64).reshape(-1, 4))

    def of(self, items: Ints) -> Ints:
        """An array for all items, which is right for these. Each of them must have been taken from start to end."""
        for item in distinct(items[self.whole[items] < 0]).tolist():
            self.whole[item] = checksums.combine(
                [(0, int(self.sizes[item]))], self.pieces.pop(item, ()), _never_written
            )
        return self.whole

    def of_finished(self) -> Ints:
        """An array for all items, with -1 for those that have holes."""
        for item in list(self.pieces):
            with contextlib.suppress(_Hole):
                self.of(np.array([item]))
        return self.whole


class _Hole(AssertionError):
    pass


def _never_written(start: int, stop: int) -> int:
    raise _Hole(f"bytes [{start}, {stop}) of a shard were never written")
