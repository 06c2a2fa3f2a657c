"""Conditions on sizes, such as `n % 2 == 0`, in a small part of Python's syntax.

They come from files, so Python never runs them. They are parsed, and the tree is interpreted here.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from graphrun.errors import GraphrunError

_MOST_CHARACTERS = 20_000
_MOST_BITS = 1024


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MOST_BITS:
        raise OverflowError
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(abs, float, max, min, math.ceil, math.floor, math.trunc, math.sqrt, math.log2),
        *(math.sin, math.cos, math.tan, math.sinh, math.cosh, math.tanh),
        *(math.asin, math.acos, math.atan),
    )
} | {"round": lambda x, digits=None: round(x) if digits is None else round(float(x), digits)}
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.IfExp, ast.Name, ast.Load),
    *_OPERATORS,
)


def parsed_expression(text: str) -> ast.expr:
    """Parse any Python expression."""
    try:
        if len(text) <= _MOST_CHARACTERS:
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise GraphrunError(f"{text[:80]!r} is no expression")


class Condition:
    """A parsed condition. `names` are those of the sizes that it reads."""

    def __init__(self, text: str) -> None:
        self.text, self.tree = text, parsed_expression(text)
        parts = list(ast.walk(self.tree))
        if not all(map(_is_allowed, parts)):
            raise GraphrunError(f"{text[:80]!r} is not arithmetic on sizes")
        called = {part.func for part in parts if isinstance(part, ast.Call)}
        read = (part for part in parts if isinstance(part, ast.Name) and part not in called)
        self.names = tuple(dict.fromkeys(part.id for part in read))

    def holds(self, sizes: Mapping[str, Any]) -> bool:
        """A condition that cannot be worked out, as when it divides by 0, does not hold."""
        try:
            return bool(_value(self.tree, sizes))
        except (ArithmeticError, ValueError, TypeError, RecursionError):
            return False


def _is_allowed(part: ast.AST) -> bool:
    match part:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Compare(_, operators):
            return len(operators) == 1
        case ast.Call(ast.Name(name)):
            return name in _FUNCTIONS
    return isinstance(part, _SYNTAX)


def _value(tree: ast.expr, sizes: Mapping[str, Any]) -> Any:
    match tree:
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_value(operand, sizes))
        case ast.BoolOp(joint, operands):
            return (all if isinstance(joint, ast.And) else any)(_value(x, sizes) for x in operands)
        case ast.IfExp(test, then, otherwise):
            return _value(then if _value(test, sizes) else otherwise, sizes)
        case ast.Call(ast.Name(name), operands):
            return _FUNCTIONS[name](*(_value(x, sizes) for x in operands))
    return ast.literal_eval(tree)
