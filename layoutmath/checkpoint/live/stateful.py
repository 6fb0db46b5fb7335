"""Objects that give and take their state: torch's modules and optimizers, schedulers, and the like.

The keys are those of torch's `get_state_dict`: a parameter has its own name, without the wrappers of DDP,
`torch.compile` and activation checkpointing, and an optimizer's state stands under that name.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Checkpoint, Keys, Tensor
from layoutmath.checkpoint.sharding.wrappers import without_inner_wrappers
from layoutmath.checkpoint.training import trees
from layoutmath.core.libraries import TORCH
from layoutmath.errors import LayoutError


class Opened(NamedTuple):
    state: Any
    restore: Callable[[Any], object]
    owners: Mapping[str, int] = {}  # for the keys of which one rank's copy replaces the others', torch's number for it


class ParameterName(NamedTuple):
    in_module: str
    in_state: str


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _ddp_of(module: Any) -> Any:
    inner = getattr(module, "_orig_mod", module)
    return inner if _is_a(inner, "torch.nn.parallel", "DistributedDataParallel") else None


def _without_ddp(module: Any) -> Any:
    return module if (ddp := _ddp_of(module)) is None else ddp.module


def parameter_names(objects: Iterable[tuple[Keys, Any]]) -> dict[int, ParameterName]:
    """By the id of each parameter of the modules among these."""
    names = {}
    for keys, module in objects:
        if not _is_a(module, "torch.nn", "Module"):
            continue
        for part in module.modules():
            if _is_a(part, "torch.distributed.fsdp", "FSDPModule"):
                part.reshard()  # after an evaluation it holds gathered copies, which no optimizer knows
        for wrapped, parameter in _without_ddp(module).named_parameters():
            name = without_inner_wrappers(wrapped)
            names[id(parameter)] = ParameterName(name, trees.name_of((*keys, name)))
    return names


def open_stateful(
    value: Any, keys: Keys, names: Callable[[], Mapping[int, ParameterName]], stored: Checkpoint | None
) -> Opened:
    """`names` gives `parameter_names`. `stored` is the checkpoint that is to be loaded, if one is."""
    if _is_a(value, "torch.nn", "Module"):
        return _open_module(_without_ddp(value))._replace(owners=_buffer_owners(_ddp_of(value)))
    # An optimizer that wraps another has a state dict of its own making.
    if _is_a(value, "torch.optim", "Optimizer") and _has_torchs_state_dict(value):
        return _Optimizer(value, keys, names(), stored).open()
    return Opened(value.state_dict(), value.load_state_dict)


def _has_torchs_state_dict(optimizer: Any) -> bool:
    return type(optimizer).state_dict is sys.modules["torch.optim"].Optimizer.state_dict


def _open_module(module: Any) -> Opened:
    state = module.state_dict()
    wrapped = {without_inner_wrappers(key): key for key in state}

    def restore(loaded: Mapping[str, Any]) -> None:
        state.update({wrapped[key]: loaded[key] for key in wrapped})
        module.load_state_dict(state)  # for its hooks and its extra state; the tensors are its own already

    return Opened({key: state[own] for key, own in wrapped.items()}, restore)


def _buffer_owners(ddp: Any) -> dict[str, int]:
    """Batch statistics drift apart in each step, until DDP's next forward pass gives all ranks those of its first."""
    if ddp is None or not ddp.broadcast_buffers:
        return {}
    first = sys.modules["torch.distributed"].get_global_rank(ddp.process_group, 0)
    return dict.fromkeys(map(without_inner_wrappers, ddp.named_module_buffers), first)


