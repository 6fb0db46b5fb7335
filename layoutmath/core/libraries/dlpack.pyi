from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def is_on_cpu(value: object) -> bool: ...
def view(value: object, name: str, *, on_cpu: bool = False) -> NDArray[Any]: ...
def array_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    writable: bool,
    owner: object,
) -> NDArray[Any]: ...
