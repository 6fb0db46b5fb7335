"""What a writer hands the executor."""

from typing import NamedTuple

from layoutmath.checkpoint.dtypes import Dtype
from layoutmath.checkpoint.stored import Extent, Shape

Entries = dict[str, tuple[Dtype, Shape]]


class Frame(NamedTuple):
    """A file without its tensors: its size, the `literals` around them by offset, and the room left for each."""

    size: int
    literals: list[tuple[int, bytes]]
    slots: dict[str, tuple[Extent, ...]]
