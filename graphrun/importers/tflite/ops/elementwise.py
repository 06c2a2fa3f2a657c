"""Arithmetic, comparisons and activations."""

import math
from functools import reduce

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.importers import arrays
from graphrun.importers.complex_values import Complex, part_dtype
from graphrun.importers.slicing import int64, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.table import DeclaredTensors, activated, tflite_op
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, INTEGERS, integer_bounds

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SUB": "Sub",
    "TANH": "Tanh",
}
_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


@tflite_op(*_SAME_IN_ONNX)
def plain(b: Builder, *inputs: Var, node: SourceNode, fused_activation_function: int = 0) -> Var:
    return activated(b, b.emit(_SAME_IN_ONNX[node.op], *inputs), fused_activation_function)


@tflite_op(*_BOUNDS)
def clip(b: Builder, x: Var, *, node: SourceNode) -> Var:
    return b.Clip(x, *_BOUNDS[node.op])


@tflite_op("LEAKY_RELU")
def leaky_relu(b: Builder, x: Var, *, alpha: float = 0.0) -> Var:
    return b.LeakyRelu(x, alpha=alpha)


@tflite_op("GELU")
def gelu(b: Builder, x: Var, *, approximate: bool = False) -> Var:
    return b.Gelu(x, approximate="tanh" if approximate else None)


@tflite_op("SOFTMAX")
def softmax(b: Builder, x: Var, *, beta: float = 0.0) -> Var:
    return b.Softmax(x if beta == 1 else x * beta)


@tflite_op("SQRT")
def sqrt(b: Builder, x: Var, *, results: DeclaredTensors) -> Var:
    """Take the square root. LiteRT rounds a quantized one down."""
    if target := results[0].quantization:
        return b.Floor(b.Sqrt(x) / target.scales[0]) * target.scales[0]
    return b.Sqrt(x)


@tflite_op("RSQRT")
def rsqrt(b: Builder, x: Var) -> Var:
    return b.Reciprocal(b.Sqrt(x))


@tflite_op("SQUARE")
def square(b: Builder, x: Var) -> Var:
    return x * x


@tflite_op("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, x: Var, y: Var) -> Var:
    return square(b, x - y)


@tflite_op("NOT_EQUAL")
def not_equal(b: Builder, x: Var, y: Var) -> Var:
    return ~b.Equal(x, y)


@tflite_op("ADD_N")
def add_n(b: Builder, *terms: Var) -> Var:
    return reduce(b.Add, terms)


@tflite_op("ATAN2")
def atan2(b: Builder, y: Var, x: Var) -> Var:
    """Give the angle of (x, y). A reciprocal tells the sign of a zero."""
    is_left, is_below = (b.Or(value < 0, 1 / value < 0) for value in (x, y))
    angle = b.Atan(b.Where(b.Equal(y, 0), y, y / x))
    return b.Where(is_left, b.Where(is_below, angle - math.pi, angle + math.pi), angle)


@tflite_op("CAST")
def cast(b: Builder, x: Var | Complex, *, results: DeclaredTensors) -> Var | Complex:
    """Convert the dtype. From float to integer, LiteRT saturates and NaN gives the largest."""
    dtype = results[0].dtype
    if dtype is None:
        raise GraphrunError("its result must be a tensor.")
    if dtype.kind == "c":
        z = x if isinstance(x, Complex) else Complex.of(b, x.astype(part_dtype(dtype)))
        return Complex(z.real.astype(part_dtype(dtype)), z.imag.astype(part_dtype(dtype)))
    x = x.real if isinstance(x, Complex) else x
    if dtype not in INTEGERS or x.dtype not in FLOATS:
        return x.astype(dtype)
    low, high = integer_bounds(dtype)
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    # Unlike the largest integer, the power of two above it is exact as a float.
    fits = x < float(high + 1)
    return arrays.select(b, fits, b.Max(x, float(low)).astype(dtype), b.constant(high, dtype))


@tflite_op("ZEROS_LIKE")
def zeros_like(b: Builder, x: Var) -> Var:
    return b.ConstantOfShape(b.Shape(x), value=np.zeros(1, x.dtype))


@tflite_op("BUCKETIZE")
def bucketize(b: Builder, x: Var, *, boundaries: list[float]) -> Var:
    passed = b.Unsqueeze(x.astype(np.float64), [-1]) >= boundaries
    return b.ReduceSum(int64(passed), [-1], keepdims=0).astype(np.int32)


@tflite_op("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(b: Builder, shape: Var, *, node: SourceNode) -> Var:
    op = "RandomUniformLike" if node.op == "RANDOM_UNIFORM" else "RandomNormalLike"
    return b.emit(op, b.ConstantOfShape(vector(b, shape)))


tflite_op("FLOOR_DIV")(arrays.floor_div)
tflite_op("FLOOR_MOD")(arrays.floor_mod)
tflite_op("SELECT")(arrays.select_rows)
tflite_op("SELECT_V2")(arrays.select)
