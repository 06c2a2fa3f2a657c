"""Constants, copies, casts, shapes and ranges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers import arrays
from graphrun.importers.assertions import assertion, stopping_if
from graphrun.importers.complex_values import Complex, part_dtype
from graphrun.importers.converter import fixed
from graphrun.importers.slicing import int64
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import DT_FLOAT, DT_INT32, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import STRING


@tf_op("Const", "HostConst")
def const(b: Builder, *, value: Callable[[], Tensor], dtype: int | None = None) -> Var | Complex:
    require(callable(value), "its value is no tensor.")
    # TF.js stores an int64 as an int32.
    array = np.asarray(value(), dtype_of(dtype) if dtype else None)
    return Complex.constant(b, array) if array.dtype.kind == "c" else b.Constant(value=array)


@tf_op("PlaceholderWithDefault", "Identity", "DeepCopy", "Snapshot")
@tf_op("StopGradient", "PreventGradient", "EnsureShape", "GuaranteeConst", "Print")
def identity(b: Builder, x: Any, *_: Any) -> Any:
    return x


@tf_op("CheckNumerics")
def check_numerics(b: Builder, x: Var, token: Var | None = None) -> Var:
    """Pass `x` on or, if the node stands for a control edge, the token of an assertion."""
    faults = b.IsNaN(x) | b.IsInf(x)
    return stopping_if(b, faults, x if token is None else token, "values must be finite")


tf_op("Assert")(assertion)


@tf_op("IdentityN")
def identity_n(b: Builder, *values: Any) -> tuple[Any, ...]:
    return values


@tf_op("Placeholder")
def placeholder(b: Builder) -> None:
    raise GraphrunError("it is an input that the signature lacks. Name it with --input.")


@tf_op("Cast")
def cast(b: Builder, x: Var, *, DstT: int) -> Var | Complex:
    dtype = dtype_of(DstT)
    return Complex.of(b, x.astype(part_dtype(dtype))) if dtype.kind == "c" else x.astype(dtype)


@tf_op("StringToNumber")
def string_to_number(b: Builder, x: Var, *, out_type: int = DT_FLOAT) -> Var:
    return x.astype(dtype_of(out_type))


@tf_op("Bitcast")
def bitcast(b: Builder, x: Var, *, type: int) -> Var | Complex:
    """Reinterpret the bits. A wider dtype takes up the last axis, and a narrower one adds one."""
    dtype = dtype_of(type)
    if dtype.kind == "c":
        require(x.dtype == part_dtype(dtype), "only pairs of floats can become complex numbers.")
        return Complex.from_pairs(b, x)
    if x.constant is None and x.dtype is not None and x.dtype.itemsize == dtype.itemsize:
        return x if x.dtype == dtype else b.BitCast(x, to=dtype, opset=26)
    given = fixed(x, "input, as the dtypes differ in width,")
    require(given.dtype != STRING, "strings have no bits to cast.")
    shape = given.shape[:-1] if given.itemsize < dtype.itemsize else given.shape
    if given.itemsize > dtype.itemsize:
        shape += (given.itemsize // dtype.itemsize,)
    return b.Constant(value=given.ravel().view(dtype).reshape(shape))


@tf_op("Shape", "VariableShape")
def shape(b: Builder, x: Var, *, out_type: int = DT_INT32) -> Var:
    return b.Shape(x).astype(dtype_of(out_type))


@tf_op("ShapeN")
def shape_n(b: Builder, *values: Var, out_type: int = DT_INT32) -> tuple[Var, ...]:
    return tuple(shape(b, x, out_type=out_type) for x in values)


@tf_op("Size")
def size(b: Builder, x: Var, *, out_type: int = DT_INT32) -> Var:
    return b.Size(x).astype(dtype_of(out_type))


@tf_op("Rank")
def rank(b: Builder, x: Var) -> Var:
    return size(b, b.Shape(x))


tf_op("Fill")(arrays.fill)


@tf_op("ZerosLike", "OnesLike")
def filled_like(b: Builder, x: Var, *, node: SourceNode) -> Var:
    value = "" if x.dtype == STRING else node.op == "OnesLike"
    return arrays.fill(b, b.Shape(x), b.constant(value, x.dtype))


@tf_op("Range")
def range_(b: Builder, start: Var, limit: Var, delta: Var) -> Var:
    return b.Range(start, limit, delta)


@tf_op("LinSpace")
def lin_space(b: Builder, start: Var, stop: Var, num: Var) -> Var:
    steps = b.CastLike(b.Range(0, num, 1), start)
    return start + steps * ((stop - start) / b.CastLike(b.Max(num - 1, 1), start))


@tf_op("BroadcastArgs")
def broadcast_args(b: Builder, first: Var, second: Var) -> Var:
    length = b.Max(b.Shape(first), b.Shape(second))
    x, y = (b.Pad(int64(s), [length - b.Shape(s), 0], 1) for s in (first, second))
    return b.CastLike(b.Where(b.Equal(x, 1), y, x), first)