class _Optimizer:
    """Its parameters go by their names if each has one of its own, or else by their numbers, as torch has them."""

    def __init__(
        self, optimizer: Any, keys: Keys, names: Mapping[int, ParameterName], stored: Checkpoint | None
    ) -> None:
        self.optimizer, self.stored, self.name = optimizer, stored, trees.name_of(keys)
        self.front = "".join(f"{key}." for key in keys)
        self.numbered = optimizer.state_dict()
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.names = [names.get(id(parameter)) for parameter in self.parameters]
        numbers: list[str | int] = list(range(len(self.parameters)))
        named: list[str | int] = list(dict.fromkeys(name.in_module for name in self.names if name))
        self.keys = self._as_stored([named, numbers] if len(named) == len(numbers) else [numbers])

    def _as_stored(self, choices: list[list[str | int]]) -> list[str | int]:
        """The first choice of keys with which the groups are those of the checkpoint."""
        theirs = dict(self._stored_groups())
        for keys in choices:
            own = [{keys[number] for number in group["params"]} for group in self.numbered["param_groups"]]
            if not theirs or theirs == dict(enumerate(own)):
                return keys
        raise LayoutError(
            f"the parameter groups of {self.name!r} are not those of the checkpoint; build the optimizer as it was"
            f" built, and pass it with its model as it was saved, or leave it out with skip=[{self.name!r}]"
        )

    def _stored_groups(self) -> Iterator[tuple[int, set[Any]]]:
        """Each group's number and parameters. A format may keep the groups as one value, or as many."""
        groups = f"{self.front}param_groups."
        for name, value in () if self.stored is None else self.stored.values.items():
            if name.startswith(groups) or groups.startswith(f"{name}."):
                for keys, node in trees.walk(value, (name,)):
                    if match := re.fullmatch(rf"{re.escape(groups)}(\d+)\.params", trees.name_of(keys)):
                        yield int(match[1]), {key for _, _, key in trees.children_of(node, ()) if _is_key(key)}

    def open(self) -> Opened:
        state = {self.keys[number]: dict(own) for number, own in self.numbered["state"].items()}
        groups = [
            group | {"params": [self.keys[number] for number in group["params"]]}
            for group in self.numbered["param_groups"]
        ]
        if self.stored is not None:
            self._make_places(self.stored, state)
        return Opened({"state": state, "param_groups": groups}, self.restore)

    def _make_places(self, stored: Checkpoint, state: dict[Any, dict[str, Any]]) -> None:
        """An optimizer makes its state in its first step. So it gets a place for each state that the checkpoint has.

        What the checkpoint lacks stays in the state, so that it is either skipped or refused.
        """
        numbers = {f"{self.front}state.{key}": number for number, key in enumerate(self.keys)}
        for name in (*stored.tensors, *stored.values):
            fronts = accumulate(name.split("."), lambda front, key: f"{front}.{key}")
            if (front := next(filter(numbers.__contains__, fronts), None)) is None:
                continue
            places = state.setdefault(self.keys[numbers[front]], {})
            kind, is_nested, _ = name[len(front) + 1 :].partition(".")
            if is_nested:  # as the history of L-BFGS is
                places.setdefault(kind, None)
            elif name in stored.tensors and not TORCH.owns(places.get(kind)):
                places[kind] = self._new_state(numbers[front], stored, stored.tensors[name])
            elif name in stored.values and kind:
                places[kind] = None

    def _new_state(self, number: int, stored: Checkpoint, tensor: Tensor) -> Any:
        """One with its parameter's whole shape is cut as that is. Others, and the count of steps, are whole."""
        torch, dtype = sys.modules["torch"], TORCH.torch_dtype(tensor._kind.dtype.to_numpy())
        parameter, name = self.parameters[number], self.names[number]
        weight = stored.tensors.get(name.in_state, parameter) if name else parameter
        if tensor.shape == tuple(weight.shape) and not tensor.name.endswith(".step"):
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        return torch.empty(tensor.shape, dtype=dtype)

    def restore(self, loaded: Mapping[str, Any]) -> None:
        numbers = {key: number for number, key in enumerate(self.keys)}
        pairs = zip(loaded["param_groups"], self.numbered["param_groups"], strict=True)
        self.optimizer.load_state_dict(
            {
                "state": {numbers[key]: state for key, state in loaded["state"].items()},
                "param_groups": [own | group | {"params": own["params"]} for group, own in pairs],
            }
        )


def _is_key(value: Any) -> bool:
    return isinstance(value, str | int)
