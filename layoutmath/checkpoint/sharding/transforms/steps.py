"""One `[[transform]]` of a rule file: the names that it takes and gives, its options, and its inverse."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from layoutmath.checkpoint.parsing import expect
from layoutmath.checkpoint.sharding.language.expressions import Formulas, Scope
from layoutmath.checkpoint.sharding.language.patterns import Fields, Pattern, PatternList
from layoutmath.checkpoint.sharding.language.tables import several, table_of
from layoutmath.checkpoint.sharding.transforms.operations import OPERATIONS, Options
from layoutmath.errors import LayoutError


@dataclass(frozen=True)
class Step:
    """The operation `kind`, from names like `sources` to names like `targets`. `is_own` marks one of the user's."""

    kind: str
    sources: Sequence[Pattern]
    targets: Sequence[Pattern]
    table: Mapping[str, Any]
    scope: Scope
    origin: str
    is_own: bool
    is_undoing: bool = False
    _options: dict[str | None, Options] = field(default_factory=dict)

    def inverse(self) -> "Step":
        kind, undoing = OPERATIONS[self.kind].inverse, not self.is_undoing
        return replace(self, kind=kind, sources=self.targets, targets=self.sources, is_undoing=undoing, _options={})

    def applies_to(self, names: Collection[str]) -> bool:
        return "when" not in self.table or Scope(self.scope.tables, names).allows(self.table["when"])

    @cached_property
    def patterns(self) -> PatternList:
        return PatternList(self.sources)

    @cached_property
    def index(self) -> str | None:
        """The placeholder that numbers the members of a stack."""
        return next(iter(self.sources[0].fields ^ self.targets[0].fields), None)

    def target_names(self, fields: Fields, count: int) -> list[str]:
        if self.kind == "unstack" and self.index is not None:
            return [self.targets[0].fill({**fields, self.index: str(number)}) for number in range(count)]
        return [target.fill(fields) for target in self.targets]

    def options(self, fields: Fields) -> Options:
        layer = fields.get("layer")
        if layer not in self._options:
            self._options[layer] = self._work_out(self.scope.within({} if layer is None else {"layer": int(layer)}))
        return self._options[layer]

    def _work_out(self, scope: Scope) -> Options:
        options: dict[str, Any] = {"parts": max(len(self.sources), len(self.targets))}
        operation = OPERATIONS[self.kind]
        for key in self.table.keys() & {*operation.required, *operation.optional}:
            if self.kind == "cast":
                options[key] = expect(self.table[key], str, key)
            elif self.kind == "reshape" or key in ("sizes", "axes"):
                options[key] = scope.integers(self.table[key], key)
            else:
                options[key] = scope.integer(self.table[key], key)
        if self.is_undoing and "from" in options:
            options["from"], options["to"] = options["to"], options["from"]
        if self.is_undoing and "axes" in options:
            options["axes"] = tuple(sorted(range(len(options["axes"])), key=options["axes"].__getitem__))
        return options


def read_step(value: object, scope: Scope, origin: str, is_own: bool) -> Step:
    kinds = [key for key in expect(value, dict, "a transform") if key in OPERATIONS]
    if len(kinds) != 1:
        raise LayoutError(f"it must have exactly one of the keys {', '.join(OPERATIONS)}")
    (kind,) = kinds
    operation = OPERATIONS[kind]
    table = table_of(value, "it", kind, "into", "when", "with", *operation.required, *operation.optional)
    if absent := [key for key in operation.required if key not in table]:
        raise LayoutError(f"{kind} needs {' and '.join(absent)}")
    scope = scope.within(Formulas(expect(table.get("with", {}), dict, "with")))
    sources = [Pattern(expect(text, str, kind)) for text in several(table[kind])]
    targets = [Pattern(expect(text, str, "into")) for text in several(table.get("into", table[kind]))]
    _check_names(kind, sources, targets)
    return Step(kind, sources, targets, table, scope, origin, is_own)


def _check_names(kind: str, sources: Sequence[Pattern], targets: Sequence[Pattern]) -> None:
    parts, wholes = (targets, sources) if kind in ("split", "unstack") else (sources, targets)
    if len(wholes) != 1 or (len(parts) < 2 if kind in ("fuse", "split") else len(parts) != 1):
        raise LayoutError("fuse takes several names into one, split one into several, and the others one into one")
    extra = parts[0].fields - wholes[0].fields
    if kind in ("stack", "unstack"):
        if len(extra) != 1 or extra.pop().startswith("_") or not wholes[0].fields < parts[0].fields:
            raise LayoutError("the members of a stack must have its stars and placeholders, and one more placeholder")
    elif any(part.fields != wholes[0].fields for part in parts):
        raise LayoutError("its names must all have the same stars and placeholders, so that it can be undone")
