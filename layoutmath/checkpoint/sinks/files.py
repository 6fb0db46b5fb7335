"""Fill the files that a format has laid out, from any number of ranks, and publish them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.contents.chunks import File, Reader
from layoutmath.checkpoint.contents.metadata import CONFIG
from layoutmath.checkpoint.executor import Executor, ProgressCallback
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output
from layoutmath.checkpoint.opening.side_files import check_replaceable
from layoutmath.checkpoint.parsing import integer_option
from layoutmath.checkpoint.planner import BUFFER, Portion
from layoutmath.checkpoint.sinks.gaps import Gaps, Write
from layoutmath.checkpoint.sinks.item_checksums import ItemChecksums
from layoutmath.checkpoint.sinks.journal import Earlier, Journal, split_for_notes, stages
from layoutmath.checkpoint.storage.base import Bytes, Location, RandomAccessUpload, SequentialUpload
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, distinct, starts_of


class Writer(ItemChecksums):
    """Writes `output` in `format` to the folder `destination`, which must stay clear of `inputs`.

        with writer.writing(group), group.together():
            writer.fill(executor)

    The ranks of a group either all have all the files, and share the work, or each has its own, by `output.for_rank`.
    Ranks share the bytes of a file only if the store can seek. Otherwise they deal out the files, and fill each in
    order. Making a writer checks all that can be checked, and writes nothing.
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
        self.format, self.output, self.destination = format, output, destination
        check = partial(check_replaceable, destination, overwrite, output.side_files)
        self.upload = destination.store.upload(destination.path, mode, inputs, check)
        self.in_order = isinstance(self.upload, SequentialUpload)
        self.files = format.lay_out(output)
        self.kept = np.zeros(len(self.sizes), bool)  # the items that an earlier run has made
        self.kept_files: dict[str, str] = {}  # and the versions of its files, in a store that cannot seek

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

    @contextmanager
    def writing(self, group: Group, journal: Journal | None = None) -> Iterator[None]:
        """Create the files, for the group to `fill`. If the body does not raise, they are published."""
        self.journal = journal if journal is not None and journal.is_wanted(self.nbytes) else None
        try:
            resumed = self._begin(group)
            yield
            del self.gaps
            self._end(group, resumed)
        finally:
            self.upload.close(keep=journal is not None and journal.resume)

    def _begin(self, group: Group) -> bool:
        """Returns whether this goes on from an earlier run."""
        with group.together():
            begun: tuple[str, Any] = "", None
            if group.rank == 0 and self.journal is not None:
                begun = self.journal.begin(self.upload, str(self.destination))
            elif group.rank == 0:
                begun = self.upload.begin(resume=False), None
        token, records = group.share(begun)[0]
        with group.together():
            self.upload.join(token)
            earlier = None if self.journal is None or records is None else self.journal.recall(records)
            crcs = None if earlier is None else self._keep_files(earlier)
            shared = self.output.for_rank is None
            unfinished = [file for file in self.files if file.name not in self.kept_files]
            self.own = _deal(unfinished, group) if shared else self.files  # this rank creates them
            self.sharing = group if shared and not self.in_order else None
            self.filled = self.own if self.sharing is None else self.files
            self.gaps = Gaps(self.filled, len(self.sizes))
            for file in self.own:
                self._create(file)
        if crcs is not None and isinstance(self.upload, RandomAccessUpload):
            self._keep_items(self.upload, crcs, group)
        return earlier is not None

    def _create(self, file: FileLayout) -> None:
        self.upload.create(file.name, file.size)
        if len(file.skeleton) > file.tail and not (self.in_order and file.sizes.any()):
            self.upload.write(file.name, file.size - len(file.skeleton) + file.tail, [file.part(file.tail, None, None)])

    # Resuming

    def _keep_files(self, earlier: Earlier) -> Ints:
        """Returns the CRC of each item that was finished, or -1."""
        noted = ItemChecksums(self.sizes)
        noted.add(earlier.items)
        crcs = noted.of_finished()
        if isinstance(self.upload, SequentialUpload):
            there = set(self.upload.keep(earlier.versions))
            for file in self.files:
                if file.name in there and (crcs[file.items] >= 0).all():
                    self.kept_files[file.name] = earlier.versions[file.name]
                    self.kept[file.items], self.whole[file.items] = True, crcs[file.items]
        return crcs

    def _keep_items(self, upload: RandomAccessUpload, crcs: Ints, group: Group) -> None:
        """Those whose bytes are in every file that has them. The earlier run may not have synced them."""
        with group.together():
            gaps, damaged, crc = self.gaps, set(), 0
            own = (crcs[gaps.item] >= 0) & (gaps.item % group.size == group.rank)
            table = np.column_stack([gaps.item, gaps.file, gaps.start, gaps.size, gaps.offset])[own]
            for item, file, start, size, offset in table.tolist():  # a file has the gaps of an item in a row
                crc = upload.crc(self.files[file].name, offset, size, crc if start else 0)
                if start + size == self.sizes[item] and crc != crcs[item]:
                    damaged.add(item)
        self.kept = crcs >= 0
        self.kept[[item for theirs in group.share(sorted(damaged)) for item in theirs]] = False
        self.whole[self.kept] = crcs[self.kept]

    # Filling

    def fill(self, executor: Executor, progress: ProgressCallback | None = None) -> None:
        """Make this rank's part of the files."""
        plan, journal = self.output.plan, self.journal
        work = self._stages(executor)
        if journal is not None and self.kept.any():
            executor.assume_read(plan, np.flatnonzero(self.kept), journal.earlier.sums)
            executor.overflowed |= journal.earlier.overflowed
        sizes = [executor.bytes_to_make(plan, self, items, self.sharing) if progress else 0 for _, items in work]
        selected = None
        for (gaps, items), before in zip(work, starts_of(sizes).tolist(), strict=False):
            if gaps is not selected and gaps is not None:
                self.gaps.select(gaps)
                selected = gaps
            report = None if progress is None else partial(_report, progress, before, sum(sizes))
            executor.run(plan, self, items, share=self.sharing, progress=report)
            if journal is not None:
                if self.in_order and items is work[-1][1]:
                    self.upload.flush()
                for part in split_for_notes(items):
                    journal.record(self.upload, self.table(part), executor.new_pieces(), executor.overflowed)

    def _stages(self, executor: Executor) -> list[tuple[Ints | None, Ints]]:
        """Items to make, and the gaps that they go into if those are not all of theirs."""
        plan = self.output.plan
        passes: list[tuple[Ints | None, Ints]]
        if isinstance(self.upload, SequentialUpload):
            largest = max((file.size for file in self.own), default=0)
            side_by_side = partial(self.upload.share_out, executor.lend_half(), largest)
            passes = [(gaps, distinct(self.gaps.item[gaps])) for gaps in self.gaps.passes(plan.placed_of, side_by_side)]
        else:
            passes = [(None, np.flatnonzero((np.diff(self.gaps.first_of_item) > 0) & ~self.kept))]
        if self.journal is None:
            return passes
        total = sum(int(self.sizes[items].sum()) for _, items in passes)
        ranks = 1 if self.sharing is None else self.sharing.size
        return [(gaps, stage) for gaps, items in passes for stage in stages(plan, items, total, ranks)]

    def take(self, portion: Portion, data: Bytes, spare: Bytes, reader: Reader) -> None:
        super().take(portion, data, spare, reader)
        for write in self.gaps.writes(portion):
            self._write(write, data)

    def _write(self, write: Write, data: Bytes) -> None:
        """In order, a skeleton's CRCs are known when it is written. Otherwise they are left to `_seal`."""
        file, stretches = self.filled[write.file], write.stretches
        crcs_of = self.of if self.in_order else None
        first = stretches[0].position - stretches[0].before
        skeleton, parts = file.part(first, stretches[-1].position, crcs_of), []
        for position, before, place, size in stretches:
            if before:
                parts.append(skeleton[position - before - first : position - first])
            parts.append(data[place : place + size])
        if self.in_order and write.offset + sum(map(len, parts)) == file.size - len(file.skeleton) + file.tail:
            parts.append(file.part(file.tail, None, crcs_of))
        self.upload.write(file.name, write.offset, parts)

    # Ending

    def _end(self, group: Group, resumed: bool) -> None:
        if self.sharing is not None and group.size > 1:
            with group.together():
                self.upload.flush()  # before another rank writes over the same bytes
        self.gather(group)
        with group.together():
            if not self.in_order:
                for file in self.own:
                    self._seal(file, everything=resumed)
            self.upload.flush()
        versions = group.share(self.upload.versions()) if self.in_order else []
        with group.together():
            if group.rank == 0:
                last = self._add_other_files()
                known = (self.kept_files, *versions, self.upload.versions())
                self.upload.commit({name: version for own in known for name, version in own.items()}, last)

    def _seal(self, file: FileLayout, *, everything: bool) -> None:
        """Write those stretches of the skeleton again that have CRCs, or all."""
        if not (everything or len(file.crc_positions)):
            return
        filled = file.sizes > 0
        edges = np.concatenate([[0], file.positions[filled], [len(file.skeleton)]])
        offsets = edges[:-1] + starts_of(file.sizes[filled])
        chosen = np.arange(len(offsets)) if everything else np.searchsorted(edges, file.crc_positions, "right") - 1
        chosen, skeleton = distinct(chosen), file.part(0, None, self.of)
        for offset, start, stop in np.column_stack([offsets, edges[:-1], edges[1:]])[chosen].tolist():
            if start < stop:
                self.upload.write(file.name, offset, [skeleton[start:stop]])

    def _add_other_files(self) -> list[str]:
        """The format's own go last, one by one, since they tell that the output is whole. Returns their names."""
        output = self.output._replace(for_rank=None)
        files = self.files if self.output.for_rank is None else self.format.lay_out(output)
        crcs = self.of(np.concatenate([file.items for file in files]))
        last = dict(self.format.finish(output, files, crcs))
        if (config := output.source._origin.config) is not None and CONFIG in output.side_files:
            last = {CONFIG: json.dumps(config, indent=2).encode() + b"\n"} | last
        for name in self.output.side_files.keys() - last.keys() - {file.name for file in files}:
            self._copy(File(self.output.side_files[name]), name)
        for name, data in last.items():
            self.upload.flush()
            self.upload.create(name, len(data))
            if data:
                self.upload.write(name, 0, [np.frombuffer(data, np.uint8)])
        self.upload.flush()
        return list(last)

    def _copy(self, file: File, name: str) -> None:
        self.upload.create(name, file.size)
        for offset in range(0, file.size, BUFFER):
            self.upload.write(name, offset, [np.frombuffer(file.read_bytes(offset, BUFFER), np.uint8)])


def _deal(files: Sequence[FileLayout], group: Group) -> list[FileLayout]:
    """A rank's files: a consecutive part of the bytes, since neighbours are made from the same sources."""
    starts = starts_of([file.size + 1 for file in files]).tolist()
    middles = zip(files, starts, starts[1:], strict=False)
    return [file for file, start, stop in middles if (start + stop) * group.size // (2 * starts[-1]) == group.rank]


def _report(progress: ProgressCallback, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, total)
