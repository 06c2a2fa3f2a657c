"""Arithmetic, element by element. Python's operators on sizes come here too, as `operator.add`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.importers import arrays, control
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Converted,
    Number,
    Numeric,
    Precise,
    aten,
)
from graphrun.importers.pytorch.ops.unary import is_negative, log1p, log2, trunc
from graphrun.ir.builder import Builder, Var


def times(b: Builder, x: Var, factor: Any) -> Var:
    """`x` times a number, which is mostly 1."""
    is_one = not isinstance(factor, Var) and factor == 1
    return x if is_one else x * c.tensor(b, factor, x.dtype)


@aten("add operator.add")
def add(b: Builder, x: Numeric, other: Numeric, alpha: Number = 1) -> Var:
    return x + times(b, other, alpha)


@aten("sub subtract operator.sub")
def sub(b: Builder, x: Numeric, other: Numeric, alpha: Number = 1) -> Var:
    return x - times(b, other, alpha)


@aten("rsub")
def rsub(b: Builder, x: Numeric, other: Numeric, alpha: Number = 1) -> Var:
    return sub(b, other, x, alpha)


@aten("mul multiply operator.mul")
def mul(b: Builder, x: Numeric, other: Numeric) -> Var:
    return x * other


@aten("div divide true_divide operator.truediv")
def div(b: Builder, x: Numeric, other: Numeric, rounding_mode: str | None = None) -> Var:
    if rounding_mode == "floor":
        return floor_divide(b, c.widened(x), c.widened(other))
    return trunc(b, c.widened(x / other)) if rounding_mode else x / other


@aten("floor_divide")
def floor_divide(b: Builder, x: Precise, other: Precise) -> Var:
    """As Python's `//`, which gives 9 for 1 // 0.1."""
    if not c.is_float(x):
        return arrays.floor_div(b, x, other)
    rest = fmod(b, x, other)
    whole = b.Round((x - rest) / other) - (b.Sign(rest) * b.Sign(other) < 0).astype(c.dtype_of(x))
    return b.Where(b.Equal(other, 0), x / other, whole)


@aten("operator.floordiv")
def floordiv(b: Builder, x: Precise, other: Precise) -> Var:
    """Sizes are far from overflowing, which allows fewer nodes."""
    return floor_divide(b, x, other) if c.is_float(x) else (x - x % other) / other


@aten("remainder operator.mod")
def remainder(b: Builder, x: Precise, other: Precise) -> Var:
    return arrays.floor_mod(b, x, other)


@aten("fmod")
def fmod(b: Builder, x: Precise, other: Precise) -> Var:
    # onnxruntime's Mod takes large integers through float64.
    return b.Mod(x, other, fmod=1) if c.is_float(x) else x - x / other * other


@aten("pow float_power operator.pow")
def pow_(
    b: Builder, x: Numeric, exponent: Numeric | None = None, other: Numeric | None = None
) -> Var:
    power = other if exponent is None else exponent
    if power is None:
        raise GraphrunError("it lacks the argument 'exponent'.")
    return x**power if c.is_float(x) else _integer_power(b, x, power)


def _integer_power(b: Builder, x: Var, power: Var) -> Var:
    """By squaring, since Pow goes through floats. Only 1 and -1 have whole reciprocals."""
    if power.constant is not None and power.rank == 0 and 1 <= power.constant <= 4:
        return math.prod([x] * (int(power.constant) - 1), start=x)

    def step(_: Var, y: Var, base: Var, bits: Var) -> list[Var]:
        return [y * (1 + (base - 1) * (bits % 2)), base * base, bits / 2]

    ones = c.full(b, b.Shape(x + power), 1, x.dtype)
    y, _, _ = c.for_loop(b, 63, step, [ones, x, abs(power)])
    return b.Where((power < 0) & ~b.Equal(abs(x), 1), 0, y)


@aten("maximum torch.sym_max")
def maximum(b: Builder, x: Numeric, other: Numeric) -> Var:
    return b.Max(x, other)


@aten("minimum torch.sym_min")
def minimum(b: Builder, x: Numeric, other: Numeric) -> Var:
    return b.Min(x, other)


@aten("fmax")
def fmax(b: Builder, x: Precise, other: Precise) -> Var:
    return b.Where((x >= other) | ~b.Equal(other, other), x, other)


@aten("fmin")
def fmin(b: Builder, x: Precise, other: Precise) -> Var:
    return b.Where((x <= other) | ~b.Equal(other, other), x, other)


@aten("clamp clip clamp_min clamp_max")
def clamp(b: Builder, x: Numeric, min: Numeric | None = None, max: Numeric | None = None) -> Var:
    bounds = [bound.constant for bound in (min, max) if bound is not None]
    # For a bound that it lacks, Clip takes the largest finite number, which catches an infinity.
    if len(bounds) == 2 and all(x is not None and x.ndim == 0 and np.isfinite(x) for x in bounds):
        return b.Clip(x, min, max)
    x = x if min is None else b.Max(x, min)
    return x if max is None else b.Min(x, max)


