"""Softmax, and normalization by a mean and a variance."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
    stacked,
)
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.launches import launch, needs, needs_floats
from graphrun.compiler.lowering.rules.reductions import MAGNITUDES, MEAN, SQUARES, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import axis_order, merged
from graphrun.ir.sizes import maximum, surely_equal
from graphrun.kernels import formulas
from graphrun.kernels import normalization as kernels
from graphrun.kernels.formulas import with_options
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axes, normal_axis
from graphrun.ops.operands import float_type


def _by_rows(
    kernel: Callable[..., None],
    x: Array,
    axes: Sequence[int],
    epilogue: Epilogue,
    *arguments: float,
    **options: Any,
) -> Array:
    """Launch a kernel for which `axes` together make one row."""
    needs_floats(x, or_double=True)
    if surely_equal(x.size, 0):
        for operand in epilogue.inputs:
            operand.broadcast_to(x.shape)  # A scale that does not fit is still refused.
        return empty(x.shape, epilogue.dtype)
    others = [axis for axis in axis_order(x.strides) if axis not in axes]
    order, width = (*others, *axes), math.prod(x.shape[axis] for axis in axes)
    outer = tuple(x.shape[axis] for axis in others)

    def as_rows(array: Array) -> Array:
        return array.transpose(order).reshape(*outer, width)

    out = empty(x.shape, epilogue.dtype, order)
    arrays = [as_rows(out), *epilogue.viewed(x.shape, as_rows).inputs, as_rows(x).with_dense_rows()]
    strides = [array.strides for array in arrays]
    rows = merged(outer, strides, range(len(outer))) or [(1, (0,) * len(arrays))]
    matrices = stacked(arrays, [*rows, (width, tuple(each[-1] for each in strides))])
    launch(
        kernel,
        matrices,
        *arguments,
        block=(maximum(1, 4096 // maximum(1, width)), maximum(1, width)),
        cycles=3 * x.size // 2,
        scratch=x.dtype.itemsize * width if kernel is kernels.softmax else 0,
        formula=epilogue.formula,
        **options,
    )
    return out


@rule("Softmax", "LogSoftmax")
def softmax(x: Array, *, axis: int, bound: BoundOp, finish: Finish = no_finish) -> Array:
    return softmax_along(x, axis, finish, is_log=bound.node.op == "LogSoftmax")


def softmax_along(x: Array, axis: int, finish: Finish = no_finish, *, is_log: bool) -> Array:
    kernel = kernels.log_softmax if is_log else kernels.softmax
    return _by_rows(kernel, x, [normal_axis(axis, x.ndim)], finish(x.shape, x.dtype))


def normalize_rows(
    x: Array, axes: Sequence[int], epsilon: float, epilogue: Epilogue, *, centered: bool
) -> Array:
    """Normalize along `axes` by the mean and variance or, unless `centered`, the mean square."""
    small = np.float64(epsilon) if x.dtype == np.float64 else float(epsilon)
    return _by_rows(kernels.layer_norm, x, axes, epilogue, small, centered=centered)


def _needs_precision(x: Array, stash_type: int) -> None:
    """Statistics are taken in the dtype of `x`, which must be no less precise than `stash_type`."""
    stash = float_type("stash_type", stash_type)
    needs(stash.itemsize <= x.dtype.itemsize, "its stash_type is wider than its input")


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the variance."""
    mean = reduced(MEAN, axes, x)
    return mean, reduced(MEAN._replace(each=formulas.squared_distance), axes, x, mean)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Array,
    scale: Array,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    finish: Finish = no_finish,
) -> Array:
    _needs_precision(x, stash_type)
    epilogue = finish(x.shape, scale.dtype).after(formulas.scaled_as, scale)
    axes = range(normal_axis(axis, x.ndim), x.ndim)
    return normalize_rows(x, axes, epsilon, epilogue, centered=False)


