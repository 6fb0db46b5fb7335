"""A local output that appears whole, synced and by one rename, or not at all."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import re
import shutil
import stat
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from layoutmath.checkpoint.storage.base import STARTING_AGAIN, Bytes, RandomAccessUpload
from layoutmath.errors import LayoutError, LayoutOSError

_PARTIAL = ".layoutmath-partial-"
_REPLACED = ".replaced-"  # in the name of an old output, between the two renames that replace it
# A staging folder is named for its host once it is locked. No other host sweeps it, since locks may not reach there.
_STAGING = re.compile(re.escape(_PARTIAL) + "[0-9a-f]{16}-on-(.*)")
_HOST = re.sub(r"[^\w.-]", "_", os.uname().nodename, flags=re.ASCII)
_JOURNAL = ".layoutmath-journal"  # in a staging folder: the notes for a run that resumes it
_OUTPUT = "output"  # among them, the name of the destination
_ABANDONED = 24 * 3600  # seconds after which another host's folder is worth a warning
_WORTH_A_SYNC = 16 << 20  # bytes
_WORTH_STARTING = 64 << 10  # bytes of one write that are worth sending to the disk at once
_CHECKED = 1 << 20  # bytes at a time
_MOST_PARTS = 1024  # of one gathering write


@contextlib.contextmanager
def opened(path: Path, flags: int, mode: int = 0o666) -> Iterator[int]:
    """A descriptor. An error in using it names the file."""
    descriptor = os.open(path, flags, mode)
    try:
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class Staging(RandomAccessUpload):
    """A hidden folder beside the destination. It is locked while in use, so the next run can tell a dead one.

    Under its name there is only ever an output that is not yet published, or one whose successor is.
    """

    def __init__(self, path: Path, mode: int, sources: Sequence[Path], check: Callable[[], bool]) -> None:
        self.destination = Path(os.path.realpath(path))
        self.mode, self.sources, self.check = mode, sources, check
        self.lock: int | None = None  # held by the rank that made the folder
        self.syncer = _Syncer()
        _check_place(self.destination, sources)
        check()

    def _unfinished(self) -> list[Path]:
        """The staging folders with notes for this destination, the newest last."""
        parent = self.destination.parent
        folders = [parent / name for name in os.listdir(parent) if _STAGING.fullmatch(name)] if parent.is_dir() else []
        own = [folder for folder in folders if _output_of(folder) == self.destination.name]
        return sorted(own, key=lambda folder: (folder / _JOURNAL).stat().st_mtime)

    def unfinished(self) -> dict[str, bytes]:
        notes = (note for folder in self._unfinished()[-1:] for note in (folder / _JOURNAL).iterdir())
        return {note.name: note.read_bytes() for note in notes if note.name != _OUTPUT}

    def _take_over(self, folder: Path) -> None:
        """The new name also stops a run on another host, if that is alive and the lock does not reach there."""
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise LayoutError(f"another run is still writing {self.destination}; end it, or wait for it") from None
        except OSError:  # there are no locks
            pass
        self.path = folder.rename(f"{_beside(self.destination)}-on-{_HOST}")
        self.lock = lock

    def begin(self, *, resume: bool) -> str:
        make_folder(self.destination.parent, self.mode)
        unfinished = self._unfinished()
        if resume:
            self._take_over(unfinished[-1])
        elif unfinished:
            warnings.warn(STARTING_AGAIN.format(self.destination), stacklevel=2)
        _sweep(self.destination.parent, self.sources, self.destination.name)
        if self.destination.is_dir():
            _sweep(self.destination, self.sources, None)  # of a run that wrote one rank into it
        if resume:
            return str(self.path)
        self.path = _beside(self.destination)
        make_folder(self.path, self.mode, durable=False)
        self.lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.path = self.path.rename(f"{self.path}-on-{_HOST}")
        self._inherit_group()
        return str(self.path)

    def _inherit_group(self) -> None:
        """A folder that was made for the output may give its group to what is put in it. So does its replacement."""
        if self.destination.is_dir() and (old := self.destination.stat()).st_mode & stat.S_ISGID:
            with contextlib.suppress(PermissionError):  # only a member of the group may
                os.chown(self.path, -1, old.st_gid)
                self.path.chmod(self.mode | stat.S_ISGID)

    def join(self, token: str) -> None:
        self.path = Path(token)
        if not self.path.is_dir():
            raise LayoutError(f"{self.destination.parent} is not on a file system that all ranks share")

    def create(self, name: str, size: int) -> None:
        path = self.path / name
        if not self.path.is_dir():  # or else it would be made again, without what it had
            raise FileNotFoundError(errno.ENOENT, "the unfinished output was removed", str(self.path))
        make_folder(path.parent, self.mode, durable=False)
        with opened(path, os.O_WRONLY | os.O_CREAT, self.mode & 0o666) as descriptor:
            os.fchmod(descriptor, self.mode & 0o666)
            os.ftruncate(descriptor, size)
        self.syncer.count(path, 0)

    def write(self, name: str, offset: int, parts: Sequence[Bytes]) -> None:
        path, position = self.path / name, offset
        with opened(path, os.O_WRONLY) as descriptor:
            for first in range(0, len(parts), _MOST_PARTS):
                position = _write_all(descriptor, position, parts[first : first + _MOST_PARTS])
            if position - offset >= _WORTH_STARTING and hasattr(os, "posix_fadvise"):
                # This starts the write to the disk now, beside the copying, and not at the final sync.
                os.posix_fadvise(descriptor, offset, position - offset, os.POSIX_FADV_DONTNEED)
        self.syncer.count(path, position - offset)

    def crc(self, name: str, offset: int, size: int, crc: int) -> int:
        with opened(self.path / name, os.O_RDONLY) as descriptor:
            for start in range(offset, offset + size, _CHECKED):
                crc = crc32(os.pread(descriptor, min(_CHECKED, offset + size - start), start), crc)
        return crc

    def note(self, name: str, data: bytes) -> None:
        """Nothing is synced for it, since a run that resumes checks both the notes and the files."""
        journal = self.path / _JOURNAL
        with contextlib.suppress(FileExistsError):
            journal.mkdir()
            (journal / _OUTPUT).write_bytes(os.fsencode(self.destination.name))
        (journal / name).write_bytes(data)

    def flush(self) -> None:
        self.syncer.finish()

    def commit(self, versions: Mapping[str, str], last: Sequence[str]) -> None:
        if (self.path / _JOURNAL).exists():
            shutil.rmtree(self.path / _JOURNAL)
        for folder, _, _ in os.walk(self.path):
            sync(Path(folder))
        # Checked again, since it may have changed during the run.
        if self.destination.exists() and self._may_replace():
            if not _exchange(self.path, self.destination):
                self._replace_in_two_steps()
        else:
            self._publish()
        sync(self.destination.parent)

    def _may_replace(self) -> bool:
        try:
            return self.check()
        except LayoutError as error:
            raise LayoutOSError(f"the output was changed during this run, perhaps by another: {error}") from None

    def _publish(self) -> None:
        try:
            self.path.rename(self.destination)  # fails if anything but an empty folder has just appeared there
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            raise LayoutOSError(f"another run wrote {self.destination} first; this one's output is discarded") from None

    def _replace_in_two_steps(self) -> None:
        """Between them, the old output has a name that can be seen, and that is never swept."""
        old = Path(f"{self.destination}{_REPLACED}{os.urandom(4).hex()}")
        new = self.path.stat()
        try:
            self.destination.rename(old)
            self.path.rename(self.destination)
        finally:
            if old.exists() and not self.destination.exists():
                old.rename(self.destination)
            elif old.exists() and os.path.samestat(new, self.destination.stat()):
                old.rename(self.path)

    def close(self, *, keep: bool) -> None:
        """What is left is a failed output, or the one that was replaced."""
        self.syncer.wait()
        if self.lock is None:
            return
        keep = keep and (self.path / _JOURNAL).exists()
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)
        if self.path.exists() and not keep:
            warnings.warn(f"{self.path} is no longer needed, but could not be removed; delete it", stacklevel=2)


def _write_all(descriptor: int, offset: int, parts: Sequence[Bytes]) -> int:
    """Returns the offset after them."""
    end = offset + sum(map(len, parts))
    written = os.pwritev(descriptor, [part.data for part in parts], offset)
    if offset + written < end:
        rest = np.concatenate(parts)
        while offset + written < end:
            written += os.pwritev(descriptor, [rest[written:].data], offset + written)
    return end


def sync(path: Path) -> None:
    try:
        with opened(path, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):  # some file systems cannot sync those
            raise


class _Syncer:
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
                with contextlib.suppress(RuntimeError):  # if no thread can be had, `finish` syncs it
                    (thread := threading.Thread(target=self._sync, args=(path,))).start()
                    self.thread = thread
                    del self.unsynced[path]

    def _sync(self, path: Path) -> None:
        try:
            sync(path)
        except OSError as error:
            self.failure = error

    def wait(self) -> None:
        if self.thread is not None:
            self.thread.join()

    def finish(self) -> None:
        self.wait()
        if self.failure is not None:  # the system reports a failed write only once, so another sync would succeed
            raise self.failure
        while self.unsynced:
            sync(self.unsynced.popitem()[0])


def make_folder(path: Path, mode: int, *, durable: bool = True) -> None:
    """With this mode whatever the umask, and its missing parents likewise. A project folder's group is passed on."""
    if path.is_dir():
        return
    make_folder(path.parent, mode)
    try:
        path.mkdir(mode)
    except FileExistsError:
        if path.is_dir():  # another process was quicker
            return
        raise
    made = stat.S_IMODE(path.stat().st_mode)
    if made != (wanted := mode | (made & stat.S_ISGID)):
        path.chmod(wanted)
    if durable:
        sync(path.parent)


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


