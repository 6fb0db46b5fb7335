"""Read a pickle as inert data: nothing that it names is imported or called.

Python's own collections come back as themselves, an OrderedDict as a dict and a `torch.Size` as a tuple. Any other
class or function is a `Global`, and any other instance a `Call`. `simplify` finds the plain value in those that
trainers put into checkpoints. The result can be walked without care; see `unpickler`.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutmath.checkpoint.formats.containers.unpickler import PERSISTENT_ID, Call, Global, TruncatedPickle, unpickle

__all__ = ["PERSISTENT_ID", "Call", "Global", "TruncatedPickle", "attributes", "load", "load_from", "simplify"]

Builders = Mapping[str, Callable[..., Any]]

_NUMBER = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")  # NumPy's codes


def _encoded(text: str, encoding: str) -> bytes:
    """Protocols before the third spell bytes as a call."""
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are not in latin1")
    return text.encode("latin1")


def _bytes(contents: bytes | str = b"", encoding: str = "") -> bytes:
    return _encoded(contents, encoding) if isinstance(contents, str) else bytes(memoryview(contents))


def _reconstructed(kind: Global, base: Global, contents: Any) -> Call:
    """Protocols before the second spell `__new__` as a call."""
    items = contents.copy() if isinstance(contents, dict | list) else None
    return Call(kind.name, () if contents is None or items is not None else (contents,), items=items, new=True)


def _attribute(owner: Any, name: str) -> Global | Call:
    """Protocols before the fourth spell a nested class or an enum's member as a call."""
    if isinstance(owner, Global) and isinstance(name, str):
        return Global(f"{owner.name}.{name}")
    return Call("builtins.getattr", (owner, name))


_BUILTINS: Builders = {
    "set": set,
    "frozenset": frozenset,
    "complex": complex,
    "bytes": _bytes,
    "bytearray": _bytes,
    "getattr": _attribute,
}
_BUILDERS: Builders = {
    **{f"{module}.{name}": build for module in ("builtins", "__builtin__") for name, build in _BUILTINS.items()},
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda factory=None: {},
    "copyreg._reconstructor": _reconstructed,
    "copy_reg._reconstructor": _reconstructed,
    "_codecs.encode": _encoded,
    "torch.Size": tuple,
}


def load(data: bytes, builders: Builders | None = None) -> Any:
    """The pickled object. A call of a name in `builders` gives that function's result, which must be immutable."""
    return load_from(data, 0, builders)[0]


def load_from(data: bytes, start: int, builders: Builders | None = None) -> tuple[Any, int]:
    """The object that is pickled at `data[start:]`, and where its pickle ends."""
    return unpickle(data, start, {**_BUILDERS, **(builders or {})})


def attributes(instance: object) -> dict[str, Any]:
    """Those of a `Call`, from its `__dict__` and its slots. Anything else has none."""
    match instance:
        case Call(state=dict(table)):
            return table
        case Call(state=(dict() | None as table, dict(slots))):
            return {**(table or {}), **slots}
    return {}


def simplify(value: Any) -> Any:
    """The plain value that an instance stands for, or else `value` itself. What it contains is left as it is.

    A Namespace or a subclass of dict gives a dict, a subclass of list a list, a path text, a NumPy scalar a number,
    and a NumPy array of numbers that array.
    """
    if not isinstance(value, Call):
        return value
    module, _, name = value.name.rpartition(".")
    package = module.partition(".")[0]
    if value.items is not None:
        return value.items
    if value.name in ("argparse.Namespace", "types.SimpleNamespace"):
        return attributes(value)
    if value.name == "collections.Counter" and [type(argument) for argument in value.arguments] == [dict]:
        return Counter(value.arguments[0])
    if package == "pathlib" and all(isinstance(part, str) for part in value.arguments):
        return posixpath.join("", *value.arguments)
    if package == "numpy" and (array := _numpy_array(name, value)) is not None:
        return array.item() if name == "scalar" else array
    return value


def _numpy_array(function: str, call: Call) -> NDArray[Any] | None:
    match function, call.arguments, call.state:
        case "scalar", (dtype, bytes(data)), _:
            return _array_from(data, dtype, (), "C")
        case "_reconstruct", _, (1, tuple(shape), dtype, in_fortran_order, bytes(data)):
            return _array_from(data, dtype, shape, "F" if in_fortran_order else "C")
        case "_frombuffer", (bytes(data), dtype, tuple(shape), "C" | "F" as order), _:
            return _array_from(data, dtype, shape, order)
    return None


def _array_from(data: bytes, dtype: object, shape: tuple[Any, ...], order: Any) -> NDArray[Any] | None:
    match dtype:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" as byte_order, *_)) if _NUMBER.fullmatch(code):
            element = np.dtype(byte_order + code)
        case _:
            return None
    if len(shape) > 32 or not all(type(length) is int and 0 <= length < 1 << 31 for length in shape):
        return None
    if prod(shape) * element.itemsize != len(data) or prod(filter(None, shape)) >= 1 << 56:
        return None
    return np.frombuffer(data, element).astype(element.newbyteorder("="), copy=False).reshape(shape, order=order)
