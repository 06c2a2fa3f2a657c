"""Activations and arithmetic. An op on a scalar holds that operand in its node."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.samediff.ops.arguments import samediff_op, with_defaults
from graphrun.importers.samediff.reader import dtype_of
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var

_GELU_SCALE = math.sqrt(2 / math.pi)
_CAPITALIZED = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor identity log mish
    neg selu sigmoid sign sin sinh softplus softsign sqrt tan tanh""".split()  # noqa: SIM905
_RENAMED = {name: name.capitalize() for name in _CAPITALIZED} | {
    "Reciprocal": "Reciprocal",
    "rint": "Round",
    "hard_sigmoid": "HardSigmoid",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "bool_not": "Not",
    "boolean_not": "Not",
    "stop_gradient": "Identity",
}
_UNARY: dict[str, Callable[[Builder, Var], Var]] = {
    "square": lambda b, x: x * x,
    "cube": lambda b, x: x * x * x,
    "rsqrt": lambda b, x: 1 / b.Sqrt(x),
    "oneminus": lambda b, x: 1 - x,
    "log1p": lambda b, x: b.Log(x + 1),
    "expm1": lambda b, x: b.Exp(x) - 1,
    "erfc": lambda b, x: 1 - b.Erf(x),
    "round": lambda b, x: b.Sign(x) * b.Floor(abs(x) + 0.5),
    "isfinite": lambda b, x: ~(b.IsNaN(x) | b.IsInf(x)),
    "hardtanh": lambda b, x: b.Clip(x, -1, 1),
    "rectified_tanh": lambda b, x: b.Relu(b.Tanh(x)),
    "logsigmoid": lambda b, x: -b.Softplus(-x),
    "swish": lambda b, x: x * b.Sigmoid(x),
    # Neither is the usual GELU: the second cubes its coefficient too.
    "gelu": lambda b, x: x * b.Sigmoid(x * 1.702),
    "precise_gelu": lambda b, x: x / 2 * (1 + b.Tanh((x + (x * 0.044715) ** 3) * _GELU_SCALE)),
    "crelu": lambda b, x: b.Relu(b.Concat(x, -x, axis=-1)),
}


def _emitting(op: str) -> Callable[[Builder, Var, Var], Var]:
    return lambda b, x, y: b.emit(op, x, y)


# The names of one op on two tensors, and then on a tensor and a scalar.
_BINARY_NAMES: dict[str, Callable[[Builder, Var, Var], Var]] = {
    "add add_scalar": _emitting("Add"),
    "subtract sub_scalar": _emitting("Sub"),
    "multiply mul_scalar": _emitting("Mul"),
    "divide realdiv div_scalar": _emitting("Div"),
    "reversesubtract rsub_scalar": lambda b, x, y: y - x,
    "reversedivide rdiv_scalar": lambda b, x, y: y / x,
    "Pow pow_pairwise pow": _emitting("Pow"),
    "maximum max_pairwise max_scalar": _emitting("Max"),
    "minimum min_pairwise scalar_min": _emitting("Min"),
    "squaredsubtract": lambda b, x, y: (x - y) ** 2,
    "floordiv": arrays.floor_div,
    "floormod mod": arrays.floor_mod,
    "fmod fmod_scalar": lambda b, x, y: b.Mod(x, y, fmod=1),
    "equals equals_scalar": _emitting("Equal"),
    "not_equals notequals_scalar": lambda b, x, y: ~b.Equal(x, y),
    "greater greaterthan_scalar": _emitting("Greater"),
    "greater_equal greaterthanorequal_scalar": _emitting("GreaterOrEqual"),
    "less lessthan_scalar": _emitting("Less"),
    "less_equal lessthanorequal_scalar": _emitting("LessOrEqual"),
    "step": lambda b, x, y: b.CastLike(x > y, x),
    "replace_nans": lambda b, x, y: b.Where(b.IsNaN(x), y, x),
}
_BINARY = {name: apply for names, apply in _BINARY_NAMES.items() for name in names.split()}
_LOGICAL = {
    prefix + name: apply
    for name, apply in {"and": operator.and_, "or": operator.or_}.items()
    for prefix in ("", "boolean_")
}


