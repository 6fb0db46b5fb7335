"""What a format provides, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents.chunks import File
from layoutmath.checkpoint.contents.metadata import Checkpoint, Origin
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.sharding.assemble import Wanted
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.storage.base import Bytes, Location, Result
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints
from layoutmath.models.replicas import primaries_among

_NONE: Ints = np.empty(0, np.int64)


@dataclass
class Source:
    """A checkpoint that is being opened: its folder or its one file, and what the caller wants of it."""

    location: Location
    model: Location  # the folder with `config.json`
    wanted: Wanted  # nothing about a name that is not wanted is a reason to refuse
    spec: shardings.Spec = None  # its layouts, as the caller gave them with `option`
    option: str = "--from"
    partial: bool = False  # whether ranks may be missing
    outline: bool = False  # whether it is only for planning, so that a record of the files will do in place of them
    origin: Origin = field(default_factory=Origin)
    applied: Sharding | None = None  # whose transforms are still to be undone
    needs_optimizer: bool = False  # whether a copy of the weights alone, beside a trainer's files, will not do

    @property
    def folder(self) -> Location:
        return self.location if self.location.is_dir() else self.location.parent

    def open(self, location: Location) -> File:
        """Every file that is read is opened here, which is how those that were not can be named."""
        self.origin.files.append(File(location))
        return self.origin.files[-1]

    def read_each(self, read: Callable[[File], Result], locations: Iterable[Location]) -> list[Result]:
        """Open these, and read their headers, perhaps on many threads."""
        return self.location.store.map(read, [self.open(location) for location in locations])

    def explain(self, locations: Iterable[Location]) -> None:
        """These are not opened, but need no warning: they are a part of the checkpoint, or one has named them."""
        self.origin.explained.update(locations)

    def sharding(self) -> Sharding:
        """From here on, a tensor that the sharding's transforms made is wanted: what comes of it is not yet known."""
        found, wanted = shardings.resolve(self.spec, self.model), self.wanted
        if found.has_transforms:
            self.applied, self.wanted = found, lambda name: found.is_transformed(name) or wanted(name)
        return found

    def refuse_layouts(self, what: str) -> None:
        if self.spec is not None:
            raise LayoutError(f"{self.folder} is {what}, which records its own layouts; leave out {self.option}")


class Output(NamedTuple):
    """What is to be written: the items of `plan`, each to the files of the ranks that it is paired with."""

    source: Checkpoint  # for its values and notes
    sharding: Sharding
    plan: CheckpointPlan
    items: Ints
    ranks: Ints
    lacks_replicas: bool = False  # whether any rank is without a shard that it holds
    only_rank: int | None = None  # if the output is that rank's folder
    for_rank: int | None = None  # if only that rank's files are to be laid out, since each rank writes its own
    max_file_size: int = 1 << 62
    side_files: Mapping[str, Location] = {}  # which are copied, under these names
    provenance: Mapping[str, Any] = {}  # what tells this source from another step of its job

    @staticmethod
    def without_replicas(
        source: Checkpoint, sharding: Sharding, plan: CheckpointPlan, items: Ints, ranks: Ints
    ) -> "Output":
        """Each item on its primary replica alone, among the ranks that it is paired with."""
        edges = np.searchsorted(items, np.arange(len(plan.sizes) + 1))
        first_items = np.searchsorted(plan.placed_of, np.arange(len(plan.placed) + 1))
        kinds = []  # for each batch: the bytes and the ranks of each shard of its first tensor
        for members in plan.grouping.members():
            own = range(first_items[members[0]], first_items[members[0] + 1])
            shards = ((int(plan.sizes[item]), tuple(ranks[edges[item] : edges[item + 1]].tolist())) for item in own)
            kinds.append(tuple(shard for shard in shards if shard[1]))
        primaries = primaries_among(kinds[batch] for batch in plan.grouping.batch_of if kinds[batch])
        primary = np.zeros(len(plan.sizes), np.int64)
        primary[np.diff(edges) > 0] = list(chain.from_iterable(primaries))
        kept = ranks == primary[items]
        if sharding.stages_stand_alone:
            unlisted = np.array([placement.assumed for _, _, placement in plan.placed], bool)
            kept |= unlisted[plan.placed_of[items]]
        replicas = plan.column(len(target.ranks) for target in plan.targets).sum()
        return Output(source, sharding, plan, items[kept], ranks[kept], lacks_replicas=bool(kept.sum() < replicas))


