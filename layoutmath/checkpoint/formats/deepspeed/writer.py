"""Write a Universal checkpoint, which DeepSpeed's engine resumes from on any number of ranks and in any stage.

latest_universal                          the name of the step's folder
STEP/mp_rank_00_model_states.pt           what is not trained, and the counters; stage 3 has another name for it
STEP/zero/optimizer_state.pt              the groups' settings
STEP/zero/PARAMETER/{fp32,exp_avg,...}.pt
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents.metadata import Checkpoint, Keys, Opaque, Tensor
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output
from layoutmath.checkpoint.formats.containers import pickler, torch_skeleton
from layoutmath.checkpoint.formats.containers.torch_skeleton import Skeleton, TensorSlot
from layoutmath.checkpoint.formats.deepspeed.engine_state import as_the_engine_has_it, shared_settings
from layoutmath.checkpoint.formats.deepspeed.files import (
    LATEST_UNIVERSAL,
    MASTER_STEM,
    MODEL_STATES,
    OPTIMIZER_STATE,
    PARAMETERS,
    RANK_MODEL_STATES,
)
from layoutmath.checkpoint.formats.deepspeed.model_states import BOOKKEEPING, LOSS_SCALER
from layoutmath.checkpoint.formats.deepspeed.universal import SPARE_GROUP
from layoutmath.checkpoint.parsing import blame, integer, listing
from layoutmath.checkpoint.training import trees
from layoutmath.checkpoint.training.checkpoints import portable_state_of, state_of, with_state
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.models.batches import Ints

_VERSION = "0.20.3"  # the release whose files these follow
_RESERVED = BOOKKEEPING | {"model", "optimizer"}  # the engine looks for these among the program's own values


class UniversalWriter(Format):
    name = "deepspeed"
    resumes, takes_layouts = True, False

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        state = portable_state_of(checkpoint)
        with blame(checkpoint.path):
            return with_state(checkpoint, as_the_engine_has_it(state))

    def lay_out(self, output: Output) -> list[FileLayout]:
        state = state_of(output.source)
        _warn_of_losses(state)
        laid_out = []
        for name, archive in _archives(output, state).items():
            gaps = np.array([gap for gap in archive.gaps if gap.size], np.int64).reshape(-1, 3)
            file = FileLayout.of(name, archive.data, gaps[:, 0], gaps[:, 1].tolist(), gaps[:, 2])
            laid_out.append(file.with_crcs(archive.crc_places()))
        return laid_out

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        yield LATEST_UNIVERSAL, _tag(state_of(output.source)).encode()


def _tag(state: TrainingState[Tensor]) -> str:
    return f"global_step{integer(state.values['global_steps'], 'global_steps')}_universal"


def _warn_of_losses(state: TrainingState[Tensor]) -> None:
    values = [*state.values.items(), *(item for group in state.groups for item in group.items())]
    lost = [name for name, value in values if isinstance(value, Opaque) and value.tree is None]
    lost += [name for name in (*state.values, *state.tensors) if name in _RESERVED]
    if lost:
        warnings.warn(f"DeepSpeed's files cannot hold these, which are left out: {listing(lost, 1000)}", stacklevel=2)


def _archives(output: Output, state: TrainingState[Tensor]) -> dict[str, Skeleton]:
    """By file name. A slot's key is its item of the plan."""
    placed = (output.plan.placed[entry].tensor for entry in output.plan.placed_of.tolist())
    slots = {tensor.name: TensorSlot(item, tensor._kind.dtype, tensor.shape) for item, tensor in enumerate(placed)}
    counts = state.scalars.get(STEP, {}) | {name: slots[own.name] for name, own in state.states.get(STEP, {}).items()}
    model = _model_states(state, slots, output.source._origin.keys)
    scaler = {LOSS_SCALER: model.pop(LOSS_SCALER), "dynamic_loss_scale": True} if _has_scaler(state) else {}
    common = _optimizer_state(state, counts) | scaler
    files: dict[str, Any] = {
        MODEL_STATES: model,
        RANK_MODEL_STATES.format(0): model,
        f"{PARAMETERS}/{OPTIMIZER_STATE}": common,
    }
    for kind, table in state.states.items():
        if kind == STEP:
            continue
        stem = MASTER_STEM if kind == MASTER else kind
        for name, tensor in table.items():
            files[f"{PARAMETERS}/{name}/{stem}.pt"] = {"param": slots[tensor.name]}
    files |= {f"{PARAMETERS}/{name}/{STEP}.pt": count for name, count in counts.items()}
    return {f"{_tag(state)}/{name}": torch_skeleton.lay_out(tree) for name, tree in files.items()}


def _has_scaler(state: TrainingState[Tensor]) -> bool:
    """Only DeepSpeed's own is of use to it."""
    return isinstance(scaler := state.values.get(LOSS_SCALER), Opaque) and scaler.tree is not None


def _optimizer_state(state: TrainingState[Tensor], counts: Mapping[str, Any]) -> dict[str, Any]:
    """Stage 3 reads the inner table, and gives every group the settings of the first there. So that has no others.

    Stages 1 and 2 load only as many groups as are listed, and leave the parameters of any others as they were made.
    So spare ones follow, for a program that has more groups than the source.
    """
    groups = [
        {key: value for key, value in group.items() if not isinstance(value, Opaque)} | {"params": [number]}
        for number, group in enumerate(state.groups)
    ]
    first = next((counts[name] for group in state.groups for name in group["params"] if name in counts), None)
    inner = {"state": {} if first is None else {0: {STEP: first}}, "param_groups": [shared_settings(groups)]}
    spares = [SPARE_GROUP] * (len(state.states[MASTER]) - len(groups))
    return {"ds_version": _VERSION, "param_groups": groups + spares, "optimizer_state_dict": inner}


def _model_states(
    state: TrainingState[Tensor], slots: Mapping[str, TensorSlot], keys: Mapping[str, Keys]
) -> dict[str, Any]:
    rest: dict[str, Any] = {name: slots[tensor.name] for name, tensor in state.tensors.items()}
    for name, value in state.values.items():
        if not isinstance(value, Opaque) or value.tree is not None:
            rest[name] = value.tree if isinstance(value, Opaque) else value
    kept = [name for name in rest if name not in _RESERVED]
    leaves = {(name,) if keys[name][0] in _RESERVED else keys[name]: rest[name] for name in kept}
    masters = state.states[MASTER]
    return {"lr_scheduler": None, **trees.nested(leaves)} | {
        "module": {name: slots[state.weights[state.ties.get(name, name)].name] for name in state.weights},
        "param_shapes": [
            {name: pickler.torch_size(masters[name].shape) for name in group["params"]} for group in state.groups
        ],
        "shared_params": state.ties,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }
