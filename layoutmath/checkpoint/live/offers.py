"""What each rank offers to a save, and the plan that all make of it.

Ranks whose shards have the same names and shapes make the same offer, which travels once. The last plan is kept, so
a job that saves the same tensors again only hands over its arrays.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents import chunks, dtypes, values
from layoutmath.checkpoint.contents.metadata import (
    Checkpoint,
    Contents,
    Shape,
    ShardTable,
    Tensor,
    TensorKind,
    check_storable,
)
from layoutmath.checkpoint.formats.base import Output
from layoutmath.checkpoint.live import per_rank, stateful
from layoutmath.checkpoint.live.shards import Array, is_plain_array, shards_of
from layoutmath.checkpoint.live.state import State, layout_table
from layoutmath.checkpoint.parsing import as_shape, blame, listing
from layoutmath.checkpoint.planner import CheckpointPlan, Placed
from layoutmath.checkpoint.sharding import Spec, placing
from layoutmath.checkpoint.sharding.assemble import assemble
from layoutmath.checkpoint.sharding.base import LayoutTable, Sharding
from layoutmath.checkpoint.sharding.coverage import first_gap
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training import trees
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.group import Distinct, Group, TorchGroup
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Batches

DIFFERS = "if each rank has its own, wrap it in checkpoint.PerRank"


class Offer(NamedTuple):
    """One rank's part. All but `arrays` is JSON that shares nothing with the job, so it can wait for a thread."""

    arrays: dict[str, Array]
    description: dict[str, Any]
    values: dict[str, Any]
    per_rank: dict[str, str]
    spec: Spec  # a strategy or rules; None if the layouts are in `description`


def offer_of(root: Any, src: Spec, shapes: Mapping[str, Sequence[int]], group: Group) -> Offer:
    state, given = State(root, "shards"), layout_table({} if src is None else src)
    table = {name: layout for name, layout in (given or {}).items() if layout}
    whole_shapes = {name: as_shape([*map(operator.index, shape)]) for name, shape in shapes.items()}
    arrays = {}
    owned = {} if given is None else _owned_tensors(state, table, group)
    table |= owned
    tensors = {name: own for name, own in state.tensors.items() if name not in owned or group.rank in owned[name].mesh}
    for name, shard in shards_of(tensors, state.label_of, group, table):
        arrays[name] = shard.read()
        if shard.layout is not None:
            if given is None:
                raise LayoutError(f"{shard.label} carries its own layout; leave out src, or give it as a dict")
            table[name] = shard.layout
        if shard.whole_shape is not None:
            whole_shapes[name] = shard.whole_shape

    layouts = Batches(table.values())
    for layout in layouts.keys:
        check_storable(layout)
    is_flat = all(mark == trees.LEAF and type(key) is str for key, _, mark in trees.children_of(state.structure, ()))
    description = {
        "arrays": {name: (_dtype_name(name, array), array.shape) for name, array in arrays.items()},
        "layouts": [layout.to_dict() for layout in layouts.keys],
        "table": dict(zip(table, layouts.batch_of.tolist(), strict=True)),
        "shapes": whole_shapes,
        "structure": values.encode(state.structure),
        "is_flat": is_flat and isinstance(state.structure, dict),
    }
    plain = {name: values.encode(value) for name, value in state.values.items()}
    own = {name: _encode_own(state.label_of(name), mark.value) for name, mark in state.per_rank.items()}
    return Offer(arrays, description, plain, own, src if given is None else None)


def _owned_tensors(state: State, table: Mapping[str, Layout], group: Group) -> dict[str, Layout]:
    """For each tensor of which one rank's copy replaces the others', a layout on that rank alone."""
    ranks = {rank for rank in state.owners.values() if isinstance(group, TorchGroup) and rank in group.ranks}
    layouts = {rank: Layout(Mesh({"owner": 1}, ranks=[group.ranks.index(rank)])) for rank in ranks}
    return {
        name: layouts[rank]
        for name, rank in state.owners.items()
        if rank in layouts and name not in table and is_plain_array(state.tensors.get(name))
    }


