"""Ops that reduce or accumulate along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.sizes import if_decidable
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import Ints, Shape, Shaped, along, distinct_axes, ints, normal_axis, scalar
from graphrun.ops.operands import accurate_sum
from graphrun.ops.registry import Trait, op, shape_function

Axes = tuple[int, ...]
Reducer = Callable[[Tensor, Axes], Tensor]

_MANY_LANES = 128


def reduced_axes(rank: int, axes: Ints | None, noop_with_empty_axes: int) -> Axes:
    chosen = () if axes is None else distinct_axes(ints(axes), rank)
    return chosen if chosen or noop_with_empty_axes else tuple(range(rank))


def reduced_shape(
    x: Shaped, axes: Ints = (), *, keepdims: int, noop_with_empty_axes: int = 0
) -> Shape:
    """The output's shape. Axes that come at run time still tell the rank, by their number."""
    with if_decidable:
        chosen = reduced_axes(x.ndim, axes, noop_with_empty_axes)
        kept = [(at, size) for at, size in enumerate(x.shape) if keepdims or at not in chosen]
        return tuple([1 if at in chosen else size for at, size in kept])
    return (None,) * (x.ndim if keepdims else x.ndim - len(ints(axes)))


def _reduction(name: str, *traits: Trait) -> Callable[[Reducer], Reducer]:
    """Register a function that reduces the given axes to length 1."""

    def register(reducer: Reducer) -> Reducer:
        @op(name, Trait.REDUCES, *traits, widen=True)
        def apply(
            x: Tensor, axes: Ints = (), *, keepdims: int, noop_with_empty_axes: int = 0
        ) -> Tensor:
            chosen = reduced_axes(x.ndim, axes, noop_with_empty_axes)
            if x.size == 0:  # Only then can the result be larger than the input.
                reserve((n for axis, n in enumerate(x.shape) if axis not in chosen), x.itemsize)
            reduced = np.asarray(reducer(x, chosen)).astype(x.dtype, copy=False)
            return reduced if keepdims else reduced.squeeze(chosen)

        shape_function(apply)(reduced_shape)
        return reducer

    return register


@_reduction("ReduceSum", Trait.SUMS)
def _sum(x: Tensor, axes: Axes) -> Tensor:
    return accurate_sum(x, axes)


@_reduction("ReduceProd")
def _product(x: Tensor, axes: Axes) -> Tensor:
    return np.multiply.reduce(x, axes, keepdims=True)


@_reduction("ReduceMax", Trait.EXACT)
def _max(x: Tensor, axes: Axes) -> Tensor:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_extremes(x)[0])


@_reduction("ReduceMin", Trait.EXACT)
def _min(x: Tensor, axes: Axes) -> Tensor:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_extremes(x)[1])


def _extremes(x: Tensor) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype == bool else (-np.inf, np.inf)


@_reduction("ReduceMean", Trait.SUMS)
def _mean(x: Tensor, axes: Axes) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind == "f":
        return _sum(x, axes) / count
    # Integers are divided first, so that no sum overflows, and rounded toward zero.
    divisor = np.array(max(count, 1), f"{x.dtype.kind}8")
    quotients, remainders = (_sum(part, axes) for part in np.divmod(x, divisor))
    floored = quotients + remainders // divisor
    return floored + ((floored < 0) & (remainders % divisor != 0))


@_reduction("ReduceSumSquare", Trait.SUMS)
def _sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return _sum(x * x, axes)


@_reduction("ReduceL1", Trait.SUMS)
def _l1_norm(x: Tensor, axes: Axes) -> Tensor:
    return _sum(np.abs(x), axes)


@_reduction("ReduceL2")
def _l2_norm(x: Tensor, axes: Axes) -> Tensor:
    return np.sqrt(_sum_of_squares(_real(x), axes))


@_reduction("ReduceLogSum")
def _log_sum(x: Tensor, axes: Axes) -> Tensor:
    return np.log(_sum(_real(x), axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    x = _real(x)
    peak = np.nan_to_num(_max(x, axes), posinf=0, neginf=0)
    return peak + _log_sum(np.exp(x - peak), axes)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _arg_reduction(name: str, find: Callable[..., Tensor]) -> None:
    @op(name, Trait.REDUCES, widen=True)
    def apply(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axis = normal_axis(axis, x.ndim)
        require(x.shape[axis], "the axis is empty, so there is no index to give")
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


_arg_reduction("ArgMax", np.argmax)
_arg_reduction("ArgMin", np.argmin)


def _accumulate(ufunc: np.ufunc, source: Tensor, target: Tensor) -> None:
    """Accumulate along axis 0. NumPy walks one lane at a time, which is slow for many lanes."""
    lanes = target.strides[0] // target.itemsize
    if abs(lanes) < _MANY_LANES or target.size == 0:
        ufunc.accumulate(source, 0, source.dtype, out=target)
        return
    target[0] = source[0]
    for step in range(1, len(source)):
        check_deadline()
        ufunc(target[step - 1], source[step], out=target[step])


def _accumulation(name: str, ufunc: np.ufunc, *traits: Trait, since: int) -> None:
    @op(name, *traits, since=since, widen=True)
    def apply(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        at = normal_axis(scalar("axis", axis), x.ndim)
        result = np.full(x.shape, ufunc.identity, x.dtype)
        source, target = (np.flip(x, at), np.flip(result, at)) if reverse else (x, result)
        if exclusive:
            source, target = source[along(at, slice(-1))], target[along(at, slice(1, None))]
        _accumulate(ufunc, np.moveaxis(source, at, 0), np.moveaxis(target, at, 0))
        return result


_accumulation("CumSum", np.add, Trait.SUMS, since=11)
_accumulation("CumProd", np.multiply, since=26)


@op("LogCumSumExp", since=29, widen=True)
def log_cum_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    """In float64, or else a long axis would gather a rounding error from every step."""
    return np.logaddexp.accumulate(x, normal_axis(axis, x.ndim), np.float64).astype(x.dtype)
