"""MindSpore's strategy files, as JSON and as protobuf."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from layoutmath.checkpoint.formats.containers import protobuf
from layoutmath.checkpoint.parsing import as_name, blame, expect, integer, integers
from layoutmath.errors import LayoutError
from layoutmath.models.strategy_items import Ints, Item


class Operator(NamedTuple):
    """How an operator splits its inputs. It matters here only because the first one tells a file's pipeline stage."""

    stage: int
    inputs: tuple[Ints, ...]


class Document(NamedTuple):
    current_stage: int
    operators: dict[str, Operator]
    items: dict[str, Item]


def read_item(value: Any) -> Item:
    """From a JSON object, from the list that MindSpore keeps in memory, or from one of its protobuf messages."""
    if hasattr(value, "SerializeToString"):
        return _decode_item(value.SerializeToString())
    if isinstance(value, list | tuple):
        value = dict(zip(Item._fields[:6], value, strict=False))
    table = expect(value, dict, "a layout item")
    if unknown := table.keys() - Item._fields:
        _refuse_slips(unknown, [key for key in Item._fields if key not in table])
    tensor_map = table.get("tensor_map")
    entries = tensor_map if isinstance(tensor_map, tuple) else expect(tensor_map, list, "tensor_map")
    shape = table.get("tensor_shape")
    return Item(
        integers(table.get("dev_matrix"), "dev_matrix", 1),
        tuple(
            integers(entry, "tensor_map", -1) if isinstance(entry, list | tuple) else integer(entry, "tensor_map", -1)
            for entry in entries
        ),
        integers(table.get("param_split_shape") or (), "param_split_shape"),
        integer(table.get("field", 0), "field"),
        integer(table.get("opt_weight_shard_step", 0), "opt_weight_shard_step"),
        integer(table.get("opt_weight_shard_size", 0), "opt_weight_shard_size", -1),
        integers(table.get("indices_offset") or (), "indices_offset"),
        None if shape is None else integers(shape, "tensor_shape", -1),
    )


def _refuse_slips(unknown: Iterable[object], absent: list[str]) -> None:
    """Other keys may be a later MindSpore's. But without one that was misspelt, the item is another layout."""
    from difflib import get_close_matches  # start-up time that a strategy without such keys can spare

    for key in sorted(map(str, unknown)):
        if meant := get_close_matches(key[:100].lower(), absent, n=1, cutoff=0.75):
            raise LayoutError(f"it has the unknown key {key!r:.80}; write {meant[0]!r}, or remove it")


def from_json(data: Mapping[str, Any]) -> Document:
    """A whole document, or just its items by name."""
    if "parallel_layout_item" not in data:
        data = {"parallel_layout_item": dict(data)}
    document = Document(integer(data.get("current_stage", 0), "current_stage"), {}, {})
    for name, entry in expect(data.get("parallel_strategy_item") or {}, dict, "parallel_strategy_item").items():
        with blame(f"operator {name!r}"):
            inputs = expect(expect(entry, dict, "its entry").get("parallel_strategy", []), list, "parallel_strategy")
            splits = tuple(integers(split, "parallel_strategy") for split in inputs)
            document.operators[as_name(name)] = Operator(integer(entry.get("stage", 0), "stage"), splits)
    for name, entry in expect(data["parallel_layout_item"], dict, "parallel_layout_item").items():
        with blame(f"parameter {name!r}"):
            document.items[as_name(name)] = read_item(entry)
    return document


def to_json(document: Document) -> bytes:
    items = {}
    for name, item in document.items.items():
        if any(isinstance(entry, tuple) for entry in item.tensor_map):
            raise LayoutError(f"{name!r} has a nested tensor map, which MindSpore cannot read from JSON; write a .ckpt")
        items[name] = {key: value for key, value in item._asdict().items() if value or key not in _OPTIONAL}
    operators = {
        name: {"stage": stage, "parallel_strategy": inputs} for name, (stage, inputs) in document.operators.items()
    }
    data = {"current_stage": document.current_stage, "parallel_strategy_item": operators, "parallel_layout_item": items}
    return json.dumps(data, indent=1).encode() + b"\n"


_OPTIONAL = ("param_split_shape", "indices_offset", "tensor_shape")


def from_protobuf(data: bytes) -> Document:
    top = protobuf.Message(data, (0, len(data)))
    if any(isinstance(value, tuple) for value in top.found.get(1, [])):
        raise LayoutError("this is a weight file, not a strategy")
    document = Document(integer(top.integer(1), "current_stage"), {}, {})
    for entry in top.messages(2):
        splits = protobuf.Message(data, entry.span(2, "an operator's strategy"))
        inputs = tuple(split.integers(1) for split in splits.messages(2))
        document.operators[entry.text(1, "an operator's name")] = Operator(integer(splits.integer(1), "stage"), inputs)
    for entry in top.messages(3):
        name = entry.text(1, "a parameter's name")
        with blame(f"parameter {name!r}"):
            start, stop = entry.span(2, "its layout")
            item = _decode_item(data[start:stop])
            if document.items.setdefault(name, item) != item:
                raise LayoutError("it appears twice, with different layouts")
    return document


@lru_cache(maxsize=256)
def _decode_item(data: bytes) -> Item:
    message = protobuf.Message(data, (0, len(data)))
    dev_matrix, maps, split, offsets = ([part.integers(1) for part in message.messages(key)] for key in (1, 2, 3, 4))
    return read_item(
        {
            "dev_matrix": dev_matrix[0] if dev_matrix else None,
            "tensor_map": maps[0] if len(maps) == 1 else [entry for entry in maps if entry],
            "param_split_shape": split and split[0],
            "indices_offset": offsets and offsets[0],
            "field": message.integer(5),
            "opt_weight_shard_step": message.integer(6),
            "opt_weight_shard_size": message.integer(7),
        }
    )


def _list(number: int, values: Ints) -> bytes:
    return protobuf.nested(number, protobuf.numbers(1, values))


def _named(number: int, name: str, content: bytes) -> bytes:
    return protobuf.nested(number, protobuf.nested(1, name.encode()) + protobuf.nested(2, content))


def _encode_item(item: Item) -> bytes:
    # One message is a flat map, and several are a nested one. An empty message tells them apart for one dim.
    maps = [entry if isinstance(entry, tuple) else (entry,) for entry in item.tensor_map]
    if all(isinstance(entry, int) for entry in item.tensor_map):
        maps = [sum(maps, ())]
    elif len(maps) == 1:
        maps.append(())
    lists = [
        (1, item.dev_matrix),
        *((2, entry) for entry in maps),
        (3, item.param_split_shape),
        (4, item.indices_offset),
    ]
    numbers = [(5, item.field), (6, item.opt_weight_shard_step), (7, item.opt_weight_shard_size)]
    return b"".join([*(_list(*entry) for entry in lists), *(protobuf.numbers(key, [value]) for key, value in numbers)])


def to_protobuf(document: Document) -> bytes:
    parts = [protobuf.numbers(1, [document.current_stage])]
    for name, (stage, inputs) in document.operators.items():
        parts.append(_named(2, name, protobuf.numbers(1, [stage]) + b"".join(_list(2, split) for split in inputs)))
    parts += [_named(3, name, _encode_item(item)) for name, item in document.items.items()]
    return b"".join(parts)
