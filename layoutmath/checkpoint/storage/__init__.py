"""Where bytes live. Nothing else in `checkpoint` touches a file system.

- `base`: a `Store` lists and reads, an `Upload` writes and publishes, and a `Location` is a path in a store.
- `local`: the store of local and shared file systems.
- `staging`: its upload, which appears by one rename.
- `objects`: the stores that URLs name, and their upload.
"""

import os
import re
from pathlib import Path

from layoutmath.checkpoint.storage.base import Location, Store
from layoutmath.checkpoint.storage.local import LOCAL
from layoutmath.errors import LayoutError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")  # one slash will do, since `pathlib` drops the second
_BUCKETS, _HUB = ("s3", "gs", "az"), "hf"


def locate(path: PathLike) -> Location:
    """The place that a user's path or URL means."""
    place, url = Path(path), _URL.match(os.fspath(path))
    if url is None or os.path.isdir(place.parts[0]):
        return Location(LOCAL, place)
    _check_url(url[1], place)
    try:
        return Location(_store_of(url[1], place), place)
    except ModuleNotFoundError as error:
        raise LayoutError(f"{url[1]}:// takes {error.name}; install it, or layoutmath with the extra [s3]") from None


def _check_url(scheme: str, place: Path) -> None:
    """The messages do not repeat a URL that may hold a credential."""
    if scheme not in (*_BUCKETS, _HUB):
        raise LayoutError(f"a path is a URL of {scheme}://, but only s3://, gs://, az:// and hf:// are known")
    if len(place.parts) < 2 or not re.fullmatch(r"[\w.-]+", place.parts[1], re.ASCII) or "?" in str(place):
        raise LayoutError(f"write a URL as {scheme}://NAME/PATH, with no query; credentials go in the environment")
    if ".." in place.parts or not str(place).isprintable():
        raise LayoutError(f"the URL {str(place)!r} has '..' or a control character, which no key may have")


def _store_of(scheme: str, place: Path) -> Store:
    if scheme == _HUB:
        from layoutmath.checkpoint.storage.objects.hub import Hub

        return Hub(Path(*place.parts[:3]))
    from layoutmath.checkpoint.storage.objects.buckets import Bucket

    return Bucket(Path(*place.parts[:2]))
