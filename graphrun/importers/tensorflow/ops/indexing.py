"""Gathering, scattering, segments and searches."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.slicing import axis_of, checked_count, int64, scatter_into, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import DT_INT32, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS, STRING, integer_bounds
from graphrun.ops.portable import shared_dtype, size_of, zeros

_REDUCTIONS = {
    "Update": None,
    "Add": "add",
    "Sum": "add",
    "Mul": "mul",
    "Prod": "mul",
    "Max": "max",
    "Min": "min",
}

_ND_SCATTERS = ("TensorScatter", "ScatterNd", "ResourceScatterNd")
_ND_UPDATES = ("Update", "Add", "Sub", "Max", "Min")


@tf_op("Gather", "GatherV2", "ResourceGather")
def gather(
    b: Builder, x: Var, indices: Var, axis: Var | None = None, *, batch_dims: int = 0
) -> Var:
    return slicing.gather(b, x, indices, batch_dims if axis is None else axis_of(axis), batch_dims)


@tf_op("GatherNd", "ResourceGatherNd")
def gather_nd(b: Builder, x: Var, indices: Var, *, bad_indices_policy: str = "") -> Var:
    if not _ignores_bad_indices(bad_indices_policy):
        return b.GatherND(x, int64(indices))
    return b.GatherND(*_with_spare_row(b, x, indices))


def _ignores_bad_indices(policy: str) -> bool:
    known = ("", "DEFAULT", "ERROR", "IGNORE")
    require(policy in known, f"its bad_indices_policy {policy!r} is unknown.")
    return policy == "IGNORE"


def _with_spare_row(b: Builder, x: Var, indices: Var) -> tuple[Var, Var]:
    """Append a row of zeros to `x`, and point each index that is out of range at it."""
    indices, shape = int64(indices), b.Shape(x)
    limits = b.Slice(shape, [0], b.Shape(indices, start=-1))
    is_outside = _count(b, (indices < 0) | (indices >= limits)) > 0
    spare = b.Pad(b.Shape(x, end=1), [0, b.Shape(limits) - 1])
    blank = b.constant("" if x.dtype == STRING else 0, x.dtype)
    row = arrays.fill(b, b.Concat([1], b.Shape(x, start=1), axis=0), blank)
    return b.Concat(x, row, axis=0), b.Where(b.Unsqueeze(is_outside, [-1]), spare, indices)


@tf_op("OneHot")
def one_hot(b: Builder, indices: Var, depth: Var, on: Var, off: Var, *, axis: int = -1) -> Var:
    return arrays.one_hot(b, indices, depth, on, off, axis)


def scatter_nd_into(
    b: Builder, kind: str, x: Var, indices: Var, updates: Var, policy: str = ""
) -> Var:
    """Combine `updates` with `x` at `indices`. `kind` is how an op's name ends, such as `Add`."""
    if kind == "Sub":
        kind, updates = "Add", -updates
    if not _ignores_bad_indices(policy):
        return scatter_into(b, x, indices, updates, _REDUCTIONS[kind])
    longer = scatter_into(b, *_with_spare_row(b, x, indices), updates, _REDUCTIONS[kind])
    return b.Slice(longer, [0], [-1], [0])


@tf_op("ScatterNd")
def scatter_nd(
    b: Builder, indices: Var, updates: Var, shape: Var, *, bad_indices_policy: str = ""
) -> Var:
    start = zeros(b, int64(shape), updates.dtype)
    return scatter_nd_into(b, "Add", start, indices, updates, bad_indices_policy)


@tf_op(*(f"{op}{kind}" for op in _ND_SCATTERS for kind in _ND_UPDATES), "ScatterNdNonAliasingAdd")
def tensor_scatter(
    b: Builder,
    x: Var,
    indices: Var,
    updates: Var,
    *,
    bad_indices_policy: str = "",
    node: SourceNode,
) -> Var:
    kind = next(kind for kind in _ND_UPDATES if node.op.endswith(kind))
    return scatter_nd_into(b, kind, x, indices, updates, bad_indices_policy)


@tf_op("SparseTensorDenseAdd")
def sparse_add(b: Builder, indices: Var, values: Var, shape: Var, x: Var) -> Var:
    return scatter_into(b, x, indices, values, "add")


