"""The sharding of a rule file: which rule a name falls under, its pipeline stage, and the name that a rank gives it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from layoutmath.checkpoint.metadata import Placement, Shape
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.base import Placements, Sharding
from layoutmath.checkpoint.sharding.patterns import Fields, Match, Pattern, PatternList
from layoutmath.checkpoint.sharding.wrappers import unwrapped, without_inner_wrappers
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

_MINDSPORE_STATE = ("adam_m", "adam_v", "moment1", "moment2", "moments", "accu_grads", "exp_avg", "exp_avg_sq")
_TORCH_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "sum", "step")

# The last star of each is the parameter's name.
MOMENTS = (
    *(f"{kind}.*" for kind in _MINDSPORE_STATE),
    *(f"*state.*.{kind}" for kind in _TORCH_STATE),
    *(f"*.{kind}" for kind in _TORCH_STATE),
)
# torch keeps the parameter `w` as `model.w`, and its moment as `optim.state.w.exp_avg`.
_MODEL = "model."


class Seat(NamedTuple):
    """Where a layer is: its stage, its chunk there, and its number within each of the two."""

    stage: int
    chunk: int
    in_stage: int
    in_chunk: int


@dataclass(frozen=True, eq=False)
class Rule:
    match: Pattern
    rename: Pattern
    layout: Layout | None  # on the first stage; `None` leaves the tensor out
    stages: tuple[int, ...] | None
    transpose: bool | Shape
    shape: Shape | None


class _State(NamedTuple):
    """The name `before + core + after`, read as that of some state of the parameter that the rules know as `owner`."""

    before: str
    core: str
    after: str
    owner: str

    def renamed(self, owner: str) -> str:
        """Its name once the parameter's is `owner`."""
        if owner == self.owner:
            core = self.core
        elif self.owner.endswith(self.core):
            core = owner.removeprefix(self.owner.removesuffix(self.core))
        else:
            core = unwrapped(owner)
        return self.before + core + self.after


