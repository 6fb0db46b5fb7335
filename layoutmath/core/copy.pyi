from typing import Any

import numpy as np
from numpy.typing import NDArray

def copy_table(
    dst: NDArray[Any], src: NDArray[Any], table: NDArray[np.int64], *, threads: int | None = None
) -> None: ...
def get_threads() -> int: ...
def set_threads(threads: int | None) -> None: ...
