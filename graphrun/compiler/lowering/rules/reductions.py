"""Sums, products, means and extremes over some axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
    joint,
    layout_of,
    stacked,
)
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed, speculate, typical
from graphrun.compiler.lowering.launches import FEW_ROWS, builder, launch, needs
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import Values, chain, own_rule, rule
from graphrun.compiler.lowering.strides import merged
from graphrun.compiler.lowering.tiled_sums import tiled_sums
from graphrun.ir import Node
from graphrun.ir.dtypes import DType, dtype_name
from graphrun.ir.sizes import ceil_div, maximum, surely_equal
from graphrun.kernels import formulas, maths
from graphrun.kernels import reductions as kernels
from graphrun.kernels.formulas import Formula, Nested, identity, with_options
from graphrun.kernels.language import BOOL, DOUBLE, INT
from graphrun.kernels.reductions import Combine
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis, with_size
from graphrun.ops.reduction import reduced_axes


class Reduction(NamedTuple):
    """How to reduce: `combine` the results of `each`, whose `dtype` defaults to its input's."""

    combine: Combine
    initial: float
    each: Formula = identity
    is_mean: bool = False
    dtype: DType | None = None


SUM, MEAN = Reduction(operator.add, 0.0), Reduction(operator.add, 0.0, is_mean=True)
MAX, MIN = Reduction(maths.maximum, -math.inf), Reduction(maths.minimum, math.inf)
SQUARES, MAGNITUDES = SUM._replace(each=formulas.square), SUM._replace(each=operator.abs)

_BY_OP = {
    "ReduceSum": SUM,
    "ReduceMean": MEAN,
    "ReduceProd": Reduction(operator.mul, 1.0),
    "ReduceMax": MAX,
    "ReduceMin": MIN,
    "ReduceSumSquare": SQUARES,
    "ReduceL2": SQUARES,
    "ReduceL1": MAGNITUDES,
    "ReduceLogSum": SUM,
    "ReduceLogSumExp": SUM._replace(each=kernels.exp_below_peak),
}
# What these ops do to the total. They take integers as float64.
_LAST_STEPS: dict[str, Formula] = {
    "ReduceL2": formulas.sqrt,
    "ReduceLogSum": maths.log,
    "ReduceLogSumExp": kernels.log_plus_peak,
}

# How many rows or columns one task takes. Longer axes are reduced in two stages, which rounds less.
_ROWS, _COLUMNS = 64, 8192


@rule(*_BY_OP)
def reduce_op(x: Array, listed: Array | None = None, *, bound: BoundOp, **_: Any) -> Array:
    op, axes = bound.node.op, _chosen_axes(bound, x.ndim, listed)
    if not axes and _BY_OP[op].each is identity and op not in _LAST_STEPS:
        return x
    if op in _LAST_STEPS:
        real = x if x.dtype.kind == "f" else x.astype(DOUBLE)
        peaks = [reduced(MAX, axes, real)] if op == "ReduceLogSumExp" else []
        result = apply(_LAST_STEPS[op], reduced(_BY_OP[op], axes, real, *peaks), *peaks)
    elif op == "ReduceMean" and x.dtype.kind != "f":
        result = _integer_mean(x, axes)
    else:
        result = reduced(_BY_OP[op], axes, x)
    result = result.astype(x.dtype)
    return result if bound.attributes["keepdims"] else result.squeeze(axes)


@own_rule("ReducedElementwise")
def reduced_elementwise(values: Values, *, parts: Sequence[Node]) -> Array:
    """Reduce the result of elementwise nodes, without ever storing it."""
    formula, inputs, dtype = chain(parts[0]).unevaluated(values)
    bound, shape = builder().context.bound[parts[1]], joint(inputs)
    op, (_, *rest) = bound.node.op, bound.node.inputs
    listed = values[rest[0]] if rest else None
    bound.check_dtypes((dtype, *[listed and listed.dtype for _ in rest]))
    needs(dtype.kind == "f" or op not in ("ReduceMean", *_LAST_STEPS))
    axes = _chosen_axes(bound, len(shape), listed)
    how = _BY_OP[op]._replace(each=Nested(formula, len(inputs), _BY_OP[op].each), dtype=dtype)
    result = reduced(how, axes, inputs[0].broadcast_to(shape), *inputs[1:])
    result = apply(_LAST_STEPS[op], result) if op in _LAST_STEPS else result
    return result if bound.attributes["keepdims"] else result.squeeze(axes)


def _chosen_axes(bound: BoundOp, rank: int, listed: Array | None) -> tuple[int, ...]:
    is_noop = bound.attributes.get("noop_with_empty_axes", 0)
    return reduced_axes(rank, None if listed is None else listed.value, is_noop)