@dataclass(frozen=True, eq=False)
class FileLayout:
    """A file as its `skeleton`, which is its bytes without the tensors', and the gaps that those go into.

    Gap g is at `positions[g]` of the skeleton, and takes `sizes[g]` bytes of item `items[g]`, from `starts[g]` on.
    The skeleton has the CRC-32 of `crc_items[c]` at the ascending `crc_positions[c]`, which is after that item's gaps.
    """

    name: str
    skeleton: bytes
    items: Ints
    positions: Ints
    sizes: Ints
    starts: Ints
    crc_positions: Ints = field(default_factory=lambda: _NONE)
    crc_items: Ints = field(default_factory=lambda: _NONE)

    @staticmethod
    def of(name: str, skeleton: bytes, items: Ints, positions: int | Sequence[int], sizes: Ints) -> "FileLayout":
        """With one gap for each item."""
        each = np.broadcast_to(np.array(positions, np.int64), len(items))
        return FileLayout(name, skeleton, items, each, sizes, np.broadcast_to(np.int64(0), len(items)))

    def with_crcs(self, places: Sequence[tuple[int, int]]) -> "FileLayout":
        """Each place is a position in the skeleton, and the item whose CRC goes there."""
        positions, items = np.array(sorted(places), np.int64).reshape(-1, 2).T
        return replace(self, crc_positions=positions, crc_items=items)

    @cached_property
    def size(self) -> int:
        return len(self.skeleton) + int(self.sizes.sum())

    @cached_property
    def tail(self) -> int:
        """Where in the skeleton the last bytes of a tensor go."""
        return int(self.positions[self.sizes > 0].max(initial=0))

    def part(self, start: int, stop: int | None, crcs_of: Callable[[Ints], Ints] | None) -> Bytes:
        """Of the skeleton. It has its CRCs if `crcs_of` is given, which makes an array that is right for some items."""
        part = np.frombuffer(self.skeleton, np.uint8)[start:stop]
        if crcs_of is None or not len(self.crc_items):
            return part
        inside = slice(*np.searchsorted(self.crc_positions, [start, start + len(part)]))
        items, part = self.crc_items[inside], part.copy()
        crcs = crcs_of(items)[items].astype("<u4").view(np.uint8).reshape(-1, 4)
        part[self.crc_positions[inside, None] - start + np.arange(4)] = crcs
        return part


class Format:
    """A way to store a checkpoint. One that is only read has `detect` and `read`."""

    name: str
    appears_whole = False  # whether a checkpoint that is there is known to have been finished
    resumes = False  # whether what it writes has the optimizer's state, for a trainer to resume from
    keeps_notes = False  # whether it has a place for what the headers of a source note
    needs_config = False  # whether it is written from the model's config.json
    takes_layouts = True  # whether it can write anything but whole tensors

    def detect(self, location: Location) -> bool:
        """Whether it reads this folder or file. It is asked where a name matches its marks, and for unknown files."""
        return True

    def read(self, source: Source) -> Checkpoint:
        """From the headers alone."""
        raise NotImplementedError

    def side_files(self, folder: Location) -> list[str] | None:
        """The other files in a folder that were copied there with the checkpoint, if it keeps a record of them."""
        return None

    def keeps_shards(self, plan: CheckpointPlan) -> bool:
        """Whether each rank of a job can write its shards as they are, to files of its own, for `Output.for_rank`."""
        return False

    def layouts(self, given: shardings.Spec) -> shardings.Spec:
        """What the caller's `--to` stands for in this format."""
        return given

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """Another trainer's checkpoint with the tensors, names and values that this format's reader expects."""
        return checkpoint

    def lay_out(self, output: Output) -> list[FileLayout]:
        """The files with tensors. Refuse here what the format cannot hold, and warn of what it leaves out."""
        raise NotImplementedError

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterable[tuple[str, bytes]]:
        """The files that are known last, given each item's CRC-32, by name. They appear in this order."""
        return ()
