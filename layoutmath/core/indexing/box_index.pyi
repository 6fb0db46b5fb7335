from collections.abc import Mapping, Sequence
from typing import final

@final
class BoxIndex:
    def __new__(cls, shape: Sequence[int], boxes: Mapping[int, Sequence[Sequence[int]]]) -> BoxIndex: ...
