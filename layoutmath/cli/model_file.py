"""The JSON file of a model's layers that `layoutmath schedule --model` reads."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from layoutmath.checkpoint.parsing import blame, expect, integer, listing, parse_json
from layoutmath.checkpoint.storage import locate
from layoutmath.errors import LayoutError
from layoutmath.pipeline import Layer
from layoutmath.pipeline.balancer import MAX_LAYERS, LayerList

VERSION = 1
MAX_BYTES = 1 << 22


def read_model(path: Path) -> LayerList:
    with blame(path):
        data = with_keys(parse_json(locate(path).read_all(MAX_BYTES)), ["version", "head", "layers", "tail"])
        if data.get("version", VERSION) != VERSION:
            raise LayoutError(f"its version is {data['version']!r:.40}, but this release reads version {VERSION}")
        layers: list[Layer] = []
        for i, entry in enumerate(expect(data.get("layers"), list, "layers")):
            costs = dict(expect(entry, dict, f"layers[{i}]"))
            count = integer(costs.pop("count", 1), f"the count of layers[{i}]", 1, MAX_LAYERS - len(layers))
            layers += [read_layer(costs, f"layers[{i}]")] * count
        head, tail = (read_layer(data[end], end) if end in data else None for end in ("head", "tail"))
        return LayerList(layers, head, tail)


def read_layer(entry: object, where: str) -> Layer:
    with blame(where):
        costs = with_keys(entry, [field.name for field in fields(Layer)])
        if "forward" not in costs:
            raise LayoutError("it has no forward time")
        try:
            return Layer(**costs)
        except TypeError as error:
            raise LayoutError(str(error)) from None


def with_keys(value: object, keys: list[str]) -> dict[str, Any]:
    entries = expect(value, dict, "it")
    if unknown := [key for key in entries if key not in keys]:
        raise LayoutError(f"it has the unknown key {listing(unknown)}; the keys are {', '.join(keys)}")
    return entries
