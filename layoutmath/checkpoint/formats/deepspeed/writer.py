"""Write a Universal checkpoint, which DeepSpeed's engine resumes from on any number of ranks and in any stage.

    latest_universal                          the name of the step's folder
    STEP/mp_rank_00_model_states.pt           what is not trained, and the counters; stage 3 has another name for it
    STEP/zero/optimizer_state.pt              the groups' settings
    STEP/zero/PARAMETER/{fp32,exp_avg,...}.pt

The engine takes a trained weight from its master, so in the module it is an empty tensor, as stage 3 saves it.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from layoutmath.checkpoint import dtypes
from layoutmath.checkpoint.casting import cast_tensors
from layoutmath.checkpoint.chunks import Absent
from layoutmath.checkpoint.formats.base import FileLayout, Format, Output
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import array_tensor
from layoutmath.checkpoint.formats.containers import pickler, torch_skeleton
from layoutmath.checkpoint.formats.containers.torch_skeleton import Skeleton, TensorSlot
from layoutmath.checkpoint.formats.deepspeed.files import (
    LATEST_UNIVERSAL,
    MASTER_STEM,
    MODEL_STATES,
    OPTIMIZER_STATE,
    PARAMETERS,
    RANK_MODEL_STATES,
)
from layoutmath.checkpoint.formats.deepspeed.model_states import BOOKKEEPING, LOSS_SCALER
from layoutmath.checkpoint.metadata import WHOLE, Checkpoint, Keys, Opaque, Tensor, stored_tensor
from layoutmath.checkpoint.parsing import blame, integer, listing, same_value
from layoutmath.checkpoint.sharding.placing import check_state
from layoutmath.checkpoint.training.checkpoints import state_of, with_state
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints

_VERSION = "0.20.3"  # the release whose files these follow
_FLOAT32 = dtypes.BY_NAME["float32"]
_MAX_FILE_NAME = 252  # bytes, before a suffix
_RESERVED = BOOKKEEPING | {"model", "optimizer"}  # the engine looks for these among the program's own values


class UniversalWriter(Format):
    name = "deepspeed"
    resumes, takes_layouts = True, False

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        check_state(checkpoint)
        state = state_of(checkpoint)
        with blame(checkpoint.path):
            state.require_names()
            return with_state(checkpoint, _as_the_engine_has_it(state))

    def lay_out(self, output: Output) -> list[FileLayout]:
        state = state_of(output.source)
        _warn_of_losses(state)
        laid_out = []
        for name, archive in _archives(output, state).items():
            gaps = np.array([gap for gap in archive.gaps if gap.size], np.int64).reshape(-1, 3)
            laid_out.append(FileLayout.of(name, archive.data, gaps[:, 0], gaps[:, 1].tolist(), gaps[:, 2]))
        return laid_out

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, int, bytes]]:
        state = state_of(output.source)
        for name, archive in _archives(output, state).items():
            for offset, data in archive.after_gaps({gap.key: int(crcs[gap.key]) for gap in archive.gaps}):
                yield name, offset, data
        yield LATEST_UNIVERSAL, 0, _tag(state).encode()


def _as_the_engine_has_it(state: TrainingState[Tensor]) -> TrainingState[Tensor]:
    """Each parameter of the optimizer is in a group, and has a float32 master, every kind of state and a count."""
    weights = {name: weight for name, weight in state.masters().items() if name not in state.ties}
    moments = {kind: table for kind, table in state.states.items() if kind not in (MASTER, STEP)}
    trained = dict.fromkeys(name for table in state.states.values() for name in table)
    groups = [group | {"params": [name for name in group["params"] if name in weights]} for group in state.groups]
    listed = {name for group in groups for name in group["params"]}
    # Weights alone do not tell parameters from buffers, so each may be either, but for the matrices.
    others = trained if trained or listed else [name for name, weight in weights.items() if weight.dtype in TARGETS]
    if unlisted := [name for name in others if name not in listed]:
        groups.append({"params": unlisted})
    parameters = [name for group in groups for name in group["params"]]
    _check(state, parameters, weights, moments)
    if not moments:
        warnings.warn("there is no optimizer state to write; load it with load_optimizer_states=False", stacklevel=2)

    states = {MASTER: {name: weights[name] for name in parameters}}
    for kind, table in moments.items():  # a parameter that never had a gradient has no state yet
        states[kind] = {name: table.get(name) or _zeros(weights[name]) for name in parameters}
    states = {kind: _in_float32(table) for kind, table in states.items()}
    counts = _counts(state, groups)
    tensors = {name: array_tensor(STEP, np.array(count, np.float32)) for name, count in counts.items()}
    states, scalars = (states | {STEP: tensors}, {}) if STEP in state.states else (states, {STEP: counts})

    emptied = {*trained, *state.ties} | {n for n in parameters if n.endswith("weight") and len(weights[n].shape) > 1}
    module = {name: _empty(weight) if name in emptied else weight for name, weight in state.weights.items()}
    module |= {name: _empty(weights[name]) for name in parameters if name not in module}
    values = {"global_steps": int(max(counts.values(), default=0)), "skipped_steps": 0} | state.values
    return replace(state, weights=module, states=states, scalars=scalars, groups=groups, values=values)


def _check(
    state: TrainingState[Tensor],
    parameters: Sequence[str],
    weights: Mapping[str, Tensor],
    moments: Mapping[str, Mapping[str, Tensor]],
) -> None:
    if not parameters:
        raise LayoutError("it has no parameter for DeepSpeed to train")
    for name in parameters:
        if name not in weights:
            raise LayoutError(f"the optimizer has a state for {name!r}, which is not among the weights")
    for name in (*parameters, *moments):
        is_taken = name in ("", ".", "..", OPTIMIZER_STATE) or (name == MASTER_STEM and name in moments)
        if is_taken or "/" in name or "\0" in name or len(name.encode()) > _MAX_FILE_NAME:
            raise LayoutError(f"DeepSpeed makes a file's name of {name!r:.300}, which cannot be one; rename it")
    unfit = [(kind, name) for kind, table in state.scalars.items() if kind != STEP for name in table]
    unfit += [
        (kind, name) for kind in moments for name, own in moments[kind].items() if own.shape != weights[name].shape
    ]
    for kind, name in unfit:
        raise LayoutError(
            f"ZeRO keeps only states with one value for each element, and {kind!r} of {name!r} is none;"
            f" leave it out with --skip '*.{kind}'"
        )


def _counts(state: TrainingState[Tensor], groups: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """The steps of each parameter. A group is one flat buffer, and so has one count."""
    saved = state.scalars.get(STEP, {}) | {name: sample(own)[0] for name, own in state.states.get(STEP, {}).items()}
    counts: dict[str, int] = {}
    for group in groups:
        found = [saved.get(name, group.get(STEP)) for name in group["params"]]
        if any(not isinstance(count, Real) or not 0 <= float(count) < 1 << 62 for count in found if count is not None):
            raise LayoutError(f"the optimizer's counts of steps are not all numbers: {listing(found, 3)}")
        own = {int(count) for count in found if count is not None}
        if len(own) > 1:
            message = f"a group's parameters have taken {listing(sorted(own))} steps, but ZeRO counts once for all"
            warnings.warn(f"{message}; each gets {max(own)}", stacklevel=2)
        counts |= dict.fromkeys(group["params"], max(own)) if own else {}
    if counts:  # for the groups that have not taken a step
        return {name: counts.get(name, 0) for group in groups for name in group["params"]}
    return counts


def _in_float32(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that are narrower."""
    narrow = {name: tensor for name, tensor in tensors.items() if tensor.dtype in ("bfloat16", "float16")}
    return {**tensors, **dict(zip(narrow, cast_tensors(list(narrow.values()), _FLOAT32), strict=True))}


