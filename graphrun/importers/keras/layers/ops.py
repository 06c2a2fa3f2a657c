"""Ops that a model applies to tensors: `keras.ops` in Keras 3, and `tf` in Keras 2.

The functions are named for Keras 3. `aliases.py` gives them TensorFlow's names too.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.config import dtype_named
from graphrun.importers.keras.layers.activations import IN_KERAS_3, softmax
from graphrun.importers.keras.layers.convolutions import Layout, to_keras_layout, to_onnx_layout
from graphrun.importers.keras.layers.merging import promoted
from graphrun.importers.keras.layers.normalization import unit_length
from graphrun.importers.keras.layers.preprocessing import resized, rounded_like
from graphrun.importers.keras.layers.table import Axis, Count, Size, as_tensor, layer, positive_axes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS
from graphrun.ops.portable import shared_dtype, size_of

_Axes = Axis | list[Axis] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Formula = Callable[..., Var]


def _floats(x: Var) -> Var:
    return x if x.dtype in FLOATS else x.astype(np.float32)


def _operands(b: Builder, *values: Any) -> list[Var]:
    """Give operands one dtype. A Python number takes a tensor's, unless only the number is real."""
    tensors = [as_tensor(b, value) for value in values]
    is_typed = [isinstance(value, Var | np.ndarray) for value in values]
    typed = [x for x, has_type in zip(tensors, is_typed, strict=True) if has_type]
    dtype = shared_dtype(promoted(typed or tensors)[0], bools=True)
    if dtype not in FLOATS and (dtype == np.bool_ or any(x.dtype in FLOATS for x in tensors)):
        return promoted(tensors)
    return [
        x.astype(dtype)
        if has_type or x.constant is None
        else b.constant(np.asarray(value).astype(dtype))
        for x, value, has_type in zip(tensors, values, is_typed, strict=True)
    ]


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
    "Divide": lambda b, x, y: _floats(x) / _floats(y),
    "DivideNoNan": lambda b, x, y: b.Where(b.Equal(y, 0), 0, _floats(x) / _floats(y)),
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
_REDUCTIONS = {"All": "ReduceMin", "Any": "ReduceMax", "Logsumexp": "ReduceLogSumExp"} | {
    name: f"Reduce{name}" for name in ("Max", "Mean", "Min", "Prod", "Sum")
}


def _op(*names: str) -> Callable[[_Function], _Function]:
    return layer(*(f"ops.{name}" for name in names))


def _name(node: SourceNode) -> str:
    return node.op.removeprefix("ops.")


@_op(*_ON_FLOATS, *_UNARY)
def unary(b: Builder, x: Var, *, node: SourceNode) -> Var:
    name = _name(node)
    return _UNARY[name](b, x) if name in _UNARY else _ON_FLOATS[name](b, _floats(x))


@_op(*_BINARY)
def binary(b: Builder, x1: Any, x2: Any, *, node: SourceNode) -> Var:
    return _BINARY[_name(node)](b, *_operands(b, x1, x2))


@layer("tf.math.squared_difference")
def squared_difference(b: Builder, x: Any, y: Any) -> Var:
    difference = b.Sub(*_operands(b, x, y))
    return difference * difference


@_op("Round")
def round_(b: Builder, x: Var, *, decimals: Axis = 0) -> Var:
    require(x.dtype in FLOATS or decimals >= 0, "it rounds integers to tens.")
    if x.dtype not in FLOATS:
        return x
    return b.Round(x * 10.0**decimals) / 10.0**decimals if decimals else b.Round(x)


@_op("Clip")
def clip(b: Builder, x: Var, x_min: Any, x_max: Any) -> Var:
    x, low, high = _operands(b, x, x_min, x_max)
    return b.Clip(x, low, high) if low.rank == high.rank == 0 else b.Max(b.Min(x, high), low)


@_op("Where")
def where(b: Builder, condition: Var, x1: Any, x2: Any) -> Var:
    return arrays.select(b, condition.astype(np.bool_), *_operands(b, x1, x2))


@_op("Cast")
def cast(b: Builder, x: Var, dtype: str | None = None) -> Var:
    return x.astype(dtype_named(dtype)) if dtype else x


@_op("OnesLike", "ZerosLike")
def filled_like(b: Builder, x: Var, *, dtype: str | None = None, node: SourceNode) -> Var:
    value = b.constant(int("Ones" in node.op)).astype(
        dtype_named(dtype) if dtype else shared_dtype(x, bools=True)
    )
    return arrays.fill(b, b.Shape(x), value)


