"""Plain values, such as a step or a scheduler's state, and the JSON that brings them back as they went in.

What JSON lacks is a table with one key, a tag: `(1, b"a")` is `{"$tuple": [1, {"$bytes": "YQ=="}]}`.
"""

import json
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from math import isfinite
from typing import Any

import numpy as np

from layoutmath.checkpoint.contents import dtypes
from layoutmath.core.arrays import as_array, deliver, device_of
from layoutmath.core.libraries import find_device
from layoutmath.errors import LayoutError

MAX_NESTING = 16
MAX_ITEMS = 1 << 20  # 16 bytes of text count as one
MAX_INTEGER_BITS = 1023

_COLLECTIONS = (list, tuple, set, frozenset)


def is_plain(value: object, most_items: int = MAX_ITEMS) -> bool:
    """Whether `value` is only numbers, text, bytes, None and Python's own collections of them, within the limits.

    A pickle can share and loop, so the visit is bounded.
    """
    level, budget = [value], most_items
    for _ in range(MAX_NESTING):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict):
                inner += [*item, *item.values()]
            elif isinstance(item, _COLLECTIONS):
                inner += item
            elif isinstance(item, str | bytes):
                budget -= len(item) // 16
            elif not _is_scalar(item):
                return False
            if len(inner) > budget:
                return False
        if not inner:
            return True
        level, budget = inner, budget - len(inner)
    return False


def _is_scalar(value: object) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= MAX_INTEGER_BITS
    if isinstance(value, np.generic):
        return value.dtype.name in dtypes.BY_NAME
    return value is None or isinstance(value, float | complex)


def same_value(first: object, second: object) -> bool:
    """Whatever the format that kept them: a tuple is a list, a NumPy scalar a number, and NaN is NaN."""
    return _canonical(first) == _canonical(second)


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(inner)}" for key, inner in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return json.dumps(encode(value.item() if isinstance(value, np.generic) else value))


def encode(value: Any) -> Any:
    """`value` as JSON has it. It is plain, but may also hold arrays, which had better be small."""
    if type(value) in (int, str):
        return value
    if isinstance(value, dict):
        return _encode_dict(value)
    if isinstance(value, _COLLECTIONS):
        return _encode_collection(value)
    if isinstance(value, bytes):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"$scalar": _encode_array(np.asarray(value))}
    if isinstance(value, complex):
        return {"$complex": repr(value)}
    if isinstance(value, float) and not isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    array, device = as_array(value, "a value"), device_of(value)
    return {"$array": [None if device is None else device.label, _encode_array(array)]}


def _encode_dict(table: dict[Any, Any]) -> Any:
    tag = {Counter: "$counter", OrderedDict: "$ordered"}.get(type(table), "$dict")
    if tag == "$dict" and all(isinstance(key, str) and not key.startswith("$") for key in table):
        return {key: encode(value) for key, value in table.items()}
    return {tag: [[encode(key), encode(value)] for key, value in table.items()]}


def _encode_collection(collection: Iterable[Any]) -> Any:
    items = list(map(encode, collection))
    if isinstance(collection, list):
        return items
    if isinstance(collection, tuple):
        return {"$tuple": items}
    return {"$set" if isinstance(collection, set) else "$frozenset": sorted(items, key=json.dumps)}


def _encode_array(array: np.ndarray[Any, Any]) -> list[Any]:
    dtype = dtypes.from_numpy(array.dtype)
    return [dtype.name, list(array.shape), b64encode(array.astype(dtype.to_numpy()).tobytes()).decode()]


def decode(data: Any) -> Any:
    """The value that `encode` was given."""
    try:
        return _decode(data)
    except (TypeError, ValueError, KeyError, IndexError, RecursionError) as error:
        raise LayoutError(f"a stored value is damaged ({error!s:.200})") from None


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_decode, data))
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if tag.startswith("$"):
        return _DECODERS[tag](_decode(data[tag]))
    return {key: _decode(value) for key, value in data.items()}


def _decode_array(dtype: str, shape: list[int], content: str) -> np.ndarray[Any, Any]:
    return np.frombuffer(bytearray(b64decode(content)), dtypes.BY_NAME[dtype].to_numpy()).reshape(shape)


def _in_its_library(label: tuple[str, str] | None, array: list[Any]) -> Any:
    """As a NumPy array, if this process has not loaded that library."""
    return deliver(_decode_array(*array), None if label is None else find_device(label))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
    "$ordered": OrderedDict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$bytes": b64decode,
    "$float": float,
    "$complex": complex,
    "$scalar": lambda array: _decode_array(*array)[()],
    "$array": lambda fields: _in_its_library(*fields),
}
