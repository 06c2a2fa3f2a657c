"""Reductions, norms, searches and products."""

from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.keras.config import dtype_named
from graphrun.importers.keras.layers.merging import promoted
from graphrun.importers.keras.layers.normalization import unit_length
from graphrun.importers.keras.layers.ops.common import (
    Axes,
    as_floats,
    axes_of,
    keras_op,
    op_name,
    same_dtype,
)
from graphrun.importers.keras.layers.table import Axis, Size
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS

_REDUCTIONS = {"All": "ReduceMin", "Any": "ReduceMax", "Logsumexp": "ReduceLogSumExp"} | {
    name: f"Reduce{name}" for name in ("Max", "Mean", "Min", "Prod", "Sum")
}


@keras_op(*_REDUCTIONS)
def reduction(
    b: Builder,
    x: Var,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    version: int,
    node: SourceNode,
) -> Var:
    name = op_name(node)
    if name in ("All", "Any"):
        x = x.astype(np.bool_)
    elif version == 3 and name in ("Mean", "Logsumexp"):
        x = as_floats(x)
    elif version == 3 and name in ("Sum", "Prod") and x.dtype not in FLOATS:
        x = promoted([x, b.constant(0, np.int32)])[0]
    return arrays.reduce(b, _REDUCTIONS[name], x, b.constant(axes_of(x, axis), np.int64), keepdims)


@keras_op("Var", "Std")
def variance(
    b: Builder, x: Var, axis: Axes = None, keepdims: bool = False, *, node: SourceNode
) -> Var:
    centered = (x := as_floats(x)) - b.ReduceMean(x, axes := axes_of(x, axis))
    y = b.ReduceMean(centered * centered, axes, keepdims=keepdims)
    return b.Sqrt(y) if op_name(node) == "Std" else y


@keras_op("Norm")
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
    return b.emit(op, as_floats(x), axes_of(x, axis), keepdims=keepdims)


@keras_op("Normalize")
def normalize(
    b: Builder,
    x: Var,
    *,
    axis: Axes = None,
    order: Literal[2] = 2,
    epsilon: float | None = None,
    version: int,
) -> Var:
    least = (epsilon or 1e-7) ** 2 if version == 3 else epsilon or 1e-12
    return unit_length(b, x, axes_of(x, axis), least)


@keras_op("Argmax", "Argmin")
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
    op = "ArgMax" if op_name(node) == "Argmax" else "ArgMin"
    if version == 2:
        return b.emit(op, x, axis=axis or 0, keepdims=0).astype(dtype_named(output_type))
    if axis is None:
        y = b.emit(op, b.Reshape(x, [-1]), keepdims=0)
        return (b.Reshape(y, [1] * rank_of(x)) if keepdims else y).astype(np.int32)
    return b.emit(op, x, axis=axis, keepdims=keepdims).astype(np.int32)


@keras_op("TopK")
def top_k(
    b: Builder, x: Var, k: Size = 1, *, sorted: bool = True, is_stable: bool = True
) -> tuple[Var, Var]:
    """The result is always sorted, and stable."""
    values, indices = b.TopK(x, [k])
    return values, indices.astype(np.int32)


@keras_op("Cumsum")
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


@keras_op("Matmul")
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
    x, y = same_dtype(b, x1, x2)
    return arrays.batch_matmul(b, x, y, transpose_a or adjoint_a, transpose_b or adjoint_b)


@keras_op("Einsum")
def einsum(b: Builder, *operands: Any, subscripts: str) -> Var:
    return b.Einsum(*same_dtype(b, *operands), equation=subscripts)
