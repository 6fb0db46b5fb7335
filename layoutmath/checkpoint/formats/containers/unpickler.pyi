from collections.abc import Callable
from typing import Any, final

from layoutmath.errors import LayoutError

MAX_DEPTH: int
PERSISTENT_ID: str

class TruncatedPickle(LayoutError): ...

@final
class Global:
    __match_args__ = ("name",)
    def __init__(self, name: str) -> None: ...
    @property
    def name(self) -> str: ...

@final
class Call:
    __match_args__ = ("name", "arguments", "state")
    def __init__(
        self, name: str, arguments: tuple[Any, ...] = (), state: Any = None, *, items: Any = None, new: bool = False
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> tuple[Any, ...]: ...
    @property
    def state(self) -> Any: ...
    @property
    def items(self) -> Any: ...
    @property
    def new(self) -> bool: ...

def unpickle(data: bytes, start: int, builders: dict[str, Callable[..., Any]]) -> tuple[Any, int]: ...
