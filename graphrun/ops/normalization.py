"""Normalization layers."""

import math

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import normal_axes, normal_axis
from graphrun.ops.operands import (
    accurate_sum,
    at_least,
    check_broadcasts,
    check_rank,
    check_shape,
    float_type,
    per_channel,
)
from graphrun.ops.pooling import pooled
from graphrun.ops.registry import Trait, op
from graphrun.ops.windows import Sizes, sliding_window


def _sum(x: Tensor, axes: Sizes) -> Tensor:
    if not x.size:  # Only then can there be more sums than elements.
        reserve([size for axis, size in enumerate(x.shape) if axis not in axes], x.itemsize)
    return accurate_sum(x, axes)


def _mean(x: Tensor, axes: Sizes) -> Tensor:
    return np.asarray(_sum(x, axes) / math.prod(x.shape[axis] for axis in axes))


def _moments(x: Tensor, axes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations, mean and variance. Two passes keep a large mean from drowning the rest."""
    mean = _mean(x, axes)
    deviations = x - mean
    return deviations, mean, _mean(np.square(deviations), axes)


def _standardized(x: Tensor, axes: Sizes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """A new tensor of mean 0 and variance 1; the old mean; the inverse standard deviation."""
    y, mean, variance = _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    y *= inverse
    return y, mean, inverse


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return at_least(x, float_type("stash_type", stash_type))


def _axes_from(axis: int, rank: int) -> Sizes:
    return tuple(range(normal_axis(axis, rank), rank))


@op("LayerNormalization", since=1, widen=True)  # onnxruntime writes it below opset 17 too.
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    check_broadcasts("scale", scale, x.shape)
    check_broadcasts("bias", bias, x.shape)
    y, mean, inverse = _standardized(_stashed(x, stash_type), _axes_from(axis, x.ndim), epsilon)
    y *= scale
    if bias is not None:
        y += bias
    stash = float_type("stash_type", stash_type)
    return y.astype(x.dtype, copy=False), mean.astype(stash), inverse.astype(stash)


@op("RMSNormalization", since=23, widen=True)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    check_broadcasts("scale", scale, x.shape)
    x = _stashed(x, stash_type)
    y = x / np.sqrt(_mean(np.square(x), _axes_from(axis, x.ndim)) + epsilon)
    return (y * scale).astype(scale.dtype, copy=False)


@op("GroupNormalization", Trait.KEEPS_SHAPE, since=21, widen=True)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    size = _group_size(x, num_groups) * math.prod(x.shape[2:])
    groups = _stashed(x, stash_type).reshape(len(x), num_groups, size)
    y = _standardized(groups, (2,), epsilon)[0].reshape(x.shape)
    y *= per_channel("scale", scale, x)
    y += per_channel("bias", bias, x)
    return y.astype(x.dtype, copy=False)


@op("GroupNormalization", since=18, widen=True)
def group_normalization_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    """Before opset 21, the channels of a group share one scale and one bias."""
    size = _group_size(x, num_groups)
    check_shape("scale", scale, (num_groups,))
    check_shape("bias", bias, (num_groups,))
    scale, bias = scale.repeat(size), bias.repeat(size)
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _channel_count(x: Tensor) -> int:
    require(x.ndim >= 2, "its input needs a batch axis and a channel axis")
    return x.shape[1]


def _group_size(x: Tensor, num_groups: int) -> int:
    channels = _channel_count(x)
    require(
        num_groups > 0 and channels % num_groups == 0,
        f"its num_groups is {num_groups}, but must divide the {channels} channels",
    )
    return channels // num_groups


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return group_normalization(x, scale, bias, num_groups=_channel_count(x) or 1, epsilon=epsilon)


@op("BatchNormalization", since=14, widen=True)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """In training it gives Y, the running mean and variance, and then those of the batch."""
    require(x.ndim > 0, "its input needs a batch axis")
    data = x.reshape(-1, 1) if x.ndim == 1 else x
    scale, bias = per_channel("scale", scale, data), per_channel("bias", bias, data)
    center, spread = per_channel("mean", mean, data), per_channel("variance", variance, data)
    statistics: list[Tensor] = []
    if training_mode:
        y, center, spread = _moments(data, (0, *range(2, data.ndim)))
        current = [center.reshape(-1), spread.reshape(-1)]
        statistics = [
            (old * momentum + new * (1 - momentum)).astype(old.dtype)
            for old, new in zip((mean, variance), current, strict=True)
        ] + current
    else:
        y = data - center
    y *= scale / np.sqrt(spread + epsilon)
    y += bias
    return y.astype(x.dtype, copy=False).reshape(x.shape), *statistics


@op("BatchNormalization", since=1, widen=True)
def batch_normalization_by_outputs(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    output_count: int,
    spatial: int = 1,
    is_test: int = 0,
) -> tuple[Tensor, ...]:
    """Before opset 14, it trains if the node has outputs for the statistics.

    Without `spatial`, each element of a sample is a channel of its own.
    """
    data, shape = x, parameters[0].shape
    if not spatial and x.ndim > 2:
        for parameter in parameters:
            check_shape("scale, bias, mean and variance", parameter, x.shape[1:])
        data = x.reshape(len(x), math.prod(shape))
        parameters = tuple(parameter.reshape(-1) for parameter in parameters)
    training = output_count > 1 and not is_test
    y, *statistics = batch_normalization(
        data, *parameters, epsilon=epsilon, momentum=momentum, training_mode=training
    )
    return y.reshape(x.shape), *(statistic.reshape(shape) for statistic in statistics)


@op("LpNormalization", widen=True)
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2), f"its p must be 1 or 2, not {p}")
    norm = _sum(np.abs(x) ** p, (normal_axis(axis, x.ndim),)) ** (1 / p)
    return x / np.where(norm == 0, np.inf, norm)


@op("MeanVarianceNormalization", Trait.KEEPS_SHAPE, since=9, widen=True)
def mean_variance_normalization(x: Tensor, *, axes: Sizes, epsilon: float = 1e-9) -> Tensor:
    deviations, _, variance = _moments(x, normal_axes(axes or range(x.ndim), x.ndim))
    return deviations / (np.sqrt(variance) + epsilon)


@op("MeanVarianceNormalization", widen=True)
def mean_variance_normalization_before_9(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    """Before opset 9, it was no part of the standard, and took only images."""
    check_rank("input", x, 4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_normalization(x, axes=axes) if normalize_variance else x - _mean(x, axes)


@op("LRN", widen=True)
def lrn(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    require(size > 0, f"its size must be positive, not {size}")
    channels, area = _channel_count(x), math.prod(x.shape[2:])
    below, above = min((size - 1) // 2, channels), min(size // 2, channels)
    window = sliding_window((channels, area), (below + 1 + above, 1), pads=(below, 0, above, 0))
    if not x.size:
        return x
    energy = pooled(np.square(x).reshape(len(x), 1, channels, area), window, np.add, 0)
    return x / (bias + alpha / size * energy.reshape(x.shape)) ** beta