@samediff_op(*_RENAMED)
def renamed(b: Builder, x: Var, *, node: SourceNode) -> Var:
    return b.emit(_RENAMED[node.op], x)


@samediff_op(*_UNARY)
def unary(b: Builder, x: Var, *, node: SourceNode) -> Var:
    return _UNARY[node.op](b, x)


@samediff_op(*_BINARY)
def binary(
    b: Builder, x: Var, y: Var | None = None, *, node: SourceNode, scalar: Any, types: list[int]
) -> Var:
    if y is None:
        y = b.constant(scalar.astype(x.dtype))
    if x.dtype is None or y.dtype is None or x.dtype == y.dtype:
        return _BINARY[node.op](b, x, y)
    common = np.promote_types(x.dtype, y.dtype)
    result = _BINARY[node.op](b, x.astype(common), y.astype(common))
    return result if result.dtype == np.bool_ else result.astype(dtype_of(types[0]))


@samediff_op(*_LOGICAL)
def logical(b: Builder, x: Var, y: Var, *, node: SourceNode) -> Var:
    return _LOGICAL[node.op](x.astype(bool), y.astype(bool))


def _setting(scalar: Tensor | None, floats: list[float], default: float) -> float:
    return float(with_defaults(floats, default)[0] if scalar is None else scalar)


@samediff_op("relu")
def relu(b: Builder, x: Var, *, scalar: Tensor | None, floats: list[float]) -> Var:
    cutoff = _setting(scalar, floats, 0)
    return b.Max(x, cutoff) if cutoff else b.Relu(x)


@samediff_op("relu6")
def relu6(b: Builder, x: Var, *, scalar: Tensor | None, floats: list[float]) -> Var:
    return b.Clip(x, _setting(scalar, floats, 0), 6)


@samediff_op("leakyrelu", "lrelu")
def leaky_relu(b: Builder, x: Var, *, scalar: Tensor | None, floats: list[float]) -> Var:
    return b.LeakyRelu(x, alpha=_setting(scalar, floats, 0.01))


@samediff_op("elu")
def elu(b: Builder, x: Var, *, scalar: Tensor | None, floats: list[float]) -> Var:
    return b.Elu(x, alpha=_setting(scalar, floats, 1))


@samediff_op("thresholdedrelu")
def thresholded_relu(b: Builder, x: Var, *, floats: list[float]) -> Var:
    return b.ThresholdedRelu(x, alpha=_setting(None, floats, 0))


@samediff_op("prelu")
def parametric_relu(b: Builder, x: Var, slope: Var, *, ints: list[int]) -> Var:
    shared = {axis if axis > 0 else axis + rank_of(x) - 1 for axis in ints}
    shape = [1 if axis in shared else size for axis, size in enumerate(sizes(b, x))]
    return b.PRelu(x, b.Reshape(slope, shape[1:]))


@samediff_op("clipbyvalue", "ClipByValue")
def clip(b: Builder, x: Var, *bounds: Var, floats: list[float]) -> Var:
    low, high = bounds or floats
    return b.Clip(x, low, high)


@samediff_op("softmax", "log_softmax")
def softmax(b: Builder, x: Var, *, node: SourceNode, ints: list[int]) -> Var:
    return b.emit(
        "Softmax" if node.op == "softmax" else "LogSoftmax", x, axis=with_defaults(ints, -1)[0]
    )


@samediff_op("cast")
def cast(b: Builder, x: Var, *, ints: list[int]) -> Var:
    return x.astype(dtype_of(ints[0]))


@samediff_op("select", "Where")
def select(b: Builder, condition: Var, x: Var | None = None, y: Var | None = None) -> Var:
    if x is None or y is None:
        return b.Transpose(b.NonZero(condition), perm=[1, 0])
    return arrays.select_rows(b, condition.astype(bool), x, y)


@samediff_op("identity_n")
def identity_n(b: Builder, *inputs: Var) -> tuple[Var, ...]:
    return inputs
