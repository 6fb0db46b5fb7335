"""The sharding of a rule file: which rule a name falls under, its pipeline stage, and the name that a rank gives it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.base import Sharding
from layoutmath.checkpoint.sharding.patterns import Fields, Pattern
from layoutmath.checkpoint.stored import Placement, Shape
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


@dataclass(frozen=True)
class Rule:
    match: Pattern
    rename: Pattern
    layout: Layout | None  # on the first stage; `None` leaves the tensor out
    stages: tuple[int, ...] | None
    transpose: bool | Shape
    shape: Shape | None


class _Reading(NamedTuple):
    """A name as that of the parameter `added + core`, or of some state that follows this parameter."""

    before: str
    core: str
    after: str
    added: str

    def with_parameter(self, parameter: str) -> str:
        return self.before + parameter.removeprefix(self.added) + self.after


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

    def __post_init__(self) -> None:
        self.stage_of = {rank: stage for stage, mesh in enumerate(self.stages) for rank in mesh.ranks}
        self.identities: dict[tuple[str, int, int], str] = {}

    def _readings(self, name: str) -> Iterator[_Reading]:
        for moment in self.moments:
            if fields := moment.match(name):
                star = f"_{len(fields)}"
                before, _, after = moment.fill({**fields, star: "\0"}).rpartition("\0")
                yield from (_Reading(before, fields[star], after, added) for added in ("", _MODEL))
                break
        yield _Reading("", name, "", "")

    def _find(self, name: str) -> tuple[Rule, _Reading, Fields] | None:
        readings = list(self._readings(name))
        for rule in self.rules:
            for reading in readings:
                if (fields := rule.match.match(reading.added + reading.core)) is not None:
                    return rule, reading, fields
        return None

    def place(self, name: str, ndim: int) -> list[Placement]:
        found = self._find(name)
        if found is None:
            raise LayoutError("no rule matches it; add one or a [default], or leave it out with --skip")
        rule, reading, fields = found
        if rule.layout is None:
            return []
        stages = rule.stages or range(len(self.stages))
        if self.seats and "layer" in fields:
            if int(fields["layer"]) >= len(self.seats):
                raise LayoutError(f"it is in layer {fields['layer']}, but the pipeline has {len(self.seats)} layers")
            seat = self.seats[int(fields["layer"])]
            stages = (seat.stage,)
            fields["chunk"] = str(seat.chunk)
            if self.local:
                fields["layer"] = str(_local_number(rule, seat))
        stored_name = reading.with_parameter(rule.rename.fill(fields))
        if reading.core != name and (ndim == 0 or reading.after == ".step"):  # a counter beside its parameter
            return [Placement(stored_name, Layout(self.stages[stage])) for stage in stages]
        if rule.layout.flat and rule.shape:  # the shard has one dim, whatever the tensor has
            ndim = len(rule.shape)
        axes = tuple(reversed(range(ndim))) if rule.transpose is True else rule.transpose or None
        if axes is not None and len(axes) != ndim:
            raise LayoutError(f"it has {ndim} dims, but its rule transposes by {list(axes)}")
        layouts = (Layout(self.stages[stage], rule.layout.dims, flat=rule.layout.flat) for stage in stages)
        return [Placement(stored_name, layout, axes, declared=rule.shape) for layout in layouts]

    def may_give(self, name: str, rank: int) -> bool:
        found = self._find(name)
        ndim = len(found[0].transpose) if found and isinstance(found[0].transpose, tuple) else 0
        return found is None or any(rank in placement.layout.mesh for placement in self.place(name, ndim))

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        key = stored_name, ndim, self.stage_of[rank]
        if key not in self.identities:
            self.identities[key] = self._identify(*key)
        return self.identities[key]

    def _identify(self, stored_name: str, ndim: int, stage: int) -> str:
        """Undo each rule's renaming in turn, and accept the first name that the rules would store this way."""
        for name in self._candidates(stored_name, stage):
            placements = self.place(name, ndim)
            if not placements or any(
                placement.name == stored_name and placement.layout.mesh == self.stages[stage]
                for placement in placements
            ):
                return name
        self.place(stored_name, ndim)
        raise LayoutError(
            f"the rules put no such name on stage {stage}; if stages number their layers from 0, set local = true"
        )

    def _candidates(self, stored_name: str, stage: int) -> Iterator[str]:
        readings = list(self._readings(stored_name))
        for rule in self.rules:
            for reading in readings:
                for parameter in dict.fromkeys([reading.added + reading.core, reading.core]):
                    fields = rule.rename.match(parameter)
                    if fields is None:
                        continue
                    if not (self.local and "layer" in fields):
                        yield reading.with_parameter(rule.match.fill(fields))
                        continue
                    for layer, seat in enumerate(self.seats):
                        if seat.stage == stage and _local_number(rule, seat) == int(fields["layer"]):
                            yield reading.with_parameter(rule.match.fill({**fields, "layer": str(layer)}))

    def check_partial(self, ranks: Collection[int]) -> None:
        present = {self.stage_of[rank] for rank in ranks}
        if absent := [mesh.ranks[0] for stage, mesh in enumerate(self.stages) if stage not in present]:
            raise LayoutError(
                f"{self.label}: rules do not list a stage's tensors, so one rank of each stage is needed to tell them;"
                f" bring rank {listing(absent)}"
            )

    def check_complete(self, names: Collection[str]) -> None:
        layers = {int(found[2]["layer"]) for name in names if (found := self._find(name)) and "layer" in found[2]}
        if absent := [layer for layer in range(len(self.seats)) if layer not in layers]:
            raise LayoutError(f"{self.label} has {len(self.seats)} layers, but no tensor is of layer {listing(absent)}")


def _local_number(rule: Rule, seat: Seat) -> int:
    return seat.in_chunk if "chunk" in rule.rename.fields else seat.in_stage
