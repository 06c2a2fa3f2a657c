"""The layers of `nn.ops` and `nn.tf`, which mostly take their settings as further inputs."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.bigdl.layers.shape import END
from graphrun.importers.bigdl.network import TABLE, Activity, Network, axis_of, layer, table_layer
from graphrun.importers.converter import fixed, rank_of
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Var
from graphrun.ir.dtypes import INTEGERS

_DTYPES = {"Float": "f4", "Double": "f8", "Int": "i4", "Long": "i8", "Short": "i2", "Boolean": "?"}


@TABLE("tf.Const")
def constant(b: Network, _: Activity, *, value: Tensor | None) -> Var:
    return b.constant(np.zeros(0, np.int32) if value is None else value)


@TABLE("InternalParameter", "tf.Variable")
def parameter(b: Network, _: Activity, *, parameters: list[Tensor]) -> Var:
    return b.constant(parameters[0])


@TABLE("InternalConstant")
def keras_constant(b: Network, _: Activity, *, data: Tensor) -> Var:
    return b.constant(data)


@layer("tf.SplitAndSelect")
def split_and_select(b: Network, x: Var, *, dimension: int, index: int, numSplit: int) -> Var:
    return b.emit("bigdl.SplitAndSelect", x, dimension=dimension, index=index, numSplit=numSplit)


@table_layer("ops.Sum")
def sum_over(b: Network, x: Var, dims: Var, *, keepDims: bool, startFromZero: bool = False) -> Var:
    dims = dims.astype(np.int64)
    return b.emit("bigdl.Sum", x, dims, keepDims=keepDims, startFromZero=startFromZero)


def _axes(x: Var, dims: Var, from_zero: bool) -> list[int]:
    return [axis_of(x, int(d) + (from_zero and d >= 0)) for d in fixed(dims, "axes").ravel()]


@table_layer("ops.Max")
def max_over(b: Network, x: Var, dims: Var, *, keepDims: bool, startFromZero: bool) -> Var:
    return b.ReduceMax(x, _axes(x, dims, startFromZero), keepdims=keepDims or rank_of(x) == 1)


@table_layer("ops.All", "ops.Any")
def all_or_any(
    b: Network, x: Var, dims: Var, *, node: SourceNode, keepDim: bool, startFromZero: bool
) -> Var:
    op, axes = "ReduceMin" if node.op == "ops.All" else "ReduceMax", _axes(x, dims, startFromZero)
    return b.emit(op, x.astype(np.int32), axes, keepdims=keepDim).astype(bool)


@table_layer("ops.ArgMax")
def argmax(b: Network, x: Var, dim: Var) -> Var:
    (axis,) = _axes(x, dim, from_zero=True)
    return (b.ArgMax(x, axis=axis, keepdims=rank_of(x) == 1) + 1).astype(np.int32)


@layer("ops.Prod")
def product(b: Network, x: Var, *, axis: int, keepDim: bool) -> Var:
    return b.ReduceProd(x, [axis_of(x, axis)], keepdims=keepDim or rank_of(x) == 1)


@layer("ops.L2Loss")
def l2_loss(b: Network, x: Var) -> Var:
    return b.Reshape(b.ReduceSumSquare(x) / 2, [1])


@layer("ops.TopK")
def top_k(
    b: Network, x: Var, *, k: int, startIndex: int, dim: int = -1, increase: bool = False
) -> Activity:
    values, places = b.TopK(x, [k], axis=axis_of(x, dim), largest=not increase)
    return [values, (places + startIndex).astype(np.int32)]


@table_layer("ops.NotEqual")
def not_equal(b: Network, x: Var, y: Var) -> Var:
    return ~b.Equal(x, y)


@table_layer("ops.SquaredDifference")
def squared_difference(b: Network, x: Var, y: Var) -> Var:
    difference = x - y
    return difference * difference


@table_layer("ops.FloorDiv")
def floor_div(b: Network, x: Var, y: Var) -> Var:
    return arrays.floor_div(b, x, y)


@table_layer("ops.FloorMod")
def floor_mod(b: Network, x: Var, y: Var) -> Var:
    return arrays.floor_mod(b, x, y)


@table_layer("ops.TruncateDiv")
def truncate_div(b: Network, x: Var, y: Var) -> Var:
    ratio = x / y
    return ratio if x.dtype in INTEGERS else b.Sign(ratio) * b.Floor(abs(ratio))


@table_layer("ops.Mod")
def truncate_mod(b: Network, x: Var, y: Var) -> Var:
    return b.Mod(x, y, fmod=1)


@layer("ops.Cast")
def cast(b: Network, x: Var, *, module_tags: list[str]) -> Var:
    require(module_tags[-1] in _DTYPES, f"it casts to {module_tags[-1]!r}, which is not supported")
    return x.astype(_DTYPES[module_tags[-1]])


@layer("ops.Rank")
def rank(b: Network, x: Var) -> Var:
    return b.constant(rank_of(x), np.int32)


@layer("tf.Shape")
def shape(b: Network, x: Var) -> Var:
    return b.Shape(x).astype(np.int32)


@table_layer("tf.Fill")
def fill(b: Network, shape: Var, value: Var) -> Var:
    return arrays.fill(b, shape, value)


@table_layer("ops.OneHot")
def one_hot(b: Network, ids: Var, depth: Var, on: Var, off: Var, *, axis: int) -> Var:
    return arrays.one_hot(b, ids, depth, on, off, axis)


@table_layer("ops.Gather")
def gather(b: Network, x: Var, ids: Var, *, dim: int = 1) -> Var:
    axis = dim - 1 if dim > 0 else rank_of(x) + dim - 1
    ids = ids.astype(np.int64)
    return b.Gather(x, ids if rank_of(ids) else b.Unsqueeze(ids, [0]), axis=axis)


@table_layer("ops.Tile")
def tile(b: Network, x: Var, copies: Var) -> Var:
    return b.Tile(x, copies.astype(np.int64))


@table_layer("ops.Pad")
def pad(b: Network, x: Var, widths: Var, *, constantValue: float) -> Var:
    return arrays.pad(b, x, widths, b.constant(constantValue, x.dtype))


@layer("ops.Slice")
def slice_of(b: Network, x: Var, *, begin: list[int], size: list[int]) -> Var:
    ends = [END if count == -1 else start + count for start, count in zip(begin, size, strict=True)]
    return b.Slice(x, begin, ends)


@table_layer("tf.StridedSlice")
def strided_slice(
    b: Network,
    x: Var,
    *bounds: Var,
    beginMask: int,
    endMask: int,
    shrinkAxisMask: int,
    startFromZero: bool,
) -> Var:
    first, last, steps = (fixed(bound, "bounds").astype(int).tolist() for bound in bounds)
    require(set(steps) == {1}, "BigDL takes no stride but 1")
    # Counted from 1, even an index from the end is one lower.
    starts, ends = ([at - (not startFromZero) for at in bound] for bound in (first, last))
    dropped = [axis for axis in range(len(starts)) if shrinkAxisMask >> axis & 1]
    for axis in range(len(starts)):
        if axis in dropped:
            ends[axis] = starts[axis] + 1 or END
        else:
            starts[axis] = 0 if beginMask >> axis & 1 else starts[axis]
            ends[axis] = END if endMask >> axis & 1 else ends[axis]
    y = b.Slice(x, starts, ends)
    y = b.Squeeze(y, dropped) if dropped else y
    return b.Squeeze(y) if y.shape == (1,) else y


@table_layer("ops.RangeOps")
def range_of(b: Network, start: Var, limit: Var, step: Var) -> Var:
    """Count from `start` to `limit`. A last step that is not whole is left out."""
    count = ((limit - start) / step).astype(np.int64)
    return start + b.CastLike(b.Range(0, count, 1), start) * step


@layer("onnx.Shape")
def float_shape(b: Network, x: Var) -> Var:
    return b.CastLike(b.Shape(x), x)


@TABLE("onnx.Reshape")
def reshape(b: Network, x: Activity, *, shape: list[int] | None) -> Var:
    return arrays.reshape(b, *x) if isinstance(x, list) else b.Reshape(x, shape)
