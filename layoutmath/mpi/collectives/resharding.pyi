from collections.abc import Sequence
from typing import Any, final

import numpy as np

from layoutmath.core.plan import Plan
from layoutmath.distributed.calls import Call
from layoutmath.mpi.engine.exchange import Engine, Exchange

STEP_STAGING: int

@final
class PlannedTensor:
    def __new__(
        cls,
        plan: Plan,
        dtype: np.dtype[Any],
        local: str = "local",
        out: str = "out",
        dst_dtype: np.dtype[Any] | None = None,
    ) -> PlannedTensor: ...

@final
class Streams: ...

@final
class Resharder: ...

def plan_nodes(engine: Engine) -> tuple[int, ...] | None: ...
def build(
    engine: Engine, call: Call, tensors: Sequence[PlannedTensor], staging: int = ..., digest: int | None = None
) -> Exchange: ...
