"""Functions of one tensor, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Numeric,
    Precise,
    aten,
)
from graphrun.ir.builder import Builder, Var

_UNARY = {
    "Abs": "abs absolute",
    "Acos": "acos arccos",
    "Acosh": "acosh arccosh",
    "Asin": "asin arcsin",
    "Asinh": "asinh arcsinh",
    "Atan": "atan arctan",
    "Atanh": "atanh arctanh",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf special_erf",
    "Exp": "exp",
    "Log": "log",
    "Neg": "neg negative operator.neg",
    "Reciprocal": "reciprocal",
    "Sigmoid": "sigmoid special_expit",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt torch._sym_sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_FORMULAS: dict[str, Callable[[Builder, Var], Var]] = {
    "angle": lambda b, x: b.Where(x < 0, math.pi, b.Where(b.IsNaN(x), x, 0)),
    "ceil": lambda b, x: b.Ceil(x) if c.is_float(x) else x,
    "deg2rad": lambda b, x: x * (math.pi / 180),
    "exp2 special_exp2": lambda b, x: b.Pow(2.0, x),
    "expm1 special_expm1": lambda b, x: expm1(b, x),
    "floor": lambda b, x: b.Floor(x) if c.is_float(x) else x,
    "frac": lambda b, x: x - trunc(b, x),
    "log10": lambda b, x: b.Log(x) / math.log(10),
    "log1p special_log1p": lambda b, x: log1p(b, x),
    "log2": lambda b, x: log2(b, x),
    "rad2deg": lambda b, x: x * (180 / math.pi),
    "rsqrt": lambda b, x: b.Reciprocal(b.Sqrt(x)),
    "sign sgn": lambda b, x: (x > 0).astype(c.dtype_of(x)) - (x < 0).astype(c.dtype_of(x)),
    "sinc special_sinc": lambda b, x: b.Where(b.Equal(x, 0), 1, b.Sin(y := x * math.pi) / y),
    "square": lambda b, x: x * x,
    "trunc fix": lambda b, x: trunc(b, x),
}


def _add_unary(op: str, names: str) -> None:
    @aten(names)
    def unary(b: Builder, x: Numeric) -> Var:
        return b.emit(op, x, opset=c.opset_for(x))


def add_formulas(formulas: dict[str, Callable[[Builder, Var], Var]]) -> None:
    """Add ops that take one tensor and nothing else."""

    def add(names: str, formula: Callable[[Builder, Var], Var]) -> None:
        @aten(names)
        def unary(b: Builder, x: Precise) -> Var:
            return formula(b, x)

    for item in formulas.items():
        add(*item)


for _item in _UNARY.items():
    _add_unary(*_item)
add_formulas(_FORMULAS)


def trunc(b: Builder, x: Var) -> Var:
    return b.Where(x < 0, b.Ceil(x), b.Floor(x)) if c.is_float(x) else x


def log1p(b: Builder, x: Var) -> Var:
    """Near 0, the series stands in for a sum that would lose the digits of `x`."""
    is_small = abs(x) < np.finfo(c.dtype_of(x)).eps ** (1 / 4)
    return b.Where(is_small, x * (1 - x * (1 / 2 - x / 3)), b.Log(1 + x))


def expm1(b: Builder, x: Var) -> Var:
    is_small = abs(x) < np.finfo(c.dtype_of(x)).eps ** (1 / 4)
    return b.Where(is_small, x * (1 + x * (1 / 2 + x / 6)), b.Exp(x) - 1)


def log2(b: Builder, x: Var) -> Var:
    """In float64, so that a power of 2 gives a whole number, which is often rounded down next."""
    return b.Log(x.astype(np.float64)) / math.log(2)


def is_negative(b: Builder, x: Var) -> Var:
    """Its sign bit, so -0.0 counts."""
    return (x < 0) | (b.Reciprocal(x) < 0) if c.is_float(x) else x < 0


@aten("round special_round")
def round_(b: Builder, x: Precise, decimals: int = 0) -> Var:
    if not c.is_float(x):
        return x
    power = 10.0 ** min(abs(decimals), 308)
    if decimals < 0:
        return b.Round(x / power) * power
    return b.Round(x * power) / power if decimals else b.Round(x)
