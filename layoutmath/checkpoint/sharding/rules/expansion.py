"""List the rules of a file and of those that it extends, in the order in which they are tried."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from layoutmath.checkpoint.parsing import blame, expect, listing
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.language.documents import Document
from layoutmath.checkpoint.sharding.language.expressions import Formulas, Scope
from layoutmath.checkpoint.sharding.language.patterns import Pattern
from layoutmath.checkpoint.sharding.language.tables import several, table_of
from layoutmath.checkpoint.sharding.rules.rule import DEFAULT, Rule
from layoutmath.checkpoint.sharding.rules.stages import Pipeline
from layoutmath.errors import LayoutError

MAX_RULES = 1 << 17  # blocks use blocks, so a few lines could stand for any number

_LAYOUT_KEYS = ("dims", "flat", "stage", "rename", "transpose", "shape", "drop")
_INHERITED = ("stage", "require", "advice")  # the rules of a block take these from it, and from where it is used
_RULE_KEYS = {
    1: ("match", *_LAYOUT_KEYS),
    2: ("match", *_LAYOUT_KEYS, "module", "features", "when", "with", "require", "advice"),
}
_USE_KEYS = ("block", "under", "when", "with", *_INHERITED)


class _Context(NamedTuple):
    """What the blocks around a rule give it."""

    scope: Scope
    prefix: str = ""
    inherited: Mapping[str, Any] = {}
    conditions: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()
    entry: str | None = None


class Expansion:
    """Lists the rules of some documents, with each block's where it is used."""

    def __init__(self, found: Sequence[Document], pipeline: Pipeline) -> None:
        self.found, self.pipeline = found, pipeline
        self.count = 0

    def rules(self, scope: Scope) -> list[Rule]:
        rules = [rule for document in self.found for rule in self._list(document, document.table, _Context(scope))]
        for document in self.found:
            only_transforms = not rules and "transform" in document.table  # which leave all else as it is
            if "default" in document.table or only_transforms:
                table = {**table_of(document.table.get("default", {}), DEFAULT, *_LAYOUT_KEYS), "match": "*"}
                with blame(DEFAULT):
                    context = _Context(scope, entry=DEFAULT)
                    return [*rules, *self._rule(document, table, context, DEFAULT)]
        return rules

    def _list(self, document: Document, holder: Mapping[str, Any], context: _Context) -> Iterator[Rule]:
        for number, value in enumerate(expect(holder.get("rule", []), list, "[[rule]]"), 1):
            place = f"rule {number} of block {context.blocks[-1]}" if context.blocks else f"rule {number}"
            origin = documents.origin_of(place, document, self.found)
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
