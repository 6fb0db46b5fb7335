"""What all object stores share: folders that are made up from a listing, and ranged reads of one version."""

import errno
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from layoutmath.checkpoint.storage.base import Bytes, Entry, EntryType, Given, Result
from layoutmath.checkpoint.storage.objects.read_ahead import SMALL, ReadAhead
from layoutmath.checkpoint.storage.objects.requests import CONCURRENCY, concurrently, explained
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from obstore import GetOptions
    from obstore.store import ObjectStore

FOLDER = Entry(EntryType.FOLDER)
_PIECE = 512 << 10  # bytes of an answer that are held at a time


class Version(NamedTuple):
    """The object that has a file's bytes. Without an ETag, it never changes."""

    key: str
    size: int
    etag: str | None = None

    def entry(self, stamp: str) -> Entry:
        return Entry(EntryType.FILE, self.size, self, stamp=stamp)


class ListedStore:
    """Its paths are URLs as `pathlib` keeps them, with one slash. A listing is kept until `refresh`."""

    gap = 1 << 20  # what a connection carries in the time that another request would take
    concurrency = CONCURRENCY

    def __init__(self, root: Path, client: "ObjectStore") -> None:
        self.root, self.client = root, client
        self._folders: dict[Path, dict[str, Entry]] = {}  # all that is in each
        self._read_ahead = ReadAhead()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedStore) and other.root == self.root

    def __hash__(self) -> int:
        return hash(self.root)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.root,)

    def show(self, path: Path) -> str:
        return str(path).replace(":/", "://", 1)

    def key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.root).parts)

    def entry(self, path: Path) -> Entry | None:
        raise NotImplementedError

    def _add_tree(self, folder: Path, files: Iterable[tuple[str, Entry]]) -> None:
        """All the files below a folder, by relative name. Consoles leave an empty object with a folder's name."""
        tree: dict[tuple[str, ...], dict[str, Entry]] = {(): {}}
        for name, entry in files:
            *parents, last = name.split("/")
            for depth, parent in enumerate(parents):
                tree.setdefault(tuple(parents[:depth]), {})[parent] = FOLDER
            tree.setdefault(tuple(parents), {}).setdefault(last, entry)
        self._folders |= {folder.joinpath(*parts): entries for parts, entries in tree.items()}

    def map(self, read: Callable[[Given], Result], files: Iterable[Given]) -> list[Result]:
        return concurrently(read, files)

    def check_named(self, path: Path, index: Path) -> None:
        """There are no links."""

    def read_all(self, path: Path, limit: int) -> bytes:
        entry = self.entry(path)
        if entry is None or entry.type is not EntryType.FILE:
            raise FileNotFoundError(errno.ENOENT, "there is no such file", self.show(path))
        if entry.size > limit:
            raise LayoutError(f"the file is larger than the limit of {limit:,} bytes")
        data = np.empty(entry.size, np.uint8)
        self.read_into(path, entry.version, [(0, data)])
        return data.tobytes()

    def read_into(self, path: Path, version: object, reads: Iterable[tuple[int, Bytes]]) -> None:
        assert isinstance(version, Version)
        fetch = partial(self._fetch, self.show(path), version)
        for offset, out in reads:
            if offset + len(out) > version.size and len(out):
                raise LayoutError(f"{self.show(path)} is truncated: it has no byte {version.size}")
            if len(out) > SMALL:
                fetch(offset, out)
            else:
                self._read_ahead.read(version, version.size, offset, out, fetch)

    def _fetch(self, url: str, version: Version, offset: int, out: Bytes) -> None:
        options: GetOptions = {"range": (offset, offset + len(out))}
        if version.etag is not None:
            options["if_match"] = version.etag
        received = 0
        try:
            with explained(url):
                answer = self.client.get(version.key, options=options)
                if version.etag is not None and not same_etag(answer.meta["e_tag"], version.etag):
                    raise FileExistsError(errno.EEXIST, "the store ignores conditions", url)
                for piece in answer.stream(_PIECE):
                    place = out[received : received + len(piece)]
                    place[:] = np.frombuffer(piece, np.uint8)[: len(place)]
                    received += len(piece)
        except (FileExistsError, FileNotFoundError):
            raise LayoutError(f"{url} was changed while it was read; run again when it has been saved") from None
        if received != len(out):
            raise OSError(errno.EIO, f"the store sent {received:,} bytes, where {len(out):,} were asked for", url)


def same_etag(first: str | None, second: str | None) -> bool:
    """Some stores quote them in one kind of answer, and not in another."""
    return (first or "").strip('"') == (second or "").strip('"')