@rule("LayerNormalization", outputs=3)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    bound: BoundOp,
    finish: Finish = no_finish,
) -> tuple[Array, ...]:
    _needs_precision(x, stash_type)
    needs(scale.dtype == x.dtype and (bias is None or bias.dtype == x.dtype))
    epilogue = finish(x.shape, x.dtype)
    epilogue = (
        epilogue.after(operator.mul, scale)
        if bias is None
        else epilogue.after(formulas.affine, scale, bias)
    )
    axes = range(normal_axis(axis, x.ndim), x.ndim)
    y = normalize_rows(x, axes, epsilon, epilogue, centered=True)
    if len(bound.node.outputs) == 1:
        return (y,)
    mean, variance = _moments(x, axes)
    inverse = _factor(variance, constant(1, x.dtype), epsilon)
    return y, *(each.astype(float_type("stash_type", stash_type)) for each in (mean, inverse))


def _factor(variance: Array, scale: Array, epsilon: float) -> Array:
    return apply(formulas.inverse_deviation, variance, scale, constant(epsilon, variance.dtype))


@rule("BatchNormalization", outputs=3)
def batch_normalization(
    x: Array, *parameters: Array, epsilon: float, momentum: float, training_mode: int = 0, **_: Any
) -> tuple[Array, ...]:
    """Normalize with statistics that are no float32 constants. With those, it is a formula."""
    needs_floats(x, *parameters, or_double=True)
    data = x[:, None] if x.ndim == 1 else x
    needs(x.ndim and all(each.shape == data.shape[1:2] for each in parameters))
    by_channel = (slice(None), *[None] * (data.ndim - 2))
    scale, bias, mean, variance = (each.astype(x.dtype)[by_channel] for each in parameters)
    running = []
    if training_mode:
        mean, variance = _moments(data, (0, *range(2, data.ndim)))
        blend = with_options(formulas.scaled_sum, 2, alpha=momentum, beta=1 - momentum)
        for old, new in zip(parameters[2:], (mean, variance), strict=True):
            running.append(apply(blend, old, new.reshape(old.shape)))
    y = apply(formulas.standardize, data, mean, _factor(variance, scale, epsilon), bias)
    return y.reshape(x.shape), *running


@rule("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int, finish: Finish = no_finish) -> Array:
    needs(p in (1, 2))
    norm = reduced(SQUARES if p == 2 else MAGNITUDES, [normal_axis(axis, x.ndim)], x)
    norm = apply(formulas.sqrt, norm) if p == 2 else norm
    return finish(x.shape, x.dtype).after(formulas.over_norm, norm)(x)


@rule("MeanVarianceNormalization")
def mean_variance_normalization(x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(x, normal_axes(axes or range(x.ndim), x.ndim))
    deviation = apply(formulas.sqrt, variance)
    return apply(with_options(formulas.z_score, 3, epsilon=epsilon), x, mean, deviation)


@rule("InstanceNormalization")
def instance_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float, finish: Finish = no_finish
) -> Array:
    needs(x.ndim >= 2)
    return group_normalization(
        x, scale, bias, num_groups=x.shape[1], epsilon=epsilon, finish=finish
    )


@rule("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
    finish: Finish = no_finish,
) -> Array:
    """Normalize with reduction kernels, which keep whatever layout `x` has."""
    needs(x.ndim >= 2 and scale.shape == bias.shape == x.shape[1:2])
    needs(num_groups > 0 and x.shape[1] % num_groups == 0)
    _needs_precision(x, stash_type)
    batch, channels, *space = x.shape
    ones = (1,) * len(space)
    grouped = x.reshape(batch, num_groups, channels // num_groups, *space)
    axes = range(2, grouped.ndim)

    def per_channel(statistic: Array) -> Array:
        return statistic.broadcast_to(grouped.shape[:3] + ones).reshape(batch, channels, *ones)

    mean, variance = _moments(grouped, axes)
    scale, bias = scale.reshape(channels, *ones), bias.reshape(channels, *ones)
    factor = _factor(per_channel(variance), scale, epsilon)
    return finish(x.shape, x.dtype).after(formulas.standardize, per_channel(mean), factor, bias)(x)