def replaced(path: Path) -> list[Path]:
    """What `path` was, if a run was killed while it replaced it."""
    return sorted(path.parent.glob(glob.escape(path.name) + _REPLACED + "[0-9a-f]" * 8))


def _is_inside(path: Path, folder: Path) -> bool:
    """By what the names lead to, since links, mounts and file systems that ignore case give a folder many names."""
    places = (path, *path.parents)
    return folder.exists() and any(place.exists() and place.samefile(folder) for place in places)


def _check_place(path: Path, sources: Sequence[Path]) -> None:
    """`path` is resolved. `sources` are the folders and files that are read, which may be links to elsewhere."""
    exists = path.exists()
    for source in sources:
        if (exists and _is_inside(source.resolve(), path)) or (source.is_dir() and _is_inside(path, source)):
            raise LayoutError(
                f"the output {path} overlaps the source {source}, which is never written to; choose another"
            )
    if not (nearest := next(parent for parent in (*path.parents, path) if parent.exists())).is_dir():
        raise LayoutError(f"the output {path} cannot be made, since {nearest} is no folder")
    for old in replaced(path):
        warnings.warn(
            f"a run that was killed left the earlier {path.name} as {old}; keep it or delete it", stacklevel=2
        )
    if os.path.ismount(path) or (exists and path.samefile(os.curdir)):
        what = "a mount point" if os.path.ismount(path) else "the current folder"
        raise LayoutError(f"the output {path} is {what}, which a rename cannot replace; name a new folder inside it")