@tf_op("SparseToDense")
def sparse_to_dense(b: Builder, indices: Var, shape: Var, values: Var, default: Var) -> Var:
    rows = int64(indices) if indices.rank == 2 else b.Reshape(int64(indices), [-1, 1])
    return b.ScatterND(arrays.fill(b, shape, default), rows, b.Expand(values, b.Shape(rows, end=1)))


@tf_op("Where")
def where(b: Builder, x: Var) -> Var:
    return b.Transpose(b.NonZero(x.astype(bool)), perm=[1, 0])


@tf_op("InvertPermutation")
def invert_permutation(b: Builder, x: Var) -> Var:
    return b.ScatterElements(x, x, b.CastLike(b.Range(0, b.Size(x), 1), x))


@tf_op("Unique", "UniqueWithCounts")
def unique(b: Builder, x: Var, *, out_idx: int = DT_INT32) -> tuple[Var, ...]:
    # onnxruntime has it for few dtypes.
    values, _, places, counts = b.Unique(
        int64(x) if x.dtype in INTEGERS else x, sorted=0, outputs=4
    )
    return (
        values.astype(x.dtype),
        places.astype(dtype_of(out_idx)),
        counts.astype(dtype_of(out_idx)),
    )


@tf_op("ListDiff")
def list_diff(b: Builder, x: Var, y: Var, *, out_idx: int = DT_INT32) -> tuple[Var, Var]:
    places = b.Gather(b.NonZero(b.Equal(_count(b, b.Equal(b.Unsqueeze(x, [1]), y)), 0)), 0)
    return b.Gather(x, places), places.astype(dtype_of(out_idx))


@tf_op("DenseToDenseSetOperation")
def set_operation(b: Builder, x: Var, y: Var, *, set_operation: str) -> tuple[Var, Var, Var]:
    """Combine the sets along the last axis, into a sparse tensor whose rows are sorted.

    TensorFlow's losses and metrics use this to assert that their weights can be broadcast.
    """
    require(x.dtype in INTEGERS, "it is supported only for integers.")
    sets, last = [int64(x), int64(y)], rank_of(x) - 1
    both = b.Concat(*sets, axis=-1)
    items, _ = b.TopK(both, b.Shape(both, start=-1), largest=0, outputs=2)
    column = b.Unsqueeze(items, [-1])
    in_x, in_y = (_count(b, b.Equal(column, b.Unsqueeze(each, [-2]))) > 0 for each in sets)
    chosen = {"a-b": ~in_y, "b-a": ~in_x, "intersection": in_x & in_y, "union": in_x | in_y}
    require(set_operation in chosen, f"its operation {set_operation!r} is unknown.")
    smaller = int64(_count(b, b.Unsqueeze(items, [-2]) < column))
    kept = chosen[set_operation] & b.Equal(smaller, b.Range(0, size_of(b, items, last), 1))
    found = where(b, kept)
    places = b.GatherND(b.CumSum(int64(kept), last, exclusive=1), found)
    indices = b.Concat(b.Slice(found, [0], [-1], [1]), b.Unsqueeze(places, [1]), axis=1)
    longest = b.ReduceMax(b.Concat(places + 1, [0], axis=0))
    shape = b.Concat(b.Shape(items, end=-1), longest, axis=0)
    return indices, b.GatherND(items, found).astype(x.dtype), shape


@tf_op("Bucketize")
def bucketize(b: Builder, x: Var, *, boundaries: Sequence[float] = ()) -> Var:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    return _count(b, ~(b.Unsqueeze(x, [-1]) < list(boundaries)))


@tf_op("LowerBound", "UpperBound")
def search_sorted(
    b: Builder, rows: Var, x: Var, *, out_type: int = DT_INT32, node: SourceNode
) -> Var:
    rows, x = b.Unsqueeze(rows, [1]), b.Unsqueeze(x, [2])
    return _count(b, rows < x if node.op == "LowerBound" else rows <= x).astype(dtype_of(out_type))


def _count(b: Builder, flags: Var) -> Var:
    return b.ReduceSum(flags.astype(np.int32), [-1], keepdims=0)


@tf_op("DynamicPartition")
def dynamic_partition(b: Builder, x: Var, parts: Var, *, num_partitions: int) -> tuple[Var, ...]:
    rows, parts = _rows(b, x, parts), vector(b, parts)
    return tuple(
        b.Compress(rows, b.Equal(parts, at), axis=0) for at in range(checked_count(num_partitions))
    )


