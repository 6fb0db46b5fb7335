"""Fill the files that a format has laid out, in any order and from any rank, and publish them."""

import json
import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint import checksums
from layoutmath.checkpoint.checksums import Piece
from layoutmath.checkpoint.chunks import File, Reader
from layoutmath.checkpoint.executor import Sink
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output
from layoutmath.checkpoint.parsing import integer_option
from layoutmath.checkpoint.planner import BUFFER, Portion
from layoutmath.checkpoint.side_files import check_replaceable
from layoutmath.checkpoint.storage.base import Bytes, Location
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, distinct, expand, starts_of

_CONFIG = "config.json"


class ItemChecksums(Sink):
    """The CRC-32 of each item, from its parts in any order."""

    def __init__(self, sizes: Ints) -> None:
        self.sizes = sizes
        self.whole = np.where(sizes > 0, -1, 0)  # those of items that came in one piece
        self.pieces: list[Ints] = []  # the rest: an item, a start, a stop and a CRC
        self.lock = threading.Lock()

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        items, starts, sizes = portion
        crcs = checksums.crcs(data, portion.places, sizes)
        is_whole = sizes == self.sizes[items]
        self.whole[items[is_whole]] = crcs[is_whole]
        if not is_whole.all():
            with self.lock:
                self.pieces.append(np.column_stack([items, starts, starts + sizes, crcs])[~is_whole])

    def gather(self, group: Group) -> None:
        """Learn what the other ranks took."""
        if group.size > 1:
            items = np.flatnonzero((self.whole >= 0) & (self.sizes > 0))
            own = [np.column_stack([items, np.zeros_like(items), self.sizes[items], self.whole[items]]), *self.pieces]
            shared = np.frombuffer(b"".join(group.all_gather_bytes(np.concatenate(own).tobytes())), np.int64)
            pieces = shared.reshape(-1, 4)
            is_whole = pieces[:, 2] - pieces[:, 1] == self.sizes[pieces[:, 0]]
            self.whole[pieces[is_whole, 0]] = pieces[is_whole, 3]
            self.pieces = [pieces[~is_whole]]

    def of(self, items: Ints) -> Ints:
        """An array for all items, which is right for these. Each of them must have been taken from start to end."""
        pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        for table in self.pieces:
            for item, start, stop, crc in table.tolist():
                pieces[item].append((start, stop, crc))
        for item in distinct(items[self.whole[items] < 0]).tolist():
            self.whole[item] = checksums.combine([(0, int(self.sizes[item]))], pieces[item], _never_written)
        return self.whole


def _never_written(start: int, stop: int) -> int:
    raise AssertionError(f"bytes [{start}, {stop}) of a shard were never written")


class _Gaps:
    """The gaps of all files that take any bytes, file by file. `order` has them item by item.

    What a skeleton has between two gaps is written with the second, so that small neighbours are one write.
    """

    def __init__(self, files: Sequence[FileLayout], items: int) -> None:
        count = sum(np.count_nonzero(file.sizes) for file in files)
        item, self.file = np.empty(count, np.int32), np.empty(count, np.int32)
        self.start, self.size, self.position, self.offset = np.empty((4, count), np.int64)
        rows = slice(0, 0)
        for number, file in enumerate(files):
            filled = np.flatnonzero(file.sizes)
            rows = slice(rows.stop, rows.stop + len(filled))
            item[rows], self.file[rows] = file.items[filled], number
            self.start[rows], self.size[rows] = file.starts[filled], file.sizes[filled]
            self.position[rows] = file.positions[filled]
            self.offset[rows] = self.position[rows] + starts_of(self.size[rows])[:-1]
        self.order = np.argsort(item, kind="stable").astype(np.int32)
        self.first_of_item = starts_of(np.bincount(item, minlength=items))

    def between(self, gaps: Ints) -> Ints:
        """For each gap, the bytes of skeleton since the one before it in its file; 0 for a file's first."""
        follows = (gaps > 0) & (self.file[gaps - 1] == self.file[gaps])
        return np.where(follows, self.position[gaps] - self.position[gaps - 1], 0)