@dataclass(kw_only=True)
class Rules(Sharding):
    label: str
    ranks: int | None
    rules: Sequence[Rule]
    moments: Sequence[Pattern]
    stages: Sequence[Mesh]
    seats: Sequence[Seat]  # of each layer; empty without a pipeline
    local: bool
    advice: str

    identifies = True

    def __post_init__(self) -> None:
        self.stage_of = {rank: stage for stage, mesh in enumerate(self.stages) for rank in mesh.ranks}
        self._renames = self.local or any(rule.rename.text != rule.match.text for rule in self.rules)
        self._by_match = PatternList([rule.match for rule in self.rules])
        self._by_rename = PatternList([rule.rename for rule in self.rules]) if self._renames else self._by_match
        self._by_moment = PatternList(self.moments)
        self._names: Collection[str] = ()
        self._parameters: dict[str, str] | None = None
        self._placements: dict[tuple[Rule, int, int | None, bool], Placements] = {}
        self._identities: dict[tuple[str, int, int], str] = {}

    def meet(self, names: Collection[str]) -> None:
        self._names, self._parameters = names, None

    def _parameters_by_core(self) -> dict[str, str]:
        """The names that were met, by what is left of them without wrappers. Only optimizer state needs this."""
        if self._parameters is None:
            names = sorted(name for name in self._names if not self._by_moment.matches(name))
            self._parameters = {unwrapped(name): name for name in reversed(names)}
        return self._parameters

    def _states(self, name: str) -> list[_State]:
        """The ways to read `name` as optimizer state."""
        moments = self._by_moment.matches(name)
        if not moments:
            return []
        spans = moments[0].spans
        span = spans[f"_{len(spans)}"]
        core = name[span]
        owners = (core, _MODEL + core, self._parameters_by_core().get(unwrapped(core), core))
        return [_State(name[: span.start], core, name[span.stop :], owner) for owner in dict.fromkeys(owners)]

    def _find(self, name: str) -> tuple[Match, str, _State | None] | None:
        """The first rule for `name` or for its parameter, the name that it matched, and in the second case how."""
        states = self._states(name)
        if not states and (matches := self._by_match.matches(name)):
            return matches[0], name, None
        readings = [*((state.owner, state) for state in states), (name, None)]
        for spell in (str, without_inner_wrappers):
            found = [
                (matches[0], spell(matched), state)
                for matched, state in readings
                if (matches := self._by_match.matches(spell(matched)))
            ]
            if found:
                return min(found, key=lambda option: option[0].position)
        return None

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        found = self._find(name)
        if found is None:
            raise LayoutError("no rule matches it; add one or a [default], or leave it out with --skip")
        match, matched, state = found
        rule = self.rules[match.position]
        if rule.layout is None:
            return name, ()
        seat = self._seat(int(matched[match.spans["layer"]])) if self.seats and "layer" in match.spans else None
        is_counter = state is not None and (ndim == 0 or state.after == ".step")
        key = rule, ndim, None if seat is None else seat.stage, is_counter
        placements = self._placements.get(key)
        if placements is None:
            placements = self._placements[key] = self._new_placements(rule.layout, *key)
        if not self._renames:
            return name, placements

        fields = match.fields(matched)
        if seat is not None:
            fields["chunk"] = str(seat.chunk)
            if self.local:
                fields["layer"] = str(_local_number(rule, seat))
        renamed = rule.rename.fill(fields)
        if renamed == matched:
            return name, placements
        return renamed if state is None else state.renamed(renamed), placements

    def _seat(self, layer: int) -> Seat:
        if layer >= len(self.seats):
            raise LayoutError(f"it is in layer {layer}, but the pipeline has {len(self.seats)} layers")
        return self.seats[layer]

    def _new_placements(self, layout: Layout, rule: Rule, ndim: int, stage: int | None, is_counter: bool) -> Placements:
        """`stage` is that of the tensor's layer. A counter, such as Adam's step, is whole beside its parameter."""
        stages = (rule.stages or range(len(self.stages))) if stage is None else [stage]
        meshes = [self.stages[stage] for stage in stages]
        if is_counter:
            return tuple(Placement(Layout(mesh)) for mesh in meshes)
        if layout.flat and rule.shape:  # the shard has one dim, whatever the tensor has
            ndim = len(rule.shape)
        axes = tuple(reversed(range(ndim))) if rule.transpose is True else rule.transpose or None
        if axes is not None and len(axes) != ndim:
            raise LayoutError(f"it has {ndim} dims, but its rule transposes by {list(axes)}")
        layouts = [layout.replace(mesh=mesh) for mesh in meshes]
        return tuple(Placement(layout, axes, declared=rule.shape) for layout in layouts)

    def may_give(self, name: str, rank: int) -> bool:
        found = self._find(name)
        if found is None:
            return True
        transpose = self.rules[found[0].position].transpose
        _, placements = self.place(name, len(transpose) if isinstance(transpose, tuple) else 0)
        return any(rank in placement.layout.mesh for placement in placements)

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        stage = self.stage_of[rank]
        if not self._renames:
            name = stored_name if self._is_stored_as(stored_name, stored_name, ndim, stage) else None
        elif (name := self._identities.get((stored_name, ndim, stage))) is None:
            name = self._undo_renaming(stored_name, ndim, stage)
        if name is None:
            raise LayoutError(
                f"the rules put no such name on stage {stage}; if stages number their layers from 0, set local = true"
            )
        return name

    def _is_stored_as(self, name: str, stored_name: str, ndim: int, stage: int) -> bool:
        placed_name, placements = self.place(name, ndim)
        for placement in placements:
            if placement.layout.mesh is self.stages[stage]:
                return placed_name == stored_name
        return not placements

    def _undo_renaming(self, stored_name: str, ndim: int, stage: int) -> str | None:
        """Undo each rule's renaming in turn, and accept the first name that the rules would store this way."""
        for name in chain(self._candidates(stored_name, stage), [stored_name]):
            if self._is_stored_as(name, stored_name, ndim, stage):
                self._identities[stored_name, ndim, stage] = name
                return name
        return None

    def _candidates(self, stored_name: str, stage: int) -> Iterator[str]:
        readings: list[tuple[str, _State | None]] = []
        for state in self._states(stored_name):
            readings += [(state.owner, state), (state.core, state)]  # a new name may have lost the parameter's prefix
        readings.append((stored_name, None))
        options = [(match, text, state) for text, state in readings for match in self._by_rename.matches(text)]
        for match, text, reading in sorted(options, key=lambda option: option[0].position):
            for name in self._originals(self.rules[match.position], match.fields(text), stage):
                if reading is None:
                    yield name
                else:
                    self._parameters_by_core().setdefault(unwrapped(name), name)
                    yield reading.renamed(name)

    def _originals(self, rule: Rule, fields: Fields, stage: int) -> Iterator[str]:
        """The names that `rule` may have stored with these fields."""
        if not (self.local and "layer" in fields):
            yield rule.match.fill(fields)
            return
        for layer, seat in enumerate(self.seats):
            if seat.stage == stage and _local_number(rule, seat) == int(fields["layer"]):
                yield rule.match.fill({**fields, "layer": str(layer)})

    def check_partial(self, ranks: Collection[int]) -> None:
        present = {self.stage_of[rank] for rank in ranks}
        if absent := [mesh.ranks[0] for stage, mesh in enumerate(self.stages) if stage not in present]:
            raise LayoutError(
                f"{self.label}: rules do not list a stage's tensors, so one rank of each stage is needed to tell them;"
                f" bring rank {listing(absent)}"
            )

    def check_complete(self, names: Collection[str]) -> None:
        found = filter(None, map(self._find, names if self.seats else ()))
        layers = {int(matched[match.spans["layer"]]) for match, matched, _ in found if "layer" in match.spans}
        if absent := [layer for layer in range(len(self.seats)) if layer not in layers]:
            raise LayoutError(f"{self.label} has {len(self.seats)} layers, but no tensor is of layer {listing(absent)}")


def _local_number(rule: Rule, seat: Seat) -> int:
    return seat.in_chunk if "chunk" in rule.rename.fields else seat.in_stage
