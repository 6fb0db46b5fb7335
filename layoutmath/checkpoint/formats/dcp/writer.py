"""Write torch's Distributed Checkpoint, which `torch.distributed.checkpoint.load` reads at any world size."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.metadata import Checkpoint, Opaque, Shape, Tensor
from layoutmath.checkpoint.contents.values import encode
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output
from layoutmath.checkpoint.formats.common.boxed import box_of
from layoutmath.checkpoint.formats.common.torch_files import array_tensor
from layoutmath.checkpoint.formats.containers import pickler, torch_skeleton
from layoutmath.checkpoint.formats.containers.pickles import Call
from layoutmath.checkpoint.formats.containers.torch_skeleton import Skeleton, TensorSlot, in_torch_elements, torch_dtype
from layoutmath.checkpoint.formats.dcp import METADATA, STRUCTURE
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.training import trees
from layoutmath.checkpoint.training.checkpoints import portable_state_of, with_state
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, starts_of

_RECORDS = "torch.distributed.checkpoint.metadata"
_FIRST_FILE = "__0_0.distcp"
_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
# torch asks a checkpoint for every setting that its Adam has, and other trainers' lack these. AdamW overrules the last.
_ADAM_DEFAULTS = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused")),
    "decoupled_weight_decay": False,
}


class StackPlace(NamedTuple):
    """A tensor's place in the stack `key`, which has `counts` of its like along leading dims."""

    key: str
    position: Shape = ()
    counts: Shape = ()


class DcpWriter(Format):
    """Each shard is an archive of its own, and a rank's archives follow each other. The values end the first file."""

    name = "dcp"
    resumes = True

    def keeps_shards(self, plan: CheckpointPlan) -> bool:
        """If each is one box of its tensor. The formats that build on this one rearrange the tensors."""
        return self.name == DcpWriter.name and all(
            box_of(placement, kind.shape, target.ranks[0]) is not None
            for (kind, placement), batch in zip(plan.grouping.keys, plan.batches, strict=True)
            for target in batch.route.targets
            if target.nbytes
        )

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """What torch saved keeps its keys, as do a job's own state and the names that `only` chose."""
        if checkpoint._origin.location is None or checkpoint._origin.structure is not None:
            return trees.with_values_split(checkpoint)
        if checkpoint.format in ("distcp", "dcp-safetensors") or checkpoint._origin.selected:
            return checkpoint
        state = portable_state_of(checkpoint)
        return trees.with_values_split(with_state(checkpoint, _as_torch_has_it(state)))

    def values_of(self, source: Checkpoint) -> dict[str, Any]:
        """What is pickled as an item, by name."""
        return {name: value for name, value in source.values.items() if not isinstance(value, Opaque)}

    def members_of(self, source: Checkpoint) -> dict[str, StackPlace]:
        """By name, the tensors that are written as boxes of a stack."""
        return {}

    def lay_out(self, output: Output) -> list[FileLayout]:
        if output.only_rank is not None:
            raise LayoutError(f"{self.name} has one {METADATA} for all ranks, so it is written whole; leave out --rank")
        if lost := [name for name, value in output.source.values.items() if isinstance(value, Opaque)]:
            warnings.warn(f"pickled objects are never read, so these are left out: {listing(lost, 1000)}", stacklevel=2)
        plan, archives = output.plan, _archives(output, self.members_of(output.source))
        for target, item in zip(*np.unique(plan.target_of, return_index=True), strict=True):
            _offsets(output, item, plan.targets[target].ranks[0])
        values = b"".join(_pickled(self.values_of(output.source)).values())
        files: list[FileLayout] = []
        for name, items in _items_by_file(output).items():
            own = [archives[item] for item in items.tolist()]
            starts = starts_of([len(archive.data) for archive in own]).tolist()
            placed = list(zip(starts, own, items.tolist(), strict=False))
            positions = [start + archive.gaps[0].position for start, archive, _ in placed]
            crcs = [(start + at, item) for start, archive, item in placed for at, _ in archive.crc_places()]
            skeleton = b"".join(archive.data for archive in own) + (values if name == _FIRST_FILE else b"")
            files.append(FileLayout.of(name, skeleton, items, positions, plan.sizes[items]).with_crcs(crcs))
        return files

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        plan, members, metadata = output.plan, self.members_of(output.source), _Metadata()
        archives = _archives(output, members)
        for file in files:
            offset = 0
            for item in file.items.tolist():
                archive, target = archives[item], plan.targets[plan.target_of[item]]
                tensor, name, _ = plan.placed[plan.placed_of[item]]
                offsets = _offsets(output, item, target.ranks[0])
                member = members.get(name) or StackPlace(name)
                metadata.add_shard(member, tensor, offsets, target.shape, (file.name, offset, archive.size))
                offset += archive.size
            if file.name == _FIRST_FILE:
                for name, data in _pickled(self.values_of(output.source)).items():
                    metadata.add_value(name, (file.name, offset, len(data)))
                    offset += len(data)
        keys = {name: output.source._origin.keys.get(name, (name,)) for name in metadata.entries}
        yield METADATA, pickler.dumps(metadata.record(keys, output.source._origin.structure))


