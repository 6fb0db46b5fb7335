"""Checks that every parser makes on what it read, and the limits that they enforce."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from typing import Any, SupportsIndex, TypeVar

from layoutmath.errors import LayoutError
from layoutmath.text import decode_text

MAX_HEADER = 100_000_000  # bytes of a safetensors header, an index, a strategy or a manifest
MAX_DIMS = 64
MAX_ELEMENTS = 1 << 56
MAX_RANKS = 1 << 20

T = TypeVar("T")

_KINDS = {dict: "a table", list: "a list", tuple: "a tuple", str: "text", int: "an integer", bool: "true or false"}
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", re.IGNORECASE)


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


def as_names(values: Iterable[Any]) -> list[str]:
    return [name if type(name) is str and name.isascii() else as_name(name) for name in values]


def refuse_lfs_pointer(head: bytes) -> None:
    """What a clone without Git LFS has in place of each large file."""
    if head.startswith(b"version "):
        raise LayoutError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        for key, value in pairs:
            if table[key] != value:
                raise LayoutError(f"the key {key!r:.80} appears twice, with different values")
    return table


def parse_json(data: bytes) -> dict[str, Any]:
    """A JSON object."""
    return expect(parse_json_value(data), dict, "the JSON")


def parse_json_value(data: bytes) -> Any:
    refuse_lfs_pointer(data)
    text = decode_text(data)
    if not text.strip():
        raise LayoutError("it is empty, where JSON belongs; copy or save it again")
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        why = f"{rest[:20]!r} (JSON has no comments, trailing commas or text around it)" if rest else "it is cut short"
        raise LayoutError(f"not valid JSON: {error}: {why}") from None
    except ValueError as error:
        raise LayoutError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise LayoutError("the JSON is nested too deeply") from None


def parse_size(size: int | str, name: str, least: int = 1) -> int:
    """Bytes, from `4096`, `"256M"` or `"256MiB"`, which are binary, or `"5GB"`, which is decimal."""
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"{name} must be a number of bytes or text such as '256M', not {type(size).__name__}")
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise LayoutError(f"{name} is {size!r:.40}, but must be a size such as 4096, 256M or 5GB")
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        size = int(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))
    return integer(size, f"{name}, in bytes,", least)