def is_abandoned(folder: Path, name: str) -> bool:
    """Whether this is the staging folder of a run on this host that was killed."""
    match = _STAGING.fullmatch(name)
    if match is None or match[1] != _HOST:
        return False
    try:
        with opened(folder / name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _output_of(staging_folder: Path) -> str | None:
    """The name of its destination, if it can be resumed."""
    try:
        return os.fsdecode((staging_folder / _JOURNAL / _OUTPUT).read_bytes())
    except OSError:
        return None


def _sweep(folder: Path, sources: Sequence[Path], output: str | None) -> None:
    """Remove what killed runs left, unless this run reads it, or a run for another `output` can resume it."""
    for match in filter(None, map(_STAGING.fullmatch, os.listdir(folder))):
        path, host = folder / match[0], match[1]
        with contextlib.suppress(OSError):
            if host != _HOST or (output is not None and _output_of(path) not in (None, output)):
                if time.time() - path.stat().st_mtime > _ABANDONED:
                    warnings.warn(f"a run on {host} left {path}; delete it, unless that run goes on", stacklevel=2)
                continue
            if is_abandoned(folder, path.name) and not any(_is_inside(source.resolve(), path) for source in sources):
                sync(folder)  # the swap that put an old output here may not be on the disk yet
                shutil.rmtree(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    swap, current_folder = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD
    if sys.platform == "darwin":
        return bool(libc.renamex_np(*names, swap) == 0)
    rename = getattr(libc, "renameat2", None)
    return rename is not None and bool(rename(current_folder, names[0], current_folder, names[1], swap) == 0)
