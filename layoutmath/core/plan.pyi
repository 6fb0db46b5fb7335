from collections.abc import Mapping, Sequence
from typing import Any, final

from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.core.transfers import Transfers

@final
class Plan:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dst_shape(self) -> tuple[int, ...]: ...
    @property
    def src(self) -> Layout: ...
    @property
    def dst(self) -> Layout: ...
    @property
    def terms(self) -> int: ...
    @property
    def moved(self) -> int: ...
    def receives(self, rank: int) -> Transfers: ...
    def sends(self, rank: int) -> Transfers: ...
    def apply(self, shards: Mapping[int, NDArray[Any]]) -> dict[int, NDArray[Any]]: ...

def plan(
    shape: Sequence[int],
    src: Layout,
    dst: Layout,
    *,
    axes: Sequence[int] | None = None,
    rotate: int = 0,
    over: str | Sequence[str] = (),
    nodes: Sequence[int] | None = None,
) -> Plan: ...