def _as_torch_has_it(state: TrainingState[Tensor]) -> TrainingState[Tensor]:
    """The masters are the parameters, and each parameter counts its steps in a tensor."""
    states = {kind: dict(table) for kind, table in state.states.items() if kind != MASTER}
    trained = {name for table in states.values() for name in table}
    counts = {name: group[STEP] for group in state.groups if STEP in group for name in group["params"]}
    for name, count in (counts | state.scalars.get(STEP, {})).items():
        if name in trained and isinstance(count, int | float):
            states.setdefault(STEP, {}).setdefault(name, array_tensor(STEP, np.array(count, np.float32)))
    defaults = _ADAM_DEFAULTS if "exp_avg_sq" in states else {}
    # An optimizer that was built from `named_parameters()` also asks for `param_names`.
    groups = [defaults | group | {"param_names": group["params"]} for group in state.groups]
    scalars = {kind: table for kind, table in state.scalars.items() if kind != STEP}
    return replace(state, weights=state.masters(), states=states, scalars=scalars, groups=groups)


def _pickled(values: Mapping[str, Any]) -> dict[str, bytes]:
    """The archive of each. Thousands of names may stand for one object."""
    distinct = {id(value): value for value in values.values()}
    archives = {identity: torch_skeleton.lay_out(value).data for identity, value in distinct.items()}
    return {name: archives[id(value)] for name, value in values.items()}


def _archives(output: Output, members: Mapping[str, StackPlace]) -> list[Skeleton]:
    """For each item. A member of a stack has the stack's dims too, each of length 1."""
    plan = output.plan

    @cache
    def archive(target: int, dims: int) -> Skeleton:
        return torch_skeleton.lay_out(
            TensorSlot(0, plan.targets[target].dtype, (1,) * dims + plan.targets[target].shape)
        )

    dims = np.array([len(members[name].counts) if name in members else 0 for _, name, _ in plan.placed], np.int64)
    return list(map(archive, plan.target_of.tolist(), dims[plan.placed_of].tolist()))


