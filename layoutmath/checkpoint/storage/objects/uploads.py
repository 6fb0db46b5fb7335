"""An output in a bucket that appears whole, or not at all. `claims` tells how."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from layoutmath.checkpoint.storage.base import STARTING_AGAIN, Bytes, SequentialUpload
from layoutmath.checkpoint.storage.objects import claims
from layoutmath.checkpoint.storage.objects.claims import Claim, State, StoredClaim
from layoutmath.checkpoint.storage.objects.keys import Keys
from layoutmath.checkpoint.storage.objects.reading import same_etag
from layoutmath.checkpoint.storage.objects.requests import aside, concurrently, explained, retried
from layoutmath.checkpoint.storage.objects.streams import PIECE, Streams, part_size
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from obstore import ObjectMeta

MOST_COPIED = 5 << 30  # bytes that S3 copies by itself
_RUN = "layoutmathrun"  # in the metadata of an object: the run that wrote it


def _new_name() -> str:
    return os.urandom(8).hex()


class BucketUpload(SequentialUpload):
    """Nothing tells a live run from a dead one, so a new run takes the folder over, and the other stops.

    `check` refuses what is there now, or else says whether that is to be replaced.
    """

    claim: Claim

    def __init__(self, keys: Keys, check: Callable[[], bool]) -> None:
        self.keys, self.check = keys, check
        self.client, self.prefix, self.url = keys
        self.streams = Streams(self._send)
        self.sizes: dict[str, int] = {}
        self.held: StoredClaim | None = None  # by the rank that began

    # The claim

    def _set_claim(self, claim: Claim, earlier: StoredClaim | None) -> None:
        mode: Any = "create" if earlier is None else earlier.condition
        # A request that is retried after it succeeded fails its own condition, so the result is read back.
        with contextlib.suppress(FileExistsError), explained(self.url):
            self.client.put(self.prefix + claims.NAME, claim.encode(), mode=mode)
        self.claim = claim
        self.held = self._check_claim()

    def _check_claim(self) -> StoredClaim:
        stored = claims.read(self.keys)
        if stored is None or stored.claim != self.claim:
            self.held = None
            raise LayoutError(f"another run has taken over {self.url}, so this one stops")
        return stored

    def _release(self) -> None:
        self._check_claim()
        self.keys.delete([claims.NAME])
        self.held = None
        with contextlib.suppress(OSError):  # no reader sees these, and the next run removes them
            self.keys.delete(name for name in self.keys.list() if name.startswith(f"{claims.HIDDEN}/{self.claim.run}/"))

    # Beginning

    def unfinished(self) -> dict[str, bytes]:
        stored = claims.read(self.keys)
        if stored is None or stored.claim.state is State.REPLACED:
            return {}
        journal = stored.claim.journal
        names = [name for name, _ in claims.below(journal, self.keys.list())]
        return dict(zip(names, concurrently(lambda name: self.keys.get(journal + name)[0], names), strict=True))

    def begin(self, *, resume: bool) -> str:
        if (earlier := claims.read(self.keys)) is not None:
            self._set_claim(earlier.claim._replace(owner=_new_name()), earlier)
            if resume:
                return json.dumps(self.claim)
            if self.claim.state is State.REPLACED:
                self._move_into_place()
            else:
                if any(claims.below(self.claim.journal, self.keys.list())):
                    warnings.warn(STARTING_AGAIN.format(self.url), stacklevel=2)
                self._discard()
        self._set_claim(Claim(State.REPLACING if self.check() else State.WRITING, _new_name(), _new_name()), None)
        found = self.keys.list()
        if self.claim.state is State.WRITING and any(meta["size"] for _, meta in claims.below("", found)):
            raise LayoutError(f"another run wrote {self.url} first")
        self.keys.delete(name for name in found if name.startswith(f"{claims.HIDDEN}/") and name != claims.NAME)
        return json.dumps(self.claim)

    def join(self, token: str) -> None:
        state, run, owner, _ = json.loads(token)
        self.claim = Claim(State(state), run, owner)

    def keep(self, versions: Mapping[str, str]) -> Collection[str]:
        there = dict(claims.below(self.claim.files, self.keys.list()))
        return [name for name, etag in versions.items() if name in there and same_etag(there[name]["e_tag"], etag)]

    # Writing

    def share_out(self, memory: int, size: int, wanted: int) -> int:
        return self.streams.share_out(memory, size, wanted)

    def create(self, name: str, size: int) -> None:
        self.sizes[name] = size
        if not size:
            self.write(name, 0, [])

    def write(self, name: str, offset: int, parts: Sequence[Bytes]) -> None:
        self.streams.write(name, self.sizes[name], offset, parts)

    def _send(self, name: str, size: int, pieces: Iterator[Bytes], in_flight: int) -> str:
        return self._put(self.claim.files + name, size, (piece.data for piece in pieces), in_flight)

    def _put(self, name: str, size: int, pieces: Iterable[Any], in_flight: int) -> str:
        def while_claimed() -> Iterator[Any]:
            yield from pieces
            aside(self._check_claim)  # or else this would overwrite a file of the run that took over

        with explained(f"{self.url}/{name}"):
            result = self.client.put(
                self.prefix + name,
                while_claimed(),
                attributes={_RUN: self.claim.run},
                use_multipart=size > part_size(size),
                chunk_size=part_size(size),
                max_concurrency=in_flight,
            )
        return result["e_tag"] or ""

    def note(self, name: str, data: bytes) -> None:
        self._put(self.claim.journal + name, len(data), [data], 1)

    def versions(self) -> dict[str, str]:
        return self.streams.versions.copy()

    def flush(self) -> None:
        self.streams.flush()

    # Ending

    def commit(self, versions: Mapping[str, str], last: Sequence[str]) -> None:
        self._check_claim()
        there = dict(claims.below(self.claim.files, self.keys.list()))
        odd = [name for name in versions if name not in there or not same_etag(there[name]["e_tag"], versions[name])]
        if odd := odd or [name for name, meta in there.items() if name not in versions and meta["size"]]:
            raise LayoutError(f"{self.url}/{odd[0]} was changed during this run, perhaps by another")
        if self.claim.state is State.WRITING:
            self._release()
            return
        try:
            self.check()
        except LayoutError as error:
            raise LayoutError(f"the output was changed during this run, perhaps by another: {error}") from None
        self._set_claim(self.claim._replace(state=State.REPLACED, last=tuple(last)), self.held)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Programs that know no claims see too few files meanwhile, but never old ones beside new ones."""
        found = self.keys.list()
        new = dict(claims.below(self.claim.files, found))
        finished = max(meta["last_modified"] for meta in new.values())  # what has come since is someone else's
        old = [name for name, meta in claims.below("", found) if name in new or meta["last_modified"] <= finished]
        self._check_claim()
        self.keys.delete(name for name in self.claim.last if name in old)
        self.keys.delete(name for name in old if name not in self.claim.last)
        others = [name for name in new if name not in self.claim.last]
        concurrently(lambda name: self._copy(new[name], name), (n for n in others if new[n]["size"] <= MOST_COPIED))
        for name in chain((name for name in others if new[name]["size"] > MOST_COPIED), self.claim.last):
            self._copy(new[name], name)
        self._release()

    def _copy(self, source: "ObjectMeta", name: str) -> None:
        with explained(f"{self.url}/{name}"):
            if source["size"] <= MOST_COPIED:
                self._check_claim()
                retried(f"{self.url}/{name}", lambda: self.client.copy(source["path"], self.prefix + name))
                return
            key, size = source["path"], source["size"]
            step = 8 * PIECE
            reads = (partial(self.client.get_range, key, start=at, length=step) for at in range(0, size, step))
            self._put(name, size, map(aside, reads), self.streams.in_flight)

    def _discard(self) -> None:
        """The files of the claim's run, and no others that someone has put beside them."""

        def is_own(name: str) -> bool:
            with contextlib.suppress(FileNotFoundError), explained(f"{self.url}/{name}"):
                answer = self.client.get(self.prefix + name, options={"head": True})
                return answer.attributes.get(_RUN) == self.claim.run
            return False

        if self.claim.state is State.WRITING:
            names = [name for name, _ in claims.below("", self.keys.list())]
            own = [name for name, owned in zip(names, concurrently(is_own, names), strict=True) if owned]
            self._check_claim()
            self.keys.delete(own)
        self._release()

    def close(self, *, keep: bool) -> None:
        """If the store fails here too, what is left stays hidden, and the next run removes it."""
        self.streams.close()
        if self.held is not None and not keep and self.claim.state is not State.REPLACED:
            with contextlib.suppress(OSError, LayoutError):
                self._discard()
