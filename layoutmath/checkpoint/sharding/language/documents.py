"""Find the TOML documents of a rule file: itself, those that it extends, and the shipped ones for a model's type."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import CONFIG, Origin
from layoutmath.checkpoint.parsing import MAX_HEADER, blame, expect, integer, parse_json
from layoutmath.checkpoint.sharding.language.expressions import Formulas
from layoutmath.checkpoint.sharding.language.tables import several, table_of
from layoutmath.checkpoint.storage import locate
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError
from layoutmath.text import decode_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 2
MAX_BYTES = 1 << 20
MAX_DOCUMENTS = 32
AUTO = "auto"

SHIPPED = Path(__file__).parent.parent / "shipped"
_FIRST_KEYS = ("version", "uneven", "advice", "moments", "mesh", "values", "pipeline", "rule", "default")
_KEYS = {1: _FIRST_KEYS, 2: (*_FIRST_KEYS, "extends", "experts", "block", "transform")}


class Document(NamedTuple):
    path: Path
    version: int
    table: dict[str, Any]

    @property
    def is_shipped(self) -> bool:
        return self.path.parent == SHIPPED

    @property
    def label(self) -> str:
        return f"the {self.path.stem} rules" if self.is_shipped else str(self.path)


class ModelType(NamedTuple):
    """The name of its shipped rules, and what stands for the keys that its `config.json` may lack."""

    rules: str
    defaults: Mapping[str, Any]


@cache
def model_types() -> dict[str, ModelType]:
    groups = _toml((SHIPPED.parent / "model_types.toml").read_bytes())
    return {kind: ModelType(rules, defaults) for rules, group in groups.items() for kind, defaults in group.items()}


def read_config(model: Location | None) -> dict[str, Any]:
    if model is None or not (path := model / CONFIG).is_file():
        return {}
    with blame(path):
        return parse_json(path.read_all(MAX_HEADER))


def config_of(origin: Origin) -> dict[str, Any]:
    return read_config(origin.model) if origin.config is None else origin.config


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    settings = config.get("quantization_config") or _text_config(config).get("quantization_config")
    return expect(settings, dict, "quantization_config") if settings else None


def _type_of(config: Mapping[str, Any]) -> ModelType | None:
    kind = config.get("model_type")
    return model_types().get(kind) if isinstance(kind, str) else None


def with_type(config: dict[str, Any], name: str) -> dict[str, Any]:
    """With `gemma:tp=2`, a model of an unknown type is taken for that one. `llama` names the rules alone."""
    is_type = name in model_types() and model_types()[name].rules != name
    return {**config, "model_type": name} if is_type and _type_of(config) is None else config


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's own part of a multimodal configuration."""
    text = config.get("text_config")
    known = _type_of(config)
    assumed = known.defaults.get("text_config", {}) if known else {}
    return {**assumed, **(text if isinstance(text, dict) else {})}


def config_tables(config: Mapping[str, Any]) -> list[Mapping[str, object]]:
    """Where a plain name is looked up: in `text_config`, at the top, and then in the defaults of their types."""
    text = _text_config(config)
    if config.get("tie_word_embeddings"):  # transformers has kept this key in either place
        text["tie_word_embeddings"] = True
    types = [known for known in (_type_of(config), _type_of(text)) if known]
    return [text, config, *(Formulas(known.defaults) for known in types)]


def ties_head(config: Mapping[str, Any]) -> bool:
    """Whether the head is the embedding. A configuration may leave that to its type's default, as Gemma's do."""
    stated = (table["tie_word_embeddings"] for table in config_tables(config) if "tie_word_embeddings" in table)
    return bool(next(stated, False))


def shipped_for(config: Mapping[str, Any]) -> list[Path]:
    """The rules of a model's type; of a multimodal model, also those of its language model."""
    paths = []
    for part in [config, text] if "model_type" in (text := _text_config(config)) else [config]:
        if (kind := part.get("model_type")) is None:
            raise LayoutError(
                "no config.json gives the model's type; name its folder with --model, or give a rule file"
            )
        if (known := _type_of(part)) is None:
            raise LayoutError(
                f"the model is {kind!r:.80}, for which no rules are shipped; if it is built as a type that has some,"
                " name that, as in llama:tp=2, or else give a rule file"
            )
        paths.append(SHIPPED / f"{known.rules}.toml")
    return paths


def find(name: str, config: Mapping[str, Any], folder: Path = Path()) -> list[Path]:
    """The files that `name` stands for: a file in `folder`, shipped rules, a model type, or `auto`."""
    if name.isidentifier() and not (folder / name).is_file():
        if name == AUTO:
            return shipped_for(config)
        if (shipped := SHIPPED / f"{name}.toml").is_file():
            return [shipped]
        if name in model_types():
            return shipped_for({"model_type": name})
    return [folder / name]


def load(paths: list[Path], config: Mapping[str, Any]) -> list[Document]:
    """These files and all that they extend, each before those that it extends."""
    loaded: dict[Path, Document] = {}

    def visit(path: Path, children: tuple[Path, ...]) -> None:
        identity = path.resolve()
        if identity in children:
            raise LayoutError(f"{path} extends itself")
        if identity in loaded:
            return
        if len(loaded) + len(children) >= MAX_DOCUMENTS:
            raise LayoutError(f"it extends more than the limit of {MAX_DOCUMENTS} files")
        place = locate(path)
        with blame(place):
            document = _read(place)
            for name in reversed(several(document.table.get("extends", []))):
                for parent in reversed(find(expect(name, str, "extends"), config, path.parent)):
                    visit(parent, (*children, identity))
        loaded[identity] = document

    for path in reversed(paths):
        visit(path, ())
    return list(reversed(loaded.values()))


def origin_of(place: str, document: Document, found: Sequence[Document]) -> str:
    """A place in one of the documents `found`, for a message that has already named the first."""
    return place if document is found[0] and not document.is_shipped else f"{place} in {document.path.name}"


def _read(place: Location) -> Document:
    if place.entry() is None:
        raise LayoutError("there is no such rule file")
    table = _toml(place.read_all(MAX_BYTES))
    version = integer(table.get("version", 1), "version")
    if version not in _KEYS:
        raise LayoutError(f"its version is {version}, but this layoutmath reads versions 1 to {VERSION}")
    if newer := [key for key in table if key in _KEYS[VERSION] and key not in _KEYS[version]]:
        raise LayoutError(f"{newer[0]} needs version = {VERSION} at the top of the file")
    return Document(place.path, version, table_of(table, "the file", *_KEYS[version]))


def _toml(data: bytes) -> dict[str, Any]:
    text = decode_text(data)
    if any(line.count(".") > 256 for line in text.split("\n")):  # dotted keys nest, at a cost that is quadratic
        raise LayoutError("a line has more than the limit of 256 dots")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise LayoutError(f"not valid TOML: {error}") from None