def _dtype_name(name: str, array: Array) -> str:
    try:
        return dtypes.from_numpy(array.dtype).name
    except LayoutError as error:
        raise LayoutError(f"tensor {name!r}: {error}") from None


def _encode_own(label: str, value: Any) -> str:
    with blame(label):
        return per_rank.encode(value.state_dict() if stateful.is_stateful(value) else value)


class Offers(NamedTuple):
    """Those of all ranks."""

    descriptions: Distinct
    values: Distinct
    per_rank: Distinct

    @staticmethod
    def shared(own: Offer, group: Group) -> "Offers":
        return Offers(*map(group.share_distinct, (own.description, own.values, own.per_rank)))

    def joint_values(self) -> dict[str, Any]:
        joint: dict[str, Any] = {}
        for rank, offered in zip(self.values.first_ranks, self.values.values, strict=True):
            for name, data in offered.items():
                value = values.decode(data)
                if joint.setdefault(name, value) is not value and not values.same_value(joint[name], value):
                    raise LayoutError(f"the value {name!r} is different on rank {rank}; {DIFFERS}")
        for name in {name: None for offered in self.per_rank.values for name in offered}:
            if name in joint:
                raise LayoutError(f"{name!r} is a PerRank on some ranks, but a plain value on others; wrap it on all")
            joint[name] = per_rank.join(
                name, [self.per_rank.values[number].get(name) for number in self.per_rank.of_rank]
            )
        return joint


class _Slot(chunks.Array):
    """An array of this rank. The plan outlives the array, and must not keep it alive."""

    def __init__(self, label: str) -> None:
        super().__init__(np.empty(0), label)


class SavePlan:
    """Every shard stays in its placement, and is written by one of the ranks that gave it."""

    def __init__(self, descriptions: Distinct, rank: int, spec: Spec, model: Location | None) -> None:
        size = len(descriptions.of_rank)
        sharding = _joint_table(descriptions) if spec is None else shardings.resolve(spec, model)
        if (sharding.ranks or 1) != size:
            raise LayoutError(f"{sharding.label}: it takes {sharding.ranks or 1} ranks, but the job has {size}")
        if sharding.has_transforms:
            raise LayoutError(f"{sharding.label} has transforms, but save writes tensors as they are; use reshard")
        self._slots = {
            name: _Slot(f"rank {rank}") for name in descriptions.values[descriptions.of_rank[rank]]["arrays"]
        }
        self.job = job = assemble(Path("the job"), "", self._contents(descriptions, rank), sharding, lambda _: True)
        if job._origin.missing_names:
            missing = listing(job._origin.missing_names)
            raise LayoutError(f"there is a layout for {missing}, which no rank gave a shard of")
        if not all(description["is_flat"] for description in descriptions.values):
            structures = (values.decode(description["structure"]) for description in descriptions.values)
            job._origin.structure = reduce(trees.merged, structures)
            job._origin.keys = trees.keys_by_name(job._origin.structure)
        self.output = _output(job, sharding, rank)

    def _contents(self, descriptions: Distinct, own_rank: int) -> dict[int, Contents]:
        """What each rank holds. Only this rank's arrays can be read here."""
        shapes, alike = _joint_shapes(descriptions), []
        for description in descriptions.values:
            specs = Batches((dtypes.BY_NAME[dtype], tuple(shape)) for dtype, shape in description["arrays"].values())
            table = ShardTable([], *np.zeros((2, len(specs.batch_of)), np.int64))
            alike.append(Contents(list(description["arrays"]), specs.keys, specs.batch_of, table, shapes=shapes))
        ranks = {}
        for rank, number in enumerate(descriptions.of_rank):
            table = alike[number].table._replace(chunks=[chunks.Absent(f"rank {rank}")])
            ranks[rank] = replace(alike[number], table=table)
        ranks[own_rank].table = ShardTable.of([(slot, 0) for slot in self._slots.values()])
        return ranks

    @contextmanager
    def reading(self, arrays: Mapping[str, Array]) -> Iterator[None]:
        try:
            for name, slot in self._slots.items():
                slot.bytes = chunks.bytes_of(arrays[name])
            yield
        finally:
            for slot in self._slots.values():
                slot.bytes = np.empty(0, np.uint8)


