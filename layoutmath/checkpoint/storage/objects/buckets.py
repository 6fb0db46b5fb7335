"""A bucket of S3 or Google Cloud Storage, or a container of Azure. Its settings come from the environment."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import obstore.store

from layoutmath.checkpoint.storage.base import Entry, Location, SequentialUpload
from layoutmath.checkpoint.storage.objects import claims, requests
from layoutmath.checkpoint.storage.objects.keys import PAGE, Keys
from layoutmath.checkpoint.storage.objects.reading import FOLDER, ListedStore, Version, same_etag
from layoutmath.checkpoint.storage.objects.requests import concurrently, explained, retried
from layoutmath.checkpoint.storage.objects.uploads import BucketUpload
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from obstore import ObjectMeta

_MOST_AT_ONCE = 20 * PAGE  # a folder with more keys below it is listed one level at a time
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CLIENT_OPTIONS = ("timeout", "connect_timeout", "read_timeout", "proxy_url")


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _environment() -> list[tuple[str, str]]:
    return [(name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]


@lru_cache(maxsize=8)
def _client(url: str, environment: Hashable) -> obstore.store.ObjectStore:
    """It is kept, since it has connections and fetched credentials, and takes a tenth of a second to make."""
    scheme, options = url.partition(":")[0], None
    if scheme in _ENDPOINTS and _setting(*_ENDPOINTS[scheme]).startswith("http://"):
        # Whoever names such an endpoint means to use it. Options that are given replace all those of the environment.
        prefix = "AWS_" if scheme == "s3" else "AZURE_"
        given: Any = {name: value for name in _CLIENT_OPTIONS if (value := _setting(prefix + name.upper()))}
        options = given | {"allow_http": True}
    with explained(url):
        return obstore.store.from_url(url, client_options=options, retry_config=requests.RETRIES)


def _entry(meta: "ObjectMeta") -> Entry:
    return Version(meta["path"], meta["size"], meta["e_tag"]).entry(meta["e_tag"] or str(meta["last_modified"]))


class Bucket(ListedStore):
    """It shows what claims let a reader see."""

    def __init__(self, root: Path) -> None:
        self.scheme = root.parts[0].removesuffix(":")
        super().__init__(root, _client(self.show(root), (os.getpid(), *_environment())))
        self._lone: dict[Path, Entry | None] = {}  # what is known of paths whose folders are not listed

    def refresh(self) -> None:
        self._folders, self._lone = {}, {}

    def prefix(self, folder: Path) -> str:
        return "" if folder == self.root else f"{self.key(folder)}/"

    def keys(self, folder: Path) -> Keys:
        return Keys(self.client, self.prefix(folder), self.show(folder))

    def entry(self, path: Path) -> Entry | None:
        if (siblings := self._folders.get(path.parent)) is not None:
            return siblings.get(path.name)
        if path == self.root or not path.is_relative_to(self.root):
            return FOLDER if path == self.root else None
        if path not in self._lone:
            self._lone[path] = self._find(path)
        return self._lone[path]

    def _find(self, path: Path) -> Entry | None:
        """Without listing the folder around it, which may be huge or forbidden, unless a run has claimed that."""
        with contextlib.suppress(PermissionError):
            if self._claim(path.parent) is not None:
                self._list(path.parent, None)
                return self.entry(path)
        if self.names(path):
            return FOLDER
        with contextlib.suppress(FileNotFoundError), explained(self.show(path)):
            return _entry(self.client.head(self.key(path)))
        return None

    def names(self, folder: Path) -> list[str]:
        if folder not in self._folders:
            self._list(folder, _MOST_AT_ONCE)
        return list(self._folders[folder])

    def _claim(self, folder: Path) -> claims.StoredClaim | None:
        return claims.read(self.keys(folder))

    def _list(self, folder: Path, most: int | None) -> None:
        found = self.keys(folder).list(most)
        if most is not None and len(found) >= most:
            self._list_one_level(folder)
            return
        files = {name: _entry(meta) for name, meta in found.items()}
        claimed = [name.removesuffix(claims.NAME) for name in files if f"/{name}".endswith(f"/{claims.NAME}")]
        current = {}
        for name, stored in zip(claimed, concurrently(self._claim, (folder / name for name in claimed)), strict=True):
            if stored is None or not same_etag(stored.etag, files[name + claims.NAME].stamp):
                self._list(folder, most)  # the run has moved on since its keys were listed
                return
            current[name] = stored.claim
        self._add_tree(folder, claims.visible(files, current).items())

    def _list_one_level(self, folder: Path) -> None:
        prefix = self.prefix(folder)
        level = retried(self.show(folder), lambda: self.client.list_with_delimiter(prefix))
        entries = {meta["path"]: _entry(meta) for meta in level["objects"]}
        entries |= dict.fromkeys(level["common_prefixes"], FOLDER)
        if prefix + claims.HIDDEN in entries:
            self._list(folder, None)
        else:
            self._folders[folder] = dict(claims.below(prefix, entries))

    def explain_absence(self, path: Path) -> str:
        if self._claim(path) is None:
            return f"{self.show(path)}: there is no such checkpoint"
        return f"{self.show(path)} is not finished: the run that writes it goes on, or was killed (see --resume)"

    def upload(self, path: Path, mode: int, inputs: Sequence[Location], check: Callable[[], bool]) -> SequentialUpload:
        for source in inputs:
            if source.store == self and (source.path.is_relative_to(path) or path.is_relative_to(source.path)):
                raise LayoutError(
                    f"the output {self.show(path)} overlaps the source {source}, which is never written to;"
                    " choose another"
                )

        def check_now() -> bool:
            self.refresh()
            return check()

        check()
        return BucketUpload(self.keys(path), check_now)

    @contextlib.contextmanager
    def scratch(self, beside: Path) -> Iterator[Path]:
        """It has the same name each time, so the next run removes it if this one is killed."""
        if beside == self.root:
            raise LayoutError(f"this output takes a folder beside it for a while; name one inside {self.show(beside)}")
        folder = beside.with_name(f".{beside.name}.layoutmath-scratch")
        keys = self.keys(folder)
        keys.delete(keys.list())
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                keys.delete(keys.list())

    def write_whole(self, path: Path, data: bytes, *, overwrite: bool) -> None:
        try:
            with explained(self.show(path)):
                self.client.put(self.key(path), data, mode="overwrite" if overwrite else "create")
        except FileExistsError:
            raise LayoutError(f"{self.show(path)} exists; pass overwrite=True to replace it") from None

    def tensorstore_spec(self, folder: Path) -> dict[str, Any]:
        spec = {"bucket": self.root.name, "path": self.prefix(folder)}
        if self.scheme == "gs":
            return {"driver": "gcs", **spec}
        if self.scheme != "s3":
            raise LayoutError(f"tensorstore cannot read {self.scheme}://; copy the checkpoint to a folder")
        region = _setting("AWS_REGION", "AWS_DEFAULT_REGION")
        settings = {"endpoint": _setting(*_ENDPOINTS["s3"]).rstrip("/"), "aws_region": region}
        return {"driver": "s3", **spec, **{name: value for name, value in settings.items() if value}}
