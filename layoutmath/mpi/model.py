"""A whole model's plan as one exchange."""

import sys
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, final

import numpy as np

from layoutmath.core.arrays import like
from layoutmath.core.overlaps import BrokenTieError
from layoutmath.models.plans import ModelPlan, RankPart, Shard, pick, read_staging
from layoutmath.models.tables import Kind, Table, naming, read_table
from layoutmath.mpi import resharding
from layoutmath.mpi.calls import Call
from layoutmath.mpi.exchange import Engine, Exchange

BLOCK = 64 << 20  # bytes of new results that are allocated together
SHARING = (256 << 10, BLOCK // 4)  # the least and the most bytes of a result that is part of a block

_FINISHED = Call("the end of a model's move")


@final
class ModelReshard(RankPart):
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

    def __init__(self, plan: ModelPlan, exchange: Exchange, model: Any) -> None:
        super().__init__(plan, exchange.engine.rank)
        self._exchange, self._model = exchange, model

    def __call__(
        self, shards: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, async_op: bool = False
    ) -> Any:
        if async_op:
            return self._exchange.engine.submit(self._run, shards, out)
        return self._run(shards, out)

    def _run(self, shards: Any, out: Any) -> Any:
        return run_by_name(self._exchange, self.plan.names, self._inputs, self._outputs, shards, out, self._model)


def prepare(engine: Engine, shapes: Any, dtypes: Any, src: Any, dst: Any, axes: Any, staging: Any) -> ModelReshard:
    with engine.checking("prepare_model"):
        table, staging = read_table(shapes, dtypes, {"src": src, "dst": dst}, axes), read_staging(staging)
        check_meshes(engine, table, ("src", "dst"))
        plan = ModelPlan(table, resharding.plan_nodes(engine))
        call = Call("a model's reshard", (*table_fields(table), ("staging_bytes", staging)))
        moves = [
            resharding.Move(plan[name], table.kinds[kind].dtype, f"shards[{name!r}]", f"out[{name!r}]")
            for name, kind in zip(table.names, table.kind_of, strict=True)
        ]
        move = ModelReshard(plan, resharding.build(engine, call, moves, staging), result_model(dtypes))
    engine.agree(call._replace(name="prepare_model"))
    return move


def run_by_name(
    exchange: Exchange,
    names: Sequence[str],
    inputs: Sequence[Shard],
    outputs: Sequence[Shard],
    shards: Any,
    out: Any,
    model: Any,
) -> Any:
    """Run an exchange that has an input and an output for each name, of which this rank has the listed ones."""

    def by_position(arrays: Any, wanted: Sequence[Shard], argument: str) -> list[Any]:
        values = [None] * len(names)
        for shard, value in zip(wanted, pick(arrays, wanted, names, argument), strict=True):
            values[shard.tensor] = value
        return values

    with exchange.engine.checking(exchange.call.name):
        sources = by_position(shards, inputs, "shards")
        targets = _allocate(outputs, len(names)) if out is None else by_position(out, outputs, "out")
    try:
        results = exchange.run(sources, targets)
    except BrokenTieError as error:
        exchange.engine.refuse(exchange.call.name, error)
    exchange.engine.agree(_FINISHED)
    if out is not None:
        return out
    model = sources[inputs[0].tensor] if inputs else model
    return {shard.name: like(results[shard.tensor], model) for shard in outputs}


def _allocate(shards: Sequence[Shard], count: int) -> list[Any]:
    """New arrays by tensor, or None where the exchange's own will do.

    Page faults cost more than the move. Arrays of a few megabytes get few huge pages each, so they share blocks.
    """
    arrays: list[Any] = [None] * count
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


def check_meshes(engine: Engine, table: Table, arguments: Sequence[str]) -> None:
    for name, kind in zip(table.examples, table.kinds, strict=True):
        with naming(name):
            for argument, layout in zip(arguments, kind.layouts, strict=True):
                resharding.check_layout(engine, layout, argument)


def result_model(dtypes: Any) -> Any:
    """What results are like on a rank that has no input to go by: tensors, if the dtypes are torch's."""
    torch = sys.modules.get("torch")
    first = next(iter(dtypes.values()), None) if isinstance(dtypes, Mapping) else dtypes
    return torch.empty(0) if torch is not None and isinstance(first, torch.dtype) else None


class _Field(NamedTuple):
    """A kind of tensor in a `Call`, which is printed only when ranks disagree."""

    kind: Kind
    digest: int

    @property
    def _digest(self) -> int:
        return self.digest

    def __str__(self) -> str:
        return str(self.kind)


def table_fields(table: Table) -> tuple[tuple[str, Any], ...]:
    """What the ranks must agree on."""
    kinds = [_Field(kind, kind.digest()) for kind in table.kinds]
    tensors = ((f"tensor {name!r}", kinds[kind]) for name, kind in zip(table.names, table.kind_of, strict=True))
    return (("the list of names", table.names), *tensors)
