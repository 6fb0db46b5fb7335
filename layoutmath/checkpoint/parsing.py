"""Checks that every parser makes on what it read, and the limits that they enforce."""

import codecs
import json
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from layoutmath.errors import LayoutError

MAX_HEADER = 100_000_000  # bytes of a safetensors header, an index, a strategy or a manifest
MAX_NESTING = 32
MAX_DIMS = 64
MAX_ELEMENTS = 1 << 56
MAX_RANKS = 1 << 20

T = TypeVar("T")

_KINDS = {dict: "a table", list: "a list", tuple: "a tuple", str: "text", int: "an integer", bool: "true or false"}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


@contextmanager
def blame(culprit: object) -> Iterator[None]:
    """Put `culprit` in front of any refusal."""
    try:
        yield
    except LayoutError as error:
        raise LayoutError(f"{culprit}: {error}") from None


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and the number of the others."""
    rest = iter(items)
    shown = ", ".join(map(repr, islice(rest, most)))
    others = sum(1 for _ in rest)
    return f"{shown} and {others} more" if others else shown


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise LayoutError(f"{what} must be {_KINDS[kind]}, not {reprlib.repr(value)}")
    return value


def integer(value: object, what: str, least: int = 0, most: int = 1 << 62) -> int:
    number = expect(value, int, what)
    if not least <= number <= most:
        shown = number if number.bit_length() < 128 else "a huge number"
        raise LayoutError(f"{what} must be from {least} to {most}, not {shown}")
    return number


def integer_option(value: object, name: str, least: int = 0, most: int = 1 << 62) -> int:
    """An argument, where the wrong type is the caller's mistake and not a file's."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r:.40}")
    return integer(value.__index__(), name, least, most)


def integers(values: object, what: str, least: int = 0) -> tuple[int, ...]:
    items = values if isinstance(values, tuple) else expect(values, list, what)
    for item in items:
        if type(item) is not int or not least <= item <= 1 << 62:  # a checkpoint has millions of these
            integer(item, f"each of {what}", least)
    return tuple(items)


def as_shape(values: object, what: str = "the shape") -> tuple[int, ...]:
    shape = integers(values, what)
    if len(shape) > MAX_DIMS or prod(filter(None, shape)) > MAX_ELEMENTS:
        raise LayoutError(f"{what} {reprlib.repr(shape)} is past the limit of {MAX_DIMS} dims and 2^56 elements")
    return shape


def as_name(value: object) -> str:
    name = expect(value, str, "a name")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise LayoutError(f"the name {name!a:.80} is not valid Unicode") from None
    return name


def is_plain(value: object) -> bool:
    """Whether JSON can hold `value`, taking tuples as lists. A pickle can share and loop, so the visit is bounded."""
    level, budget = [value], 1 << 20
    for _ in range(MAX_NESTING // 2):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict) and all(isinstance(key, str) for key in item):
                inner += [*item, *item.values()]
            elif isinstance(item, list | tuple):
                inner += item
            elif isinstance(item, str):
                budget -= len(item) // 16
            elif not (item is None or isinstance(item, float) or (isinstance(item, int) and item.bit_length() < 1024)):
                return False
            if len(inner) > budget:
                return False
        if not inner:
            return True
        level, budget = inner, budget - len(inner)
    return False


def same_value(first: object, second: object) -> bool:
    """Of plain values, as JSON keeps them: a tuple is a list, and NaN is NaN."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def read_limited(path: Path, limit: int = MAX_HEADER) -> bytes:
    """All of a file that describes a checkpoint. It may be a pipe, whose size only reading tells."""
    with path.open("rb") as file:
        size = path.stat().st_size
        data = b"" if size > limit else file.read(size + 1 if size else limit + 1)
    if max(size, len(data)) > limit:
        raise LayoutError(f"the file is larger than the limit of {limit:,} bytes")
    return data


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 with or without a BOM, or UTF-16 with one."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise LayoutError(f"byte {error.start} is not UTF-8 text; save the file as UTF-8") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        for key, value in pairs:
            if table[key] != value:
                raise LayoutError(f"the key {key!r:.80} appears twice, with different values")
    return table


def parse_json(data: bytes) -> dict[str, Any]:
    """A JSON object."""
    text = decode_text(data)
    if not text.strip():
        raise LayoutError("it is empty, where JSON belongs; copy or save it again")
    outside_strings = b"".join(text.encode().replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = np.frombuffer(outside_strings.translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # of the four brackets, the opening ones have this bit
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise LayoutError(f"the JSON is nested deeper than the limit of {MAX_NESTING}")
    try:
        value = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        why = f"{rest[:20]!r} (JSON has no comments, trailing commas or text around it)" if rest else "it is cut short"
        raise LayoutError(f"not valid JSON: {error}: {why}") from None
    except ValueError as error:
        raise LayoutError(f"not valid JSON: {error}") from None
    return expect(value, dict, "the JSON")
