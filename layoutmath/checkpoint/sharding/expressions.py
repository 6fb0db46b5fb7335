"""Integers in a rule file, which may be sums such as `"hidden_size // num_attention_heads"`. Nothing is executed."""

import ast
import operator
import warnings
from collections.abc import Callable, Mapping

from layoutmath.checkpoint.parsing import integer
from layoutmath.errors import LayoutError

_LIMIT = 1 << 62
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class _Undefined(LayoutError):
    pass


def evaluate(value: object, names: Mapping[str, object], what: str) -> int:
    if not isinstance(value, str):
        return integer(value, what, -_LIMIT)
    try:
        if len(value) > 200:
            raise LayoutError("it is longer than 200 characters")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(value.strip(), mode="eval")
        return _value(tree.body, names)
    except (SyntaxError, ValueError, MemoryError, RecursionError, ZeroDivisionError) as error:
        raise LayoutError(f"{what} = {value!r:.80}: {getattr(error, 'msg', error)}") from None


def _value(node: ast.expr, names: Mapping[str, object]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            result = int(number)
        case ast.Name(id=name):
            found = names.get(name)
            if found is None:
                raise _Undefined(f"{name} is not in [mesh], in [values] or in the model's config.json (see --model)")
            result = int(found) if isinstance(found, bool) else integer(found, name, -_LIMIT)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            result = -_value(operand, names)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(left, names), _value(right, names))
        case ast.BoolOp(op=ast.Or(), values=[first, *others]):
            try:
                result = _value(first, names)
            except _Undefined:
                result = _value(ast.BoolOp(ast.Or(), others) if others[1:] else others[0], names)
        case _:
            raise LayoutError("only integers, names, brackets, + - * // and `or` are allowed")
    return integer(result, "the result", -_LIMIT)
