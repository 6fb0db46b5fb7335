"""What every store provides."""

import enum
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Given = TypeVar("Given")
Result = TypeVar("Result")

STARTING_AGAIN = "an earlier run left {} unfinished; without --resume, this one starts again"

_WILDCARDS = re.compile(r"[*?]|\[.*")


class EntryType(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    OTHER = enum.auto()  # such as a broken link or a pipe


class Entry(NamedTuple):
    """What a store knows of a path. `version` is another as soon as the file is changed or replaced.

    So is `stamp`, as a rule, and that is also the same from every host.
    """

    type: EntryType
    size: int = 0
    version: object = None
    is_link: bool = False
    stamp: str = ""


class Upload(ABC):
    """An output folder that appears whole, or not at all. Several ranks may write to it.

    Names are relative to the folder. One rank calls `unfinished`, `begin` and `commit`, and all call the rest.
    """

    @abstractmethod
    def unfinished(self) -> dict[str, bytes]:
        """The notes of a run that began this output and did not end it."""

    @abstractmethod
    def begin(self, *, resume: bool) -> str:
        """Make the place for the files, or take over that of the unfinished run. Returns what ranks need to `join`."""

    @abstractmethod
    def join(self, token: str) -> None: ...

    @abstractmethod
    def create(self, name: str, size: int) -> None: ...

    @abstractmethod
    def write(self, name: str, offset: int, parts: Sequence[Bytes]) -> None:
        """Write the parts back to back, into a file that has been created."""

    @abstractmethod
    def note(self, name: str, data: bytes) -> None:
        """Leave a note for a run that resumes this one."""

    @abstractmethod
    def flush(self) -> None:
        """Make all that this rank has written durable."""

    def versions(self) -> dict[str, str]:
        """Of the files that this rank has finished, if the store gives them any."""
        return {}

    @abstractmethod
    def commit(self, versions: Mapping[str, str], last: Sequence[str]) -> None:
        """`versions` are those of all ranks. `last` names the files by which other programs know a whole output."""

    @abstractmethod
    def close(self, *, keep: bool) -> None:
        """Remove what has not been published, unless it is to be resumed. Every rank calls it, whatever has failed."""


class RandomAccessUpload(Upload):
    """Any thread of any rank writes any part of a file."""

    @abstractmethod
    def crc(self, name: str, offset: int, size: int, crc: int) -> int:
        """The CRC-32 of what is there now, after bytes that have `crc`."""


class SequentialUpload(Upload):
    """The rank that creates a file writes it, from its start to its end, and from one thread at a time."""

    @abstractmethod
    def share_out(self, memory: int, size: int, wanted: int) -> int:
        """How many of `wanted` files, of up to `size` bytes, may be written side by side within `memory`."""

    @abstractmethod
    def keep(self, versions: Mapping[str, str]) -> Collection[str]:
        """Those of these files that are there, in these versions."""


class Store(Protocol):
    gap: int  # bytes that are cheaper to read than to skip
    concurrency: int  # reads that it takes to hide its latency; 0 if it has next to none

    def show(self, path: Path) -> str:
        """The path for a message."""

    def entry(self, path: Path) -> Entry | None: ...

    def names(self, folder: Path) -> list[str]: ...

    def refresh(self) -> None:
        """Forget the entries and names that it has told, if it keeps them."""

    def read_all(self, path: Path, limit: int) -> bytes:
        """A whole file, which is refused if it has more than `limit` bytes."""

    def read_into(self, path: Path, version: object, reads: Iterable[tuple[int, Bytes]]) -> None:
        """Fill each buffer from its offset, and refuse if the file is no longer of this version."""

    def map(self, read: Callable[[Given], Result], files: Iterable[Given]) -> list[Result]:
        """Call something that reads for each file: at the same time, if that hides latency."""

    def check_named(self, path: Path, index: Path) -> None:
        """Refuse a file that `index` names if it really is outside the checkpoint."""

    def explain_absence(self, path: Path) -> str:
        """The message for a checkpoint that is not at `path`, with the reason if the store can tell."""

    def upload(self, path: Path, mode: int, inputs: Sequence["Location"], check: Callable[[], bool]) -> Upload:
        """Prepare to write the folder `path`, or refuse to, but write nothing yet. It must stay clear of `inputs`.

        `check` refuses what is there now, or else says whether that is to be replaced.
        """

    def scratch(self, beside: Path) -> AbstractContextManager[Path]:
        """A hidden folder to write to and read back from, near a destination. It is removed at the end."""

    def write_whole(self, path: Path, data: bytes, *, overwrite: bool) -> None:
        """One small file, which also appears whole or not at all."""

    def tensorstore_spec(self, folder: Path) -> dict[str, Any]:
        """How tensorstore reaches a folder."""


@dataclass(frozen=True, slots=True)
class Location:
    """A path in a store."""

    store: Store
    path: Path

    def __str__(self) -> str:
        return self.store.show(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.store, self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Location":
        return Location(self.store, self.path.parent)

    def entry(self) -> Entry | None:
        return self.store.entry(self.path)

    def is_file(self) -> bool:
        entry = self.entry()
        return entry is not None and entry.type is EntryType.FILE

    def is_dir(self) -> bool:
        entry = self.entry()
        return entry is not None and entry.type is EntryType.FOLDER

    def is_link(self) -> bool:
        entry = self.entry()
        return entry is not None and entry.is_link

    def children(self) -> list["Location"]:
        return [self / name for name in sorted(self.store.names(self.path))]

    def matches(self, *patterns: str) -> bool:
        """Whether the name matches one of these lower-case globs, in any case. As in a shell, `*` hides `._name`."""
        name = self.name.lower()
        # Compiling the globs of every format would be a tenth of the command's start-up.
        likely = (glob for glob in patterns if all(text in name for text in _WILDCARDS.split(glob)))
        return any(fnmatchcase(name, glob) and name.startswith(".") == glob.startswith(".") for glob in likely)

    def files(self, *patterns: str) -> list["Location"]:
        return [child for child in self.children() if child.matches(*patterns) and child.is_file()]

    def read_all(self, limit: int) -> bytes:
        return self.store.read_all(self.path, limit)
