"""Make `Rules` of a rule file and those that it extends. `docs/rule-files.md` describes the format."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from layoutmath.checkpoint.contents.metadata import WHOLE
from layoutmath.checkpoint.parsing import MAX_RANKS, blame, expect, integer, listing
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.language.documents import Document
from layoutmath.checkpoint.sharding.language.expressions import Formulas, Scope, Undefined
from layoutmath.checkpoint.sharding.language.moments import MOMENTS
from layoutmath.checkpoint.sharding.language.patterns import Pattern
from layoutmath.checkpoint.sharding.rules import members
from layoutmath.checkpoint.sharding.rules.expansion import Expansion
from layoutmath.checkpoint.sharding.rules.rule import fill_in
from layoutmath.checkpoint.sharding.rules.sharding import Rules
from layoutmath.checkpoint.sharding.rules.stages import Experts, Pipeline, read_experts, read_pipeline
from layoutmath.checkpoint.sharding.transforms.running import Transforms
from layoutmath.checkpoint.sharding.transforms.steps import Step, read_step
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError


def read(name: str | Path, sizes: Mapping[str, int], model: Location | dict[str, Any] | None) -> Rules:
    """The rules that `name` stands for: a path, or what `documents.find` takes. `sizes` replace the mesh's."""
    return parse(name, sizes, model if isinstance(model, dict) else documents.read_config(model))


def parse(name: str | Path, sizes: Mapping[str, int], config: dict[str, Any]) -> Rules:
    """As `read`, for a model with this configuration."""
    found, config = _load(name, config)
    with blame(found[0].label):
        return _assemble(found, sizes, config)


def tables(name: str | Path, model: Location | dict[str, Any] | None) -> list[dict[str, Any]]:
    """What those files say, and all that they extend."""
    found, _ = _load(name, model if isinstance(model, dict) else documents.read_config(model))
    return [document.table for document in found]


def _load(name: str | Path, config: dict[str, Any]) -> tuple[list[Document], dict[str, Any]]:
    if isinstance(name, str):
        config = documents.with_type(config, name)
    return documents.load([name] if isinstance(name, Path) else documents.find(name, config), config), config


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
    quantization = documents.quantization_of(config)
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
        rules=Expansion(found, pipeline).rules(scope),
        moments=patterns,
        transforms=Transforms(found[0].label, steps, patterns, members.block_size(quantization or {}))
        if steps
        else None,
        advice=fill_in(advice, scope),
        quantization=quantization,
    )
    _check_own_rules(rules)
    return rules


def _steps(found: Sequence[Document], scope: Scope) -> Iterator[Step]:
    """A file's transforms run after those of the files that it extends."""
    for document in reversed(found):
        for number, value in enumerate(expect(document.table.get("transform", []), list, "[[transform]]"), 1):
            origin = documents.origin_of(f"transform {number}", document, found)
            with blame(origin):
                yield read_step(value, scope, origin, not document.is_shipped)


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
