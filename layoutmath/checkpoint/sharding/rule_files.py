"""Make `Rules` of a rule file and those that it extends. `docs/rule-files.md` describes the format."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint.metadata import WHOLE
from layoutmath.checkpoint.parsing import MAX_RANKS, blame, expect, integer, listing
from layoutmath.checkpoint.sharding import documents
from layoutmath.checkpoint.sharding.documents import Document
from layoutmath.checkpoint.sharding.expressions import Formulas, Scope, Undefined
from layoutmath.checkpoint.sharding.moments import MOMENTS
from layoutmath.checkpoint.sharding.patterns import Pattern
from layoutmath.checkpoint.sharding.rule import Rule, fill_in
from layoutmath.checkpoint.sharding.rules import Rules
from layoutmath.checkpoint.sharding.stages import Experts, Pipeline, read_experts, read_pipeline
from layoutmath.checkpoint.sharding.steps import Step, read_step
from layoutmath.checkpoint.sharding.tables import several, table_of
from layoutmath.checkpoint.sharding.transforming import Transforms
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

MAX_RULES = 1 << 17  # blocks use blocks, so a few lines could stand for any number

_LAYOUT_KEYS = ("dims", "flat", "stage", "rename", "transpose", "shape", "drop")
_INHERITED = ("stage", "require", "advice")  # the rules of a block take these from it, and from where it is used
_RULE_KEYS = {
    1: ("match", *_LAYOUT_KEYS),
    2: ("match", *_LAYOUT_KEYS, "module", "features", "when", "with", "require", "advice"),
}
_USE_KEYS = ("block", "under", "when", "with", *_INHERITED)


def read(name: str | Path, sizes: Mapping[str, int], model: Location | None) -> Rules:
    """The rules that `name` stands for: a path, or what `documents.find` takes. `sizes` replace the mesh's."""
    return parse(name, sizes, documents.read_config(model))


def parse(name: str | Path, sizes: Mapping[str, int], config: dict[str, Any]) -> Rules:
    """As `read`, for a model with this configuration."""
    if isinstance(name, str):
        config = documents.with_type(config, name)
    found = documents.load([name] if isinstance(name, Path) else documents.find(name, config), config)
    with blame(found[0].label):
        return _assemble(found, sizes, config)


def _merged(found: Sequence[Document], key: str) -> dict[str, Any]:
    """A table, with each key as the first document that has it gives it."""
    merged: dict[str, Any] = {}
    for document in reversed(found):
        merged |= expect(document.table.get(key, {}), dict, f"[{key}]")
    return merged


def _axes(found: Sequence[Document], sizes: Mapping[str, int], scope: Scope) -> dict[str, int]:
    """The first file to name all the axes gives their order. Otherwise new axes go in front."""
    order: list[str] = []
    written = _merged(found, "mesh")
    for document in reversed(found):
        own = list(document.table.get("mesh", {}))
        order = own if {*own} >= {*order} else [axis for axis in own if axis not in order] + order
    if unknown := sizes.keys() - order:
        raise LayoutError(f"its mesh has no axis {listing(sorted(unknown))}; it has {listing(order) or 'none'}")
    return {**{axis: scope.integer(written[axis], axis) for axis in order}, **sizes}


def _scope(found: Sequence[Document], outer: Scope) -> Scope:
    """Version 1 works out its values at once and in order; version 2 each when it is needed."""
    scope = outer
    for document in reversed(found):
        written = expect(document.table.get("values", {}), dict, "[values]")
        if document.version > 1:
            scope = scope.within(Formulas(written))
            continue
        values: dict[str, int] = {}
        scope = scope.within(values)
        for name, value in written.items():
            values[name] = scope.integer(value, name)
    return scope


def _assemble(found: Sequence[Document], sizes: Mapping[str, int], config: Mapping[str, Any]) -> Rules:
    version = found[0].version
    scope = Scope(documents.config_tables(config) if version > 1 else [config])
    quantization = next(filter(None, (table.get("quantization_config") for table in scope.tables)), None)
    axes = _axes(found, sizes, scope)
    mesh = Mesh(axes) if axes else WHOLE.layout.mesh
    integer(mesh.size, "the number of ranks", 1, MAX_RANKS)
    scope = _scope(found, scope.within(axes))

    keys = {key for document in found for key in document.table}
    pipeline = read_pipeline(_merged(found, "pipeline"), mesh, scope) if "pipeline" in keys else Pipeline()
    experts = read_experts(_merged(found, "experts"), mesh, scope) if "experts" in keys else Experts()
    moments = [text for document in found for text in expect(document.table.get("moments", []), list, "moments")]
    if any("*" not in expect(text, str, "each of moments") or "{" in text for text in moments):
        raise LayoutError('each of moments needs a * for the parameter, and no placeholder, as in "ema.*"')
    advice = next((document.table["advice"] for document in found if "advice" in document.table), "")
    patterns = [Pattern(text) for text in (*moments, *MOMENTS)]
    steps = list(_steps(found, scope))
    rules = Rules(
        label=found[0].label,
        ranks=mesh.size if axes else None,
        version=version,
        mesh=mesh,
        pipeline=pipeline,
        experts=experts,
        rules=_Expansion(found, pipeline).rules(scope),
        moments=patterns,
        transforms=Transforms(found[0].label, steps, patterns) if steps else None,
        advice=fill_in(advice, scope),
        quantization=quantization,
    )
    _check_own_rules(rules)
    return rules