class Writer(ItemChecksums):
    """Writes `output` in `format` to the folder `destination`, which must stay clear of `inputs`.

    The ranks of a group either all have all the files, and share the work, or each has its own, by `output.for_rank`.
    Making it checks all that can be checked, and writes nothing.
    """

    def __init__(
        self,
        format: Format,
        output: Output,
        destination: Location,
        *,
        overwrite: bool,
        mode: int,
        inputs: Sequence[Location] = (),
    ) -> None:
        super().__init__(output.plan.sizes)
        if integer_option(mode, "mode", 0, 0o7777) & 0o700 != 0o700:
            raise LayoutError(f"mode is {mode:o} in octal, but the owner needs all rights, as in 700 or 755")
        self.format, self.output = format, output
        check = partial(check_replaceable, destination, overwrite, output.side_files)
        self.upload = destination.store.upload(destination.path, mode, inputs, check)
        self.files = format.lay_out(output)

    @property
    def nbytes(self) -> int:
        """Of the files with tensors."""
        return sum(file.size for file in self.files)

    def digest(self) -> int:
        """Equal on ranks that would write the same files."""
        crc = 0
        for file in self.files:
            for part in (file.name.encode(), file.skeleton, file.items.tobytes(), file.sizes.tobytes()):
                crc = crc32(part, crc)
        return crc32(repr([placement for _, placement in self.output.plan.grouping.keys]).encode(), crc)

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        super().take(portion, data, spare, reader)
        gaps = self.gaps
        first = gaps.first_of_item[portion.items]
        ranges, rows = expand(first, gaps.first_of_item[portion.items + 1] - first)
        in_file_order = np.argsort(gaps.order[rows], kind="stable")
        ranges, gap = ranges[in_file_order], gaps.order[rows[in_file_order]]
        starts = np.maximum(portion.starts[ranges], gaps.start[gap])
        sizes = np.minimum((portion.starts + portion.sizes)[ranges], gaps.start[gap] + gaps.size[gap]) - starts
        ranges, gap, starts, sizes = (column[sizes > 0] for column in (ranges, gap, starts, sizes))
        places = starts + (portion.places - portion.starts)[ranges]
        before = np.where(starts == gaps.start[gap], gaps.between(gap), 0)
        offsets = gaps.offset[gap] + starts - gaps.start[gap] - before

        # One write for each run in a file, gathered from runs of the buffer and bytes of the skeleton.
        files = gaps.file[gap]
        new_write = np.append(True, (files[1:] != files[:-1]) | (offsets[1:] != (offsets + before + sizes)[:-1]))
        new_run = new_write | (before > 0) | np.append(True, places[1:] != (places + sizes)[:-1])
        heads = np.flatnonzero(new_run)
        columns = places[heads], np.add.reduceat(sizes, heads), gaps.position[gap[heads]], before[heads]
        runs = list(zip(*(column.tolist() for column in columns), strict=True))
        for start, stop in pairwise([*np.flatnonzero(new_write[heads]).tolist(), len(runs)]):
            file = self.files[files[heads[start]]]
            skeleton, parts = np.frombuffer(file.skeleton, np.uint8), []
            for place, size, position, literal in runs[start:stop]:
                if literal:
                    parts.append(skeleton[position - literal : position])
                parts.append(data[place : place + size])
            self.upload.write(file.name, int(offsets[heads[start]]), parts)

    @contextmanager
    def writing(self, group: Group) -> Iterator[None]:
        """Create the files, for the group to fill. If the body does not raise, they are published."""
        try:
            with group.together():
                self.gaps = _Gaps(self.files, len(self.sizes))
                token = self.upload.begin() if group.rank == 0 else ""
            token = group.share(token)[0]
            with group.together():
                self.upload.join(token)
                shared = self.output.for_rank is None
                for file in self.files[group.rank :: group.size] if shared else self.files:
                    self._create(file)
            yield
            del self.gaps
            with group.together():
                self.upload.flush()
            self.gather(group)
            with group.together():
                if group.rank == 0:
                    self._finish()
        finally:
            self.upload.close()

    def _create(self, file: FileLayout) -> None:
        """With what its skeleton has before the first tensor's bytes, and after the last."""
        self.upload.create(file.name, file.size)
        skeleton, positions = np.frombuffer(file.skeleton, np.uint8), file.positions[file.sizes > 0]
        head, tail = (
            (skeleton[: positions[0]], skeleton[positions[-1] :]) if len(positions) else (skeleton, skeleton[:0])
        )
        for offset, part in ((0, head), (file.size - len(tail), tail)):
            if len(part):
                self.upload.write(file.name, offset, [part])

    def _finish(self) -> None:
        output = self.output._replace(for_rank=None)
        files = self.files if self.output.for_rank is None else self.format.lay_out(output)
        created = {file.name for file in files}
        crcs = self.of(np.concatenate([file.items for file in files]))
        for name, offset, data in chain(self.format.finish(output, files, crcs), self._new_config(created)):
            if name not in created:
                self.upload.create(name, len(data))
                created.add(name)
            self.upload.write(name, offset, [np.frombuffer(data, np.uint8)])
        for name, location in self.output.side_files.items():
            if name not in created:  # else the format has written its own
                self._copy(File(location), name)
        self.upload.flush()
        self.upload.commit()

    def _new_config(self, created: Container[str]) -> Iterator[tuple[str, int, bytes]]:
        config = self.output.source._origin.config
        if config is not None and _CONFIG in self.output.side_files and _CONFIG not in created:
            yield _CONFIG, 0, json.dumps(config, indent=2).encode() + b"\n"

    def _copy(self, file: File, name: str) -> None:
        self.upload.create(name, file.size)
        for offset in range(0, file.size, BUFFER):
            self.upload.write(name, offset, [np.frombuffer(file.read_bytes(offset, BUFFER), np.uint8)])
