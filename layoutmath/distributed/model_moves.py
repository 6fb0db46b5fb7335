"""A whole model's move, up to the point where bytes travel: what the ranks agree on, and each call's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layoutmath.distributed.calls import Call
from layoutmath.distributed.dtensors import is_elsewhere, local_shard
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError
from layoutmath.models.plans import ModelPlan, Shard
from layoutmath.models.tables import Kind, Table, naming, read_table, some

STAGING_BYTES = 16 << 20  # the default of every `prepare_model`
LEAST_STAGING = 4096  # bytes
MODEL_CALL = "a model's reshard"


class ModelSpec(NamedTuple):
    """The arguments of `prepare_model`, as they were understood."""

    table: Table
    staging_bytes: int

    def fields(self) -> tuple[tuple[str, Any], ...]:
        return *table_fields(self.table), ("staging_bytes", self.staging_bytes)


def read_model(group: Group, shapes: Any, dtypes: Any, src: Any, dst: Any, axes: Any, staging_bytes: Any) -> ModelSpec:
    table = read_table(shapes, dtypes, {"src": src, "dst": dst}, axes)
    check_meshes(group, table, ("src", "dst"))
    return ModelSpec(table, read_staging(staging_bytes))


class ModelMove(ABC):
    """One rank's part in a model's move. Making one does not communicate. A subclass carries the bytes."""

    def __init__(self, group: Group, spec: ModelSpec, call: Call, nodes: Sequence[int] | None = None) -> None:
        self.plan = ModelPlan(spec.table, nodes)
        self._group, self._spec, self._call, self._rank = group, spec, call, group.ranks[group.rank]
        self._inputs = self.plan._shards(self._rank, receiving=False)
        self._outputs = self.plan._shards(self._rank, receiving=True)

    @property
    def src_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the shards that this rank passes."""
        return {shard.name: shard.shape for shard in self._inputs}

    @property
    def dst_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the shards that this rank gets."""
        return {shard.name: shard.shape for shard in self._outputs}

    @abstractmethod
    def _transfer(self, sources: dict[int, Any], targets: dict[int, Any] | None) -> dict[int, Any]:
        """Check and move the arrays, which are given by tensor, on all ranks together. Without `targets`, make them."""

    def _run(self, shards: Any, out: Any) -> Any:
        with self._group.checking(self._call.name):
            sources = self._local_shards(shards, "shards", writing=False)
            targets = None if out is None else self._local_shards(out, "out", writing=True)
        results = self._transfer(sources, targets)
        return {shard.name: results[shard.tensor] for shard in self._outputs} if out is None else out

    def _local_shards(self, arrays: Any, argument: str, *, writing: bool) -> dict[int, Any]:
        shards = self._outputs if writing else self._inputs
        values = pick(arrays, shards, self.plan.names, argument)
        for shard in shards:
            plan = self.plan[shard.name]
            layout, shape = (plan.dst, plan.dst_shape) if writing else (plan.src, plan.shape)
            name = f"{argument}[{shard.name!r}]"
            values[shard.tensor] = local_shard(values[shard.tensor], layout, shape, self._rank, name)
        return values


def pick(arrays: Any, shards: Sequence[Shard], names: Sequence[str], argument: str) -> dict[int, Any]:
    """The value for each of a rank's `shards`, by tensor, from a dict that has those names and no others."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"{argument} must map names to this rank's shards, not {type(arrays).__name__}")
    values = {shard.tensor: arrays.get(shard.name) for shard in shards}
    if missing := [shard.name for shard in shards if values[shard.tensor] is None]:
        raise LayoutError(f"{argument} lacks {some(missing)}; give every shard of this rank, empty ones too")
    if len(arrays) > len(shards):
        given = {name for name, value in arrays.items() if value is not None and not is_elsewhere(value)}
        given -= {shard.name for shard in shards}
        if unknown := given - set(names):
            raise LayoutError(f"{argument} has {some(unknown)}, which shapes lacks; correct or remove them")
        if given:
            raise LayoutError(f"{argument} has {some(given)}, whose mesh this rank is not in; leave them out")
    return values


def read_staging(staging_bytes: Any) -> int:
    if isinstance(staging_bytes, bool) or not isinstance(staging_bytes, int | np.integer):
        raise TypeError(f"staging_bytes must be an integer, not {type(staging_bytes).__name__} {staging_bytes!r:.80}")
    if staging_bytes < LEAST_STAGING:
        raise LayoutError(f"staging_bytes is {staging_bytes}, but must be at least {LEAST_STAGING}")
    return int(staging_bytes)


def check_meshes(group: Group, table: Table, arguments: Sequence[str]) -> None:
    for name, kind in zip(table.examples, table.kinds, strict=True):
        with naming(name):
            for argument, layout in zip(arguments, kind.layouts, strict=True):
                group.check_layout(layout, argument)


@dataclass(frozen=True)
class _KindField:
    """A kind of tensor in a `Call`. It is digested once, and printed only when ranks disagree."""

    kind: Kind
    _digest: int

    def __str__(self) -> str:
        return str(self.kind)


def table_fields(table: Table) -> tuple[tuple[str, Any], ...]:
    """What the ranks must agree on."""
    kinds = [_KindField(kind, kind.digest()) for kind in table.kinds]
    tensors = ((f"tensor {name!r}", kinds[kind]) for name, kind in zip(table.names, table.kind_of, strict=True))
    return (("the list of names", table.names), *tensors)