@_op("LeakyRelu")
def leaky_relu(b: Builder, x: Var, *, negative_slope: float = 0.2) -> Var:
    return b.LeakyRelu(x, alpha=negative_slope)


@_op("Elu")
def elu(b: Builder, x: Var, *, alpha: float = 1.0) -> Var:
    return b.Elu(x, alpha=alpha)


@_op("Gelu")
def gelu(b: Builder, x: Var, *, approximate: bool | None = None, version: int) -> Var:
    is_approximate = version == 3 if approximate is None else approximate
    return b.Gelu(x, approximate="tanh" if is_approximate else None)


@_op("Softmax")
def softmax_op(b: Builder, x: Var, *, axis: _Axes = -1, version: int) -> Var:
    if axis is None:
        axis = list(range(rank_of(x))) if version == 3 else -1
    return softmax(b, x, axis)


@_op("LogSoftmax")
def log_softmax(b: Builder, x: Var, *, axis: Axis | None = -1, version: int) -> Var:
    require(axis is not None or version == 2, "its setting 'axis' is None, which is not supported.")
    return b.LogSoftmax(x, axis=axis)


def _axes(x: Var, axis: int | list[int] | None) -> list[int]:
    return list(range(rank_of(x))) if axis is None else positive_axes(axis, rank_of(x))


@_op(*_REDUCTIONS)
def reduction(
    b: Builder,
    x: Var,
    axis: _Axes = None,
    keepdims: bool = False,
    *,
    version: int,
    node: SourceNode,
) -> Var:
    name = _name(node)
    if name in ("All", "Any"):
        x = x.astype(np.bool_)
    elif version == 3 and name in ("Mean", "Logsumexp"):
        x = _floats(x)
    elif version == 3 and name in ("Sum", "Prod") and x.dtype not in FLOATS:
        x = promoted([x, b.constant(0, np.int32)])[0]
    return arrays.reduce(b, _REDUCTIONS[name], x, b.constant(_axes(x, axis), np.int64), keepdims)


@_op("Var", "Std")
def variance(
    b: Builder, x: Var, axis: _Axes = None, keepdims: bool = False, *, node: SourceNode
) -> Var:
    centered = (x := _floats(x)) - b.ReduceMean(x, axes := _axes(x, axis))
    y = b.ReduceMean(centered * centered, axes, keepdims=keepdims)
    return b.Sqrt(y) if _name(node) == "Std" else y


@_op("Norm")
def norm(
    b: Builder,
    x: Var,
    *,
    axis: Axis | None = None,
    keepdims: bool = False,
    ord: Literal[1, 2, "euclidean"] | None = None,
) -> Var:
    require(axis is not None or ord not in (1, 2), "the norm of a matrix is not supported.")
    op = "ReduceL1" if ord == 1 else "ReduceL2"
    return b.emit(op, _floats(x), _axes(x, axis), keepdims=keepdims)


@_op("Normalize")
def normalize(
    b: Builder,
    x: Var,
    *,
    axis: _Axes = None,
    order: Literal[2] = 2,
    epsilon: float | None = None,
    version: int,
) -> Var:
    least = (epsilon or 1e-7) ** 2 if version == 3 else epsilon or 1e-12
    return unit_length(b, x, _axes(x, axis), least)


@_op("Argmax", "Argmin")
def arg_extreme(
    b: Builder,
    x: Var,
    axis: Axis | None = None,
    *,
    keepdims: bool = False,
    output_type: str = "int64",
    version: int,
    node: SourceNode,
) -> Var:
    op = "ArgMax" if _name(node) == "Argmax" else "ArgMin"
    if version == 2:
        return b.emit(op, x, axis=axis or 0, keepdims=0).astype(dtype_named(output_type))
    if axis is None:
        y = b.emit(op, b.Reshape(x, [-1]), keepdims=0)
        return (b.Reshape(y, [1] * rank_of(x)) if keepdims else y).astype(np.int32)
    return b.emit(op, x, axis=axis, keepdims=keepdims).astype(np.int32)


@_op("TopK")
def top_k(
    b: Builder, x: Var, k: Size = 1, *, sorted: bool = True, is_stable: bool = True
) -> tuple[Var, Var]:
    """The result is always sorted, and stable."""
    values, indices = b.TopK(x, [k])
    return values, indices.astype(np.int32)


