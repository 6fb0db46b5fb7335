"""Read the optimizer as ZeRO saves it: a file for each rank, with that rank's part of each flat buffer."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Opaque, Tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, as_value
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor, UnreadableTensor
from layoutmath.checkpoint.formats.deepspeed import files
from layoutmath.checkpoint.formats.deepspeed.flat_buffers import FlatBuffer
from layoutmath.checkpoint.formats.deepspeed.model_states import OF_TWO_SAVES, ModelStates, checked_parts
from layoutmath.checkpoint.formats.deepspeed.steps import Count, check_against_model, count_of, same_count
from layoutmath.checkpoint.parsing import as_name, blame, expect, integers
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.errors import LayoutError

_NUMBERED = "in mixed precision without ZeRO, DeepSpeed numbers the masters, and does not save their names"


class _Rank(NamedTuple):
    """One rank's file. `states` has a table for each flat buffer, with the masters among its kinds."""

    file: TorchFile
    saved: dict[str, Any]
    states: list[dict[Any, Any]]
    groups: list[dict[str, Any]]


def read_state(source: Source, model: ModelStates) -> TrainingState[Tensor]:
    if not model.is_partitioned and not files.by_rank(source.location, "optim"):
        return _without_partitions(source, model)
    locations = files.of_all_ranks(source.location, "optim", model.ranks)
    ranks = [_read_rank(TorchFile(source.open(location)), model) for location in locations]
    first = ranks[0]
    for rank in ranks[1:]:
        if not same_value(rank.groups, first.groups):
            raise LayoutError(f"{first.file} and {rank.file} differ in the optimizer's settings, {OF_TWO_SAVES}")

    state: TrainingState[Tensor] = TrainingState(groups=first.groups)
    counts = [count_of(first.file, group[STEP]) for group in first.groups if STEP in group]
    for number in range(len(model.shapes)):
        counts += _add_buffer(state, _layout(model, first, number), ranks, number)
    check_against_model(model, model.complete(state, first.saved), counts)
    return state


def _without_partitions(source: Source, model: ModelStates) -> TrainingState[Tensor]:
    """The run had no ZeRO, or the optimizer's files have been deleted. Either way the module is whole."""
    state = model.complete(TrainingState(), {})
    if model.shapes:
        state.unnamed = f"{source.location / files.RANK_OPTIMIZER_STATES.format(0)} is missing, as is every rank's"
        if source.needs_optimizer:
            raise LayoutError(f"{state.unnamed}; take the weights alone with --only weights")
        warnings.warn(f"{state.unnamed}; only the weights are read", stacklevel=2)
    elif isinstance(optimizer := model.saved.get("optimizer"), dict) and "param_groups" not in optimizer:
        state.unnamed = _NUMBERED
    return state


def _read_rank(file: TorchFile, model: ModelStates) -> _Rank:
    with blame(file):
        saved = expect(expect(file.tree, dict, "what it holds").get("optimizer_state_dict"), dict, "its optimizer")
        if ("fp32_flat_groups" in saved) != model.is_partitioned:
            raise LayoutError(f"it is of another stage than {model.file}, {OF_TWO_SAVES}")
        if "ds_zero_partition_groups" in saved:
            raise LayoutError("it comes from DeepSpeed's expert parallelism, which layoutmath does not read")
        stated = saved.get("partition_count", model.ranks)
        if any(count != model.ranks for count in (stated if isinstance(stated, list) else [stated])):
            raise LayoutError(
                f"its partition_count is {stated!r:.40}, but {model.file} is of {model.ranks} ranks; the files are of"
                " different saves, or of experts or MiCS, which layoutmath does not read"
            )
        masters = expect(saved.get("fp32_flat_groups", saved.get("single_partition_of_fp32_groups")), list, "masters")
        if len(masters) != len(model.shapes):
            raise LayoutError(
                f"it has {len(masters)} flat buffers, and {model.file} {len(model.shapes)}, {OF_TWO_SAVES}"
            )
        inner = saved.get("optimizer_state_dict", saved.get("base_optimizer_state"))
        if isinstance(inner, list):  # `elastic_checkpoint` keeps no settings, but for a step that all groups share
            step = {STEP: saved["base_optimizer_state_step"]} if "base_optimizer_state_step" in saved else {}
            groups = [{**step, "params": [number]} for number in range(len(inner))]
            inner = {"state": dict(enumerate(inner)), "param_groups": groups}
        inner = expect(inner, dict, "its optimizer's state")
        tables = expect(inner.get("state"), dict, "its optimizer's state")
        states = [
            {**expect(tables.get(number, {}), dict, "a flat buffer's state"), MASTER: master}
            for number, master in enumerate(masters)
        ]
    return _Rank(file, saved, states, model.groups(file, inner.get("param_groups")))


def _layout(model: ModelStates, first: _Rank, number: int) -> FlatBuffer:
    shapes = model.shapes[number]
    if model.is_partitioned:
        return FlatBuffer.cut_one_by_one(shapes, model.ranks)
    with blame(first.file):
        listed = expect(first.saved.get("param_alignment_paddings") or [], list, "param_alignment_paddings")
        gaps = integers(listed[number], "param_alignment_paddings") if number < len(listed) else (0,) * len(shapes)
        if len(gaps) != len(shapes):
            raise LayoutError(f"it has other parameters than {model.file}, {OF_TWO_SAVES}")
        return FlatBuffer.cut_as_a_whole(shapes, gaps, model.ranks)


def _add_buffer(state: TrainingState[Tensor], buffer: FlatBuffer, ranks: Sequence[_Rank], number: int) -> list[Count]:
    """Give the parameters of one flat buffer their states. Return its count of steps, if it has one."""
    counts = []
    for key in dict.fromkeys(key for rank in ranks for key in rank.states[number]):
        parts = [(rank.file, rank.states[number].get(key)) for rank in ranks]
        file, leaf = parts[0]
        with blame(file):
            kind = as_name(key)
        if kind == STEP:
            counts.append(same_count([count_of(*part) for part in parts]))
            counts[-1].give_to(state, buffer.names)
        elif kind == MASTER or any(_is_part(buffer, rank, part) for rank, (_, part) in enumerate(parts)):
            tensors = buffer.tensors(*checked_parts(buffer, parts, repr(kind)))
            state.states.setdefault(kind, {}).update((tensor.name, tensor) for tensor in tensors)
        elif isinstance(leaf, ArchivedTensor) and not leaf.shape:
            state.states.setdefault(kind, {}).update(dict.fromkeys(buffer.names, file.tensor(kind, leaf)))
        else:
            value = as_value(leaf)
            if isinstance(value, Opaque):
                value = Opaque(f"a state in {file} that does not have one value for each element", state=True)
            state.scalars.setdefault(kind, {}).update(dict.fromkeys(buffer.names, value))
    return counts


def _is_part(buffer: FlatBuffer, rank: int, leaf: object) -> bool:
    return isinstance(leaf, UnreadableTensor) or (isinstance(leaf, ArchivedTensor) and buffer.fits(rank, leaf.shape))
