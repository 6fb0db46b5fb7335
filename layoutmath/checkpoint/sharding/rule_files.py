"""Read a TOML rule file. `docs/rule-files.md` describes the format."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layoutmath.checkpoint.metadata import WHOLE
from layoutmath.checkpoint.parsing import (
    MAX_HEADER,
    MAX_RANKS,
    blame,
    expect,
    integer,
    listing,
    parse_json,
)
from layoutmath.checkpoint.sharding.expressions import evaluate
from layoutmath.checkpoint.sharding.patterns import Pattern
from layoutmath.checkpoint.sharding.rules import MOMENTS, Rule, Rules, Seat
from layoutmath.checkpoint.storage import locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError
from layoutmath.text import decode_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
MAX_BYTES = 1 << 20
MAX_LAYERS = 1 << 16

_SHIPPED = Path(__file__).parent / "shipped"
_FAMILIES = {"gpt2": "gpt2", **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), "llama")}
_RULE_KEYS = ("dims", "flat", "stage", "rename", "transpose", "shape", "drop")

Names = Mapping[str, object]


def _config(model: Location | None) -> dict[str, Any]:
    if model is None or not (path := model / "config.json").is_file():
        return {}
    with blame(path):
        return parse_json(path.read_all(MAX_HEADER))


def find(name: str | None, model: Location | None) -> Path:
    """The rule file for `name:tp=4`: one of ours, by name or else by the model's type, or the user's own."""
    if name is not None and name not in _FAMILIES:
        return Path(name)
    kind = name or _config(model).get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        problem = (
            "no config.json gives the model's type (see --model)" if kind is None else f"the model is {kind!r:.80}"
        )
        raise LayoutError(f"{problem}, and sizes alone work only for {', '.join(_FAMILIES)}; give a rule file")
    return _SHIPPED / f"{_FAMILIES[kind]}.toml"


def read(path: Path, sizes: Mapping[str, int], model: Location | None) -> Rules:
    """`sizes` replace those of the file's mesh."""
    label = f"the {path.stem} rules" if path.parent == _SHIPPED else str(path)
    config = _config(model)
    with blame(label):
        if not path.exists():
            raise LayoutError("there is no such rule file")
        return parse(locate(path).read_all(MAX_BYTES), label, sizes, config)


def _toml(data: bytes) -> dict[str, Any]:
    text = decode_text(data)
    if any(line.count(".") > 256 for line in text.split("\n")):  # dotted keys nest, at a cost that is quadratic
        raise LayoutError("a line has more than the limit of 256 dots")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise LayoutError(f"not valid TOML: {error}") from None


def _table(value: object, what: str, *keys: str) -> dict[str, Any]:
    table = expect(value, dict, what)
    if unknown := [key for key in table if key not in keys]:
        raise LayoutError(f"{what} has the unknown key {listing(unknown)}; its keys are {', '.join(keys)}")
    return table


