"""The object by which a run hides what it writes into a folder of a bucket. Changing it is the one atomic step.

    WRITING      The folder was empty. The files go to their places, and count as absent until the claim is deleted.
    REPLACING    The folder has a checkpoint, which stays valid. The files go to a hidden folder of the run.
    REPLACED     The hidden files are the checkpoint. They are copied to their places, and then the claim is deleted.

A claim is only ever written on the condition that it is as it was read, so of two runs one fails.
"""

import enum
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from layoutmath.checkpoint.storage.objects.keys import Keys
from layoutmath.errors import LayoutError

HIDDEN = ".layoutmath-run"
NAME = f"{HIDDEN}/claim.json"
VERSION = 1

File = TypeVar("File")


class State(str, enum.Enum):
    WRITING = "writing"
    REPLACING = "replacing"
    REPLACED = "replaced"


class Claim(NamedTuple):
    state: State
    run: str  # stays the same when it is resumed
    owner: str  # does not
    last: tuple[str, ...] = ()  # the files that tell other programs that the checkpoint is whole

    @property
    def files(self) -> str:
        """Where the run's files are, as a prefix of their names in the folder."""
        return "" if self.state is State.WRITING else f"{HIDDEN}/{self.run}/files/"

    @property
    def journal(self) -> str:
        return f"{HIDDEN}/{self.run}/journal/"

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @staticmethod
    def decode(data: bytes, url: str) -> "Claim":
        try:
            fields = json.loads(data)
            if fields["version"] != VERSION:
                raise LayoutError(f"{url} is of another version of layoutmath, which is writing here; use that one")
            return Claim(State(fields["state"]), str(fields["run"]), str(fields["owner"]), tuple(fields["last"]))
        except LayoutError:
            raise
        except (ValueError, KeyError, TypeError):
            raise LayoutError(f"{url} is damaged, so the files beside it may be half an output; delete them") from None


class StoredClaim(NamedTuple):
    claim: Claim
    etag: str | None
    generation: str | None  # by which Google Cloud tells versions

    @property
    def condition(self) -> dict[str, str]:
        """For a write that is to replace this very one."""
        return {name: value for name, value in (("e_tag", self.etag), ("version", self.generation)) if value}


def read(folder: Keys) -> StoredClaim | None:
    try:
        data, meta = folder.get(NAME)
    except FileNotFoundError:
        return None
    return StoredClaim(Claim.decode(data, f"{folder.url}/{NAME}"), meta["e_tag"], meta["version"])


def below(prefix: str, files: Mapping[str, File]) -> Iterator[tuple[str, File]]:
    """The files that have this prefix, without it, and without what is hidden there."""
    inside = ((name.removeprefix(prefix), file) for name, file in files.items() if name.startswith(prefix))
    return ((name, file) for name, file in inside if HIDDEN not in name.split("/"))


def visible(files: Mapping[str, File], claims: Mapping[str, Claim]) -> dict[str, File]:
    """What a reader is to see of these files, given the claims on folders among them, by the prefix of each."""
    replaced = tuple(prefix for prefix, claim in claims.items() if claim.state is not State.REPLACING)
    seen = {name: file for name, file in below("", files) if not name.startswith(replaced)}
    for prefix, claim in claims.items():
        if claim.state is State.REPLACED:
            seen |= {prefix + name: file for name, file in below(prefix + claim.files, files)}
    return seen
