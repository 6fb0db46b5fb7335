"""What a conversion notes as it goes, so that another run can go on from there. `docs/stores.md` describes it.

The work is done in stages, and after each a rank notes the CRCs of what it has written. Checksums of the source may
span stages, so it also notes the pieces of them that it has seen, and the run that ends the work checks them all.
"""

import base64
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.contents.checksums import Piece
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.storage.base import Upload
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, starts_of

VERSION = 1
LEAST_STAGE, MOST_STAGE = 16 << 20, 4 << 30  # bytes for each rank
_STAGES = 8  # between those limits
_ITEMS_PER_NOTE = 1 << 15  # while a note is encoded, each of its items takes some 200 bytes
_RUN = "run.json"


@dataclass
class Earlier:
    """What earlier runs noted."""

    items: Ints = field(default_factory=lambda: np.empty((0, 4), np.int64))  # a table of `ItemChecksums`
    sums: dict[str, list[Piece]] = field(default_factory=dict)  # pieces of the source's checksums
    versions: dict[str, str] = field(default_factory=dict)  # of the files that were finished
    overflowed: set[str] = field(default_factory=set)


class Journal:
    """`describe` tells all that the output depends on, by what a message calls it.

    `source` is the start of the names of the source's checksums, which is another on another host.
    """

    def __init__(self, describe: Callable[[], Mapping[str, object]], source: str, *, resume: bool) -> None:
        self.describe, self.source, self.resume = describe, source, resume
        self.earlier = Earlier()
        attempt = os.urandom(8).hex()
        self._names = (f"{attempt}-{number}.json" for number in count())
        self._noted: set[str] = set()  # files

    def is_wanted(self, nbytes: int) -> bool:
        return self.resume or nbytes > LEAST_STAGE

    def begin(self, upload: Upload, output: str) -> tuple[str, list[dict[str, Any]] | None]:
        """Begin the upload, or take over an unfinished one. Returns its token, and the records of one that is."""
        identity = {what: crc32(ascii(value).encode()) for what, value in self.describe().items()}
        notes = {name: _decode(data) for name, data in upload.unfinished().items()} if self.resume else {}
        if (run := notes.pop(_RUN, None)) is None:
            token = upload.begin(resume=False)
            upload.note(_RUN, _encode({"identity": identity}))
            return token, None
        _check_same(run, identity, output)
        return upload.begin(resume=True), [record for record in notes.values() if record is not None]

    def recall(self, records: Iterable[Mapping[str, Any]]) -> Earlier:
        earlier, tables = self.earlier, []
        for record in records:
            tables.append(base64.b64decode(record["items"]))
            for key, pieces in record["sums"].items():
                earlier.sums.setdefault(self.source + key, []).extend(map(tuple, pieces))
            earlier.versions |= record["files"]
            earlier.overflowed.update(record["overflowed"])
        earlier.items = np.frombuffer(b"".join(tables), "<i8").astype(np.int64).reshape(-1, 4)
        return earlier

    def record(self, upload: Upload, items: Ints, sums: Mapping[str, list[Piece]], overflowed: Iterable[str]) -> None:
        """What is new since the last record."""
        versions = {name: version for name, version in upload.versions().items() if name not in self._noted}
        self._noted.update(versions)
        fields = {
            "items": base64.b64encode(items.astype("<i8").tobytes()).decode(),
            "sums": {key.removeprefix(self.source): pieces for key, pieces in sums.items()},
            "files": versions,
            "overflowed": sorted(overflowed),
        }
        upload.note(next(self._names), _encode(fields))


def stages(plan: CheckpointPlan, items: Ints, total: int, ranks: int) -> list[Ints]:
    """These ascending items, cut between tensors. They are a part of `total` bytes, which `ranks` make together."""
    size = min(max(total // _STAGES, LEAST_STAGE * ranks), MOST_STAGE * ranks)
    firsts = np.flatnonzero(np.diff(plan.placed_of[items], prepend=-1))
    numbers = starts_of(plan.sizes[items])[firsts] // size
    return np.split(items, firsts[1:][np.diff(numbers) > 0])


def split_for_notes(items: Ints) -> list[Ints]:
    """The items of a stage, for one note after another."""
    return np.split(items, range(_ITEMS_PER_NOTE, len(items), _ITEMS_PER_NOTE))


def _check_same(run: Mapping[str, Any], identity: Mapping[str, int], output: str) -> None:
    then = run["identity"] if run["version"] == VERSION else {}
    changed = [what for what in {**identity, **then} if then.get(what) != identity.get(what)]
    if changed:
        what = changed[0] if then else "the version of layoutmath"
        raise LayoutError(
            f"{output} cannot be resumed, since {what} has changed; run it as before, or leave out --resume to start"
            " again"
        )


def _encode(fields: Mapping[str, Any]) -> bytes:
    text = json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode()
    return b"%08x %s\n" % (crc32(text), text)


def _decode(data: bytes) -> dict[str, Any] | None:
    """None for a note that was cut short or damaged. What it told of is then done again."""
    crc, _, text = data.rstrip().partition(b" ")
    return dict(json.loads(text)) if crc == b"%08x" % crc32(text) else None
