"""A whole model's plan as one exchange."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, final

import numpy as np

from layoutmath.core.arrays import like
from layoutmath.core.overlaps import BrokenTieError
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

    `move(shards, out=None, async_op=False)` takes this rank's shards under `src` by name, and returns those under
    `dst`: new arrays, or the dict `out` with its arrays filled. `plan` is the `ModelPlan`.

    >>> import numpy as np, layoutmath as lm
    >>> from layoutmath.mpi import Communicator
    >>> whole = lm.Layout(lm.Mesh({}))
    >>> move = Communicator().prepare_model({"bias": (2,)}, "float64", whole, whole)
    >>> move.dst_shapes, move({"bias": np.ones(2)}, out={"bias": np.empty(2)})
    ({'bias': (2,)}, {'bias': array([1., 1.])})
    """

    def __init__(self, group: MpiGroup, spec: ModelSpec, template: Any) -> None:
        super().__init__(group, spec, Call(MODEL_CALL, spec.fields()), resharding.plan_nodes(group.engine))
        table = spec.table
        tensors = [
            resharding.PlannedTensor(self.plan[name], table.kinds[kind].dtype, f"shards[{name!r}]", f"out[{name!r}]")
            for name, kind in zip(table.names, table.kind_of, strict=True)
        ]
        self._exchange = resharding.build(group.engine, self._call, tensors, spec.staging_bytes)
        self._template = template

    def __call__(
        self, shards: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, async_op: bool = False
    ) -> Any:
        if async_op:
            return self._group.submit(self._run, shards, out)
        return self._run(shards, out)

    def _transfer(self, sources: dict[int, Any], targets: dict[int, Any] | None) -> dict[int, Any]:
        return run_by_tensor(self._exchange, sources, targets, self._outputs, self._template)


def prepare(group: MpiGroup, shapes: Any, dtypes: Any, src: Any, dst: Any, axes: Any, staging: Any) -> ModelReshard:
    with group.checking("prepare_model"):
        spec = read_model(group, shapes, dtypes, src, dst, axes, staging)
        move = ModelReshard(group, spec, resharding.result_template(dtypes))
    group.check(move._call._replace(name="prepare_model"))
    return move


def run_by_tensor(
    exchange: Exchange, sources: dict[int, Any], targets: dict[int, Any] | None, outputs: Sequence[Shard], template: Any
) -> dict[int, Any]:
    """Run an exchange that has an input and an output for each tensor of a model, and return this rank's `outputs`."""
    engine, tensors = exchange.engine, range(len(exchange.inputs))
    with engine.checking(exchange.call.name):
        written = _allocate(outputs) if targets is None else targets
    try:
        results = exchange.run([sources.get(tensor) for tensor in tensors], [written.get(tensor) for tensor in tensors])
    except BrokenTieError as error:
        engine.refuse(exchange.call.name, error)
    engine.check(_FINISHED)
    if targets is not None:
        return targets
    template = next(iter(sources.values()), template)
    return {shard.tensor: like(results[shard.tensor], template) for shard in outputs}


def _allocate(shards: Sequence[Shard]) -> dict[int, Any]:
    """New arrays by tensor, but for those that the exchange may as well make.

    Page faults cost more than the move. Arrays of a few megabytes get few huge pages each, so they share blocks.
    """
    arrays = {}
    sizes = [(shard, -(-prod(shard.shape) * shard.dtype.itemsize // 64) * 64) for shard in shards]
    sharing = [(shard, size) for shard, size in sizes if SHARING[0] <= size < SHARING[1]]
    left = sum(size for _, size in sharing)
    block, used = np.empty(0, np.uint8), 0
    for shard, size in sharing:
        if used + size > len(block):
            block, used = np.empty(min(left, BLOCK), np.uint8), 0
        arrays[shard.tensor] = np.ndarray(shard.shape, shard.dtype, block, used)
        used, left = used + size, left - size
    return arrays
