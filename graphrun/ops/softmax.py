"""Softmax and its kin."""

import math
from collections.abc import Callable

import numpy as np

from graphrun.ir import Tensor
from graphrun.ops.common import normal_axis
from graphrun.ops.operands import accurate_sum
from graphrun.ops.registry import Trait, op


@op("Softmax", since=13, widen=True)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    if not x.size:
        return x
    y = x - x.max(axis, keepdims=True)
    np.exp(y, out=y)
    y /= accurate_sum(y, [axis])
    return y


@op("LogSoftmax", since=13, widen=True)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    if not x.size:
        return x
    y = x - x.max(axis, keepdims=True)
    # The peak's own 1 stays out of the sum, where it would swallow a tiny remainder.
    is_peak = y == 0
    rest = np.exp(y)
    rest -= is_peak
    ties = is_peak.sum(axis, x.dtype, keepdims=True) - 1
    y -= np.log1p(accurate_sum(rest, [axis]) + ties)
    return y


@op("Hardmax", Trait.STEPWISE, since=13, widen=True)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normal_axis(axis, x.ndim)
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@op("Softmax", since=1, widen=True)
def softmax_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_tail(softmax, x, axis)


@op("LogSoftmax", since=1, widen=True)
def log_softmax_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_tail(log_softmax, x, axis)


@op("Hardmax", since=1, widen=True)
def hardmax_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_tail(hardmax, x, axis)


def _over_tail(function: Callable[[Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """Before opset 13, all axes from `axis` on are taken together."""
    axis = normal_axis(axis, x.ndim)
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)
