"""The sharding of a rule file: which rule a name falls under, which ranks hold it, and the name that they give it."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Checkpoint, Placement, Tensor
from layoutmath.checkpoint.parsing import listing
from layoutmath.checkpoint.sharding.base import Placements, Sharding
from layoutmath.checkpoint.sharding.language.expressions import Scope
from layoutmath.checkpoint.sharding.language.moments import Moments, State
from layoutmath.checkpoint.sharding.language.patterns import Fields, Match, Pattern, PatternList, mask_of
from layoutmath.checkpoint.sharding.rules import members
from layoutmath.checkpoint.sharding.rules.review import Census, copied_parts, torn_scales
from layoutmath.checkpoint.sharding.rules.rule import DEFAULT, Recipe, Rule
from layoutmath.checkpoint.sharding.rules.scales import is_quantised_part
from layoutmath.checkpoint.sharding.rules.stages import Experts, Pipeline, Seat, divide
from layoutmath.checkpoint.sharding.transforms.running import Transforms
from layoutmath.checkpoint.sharding.wrappers import without_inner_wrappers
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

_SAMPLED_NAMES = 256  # to tell one stray tensor from a model that the rules are not for

# A rule's match, the name that it matched, and if that is the name of a parameter, how it was read from its state's.
Found = tuple[Match, str, State | None]


class _Kind(NamedTuple):
    """All that decides a tensor's placements. A counter, such as Adam's step, is whole beside its parameter."""

    position: int
    member: str
    layer: int | None
    expert_group: int | None
    ndim: int
    is_counter: bool


@dataclass(kw_only=True)
class Rules(Sharding):
    identifies = True

    label: str
    ranks: int | None
    advice: str
    version: int
    mesh: Mesh
    pipeline: Pipeline
    experts: Experts
    rules: Sequence[Rule]
    moments: Sequence[Pattern]
    quantization: Mapping[str, Any] | None
    transforms: Transforms | None

    def __post_init__(self) -> None:
        self.has_transforms = self.transforms is not None
        self._stages = divide(self.mesh, self.pipeline.axis)
        self._expert_groups = [divide(stage, self.experts.axis) for stage in self._stages]
        self._home_of = {
            rank: (stage, group)
            for stage, groups in enumerate(self._expert_groups)
            for group, mesh in enumerate(groups)
            for rank in mesh.ranks
        }
        renamed = any(rule.rename is not rule.match for rule in self.rules)
        self._renames = renamed or self.pipeline.local or self.experts.local
        self._by_match = PatternList([rule.match for rule in self.rules])
        self._by_rename = PatternList([rule.rename for rule in self.rules]) if renamed else self._by_match
        self.meet(())

    def meet(self, names: Collection[str]) -> None:
        self._names = names
        self._moments = Moments(self.moments, names)
        self._members = members.members(self.quantization, lambda: any(name.endswith(".g_idx") for name in names))
        self._endings = {*members.WEIGHTS, *self._members}
        self._recipes: dict[tuple[Rule, int | None], Recipe] = {}
        self._conditions: dict[tuple[Rule, int | None], bool] = {}
        self._placements: dict[tuple[object, ...], Placements] = {}
        self._shared: dict[tuple[object, ...], Placements] = {}
        self._identities: dict[tuple[str, int, tuple[int, int]], str] = {}

    def transformed(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint if self.transforms is None else self.transforms.apply(checkpoint)

    def restored(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint if self.transforms is None else self.transforms.undo(checkpoint)

    def is_transformed(self, name: str) -> bool:
        return self.transforms is not None and self.transforms.may_give(name)

    # Finding a name's rule

    def _find(self, name: str) -> Found | None:
        """The first rule for `name` or for its parameter. Wrappers inside a name count only if a rule takes them."""
        states = self._moments.readings(name)
        if not states and (match := self._first(name)):
            return match, name, None
        readings = [*((state.owner, state) for state in states), (name, None)]
        for texts in (readings, [(without_inner_wrappers(text), state) for text, state in readings]):
            if found := [(match, text, state) for text, state in texts if (match := self._first(text))]:
                return min(found, key=lambda option: option[0].position)
        return None

    def _alike(self, name: str) -> Match | None:
        """The match of every name with the mask of `name`, if they all have that one: those of all experts, say."""
        if not self._moments.ignores_numbers(name) or self._by_match.tells_apart(name):
            return None
        first = self._first(name)
        tried = (match for match in self._by_match.matches(name) if first and match.position <= first.position)
        return None if any(self.rules[match.position].conditions for match in tried) else first

    def _first(self, name: str) -> Match | None:
        for match in self._by_match.matches(name):
            rule = self.rules[match.position]
            if rule.is_module and name[match.last_star] not in self._endings:
                continue
            if not rule.conditions or self._applies(rule, match.number("layer", name)):
                return match
        return None

    def _applies(self, rule: Rule, layer: int | None) -> bool:
        if (rule, layer) not in self._conditions:
            scope = self._scope(rule, layer)
            self._conditions[rule, layer] = all(map(scope.allows, rule.conditions))
        return self._conditions[rule, layer]

    def _scope(self, rule: Rule, layer: int | None) -> Scope:
        return Scope([{"layer": layer} if self.version > 1 else {}, *rule.scope.tables], self._names)

    def _unmatched(self, name: str) -> str:
        if self.quantization is not None or is_quantised_part(name):
            return (
                "no rule matches it, and the model is quantised; if it is part of a weight, it must be cut where that"
                " weight is: give a config.json with its quantization_config, or add a rule that does so"
            )
        matched = [self._find(other) is not None for other in islice(self._names, _SAMPLED_NAMES)]
        if 2 * sum(matched) < len(matched) and all(rule.entry is None for rule in self.rules):
            return (
                "no rule matches it, or most of the others; if they are a trainer's names, export the run with"
                " --format huggingface and split that, and else give the model's own config.json or a rule file"
            )
        return (
            "no rule matches it; add one that says how to cut it, or a [default] if every rank needs all of it,"
            " or leave it out with --skip if the model does not need it"
        )

    def rule_of(self, name: str) -> Rule | None:
        found = self._find(name)
        return None if found is None else self.rules[found[0].position]

    def reason(self, name: str) -> str:
        rule = self.rule_of(name)
        return "none" if rule is None else f"{rule.match.text!r}, {rule.origin}"

    # Placing a tensor

    def place(self, name: str, ndim: int) -> tuple[str, Placements]:
        found = self._find(name)
        if found is None:
            raise LayoutError(self._unmatched(name))
        match, matched, state = found
        rule, spans = self.rules[match.position], match.spans
        if rule.drops:
            return name, ()
        expert = int(matched[spans["expert"]]) if self.experts.axis and "expert" in spans else None
        kind = (
            match.position,
            matched[match.last_star] if rule.is_module else "",
            int(matched[spans["layer"]]) if "layer" in spans else None,
            None if expert is None else self.experts.seat(expert)[0],
            ndim,
            state is not None and state.is_counter(ndim),
        )
        placements = self._placements.get(kind)
        if placements is None:
            placements = self._placements[kind] = self._placements_of(_Kind(*kind))
        if not self._renames or (renamed := self._rename(rule, match.fields(matched))) == matched:
            return name, placements
        return renamed if state is None else state.renamed(renamed), placements

    def place_all(self, names: Sequence[str], ndims: Sequence[int]) -> Iterator[tuple[str, Placements]]:
        """Names with one mask are placed once for each layer and group of experts."""
        if self._renames:
            yield from super().place_all(names, ndims)
            return
        groups = {str(expert): seat[0] for expert, seat in enumerate(self.experts.seats)}
        by_mask: dict[bytes, tuple[slice, slice, dict[object, Placements]] | None] = {}
        for name, ndim in zip(names, ndims, strict=True):
            if (mask := mask_of(name)) not in by_mask:
                match = self._alike(name)
                by_mask[mask] = match and (match.span("layer"), match.span("expert"), {})
            if (entry := by_mask[mask]) is None:
                yield self.place(name, ndim)
                continue
            layer, expert, known = entry
            key = name[layer], groups.get(name[expert], name[expert]), ndim
            yield name, known.get(key) or known.setdefault(key, self.place(name, ndim)[1])

    def recipe(self, rule: Rule, layer: int | None) -> Recipe:
        """What `rule` says for that layer. Most say the same for all, and are worked out once."""
        recipe = self._recipes.get((rule, None)) or self._recipes.get((rule, layer))
        if recipe is None:
            scope = self._scope(rule, layer)
            recipe = rule.recipe(scope, self._stages[0], len(self._stages))
            if self.pipeline.axis and self.pipeline.axis not in recipe.layout.copy_axes:
                raise LayoutError("it cuts along the pipeline's axis")
            if self.experts.axis and "expert" in rule.match.fields and self.experts.axis not in recipe.layout.copy_axes:
                raise LayoutError("it is for one expert, and cuts along the experts' axis")
            self._recipes[rule, layer if "layer" in scope.consulted else None] = recipe
        return recipe

    def _placements_of(self, kind: _Kind) -> Placements:
        recipe = self.recipe(self.rules[kind.position], kind.layer)
        if self.pipeline.axis and kind.layer is not None:
            recipe = recipe._replace(stages=(self.pipeline.seat(kind.layer).stage,))
        key = recipe, kind._replace(position=0, layer=None)
        if key not in self._shared:
            self._shared[key] = self._new_placements(*key)
        return self._shared[key]

    def _new_placements(self, recipe: Recipe, kind: _Kind) -> Placements:
        layout, shape, axes = recipe.layout, recipe.shape, None
        if kind.is_counter:
            layout, shape = Layout(layout.mesh), None
        elif shape is not None and kind.member not in members.WEIGHTS:
            layout, shape = members.follow(self._members[kind.member], layout, shape, recipe.features, kind.ndim)
        elif recipe.transpose:
            ndim = (
                len(shape) if layout.flat and shape else kind.ndim
            )  # a flat shard has one dim, whatever the tensor has
            axes = tuple(reversed(range(ndim))) if recipe.transpose is True else recipe.transpose
            if len(axes) != ndim:
                raise LayoutError(f"it has {ndim} dims, but its rule transposes by {list(axes)}")
        meshes = [
            self._stages[stage] if kind.expert_group is None else self._expert_groups[stage][kind.expert_group]
            for stage in recipe.stages or range(len(self._stages))
        ]
        return tuple(Placement(layout.replace(mesh=mesh), axes, declared=shape) for mesh in meshes)

    def _rename(self, rule: Rule, fields: Fields) -> str:
        if self.pipeline.axis and "layer" in fields:
            seat = self.pipeline.seat(int(fields["layer"]))
            fields["chunk"] = str(seat.chunk)
            if self.pipeline.local:
                fields["layer"] = str(_local_number(rule, seat))
        if self.experts.local and "expert" in fields:
            fields["expert"] = str(self.experts.seat(int(fields["expert"]))[1])
        return rule.rename.fill(fields)

    def may_give(self, name: str, rank: int) -> bool:
        if (rule := self.rule_of(name)) is None:
            return True
        transpose = rule.table.get("transpose")
        _, placements = self.place(name, len(transpose) if isinstance(transpose, list) else 0)
        return any(rank in placement.layout.mesh for placement in placements)

    # From a rank's name back to the model's

    def identify(self, stored_name: str, ndim: int, rank: int) -> str:
        home = self._home_of[rank]
        if not self._renames:
            name = stored_name if self._is_stored_as(stored_name, stored_name, ndim, rank) else None
        elif (name := self._identities.get((stored_name, ndim, home))) is None:
            # Undo each rule's renaming in turn, and accept the first name that the rules would store this way.
            names = chain(self._candidates(stored_name, *home), [stored_name])
            if name := next((name for name in names if self._is_stored_as(name, stored_name, ndim, rank)), None):
                self._identities[stored_name, ndim, home] = name
        if name is None:
            raise LayoutError(
                f"the rules put no such name on stage {home[0]}, rank {rank}; if ranks number their layers or their"
                " experts from 0, set local = true"
            )
        return name

    def _is_stored_as(self, name: str, stored_name: str, ndim: int, rank: int) -> bool:
        placed_name, placements = self.place(name, ndim)
        for placement in placements:
            if rank in placement.layout.mesh:
                return placed_name == stored_name
        return not placements

    def _candidates(self, stored_name: str, stage: int, group: int) -> Iterator[str]:
        readings: list[tuple[str, State | None]] = []
        for state in self._moments.readings(stored_name):
            readings += [(state.owner, state), (state.core, state)]  # a new name may have lost the parameter's prefix
        readings.append((stored_name, None))
        options = [(match, text, state) for text, state in readings for match in self._by_rename.matches(text)]
        for match, text, reading in sorted(options, key=lambda option: option[0].position):
            rule = self.rules[match.position]
            for name in self._originals(rule, match.fields(text), stage, group):
                if rule.is_module and self._first(name) is None:
                    continue
                if reading is not None:
                    self._moments.add_parameter(name)
                yield name if reading is None else reading.renamed(name)

    def _originals(self, rule: Rule, fields: Fields, stage: int, group: int) -> Iterator[str]:
        """The names that `rule` may have stored with these fields, on that stage and in that group of experts."""
        if self.experts.local and "expert" in fields:
            if (expert := self._expert_at.get((group, int(fields["expert"])))) is None:
                return
            fields["expert"] = str(expert)
        if not (self.pipeline.local and "layer" in fields):
            yield rule.match.fill(fields)
            return
        for layer, seat in enumerate(self.pipeline.seats):
            if seat.stage == stage and _local_number(rule, seat) == int(fields["layer"]):
                yield rule.match.fill({**fields, "layer": str(layer)})

    @cached_property
    def _expert_at(self) -> dict[tuple[int, int], int]:
        return {seat: expert for expert, seat in enumerate(self.experts.seats)}

    # What is missing

    def check_partial(self, ranks: Collection[int]) -> None:
        present = {self._home_of[rank] for rank in ranks}
        homes = {home: rank for rank, home in reversed(self._home_of.items())}
        if absent := sorted(rank for home, rank in homes.items() if home not in present):
            each = "each stage and each group of experts" if len(homes) > len(self._stages) else "each stage"
            raise LayoutError(
                f"{self.label}: rules do not list a stage's tensors, so one rank of {each} is needed to tell them;"
                f" bring rank {listing(absent)}"
            )

    def check_complete(self, names: Collection[str]) -> None:
        census = Census(self._matched(names))
        if gap := census.gap(self.pipeline, self.experts):
            raise LayoutError(f"{self.label}: {gap}")
        self._warn(census.unused(self.rules))

    def review(self, tensors: Mapping[str, Tensor], skipped: Collection[str]) -> None:
        census = Census(self._matched(chain(tensors, skipped)))
        if gap := census.gap(self.pipeline, self.experts):
            self._object(f"{gap}; is a file missing, or is config.json another model's?")
        if DEFAULT in census.entries:
            self._object(copied_parts(tensors, self.rule_of))
        if self.quantization is not None and census.entries - {None}:
            self._object(torn_scales(self, tensors, members.block_size(self.quantization)))
        self._warn(census.unused(self.rules))

    def _object(self, fault: str | None) -> None:
        """Version 1 let these faults pass, so there they are only named."""
        if fault and self.version > 1:
            raise LayoutError(f"{self.label}: {fault}")
        self._warn(fault)

    def _matched(self, names: Iterable[str]) -> Iterator[tuple[Rule, Match, Sequence[str]]]:
        """Each rule's match, with names that have it."""
        by_mask: defaultdict[bytes, list[str]] = defaultdict(list)
        for name in names:
            by_mask[mask_of(name)].append(name)
        for own in by_mask.values():
            if (match := self._alike(own[0])) is not None:
                yield self.rules[match.position], match, own
                continue
            for match, name, _ in filter(None, map(self._find, own)):
                yield self.rules[match.position], match, [name]

    def _warn(self, message: str | None) -> None:
        if message:
            warnings.warn(f"{self.label}: {message}", stacklevel=3)


def _local_number(rule: Rule, seat: Seat) -> int:
    return seat.in_chunk if "chunk" in rule.rename.fields else seat.in_stage
