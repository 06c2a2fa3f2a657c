"""Sums, extremes and sorting along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.slicing import axis_of, int64, scatter_into, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.table import DeclaredTensors, tflite_op
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
# How each combines, and what a segment with no rows holds.
_SEGMENTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "UNSORTED_SEGMENT_MAX": ("max", lambda limits: limits.min),
    "UNSORTED_SEGMENT_MIN": ("min", lambda limits: limits.max),
    "UNSORTED_SEGMENT_PROD": ("mul", lambda _: 1),
    "UNSORTED_SEGMENT_SUM": ("add", lambda _: 0),
}


@tflite_op(*_REDUCTIONS)
def reduction(b: Builder, x: Var, axes: Var, *, node: SourceNode, keep_dims: bool = False) -> Var:
    return arrays.reduce(b, _REDUCTIONS[node.op], x, axes, keep_dims)


@tflite_op("ARG_MAX", "ARG_MIN")
def arg_extreme(
    b: Builder, x: Var, axis: Var, *, node: SourceNode, results: DeclaredTensors
) -> Var:
    op = "ArgMax" if node.op == "ARG_MAX" else "ArgMin"
    numbers = x.astype(np.int32) if x.dtype == np.bool_ else x
    return b.emit(op, numbers, axis=axis_of(axis), keepdims=0).astype(results[0].dtype)


@tflite_op("CUMSUM")
def cumsum(b: Builder, x: Var, axis: Var, *, exclusive: bool = False, reverse: bool = False) -> Var:
    return b.CumSum(x, axis, exclusive=exclusive, reverse=reverse)


@tflite_op("TOPK_V2")
def top_k(b: Builder, x: Var, count: Var, *, results: DeclaredTensors) -> tuple[Var, Var]:
    values, indices = b.TopK(x, vector(b, count))
    return values, indices.astype(results[1].dtype)


@tflite_op("UNIQUE")
def unique(b: Builder, x: Var, *, results: DeclaredTensors) -> tuple[Var, Var]:
    wide = int64(x) if x.dtype in INTEGERS else x  # onnxruntime lacks int32.
    values, _, places = b.Unique(wide, sorted=0, outputs=3)
    return values.astype(x.dtype), places.astype(results[1].dtype)


@tflite_op(*_SEGMENTS)
def unsorted_segments(b: Builder, x: Var, ids: Var, count: Var, *, node: SourceNode) -> Var:
    return _segments(b, x, ids, count, node.op)


@tflite_op("SEGMENT_SUM")
def segment_sum(b: Builder, x: Var, ids: Var) -> Var:
    return _segments(b, x, ids, b.ReduceMax(ids) + 1, "UNSORTED_SEGMENT_SUM")


def _segments(b: Builder, x: Var, ids: Var, count: Var, op: str) -> Var:
    """Combine the rows of each segment. Negative ids go to an extra segment, which is dropped."""
    how, start = _SEGMENTS[op]
    assert x.dtype is not None
    value = np.array([start((np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype))], x.dtype)
    count = vector(b, count)
    empty = b.ConstantOfShape([count + 1, b.Shape(x, start=rank_of(ids))], value=value)
    places = b.Unsqueeze(b.Max(int64(ids), -1), [-1])
    return b.Slice(scatter_into(b, empty, places, x, how), [0], [-1], [0])