@aten("addcmul")
def addcmul(b: Builder, x: Precise, tensor1: Precise, tensor2: Precise, value: Number = 1) -> Var:
    return x + times(b, tensor1, value) * tensor2


@aten("addcdiv")
def addcdiv(b: Builder, x: Precise, tensor1: Precise, tensor2: Precise, value: Number = 1) -> Var:
    return x + times(b, tensor1, value) / tensor2


@aten("lerp")
def lerp(b: Builder, x: Precise, end: Precise, weight: Precise) -> Var:
    span = end - x
    return b.Where(abs(weight) < 0.5, x + weight * span, end - span * (1 - weight))


@aten("copysign")
def copysign(b: Builder, x: Precise, other: Precise) -> Var:
    return abs(x) * b.Where(is_negative(b, other), c.tensor(b, -1, x.dtype), 1)


@aten("atan2 arctan2")
def atan2(b: Builder, x: Precise, other: Precise) -> Var:
    rise, run = abs(x), abs(other)
    # The quotient of two zeros or two infinities is NaN.
    slope = b.Where(b.Equal(rise, run), b.Sign(rise), rise / run)
    angle = b.Atan(slope)
    return copysign(b, b.Where(is_negative(b, other), math.pi - angle, angle), x)


@aten("hypot")
def hypot(b: Builder, x: Precise, other: Precise) -> Var:
    x, other = x.astype(np.float64), other.astype(np.float64)
    return b.Where(b.IsInf(x) | b.IsInf(other), math.inf, b.Sqrt(x * x + other * other))


@aten("logaddexp")
def logaddexp(b: Builder, x: Precise, other: Precise) -> Var:
    gap = b.Where(b.Equal(x, other), 0, abs(x - other))
    return b.Max(x, other) + log1p(b, b.Exp(-gap))


@aten("logaddexp2")
def logaddexp2(b: Builder, x: Precise, other: Precise) -> Var:
    return logaddexp(b, x * math.log(2), other * math.log(2)) / math.log(2)


@aten("ldexp")
def ldexp(b: Builder, x: Precise, other: Precise) -> Var:
    return x.astype(np.float64) * b.Pow(2.0, other.astype(np.float64))


@aten("frexp")
def frexp(b: Builder, x: Precise) -> tuple[Var, Var]:
    x = x.astype(np.float64)
    guess = b.Where((abs(x) > 0) & ~b.IsInf(x), b.Round(log2(b, abs(x))), 0)
    half = b.Floor(guess / 2)  # In two steps, as the whole power may overflow.
    rest = x / b.Pow(2.0, half) / b.Pow(2.0, guess - half)
    is_large = ((abs(rest) >= 1) & ~b.IsInf(x)).astype(np.float64)
    return rest / (1 + is_large), guess + is_large


@aten("xlogy special_xlogy")
def xlogy(b: Builder, x: Precise, other: Precise) -> Var:
    return b.Where(b.Equal(x, 0) & ~b.IsNaN(other), 0, x * b.Log(other))


@aten("special_xlog1py")
def xlog1py(b: Builder, x: Precise, other: Precise) -> Var:
    return b.Where(b.Equal(x, 0) & ~b.IsNaN(other), 0, x * log1p(b, other))


@aten("logit special_logit")
def logit(b: Builder, x: Precise, eps: float | None = None) -> Var:
    if eps is not None and eps >= 0:
        x = b.Where(x < eps, eps, b.Where(x > 1 - eps, 1 - eps, x))
    return b.Log(x / (1 - x))


@aten("heaviside")
def heaviside(b: Builder, x: Precise, values: Precise) -> Var:
    return b.Where(b.Equal(x, 0), values, (x > 0).astype(c.dtype_of(x)))


@aten("nan_to_num")
def nan_to_num(
    b: Builder,
    x: Converted,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Var:
    if not c.is_float(x):
        return x
    top = c.largest(c.dtype_of(x))
    y = b.Where(b.Equal(x, math.inf), top if posinf is None else posinf, x)
    y = b.Where(b.Equal(x, -math.inf), -top if neginf is None else neginf, y)
    return b.Where(b.IsNaN(x), nan or 0, y)


@aten("gcd")
def gcd(b: Builder, x: Precise, other: Precise) -> Var:
    def step(first: Var, second: Var) -> list[Var]:
        is_done = b.Equal(second, 0)
        return [b.Where(is_done, first, second), first % b.Where(is_done, 1, second)]

    def goes_on(_: Var, second: Var) -> Var:
        return b.ReduceMax(b.Concat(c.flat(b, second), [0], axis=0), keepdims=0) > 0

    pair = [c.like(b, abs(x), other), c.like(b, abs(other), x)]
    return control.while_loop(b, goes_on, step, pair)[0]


@aten("lcm")
def lcm(b: Builder, x: Precise, other: Precise) -> Var:
    return abs(x / b.Max(gcd(b, x, other), 1) * other)
