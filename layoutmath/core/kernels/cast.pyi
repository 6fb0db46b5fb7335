from typing import Any

from numpy.typing import NDArray

TARGETS: tuple[str, ...]

def cast(dst: NDArray[Any], src: NDArray[Any]) -> int: ...
def _use_variant(variant: int) -> bool: ...
