from typing import Any

import numpy as np
from numpy.typing import NDArray

TARGETS: tuple[str, ...]
BFLOAT16_BITS: np.dtype[np.void]

def cast(dst: NDArray[Any], src: NDArray[Any]) -> int: ...
def _use_variant(variant: int) -> bool: ...
