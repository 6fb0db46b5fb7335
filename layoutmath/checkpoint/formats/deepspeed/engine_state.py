"""Any trainer's state as DeepSpeed's engine has it, and warnings of what the engine will not take from the files.

Each parameter of the optimizer is in a group, and has a float32 master, every kind of state and a count of steps.
The engine takes a trained weight from its master, so in the module it is an empty tensor, as stage 3 saves it.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Real
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.checkpoint.contents.chunks import Absent
from layoutmath.checkpoint.contents.metadata import WHOLE, Tensor, stored_tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import array_tensor
from layoutmath.checkpoint.formats.deepspeed.files import MASTER_STEM, MODEL_STATES, OPTIMIZER_STATE
from layoutmath.checkpoint.formats.deepspeed.model_states import CONFIG, zero_setting
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.checkpoint.transforms.casting import cast_named, plain_floats
from layoutmath.core.kernels.cast import TARGETS
from layoutmath.errors import LayoutError

Group = dict[str, Any]
Tensors = Mapping[str, Tensor]

_FLOAT32 = dtypes.BY_NAME["float32"]
_MAX_FILE_NAME = 252  # bytes, before a suffix
_SUB_GROUP_SIZE = 10**9  # elements, past which stage 3 by default begins another flat buffer


def as_the_engine_has_it(state: TrainingState[Tensor]) -> TrainingState[Tensor]:
    masters = {name: master for name, master in state.masters().items() if name not in state.ties}
    moments = {kind: table for kind, table in state.states.items() if kind not in (MASTER, STEP)}
    trained = dict.fromkeys(name for table in state.states.values() for name in table)
    groups = _groups(state, masters, trained)
    parameters = [name for group in groups for name in group["params"]]
    _check_names(parameters, state.weights, moments)
    _check_states(state, masters, moments)

    states = {MASTER: {name: masters[name] for name in parameters}}
    for kind, table in moments.items():  # a parameter that never had a gradient has no state yet
        states[kind] = {name: table.get(name) or _zeros(masters[name]) for name in parameters}
    states = {kind: _in_float32(table) for kind, table in states.items()}
    counts = _counts(state, groups)
    scalars = {}
    if STEP in state.states:
        states[STEP] = {name: array_tensor(STEP, np.array(count, np.float32)) for name, count in counts.items()}
    else:
        scalars[STEP] = counts

    # Weights alone do not tell parameters from buffers, so each is written as both, but for the layers' matrices.
    emptied = trained or {name for name in parameters if name.endswith("weight") and len(masters[name].shape) > 1}
    module = {
        name: _empty(own) if name in emptied or name in state.ties else own for name, own in state.weights.items()
    }
    values = {"global_steps": max(counts.values(), default=0), "skipped_steps": 0} | state.values
    result = replace(state, weights=module, states=states, scalars=scalars, groups=groups, values=values)
    if moments:
        _warn_of_frozen([name for name in masters if name not in trained and masters[name].dtype in TARGETS])
    else:
        warnings.warn("there is no optimizer state to write; load it with load_optimizer_states=False", stacklevel=2)
    _warn_of_stages(result)
    return result


def shared_settings(groups: Sequence[Group]) -> Group:
    """Those in which all the groups agree."""
    first, *others = groups
    return {
        key: value
        for key, value in first.items()
        if key != "params" and all(key in other and same_value(other[key], value) for other in others)
    }


def _groups(state: TrainingState[Tensor], masters: Tensors, trained: Collection[str]) -> list[Group]:
    """The engine drops empty groups before it matches them with ours by number."""
    groups = [group | {"params": [name for name in group["params"] if name in masters]} for group in state.groups]
    listed = {name for group in groups for name in group["params"]}
    others = trained if trained or listed else plain_floats(masters)
    groups.append({"params": [name for name in others if name not in listed]})
    return [group for group in groups if group["params"]]


def _check_names(parameters: Sequence[str], weights: Collection[str], kinds: Collection[str]) -> None:
    if not parameters:
        raise LayoutError("it has no parameter for DeepSpeed to train")
    for name in parameters:
        if name not in weights:
            raise LayoutError(f"the optimizer has a state for {name!r}, which is not among the weights")
    for name in (*parameters, *kinds):
        is_taken = name in ("", ".", "..", OPTIMIZER_STATE) or (name == MASTER_STEM and name in kinds)
        if is_taken or "/" in name or "\0" in name or len(name.encode()) > _MAX_FILE_NAME:
            raise LayoutError(f"DeepSpeed makes a file's name of {name!r:.300}, which cannot be one; rename it")


def _check_states(state: TrainingState[Tensor], masters: Tensors, moments: Mapping[str, Tensors]) -> None:
    unfit = [(kind, name) for kind, table in state.scalars.items() if kind != STEP for name in table]
    for kind, table in moments.items():
        unfit += [
            (kind, name) for name, own in table.items() if name not in masters or own.shape != masters[name].shape
        ]
    if unfit:
        kind, name = unfit[0]
        raise LayoutError(
            f"ZeRO keeps only states with one value for each element, and {kind!r} of {name!r} is none;"
            f" leave it out with --skip '*.{kind}'"
        )


def _counts(state: TrainingState[Tensor], groups: Sequence[Group]) -> dict[str, int]:
    """The steps of each parameter. A group is one flat buffer, and so has one count."""
    saved = state.scalars.get(STEP, {}) | {name: sample(own)[0] for name, own in state.states.get(STEP, {}).items()}
    counts: dict[str, int] = {}
    for group in groups:
        found = [count for name in group["params"] if (count := saved.get(name, group.get(STEP))) is not None]
        if not all(isinstance(count, Real) and 0 <= float(count) < 1 << 62 for count in found):
            raise LayoutError(f"the optimizer's counts of steps are not all numbers: {listing(found, 3)}")
        own = set(map(int, found))
        if len(own) > 1:
            message = f"a group's parameters have taken {listing(sorted(own))} steps, but ZeRO counts once for all"
            warnings.warn(f"{message}; each gets {max(own)}", stacklevel=2)
        if own:
            counts |= dict.fromkeys(group["params"], max(own))
    # If any group has a count, the others have not taken a step yet.
    return {name: counts.get(name, 0) for group in groups for name in group["params"]} if counts else {}


def _in_float32(tensors: Tensors) -> dict[str, Tensor]:
    """Those that are narrower."""
    return cast_named(tensors, _FLOAT32, lambda tensor: tensor.dtype in ("bfloat16", "float16"))


def _zeros(like: Tensor) -> Tensor:
    return array_tensor(like.name, np.broadcast_to(np.float32(0), like.shape))


def _empty(like: Tensor) -> Tensor:
    return stored_tensor(like.name, like._kind.dtype, (0,), WHOLE, {0: (Absent(f"tensor {like.name!r}"), 0)})


def _warn_of_frozen(untrained: Sequence[str]) -> None:
    if untrained:
        warnings.warn(
            f"the optimizer has no state for {listing(untrained, 3)}; DeepSpeed restores buffers, but your program must"
            f" load frozen parameters itself, from 'module' in {MODEL_STATES}",
            stacklevel=2,
        )


def _warn_of_stages(state: TrainingState[Tensor]) -> None:
    """Of faults in how the engine loads any Universal checkpoint, where this one is open to them."""
    shared = shared_settings(state.groups)
    if own := sorted({key for group in state.groups for key in group} - {"params", *shared}):
        warnings.warn(
            f"the optimizer's groups differ in {listing(own)}, which stages 1 and 2 restore, but stage 3 cannot;"
            " there they stay as your program sets them",
            stacklevel=2,
        )
    elements = sum(prod(master.shape) for master in state.states[MASTER].values())
    if STEP in state.states and (len(state.groups) > 1 or elements > _SUB_GROUP_SIZE):
        warnings.warn(
            "stage 3 gives all its flat buffers one tensor for Adam's step, which then counts too fast; there, clone"
            " each 'step' in engine.optimizer.optimizer.state after loading",
            stacklevel=2,
        )
    if zero_setting(state.values.get(CONFIG), "round_robin_gradients"):
        warnings.warn(
            "the run has round_robin_gradients, with which DeepSpeed scrambles a Universal checkpoint as it loads it;"
            " resume without that setting",
            stacklevel=2,
        )
