import numpy as np
from numpy.typing import NDArray

BLOCK: np.dtype[np.void]
KINDS: str
NAMES: tuple[str, ...]
FIXED_CHUNKS: dict[str, int]
MAX_BLOCKS: int
MAX_COUNT: int

def build(
    name: str, stages: int, micro_batches: int, chunks: int | None, slices: int
) -> tuple[int, int, NDArray[np.void], NDArray[np.int64], NDArray[np.int64], tuple[int, ...]]: ...
