"""Arithmetic and the other elementwise ops."""

import math
from collections.abc import Callable
from typing import Any

from graphrun.errors import require
from graphrun.gradients.registry import Gradients, rule
from graphrun.gradients.tensors import nonzero
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import cast_like, filled

Unary = Callable[[Builder, Var, Var, Var], Var]

_UNARY: dict[str, Unary] = {
    "Abs": lambda b, g, y, x: g * b.Sign(x),
    "Acos": lambda b, g, y, x: -g / b.Sqrt((1 - x) * (1 + x)),
    "Acosh": lambda b, g, y, x: g / b.Sinh(y),
    "Asin": lambda b, g, y, x: g / b.Sqrt((1 - x) * (1 + x)),
    "Asinh": lambda b, g, y, x: g / b.Cosh(y),
    "Atan": lambda b, g, y, x: g / (1 + x * x),
    "Atanh": lambda b, g, y, x: g / ((1 - x) * (1 + x)),
    "Cos": lambda b, g, y, x: -g * b.Sin(x),
    "Cosh": lambda b, g, y, x: g * b.Sinh(x),
    "Erf": lambda b, g, y, x: g * b.Exp(-x * x) * (2 / math.sqrt(math.pi)),
    "Exp": lambda b, g, y, x: g * y,
    "Expm1": lambda b, g, y, x: g * b.Exp(x),
    "Identity": lambda b, g, y, x: g,
    "Log": lambda b, g, y, x: g / x,
    "Log1p": lambda b, g, y, x: g / (1 + x),
    "Neg": lambda b, g, y, x: -g,
    "Reciprocal": lambda b, g, y, x: -g * y * y,
    "Sin": lambda b, g, y, x: g * b.Cos(x),
    "Sinh": lambda b, g, y, x: g * b.Cosh(x),
    "Sqrt": lambda b, g, y, x: g / (2 * y),
    "Tan": lambda b, g, y, x: g * (1 + y * y),
    "Tanh": lambda b, g, y, x: g * (1 - y * y),
}
for _name, _function in _UNARY.items():
    rule(_name)(_function)


@rule("Add", "Sum", broadcasts=True)
def add(b: Builder, g: Var, y: Var, *terms: Var) -> Gradients:
    return [g] * len(terms)


@rule("Mean", broadcasts=True)
def mean(b: Builder, g: Var, y: Var, *terms: Var) -> Gradients:
    return [g / len(terms)] * len(terms)


@rule("Sub", broadcasts=True)
def subtract(b: Builder, g: Var, y: Var, left: Var, right: Var) -> Gradients:
    return g, -g


@rule("Mul", broadcasts=True)
def multiply(b: Builder, g: Var, y: Var, left: Var, right: Var) -> Gradients:
    return g * right, g * left


@rule("Div", broadcasts=True)
def divide(b: Builder, g: Var, y: Var, top: Var, bottom: Var) -> Gradients:
    share = g / bottom
    return share, -share * y


@rule("Pow", broadcasts=True)
def power(b: Builder, g: Var, y: Var, base: Var, exponent: Var) -> Gradients:
    """x⁰ and 0ᵖ are constant, where the formulas would give 0 times infinity."""
    p = cast_like(b, exponent, base)
    lowered = p - 1
    if exponent.constant is None or not exponent.constant.all():
        lowered = b.Where(b.Equal(p, 0) & b.Equal(base, 0), 0, lowered)
    return g * p * base**lowered, cast_like(b, g * y * b.Log(nonzero(b, base)), exponent)


@rule("Mod", broadcasts=True)
def modulo(b: Builder, g: Var, y: Var, top: Var, bottom: Var, *, fmod: int) -> Gradients:
    return g, g * b.Round((y - top) / bottom)


@rule("Max", "Min", broadcasts=True)
def extreme(b: Builder, g: Var, y: Var, *inputs: Var) -> Gradients:
    """Inputs that tie share the gradient equally."""
    wins = [cast_like(b, b.Equal(x, y), g) for x in inputs]
    share = g / sum(wins[1:], wins[0])
    return [share * win for win in wins]


@rule("Where", broadcasts=True)
def where(b: Builder, g: Var, y: Var, condition: Var, *choices: Var) -> Gradients:
    return None, b.Where(condition, g, 0), b.Where(condition, 0, g)


@rule("Cast")
def cast(b: Builder, g: Var, y: Var, x: Var, **_: Any) -> Var:
    return cast_like(b, g, x)


@rule("CastLike")
def cast_as(b: Builder, g: Var, y: Var, x: Var, like: Var, **_: Any) -> Gradients:
    return cast_like(b, g, x), filled(b, like, 0)


@rule("Dropout", all_outputs=True)
def dropout(
    b: Builder,
    g: list[Var],
    y: list[Var],
    x: Var,
    ratio: Var | None = None,
    training: Var | None = None,
    **_: Any,
) -> Var:
    if training is None or (training.constant is not None and not training.constant.any()):
        return g[0]
    require(len(y) > 1 and y[1].name, "the gradient needs its mask. Name its second output.")
    kept = 0.5 if ratio is None else cast_like(b, 1 - ratio, x)
    return b.Where(training, b.Where(y[1], g[0] / kept, 0), g[0])
