"""A model on the Hugging Face hub, `hf://org/model` or `hf://org/model@revision`. It is only read."""

import errno
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers
from obstore.store import HTTPStore

from layoutmath.checkpoint.storage.base import Entry, Location
from layoutmath.checkpoint.storage.objects import requests
from layoutmath.checkpoint.storage.objects.reading import FOLDER, ListedStore, Version
from layoutmath.errors import LayoutError

_TIMEOUT = 30  # seconds


class Hub(ListedStore):
    """All its files are those of one commit. The endpoint and the token are huggingface_hub's."""

    def __init__(self, root: Path) -> None:
        if len(root.parts) < 3:
            raise LayoutError(f"{self.show(root)} names no model; write hf://org/model")
        model, _, revision = "/".join(root.parts[1:]).partition("@")
        api = huggingface_hub.HfApi()
        info = _look_up(api, model, unquote(revision) or None, self.show(root))
        headers = {name: value for name, value in build_hf_headers().items() if name.lower() == "authorization"}
        options: Any = {"default_headers": headers, "allow_http": api.endpoint.startswith("http://")}
        base = f"{api.endpoint}/{info.id}/resolve/{info.sha}"
        super().__init__(root, HTTPStore.from_url(base, client_options=options, retry_config=requests.RETRIES))
        versions = [Version(file.rfilename, file.size) for file in info.siblings]
        self._add_tree(root, ((version.key, version.entry(info.sha)) for version in versions))

    def refresh(self) -> None:
        """A commit does not change."""

    def entry(self, path: Path) -> Entry | None:
        return FOLDER if path == self.root else self._folders.get(path.parent, {}).get(path.name)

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


def _look_up(api: huggingface_hub.HfApi, model: str, revision: str | None, url: str) -> Any:
    """The client's own messages have many lines, and quote the request."""
    try:
        return api.model_info(model, revision=revision, files_metadata=True, timeout=_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise LayoutError(f"{url}: the model has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LayoutError(f"{url}: there is no such model; if it is private or gated, set HF_TOKEN") from None
    except errors.HfHubHTTPError as error:
        raise OSError(errno.EIO, f"the hub answered {error.response.status_code}", url) from None
    except Exception as error:  # of whichever HTTP library this release of the client uses
        raise OSError(errno.EIO, f"the hub was not reached ({type(error).__name__})", url) from None