def _several(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _integers(value: object, names: Names, what: str) -> tuple[int, ...]:
    return tuple(evaluate(item, names, what) for item in expect(value, list, what))


def parse(data: bytes, label: str, sizes: Mapping[str, int], config: Names) -> Rules:
    keys = ("version", "uneven", "advice", "moments", "mesh", "values", "pipeline", "rule", "default")
    top = _table(_toml(data), "the file", *keys)
    if integer(top.get("version", VERSION), "version") != VERSION:
        raise LayoutError(f"its version is {top['version']}, but this layoutmath reads version {VERSION}")
    axes = {axis: evaluate(size, config, axis) for axis, size in expect(top.get("mesh", {}), dict, "[mesh]").items()}
    if unknown := sizes.keys() - axes.keys():
        raise LayoutError(f"its mesh has no axis {listing(sorted(unknown))}; it has {listing(axes) or 'none'}")
    axes |= sizes
    mesh = Mesh(axes) if axes else WHOLE.layout.mesh
    integer(mesh.size, "the number of ranks", 1, MAX_RANKS)
    names = {**config, **axes}
    for name, value in expect(top.get("values", {}), dict, "[values]").items():
        names[name] = evaluate(value, names, name)

    stages, seats, local = _pipeline(top["pipeline"], mesh, names) if "pipeline" in top else ([mesh], [], False)
    uneven = expect(top.get("uneven", "error"), str, "uneven")
    tables = {
        f"rule {number}": _table(table, f"rule {number}", "match", *_RULE_KEYS)
        for number, table in enumerate(expect(top.get("rule", []), list, "[[rule]]"), 1)
    }
    if "default" in top:
        tables["[default]"] = {**_table(top["default"], "[default]", *_RULE_KEYS), "match": "*"}
    rules = []
    for place, table in tables.items():
        with blame(place):
            layout = (
                None if expect(table.get("drop", False), bool, "drop") else _layout(table, stages[0], uneven, names)
            )
            if layout and seats and top["pipeline"].get("axis", "pp") not in layout.copy_axes:
                raise LayoutError("it cuts along the pipeline's axis")
            for match in _several(table.get("match")):
                rules.append(
                    _rule(Pattern(expect(match, str, "match")), table, layout, len(stages), bool(seats), names)
                )
    own_moments = [expect(text, str, "each of moments") for text in expect(top.get("moments", []), list, "moments")]
    if any("*" not in text or "{" in text for text in own_moments):
        raise LayoutError('each of moments needs a * for the parameter, and no placeholder, as in "ema.*"')
    moments = [Pattern(text) for text in (*own_moments, *MOMENTS)]
    advice = _advice(expect(top.get("advice", ""), str, "advice"), names)
    ranks = mesh.size if axes else None
    return Rules(
        label=label, ranks=ranks, rules=rules, moments=moments, stages=stages, seats=seats, local=local, advice=advice
    )


def _advice(text: str, names: Names) -> str:
    return re.sub(r"\{([^{}]*)\}", lambda field: str(evaluate(field[1], names, "advice")), text)


def _pipeline(value: object, mesh: Mesh, names: Names) -> tuple[list[Mesh], list[Seat], bool]:
    """The mesh of each stage, the seat of each layer, and whether stages number their layers from 0."""
    table = _table(value, "[pipeline]", "axis", "layers", "chunks", "local")
    axis = expect(table.get("axis", "pp"), str, "the pipeline's axis")
    if axis not in mesh.axes:
        raise LayoutError(f"the pipeline's axis {axis!r} is not in [mesh]")
    count = mesh.axes[axis]
    pieces = count * integer(evaluate(table.get("chunks", 1), names, "chunks"), "chunks", 1, MAX_LAYERS // count)
    if isinstance(table.get("layers"), list):
        lengths = [integer(length, "each of layers") for length in _integers(table["layers"], names, "layers")]
        if len(lengths) != pieces:
            raise LayoutError(f"layers has {len(lengths)} counts, but the pipeline has {pieces} chunks in all")
    else:
        each, spare = divmod(evaluate(table.get("layers"), names, "layers"), pieces)
        if each == 0 < spare:
            raise LayoutError(f"{spare} layers cannot fill {pieces} pipeline stages or chunks; make {axis} smaller")
        lengths = [each + (piece < spare) for piece in range(pieces)]
    integer(sum(lengths), "the number of layers", 1, MAX_LAYERS)
    seats = []
    filled: Counter[int] = Counter()
    for piece, length in enumerate(lengths):
        chunk, stage = divmod(piece, count)
        seats += [Seat(stage, chunk, filled[stage] + index, index) for index in range(length)]
        filled[stage] += length
    before = int(np.prod(list(mesh.axes.values())[: list(mesh.axes).index(axis)]))
    grid = np.arange(mesh.size).reshape(before, count, -1)
    stages = [Mesh({**mesh.axes, axis: 1}, ranks=grid[:, stage].ravel().tolist()) for stage in range(count)]
    return stages, seats, expect(table.get("local", False), bool, "local")


def _cut(value: object, names: Names) -> Cut:
    if isinstance(value, str):
        return Cut(value)
    table = _table(value, "a cut", "axis", "uneven", "unit", "sizes", "parts", "cyclic", "ways")
    options: dict[str, Any] = {}
    for key, option in table.items():
        if key == "uneven":
            options[key] = expect(option, str, key)
        elif key == "sizes" or (key == "parts" and isinstance(option, list)):
            options[key] = _integers(option, names, key)
        elif key != "axis":
            options[key] = evaluate(option, names, key)
    return Cut([expect(axis, str, "a cut's axis") for axis in _several(table.get("axis"))], **options)


def _step(value: object, names: Names) -> Cut | Interleave:
    if not (isinstance(value, dict) and "interleave" in value):
        return _cut(value, names)
    table = _table(value, "an interleave", "interleave", "groups")
    return Interleave(
        _integers(table["interleave"], names, "interleave"), evaluate(table.get("groups"), names, "groups")
    )


def _layout(table: dict[str, Any], mesh: Mesh, uneven: str, names: Names) -> Layout:
    dims = [[_step(step, names) for step in _several(dim)] for dim in expect(table.get("dims", []), list, "dims")]
    return Layout(mesh, dims, uneven=uneven, flat=_cut(table["flat"], names) if "flat" in table else None)


def _rule(match: Pattern, table: dict[str, Any], layout: Layout | None, count: int, piped: bool, names: Names) -> Rule:
    """`count` is the number of stages."""
    by_layer = piped and "layer" in match.fields
    rename = Pattern(expect(table.get("rename", match.text), str, "rename"))
    if rename.fields - ({"chunk"} if by_layer else set()) != match.fields:
        raise LayoutError(f"rename must have the stars and placeholders of {match.text!r}, so that it can be undone")
    stages = None
    if "stage" in table:
        if by_layer:
            raise LayoutError(f"the layer in {match.text!r} decides its stage, so the rule cannot give one")
        numbers = _integers(_several(table["stage"]), names, "stage")
        stages = tuple(sorted({integer(number, "stage", -count, count - 1) % count for number in numbers}))
    transpose = table.get("transpose", False)
    if not isinstance(transpose, bool):
        transpose = _integers(transpose, names, "transpose")
        if sorted(transpose) != list(range(len(transpose))):
            raise LayoutError(f"transpose is {list(transpose)}, but must be true, or each dim's number once")
    shape = None
    if "shape" in table:
        shape = tuple(integer(length, "each of shape", -1) for length in _integers(table["shape"], names, "shape"))
    return Rule(match, rename, layout, stages, transpose, shape)
