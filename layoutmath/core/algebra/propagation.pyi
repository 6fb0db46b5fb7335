from collections.abc import Sequence
from typing import Any, final

from layoutmath.core.algebra.choices import Einsum
from layoutmath.core.layout import Layout
from layoutmath.core.values import Propagation

@final
class Search(Einsum): ...

def propagate(
    equation: str,
    shapes: Sequence[Sequence[int]],
    layouts: Sequence[Layout],
    *,
    dtypes: Sequence[Any] | None = None,
    linear: bool = True,
) -> Propagation: ...
