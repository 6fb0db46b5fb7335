"""Write plain data and inert records as a pickle, which gives the real objects where their classes are installed.

`pickle` cannot name a class that it cannot import. This writes protocol 2, the only one that torch reads with
`weights_only=True`.
"""

import pickle
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from layoutmath.checkpoint.formats.containers.pickles import PERSISTENT_ID, Call, Global
from layoutmath.errors import LayoutError

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


def torch_size(lengths: Iterable[int]) -> Call:
    """What loads as a `torch.Size`."""
    return Call("torch.Size", (tuple(lengths),))


def instance(name: str, /, **attributes: Any) -> Call:
    """What loads as an instance of the class `name` with these attributes, without a call of its `__init__`."""
    return Call(name, (), attributes or None, new=True)


def dumps(value: Any, *, replace: Callable[[Any], Any] | None = None) -> bytes:
    """`value` is made of what `pickles.load` gives. `replace` says how to write an object of any other type."""
    pickler = _Pickler(replace)
    pickler.write(value)
    return pickle.PROTO + b"\2" + pickler.out + pickle.STOP


def _as_call(value: Counter[Any] | bytes | complex | set[Any] | frozenset[Any]) -> Call:
    """For the types that protocol 2 has no opcode for."""
    if isinstance(value, Counter):
        return Call("collections.Counter", (dict(value),))
    if isinstance(value, bytes):
        return Call("_codecs.encode", (value.decode("latin1"), "latin1"))
    if isinstance(value, set | frozenset):
        return Call(f"__builtin__.{type(value).__name__}", (sorted(value, key=repr),))
    return Call("__builtin__.complex", (value.real, value.imag))


class _Pickler:
    def __init__(self, replace: Callable[[Any], Any] | None) -> None:
        self.out = bytearray()
        self.replace = replace
        self.fetches: dict[str | Global, bytes] = {}  # names repeat, so each is written once and then fetched

    def write(self, value: Any) -> None:
        if isinstance(value, np.generic):
            self.write(value.item())
        elif value is None or isinstance(value, bool):
            self.out += _CONSTANTS[value]
        elif isinstance(value, int):
            self.out += _integer(value)
        elif isinstance(value, str | Global):
            self.write_name(value)
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif isinstance(value, tuple):
            self.write_marked(value, pickle.TUPLE)
        elif isinstance(value, Counter | bytes | complex | set | frozenset):
            self.write_call(_as_call(value))
        elif isinstance(value, list | dict):
            self.out += pickle.EMPTY_LIST if isinstance(value, list) else pickle.EMPTY_DICT
            self.write_items(value)
        elif isinstance(value, Call):
            self.write_call(value)
        elif self.replace is not None:
            self.write(self.replace(value))
        else:
            raise TypeError(f"a {type(value).__name__} cannot be pickled as data")

    def write_name(self, name: str | Global) -> None:
        if name in self.fetches:
            self.out += self.fetches[name]
            return
        if isinstance(name, str):
            text = name.encode(errors="surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        else:
            module, _, attribute = name.name.rpartition(".")
            if not all(part.isidentifier() for part in name.name.split(".")) or not module:
                raise LayoutError(f"{name.name!r:.100} is not the dotted name of a class or a function")
            self.out += pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
        index = struct.pack("<I", len(self.fetches))
        self.out += pickle.LONG_BINPUT + index
        self.fetches[name] = pickle.LONG_BINGET + index

    def write_marked(self, values: Iterable[Any], opcode: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.write(value)
        self.out += opcode

    def write_items(self, items: list[Any] | dict[Any, Any] | None) -> None:
        if items and isinstance(items, dict):
            self.write_marked(chain.from_iterable(items.items()), pickle.SETITEMS)
        elif items:
            self.write_marked(items, pickle.APPENDS)

    def write_call(self, call: Call) -> None:
        if call.name == PERSISTENT_ID:
            self.write(*call.arguments)
            self.out += pickle.BINPERSID
            return
        self.write_name(Global(call.name))
        self.write(call.arguments)
        self.out += pickle.NEWOBJ if call.new else pickle.REDUCE
        self.write_items(call.items)
        if call.state is not None:
            self.write(call.state)
            self.out += pickle.BUILD


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(digits) > 255:
        raise LayoutError(f"an integer of {value.bit_length()} bits is past the limit of 2039")
    return pickle.LONG1 + bytes([len(digits)]) + digits
