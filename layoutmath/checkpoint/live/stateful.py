"""Objects that give and take their state: torch's modules and optimizers, schedulers, and the like.

The keys are those of torch's `get_state_dict`: a parameter has its own name, without the wrappers of DDP,
`torch.compile` and activation checkpointing, and an optimizer's state stands under that name.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from layoutmath.checkpoint.metadata import Checkpoint, Tensor
from layoutmath.checkpoint.sharding.wrappers import without_inner_wrappers
from layoutmath.core.libraries import TORCH
from layoutmath.errors import LayoutError


class Opened(NamedTuple):
    state: Any
    restore: Callable[[Any], object]


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _without_ddp(module: Any) -> Any:
    inner = getattr(module, "_orig_mod", module)
    return inner.module if _is_a(inner, "torch.nn.parallel", "DistributedDataParallel") else module


def parameter_names(objects: Iterable[Any]) -> dict[int, str]:
    """By the id of each parameter of the modules among these."""
    modules = [_without_ddp(value) for value in objects if _is_a(value, "torch.nn", "Module")]
    return {id(own): without_inner_wrappers(name) for module in modules for name, own in module.named_parameters()}


def open_stateful(value: Any, name: str, names: Callable[[], Mapping[int, str]], stored: Checkpoint | None) -> Opened:
    """`names` gives `parameter_names`. `stored` is the checkpoint that is to be loaded, if one is."""
    if _is_a(value, "torch.nn", "Module"):
        return _open_module(_without_ddp(value))
    if _is_a(value, "torch.optim", "Optimizer") and (own := _names_of_all(value, names())) is not None:
        return _Optimizer(value, name, own).open(stored)
    return Opened(value.state_dict(), value.load_state_dict)


def _open_module(module: Any) -> Opened:
    state = module.state_dict()
    wrapped = {without_inner_wrappers(key): key for key in state}

    def restore(loaded: Mapping[str, Any]) -> None:
        state.update({wrapped[key]: loaded[key] for key in wrapped})
        module.load_state_dict(state)  # for its hooks and its extra state; the tensors are its own already

    return Opened({key: state[own] for key, own in wrapped.items()}, restore)


def _names_of_all(optimizer: Any, names: Mapping[int, str]) -> list[str | int] | None:
    """A key for each of its parameters: the name if all have one of their own, or else the number, as torch has it.

    None for an optimizer that wraps another, and so has a state dict of its own making.
    """
    if type(optimizer).state_dict is not sys.modules["torch.optim"].Optimizer.state_dict:
        return None
    keys = [names.get(id(parameter)) for group in optimizer.param_groups for parameter in group["params"]]
    named: list[str | int] = [key for key in dict.fromkeys(keys) if key is not None]
    return named if len(named) == len(keys) else list(range(len(keys)))


class _Optimizer:
    def __init__(self, optimizer: Any, name: str, keys: list[str | int]) -> None:
        self.optimizer, self.name, self.keys = optimizer, name, keys
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.numbered = optimizer.state_dict()

    def open(self, stored: Checkpoint | None) -> Opened:
        state = {self.keys[number]: dict(own) for number, own in self.numbered["state"].items()}
        groups = [group | {"params": self._keys_in(group)} for group in self.numbered["param_groups"]]
        if stored is not None:
            state = self._like(stored, state)
        return Opened({"state": state, "param_groups": groups}, self.restore)

    def _keys_in(self, group: Mapping[str, Any]) -> list[str | int]:
        return [self.keys[number] for number in group["params"]]

    def _like(self, stored: Checkpoint, state: dict[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
        """An optimizer makes its state in its first step. So it gets a place for each state that the checkpoint has."""
        numbers, front = {str(key): number for number, key in enumerate(self.keys)}, f"{self.name}.state."
        places: dict[Any, dict[str, Any]] = {}
        for name in (*stored.tensors, *stored.values):
            rest = name[len(front) :] if name.startswith(front) else ""
            parameter, _, kind = rest.rpartition(".")
            if rest in numbers:  # all its state is one plain value
                places[self.keys[numbers[rest]]] = {}
            elif parameter in numbers:
                key = self.keys[numbers[parameter]]
                place = state.get(key, {}).get(kind)
                if name not in stored.tensors:
                    place = None
                elif not TORCH.owns(place):
                    place = _new_state(self.parameters[numbers[parameter]], stored.tensors[name])
                places.setdefault(key, {})[kind] = place
        # What the checkpoint lacks stays in the state, so that it is either skipped or refused.
        return {key: state.get(key, {}) | places.get(key, {}) for key in state | places}

    def restore(self, loaded: Mapping[str, Any]) -> None:
        own_groups = self.numbered["param_groups"]
        theirs = [sorted(map(str, group["params"])) for group in loaded["param_groups"]]
        if theirs != [sorted(map(str, self._keys_in(group))) for group in own_groups]:
            raise LayoutError(
                f"the parameter groups of {self.name!r} are not those of the checkpoint; build the optimizer as it was"
                f" built, and pass it with its model as it was saved, or leave it out with skip=[{self.name!r}]"
            )
        numbers = {key: number for number, key in enumerate(self.keys)}
        pairs = zip(loaded["param_groups"], own_groups, strict=True)
        self.optimizer.load_state_dict(
            {
                "state": {numbers[key]: state for key, state in loaded["state"].items()},
                "param_groups": [own | group | {"params": own["params"]} for group, own in pairs],
            }
        )


def _new_state(parameter: Any, stored: Tensor) -> Any:
    """One with its parameter's shape is cut as that is. Others, and the count of steps, are whole."""
    torch, dtype = sys.modules["torch"], TORCH.torch_dtype(stored._kind.dtype.to_numpy())
    if stored.shape == tuple(parameter.shape) and not stored.name.endswith(".step"):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return torch.empty(stored.shape, dtype=dtype)
