"""Where bytes live. Nothing else in `checkpoint` touches a file system.

- `base`: a `Store` lists and reads, an `Upload` writes and publishes, and a `Location` is a path in a store.
- `local`: the store of local and shared file systems.
- `staging`: its upload, which appears by one rename.
"""

import os
import re
from pathlib import Path

from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.storage.local import LOCAL
from layoutmath.errors import LayoutError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash will do, since `pathlib` drops the second


def locate(path: PathLike) -> Location:
    """The place that a user's path or URL means."""
    local = Path(path)
    if _URL.match(os.fspath(path)) and not os.path.isdir(local.parts[0]):
        raise LayoutError(
            f"{os.fspath(path)} is a URL, but only folders are read and written; copy the files, or mount their store"
        )
    return Location(LOCAL, local)
