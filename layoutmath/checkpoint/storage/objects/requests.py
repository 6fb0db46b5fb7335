"""How requests are retried, and what their failures are called."""

import errno
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from obstore import exceptions

from layoutmath.checkpoint.storage.base import Given, Result

if TYPE_CHECKING:
    from obstore.store import RetryConfig

RETRIES: "RetryConfig" = {"max_retries": 10}  # with exponential backoff, for 3 minutes at most
_CUT_RETRIES = 3
CONCURRENCY = 16  # requests of one process

_STATUS = re.compile(r"status code: ([0-9]{3})( [A-Za-z' -]*[A-Za-z])?")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")
_DENIED = "check the credentials and the region in the environment"
_NO_ANSWERS = {
    "TimedOut|Timeout": (errno.ETIMEDOUT, "the request timed out"),
    "ConnectionRefused": (errno.ECONNREFUSED, "the connection was refused; check the endpoint"),
    "dns error": (errno.EHOSTUNREACH, "its host was not found; check the endpoint"),
    "[Cc]ertificate": (errno.EPROTO, "its certificate was not accepted"),
    "Reset|BrokenPipe|Incomplete|UnexpectedEof|Interrupted": (errno.ECONNRESET, "the connection was cut"),
}
_CREDENTIALS = re.compile(r"/latest/api/token|/computeMetadata/|/metadata/identity/|[Cc]redential|TokenRequest")


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turn obstore's errors into an `OSError` of one line.

    Their text is never passed on: it has the request's URL and the server's answer, and either may hold a credential.
    """
    try:
        yield
    except (exceptions.BaseError, OSError) as error:
        if isinstance(error, OSError) and error.filename:  # explained already
            raise
        raise OSError(*_cause(error), url) from None


def _cause(error: Exception) -> tuple[int, str]:
    text = str(error)
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return errno.EEXIST, "another writer was there first"
    if status := _STATUS.search(text):
        answer = f"the store answered {status[1]}{status[2] or ''}"
        answer += f" ({code[1]})" if (code := _CODE.search(text)) else ""
        if status[1] in ("401", "403"):
            return errno.EACCES, f"{answer}; {_DENIED}"
        return errno.ENOENT if status[1] == "404" else errno.EIO, answer
    if _CREDENTIALS.search(text):
        return errno.EACCES, "no credentials were found; put them in the environment"
    if "BareRedirect" in text:
        return errno.EIO, "the bucket is in another region; set AWS_REGION"
    if "MissingAccount" in text:
        return errno.EINVAL, "no storage account is given; set AZURE_STORAGE_ACCOUNT_NAME"
    found = (cause for pattern, cause in _NO_ANSWERS.items() if re.search(pattern, text))
    return next(found, (errno.EIO, f"the request failed ({type(error).__name__}); check the store's settings"))


def retried(url: str, request: Callable[[], Result]) -> Result:
    """For what may be done twice. obstore tries again until an answer begins, but not if a listing is then cut off."""
    for _ in range(_CUT_RETRIES):
        with suppress(ConnectionResetError), explained(url):
            return request()
    with explained(url):
        return request()


def concurrently(function: Callable[[Given], Result], arguments: Iterable[Given]) -> list[Result]:
    """Always on other threads. They are plain ones, since a pool takes no work from a save that outlives `main`."""
    tasks = deque(enumerate(arguments))
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    lock = threading.Lock()

    def serve() -> None:
        try:
            while not failures:
                with lock:
                    if not tasks:
                        return
                    number, argument = tasks.popleft()
                results[number] = function(argument)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=serve) for _ in range(min(len(tasks), CONCURRENCY))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(results))]


def aside(request: Callable[[], Result]) -> Result:
    """On another thread, since obstore cannot be called by an iterator that it is reading."""
    return concurrently(lambda _: request(), [None])[0]
