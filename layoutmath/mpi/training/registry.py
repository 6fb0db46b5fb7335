"""The arrays that `Parameters` holds, and the exchanges that have been prepared for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutmath.core.arrays import as_operand, check_writable, like
from layoutmath.core.checks import as_int
from layoutmath.core.libraries import TORCH
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import movement, reductions
from layoutmath.mpi.engine.arguments import as_operands, check_reduction, extents
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import Spec

KINDS = ("weight", "statistic", "constant")


class Entry(NamedTuple):
    value: Any  # viewed anew in each call, since a tensor's storage can be replaced
    kind: str
    gradient: Any  # if it is always this array
    copies: int

    @property
    def has_grad(self) -> bool:
        """Whether its gradient is whatever `value.grad` is at the time."""
        return self.gradient is None and TORCH.owns(self.value)


class Registry:
    """For a communicator of so many `ranks`. All that it returns by name is in sorted order."""

    def __init__(self, ranks: int) -> None:
        self.entries: dict[str, Entry] = {}
        # The exchange, the arrays and their names of a plain `average_gradients()`, once nothing is left to check.
        self.fixed_average: tuple[Exchange, list[Any], dict[str, Any]] | None = None
        self._ranks = ranks
        self._exchanges: dict[Any, Exchange] = {}
        self._mirrored: list[tuple[Any, ...]] | None = None

    def add(self, name: str, array: Any, kind: str, gradient: Any = None, copies: int | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if name in self.entries:
            raise LayoutError(f"{name!r:.80} is registered already; remove it first")
        if kind not in KINDS:
            raise LayoutError(f"kind is {kind!r:.80}, but must be one of {', '.join(map(repr, KINDS))}")
        plain = averaged = _writable(array, repr(name))
        if gradient is not None:
            if kind != "weight":
                raise LayoutError(f"{name!r} is a {kind}, which has no gradient")
            averaged = _writable(gradient, f"the gradient of {name!r}")
            if averaged.shape != plain.shape:
                raise LayoutError(f"{name!r} has shape {plain.shape}, but its gradient has shape {averaged.shape}")
            if _is_grad_of(array, averaged):  # which `zero_grad()` will replace
                gradient = None
        if kind != "constant":
            try:
                check_reduction(averaged.dtype, "mean", "op", repr(name))
            except LayoutError:
                raise LayoutError(
                    f"{name!r} has dtype {averaged.dtype}, which cannot be averaged; add it with kind='constant'"
                ) from None
        copies = self._ranks if copies is None else as_int(copies, "copies", 1)
        if copies < self._ranks:
            raise LayoutError(f"copies is {copies}, but the {self._ranks} ranks of comm alone hold a copy each")
        self.entries[name] = Entry(array, kind, gradient, copies)
        self._exchanges, self.fixed_average = {}, None

    def remove(self, name: str) -> None:
        if name not in self.entries:
            raise LayoutError(f"{name!r:.80} is not registered")
        del self.entries[name]
        self._exchanges, self.fixed_average = {}, None

    def mirror(self, tensors: Mapping[str, tuple[Any, str]]) -> None:
        """Hold these tensors, with their kinds, and no others. `module.to()` changes a tensor and keeps its id."""
        wanted = [(name, id(x), kind, x.dtype, x.shape) for name, (x, kind) in tensors.items()]
        if wanted != self._mirrored:
            self.entries, self._exchanges, self._mirrored = {}, {}, None
            for name, (tensor, kind) in tensors.items():
                self.add(name, tensor, kind)
            self._mirrored = wanted

    def values(self, kind: str | None = None) -> dict[str, Any]:
        return {name: entry.value for name, entry in self._sorted(kind).items()}

    def weights_in_order(self) -> dict[str, Any]:
        """As they were added, which for a module is about the reverse of the order in which backward reaches them."""
        return {name: entry.value for name, entry in self.entries.items() if entry.kind == "weight"}

    def specs(self, kind: str | None, label: str) -> list[Spec]:
        values = self.values(kind)
        structure = _structure(values)
        return reductions.specs_of(structure, as_operands(structure, list(values.values()), label), label)

    # Gradients

    def has_fixed_gradients(self) -> bool:
        return all(entry.gradient is not None for entry in self._sorted("weight").values())

    def gradients(self, given: Any, missing: str) -> dict[str, Any]:
        """Every weight's. With `given`, no other is used: a registered array would hold an earlier step's."""
        weights = self._sorted("weight")
        if given is None:
            given = {name: entry.value.grad if entry.has_grad else entry.gradient for name, entry in weights.items()}
        if not isinstance(given, Mapping):
            raise TypeError(f"gradients must be a dict from names to arrays, not {type(given).__name__}")
        for name in given:
            if name not in weights:
                raise LayoutError(f"gradients has the key {name!r:.80}, which is not a registered weight")
        gradients = {name: given.get(name) for name in weights}
        for name, entry in weights.items():
            if gradients[name] is None:
                if missing == "error":
                    raise missing_gradient(name)
                template = as_operand(entry.value if entry.gradient is None else entry.gradient, repr(name), False)
                gradients[name] = like(np.zeros(template.shape, template.dtype), entry.value)
        return gradients

    def keep_gradients(self, gradients: Mapping[str, Any]) -> None:
        """An optimizer skips a tensor whose `.grad` is None, though other ranks' would step."""
        for name, gradient in gradients.items():
            entry = self.entries[name]
            if entry.has_grad and entry.value.requires_grad and entry.value.grad is None:
                entry.value.grad = gradient

    # Exchanges

    def broadcast(self, engine: Engine, root: int) -> Exchange:
        if ("broadcast", root) not in self._exchanges:
            specs, rule = self.specs(None, "parameters"), engine.bucket_mb["broadcast"]
            fields = reductions.array_fields(_structure(self.values()), specs, "parameters")
            call = Call("broadcast", (("root", root), *fields, ("buckets", rule)))
            inputs, outputs = (specs, []) if engine.rank == root else ([], specs)
            self._exchanges["broadcast", root] = movement.build_broadcast(engine, call, inputs, outputs, root, rule)
        return self._exchanges["broadcast", root]

    def all_reduce(self, engine: Engine, call: Call, op: str, kind: str) -> Exchange:
        """In place, of the statistics or of the weights' gradients."""
        if call not in self._exchanges:
            entries, label = self._sorted(kind), "gradients" if kind == "weight" else "statistics"
            structure = _structure(entries)
            templates = [entry.value if entry.gradient is None else entry.gradient for entry in entries.values()]
            copies = {str(name): entry.copies for name, entry in entries.items() if entry.copies != engine.size}
            self._exchanges[call] = reductions.build(
                engine,
                Call(call.name, (*call.fields, ("copies", copies))),
                structure,
                as_operands(structure, templates, label),
                op,
                engine.bucket_mb["all_reduce"],
                labels=(label, label),
            )
        return self._exchanges[call]

    def flat(self, engine: Engine, build: Callable[[Engine, Sequence[Spec]], Exchange]) -> Exchange:
        """One between the weights and the ranks' flat shares of them."""
        if build not in self._exchanges:
            self._exchanges[build] = build(engine, self.specs("weight", "weights"))
        return self._exchanges[build]

    def _sorted(self, kind: str | None) -> dict[str, Entry]:
        return {name: self.entries[name] for name in sorted(self.entries) if kind in (None, self.entries[name].kind)}


def read_missing(missing: Any) -> str:
    if missing not in ("error", "zero"):
        raise LayoutError(f"missing is {missing!r:.80}, but must be 'error' or 'zero'")
    return str(missing)


def missing_gradient(name: str) -> LayoutError:
    return LayoutError(f"the gradient of {name!r} is missing; missing='zero' counts it as zero")


def _structure(by_name: Mapping[str, Any]) -> Any:
    return dict, tuple(by_name), None


def _writable(array: Any, name: str) -> Any:
    """The operand of an array that later calls will write. A tensor's version must not yet say that one has."""
    if not TORCH.owns(array):
        return as_operand(array, name, True)
    operand = as_operand(array, name, False)
    check_writable(getattr(operand, "footprint", operand), name)
    return operand


def _is_grad_of(tensor: Any, operand: Any) -> bool:
    if not TORCH.owns(tensor) or not tensor.is_leaf or tensor.grad is None or tensor.grad.is_sparse:
        return False
    own, other = extents([as_operand(tensor.grad, "grad", False), operand])
    return own == other
