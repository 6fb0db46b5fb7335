"""Read a pickle as inert data.

Nothing is imported and nothing is called. A global on the caller's allow-list becomes a `Global`, and calling it gives
a `Call` that records the arguments. `pickle.Unpickler` with a `find_class` of our own would be as safe from code, but
a few bytes can make it allocate gigabytes or overflow the C stack.
"""

import io
import pickletools
import warnings
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from layoutmath.errors import LayoutError


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    name: str
    arguments: Any
    state: Any = None


PERSISTENT = "persistent id"

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def load(data: bytes, allowed: Container[str]) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the escapes in text opcodes, which are refused anyway
            return _run(data, allowed)
    except LayoutError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise LayoutError(f"the pickle is truncated or damaged ({error!s:.80})") from None


def _run(data: bytes, allowed: Container[str]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks that marks have set aside
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _SHORT_TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_SHORT_TUPLES[name])][::-1]))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, outer.pop()
            _collect(stack, name, items)
        elif name == "APPEND":
            _collect(stack, "APPENDS", [stack.pop()])
        elif name == "SETITEM":
            _collect(stack, "SETITEMS", [stack.pop(-2), stack.pop()])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            dotted = ".".join([stack.pop(-2), stack.pop()] if argument is None else argument.split(" "))
            if dotted not in allowed:
                raise LayoutError(f"the pickle names {dotted!r:.120}, which is not on the allow-list; nothing was run")
            stack.append(Global(dotted))
        elif name in ("REDUCE", "NEWOBJ"):
            callee, arguments = stack.pop(-2), stack.pop()
            empty_table = callee.name == "collections.OrderedDict" and arguments == ()
            stack.append({} if empty_table else Call(callee.name, arguments))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "BINPERSID":
            stack.append(Call(PERSISTENT, stack.pop()))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise LayoutError(f"the pickle uses the opcode {name}, which torch's checkpoints do not")
    return stack.pop()


def _collect(stack: list[Any], name: str, items: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(items))
    elif name == "APPENDS":
        stack[-1].extend(items)
    else:
        # Hashing a tuple visits all that it shares and nests, without any bound.
        if not all(isinstance(key, str | int | Call) for key in items[::2]):
            raise TypeError("a key is neither text, a number nor an object")
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
