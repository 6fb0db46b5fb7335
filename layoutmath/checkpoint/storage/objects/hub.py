"""A model on the Hugging Face hub, `hf://org/model` or `hf://org/model@revision`. It is only read."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub import errors
from obstore.store import HTTPStore

from layoutmath.checkpoint.storage.base import Entry, Location
from layoutmath.checkpoint.storage.objects import requests
from layoutmath.checkpoint.storage.objects.reading import FOLDER, ListedStore, Version
from layoutmath.errors import LayoutError

_TIMEOUT = 30  # seconds
_UNKNOWN = -1  # the size of a file in the listing of a mirror, which is asked for when it is needed


class Hub(ListedStore):
    """All its files are those of one commit. The endpoint and the token are huggingface_hub's."""

    def __init__(self, root: Path) -> None:
        if len(root.parts) < 3:
            raise LayoutError(f"{self.show(root)} names no model; write hf://org/model")
        model, _, revision = "/".join(root.parts[1:]).partition("@")
        api = huggingface_hub.HfApi()
        with _asking(self.show(root)):
            info: Any = api.model_info(model, revision=unquote(revision) or None, files_metadata=True, timeout=_TIMEOUT)
        headers = {"Authorization": f"Bearer {token}"} if (token := huggingface_hub.get_token()) else {}
        options: Any = {"default_headers": headers, "allow_http": api.endpoint.startswith("http://")}
        self.base, self.commit = f"{api.endpoint}/{model}/resolve/{info.sha}", info.sha
        super().__init__(root, HTTPStore.from_url(self.base, client_options=options, retry_config=requests.RETRIES))
        versions = [Version(file.rfilename, _UNKNOWN if file.size is None else file.size) for file in info.siblings]
        self._add_tree(root, ((version.key, version.entry(self.commit)) for version in versions))

    def refresh(self) -> None:
        """A commit does not change."""

    def entry(self, path: Path) -> Entry | None:
        siblings = self._folders.get(path.parent, {})
        if path.name in siblings and siblings[path.name].size == _UNKNOWN:
            with _asking(self.show(path)):
                size = huggingface_hub.get_hf_file_metadata(f"{self.base}/{quote(self.key(path))}").size
            if size is None:
                raise OSError(errno.EIO, "the hub does not tell its size", self.show(path))
            siblings[path.name] = Version(self.key(path), size).entry(self.commit)
        return FOLDER if path == self.root else siblings.get(path.name)

    def names(self, folder: Path) -> list[str]:
        return list(self._folders.get(folder, ()))

    def explain_absence(self, path: Path) -> str:
        return f"{self.show(self.root)} has no {self.key(path)}"

    def upload(self, path: Path, mode: int, inputs: Sequence[Location], check: Callable[[], bool]) -> NoReturn:
        raise _read_only(self.show(path))

    def scratch(self, beside: Path) -> NoReturn:
        raise _read_only(self.show(beside))

    def write_whole(self, path: Path, data: bytes, *, overwrite: bool) -> NoReturn:
        raise _read_only(self.show(path))

    def tensorstore_spec(self, folder: Path) -> NoReturn:
        raise LayoutError("tensorstore cannot read hf://; fetch the checkpoint with `hf download`")


def _read_only(url: str) -> LayoutError:
    return LayoutError(f"{url}: the hub is only read; write to a folder, and send that with `hf upload`")


@contextmanager
def _asking(url: str) -> Iterator[None]:
    """The client's own messages have many lines, and quote the request."""
    try:
        yield
    except errors.RevisionNotFoundError:
        raise LayoutError(f"{url}: the model has no such revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LayoutError(f"{url}: there is no such model; if it is private or gated, set HF_TOKEN") from None
    except errors.HfHubHTTPError as error:
        raise OSError(errno.EIO, f"the hub answered {error.response.status_code}", url) from None
    except Exception as error:  # of whichever HTTP library this release of the client uses
        raise OSError(errno.EIO, f"the hub was not reached ({type(error).__name__})", url) from None
