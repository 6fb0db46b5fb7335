"""Find the training state among the names that a trainer saved.

The weights stand under a root such as `app.model.`. A state of the optimizer is spelled in one of two ways:

    optimizer.state.PARAMETER.exp_avg    the kind last, as in torch
    opt_state.0.mu.PARAMETER             the kind first, as in optax, MindSpore and Megatron
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Protocol, TypeVar

from layoutmath.checkpoint.contents.metadata import Keys
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.wrappers import without_inner_wrappers
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.errors import LayoutError


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=Shaped)

# The keys under which trainers save a model, and those that may stand in front of one.
_MODEL_KEYS = {"model", "module", "state_dict", "model_state_dict", "model_state", "params", "net", "network"}
_OUTER_KEYS = {"app", "state", "train_state"}
# A model's own names may begin with `model.`, so in a flat file it is a root only if one of these follows it.
_AFTER_ROOT = ("model.", "module.", "transformer.", "lm_head.")
_OPTIMIZER = re.compile(r"(?:.*?\.)??(?:\w*optim\w*|opt)(?:\.\d+)?\.(?=state\.)")
_OPTIMIZER_KEYS = ("state.", "param_groups.")
_GROUPS = re.compile(r"(.*\.|)param_groups(?:\.|$)")
_LEADING_KINDS = {
    **dict.fromkeys(("exp_avg", "mu", "adam_m", "moment1"), "exp_avg"),
    **dict.fromkeys(("exp_avg_sq", "nu", "adam_v", "moment2"), "exp_avg_sq"),
    **dict.fromkeys(("momentum_buffer", "trace", "moments"), "momentum_buffer"),
    **dict.fromkeys(("param", "fp32_param"), MASTER),
}
_KIND_FIRST = re.compile(rf"(|(?:.*?\.)??(?:opt_state|optimizer)\.(?:.*?\.)??)({'|'.join(_LEADING_KINDS)})\.(.+)")
_NUMBERED = (
    "the optimizer numbers its parameters, and the checkpoint does not tell their names; take --only weights, or"
    " save the state that torch.distributed.checkpoint.state_dict.get_state_dict gives, or build the optimizer from"
    " named_parameters()"
)
_FLAT = (
    "the optimizer's state is in Megatron's flat buffers, which only its own files give an order; convert those,"
    " or take --only weights"
)


def is_flat_buffer(name: str) -> bool:
    """Whether it is one of Megatron's distributed optimizer, which has the states of many parameters."""
    return "optimizer.distributed." in name


def optimizer_root(name: str) -> str | None:
    """What stands before `state.` in the name of an optimizer's state, if that is spelled as torch does."""
    match = _OPTIMIZER.match(name) if ".state." in name else None
    return match[0] if match else None


def find(
    tensors: Mapping[str, T], values: Mapping[str, Any], keys: Mapping[str, Keys], ties: Mapping[str, str]
) -> TrainingState[T]:
    """All are by saved names. `keys` has the keys that were joined to a name, if the format keeps a tree."""
    found = TrainingState(tensors=dict(tensors), values=dict(values))
    optimizers = _optimizer_roots(tensors, values)
    for optimizer in optimizers:
        _take_optimizer(found, optimizer)
    for name, (front, kind, parameter) in _kinds_first(found.tensors).items():
        _add(found.states, kind, parameter, found.tensors.pop(name))
        if f"{front}count" in tensors:  # optax counts the steps once for all parameters
            found.states.setdefault(STEP, {})[parameter] = tensors[f"{front}count"]
            found.tensors.pop(f"{front}count", None)

    of_optimizers = ("opt_state.", *(f"{optimizer}{key}" for optimizer in optimizers for key in _OPTIMIZER_KEYS))
    candidates = [name for name in found.tensors if not name.startswith(of_optimizers) and not is_flat_buffer(name)]
    if any(map(is_flat_buffer, found.tensors)):
        found.unnamed = _FLAT
    trained = {name for table in found.states.values() for name in table}
    root = _root_of_parameters(candidates, trained)
    if root is None:
        root = _root_in_tree(candidates, keys) if keys else _root_of_flat_names(candidates, bool(optimizers))
    if not root and any(len(keys.get(name, (name,))) == 1 and len(tensors[name].shape) > 1 for name in candidates):
        candidates = [name for name in candidates if len(keys.get(name, (name,))) == 1]  # beside other subtrees
    own = {name: without_inner_wrappers(name)[len(root) :] for name in candidates if _is_under(name, root)}
    found.weights = {parameter: found.tensors.pop(name) for name, parameter in own.items()}
    if len(found.weights) < len(own):
        raise LayoutError("two weights have one name once their wrappers are taken off; skip one of the two models")
    found.ties = {own[alias]: own[owner] for alias, owner in ties.items() if alias in own and owner in own}
    return _without_common_wrapper(found)