def _steps(found: Sequence[Document], scope: Scope) -> Iterator[Step]:
    """A file's transforms run after those of the files that it extends."""
    for document in reversed(found):
        for number, value in enumerate(expect(document.table.get("transform", []), list, "[[transform]]"), 1):
            origin = _origin(f"transform {number}", document, found)
            with blame(origin):
                yield read_step(value, scope, origin, not document.is_shipped)


def _origin(place: str, document: Document, found: Sequence[Document]) -> str:
    return place if document is found[0] and not document.is_shipped else f"{place} in {document.path.name}"


def _check_own_rules(rules: Rules) -> None:
    """Name a mistake in a user's rule even if no tensor matches it. A value may yet come from a tensor's layer."""
    for rule in rules.rules:
        if rule.entry is not None and not rule.drops:
            with blame(rule.origin):
                try:
                    rules.recipe(rule, None)
                except Undefined:
                    if rules.version == 1:
                        raise


class _Context(NamedTuple):
    """What the blocks around a rule give it."""

    scope: Scope
    prefix: str = ""
    inherited: Mapping[str, Any] = {}
    conditions: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()
    entry: str | None = None


class _Expansion:
    """Lists the rules of some documents in the order in which they are tried, with each block's where it is used."""

    def __init__(self, found: Sequence[Document], pipeline: Pipeline) -> None:
        self.found, self.pipeline = found, pipeline
        self.count = 0

    def rules(self, scope: Scope) -> list[Rule]:
        rules = [rule for document in self.found for rule in self._list(document, document.table, _Context(scope))]
        for document in self.found:
            only_transforms = not rules and "transform" in document.table  # which leave all else as it is
            if "default" in document.table or only_transforms:
                table = {**table_of(document.table.get("default", {}), "[default]", *_LAYOUT_KEYS), "match": "*"}
                with blame("[default]"):
                    context = _Context(scope, entry="[default]")
                    return [*rules, *self._rule(document, table, context, "[default]")]
        return rules

    def _list(self, document: Document, holder: Mapping[str, Any], context: _Context) -> Iterator[Rule]:
        for number, value in enumerate(expect(holder.get("rule", []), list, "[[rule]]"), 1):
            place = f"rule {number} of block {context.blocks[-1]}" if context.blocks else f"rule {number}"
            origin = _origin(place, document, self.found)
            is_use = document.version > 1 and isinstance(value, dict) and "block" in value
            table = table_of(value, origin, *(_USE_KEYS if is_use else _RULE_KEYS[document.version]))
            with blame(origin):
                inner = self._enter(table, context if document.is_shipped else context._replace(entry=origin))
                if inner is not None:
                    yield from self._use(table, inner) if is_use else self._rule(document, table, inner, origin)

    def _enter(self, table: Mapping[str, Any], context: _Context) -> _Context | None:
        """The context inside a rule or a block; `None` if its condition is false for every layer."""
        self.count += 1
        if self.count > MAX_RULES:
            raise LayoutError(f"its blocks stand for more than the limit of {MAX_RULES} rules")
        scope, conditions = context.scope, context.conditions
        if "with" in table:
            scope = scope.within(Formulas(expect(table["with"], dict, "with")))
        if "when" in table:
            trial = scope.within({})
            holds = trial.allows(table["when"])
            if "layer" in trial.consulted or "has" in trial.consulted:
                conditions += (table["when"],)
            elif not holds:
                return None
        inherited = {**context.inherited, **{key: table[key] for key in _INHERITED if key in table}}
        return context._replace(scope=scope, conditions=conditions, inherited=inherited)

    def _use(self, table: Mapping[str, Any], context: _Context) -> Iterator[Rule]:
        name = expect(table["block"], str, "block")
        if name in context.blocks or len(context.blocks) >= documents.MAX_DOCUMENTS:
            raise LayoutError(f"the block {name!r} uses itself, or blocks are nested too deeply")
        tables = [(document, expect(document.table.get("block", {}), dict, "[block]")) for document in self.found]
        parts = [(document, blocks[name]) for document, blocks in tables if name in blocks]
        if not parts:
            known = sorted({name for _, blocks in tables for name in blocks})
            raise LayoutError(
                f"there is no block {name!r}; this file and those that it extends have {listing(known, 30)}"
            )
        for prefix in several(table.get("under", "")):
            under = context._replace(
                prefix=context.prefix + expect(prefix, str, "under"), blocks=(*context.blocks, name)
            )
            for document, value in parts:
                block = table_of(value, f"[block.{name}]", "rule", "with", *_INHERITED)
                if inner := self._enter(block, under):
                    yield from self._list(document, block, inner)

    def _rule(self, document: Document, table: Mapping[str, Any], context: _Context, origin: str) -> Iterator[Rule]:
        if "match" in table and "module" in table:
            raise LayoutError("it has both match and module")
        key, ending = ("module", "*") if "module" in table else ("match", "")
        table = {**context.inherited, **table, "uneven": expect(document.table.get("uneven", "error"), str, "uneven")}
        for text in several(table.get(key)):
            self.count += 1
            match = rename = Pattern(context.prefix + expect(text, str, key) + ending)
            by_layer = self.pipeline.axis is not None and "layer" in match.fields
            if "rename" in table:
                rename = Pattern(context.prefix + expect(table["rename"], str, "rename") + ending)
            if rename.fields - ({"chunk"} if by_layer else set()) != match.fields:
                raise LayoutError(f"rename must have the stars and placeholders of {text!r}, so that it can be undone")
            if by_layer and "stage" in table:
                raise LayoutError(f"the layer in {match.text!r} decides its stage, so the rule cannot give one")
            yield Rule(match, rename, table, context.scope, context.conditions, origin, context.entry)
