"""Sums, extremes, running totals and losses."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.slicing import axis_of, int64, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import DT_INT32, DT_INT64, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import carried

_IN_ONNX = {name: f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")}
_IN_ONNX |= {"All": "ReduceMin", "Any": "ReduceMax"}


@tf_op(*_IN_ONNX)
def reduce(b: Builder, x: Var, axes: Var, *, keep_dims: bool = False, node: SourceNode) -> Var:
    return arrays.reduce(b, _IN_ONNX[node.op], x, axes, keep_dims)


@tf_op("EuclideanNorm")
def norm(b: Builder, x: Var, axes: Var, *, keep_dims: bool = False) -> Var:
    return b.Sqrt(arrays.reduce(b, "ReduceSum", x * x, axes, keep_dims))


@tf_op("ArgMax", "ArgMin")
def arg_extreme(
    b: Builder, x: Var, axis: Var, *, output_type: int = DT_INT64, node: SourceNode
) -> Var:
    return b.emit(node.op, carried(x), axis=axis_of(axis), keepdims=0).astype(dtype_of(output_type))


@tf_op("Cumsum", "Cumprod")
def cumulative(
    b: Builder,
    x: Var,
    axis: Var,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    node: SourceNode,
) -> Var:
    op, opset = ("CumSum", None) if node.op == "Cumsum" else ("CumProd", 26)
    totals = b.emit(op, carried(x), axis, exclusive=exclusive, reverse=reverse, opset=opset)
    return totals.astype(x.dtype)


@tf_op("TopKV2")
def top_k(
    b: Builder, x: Var, k: Var, *, sorted: bool = True, index_type: int = DT_INT32
) -> tuple[Var, Var]:
    require(
        sorted or (k.constant is not None and k.constant in (1, *(x.shape or ())[-1:])),
        "it is unsorted, and ONNX cannot give TensorFlow's order. Export it with sorted=True.",
    )
    values, indices = b.TopK(x, vector(b, k))
    return values, indices.astype(dtype_of(index_type))


@tf_op("NthElement")
def nth_element(b: Builder, x: Var, n: Var, *, reverse: bool = False) -> Var:
    return b.Gather(b.TopK(x, vector(b, n) + 1, largest=reverse)[0], -1, axis=-1)


@tf_op("InTopKV2")
def in_top_k(b: Builder, scores: Var, targets: Var, k: Var) -> Var:
    """Whether each row's target is among its `k` best scores.

    A row with a score that is not finite, or with no such class, is never right.
    """
    targets, classes = int64(targets), b.Shape(scores, start=1)
    own = b.GatherElements(scores, b.Unsqueeze(targets % classes, [1]), axis=1)
    better = b.ReduceSum((scores > own).astype(np.int64), [1], keepdims=0)
    is_finite = b.ReduceMin((abs(scores) < np.inf).astype(np.int32), [1], keepdims=0) > 0
    return (better < int64(k)) & is_finite & (targets >= 0) & (targets < classes)


@tf_op("L2Loss")
def l2_loss(b: Builder, x: Var) -> Var:
    return b.ReduceSumSquare(x, keepdims=0) / 2


@tf_op("SoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Builder, logits: Var, labels: Var) -> tuple[Var, Var]:
    """The loss, and its gradient."""
    logits = b.Expand(logits, b.Shape(labels))
    return -b.ReduceSum(labels * b.LogSoftmax(logits), [1], keepdims=0), b.Softmax(logits) - labels


@tf_op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: Builder, logits: Var, labels: Var) -> tuple[Var, Var]:
    on, off = b.constant(1, logits.dtype), b.constant(0, logits.dtype)
    wanted = arrays.one_hot(b, labels, b.Gather(b.Shape(logits), 1), on, off, -1)
    return -slicing.gather(b, b.LogSoftmax(logits), labels, 1, 1), b.Softmax(logits) - wanted
