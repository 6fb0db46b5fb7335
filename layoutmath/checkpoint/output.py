"""Output that appears whole, synced and by one rename, or not at all."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from layoutmath.checkpoint import folders
from layoutmath.checkpoint.parsing import listing
from layoutmath.errors import LayoutError

_PARTIAL = ".layoutmath-partial-"
# Marks a staging folder once it is locked. Only the same host sweeps it, since locks may not reach across hosts.
_IN_USE = f".in-use-on-{os.uname().nodename}"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):  # some file systems cannot sync those
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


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
    """A hidden folder beside the destination. It is locked while in use, so the next run can tell a dead one."""

    def __init__(self, destination: Path, mode: int) -> None:
        self.destination = destination
        make_folder(destination.parent, mode)
        _sweep(destination.parent)
        self.path = _beside(destination)
        make_folder(self.path, mode, durable=False)
        self.lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        (self.path / _IN_USE).touch()

    def commit(self, overwrite: bool) -> None:
        """The files are synced already."""
        (self.path / _IN_USE).unlink()
        for folder, _, _ in os.walk(self.path):
            sync(Path(folder))
        if overwrite:
            _check_replaceable(self.destination, overwrite)  # again, since it may have changed during the run
        if not (overwrite and self.destination.exists()):
            self.path.rename(self.destination)  # fails if anything but an empty folder has appeared there since
        elif not _exchange(self.path, self.destination):
            old = self.destination.with_name(f"{self.destination.name}.replaced-{os.urandom(4).hex()}")
            self.destination.rename(old)
            self.path.rename(self.destination)
            old.rename(self.path)
        sync(self.destination.parent)

    def close(self) -> None:
        """Remove what is left: a failed output, or the one that was replaced."""
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)


def _sweep(folder: Path) -> None:
    """Remove what killed runs left."""
    for name in filter(re.compile(re.escape(_PARTIAL) + "[0-9a-f]{16}").fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder / name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if (folder / name / _IN_USE).exists():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder / name)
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