_last: list[tuple[object, SavePlan]] = []


def rules_of(spec: Spec, model: Location | None) -> str:
    """All that a plan depends on beside the offers, as text."""
    configuration = documents.read_config(model)
    return ascii((shardings.content_of(spec, configuration), configuration))


def plan_for(descriptions: Distinct, rank: int, spec: Spec, model: Location | None, rules: str) -> SavePlan:
    """The last plan again, if nothing that it depends on has changed."""
    # Equal dicts may differ in the order of their names, which decides who writes what.
    orders = [list(description["arrays"]) for description in descriptions.values]
    key = descriptions, orders, rank, rules
    if not _last or _last[0][0] != key:
        _last[:] = [(key, SavePlan(descriptions, rank, spec, model))]
    return _last[0][1]


def _joint_table(descriptions: Distinct) -> LayoutTable:
    """The layouts that any rank gave. Pipeline stages may give one name different ones, on ranks of their own."""
    givers: dict[str, dict[Layout, int]] = {}  # for each name, its layouts and the first rank that gave each
    for rank, description in zip(descriptions.first_ranks, descriptions.values, strict=True):
        layouts = [Layout.from_dict(data) for data in description["layouts"]]
        for name, number in description["table"].items():
            givers.setdefault(name, {}).setdefault(layouts[number], rank)
    for name in {tuple(own): name for name, own in reversed(givers.items()) if len(own) > 1}.values():
        taken: dict[int, Layout] = {}
        for layout, rank in givers[name].items():
            for member in layout.mesh.ranks:
                if taken.setdefault(member, layout) != layout:
                    other = taken[member]
                    raise LayoutError(f"rank {rank} gives tensor {name!r} {layout}, but another rank gives {other}")
    return LayoutTable({name: list(own) for name, own in givers.items()}, len(descriptions.of_rank))


def _joint_shapes(descriptions: Distinct) -> dict[str, Shape]:
    """The whole shapes that any rank gave."""
    shapes: dict[str, Shape] = {}
    for rank, description in zip(descriptions.first_ranks, descriptions.values, strict=True):
        for name, shape in description["shapes"].items():
            if shapes.setdefault(name, tuple(shape)) != tuple(shape):
                raise LayoutError(f"rank {rank} gives tensor {name!r} the shape {tuple(shape)}, not {shapes[name]}")
    if unknown := [name for name in shapes if not any(name in own["arrays"] for own in descriptions.values)]:
        raise LayoutError(f"shapes has {listing(unknown)}, which no rank gave a shard of; use the names in shards")
    return shapes


def _output(job: Checkpoint, sharding: Sharding, rank: int) -> Output:
    placed = []
    choices: dict[TensorKind, list[TensorKind]] = {}
    for number, tensor in enumerate(placing.in_file_order(job)):
        if tensor._kind not in choices:
            choices[tensor._kind] = _whole_stages(tensor._kind)
        stages = choices[tensor._kind]
        for kind in stages if sharding.stages_stand_alone else [stages[number % len(stages)]]:
            on_stage = Tensor(tensor.name, kind, tensor._table, tensor._first_row)
            placed.append(Placed(on_stage, tensor._stored_name, kind.shard_sets[0].placement))
    plan = CheckpointPlan(job, placed, prefer=rank)
    return Output.without_replicas(job, sharding, plan, *plan.holders(only_stored=True))._replace(for_rank=rank)


def _whole_stages(kind: TensorKind) -> list[TensorKind]:
    """Those of a tensor's layouts whose ranks gave all of it."""
    whole = [shard_set for shard_set in kind.shard_sets if first_gap(kind.shape, shard_set) is None]
    given = [shard_set for shard_set in whole if shard_set.rows]
    return [TensorKind(kind.dtype, kind.shape, (shard_set,)) for shard_set in given or whole]