def _items_by_file(output: Output) -> dict[str, Ints]:
    """Each shard once, in the files of the first rank that has it. A name that several stages have is the first's."""
    plan = output.plan
    items, pairs = np.unique(output.items, return_index=True)
    first_entries: dict[str, int] = {}
    for number, (tensor, name, _) in enumerate(plan.placed):
        if (
            plan.placed[first_entries.setdefault(name, number)].tensor.name != tensor.name
            or name in output.source.values
        ):
            raise LayoutError(f"{output.sharding.label} would give two things the name {name!r}")
    is_first = np.zeros(len(plan.placed), bool)
    is_first[list(first_entries.values())] = True
    kept = is_first[plan.placed_of[items]]
    # torch looks a shard up by its offsets, which an empty one shares with another.
    is_empty_tensor = np.array([0 in tensor.shape for tensor, _, _ in plan.placed], bool)[plan.placed_of[items]]
    kept &= (plan.sizes[items] > 0) | (is_empty_tensor & (np.diff(plan.placed_of[items], prepend=-1) > 0))
    if output.for_rank is not None:
        kept &= output.ranks[pairs] == output.for_rank
    files: dict[str, list[int]] = {} if output.for_rank else {_FIRST_FILE: []}
    parts: dict[int, tuple[int, int]] = {}  # for each rank, the number of its last file and the bytes there
    for item, rank in zip(items[kept].tolist(), output.ranks[pairs[kept]].tolist(), strict=True):
        part, used = parts.get(rank, (0, 0))
        if used and used + plan.sizes[item] > output.max_file_size:
            part, used = part + 1, 0
        parts[rank] = part, used + int(plan.sizes[item])
        files.setdefault(f"__{rank}_{part}.distcp", []).append(item)
    return {name: np.array(own, np.int64) for name, own in files.items()}


def _offsets(output: Output, item: int, rank: int) -> Shape:
    """Where in its tensor the shard starts."""
    plan = output.plan
    tensor, _, placement = plan.placed[plan.placed_of[item]]
    target = plan.targets[plan.target_of[item]]
    if not target.nbytes:
        return (0,) * len(tensor.shape)
    if (box := box_of(placement, tensor.shape, rank)) is None:
        raise LayoutError(
            f"{output.sharding.label}: a shard of tensor {tensor.name!r} is not one box of it, which is all that a"
            " Distributed Checkpoint can say; leave out --to, since torch loads it into any layout"
        )
    return box[0]


class _Metadata:
    """torch's records, as they are pickled. A place is a file's name, an offset and a length."""

    def __init__(self) -> None:
        self.entries: dict[str, Call] = {}
        self.places: dict[Call, Call] = {}

    def add_shard(
        self, member: StackPlace, tensor: Tensor, offsets: Shape, sizes: Shape, place: tuple[str, int, int]
    ) -> None:
        dtype, (name, position, counts) = tensor._kind.dtype, member
        in_stack = counts + tensor.shape, position + offsets, (1,) * len(counts) + sizes
        shape, start, size = (pickler.torch_size(in_torch_elements(dtype, own)) for own in in_stack)
        if name not in self.entries:
            layout = Call("torch.serialization._get_layout", ("torch.strided",))
            fields = (torch_dtype(dtype), layout, False, Call(f"{_RECORDS}._MEM_FORMAT_ENCODING", (0,)), False)
            properties = Call(f"{_RECORDS}.TensorProperties", (), fields, new=True)
            self.entries[name] = _record("TensorStorageMetadata", properties=properties, size=shape, chunks=[])
        chunks = self.entries[name].state["chunks"]
        self._add_place(_record("MetadataIndex", fqn=name, index=len(chunks), offset=start), place)
        chunks.append(_record("ChunkStorageMetadata", offsets=start, sizes=size))

    def add_value(self, name: str, place: tuple[str, int, int]) -> None:
        self.entries[name] = _record("BytesStorageMetadata")
        self._add_place(_record("MetadataIndex", fqn=name, index=None), place)

    def _add_place(self, index: Call, place: tuple[str, int, int]) -> None:
        file, offset, length = place
        self.places[index] = pickler.instance(_STORAGE_INFO, relative_path=file, offset=offset, length=length)

    def record(self, keys: dict[str, Any], structure: Any) -> Call:
        fields = {"state_dict_metadata": self.entries, "planner_data": keys, "storage_data": self.places}
        ours = {} if structure is None else {STRUCTURE: json.dumps(encode(structure))}
        return _record("Metadata", **fields, version="1.0.0", **ours)


def _record(kind: str, **fields: Any) -> Call:
    return pickler.instance(f"{_RECORDS}.{kind}", **fields)


FORMAT = DcpWriter()
