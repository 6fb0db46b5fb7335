"""Single files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def replacing(path: str | os.PathLike[str], mode: str, **options: Any) -> Iterator[IO[Any]]:
    """`open` for writing, but an earlier file stays as it is until the new one is complete and synced.

    A link is followed, and the permissions are kept. A pipe or a device is written directly.
    """
    given = Path(path)
    try:
        if given.exists() and not given.is_file():
            with given.open(mode, **options) as file:
                yield file
        else:
            with _beside(Path(os.path.realpath(given)), mode, options) as file:
                yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def _beside(target: Path, mode: str, options: dict[str, Any]) -> Iterator[IO[Any]]:
    partial = target.with_name(f".layoutmath-partial-{os.urandom(8).hex()}")
    try:
        with partial.open(mode, **options) as file:
            if target.exists():
                target.open("ab").close()  # a rename would ignore that the file is write-protected
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
