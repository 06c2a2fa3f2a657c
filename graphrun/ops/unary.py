"""Elementwise functions of one tensor."""

from collections.abc import Callable

import numpy as np

from graphrun.ir import Tensor
from graphrun.ops.error_function import erf
from graphrun.ops.registry import OpDefinition, Trait, op


def _unary(
    name: str, function: Callable[[Tensor], Tensor], *traits: Trait, since: int = 1
) -> OpDefinition[[Tensor], Tensor]:
    @op(name, Trait.ELEMENTWISE, *traits, since=since, widen=True)
    def apply(x: Tensor, /) -> Tensor:
        return function(x)

    return apply


_unary("Abs", np.abs, Trait.EXACT)
_unary("Acos", np.arccos, since=7)
_unary("Acosh", np.arccosh, since=9)
_unary("Asin", np.arcsin, since=7)
_unary("Asinh", np.arcsinh, since=9)
_unary("Atan", np.arctan, since=7)
_unary("Atanh", np.arctanh, since=9)
_unary("BitwiseNot", np.invert, since=18)
_unary("Ceil", np.ceil, Trait.EXACT, Trait.STEPWISE)
_unary("Cos", np.cos, since=7)
_unary("Cosh", np.cosh, since=9)
_unary("Erf", erf, since=9)
_unary("Exp", np.exp)
expm1 = _unary("Expm1", np.expm1, since=29)
_unary("Floor", np.floor, Trait.EXACT, Trait.STEPWISE)
_unary("IsNaN", np.isnan, since=9)
_unary("Log", np.log)
log1p = _unary("Log1p", np.log1p, since=29)
_unary("Neg", np.negative, Trait.EXACT)
_unary("Not", np.logical_not)
_unary("Reciprocal", np.reciprocal)
_unary("Round", np.rint, Trait.EXACT, Trait.STEPWISE, since=11)
_unary("Sign", np.sign, Trait.EXACT, Trait.STEPWISE, since=9)
_unary("Sin", np.sin, since=7)
_unary("Sinh", np.sinh, since=9)
_unary("Sqrt", np.sqrt)
_unary("Tan", np.tan, since=7)
_unary("Tanh", np.tanh)


@op("IsInf", Trait.ELEMENTWISE, since=10, widen=True)
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x == -np.inf) & bool(detect_negative) | (x == np.inf) & bool(detect_positive)
