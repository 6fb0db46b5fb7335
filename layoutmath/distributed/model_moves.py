"""A whole model's move, up to the point where bytes travel: what the ranks agree on, and each call's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_dtype
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.distributed.background import Handle
from layoutmath.distributed.calls import Call
from layoutmath.distributed.dtensors import any_dtensor, is_dtensor, is_elsewhere, local_shard
from layoutmath.distributed.group import Group
from layoutmath.errors import LayoutError
from layoutmath.models.plans import ModelPlan
from layoutmath.models.tables import Kind, Table, naming, read_table, some

STAGING_BYTES = 16 << 20  # the default of every `prepare_model`
LEAST_STAGING = 4096  # bytes
KEPT_SUBSETS = 256  # moves of some of a model's names, such as one for each layer
MODEL_CALL = "a model's reshard"


class ModelSpec(NamedTuple):
    """The arguments of `prepare_model`, as they were understood."""

    table: Table
    dst_dtypes: tuple[np.dtype[Any], ...]  # of each tensor
    staging_bytes: int

    def fields(self) -> tuple[tuple[str, Any], ...]:
        names = {dtype: str(dtype) for dtype in set(self.dst_dtypes)}  # NumPy takes microseconds to print one
        entries = zip(self.table.names, self.src_dtypes(), self.dst_dtypes, strict=True)
        casts = {name: names[dst] for name, src, dst in entries if src != dst}
        return *table_fields(self.table), ("dst_dtypes", str(casts)), ("staging_bytes", self.staging_bytes)

    def src_dtypes(self) -> list[np.dtype[Any]]:
        return [self.table.kinds[kind].dtype for kind in self.table.kind_of]

    def subset(self, names: Collection[str]) -> "ModelSpec":
        table, tensors = self.table, [i for i, name in enumerate(self.table.names) if name in names]
        examples: dict[int, str] = {}  # by the kinds' old numbers
        for tensor in tensors:
            examples.setdefault(table.kind_of[tensor], table.names[tensor])
        numbers = {old: new for new, old in enumerate(examples)}
        smaller = Table(
            names=tuple(table.names[tensor] for tensor in tensors),
            kinds=[table.kinds[old] for old in examples],
            kind_of=[numbers[table.kind_of[tensor]] for tensor in tensors],
            examples=list(examples.values()),
        )
        return ModelSpec(smaller, tuple(self.dst_dtypes[tensor] for tensor in tensors), self.staging_bytes)


def read_model(
    group: Group, shapes: Any, dtypes: Any, src: Any, dst: Any, axes: Any, staging_bytes: Any, dst_dtypes: Any = None
) -> ModelSpec:
    table = read_table(shapes, dtypes, {"src": src, "dst": dst}, axes)
    check_meshes(group, table, ("src", "dst"))
    return ModelSpec(table, _read_dst_dtypes(table, dst_dtypes), read_staging(staging_bytes))


def _read_dst_dtypes(table: Table, given: Any) -> tuple[np.dtype[Any], ...]:
    """A dict casts the tensors that it names. One dtype casts all of 16 bits or more that hold real floats."""
    dtypes = [kind.dtype for kind in table.kinds]
    if not isinstance(given, Mapping):
        if given is not None:
            target = _read_cast_target(given, "dst_dtypes")
            dtypes = [target if dtype.name in TARGETS and dtype.isnative else dtype for dtype in dtypes]
        return tuple(dtypes[kind] for kind in table.kind_of)
    if unknown := set(given) - set(table.names):
        raise LayoutError(f"dst_dtypes has {some(unknown)}, which shapes lacks; correct or remove them")
    targets = []
    for name, kind in zip(table.names, table.kind_of, strict=True):
        source, argument = dtypes[kind], f"dst_dtypes[{name!r}]"
        target = as_dtype(given.get(name, source), argument)
        if target != source:
            _read_cast_target(target, argument)
            if not source.isnative or not (source.name in TARGETS or source.name.startswith("float8_")):
                raise LayoutError(f"{argument} is {target}, but the tensor is {source}, and only real floats are cast")
        targets.append(target)
    return tuple(targets)


def _read_cast_target(value: Any, name: str) -> np.dtype[Any]:
    dtype = as_dtype(value, name)
    if dtype.name not in TARGETS or not dtype.isnative:
        raise LayoutError(f"{name} is {dtype}, but a cast is to one of {', '.join(TARGETS)}")
    return dtype


def wire_dtype(src: np.dtype[Any], dst: np.dtype[Any], reduces: bool) -> np.dtype[Any]:
    """The dtype in which a tensor travels: the smaller one, except that partial values are cast only once reduced."""
    return src if reduces or src.itemsize < dst.itemsize else dst


class ModelMove(ABC):
    """One rank's part in a model's move. Making one does not communicate. A subclass carries the bytes."""

    def __init__(self, group: Group, spec: ModelSpec, call: Call, nodes: Sequence[int] | None = None) -> None:
        self.plan = ModelPlan(spec.table, nodes)
        self._group, self._spec, self._call, self._rank = group, spec, call, group.ranks[group.rank]
        self._inputs = self.plan._shards(self._rank, receiving=False)
        outputs = self.plan._shards(self._rank, receiving=True)
        self._outputs = [shard._replace(dtype=spec.dst_dtypes[shard.tensor]) for shard in outputs]
        self._input_names = [shard.name for shard in self._inputs]
        self._output_names = [shard.name for shard in self._outputs]
        self._subsets: dict[frozenset[str], ModelMove] = {}

    def __call__(
        self,
        shards: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        names: Collection[str] | None = None,
        async_op: bool = False,
    ) -> Any:
        if not async_op:
            return self._run(shards, out, names)
        if isinstance(names, Iterable) and not isinstance(names, str):
            names = list(names)
        return self._submit(shards, out, names)

    @property
    def src_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the shards that this rank passes."""
        return {shard.name: shard.shape for shard in self._inputs}

    @property
    def dst_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the shards that this rank gets."""
        return {shard.name: shard.shape for shard in self._outputs}

    @abstractmethod
    def _transfer(self, shards: list[Any], out: list[Any] | None) -> list[Any]:
        """Move the arrays of `_inputs` into those of `_outputs`, on all ranks. Without `out`, make them."""

    @abstractmethod
    def _with_spec(self, spec: ModelSpec) -> "ModelMove":
        """A move like this one for other tensors."""

    def _submit(self, *arguments: Any) -> Handle:
        return self._group.submit(self._run, *arguments)

    def _run(self, shards: Any, out: Any, names: Any = None) -> Any:
        with self._group.checking(self._call.name):
            move = self if names is None else self._subset(names)
            sources = move._local_shards(self._without_others(shards, move), "shards", writing=False)
            targets = None if out is None else move._local_shards(self._without_others(out, move), "out", writing=True)
        results = move._transfer(sources, targets)
        return dict(zip(move._output_names, results, strict=True)) if out is None else out

    def _subset(self, names: Any) -> "ModelMove":
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"names must be a list of tensors' names, not {type(names).__name__} {names!r:.80}")
        chosen = frozenset(names)
        if chosen not in self._subsets:
            if unknown := chosen - set(self.plan.names):
                raise LayoutError(f"names has {some(unknown)}, which shapes lacks; correct or remove them")
            if len(self._subsets) == KEPT_SUBSETS:
                del self._subsets[next(iter(self._subsets))]
            self._subsets[chosen] = self._with_spec(self._spec.subset(chosen))
        return self._subsets[chosen]

    def _without_others(self, arrays: Any, move: "ModelMove") -> Any:
        """A call that moves some of the names may be given the whole model."""
        if move is self or not isinstance(arrays, Mapping):
            return arrays
        others = set(self.plan.names) - set(move.plan.names)
        return {name: value for name, value in arrays.items() if name not in others}

    def _local_shards(self, arrays: Any, argument: str, *, writing: bool) -> list[Any]:
        shards, own = (self._outputs, self._output_names) if writing else (self._inputs, self._input_names)
        values = pick(arrays, own, self.plan.names, argument)
        if not any_dtensor(values):
            return values
        for index, shard in enumerate(shards):
            if not is_dtensor(values[index]):
                continue
            plan = self.plan[shard.name]
            layout, shape = (plan.dst, plan.dst_shape) if writing else (plan.src, plan.shape)
            values[index] = local_shard(values[index], layout, shape, self._rank, f"{argument}[{shard.name!r}]")
        return values


def pick(arrays: Any, own: Sequence[str], names: Sequence[str], argument: str) -> list[Any]:
    """The values of those of a model's `names` that are this rank's `own`, from a dict that has no others."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"{argument} must map names to this rank's shards, not {type(arrays).__name__}")
    values = list(map(arrays.get, own))
    if type(None) in map(type, values):
        missing = [name for name, value in zip(own, values, strict=True) if value is None]
        raise LayoutError(f"{argument} lacks {some(missing)}; give every shard of this rank, empty ones too")
    if len(arrays) > len(own):
        given = {name for name, value in arrays.items() if value is not None and not is_elsewhere(value)} - set(own)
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