@_op("Cumsum")
def cumsum(
    b: Builder,
    x: Var,
    axis: Axis | None = 0,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Var:
    x = x.astype(np.int32) if x.dtype == np.bool_ else x
    x = b.Reshape(x, [-1]) if axis is None else x
    return b.CumSum(x, axis or 0, exclusive=exclusive, reverse=reverse)


@_op("Matmul")
def matmul(
    b: Builder,
    x1: Any,
    x2: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Var:
    x, y = _operands(b, x1, x2)
    return arrays.batch_matmul(b, x, y, transpose_a or adjoint_a, transpose_b or adjoint_b)


@_op("Einsum")
def einsum(b: Builder, *operands: Any, subscripts: str) -> Var:
    return b.Einsum(*_operands(b, *operands), equation=subscripts)


def _sizes(b: Builder, shape: Any) -> Var:
    """Make an int64 vector of a size, or of a list of sizes that may be tensors."""
    return slicing.vector(b, as_tensor(b, shape))


@_op("Reshape")
def reshape(b: Builder, x: Var, newshape: Any) -> Var:
    return arrays.reshape(b, x, _sizes(b, newshape))


@layer("tf.shape")
def shape(b: Builder, x: Var, *, out_type: str = "int32") -> Var:
    return b.Shape(x).astype(dtype_named(out_type))


@_op("Transpose")
def transpose(b: Builder, x: Var, axes: list[Axis] | None = None) -> Var:
    return b.Transpose(x, perm=_axes(x, axes)[:: -1 if axes is None else 1])


@_op("Swapaxes")
def swap_axes(b: Builder, x: Var, *, axis1: Axis, axis2: Axis) -> Var:
    order, (first, second) = _axes(x, None), _axes(x, [axis1, axis2])
    order[first], order[second] = second, first
    return b.Transpose(x, perm=order)


@_op("Moveaxis")
def move_axis(b: Builder, x: Var, *, source: _Axes, destination: _Axes) -> Var:
    moved, places = _axes(x, source), _axes(x, destination)
    order = [axis for axis in _axes(x, None) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=False)):
        order.insert(place, axis)
    return b.Transpose(x, perm=order)


@_op("ExpandDims")
def expand_dims(b: Builder, x: Var, axis: Axis | list[Axis]) -> Var:
    return b.Unsqueeze(x, [axis] if isinstance(axis, int) else axis)


@_op("Squeeze")
def squeeze(b: Builder, x: Var, axis: _Axes = None) -> Var:
    ones = [at for at, size in enumerate(x.shape or ()) if size == 1]
    axes = ones if axis is None else _axes(x, axis)
    return b.Squeeze(x, axes) if axes else x


@_op("Concatenate")
def concatenate(b: Builder, xs: Any, axis: Axis = 0) -> Var:
    return b.Concat(*_operands(b, *(xs if isinstance(xs, list) else [xs])), axis=axis)


@_op("Stack")
def stack(b: Builder, x: Any, axis: Axis = 0) -> Var:
    return arrays.pack(b, _operands(b, *(x if isinstance(x, list) else [x])), axis)


@_op("Unstack")
def unstack(b: Builder, x: Var, num: Count | None = None, axis: Axis = 0) -> tuple[Var, ...]:
    count = num or sizes(b, x, _axes(x, axis))[0]
    require(isinstance(count, int), "the number of its parts is unknown. Give --shape.")
    return slicing.unpack(b, x, axis, count)


@_op("Split")
def split(
    b: Builder, x: Var, indices_or_sections: Size | list[int], axis: Axis = 0, *, version: int
) -> tuple[Var, ...]:
    """A list holds the parts' boundaries in Keras 3, and their sizes in TensorFlow."""
    if isinstance(indices_or_sections, int):
        return slicing.split(b, x, axis, indices_or_sections)
    if version == 2:
        return slicing.split_sizes(b, x, b.constant(indices_or_sections), axis)
    bounds = pairwise([0, *indices_or_sections, slicing.FAR])
    return tuple(b.Slice(x, [start], [end], [axis]) for start, end in bounds)


@_op("Flip")
def flip(b: Builder, x: Var, axis: _Axes = None) -> Var:
    return slicing.reverse(b, x, b.constant(_axes(x, axis), np.int64))


@_op("Tile")
def tile(b: Builder, x: Var, repeats: Any) -> Var:
    counts = _sizes(b, repeats)
    missing = rank_of(x) - slicing.length_of(counts)
    if missing < 0:
        x = b.Unsqueeze(x, list(range(-missing)))
    return b.Tile(x, b.Concat([1] * missing, counts, axis=0) if missing > 0 else counts)


@_op("Repeat")
def repeat(b: Builder, x: Var, repeats: Size, axis: Axis | None = None) -> Var:
    x = b.Reshape(x, [-1]) if axis is None else x
    places = b.Range(0, size_of(b, x, axis or 0) * repeats, 1) / repeats
    return b.Gather(x, places, axis=axis or 0)


@_op("BroadcastTo")
def broadcast_to(b: Builder, x: Var, shape: Any) -> Var:
    if isinstance(shape, list):  # Keras's own masks leave a free size as None.
        shape = [1 if size is None else size for size in shape]
    return b.Expand(x, _sizes(b, shape))


@_op("Pad")
def pad(
    b: Builder, x: Var, constant_values: Any = None, *, pad_width: Var, mode: str = "constant"
) -> Var:
    pads = b.Expand(pad_width, [rank_of(x), 2])
    if mode.lower() == "constant":
        return arrays.pad(
            b, x, pads, _operands(b, x, 0 if constant_values is None else constant_values)[1]
        )
    require(mode.lower() in ("reflect", "symmetric"), f"its mode {mode!r} is not supported.")
    return arrays.mirror_pad(b, x, pads, repeats_edge=mode.lower() == "symmetric")


@_op("Take")
def take(
    b: Builder,
    x: Var,
    indices: Var,
    axis: Axis | None = None,
    *,
    batch_dims: Axis = 0,
    version: int,
) -> Var:
    if axis is None and version == 3:
        x = b.Reshape(x, [-1])
    return slicing.gather(b, x, indices, batch_dims if axis is None else axis, batch_dims)


@_op("OneHot")
def one_hot(
    b: Builder, x: Var, num_classes: Size, *, axis: Axis = -1, dtype: str | None = None
) -> Var:
    on, off = b.constant(1, np.float32), b.constant(0, np.float32)
    place = -1 if axis == -1 else positive_axes(axis, rank_of(x) + 1)[0]
    y = arrays.one_hot(b, x, b.constant(num_classes), on, off, place)
    return y.astype(dtype_named(dtype or "float32"))


@_op("GetItem")
def get_item(b: Builder, x: Var, key: Any) -> Var:
    """Index with integers, slices, None and an ellipsis."""
    columns: tuple[list[Any], ...] = ([], [], [])
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    for at, item in enumerate(key if isinstance(key, list) else [key]):
        if isinstance(item, dict):
            start, stop, step = (item.get(part) for part in ("start", "stop", "step"))
            kinds = ["begin"] * (start is None) + ["end"] * (stop is None)
        elif item is None or item is ...:
            start = stop = step = None
            kinds = ["new_axis" if item is None else "ellipsis"]
        else:
            start, stop, step, kinds = item, None, None, ["shrink_axis"]
        for bounds, value, default in zip(columns, (start, stop, step), (0, 0, 1), strict=True):
            is_index = type(value) is int or (isinstance(value, Var) and value.rank == 0)
            require(value is None or is_index, "it indexes with an array, which is not supported.")
            bounds.append(default if value is None else value)
        for kind in kinds:
            masks[kind] |= 1 << at
    begin, end, strides = (_sizes(b, bounds) for bounds in columns)
    flags = {f"{kind}_mask": bits for kind, bits in masks.items()}
    return slicing.strided_slice(b, x, begin, end, strides, **flags)


@_op("Resize")
def resize(
    b: Builder,
    images: Var,
    size: Any,
    *,
    interpolation: str = "bilinear",
    antialias: bool = False,
    fill_mode: Any = None,
    fill_value: Any = None,
    data_format: Layout = "channels_last",
    version: int,
) -> Var:
    """The fill settings matter only to `pad_to_aspect_ratio`, which is refused."""
    x = to_onnx_layout(b, _floats(images), data_format, 2)
    y = to_keras_layout(b, resized(b, x, _sizes(b, size), interpolation, antialias), data_format)
    return rounded_like(b, y, images) if version == 3 or interpolation == "nearest" else y


@_op("DepthToSpace", "SpaceToDepth")
def move_blocks(
    b: Builder,
    x: Var,
    block_size: Size,
    *,
    data_format: Literal["channels_last", "NHWC"] = "NHWC",
    node: SourceNode,
) -> Var:
    y = b.emit(_name(node), to_onnx_layout(b, x, "channels_last", 2), blocksize=block_size)
    return to_keras_layout(b, y, "channels_last")
