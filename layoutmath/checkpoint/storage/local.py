"""The store of local and shared file systems."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layoutmath.checkpoint.storage import staging
from layoutmath.checkpoint.storage.base import Bytes, Entry, EntryType, Given, Location, Result, Upload
from layoutmath.errors import LayoutError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARED_BLOBS = ".huggingface-shared-blobs"  # marks the store that all the repositories of a hub cache link to


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class LocalStore:
    """No file stays open between calls, so there is no limit to how many a checkpoint has."""

    gap = 4096  # the system reads whole pages anyway
    concurrency = 0

    def __reduce__(self) -> str:
        return "LOCAL"

    def show(self, path: Path) -> str:
        return str(path)

    def entry(self, path: Path) -> Entry | None:
        if not os.path.lexists(path):
            return None
        is_link = os.path.islink(path)
        if is_link and not os.path.exists(path):
            return Entry(EntryType.OTHER, is_link=True)
        status = os.stat(path)
        types = {stat.S_IFREG: EntryType.FILE, stat.S_IFDIR: EntryType.FOLDER}
        kind = types.get(stat.S_IFMT(status.st_mode), EntryType.OTHER)
        return Entry(kind, status.st_size, _version(status), is_link, str(status.st_mtime_ns))

    def names(self, folder: Path) -> list[str]:
        return [name for name in os.listdir(folder) if not staging.is_abandoned(folder, name)]

    def refresh(self) -> None:
        """It keeps nothing."""

    def read_all(self, path: Path, limit: int) -> bytes:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe, whose size only reading tells
            data = b"" if size > limit else file.read((size or limit) + 1)
        if max(size, len(data)) > limit:
            raise LayoutError(f"the file is larger than the limit of {limit:,} bytes")
        return data

    def read_into(self, path: Path, version: object, reads: Iterable[tuple[int, Bytes]]) -> None:
        with staging.opened(path, os.O_RDONLY) as descriptor:
            for offset, out in reads:
                while len(out):
                    count = os.preadv(descriptor, [out.data], offset)
                    if not count:
                        raise LayoutError(f"{path} was truncated while it was read: it has no byte {offset}")
                    offset, out = offset + count, out[count:]
            # After the reads, so that a write in the middle of them is seen too.
            if _version(os.fstat(descriptor)) != version:
                raise LayoutError(f"{path} was changed while it was read; run again when it has been saved")

    def map(self, read: Callable[[Given], Result], files: Iterable[Given]) -> list[Result]:
        return [read(file) for file in files]

    def check_named(self, path: Path, index: Path) -> None:
        """A link may lead to wherever the index itself is really kept, and to the blobs of a hub cache."""
        homes = [index.parent.resolve(), index.resolve().parent]
        for repository in (folder.parent for folder in homes[0].parents if folder.name == "snapshots"):
            homes.append((repository / "blobs").resolve())
            if (repository.parent / "blobs" / _SHARED_BLOBS).is_file():
                homes.append((repository.parent / "blobs").resolve())
        if not any(path.resolve().is_relative_to(home) for home in homes):
            raise LayoutError(
                f"the file {path.name!r} is a link to {path.resolve()}, outside the checkpoint;"
                f" if you trust it, keep {index.name} there too and link to both"
            )

    def explain_absence(self, path: Path) -> str:
        if old := staging.replaced(path):
            return f"{path} is missing, since a run was killed while it replaced it; rename {old[0]} back"
        hub = f"; if it is on the hub, write hf://{path}, or fetch it: hf download {path} --local-dir {path.name}"
        is_hub_name = _HUB_NAME.fullmatch(str(path)) and not path.parent.exists()
        return f"{path}: there is no such checkpoint{hub if is_hub_name else ''}"

    def upload(self, path: Path, mode: int, inputs: Sequence[Location], check: Callable[[], bool]) -> Upload:
        return staging.Staging(path, mode, [place.path for place in inputs if place.store is self], check)

    @contextmanager
    def scratch(self, beside: Path) -> Iterator[Path]:
        """A staging folder that is never published, so the next run removes it if this one is killed."""
        unpublished = staging.Staging(beside, 0o700, (), lambda: False)
        try:
            yield Path(unpublished.begin(resume=False))
        finally:
            unpublished.close(keep=False)

    def write_whole(self, path: Path, data: bytes, *, overwrite: bool) -> None:
        staging.write_whole(path, data, overwrite=overwrite)

    def tensorstore_spec(self, folder: Path) -> dict[str, Any]:
        return {"driver": "file", "path": f"{folder.absolute()}/"}


LOCAL = LocalStore()