def without_owner(names: Collection[str]) -> dict[str, str]:
    """Each name as transformers has it, where its model is an attribute of another module, as in Lightning."""
    owners = {name.partition(".")[0] for name in names}
    inner = {name: name.partition(".")[2] for name in names}
    is_owned = (
        len(owners) == 1 and owners <= _MODEL_KEYS and any(name.startswith(_AFTER_ROOT) for name in inner.values())
    )
    return inner if is_owned else {name: name for name in names}


def _is_under(name: str, root: str) -> bool:
    return without_inner_wrappers(name).startswith(root)


def _add(states: dict[str, dict[str, Any]], kind: str, parameter: str, state: Any) -> None:
    table = states.setdefault(kind, {})
    if parameter in table:
        raise LayoutError(f"two optimizers have a {kind!r} for the parameter {parameter!r}; skip one of them")
    table[parameter] = state


def _optimizer_roots(tensors: Iterable[str], values: Iterable[str]) -> list[str]:
    """What stands before `state.` and `param_groups.`, for each optimizer that is saved as torch's are."""
    roots = {match[1]: None for name in values if (match := _GROUPS.match(name))}
    return list(roots | dict.fromkeys(filter(None, map(optimizer_root, tensors))))


def _take_optimizer(found: TrainingState[T], root: str) -> None:
    """Move the states and the groups under `root` out of the other tensors and values."""
    in_groups = [name for name in found.values if f"{name}.".startswith(f"{root}param_groups.")]
    groups = _groups({name[len(f"{root}param_groups.") :]: found.values[name] for name in in_groups})
    names = _names_by_number(groups)
    moves = []
    for source, states in ((found.tensors, found.states), (found.values, found.scalars)):
        for name in source:
            if name.startswith(f"{root}state."):
                parameter, _, kind = name[len(f"{root}state.") :].rpartition(".")
                if parameter and parameter.partition(".")[0] not in _LEADING_KINDS:
                    moves.append((source, name, states, kind, names.get(parameter, parameter)))
    is_numbered = any(isinstance(name, int) for group in groups for name in group["params"])
    if is_numbered or (not groups and any(move[-1].isdigit() for move in moves)):
        found.unnamed = _NUMBERED
        return
    for source, name, states, kind, parameter in moves:
        _add(states, kind, without_inner_wrappers(parameter), source.pop(name))
    for name in in_groups:
        del found.values[name]
    found.values.pop(f"{root}state", None)  # empty, before the first step
    found.groups += [group | {"params": list(map(without_inner_wrappers, group["params"]))} for group in groups]


