"""What Megatron saves beside tensors, read and written: its arguments, the iteration, and the optimizer's settings."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from layoutmath.checkpoint.contents.metadata import Opaque, Tensor
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import TorchFile, as_value
from layoutmath.checkpoint.formats.containers import pickles
from layoutmath.checkpoint.formats.megatron import names
from layoutmath.checkpoint.parsing import expect, listing
from layoutmath.checkpoint.training.state import STEP, TrainingState
from layoutmath.errors import LayoutError

ARGUMENTS, GROUPS, SCALER = "args", "optimizer.param_groups", "optimizer.grad_scaler"
TRAIN_STATE = "train_state.pt"
RESHARDABLE = "fully_reshardable"
REMAINDERS = (
    "the precision-aware optimizer has saved only the low bits of its masters, which is not read; take --only weights"
)
OF_EACH_RANK = Opaque("the state of each rank")


def values_of(state: Mapping[Any, Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """From the dict that was saved, without its models. Of the optimizer, this has the settings alone."""
    values = {}
    for key, value in state.items():
        if key == ARGUMENTS:
            values[key] = arguments_of(state)
        elif key == "optimizer":
            values |= optimizer_settings([value], weights)
        else:
            values[str(key)] = as_value(value)
    return values


def arguments_of(state: Mapping[Any, Any]) -> dict[str, Any]:
    """The trainer's command line. A member of an enum is given by its value, and any other object by its name."""
    arguments = pickles.simplify(state.get(ARGUMENTS))
    return {str(key): _argument(value) for key, value in arguments.items()} if isinstance(arguments, dict) else {}


def _argument(value: Any) -> Any:
    match value:
        case pickles.Call(arguments=(int() | str() as member,)):
            return member
    plain = as_value(value)
    return getattr(value, "name", plain.what) if isinstance(plain, Opaque) else plain


def counters_of(file: TorchFile) -> dict[str, Any]:
    """The samples that the run has seen. Newer releases keep them in `TRAIN_STATE`, but also look in the arguments."""
    saved = expect(file.tree, dict, f"{file}: what it holds")
    counters = {key: file.tensor(key, leaf) for key, leaf in saved.items() if str(key).endswith("_samples")}
    return {key: sample(counter).item() for key, counter in counters.items() if not counter.shape}


def has_remainders(arguments: Mapping[str, Any]) -> bool:
    """Whether what is saved as a master is the 16 bits that its weight lacks."""
    is_in_use = arguments.get("use_precision_aware_optimizer") and arguments.get("bf16")
    return bool(is_in_use and arguments.get("store_param_remainders", True))


