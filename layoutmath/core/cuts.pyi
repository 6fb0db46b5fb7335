from collections.abc import Sequence
from typing import Any, final

@final
class Cut:
    def __new__(
        cls,
        axis: str | Sequence[str],
        *,
        uneven: str | None = None,
        unit: int | None = None,
        sizes: Sequence[int] | None = None,
        parts: int | Sequence[int] | None = None,
        cyclic: int | None = None,
        ways: int | None = None,
        zigzag: bool = False,
        halo: int | Sequence[int] | None = None,
        periodic: bool = False,
    ) -> Cut: ...
    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the mesh axes that it divides among, the slowest first."""
    @property
    def uneven(self) -> str | None: ...
    @property
    def unit(self) -> int | None: ...
    @property
    def sizes(self) -> tuple[int, ...] | None: ...
    @property
    def parts(self) -> int | tuple[int, ...] | None: ...
    @property
    def cyclic(self) -> int | None: ...
    @property
    def ways(self) -> int | None: ...
    @property
    def zigzag(self) -> bool: ...
    @property
    def halo(self) -> tuple[int, int] | None: ...
    @property
    def periodic(self) -> bool: ...
    @property
    def _options(self) -> dict[str, Any]: ...
    def __hash__(self) -> int: ...

@final
class Interleave:
    def __new__(cls, parts: Sequence[int], groups: int, *, blocks: int = 1) -> Interleave: ...
    @property
    def parts(self) -> tuple[int, ...]:
        """The lengths of the parts whose pieces are interleaved."""
    @property
    def groups(self) -> int: ...
    @property
    def blocks(self) -> int: ...
    def __hash__(self) -> int: ...
