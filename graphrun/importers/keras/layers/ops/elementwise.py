"""Arithmetic, comparisons, casts and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.keras.config import dtype_named
from graphrun.importers.keras.layers.activations import IN_KERAS_3, softmax
from graphrun.importers.keras.layers.ops.common import (
    Axes,
    as_floats,
    keras_op,
    op_name,
    same_dtype,
)
from graphrun.importers.keras.layers.table import Axis, layer
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS
from graphrun.ops.portable import shared_dtype

_Formula = Callable[..., Var]


def _onnx(op: str) -> _Formula:
    return lambda b, *inputs: b.emit(op, *inputs)


_SAME_IN_ONNX = "Ceil Cos Cosh Erf Exp Floor Log Reciprocal Sin Sinh Sqrt Tan"
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tanh")
_ACTIVATIONS = """hard_sigmoid hard_silu hard_tanh log_sigmoid relu relu6 selu sigmoid silu softplus
    softsign tanh"""
_ON_FLOATS: dict[str, _Formula] = {
    **{op: _onnx(op) for op in _SAME_IN_ONNX.split()},
    **{f"Arc{op}": _onnx(f"A{op}") for op in _INVERSES},
    **{name.title().replace("_", ""): IN_KERAS_3[name] for name in _ACTIVATIONS.split()},
    "Expm1": lambda b, x: b.Expm1(x, opset=29),
    "Isfinite": lambda b, x: abs(x) < math.inf,
    "Isinf": _onnx("IsInf"),
    "Isnan": _onnx("IsNaN"),
    "Log10": lambda b, x: b.Log(x) / math.log(10),
    "Log1p": lambda b, x: b.Log1p(x, opset=29),
    "Log2": lambda b, x: b.Log(x) / math.log(2),
    "Rsqrt": lambda b, x: b.Reciprocal(b.Sqrt(x)),
}
_UNARY: dict[str, _Formula] = {
    "Absolute": _onnx("Abs"),
    "Copy": lambda b, x: x,
    "LogicalNot": lambda b, x: ~x.astype(np.bool_),
    "Negative": _onnx("Neg"),
    "Ravel": lambda b, x: b.Reshape(x, [-1]),
    "Sign": _onnx("Sign"),
    "Square": lambda b, x: x * x,
}
_BINARY: dict[str, _Formula] = {
    **{op: _onnx(op) for op in ("Add", "Equal", "Greater", "Less")},
    "Divide": lambda b, x, y: as_floats(x) / as_floats(y),
    "DivideNoNan": lambda b, x, y: b.Where(b.Equal(y, 0), 0, as_floats(x) / as_floats(y)),
    "FloorDivide": arrays.floor_div,
    "GreaterEqual": _onnx("GreaterOrEqual"),
    "LessEqual": _onnx("LessOrEqual"),
    "LogicalAnd": lambda b, x, y: x.astype(np.bool_) & y.astype(np.bool_),
    "LogicalOr": lambda b, x, y: x.astype(np.bool_) | y.astype(np.bool_),
    "LogicalXor": lambda b, x, y: b.Xor(x.astype(np.bool_), y.astype(np.bool_)),
    "Maximum": _onnx("Max"),
    "Minimum": _onnx("Min"),
    "Mod": arrays.floor_mod,
    "Multiply": _onnx("Mul"),
    "NotEqual": lambda b, x, y: ~b.Equal(x, y),
    "Power": _onnx("Pow"),
    "Subtract": _onnx("Sub"),
}


@keras_op(*_ON_FLOATS, *_UNARY)
def unary(b: Builder, x: Var, *, node: SourceNode) -> Var:
    name = op_name(node)
    return _UNARY[name](b, x) if name in _UNARY else _ON_FLOATS[name](b, as_floats(x))


@keras_op(*_BINARY)
def binary(b: Builder, x1: Any, x2: Any, *, node: SourceNode) -> Var:
    return _BINARY[op_name(node)](b, *same_dtype(b, x1, x2))


@layer("tf.math.squared_difference")
def squared_difference(b: Builder, x: Any, y: Any) -> Var:
    difference = b.Sub(*same_dtype(b, x, y))
    return difference * difference


@keras_op("Round")
def round_(b: Builder, x: Var, *, decimals: Axis = 0) -> Var:
    require(x.dtype in FLOATS or decimals >= 0, "it rounds integers to tens.")
    if x.dtype not in FLOATS:
        return x
    return b.Round(x * 10.0**decimals) / 10.0**decimals if decimals else b.Round(x)


@keras_op("Clip")
def clip(b: Builder, x: Var, x_min: Any, x_max: Any) -> Var:
    x, low, high = same_dtype(b, x, x_min, x_max)
    return b.Clip(x, low, high) if low.rank == high.rank == 0 else b.Max(b.Min(x, high), low)


@keras_op("Where")
def where(b: Builder, condition: Var, x1: Any, x2: Any) -> Var:
    return arrays.select(b, condition.astype(np.bool_), *same_dtype(b, x1, x2))


@keras_op("Cast")
def cast(b: Builder, x: Var, dtype: str | None = None) -> Var:
    return x.astype(dtype_named(dtype)) if dtype else x


@keras_op("OnesLike", "ZerosLike")
def filled_like(b: Builder, x: Var, *, dtype: str | None = None, node: SourceNode) -> Var:
    value = b.constant(int("Ones" in node.op)).astype(
        dtype_named(dtype) if dtype else shared_dtype(x, bools=True)
    )
    return arrays.fill(b, b.Shape(x), value)


@keras_op("LeakyRelu")
def leaky_relu(b: Builder, x: Var, *, negative_slope: float = 0.2) -> Var:
    return b.LeakyRelu(x, alpha=negative_slope)


@keras_op("Elu")
def elu(b: Builder, x: Var, *, alpha: float = 1.0) -> Var:
    return b.Elu(x, alpha=alpha)


@keras_op("Gelu")
def gelu(b: Builder, x: Var, *, approximate: bool | None = None, version: int) -> Var:
    is_approximate = version == 3 if approximate is None else approximate
    return b.Gelu(x, approximate="tanh" if is_approximate else None)


@keras_op("Softmax")
def softmax_op(b: Builder, x: Var, *, axis: Axes = -1, version: int) -> Var:
    if axis is None:
        axis = list(range(rank_of(x))) if version == 3 else -1
    return softmax(b, x, axis)


@keras_op("LogSoftmax")
def log_softmax(b: Builder, x: Var, *, axis: Axis | None = -1, version: int) -> Var:
    require(axis is not None or version == 2, "its setting 'axis' is None, which is not supported.")
    return b.LogSoftmax(x, axis=axis)
