"""Arithmetic, comparisons and activations."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS
from graphrun.ops.portable import shared_dtype

_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos
    Cosh Div Elu Equal Erf Exp Floor Greater IsInf Less Log LogSoftmax Mul Neg Pow Reciprocal Relu
    Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Sub Tan Tanh"""
_IN_ONNX = {name: name for name in _SAME_NAME.split()} | {
    "AddV2": "Add",
    "GreaterEqual": "GreaterOrEqual",
    "Inv": "Reciprocal",
    "Invert": "BitwiseNot",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "Prelu": "PRelu",
    "RealDiv": "Div",
    "Rint": "Round",
}


@tf_op(*_IN_ONNX)
def as_in_onnx(b: Builder, *inputs: Var, node: SourceNode) -> Var:
    return b.emit(_IN_ONNX[node.op], *inputs)


def _unless_zero(b: Builder, x: Var, value: Var) -> Var:
    return b.Where(b.Equal(x, 0), 0, value)


def _truncated(b: Builder, x: Var) -> Var:
    return x if x.dtype in INTEGERS else b.Sign(x) * b.Floor(abs(x))


_FORMULAS: dict[str, Any] = {
    "AccumulateNV2": lambda b, *terms: reduce(operator.add, terms),
    "AddN": lambda b, *terms: reduce(operator.add, terms),
    "ClipByValue": lambda b, x, low, high: b.Max(b.Min(x, high), low),
    "DivNoNan": lambda b, x, y: _unless_zero(b, y, x / y),
    "Erfc": lambda b, x: 1 - b.Erf(x),
    "Expm1": lambda b, x: b.Expm1(x, opset=29),
    "FloorDiv": arrays.floor_div,
    "FloorMod": arrays.floor_mod,
    "IsFinite": lambda b, x: abs(x) < math.inf,
    "Log1p": lambda b, x: b.Log1p(x, opset=29),
    "Mod": lambda b, x, y: b.Mod(x, y, fmod=1),
    "MulNoNan": lambda b, x, y: _unless_zero(b, y, x * y),
    "NotEqual": lambda b, x, y: ~b.Equal(x, y),
    "Relu6": lambda b, x: b.Clip(x, 0, 6),
    "Rsqrt": lambda b, x: b.Reciprocal(b.Sqrt(x)),
    "Select": arrays.select_rows,
    "SelectV2": arrays.select,
    "Square": lambda b, x: x * x,
    "SquaredDifference": lambda b, x, y: (difference := x - y) * difference,
    "TruncateDiv": lambda b, x, y: _truncated(b, x / y),
    "TruncateMod": lambda b, x, y: b.Mod(x, y, fmod=1),
    "Xdivy": lambda b, x, y: _unless_zero(b, x, x / y),
    "Xlog1py": lambda b, x, y: _unless_zero(b, x, x * b.Log1p(y, opset=29)),
    "Xlogy": lambda b, x, y: _unless_zero(b, x, x * b.Log(y)),
}
for _name, _formula in _FORMULAS.items():
    tf_op(_name)(_formula)


@tf_op("LeakyRelu")
def leaky_relu(b: Builder, x: Var, *, alpha: float = 0.2) -> Var:
    return b.LeakyRelu(x, alpha=alpha)


@tf_op("ApproximateEqual")
def approximate_equal(b: Builder, x: Var, y: Var, *, tolerance: float = 1e-5) -> Var:
    return abs(x - y) < tolerance


@tf_op("Atan2")
def atan2(b: Builder, y: Var, x: Var) -> Var:
    def is_negative(value: Var) -> Var:  # Also for -0.
        return (value < 0) | (1 / value < 0)

    # The slope of 0 / 0 counts as 0, and that of inf / inf as 1.
    slope = b.Where(b.Equal(abs(y), abs(x)), b.Sign(abs(x)), abs(y / x))
    angle = b.Where(is_negative(x), math.pi - b.Atan(slope), b.Atan(slope))
    return b.Where(is_negative(y), -angle, angle)


@tf_op("LeftShift", "RightShift")
def shift(b: Builder, x: Var, y: Var, *, node: SourceNode) -> Var:
    """Shift the bits of signed or unsigned integers.

    ONNX shifts only unsigned numbers. TensorFlow clamps the count, and keeps the sign.
    """
    dtype = shared_dtype(x)
    count = b.Clip(y.astype(np.int64), 0, 8 * dtype.itemsize - 1).astype(np.uint64)
    bits = x.astype(np.uint64)
    if node.op == "LeftShift":
        return b.BitShift(bits, count, direction="LEFT").astype(dtype)
    sign = (-(x < 0).astype(np.int64)).astype(np.uint64)
    shifted = b.BitShift(b.BitwiseXor(bits, sign), count, direction="RIGHT")
    return b.BitwiseXor(shifted, sign).astype(dtype)
