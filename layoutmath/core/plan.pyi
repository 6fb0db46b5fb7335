from collections.abc import Mapping, Sequence
from typing import Any, final

from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.core.transfers import Transfers
from layoutmath.core.values import Collective, Cost

@final
class Plan:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dst_shape(self) -> tuple[int, ...]: ...
    @property
    def src(self) -> Layout:
        """The layout that the tensor has before the move."""
    @property
    def dst(self) -> Layout:
        """The layout that it has afterwards."""
    @property
    def terms(self) -> int | None: ...
    @property
    def reduce(self) -> str | None: ...
    @property
    def _reduced_axes(self) -> tuple[str, ...]: ...
    @property
    def _axes(self) -> tuple[int, ...]: ...
    @property
    def _refreshes_ghosts(self) -> bool: ...
    @property
    def moved(self) -> int: ...
    @property
    def collective(self) -> Collective | None: ...
    def cost(self, dtype: Any) -> Cost: ...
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