def optimizer_settings(saved: list[Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The distinct groups of these saved optimizers, each with its `params`, and the scaler of their loss."""
    groups: dict[str, dict[str, Any]] = {}
    values = {}
    for optimizer in _optimizers(saved):
        if "grad_scaler" in optimizer:
            values[SCALER] = as_value(optimizer["grad_scaler"])
        if not isinstance(listed := optimizer.get("param_groups"), list):
            continue
        for group in map(as_value, listed):
            if isinstance(group, dict):
                # A rank without parameters in a group does not count its steps.
                settings = {key: value for key, value in group.items() if key not in ("params", "step")}
                groups.setdefault(repr(settings), {}).update(group)
    if groups:
        values[GROUPS] = with_members(list(groups.values()), weights)
    return values


def _optimizers(saved: Any) -> Iterator[dict[Any, Any]]:
    """Wrappers nest them, and a mixture of experts chains two."""
    if isinstance(saved, dict):
        yield saved
        saved = [value for key, value in saved.items() if key == "optimizer" or isinstance(key, int)]
    if isinstance(saved, list):
        for inner in saved:
            yield from _optimizers(inner)


def with_members(groups: list[dict[str, Any]], weights: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """No file lists them. Megatron decays all but vectors, and experts that it deals out have their own groups."""
    has_expert_groups = any(group.get("is_expert_parallel") for group in groups)
    kinds = [(group.get("wd_mult") != 0, bool(group.get("is_expert_parallel"))) for group in groups]
    members: dict[tuple[bool, bool], list[str]] = {kind: [] for kind in kinds}
    if len(members) == len(groups):  # else the trainer had rules of its own
        for name, weight in weights.items():
            kind = len(weight.shape) - names.stacked_dims(name) > 1, has_expert_groups and names.is_of_experts(name)
            if kind in members and names.is_trained(name):
                members[kind].append(name)
    return [group | {"params": members[kind]} for group, kind in zip(groups, kinds, strict=True)]


def with_optimizer(
    values: Mapping[str, Any], state: TrainingState[Tensor], *, is_own: bool, has_experts: bool
) -> dict[str, Any]:
    """The common state with all that the distributed optimizer resumes from, from Megatron's run or another's."""
    if not state.groups:
        raise LayoutError("the checkpoint lacks its optimizer's settings; leave that out with --only weights")
    values, step = dict(values), _step_of(state)
    if is_own:
        groups = [{key: value for key, value in group.items() if key != "params"} for group in state.groups]
    else:
        groups = [group | {STEP: step} for group in _translated_groups(state, has_experts)]
        values["opt_param_scheduler"] = _constant_schedule(groups[0]["max_lr"])
        warnings.warn(
            f"Megatron finds the optimizer's groups by their settings, and has its own schedule; resume with --lr"
            f" {groups[0]['max_lr']} --min-lr {groups[0]['min_lr']} --override-opt-param-scheduler --no-load-rng",
            stacklevel=2,
        )
    values.setdefault("iteration", step)
    scaler = {"grad_scaler": values.pop(SCALER)} if SCALER in values else {}
    chain = [
        {"optimizer": {"param_groups": own}, "param_state_sharding_type": RESHARDABLE, **scaler}
        for of_experts in (False, True)
        if (own := [group for group in groups if bool(group.get("is_expert_parallel")) == of_experts])
    ]
    return values | {"optimizer": chain[0] if len(chain) == 1 else dict(enumerate(chain))}


def _step_of(state: TrainingState[Tensor]) -> int:
    """Megatron counts one for all parameters."""
    steps = {group[STEP] for group in state.groups if STEP in group} | {*state.scalars.get(STEP, {}).values()}
    steps |= {sample(counter).item() for counter in state.states.get(STEP, {}).values()}
    if len(steps) != 1 or not all(isinstance(step, int | float) for step in steps):
        raise LayoutError("the optimizer has not one count of steps for all; leave it out with --only weights")
    return int(steps.pop())


def _translated_groups(state: TrainingState[Tensor], has_experts: bool) -> list[dict[str, Any]]:
    """Megatron finds its groups by these keys. It has one for matrices, and one without decay for vectors."""
    first = max(state.groups, key=lambda group: group.get("weight_decay") or 0)
    settings = {key: first.get(key) for key in ("lr", "betas", "eps")}
    if None in settings.values() or any(group.get(key) != first[key] for group in state.groups for key in settings):
        raise LayoutError(
            "the optimizer has not one lr, betas and eps for all parameters; leave it out with --only weights"
        )
    settings |= {
        "max_lr": first.get("initial_lr", first.get("max_lr", first["lr"])),
        "min_lr": first.get("min_lr", 0.0),
    }
    settings |= {"betas": tuple(first["betas"]), "bias_correction": True}
    settings |= {"lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True}
    decay = first.get("weight_decay") or 0.0
    _warn_of_other_decay(state, decay)
    return [
        settings | {"wd_mult": factor, "weight_decay": factor * decay, "is_expert_parallel": of_experts}
        for of_experts in ((False, True) if has_experts else (False,))
        for factor in (1.0, 0.0)
    ]


def _warn_of_other_decay(state: TrainingState[Tensor], decay: float) -> None:
    changed = [
        name
        for group in state.groups
        for name in filter(state.weights.__contains__, group["params"])
        if (group.get("weight_decay") or 0.0) != (decay if len(state.weights[name].shape) > 1 else 0.0)
    ]
    if changed:
        message = f"Megatron has a weight decay of {decay} for all matrices and none for vectors, which changes that of"
        warnings.warn(f"{message} {listing(changed, 3)}", stacklevel=2)


def _constant_schedule(rate: float) -> dict[str, Any]:
    """The trainer insists on one. `--override-opt-param-scheduler` puts its own in place of it."""
    lengths = {"lr_warmup_steps": 0, "lr_decay_steps": 1, "num_steps": 0}
    return {"max_lr": rate, "min_lr": 0.0, "lr_decay_style": "constant", **lengths}
