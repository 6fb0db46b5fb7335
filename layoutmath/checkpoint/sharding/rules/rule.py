"""One rule of a rule file. Its sizes are worked out when a tensor matches it, as they may depend on the layer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Shape
from layoutmath.checkpoint.parsing import expect, integer
from layoutmath.checkpoint.sharding.language.expressions import Scope
from layoutmath.checkpoint.sharding.language.patterns import Pattern
from layoutmath.checkpoint.sharding.language.tables import several, table_of
from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

DEFAULT = "[default]"  # the entry, and the origin, of the rule for all other names


class Recipe(NamedTuple):
    """What a rule says, in numbers. Without `stages`, it is for all of them."""

    layout: Layout
    stages: tuple[int, ...] | None
    transpose: bool | Shape
    shape: Shape | None
    features: Shape


@dataclass(frozen=True, eq=False)
class Rule:
    """One pattern of a `[[rule]]`, whose `table` has the keys that it takes from the blocks around it too.

    `origin` says where it is written, and `entry` which of the user's own rules it comes from, if any. The patterns of
    a module end in a star, for the member. `conditions` are those `when` that depend on the layer.
    """

    match: Pattern
    rename: Pattern
    table: Mapping[str, Any]
    scope: Scope
    conditions: Sequence[str]
    origin: str
    entry: str | None

    @cached_property
    def is_module(self) -> bool:
        return "module" in self.table

    @cached_property
    def drops(self) -> bool:
        return expect(self.table.get("drop", False), bool, "drop")

    def recipe(self, scope: Scope, mesh: Mesh, stage_count: int) -> Recipe:
        table = self.table
        if "require" in table and not scope.holds(table["require"], "require"):
            raise LayoutError(fill_in(table["advice"], scope) if "advice" in table else f"{table['require']} must hold")
        flat = _cut(table["flat"], scope) if "flat" in table else None
        layout = Layout(mesh, read_dims(table.get("dims", []), scope), uneven=table["uneven"], flat=flat)
        stages = None
        if "stage" in table:
            numbers = scope.integers(several(table["stage"]), "stage")
            stages = tuple(sorted({integer(n, "stage", -stage_count, stage_count - 1) % stage_count for n in numbers}))
        shape = None
        if "shape" in table:
            shape = tuple(integer(length, "each of shape", -1) for length in scope.integers(table["shape"], "shape"))
        transpose = read_transpose(table.get("transpose", False), scope)
        features = scope.integers(table.get("features", [0, 1]), "features")
        if self.is_module:
            if shape is None or flat or transpose:
                raise LayoutError("the rule of a module needs a shape, and takes neither flat nor transpose")
            if len(features) != 2 or abs(features[0] - features[1]) != 1 or not 0 <= features[0] < len(shape):
                raise LayoutError(f"features is {list(features)}, but must be two neighbouring dims of the shape")
        return Recipe(layout, stages, transpose, shape, features)


def fill_in(advice: object, scope: Scope) -> str:
    text = expect(advice, str, "advice")
    return re.sub(r"\{([^{}]*)\}", lambda field: str(scope.integer(field[1], "advice")), text)


def read_transpose(value: object, scope: Scope) -> bool | Shape:
    if isinstance(value, bool):
        return value
    axes = scope.integers(value, "transpose")
    if sorted(axes) != list(range(len(axes))):
        raise LayoutError(f"transpose is {list(axes)}, but must be true, or each dim's number once")
    return axes


def read_dims(value: object, scope: Scope) -> list[list[Cut | Interleave]]:
    return [[_step(step, scope) for step in several(dim)] for dim in expect(value, list, "dims")]


def _step(value: object, scope: Scope) -> Cut | Interleave:
    if not (isinstance(value, dict) and "interleave" in value):
        return _cut(value, scope)
    table = table_of(value, "an interleave", "interleave", "groups", "blocks")
    parts, groups = scope.integers(table["interleave"], "interleave"), scope.integer(table.get("groups"), "groups")
    return Interleave(parts, groups, blocks=scope.integer(table.get("blocks", 1), "blocks"))


def _cut(value: object, scope: Scope) -> Cut:
    if isinstance(value, str):
        return Cut(value)
    keys = ("axis", "uneven", "unit", "sizes", "parts", "cyclic", "ways", "zigzag", "halo", "periodic")
    table = table_of(value, "a cut", *keys)
    options: dict[str, Any] = {}
    for key, option in table.items():
        if key == "uneven":
            options[key] = expect(option, str, key)
        elif key in ("zigzag", "periodic"):
            options[key] = expect(option, bool, key)
        elif key == "sizes" or (key in ("parts", "halo") and isinstance(option, list)):
            options[key] = scope.integers(option, key)
        elif key != "axis":
            options[key] = scope.integer(option, key)
    return Cut([expect(axis, str, "a cut's axis") for axis in several(table.get("axis"))], **options)
