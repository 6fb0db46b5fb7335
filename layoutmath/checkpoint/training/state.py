"""What a trainer resumes from, under the model's own names."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from layoutmath.checkpoint.contents.metadata import Keys
from layoutmath.checkpoint.parsing import listing
from layoutmath.errors import LayoutError

T = TypeVar("T")

WEIGHTS, MASTER, STEP = "weights", "master", "step"
MODEL_KEY, OPTIMIZER_KEY = "model", "optimizer"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # as transformers names them in a decoder


@dataclass
class TrainingState(Generic[T]):
    """`T` is a tensor.

    weights  the state dict as the model ran, buffers and frozen parameters included
    ties     for each further name of a weight, the name that owns it and has its optimizer state
    states   for each kind, such as `exp_avg`, `master` or `step`, a tensor for each parameter that has one
    scalars  likewise, the states that are plain values, as `step` is for some optimizers
    groups   the optimizer's settings, each with the names of its parameters as `params`
    tensors  those that belong to no parameter, such as a random generator's state, by their saved names
    values   the other plain values, such as the scheduler's, by their saved names
    unnamed  why the optimizer's state cannot be given to the parameters. It is then among `tensors` and `values`.
    """

    weights: dict[str, T] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    states: dict[str, dict[str, T]] = field(default_factory=dict)
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    tensors: dict[str, T] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    unnamed: str | None = None

    def require_names(self) -> None:
        if self.unnamed:
            raise LayoutError(self.unnamed)

    def masters(self) -> dict[str, T]:
        """The weights, with its master in place of each that has one."""
        masters = self.states.get(MASTER, {})
        return {name: masters.get(self.ties.get(name, name), weight) for name, weight in self.weights.items()} | masters

    def select(self, kind: str) -> dict[str, T]:
        """One tensor for each parameter: its weight, its master, or that state of the optimizer."""
        if kind == WEIGHTS and self.weights:
            return self.weights
        if kind != WEIGHTS:
            self.require_names()
        if kind == MASTER and (masters := self.masters()):
            return masters
        if kind not in self.states:
            present = dict.fromkeys([*([WEIGHTS, MASTER] if self.weights else []), *self.states])
            raise LayoutError(f"the checkpoint has no {kind!r}; it has {listing(present) or 'no tensor of a model'}")
        return self.states[kind]

    def tree(self) -> tuple[dict[Keys, T], dict[Keys, Any]]:
        """The tensors and the values, by their keys in the tree that torch's `get_state_dict` gives."""
        tensors: dict[Keys, T] = {(MODEL_KEY, name): weight for name, weight in self.weights.items()}
        tensors |= _state_keys(self.states) | {(name,): tensor for name, tensor in self.tensors.items()}
        values: dict[Keys, Any] = _state_keys(self.scalars) | {(name,): value for name, value in self.values.items()}
        for number, group in enumerate(self.groups):
            values |= {(OPTIMIZER_KEY, "param_groups", number, key): value for key, value in group.items()}
        return tensors, values


def _state_keys(states: dict[str, dict[str, T]]) -> dict[Keys, T]:
    return {
        (OPTIMIZER_KEY, "state", name, kind): state for kind, table in states.items() for name, state in table.items()
    }