@tf_op("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(b: Builder, *inputs: Var) -> Var:
    """Interleave rows by their indices. Where an index repeats, its last row wins."""
    indices, values = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    rows = b.Concat(*map(_rows, [b] * len(values), values, indices), axis=0)
    places = b.Concat(*(vector(b, part) for part in indices), axis=0)
    empty = zeros(b, b.ReduceMax(b.Concat(places, [-1], axis=0)) + 1, np.int64)
    last = b.ScatterElements(empty, places, b.Range(0, b.Size(places), 1), reduction="max")
    return b.Gather(rows, last)


def _rows(b: Builder, x: Var, indices: Var) -> Var:
    """Reshape `x` to have one row for each of `indices`."""
    return arrays.reshape(b, x, [b.Size(indices), *sizes(b, x)[rank_of(indices) :]])


def _segments(b: Builder, kind: str, x: Var, ids: Var, count: Any) -> Var:
    """Reduce the rows that share an id.

    Rows with a negative id are left out: they go to one more segment, which is cut off.
    """
    dtype, rows, ids = shared_dtype(x), _rows(b, x, ids), vector(b, ids)
    highest = None if dtype in INTEGERS else ml_dtypes.finfo(dtype).max
    least, most = integer_bounds(dtype) if highest is None else (-highest, highest)
    neutral = np.array([{"Sum": 0, "Prod": 1, "Max": least, "Min": most}[kind]], dtype)
    start = b.ConstantOfShape([count + 1, *sizes(b, rows)[1:]], value=neutral)
    places = b.Unsqueeze(b.Where(ids < 0, count, ids), [1])
    return b.Slice(scatter_into(b, start, places, rows, _REDUCTIONS[kind]), [0], [-1], [0])


@tf_op(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")))
def unsorted_segment(b: Builder, x: Var, ids: Var, count: Var, *, node: SourceNode) -> Var:
    return _segments(b, node.op.removeprefix("UnsortedSegment"), x, ids, int64(count))


@tf_op(*(f"Segment{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean")))
def segment(b: Builder, x: Var, ids: Var, *, node: SourceNode) -> Var:
    kind = node.op.removeprefix("Segment")
    count = b.ReduceMax(b.Concat(int64(ids), [-1], axis=0)) + 1
    result = _segments(b, kind.replace("Mean", "Sum"), x, ids, count)
    if kind in ("Sum", "Prod"):
        return result
    members = b.Reshape(_histogram(b, ids, count), [-1, *[1] * (rank_of(x) - 1)])
    if kind == "Mean":
        return result / b.CastLike(b.Max(members, 1), x)
    return b.Where(members > 0, result, 0)


def _histogram(b: Builder, ids: Var, count: Var) -> Var:
    return _segments(b, "Sum", b.Expand(b.constant(1), b.Shape(ids)), ids, count)


@tf_op("Bincount")
def bincount(b: Builder, ids: Var, size: Var, weights: Var) -> Var:
    """Add up the weights of each id below `size`. Empty weights stand for ones."""
    ids, size, flat = vector(b, ids), int64(size), b.Reshape(weights, [-1])
    filled = b.Pad(flat, [0, b.Size(ids) - b.Size(flat)], 1)
    return _segments(b, "Sum", filled, b.Min(ids, size), size)


@tf_op("DenseBincount")
def dense_bincount(
    b: Builder, ids: Var, size: Var, weights: Var, *, binary_output: bool = False
) -> Var:
    """Count as Bincount does, with separate bins for each row of a matrix."""
    ids, size, shape = int64(ids), int64(size), [int64(size)]
    if rank_of(ids) == 2:
        rows = size_of(b, ids, 0)
        ids = b.Where(ids < size, ids + b.Unsqueeze(b.Range(0, rows, 1), [1]) * size, -1)
        size, shape = rows * size, [rows, size]
    counts = bincount(b, ids, size, b.Slice(weights, [0], [0]) if binary_output else weights)
    return arrays.reshape(b, b.Min(counts, 1) if binary_output else counts, shape)


@tf_op("HistogramFixedWidth")
def histogram(b: Builder, x: Var, bounds: Var, count: Var, *, dtype: int = DT_INT32) -> Var:
    low, high = slicing.unpack(b, bounds.astype(np.float64), 0, 2)
    bins = count.astype(np.float64)
    ids = b.Clip((x.astype(np.float64) - low) / ((high - low) / bins), 0, bins - 1)
    return _histogram(b, int64(ids), int64(count)).astype(dtype_of(dtype))
