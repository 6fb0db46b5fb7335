"""A whole model's plan as one exchange."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, final

import numpy as np

from layoutmath.core.arrays import deliver, device_of
from layoutmath.core.libraries import device_for_dtype
from layoutmath.core.libraries.base import Device
from layoutmath.core.overlaps import BrokenAliasError
from layoutmath.distributed.calls import Call
from layoutmath.distributed.model_moves import MODEL_CALL, ModelMove, ModelSpec, read_model
from layoutmath.models.plans import Shard
from layoutmath.mpi.collectives import resharding
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.engine.exchange import Exchange

BLOCK = 64 << 20  # bytes of new results that are allocated together
SHARING = (256 << 10, BLOCK // 4)  # the least and the most bytes of a result that is part of a block

_FINISHED = Call("the end of a model's move")


@final
class ModelReshard(ModelMove):
    """The move of a model that `Communicator.prepare_model` has planned. All ranks call it together, again and again.

    `move(shards, out=None, names=None, async_op=False)` takes this rank's shards under `src` by name, as arrays or
    DTensors, and returns those under `dst`: new arrays, or the dict `out` with its arrays filled. With `names`, only
    those tensors move. `plan` is the `ModelPlan`.

    >>> import numpy as np, layoutmath as lm
    >>> from layoutmath.mpi import Communicator
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> move = Communicator().prepare_model({"bias": (2,)}, "float64", whole, whole)
    >>> move.dst_shapes, move({"bias": np.ones(2)}, out={"bias": np.empty(2)})
    ({'bias': (2,)}, {'bias': array([1., 1.])})
    """

    _group: MpiGroup

    def __init__(self, group: MpiGroup, spec: ModelSpec, device: Device | None) -> None:
        super().__init__(group, spec, Call(MODEL_CALL, spec.fields()), resharding.plan_nodes(group.engine))
        tensors = [
            resharding.PlannedTensor(self.plan[name], dtype, f"shards[{name!r}]", f"out[{name!r}]", dst_dtype=dst_dtype)
            for name, dtype, dst_dtype in zip(self.plan.names, spec.src_dtypes(), spec.dst_dtypes, strict=True)
        ]
        self._exchange = resharding.build(group.engine, self._call, tensors, spec.staging_bytes)
        self._device = device

    def _with_spec(self, spec: ModelSpec) -> "ModelReshard":
        return ModelReshard(self._group, spec, self._device)

    def _transfer(self, shards: list[Any], out: list[Any] | None) -> list[Any]:
        return run_by_tensor(self._exchange, shards, out, self._inputs, self._outputs, self._device)


def prepare(
    group: MpiGroup, shapes: Any, dtypes: Any, src: Any, dst: Any, axes: Any, staging: Any, dst_dtypes: Any
) -> ModelReshard:
    with group.checking("prepare_model"):
        spec = read_model(group, shapes, dtypes, src, dst, axes, staging, dst_dtypes)
        move = ModelReshard(group, spec, device_for_dtypes(dtypes) or device_for_dtypes(dst_dtypes))
    group.check(move._call._replace(name="prepare_model"))
    return move


def device_for_dtypes(dtypes: Any) -> Device | None:
    return device_for_dtype(next(iter(dtypes.values()), None) if isinstance(dtypes, Mapping) else dtypes)


def run_by_tensor(
    exchange: Exchange,
    sources: list[Any],
    targets: list[Any] | None,
    inputs: Sequence[Shard],
    outputs: Sequence[Shard],
    device: Device | None,
) -> list[Any]:
    """Run an exchange that has an input and an output for each tensor of a model, and return this rank's `outputs`.

    New ones are like the first of `sources`, or without any are on `device`.
    """
    engine, count, written = exchange.engine, len(exchange.inputs), targets or []
    with engine.checking(exchange.call.name):
        if targets is None:
            device = device_of(sources[0]) if sources else device
            made = _allocate(outputs, device) if device is None or device.on_host else {}
            written = [made.get(shard.tensor, device) for shard in outputs]
    try:
        results = exchange.run(_for_all_tensors(sources, inputs, count), _for_all_tensors(written, outputs, count))
    except BrokenAliasError as error:
        engine.refuse(exchange.call.name, error)
    engine.check(_FINISHED)
    if targets is not None:
        return targets
    return [deliver(results[shard.tensor], device) for shard in outputs]


def _for_all_tensors(values: list[Any], shards: Sequence[Shard], count: int) -> list[Any]:
    """With None for the tensors of which this rank has no shard. `shards` are in the order of their tensors."""
    if len(values) == count:
        return values
    spread = [None] * count
    for shard, value in zip(shards, values, strict=True):
        spread[shard.tensor] = value
    return spread


def _allocate(shards: Sequence[Shard], device: Device | None) -> dict[int, Any]:
    """New arrays by tensor, but for those that the exchange may as well make.

    Page faults cost more than the move. Arrays of a few megabytes get few huge pages each, so they share blocks.
    """
    arrays = {}
    sizes = [(shard, -(-prod(shard.shape) * shard.dtype.itemsize // 64) * 64) for shard in shards]
    sharing = [(shard, size) for shard, size in sizes if SHARING[0] <= size < SHARING[1]]
    left = sum(size for _, size in sharing)
    block, used = np.empty(0, np.uint8), 0
    for shard, size in sharing:
        if device is not None:
            device.library.check_dtype(shard.dtype, device)
        if used + size > len(block):
            block, used = np.empty(min(left, BLOCK), np.uint8), 0
        arrays[shard.tensor] = np.ndarray(shard.shape, shard.dtype, block, used)
        used, left = used + size, left - size
    return arrays