def _zeros(like: Tensor) -> Tensor:
    return array_tensor(like.name, np.broadcast_to(np.float32(0), like.shape))


def _empty(like: Tensor) -> Tensor:
    return stored_tensor(like.name, like._kind.dtype, (0,), WHOLE, {0: (Absent(f"tensor {like.name!r}"), 0)})


def _tag(state: TrainingState[Tensor]) -> str:
    return f"global_step{integer(state.values['global_steps'], 'global_steps')}_universal"


def _shared_settings(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = groups
    return {
        key: value
        for key, value in first.items()
        if key != "params" and all(key in other and same_value(other[key], value) for other in others)
    }


def _warn_of_losses(state: TrainingState[Tensor]) -> None:
    """Of what is in the files, but that the engine will not take from there; and of what is not."""
    untrained = [
        name
        for name, weight in state.weights.items()
        if weight.dtype in TARGETS and name not in state.states[MASTER] and name not in state.ties
    ]
    if untrained:
        warnings.warn(
            f"the optimizer does not have {listing(untrained, 3)}; DeepSpeed restores buffers, but your program must"
            f" load frozen parameters itself, from 'module' in {MODEL_STATES}",
            stacklevel=2,
        )
    shared = _shared_settings(state.groups)
    if own := sorted({key for group in state.groups for key in group} - {"params", *shared}):
        warnings.warn(
            f"the optimizer's groups differ in {listing(own)}, which stages 1 and 2 restore, but stage 3 cannot;"
            " there they stay as your program sets them",
            stacklevel=2,
        )
    values = [*state.values.items(), *(item for group in state.groups for item in group.items())]
    lost = [name for name, value in values if isinstance(value, Opaque) and value.tree is None]
    if lost := lost + [name for name in (*state.values, *state.tensors) if name in _RESERVED]:
        warnings.warn(f"DeepSpeed's files cannot hold these, which are left out: {listing(lost, 1000)}", stacklevel=2)


def _archives(output: Output, state: TrainingState[Tensor]) -> dict[str, Skeleton]:
    """By file name. A slot's key is its item of the plan."""
    placed = (output.plan.placed[entry].tensor for entry in output.plan.placed_of.tolist())
    slots = {tensor.name: TensorSlot(item, tensor._kind.dtype, tensor.shape) for item, tensor in enumerate(placed)}
    counts = state.scalars.get(STEP, {}) | {name: slots[own.name] for name, own in state.states.get(STEP, {}).items()}
    model = _model_states(state, slots, output.source._origin.keys)
    scaler = {LOSS_SCALER: model.pop(LOSS_SCALER), "dynamic_loss_scale": True} if _has_scaler(state) else {}
    common = _optimizer_state(state, counts) | scaler
    trees: dict[str, Any] = {
        MODEL_STATES: model,
        RANK_MODEL_STATES.format(0): model,
        f"{PARAMETERS}/{OPTIMIZER_STATE}": common,
    }
    for kind, table in state.states.items():
        stem = MASTER_STEM if kind == MASTER else kind
        for name, tensor in table.items() if kind != STEP else ():
            trees[f"{PARAMETERS}/{name}/{stem}.pt"] = {"param": slots[tensor.name]}
    trees |= {f"{PARAMETERS}/{name}/{STEP}.pt": count for name, count in counts.items()}
    return {f"{_tag(state)}/{name}": torch_skeleton.lay_out(tree) for name, tree in trees.items()}


def _has_scaler(state: TrainingState[Tensor]) -> bool:
    """Only DeepSpeed's own is of use to it."""
    return isinstance(scaler := state.values.get(LOSS_SCALER), Opaque) and scaler.tree is not None


def _optimizer_state(state: TrainingState[Tensor], counts: Mapping[str, Any]) -> dict[str, Any]:
    """Stage 3 reads the inner table, and gives every group the settings of the first there. So that has no others."""
    groups = [
        {key: value for key, value in group.items() if not isinstance(value, Opaque)} | {"params": [number]}
        for number, group in enumerate(state.groups)
    ]
    first = next((counts[name] for group in state.groups for name in group["params"] if name in counts), None)
    inner = {"state": {} if first is None else {0: {STEP: first}}, "param_groups": [_shared_settings(groups)]}
    return {"ds_version": _VERSION, "param_groups": groups, "optimizer_state_dict": inner}


def _model_states(
    state: TrainingState[Tensor], slots: Mapping[str, TensorSlot], keys: Mapping[str, Keys]
) -> dict[str, Any]:
    rest: dict[str, Any] = {name: slots[tensor.name] for name, tensor in state.tensors.items()}
    for name, value in state.values.items():
        if not isinstance(value, Opaque) or value.tree is not None:
            rest[name] = value.tree if isinstance(value, Opaque) else value
    kept = [name for name in rest if name not in _RESERVED]
    nested = {(name,) if keys[name][0] in _RESERVED else keys[name]: rest[name] for name in kept}
    masters = state.states[MASTER]
    return {"lr_scheduler": None, **_unflatten(nested)} | {
        "module": {name: slots[state.weights[state.ties.get(name, name)].name] for name in state.weights},
        "param_shapes": [
            {name: pickler.torch_size(masters[name].shape) for name in group["params"]} for group in state.groups
        ],
        "shared_params": state.ties,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }


def _unflatten(leaves: Mapping[Keys, Any]) -> Any:
    """The tree with these leaves. Integer keys are places in a list."""
    if () in leaves:
        return leaves[()]
    branches: dict[str | int, dict[Keys, Any]] = {}
    for keys, leaf in leaves.items():
        branches.setdefault(keys[0], {})[keys[1:]] = leaf
    tree = {key: _unflatten(branch) for key, branch in branches.items()}
    return [tree[place] for place in range(len(tree))] if tree and set(tree) == set(range(len(tree))) else tree
