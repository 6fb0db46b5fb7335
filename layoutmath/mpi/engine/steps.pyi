from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

SCRATCH: int
STEP_STAGING: int
IN_FLIGHT: int

class Topology:
    size: int
    nodes: list[tuple[int, ...]]
    node_of: tuple[int, ...]
    lanes: int
    def __init__(self, labels: Sequence[Hashable]) -> None: ...

@final
class Spec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    wire_dtype: np.dtype[Any] | None
    size: int
    def __new__(
        cls, name: str, shape: Sequence[int], dtype: np.dtype[Any], wire_dtype: np.dtype[Any] | None = None
    ) -> Spec: ...
    @property
    def nbytes(self) -> int: ...
    def named(self, name: str) -> Spec: ...

@final
class Absent:
    error: str
    def __new__(cls, error: str) -> Absent: ...

@final
class Region:
    buffer: int
    start: int
    size: int
    itemsize: int
    boxes: NDArray[np.int64] | None
    def __new__(
        cls, buffer: int, start: int, size: int, itemsize: int, boxes: NDArray[np.int64] | None = None
    ) -> Region: ...

class Reducer(NamedTuple):
    dtype: np.dtype[Any]
    op: str
    divisor: int
    stage: str = "whole"

@final
class Send:
    peer: int
    regions: Sequence[Region]
    def __new__(cls, peer: int, regions: Sequence[Region]) -> Send: ...

@final
class Receive:
    peers: Sequence[int]
    regions: Sequence[Region]
    own: Sequence[Region]
    reducer: Reducer | None
    stays: bool
    def __new__(
        cls,
        peers: Sequence[int],
        regions: Sequence[Region],
        own: Sequence[Region] = (),
        reducer: Reducer | None = None,
        stays: bool = False,
    ) -> Receive: ...

@final
class Step:
    sends: Sequence[Send]
    receives: Sequence[Receive]
    fan_in: int
    lockstep: bool
    def __new__(
        cls, sends: Sequence[Send], receives: Sequence[Receive], fan_in: int = 1, lockstep: bool = False
    ) -> Step: ...

class Vector:
    regions: list[Region]
    size: int
    def __init__(self, regions: Iterable[Region]) -> None: ...
    def cut(self, start: int, stop: int) -> list[Region]: ...

def whole(buffer: int, spec: Spec) -> Region: ...
def slab(buffer: int, spec: Spec, axis: int, start: int, length: int) -> Region: ...
def direct(rank: int, sends: dict[int, Any], receives: dict[int, Any]) -> Step: ...
def count_bytes(regions: Iterable[Region]) -> int: ...
def message_size(step: Step, limit: int, staging: int) -> int: ...
def split_step(step: Step, rank: int, size: int, cost: Callable[[int, int], int], staging: int) -> list[Step]: ...
