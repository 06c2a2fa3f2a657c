"""Sums, products, means and extremes over some axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    empty,
    layout_of,
    stacked,
)
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FEW_ROWS, launch, needs, needs_floats
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import merged
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import ceil_div, maximum, surely_equal
from graphrun.kernels import formulas, maths
from graphrun.kernels.formulas import Formula, identity, with_options
from graphrun.kernels.reductions import Combine, index_of_extreme, reduce_columns, reduce_rows
from graphrun.ops import BoundOp
from graphrun.ops.common import distinct_axes, ints, normal_axis, with_size


class Reduction(NamedTuple):
    """How to reduce: `combine` the results of `each`, whose `dtype` defaults to its input's."""

    combine: Combine
    initial: float
    each: Formula = identity
    is_mean: bool = False
    dtype: DType | None = None


SUM, MEAN = Reduction(operator.add, 0.0), Reduction(operator.add, 0.0, is_mean=True)
MAX, MIN = Reduction(maths.maximum, -math.inf), Reduction(maths.minimum, math.inf)
_SQUARES = Reduction(operator.add, 0.0, formulas.square)

_BY_OP = {
    "ReduceSum": SUM,
    "ReduceMean": MEAN,
    "ReduceProd": Reduction(operator.mul, 1.0),
    "ReduceMax": MAX,
    "ReduceMin": MIN,
    "ReduceSumSquare": _SQUARES,
    "ReduceL2": _SQUARES,
    "ReduceL1": Reduction(operator.add, 0.0, operator.abs),
}

# How many rows or columns one task takes. Longer axes are reduced in two stages, which rounds less.
_ROWS, _COLUMNS = 64, 8192


@rule(*_BY_OP)
def reduce_op(x: Array, listed: Array | None = None, *, bound: BoundOp, **_: Any) -> Array:
    chosen = distinct_axes(() if listed is None else ints(listed.value), x.ndim)
    if not chosen and bound.attributes.get("noop_with_empty_axes"):
        needs(_BY_OP[bound.node.op].each is identity)
        return x
    chosen = chosen or tuple(range(x.ndim))
    result = reduced(_BY_OP[bound.node.op], chosen, x)
    result = apply(formulas.sqrt, result) if bound.node.op == "ReduceL2" else result
    return result if bound.attributes["keepdims"] else result.squeeze(chosen)


@rule("ArgMax", "ArgMin")
def place_of_extreme(
    x: Array, *, bound: BoundOp, axis: int, keepdims: int, select_last_index: int = 0
) -> Array:
    axes = [axis := normal_axis(axis, x.ndim)]
    extreme = reduced(MAX if bound.node.op == "ArgMax" else MIN, axes, x)
    places = counting(x.shape[axis]).reshape(with_size((1,) * x.ndim, axis, x.shape[axis]))
    how, nowhere = (MAX, -1) if select_last_index else (MIN, np.iinfo(places.dtype).max)
    each = with_options(index_of_extreme, 3, nowhere=nowhere)
    found = Reduction(how.combine, nowhere, each, dtype=places.dtype)
    result = reduced(found, axes, x, extreme, places)
    return result if keepdims else result.squeeze(axes)


@rule("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    needs(x.ndim > 2)
    return reduced(MEAN, range(2, x.ndim), x)


@rule("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    needs(x.ndim > 2)
    return reduced(MAX, range(2, x.ndim), x)


def reduced(how: Reduction, axes: Sequence[int], x: Array, *others: Array) -> Array:
    """`how.each(x, *others)`, reduced along `axes` to size 1."""
    needs(x.size, "its input is empty")
    if x.dtype.kind == "i" and how.each is identity and not how.is_mean:
        limits = np.iinfo(x.dtype)
        how = how._replace(initial=min(max(how.initial, limits.min), limits.max))
    elif how.dtype is None:
        needs_floats(x)
    order = layout_of(x.shape, [x]) or tuple(range(x.ndim))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    out = empty(shape, how.dtype or x.dtype, order)
    arrays = [array.broadcast_to(x.shape) for array in (out, x, *others)]
    runs = merged(x.shape, [array.strides for array in arrays], order) or [(1, (0,) * len(arrays))]
    kept = [
        at for at, (size, steps) in enumerate(runs) if typical(size) >= 16 and typical(steps[0])
    ]
    if typical(runs[-1][0]) < FEW_ROWS and kept:  # The last is too short to fill a vector.
        runs.append(runs.pop(kept[-1]))
    target, *inputs = stacked(arrays, runs)
    divisor = math.prod(x.shape[axis] for axis in axes) if how.is_mean else 1
    _reduce(how, target[None], [array[None] for array in inputs], divisor)
    return out


def _reduce(
    how: Reduction, target: Array, inputs: list[Array], divisor: int, shortened: int | None = None
) -> None:
    """Reduce the axes along which `target` has no stride, the fastest first. Along `shortened`,
    the inputs are the partial results of an earlier stage."""
    shape = inputs[0].shape
    pairs = enumerate(zip(shape, target.strides, strict=True))
    pending = [
        axis for axis, (n, step) in pairs if surely_equal(step, 0) and not surely_equal(n, 1)
    ]
    if not pending:
        apply(how.each, *inputs, out=target)
        return
    axis = pending[-1]
    is_last, size = axis == len(shape) - 1, shape[axis]
    most = _COLUMNS if is_last else _ROWS
    if axis == shortened or ((is_last or is_fixed(size)) and size <= most):
        block, count = size, 1
    else:
        block = maximum(most, ceil_div(size, 8 * most))
        count = ceil_div(size, block)
    partial_shape = with_size(shape, axis, count)
    is_final = len(pending) == 1 and surely_equal(count, 1)
    partial = (
        target.view(partial_shape, target.strides)
        if is_final
        else empty(partial_shape, target.dtype)
    )
    matrices = [array if is_last else array.moveaxis(axis, -2) for array in (partial, *inputs)]
    rows, columns = matrices[1].shape[-2:]
    launch(
        reduce_columns if is_last else reduce_rows,
        matrices,
        block,
        divisor if is_final else 1,
        size=(rows, columns),
        block=(maximum(1, _COLUMNS // columns), block)
        if is_last
        else (block, 256 * maximum(1, 32 // block)),
        cycles=inputs[0].size // 3,
        formula=how.each,
        combine=how.combine,
        initial=how.initial,
    )
    if not is_final:
        _reduce(
            how._replace(each=identity),
            target.view(partial_shape, target.strides),
            [partial],
            divisor,
            axis,
        )