def _integer_mean(x: Array, axes: Sequence[int]) -> Array:
    """Divide first, so that no sum overflows."""
    wide = np.dtype(f"{x.dtype.kind}8")
    count = constant(maximum(1, math.prod(x.shape[axis] for axis in axes)), INT).bits_as(wide)
    parts = kernels.floored_quotient, kernels.floored_remainder
    sums = [reduced(SUM._replace(each=each, dtype=wide), axes, x, count) for each in parts]
    return apply(kernels.integer_mean, *sums, count)


@rule("ArgMax", "ArgMin")
def arg_extreme(
    x: Array, *, bound: BoundOp, axis: int, keepdims: int, select_last_index: int = 0
) -> Array:
    axis = normal_axis(axis, x.ndim)
    needs(x.shape[axis], "its axis is empty")
    how = MAX if bound.node.op == "ArgMax" else MIN
    result = _index_of_extreme(how, x, axis, is_last=bool(select_last_index))
    return result if keepdims else result.squeeze([axis])


@rule("Hardmax")
def hardmax(x: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, x.ndim)
    first = _index_of_extreme(MAX, x, axis, is_last=False)
    return apply(formulas.equal, _indices(x, axis), first, dtype=BOOL).astype(x.dtype)


def _indices(x: Array, axis: int) -> Array:
    return counting(x.shape[axis]).reshape(with_size((1,) * x.ndim, axis, x.shape[axis]))


def _index_of_extreme(how: Reduction, x: Array, axis: int, is_last: bool) -> Array:
    pick, nowhere = (MAX, -1) if is_last else (MIN, np.iinfo(INT).max)
    each = with_options(kernels.index_of_extreme, 3, nowhere=nowhere)
    found = Reduction(pick.combine, nowhere, each, dtype=INT)
    return reduced(found, [axis], x, reduced(how, [axis], x), _indices(x, axis))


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
    dtype = how.dtype or x.dtype
    needs(dtype.kind in "fiub", f"it has no kernel for {dtype_name(dtype)}")
    if dtype.kind != "f":
        lowest, highest = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        how = how._replace(initial=min(max(how.initial, lowest), highest))
    if (sums := _as_tiled_sums(how, axes, [x, *others], dtype)) is not None:
        return sums
    order = layout_of(x.shape, [x, *others]) or tuple(range(x.ndim))
    out = empty(tuple(1 if at in axes else size for at, size in enumerate(x.shape)), dtype, order)
    if surely_equal(out.size, 0):
        return out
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


def _as_tiled_sums(
    how: Reduction, axes: Sequence[int], given: Sequence[Array], dtype: DType
) -> Array | None:
    """The sum by a tiled kernel, if it pairs each row of one input with each row of the others,
    as a matrix of distances does."""
    shape = given[0].shape
    kept = [at for at, size in enumerate(shape) if at not in axes and not surely_equal(size, 1)]
    if how.combine is not operator.add or how.is_mean or len(axes) != 1 or len(kept) < 2:
        return None
    inputs = [x.broadcast_to(shape) for x in given]
    rows, columns = sorted(kept[-2:], key=lambda axis: typical(shape[axis]))
    varying = [at for at, x in enumerate(inputs) if not surely_equal(x.strides[columns], 0)]
    if len(varying) != 1 or typical(shape[columns]) < FEW_ROWS:
        return None
    right = inputs[place := varying[0]]
    if not surely_equal(right.strides[rows], 0) or right.dtype != dtype:
        return None
    outer = [axis for axis in range(len(shape)) if axis not in (rows, columns, *axes)]
    order = (*outer, rows, columns, *axes)
    matrices = [
        x.view(with_size(shape, rows if at == place else columns, 1), x.strides).transpose(order)
        for at, x in enumerate(inputs)
    ]
    matrices = [
        x[..., 0, :, :].moveaxis(-1, -2) if at == place else x[..., 0, :]
        for at, x in enumerate(matrices)
    ]
    result = tuple(shape[axis] for axis in order[:-1])
    sums = tiled_sums(how.each, matrices, place, result, Epilogue(dtype))
    return sums[..., None].transpose([order.index(axis) for axis in range(len(shape))])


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
    some = maximum(size, 1)  # An empty axis still gives a result.
    if axis == shortened or ((is_last or is_fixed(size)) and speculate(lambda: size <= most)):
        block, count = some, 1
    else:
        block = maximum(most, ceil_div(size, 8 * most))
        count = ceil_div(some, block)
    partial_shape = with_size(shape, axis, count)
    is_final = len(pending) == 1 and surely_equal(count, 1)
    partial = (
        target.view(partial_shape, target.strides)
        if is_final
        else empty(partial_shape, target.dtype)
    )
    matrices = [array if is_last else array.moveaxis(axis, -2) for array in (partial, *inputs)]
    rows, columns = with_size(matrices[1].shape[-2:], int(is_last), some)
    launch(
        kernels.reduce_columns if is_last else kernels.reduce_rows,
        matrices,
        size,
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
