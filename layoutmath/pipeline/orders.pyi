from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK: np.dtype[np.void]
KINDS: str
NAMES: tuple[str, ...]
FIXED_CHUNKS: dict[str, int]
MAX_BLOCKS: int
MAX_COUNT: int

class BlockTable(NamedTuple):
    blocks: NDArray[np.void]
    offsets: NDArray[np.int64]
    placement: tuple[int, ...]
    micro_batches: int
    slices: int
    forward_only: bool

class Recipe(NamedTuple):
    name: str
    stages: int
    micro_batches: int
    chunks: int
    slices: int

def read_recipe(name: str, stages: int, micro_batches: int, chunks: int | None, slices: int) -> Recipe: ...
def build(recipe: Recipe) -> tuple[BlockTable, NDArray[np.int64]]: ...
def placement_of(recipe: Recipe) -> tuple[int, ...]: ...
