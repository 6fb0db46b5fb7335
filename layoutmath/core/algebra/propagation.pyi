from collections.abc import Sequence
from typing import Any

from layoutmath.core.layout import Layout
from layoutmath.core.values import Propagation

def propagate(
    equation: str,
    shapes: Sequence[Sequence[int]],
    layouts: Sequence[Layout],
    *,
    dtypes: Sequence[Any] | None = None,
    linear: bool = True,
) -> Propagation: ...
