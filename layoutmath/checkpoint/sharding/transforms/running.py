"""Run a rule file's transforms on a checkpoint, forwards or backwards. Optimizer state follows its parameter."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from layoutmath.checkpoint.contents.chunks import Chunk, Ranges, Reader
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Keys, Shape, Tensor, stored_tensor
from layoutmath.checkpoint.contents.values import same_value
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.language.moments import Moments, State
from layoutmath.checkpoint.sharding.language.patterns import Fields, Pattern, PatternList
from layoutmath.checkpoint.sharding.transforms.operations import OPERATIONS, Run
from layoutmath.checkpoint.sharding.transforms.quantised import check_scales_follow
from layoutmath.checkpoint.sharding.transforms.steps import Step
from layoutmath.checkpoint.sharding.wrappers import unwrapped
from layoutmath.checkpoint.storage.base import Bytes
from layoutmath.checkpoint.transforms import address_of, rename, with_tensors
from layoutmath.errors import LayoutError


class Transforms:
    """The steps of the rule file `label`, in order; its patterns for optimizer state; and the model's FP8 `block`."""

    def __init__(self, label: str, steps: Sequence[Step], moments: Sequence[Pattern], block: Shape | None) -> None:
        self.label, self.steps, self.moments, self.block = label, steps, moments, block
        self._moments = Moments(moments)
        self._targets = PatternList([target for step in steps for target in step.targets])

    def apply(self, checkpoint: Checkpoint, runs: list[Run] | None = None) -> Checkpoint:
        """What each operation takes and makes is added to `runs`."""
        return self._run(checkpoint, self.steps, runs)

    def undo(self, checkpoint: Checkpoint) -> Checkpoint:
        return self._run(checkpoint, [step.inverse() for step in reversed(self.steps)])

    def may_give(self, name: str) -> bool:
        """Whether a step may have made this name, or that of its parameter."""
        texts = [name, *(state.owner for state in self._moments.readings(name))]
        return any(self._targets.matches(text) for text in texts)

    def _run(self, checkpoint: Checkpoint, steps: Sequence[Step], runs: list[Run] | None = None) -> Checkpoint:
        for step in steps:
            try:
                if not step.applies_to(checkpoint.tensors):
                    continue
                groups = find_groups(step, [*checkpoint.tensors, *checkpoint.values], self.moments)
                before, own = checkpoint, list[Run]()
                checkpoint = _run_step(step, checkpoint, groups, own) if groups else checkpoint
                check_scales_follow(own, before.tensors, self.block)
                if runs is not None:
                    runs += own
            except LayoutError as error:
                raise LayoutError(
                    f"{self.label}: {'undoing ' if step.is_undoing else ''}{step.origin}: {error}"
                ) from None
            if step.is_own and not groups and not checkpoint._origin.missing_ranks:
                warnings.warn(
                    f"{self.label}: {step.origin} finds no tensor like {step.sources[0].text!r}", stacklevel=2
                )
        return checkpoint


class Operands(NamedTuple):
    """The names that one run of an operation takes, by their position; of parameters, or of one `state` of them."""

    members: dict[int, str]
    fields: Fields
    state: State | None

    def in_order(self, step: Step) -> list[str]:
        count = max(self.members) + 1 if step.kind == "stack" else len(step.sources)
        absent = next((position for position in range(count) if position not in self.members), None)
        if absent is not None:
            number = {step.index or "": str(absent)}
            name = self.spelled(step.sources[0 if step.index else absent].fill({**self.fields, **number}))
            raise LayoutError(f"there is {next(iter(self.members.values()))!r}, but no {name!r}")
        return [self.members[position] for position in range(count)]

    def spelled(self, parameter: str) -> str:
        return parameter if self.state is None else self.state.renamed(parameter)


def find_groups(step: Step, names: Sequence[str], patterns: Sequence[Pattern]) -> list[Operands]:
    """Those of parameters come first."""
    moments = Moments(patterns, names)
    groups: dict[object, Operands] = {}
    for name in names:
        states = moments.readings(name)
        if states and step.kind == "cast":  # moments keep their own precision
            continue
        for text, state in (*((state.owner, state) for state in states), (name, None)):
            if matches := step.patterns.matches(text):
                fields = matches[0].fields(text)
                position = int(fields.pop(step.index or "")) if step.kind == "stack" else matches[0].position
                key = state and (state.before, state.after), *sorted(fields.items())
                other = groups.setdefault(key, Operands({}, fields, state)).members.setdefault(position, name)
                if other != name:
                    raise LayoutError(f"{other!r} and {name!r} would be the same part of one tensor")
                break
    return sorted(groups.values(), key=lambda group: group.state is not None)


