from typing import final

import numpy as np
from numpy.typing import NDArray

from layoutmath.pipeline.orders import BlockTable

@final
class Clock:
    def __new__(
        cls, table: BlockTable, delays: NDArray[np.float64] | None = None, events: NDArray[np.int32] | None = None
    ) -> Clock: ...
    def end_time(self, durations: NDArray[np.float64]) -> float: ...
    def timeline(self, durations: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]: ...
    def peaks(self, activation: NDArray[np.float64]) -> NDArray[np.float64]: ...