def _groups(values: dict[str, Any]) -> list[dict[str, Any]]:
    """From `NUMBER.KEY`, or from `PARAMETER.KEY` as torch's `flatten_optimizer_state_dict` has them."""
    if isinstance(values.get(""), list):
        tables = {str(number): dict(group) for number, group in enumerate(values[""]) if isinstance(group, dict)}
    else:
        tables = {}
        for name, value in values.items():
            owner, _, key = name.rpartition(".")
            tables.setdefault(owner, {})[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for owner, table in tables.items():
        if owner.isdigit():
            listed = table.get("params")
            names = [name for name in listed if isinstance(name, str | int)] if isinstance(listed, list | tuple) else []
            groups[owner.zfill(9)] = table | {"params": names}
        else:
            groups.setdefault(repr(sorted(table.items())), table | {"params": []})["params"].append(owner)
    return [groups[key] for key in (sorted(groups) if all(key.isdigit() for key in groups) else groups)]


def _names_by_number(groups: list[dict[str, Any]]) -> dict[str, str]:
    """An optimizer that was built from `named_parameters()` lists their names. They replace the numbers."""
    names: dict[str, str] = {}
    for group in groups:
        listed = group.get("param_names")
        if isinstance(listed, list) and [type(name) for name in listed] == [str] * len(group["params"]):
            names |= dict(zip(map(str, group["params"]), listed, strict=True))
            group["params"] = group.pop("param_names")
    return names


def _kinds_first(tensors: Mapping[str, T]) -> dict[str, tuple[str, str, str]]:
    """For each state that is spelled with its kind first: what is in front of it, the kind and the parameter."""
    found = {}
    for name in tensors:
        match = _KIND_FIRST.fullmatch(name)
        if match and (match[1] or (match[3] in tensors and tensors[match[3]].shape == tensors[name].shape)):
            found[name] = match[1], _LEADING_KINDS[match[2]], without_inner_wrappers(match[3])
    return found


def _root_of_parameters(names: Iterable[str], parameters: Collection[str]) -> str | None:
    """The one root of trainers' keys under which the most of the optimizer's parameters are weights."""
    if not parameters:
        return None
    counts: dict[str, int] = {}
    for name in map(without_inner_wrappers, names):
        root = ""
        for key in name.split("."):
            if name[len(root) :] in parameters:
                counts[root] = counts.get(root, 0) + 1
            if key not in _MODEL_KEYS and key not in _OUTER_KEYS:
                break
            root += f"{key}."
    return max(counts, key=counts.__getitem__, default=None)


def _leading_keys(keys: Iterable[str | int]) -> list[str]:
    """Those of a trainer, up to the last that stands for a model."""
    leading: list[str] = []
    for key in map(str, keys):
        if key not in _MODEL_KEYS and key not in _OUTER_KEYS:
            break
        leading.append(key)
    while leading and leading[-1] in _OUTER_KEYS:
        leading.pop()
    return leading


def _shared(paths: Sequence[Sequence[str]]) -> list[str]:
    """The keys with which all the paths begin."""
    return [keys[0] for keys in takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))]


def _joined(keys: Iterable[object]) -> str:
    return "".join(f"{key}." for key in keys)


def _root_in_tree(names: Collection[str], keys: Mapping[str, Keys]) -> str:
    """A state dict's own keys are the last ones. Without a known key, the root is what all the tensors share."""
    parents = {tuple(map(str, keys.get(name, (name,))[:-1])) for name in names}
    roots = [root for parent in parents if (root := _leading_keys(parent))]
    if roots and not _leading_keys(_shared(roots)):
        shown = listing(sorted({".".join(root) for root in roots}))
        raise LayoutError(f"the checkpoint has several models, under {shown}; skip all but one")
    return _joined(_shared(roots or list(parents)))


def _root_of_flat_names(names: Collection[str], has_optimizer: bool) -> str:
    bare = [without_inner_wrappers(name) for name in names]
    runs = [_leading_keys(name.split(".")[:-1]) for name in bare]
    beside_others = has_optimizer or any(name.startswith(("model.model.", "app.")) for name in bare)
    leading = _shared([run for run in runs if run or not beside_others])
    if leading and leading[-1] == "model":
        root = _joined(leading)
        is_own = not any(name[len(root) :].startswith(_AFTER_ROOT) for name in bare)
        if is_own and ("model" in leading[:-1] or not (beside_others or leading[0] in _OUTER_KEYS)):
            leading.pop()
    return _joined(leading)


def _without_common_wrapper(found: TrainingState[T]) -> TrainingState[T]:
    """DistributedDataParallel puts `module.` before every name, and Flax `params.`."""
    for wrapper in ("module.", "params."):
        names = [*found.weights, *(name for table in found.states.values() for name in table)]
        if not names or not all(name.startswith(wrapper) for name in names):
            continue

        def bare(table: Mapping[str, Any], wrapper: str = wrapper) -> dict[str, Any]:
            return {name.removeprefix(wrapper): entry for name, entry in table.items()}

        found.weights = bare(found.weights)
        found.ties = {alias: owner.removeprefix(wrapper) for alias, owner in bare(found.ties).items()}
        found.states = {kind: bare(table) for kind, table in found.states.items()}
        found.scalars = {kind: bare(table) for kind, table in found.scalars.items()}
        for group in found.groups:
            group["params"] = [name.removeprefix(wrapper) for name in group["params"]]
    return found