def _run_step(step: Step, checkpoint: Checkpoint, groups: Sequence[Operands], runs: list[Run]) -> Checkpoint:
    successors: dict[str, list[str]] = {}  # for each name that is taken, those that it goes into
    counts: dict[str, int] = {}  # how many tensors each parameter became
    tensors: dict[str, list[Tensor]] = {}  # the new ones, by the name whose place they take
    values: dict[str, Any] = {}
    for group in groups:
        is_tensor = [name in checkpoint.tensors for name in group.members.values()]
        if group.state is None and not any(is_tensor):  # a setting that only looks like a parameter
            continue
        names = group.in_order(step)
        try:
            if not all(is_tensor) or (group.state and group.state.is_counter(len(checkpoint.tensors[names[0]].shape))):
                count = counts.get(unwrapped(group.state.owner if group.state else ""), len(step.targets))
                made = [_one_counter(checkpoint, names)] * count
            else:
                parts = [checkpoint.tensors[name] for name in names]
                made = list(OPERATIONS[step.kind].run(parts, step.options(group.fields)))
                counts[unwrapped(names[0])] = len(made)
        except LayoutError as error:
            raise LayoutError(f"tensor {names[0]!r}: {error}") from None
        new_names = [group.spelled(name) for name in step.target_names(group.fields, len(made))]
        successors |= dict.fromkeys(names, new_names)
        if all(is_tensor):
            tensors[names[0]] = list(map(rename, made, new_names))
            taken = [checkpoint.tensors[name] for name in names]
            runs.append(Run(step.kind, step.options(group.fields), taken, tensors[names[0]]))
        else:
            values |= zip(new_names, made, strict=True)

    listed = [
        new
        for name, old in checkpoint.tensors.items()
        for new in (tensors.get(name, ()) if name in successors else [old])
    ]
    kept = {name: value for name, value in checkpoint.values.items() if name not in successors}
    return _with_names(replace(with_tensors(checkpoint, listed), values=kept | values), successors, step)


def _one_counter(checkpoint: Checkpoint, names: Sequence[str]) -> Any:
    """A count of steps for parameters that become one, or for each of the parts of one."""
    if names[0] in checkpoint.values:
        first = checkpoint.values[names[0]]
        if all(name in checkpoint.values and same_value(checkpoint.values[name], first) for name in names):
            return first
    elif len({(t.dtype, t.shape) if t else None for t in map(checkpoint.tensors.get, names)}) == 1:
        counters = [checkpoint.tensors[name] for name in names]
        if len(counters) == 1:
            return counters[0]
        return stored_tensor(names[0], counters[0]._kind.dtype, counters[0].shape, WHOLE, {0: (_Agreed(counters), 0)})
    raise LayoutError(_Agreed.complaint(names))


class _Agreed(Chunk):
    """The bytes that several small tensors must all have."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.names, self.size = [tensor.name for tensor in tensors], tensors[0].nbytes
        self.addresses = [address_of(tensor) for tensor in tensors]

    def __str__(self) -> str:
        return str(self.addresses[0][0])

    @staticmethod
    def complaint(names: Sequence[str]) -> str:
        return f"{listing(names, 3)} differ, so their parameters cannot become one; keep only the weights with --only"

    def read_ranges(self, ranges: Ranges, out: Bytes, reader: Reader) -> None:
        copies = np.zeros((len(self.addresses), self.size), np.uint8)
        for (chunk, offset), copy in zip(self.addresses, copies, strict=True):
            chunk.read(Ranges.one(offset, self.size).as_boxes(), copy, reader)
        if reader.dry:
            return
        if (copies != copies[0]).any():
            raise LayoutError(self.complaint(self.names))
        for start, buffer in ranges.buffers(out):
            buffer[:] = copies[0, start : start + len(buffer)]


def _with_names(checkpoint: Checkpoint, successors: Mapping[str, Sequence[str]], step: Step) -> Checkpoint:
    """Bring up to date all else that names parameters: an optimizer's groups, ties, and the keys of a saved tree."""
    by_core = {unwrapped(name): name for name in successors}

    def follow(member: str) -> Iterable[str]:
        name = by_core.get(unwrapped(member))
        if name is None:
            return [member]
        return [State("", member, "", name).renamed(new) for new in successors[name]]

    values = dict(checkpoint.values)
    for name, value in values.items():
        if name.endswith((".params", ".param_names")) and isinstance(value, list) and {*map(type, value)} == {str}:
            values[name] = list(dict.fromkeys(new for member in value for new in follow(member)))
    origin = checkpoint._origin
    ties: dict[str, str] = {}
    for alias, owner in origin.ties.items():
        aliases, owners = successors.get(alias, [alias]), successors.get(owner, [owner])
        are_treated_alike = step.kind == "rename" or (alias in successors) == (owner in successors)
        if are_treated_alike and len(aliases) == len(owners) == 1:
            ties[aliases[0]] = owners[0]
    keys = {new: _rekeyed(old, new) for name, old in origin.keys.items() for new in successors.get(name, [name])}
    return replace(checkpoint, values=values, _origin=replace(origin, ties=ties, keys=keys))


def _rekeyed(keys: Keys, name: str) -> Keys:
    """The keys that lead to a new name: the old ones around it, and one for all that has changed."""
    before: list[Any] = []
    after: list[Any] = []
    rest = list(keys)
    if ".".join(map(str, keys)) == name:
        return keys
    while len(rest) > 1 and name.startswith(f"{rest[0]}."):
        name = name.removeprefix(f"{rest[0]}.")
        before.append(rest.pop(0))
    while len(rest) > 1 and name.endswith(f".{rest[-1]}"):
        name = name.removesuffix(f".{rest[-1]}")
        after.insert(0, rest.pop())
    return (*before, name, *after)
