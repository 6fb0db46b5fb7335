"""Expressions in a rule file, such as `"hidden_size // num_attention_heads"`. They are parsed, and never executed."""

import ast
import fnmatch
import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from layoutmath.checkpoint.parsing import expect, integer
from layoutmath.errors import LayoutError

_LIMIT = 1 << 62
_MAX_STEPS = 2000  # values refer to values, so a few lines could ask for any amount of work
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
}


class Undefined(LayoutError):
    """An expression needs a value that nothing gives."""


class Formulas(dict[str, object]):
    """Named values, whose texts are expressions. In any other table of a `Scope`, text is just text."""


class Scope:
    """The tables that give names their values, innermost first, and the checkpoint's `tensors`, for `has(...)`.

    A formula that uses its own name gets the value from the next table, as in `head_dim = "head_dim or 256"`.
    `consulted` collects the names that were asked for.
    """

    def __init__(self, tables: Sequence[Mapping[str, object]], tensors: Collection[str] = ()) -> None:
        self.tables, self.tensors = tables, tensors
        self.consulted: set[str] = set()
        self._steps = 0

    def within(self, table: Mapping[str, object]) -> "Scope":
        return Scope([table, *self.tables], self.tensors)

    def integer(self, value: object, what: str) -> int:
        if not isinstance(value, str):
            return integer(value, what, -_LIMIT)
        return _as_integer(self._evaluate(value, what), f"{what} = {value!r:.80}")

    def integers(self, values: object, what: str) -> tuple[int, ...]:
        return tuple(self.integer(value, what) for value in expect(values, list, what))

    def holds(self, condition: object, what: str) -> bool:
        return bool(self._evaluate(expect(condition, str, what), what))

    def allows(self, condition: object) -> bool:
        """Whether a `when` holds. One that asks for a value that the model lacks does not."""
        try:
            return self.holds(condition, "when")
        except Undefined:
            return False

    def _evaluate(self, text: str, what: str) -> object:
        self._steps = 0
        try:
            return self._value(_parse(text), {})
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, ZeroDivisionError) as error:
            kind = Undefined if isinstance(error, Undefined) else LayoutError
            raise kind(f"{what} = {text!r:.80}: {getattr(error, 'msg', error)}") from None

    def _look_up(self, name: str, open_formulas: Mapping[str, int]) -> object:
        """`open_formulas` has, for each name that is being worked out, the position of the table that defines it."""
        self.consulted.add(name)
        for position in range(open_formulas.get(name, -1) + 1, len(self.tables)):
            table = self.tables[position]
            value = table.get(name)
            if isinstance(table, Formulas) and isinstance(value, str):
                return self._value(_parse(value), {**open_formulas, name: position})
            if value is not None:
                return value
        raise Undefined(f"{name} is not in [mesh], in [values] or in the model's config.json (see --model)")

    def _value(self, node: ast.expr, open_formulas: Mapping[str, int]) -> object:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise LayoutError(f"it takes more than the limit of {_MAX_STEPS} steps")
        value = partial(self._value, open_formulas=open_formulas)
        match node:
            case ast.Constant(value=int() | str() as constant):
                return constant
            case ast.Tuple(elts=items):
                return [value(item) for item in items]
            case ast.Name(id=name):
                return self._look_up(name, open_formulas)
            case ast.Attribute(value=table, attr=key):
                return _entry(value(table), key)
            case ast.Subscript(value=table, slice=index):
                return _entry(value(table), _number(index, value))
            case ast.Call(func=ast.Name(id="len"), args=[items], keywords=[]):
                return len(expect(value(items), list, "the argument of len"))
            case ast.Call(func=ast.Name(id="has"), args=[ast.Constant(value=str(glob))], keywords=[]):
                self.consulted.add("has")
                return any(fnmatch.fnmatchcase(name, glob) for name in self.tensors)
        return _operate(node, value)


def _operate(node: ast.expr, value: Callable[[ast.expr], object]) -> object:
    """An operator's result. `value` evaluates the operands."""
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(operand, value)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return integer(_ARITHMETIC[type(op)](_number(left, value), _number(right, value)), "the result", -_LIMIT)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _COMPARISONS:
            return _COMPARISONS[type(comparison)](value(left), value(right))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return value(body if value(test) else otherwise)
        case ast.BoolOp(op=ast.And(), values=operands):
            return all(map(value, operands))
        case ast.BoolOp(op=ast.Or(), values=[*options, last]):
            for option in options:
                try:
                    found = value(option)
                except Undefined:
                    continue
                if found or not _is_condition(option):
                    return found
            return value(last)
    raise LayoutError("only integers, names, text, + - * // %, comparisons, and, or, not, if, len and has are allowed")


def _number(node: ast.expr, value: Callable[[ast.expr], object]) -> int:
    return _as_integer(value(node), node.id if isinstance(node, ast.Name) else "an operand")


@lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    if len(text) > 200:
        raise LayoutError("it is longer than 200 characters")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text.strip(), mode="eval").body


def _as_integer(value: object, what: str) -> int:
    return int(value) if isinstance(value, bool) else integer(value, what, -_LIMIT)


def _is_condition(node: ast.expr) -> bool:
    """After a condition, `or` is the logical one. After a value it is for a missing one, so 0 stays 0."""
    match node:
        case ast.Compare() | ast.BoolOp(op=ast.And()) | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Call(func=ast.Name(id="has")):
            return True
    return False


def _entry(container: object, key: str | int) -> object:
    found = None
    if isinstance(container, list) and isinstance(key, int) and 0 <= key < len(container):
        found = container[key]
    elif isinstance(container, dict) and isinstance(key, str):
        found = container.get(key)
    elif isinstance(container, dict):  # JSON spells a numeric key as text, and transformers pads it with zeros
        found = next((item for text, item in container.items() if text.lstrip("0") == str(key).lstrip("0")), None)
    if found is None:
        raise Undefined(f"the model's config.json has no entry {key!r} there (see --model)")
    return found
