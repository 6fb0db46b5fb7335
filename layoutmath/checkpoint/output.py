"""Output that appears whole, synced and by one rename, or not at all."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from layoutmath.checkpoint import folders
from layoutmath.checkpoint.parsing import listing
from layoutmath.errors import LayoutError

_PARTIAL = ".layoutmath-partial-"
# A staging folder is named for its host once it is locked. No other host sweeps it, since locks may not reach there.
_STAGING = re.compile(re.escape(_PARTIAL) + "[0-9a-f]{16}-on-(.*)")
_HOST = re.sub(r"[^\w.-]", "_", os.uname().nodename, flags=re.ASCII)
_WORTH_A_SYNC = 16 << 20  # bytes
_ABANDONED = 24 * 3600  # seconds after which another host's folder is worth a warning


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):  # some file systems cannot sync those
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


class EarlySync:
    """Syncs files while they are written, one at a time on another thread, so that the last sync has little to do."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.unsynced: Counter[Path] = Counter()
        self.thread: threading.Thread | None = None
        self.failure: OSError | None = None

    def count(self, path: Path, written: int) -> None:
        with self.lock:
            self.unsynced[path] += written
            if self.unsynced[path] >= _WORTH_A_SYNC and not (self.thread and self.thread.is_alive()):
                del self.unsynced[path]
                self.thread = threading.Thread(target=self._sync, args=(path,))
                self.thread.start()

    def _sync(self, path: Path) -> None:
        try:
            sync(path)
        except OSError as error:
            self.failure = error

    def wait(self) -> None:
        if self.thread is not None:
            self.thread.join()

    def finish(self) -> None:
        """Raise what a sync did. The system reports a failed write only once, so a later sync would succeed."""
        self.wait()
        if self.failure is not None:
            raise self.failure


def make_folder(path: Path, mode: int, *, durable: bool = True) -> None:
    """With this mode whatever the umask, and its missing parents likewise."""
    if not path.is_dir():
        make_folder(path.parent, mode)
        try:
            path.mkdir(mode)
        except FileExistsError:
            if not path.is_dir():  # else another process was quicker
                raise
        else:
            path.chmod(mode)
            if durable:
                sync(path.parent)


def create_file(path: Path, mode: int) -> BinaryIO:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666)
    os.fchmod(descriptor, mode & 0o666)
    return open(descriptor, "wb")


def _beside(path: Path) -> Path:
    return path.with_name(_PARTIAL + os.urandom(8).hex())


def write_whole(path: Path, data: bytes, *, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise LayoutError(f"{path} exists; pass overwrite=True to replace it")
    partial = _beside(path)
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def _is_inside(path: Path, folder: Path) -> bool:
    """By what the names lead to, since links, mounts and file systems that ignore case give a folder many names."""
    places = (path, *path.parents)
    return folder.exists() and any(place.exists() and place.samefile(folder) for place in places)


def check_destination(path: Path, sources: Iterable[Path], overwrite: bool) -> None:
    """`path` is resolved. `sources` are the folders and files that are read, which may be links to elsewhere."""
    for source in sources:
        if _is_inside(source.resolve(), path) or (source.is_dir() and _is_inside(path, source)):
            raise LayoutError(
                f"the output {path} overlaps the source {source}, which is never written to; choose another"
            )
    if not (nearest := next(parent for parent in (*path.parents, path) if parent.exists())).is_dir():
        raise LayoutError(f"the output {path} cannot be made, since {nearest} is no folder")
    for old in folders.replaced(path):
        warnings.warn(
            f"a run that was killed left the earlier {path.name} as {old}; keep it or delete it", stacklevel=4
        )
    _check_replaceable(path, overwrite)
    if os.path.ismount(path) or (path.exists() and path.samefile(os.curdir)):
        what = "a mount point" if os.path.ismount(path) else "the current folder"
        raise LayoutError(f"the output {path} is {what}, which a rename cannot replace; name a new folder inside it")


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if not path.exists() or (path.is_dir() and not os.listdir(path)):
        return
    if not path.is_dir() or not folders.holds_checkpoint(path):
        raise LayoutError(f"{path} exists and is no checkpoint folder, so it is never replaced; choose another output")
    if others := [str(stray.relative_to(path)) for stray in folders.strays(path)]:
        raise LayoutError(
            f"{path} has more than a checkpoint's own files, so it is never replaced;"
            f" move {listing(others, 3)} away, or choose another output"
        )
    if not overwrite:
        raise LayoutError(f"{path} exists; replace it with --overwrite, or choose another output")


class Staging:
    """A hidden folder beside the destination. It is locked while in use, so the next run can tell a dead one.

    Under its name there is only ever an output that is not yet published, or one whose successor is.
    """

    def __init__(self, destination: Path, mode: int, sources: Sequence[Path]) -> None:
        self.destination = destination
        make_folder(destination.parent, mode)
        _sweep(destination.parent, sources)
        empty = _beside(destination)
        make_folder(empty, mode, durable=False)
        self.lock = os.open(empty, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.path = empty.rename(f"{empty}-on-{_HOST}")

    def commit(self, overwrite: bool) -> None:
        """The files are synced already."""
        for folder, _, _ in os.walk(self.path):
            sync(Path(folder))
        if overwrite:
            _check_replaceable(self.destination, overwrite)  # again, since it may have changed during the run
        if not (overwrite and self.destination.exists()):
            self.path.rename(self.destination)  # fails if anything but an empty folder has appeared there since
        elif not _exchange(self.path, self.destination):
            self._replace_in_two_steps()
        sync(self.destination.parent)

    def _replace_in_two_steps(self) -> None:
        """Between them, the old output has a name that can be seen, and that is never swept."""
        old = Path(f"{self.destination}{folders.REPLACED}{os.urandom(4).hex()}")
        try:
            self.destination.rename(old)
            self.path.rename(self.destination)
        finally:
            if old.exists() and not self.destination.exists():
                old.rename(self.destination)
            elif old.exists() and os.path.samestat(os.fstat(self.lock), self.destination.stat()):
                old.rename(self.path)

    def close(self) -> None:
        """Remove what is left: a failed output, or the one that was replaced."""
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)
        if self.path.exists():
            warnings.warn(f"{self.path} is no longer needed, but could not be removed; delete it", stacklevel=2)


def _sweep(folder: Path, sources: Sequence[Path]) -> None:
    """Remove what killed runs left, unless this run reads it."""
    for match in filter(None, map(_STAGING.fullmatch, os.listdir(folder))):
        path, host = folder / match[0], match[1]
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if host == _HOST:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not any(_is_inside(source.resolve(), path) for source in sources):
                        sync(folder)  # the swap that put an old output here may not be on the disk yet
                        shutil.rmtree(path)
                elif time.time() - os.fstat(descriptor).st_mtime > _ABANDONED:
                    warnings.warn(f"a run on {host} left {path}; delete it, unless that run goes on", stacklevel=2)
            finally:
                os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    swap, current_folder = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD
    if sys.platform == "darwin":
        return bool(libc.renamex_np(*names, swap) == 0)
    rename = getattr(libc, "renameat2", None)
    return rename is not None and bool(rename(current_folder, names[0], current_folder, names[1], swap) == 0)
