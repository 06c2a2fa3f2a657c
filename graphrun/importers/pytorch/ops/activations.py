"""Activation functions, softmax and dropout."""

from __future__ import annotations

import math

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.table import (
    Axis,
    Converted,
    Numeric,
    Precise,
    aten,
)
from graphrun.importers.pytorch.ops.unary import add_formulas
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import scaled

add_formulas(
    {
        "hardsigmoid": lambda b, x: b.HardSigmoid(x, alpha=1 / 6, beta=0.5),
        "hardswish": lambda b, x: b.HardSwish(x),
        "log_sigmoid": lambda b, x: log_sigmoid(b, x),
        "mish": lambda b, x: b.Mish(x),
        "selu": lambda b, x: b.Selu(x),
    }
)


def log_sigmoid(b: Builder, x: Var) -> Var:
    return -b.Softplus(-x)


@aten("relu")
def relu(b: Builder, x: Numeric) -> Var:
    return b.Relu(x) if c.is_float(x) else b.Max(x, 0)


@aten("relu6")
def relu6(b: Builder, x: Numeric) -> Var:
    return b.Clip(x, 0, 6)


@aten("hardtanh")
def hardtanh(b: Builder, x: Numeric, min_val: Numeric = -1, max_val: Numeric = 1) -> Var:  # type: ignore[assignment]
    return b.Clip(x, min_val, max_val)


@aten("silu")
def silu(b: Builder, x: Numeric) -> Var:
    return x * b.Sigmoid(x)


@aten("gelu")
def gelu(b: Builder, x: Numeric, approximate: str = "none") -> Var:
    require(approximate in ("none", "tanh"), f"its approximation {approximate!r} is unknown.")
    return b.Gelu(x, approximate=approximate)


@aten("leaky_relu")
def leaky_relu(b: Builder, x: Converted, negative_slope: float = 0.01) -> Var:
    return b.LeakyRelu(x, alpha=float(negative_slope))


@aten("rrelu")
def rrelu(
    b: Builder, x: Converted, lower: float = 0.125, upper: float = 1 / 3, training: bool = False
) -> Var:
    require(not training, c.IN_TRAINING)
    return leaky_relu(b, x, (lower + upper) / 2)


@aten("rrelu_with_noise_functional")
def rrelu_with_noise(
    b: Builder,
    x: Converted,
    noise: Var,
    lower: float = 0.125,
    upper: float = 1 / 3,
    training: bool = False,
) -> tuple[Var, Var]:
    return rrelu(b, x, lower, upper, training), noise


@aten("prelu")
def prelu(b: Builder, x: Numeric, weight: Numeric) -> Var:
    rank = rank_of(x)
    slope = c.along(b, c.flat(b, weight), 1, rank) if rank > 1 else c.reshape(b, weight, [])
    return b.PRelu(x, slope)


@aten("elu")
def elu(b: Builder, x: Precise, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Var:
    if input_scale == 1:
        return scaled(b.Elu(x, alpha=float(alpha)), scale)
    return scaled(b.Where(x > 0, x, alpha * (b.Exp(x * input_scale) - 1)), scale)


@aten("celu")
def celu(b: Builder, x: Precise, alpha: float = 1.0) -> Var:
    require(alpha, "its alpha is 0.")
    return elu(b, x, alpha, 1, 1 / alpha)


@aten("softplus")
def softplus(b: Builder, x: Precise, beta: float = 1, threshold: float = 20) -> Var:
    y = b.Softplus(z := scaled(x, beta))
    y = y if beta == 1 else y / beta
    # From 20 on, float32 cannot tell softplus from its input.
    return y if threshold >= 20 and x.dtype == np.float32 else b.Where(z > threshold, x, y)


@aten("threshold")
def threshold_(b: Builder, x: Converted, threshold: Converted, value: Converted) -> Var:
    return c.where(b, x <= threshold, value, x)


@aten("hardshrink")
def hardshrink(b: Builder, x: Precise, lambd: float = 0.5) -> Var:
    return b.Where(abs(x) <= lambd, 0, x)


@aten("softshrink")
def softshrink(b: Builder, x: Precise, lambd: float = 0.5) -> Var:
    return x - b.Clip(x, -lambd, lambd)


@aten("glu")
def glu(b: Builder, x: Numeric, dim: Axis = -1) -> Var:
    values, gates = b.Split(x, axis=dim, num_outputs=2, outputs=2)
    return values * b.Sigmoid(gates)


@aten("softmax _softmax special_softmax")
def softmax(b: Builder, x: Converted, dim: Axis, dtype: DType, half_to_float: bool = False) -> Var:
    return b.Softmax(x, axis=dim)


@aten("log_softmax _log_softmax special_log_softmax")
def log_softmax(
    b: Builder, x: Converted, dim: Axis, dtype: DType, half_to_float: bool = False
) -> Var:
    return b.LogSoftmax(x, axis=dim)


@aten("_safe_softmax")
def safe_softmax(b: Builder, x: Converted, dim: Axis, dtype: DType) -> Var:
    """A row that is all -inf gives zeros."""
    is_masked = b.Equal(b.ReduceMax(x, [dim]), -math.inf)
    return b.Where(is_masked, 0, b.Softmax(x, axis=dim))


@aten("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(b: Builder, x: Var, p: float, train: bool) -> Var:
    require(not (train and p), c.IN_TRAINING)
    return x


@aten("native_dropout")
def native_dropout(b: Builder, x: Var, p: float, train: bool | None) -> tuple[Var, Var]:
    return dropout(b, x, p, train is not False), c.full(b, b.Shape(x), True, None)
