"""The objects in one folder of a bucket, as they are: no claim hides any."""

import contextlib
from collections.abc import Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from layoutmath.checkpoint.storage.objects.requests import concurrently, retried

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

PAGE = 1000  # keys in one answer


class Keys(NamedTuple):
    """Names are relative to the folder, whose keys start with `prefix`."""

    client: "ObjectStore"
    prefix: str
    url: str

    def list(self, most: int | None = None) -> "dict[str, ObjectMeta]":
        """At any depth."""

        def request() -> "dict[str, ObjectMeta]":
            found = chain.from_iterable(self.client.list(self.prefix, chunk_size=PAGE))
            inside = (meta for meta in found if meta["path"].startswith(self.prefix))  # not the folder's placeholder
            return {meta["path"].removeprefix(self.prefix): meta for meta in islice(inside, most)}

        return retried(self.url, request)

    def get(self, name: str) -> "tuple[bytes, ObjectMeta]":
        def request() -> "tuple[bytes, ObjectMeta]":
            answer = self.client.get(self.prefix + name)
            meta = answer.meta
            return bytes(answer.bytes()), meta

        return retried(self.url, request)

    def delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                retried(f"{self.url}/{name}", lambda: self.client.delete(self.prefix + name))

        concurrently(delete, names)
