from typing_extensions import disjoint_base

from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.mesh import Mesh

@disjoint_base
class CompiledLayout:
    @property
    def mesh(self) -> Mesh:
        """The ranks that hold the tensor."""
    @property
    def dims(self) -> tuple[tuple[Cut | Interleave, ...], ...]: ...
    @property
    def flat(self) -> Cut | None: ...
    @property
    def copy_axes(self) -> tuple[str, ...]: ...
