"""Ops of BigDL, the deep-learning library for Spark. Its axes count from 1."""

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, NARROW_FLOATS, DType
from graphrun.ops.common import ints
from graphrun.ops.portable import carried, guarded, shared_dtype, size_of
from graphrun.ops.registry import op

# onnxruntime sums integers as doubles. Pieces of this many bits stay exact for 2**31 terms.
_PIECE_BITS = 22


@op("bigdl.SplitAndSelect")
def split_and_select(x: Tensor, *, dimension: int, index: int, numSplit: int) -> Tensor:
    """Splits axis `dimension` into `numSplit` equal parts, and gives part `index`, from 1."""
    axis = _check_split(x, dimension, index, numSplit) % x.ndim
    size = x.shape[axis] // numSplit
    return x[(slice(None),) * axis + (slice((index - 1) * size, index * size),)]


@split_and_select.lowering
def _lower_split_and_select(
    b: Builder, x: Var, *, dimension: int, index: int, numSplit: int
) -> Var:
    axis = _check_split(x, dimension, index, numSplit)
    whole = size_of(b, x, axis)
    size = guarded(b, whole / numSplit, whole % numSplit, "the split must be even")
    return b.Slice(x, _vector(b, size * (index - 1)), _vector(b, size * index), [axis])


@op("bigdl.Sum")
def sum_over(x: Tensor, dims: Tensor, *, keepDims: int = 0, startFromZero: int = 0) -> Tensor:
    """Sums over the axes `dims`, which count from 1, or from 0 with `startFromZero`."""
    dtype = _check_sum(x, dims)
    axes = _axes(ints(dims), x.ndim, first=0 if startFromZero else 1)
    if not axes:
        return x
    wide = x.astype(np.float32) if dtype in NARROW_FLOATS else x
    total = wide.sum(axes, wide.dtype, keepdims=True).astype(dtype)
    return total if keepDims else total.squeeze(axes)


@sum_over.lowering
def _lower_sum(b: Builder, x: Var, dims: Var, *, keepDims: int, startFromZero: int) -> Var:
    dtype, first = _check_sum(x, dims), 0 if startFromZero else 1
    if dims.constant is None or x.rank is None:
        axes = _run_time_axes(b, x, dims, first)
    elif dims.constant.size:
        axes = b.constant(_axes(ints(dims.constant), x.rank, first))
    else:
        return x

    def summed(terms: Var) -> Var:
        return b.ReduceSum(terms, axes, keepdims=bool(keepDims), noop_with_empty_axes=1)

    if dtype in FLOATS:
        return summed(carried(x)).astype(dtype)
    rest, base, pieces = x.astype(np.int64), 1 << _PIECE_BITS, []
    for _ in range(dtype.itemsize * 8 // _PIECE_BITS):
        pieces.append(rest % base)
        rest = (rest - pieces[-1]) / base
    total = summed(rest)
    for piece in reversed(pieces):
        total = total * base + summed(piece)
    return total.astype(dtype)


def _vector(b: Builder, size: Var) -> Var:
    return b.Unsqueeze(size, [0]) if size.constant is None else b.constant([size.constant.item()])


def _axis(dim: int, rank: int, first: int) -> int:
    require(
        -rank <= dim < 0 or first <= dim < rank + first,
        f"there is no axis {dim} in rank {rank}: axes count from {first}, or back from -1",
    )
    return dim + rank if dim < 0 else dim - first


def _axes(dims: list[int], rank: int, first: int) -> tuple[int, ...]:
    axes = tuple(_axis(dim, rank, first) for dim in dims)
    require(len(set(axes)) == len(axes), f"the dims {dims} name an axis twice")
    return axes


def _run_time_axes(b: Builder, x: Var, dims: Var, first: int) -> Var:
    """The axes from 0. The run stops unless each of `dims` names an axis of its own."""
    rank = b.Size(b.Shape(x)) if x.rank is None else x.rank
    given = dims.astype(np.int64) if dims.rank == 1 else b.Reshape(dims.astype(np.int64), [-1])
    axes = b.Where(given < 0, given + rank, given - first)
    matches = b.Equal(b.Unsqueeze(axes, [1]), b.Range(0, rank, 1)).astype(np.int64)
    is_named = b.ReduceSum(matches, [0], keepdims=0) > 0
    faults = b.Size(axes) - b.ReduceSum(is_named.astype(np.int64), keepdims=0)
    return guarded(b, axes, faults, "dims must be distinct axes")


def _check_split(x: Tensor | Var, dimension: int, index: int, parts: int) -> int:
    """Check the attributes, and give the axis as ONNX counts it."""
    require(parts > 0, f"its numSplit is {parts}, but must be at least 1")
    require(1 <= index <= parts, f"its index is {index}, but must be from 1 to {parts}")
    require(dimension, "its dimension is 0, but axes count from 1, or back from -1")
    if x.shape is None:
        return dimension - (dimension > 0)
    axis = _axis(dimension, len(x.shape), first=1)
    if isinstance(size := x.shape[axis], int):
        require(size % parts == 0, f"a size of {size} does not split into {parts} equal parts")
    return axis


def _check_sum(x: Tensor | Var, dims: Tensor | Var) -> DType:
    is_integer = dims.dtype in (np.dtype(np.int32), np.dtype(np.int64))
    require(is_integer, f"its dims must be int32 or int64, not {dims.dtype}")
    require(len(dims.shape or ()) <= 1, "its dims must be a scalar or a vector")
    return shared_dtype(x)
