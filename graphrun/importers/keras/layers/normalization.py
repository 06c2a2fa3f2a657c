"""Normalization layers."""

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.layers.masks import mask_of
from graphrun.importers.keras.layers.table import (
    Axis,
    Floats,
    Weights,
    layer,
    positive_axes,
    shape_of,
)
from graphrun.importers.layout import channels_first, channels_last
from graphrun.ir.builder import Builder, Var


def along(b: Builder, weight: Var, axes: list[int], rank: int) -> Var:
    """Reshape a weight that has a size for each of `axes`, so that it broadcasts."""
    shape = shape_of(weight)
    if len(shape) == rank or not axes:
        return weight
    dims = dict(zip(sorted(axes), shape_of(weight, len(axes)), strict=True))
    return b.Reshape(weight, [dims.get(axis, 1) for axis in range(min(axes), rank)])


def _affine(b: Builder, y: Var, weights: Weights, axes: list[int]) -> Var:
    if "gamma" in weights:
        y *= along(b, weights["gamma"], axes, rank_of(y))
    return y + along(b, weights["beta"], axes, rank_of(y)) if "beta" in weights else y


def _standardized(b: Builder, x: Var, axes: list[int], epsilon: float) -> Var:
    centered = x - b.ReduceMean(x, axes)
    return centered / b.Sqrt(b.ReduceMean(centered * centered, axes) + epsilon)


def _scale_and_shift(b: Builder, weights: Weights, x: Var, shape: list[int]) -> list[Var]:
    """Give gamma and beta, with ones or zeros for one that the layer lacks."""
    defaults = {"gamma": np.ones, "beta": np.zeros}
    return [
        weights[k] if k in weights else b.constant(f(shape, x.dtype)) for k, f in defaults.items()
    ]


@layer("BatchNormalization")
@layer.keeps_mask
def batch_normalization(
    b: Builder,
    inputs: Floats,
    *,
    axis: Axis | list[Axis],
    epsilon: float,
    center: bool,
    scale: bool,
    weights: Weights,
) -> Var:
    rank, mean, variance = rank_of(inputs), weights["moving_mean"], weights["moving_variance"]
    axes = positive_axes(axis, rank)
    if rank < 2 or axes not in ([1], [rank - 1]):
        mean, variance = (along(b, x, axes, rank) for x in (mean, variance))
        return _affine(b, (inputs - mean) / b.Sqrt(variance + epsilon), weights, axes)
    x = inputs if axes == [1] else channels_first(b, inputs)
    affine = _scale_and_shift(b, weights, x, shape_of(mean, 1))
    y = b.BatchNormalization(x, *affine, mean, variance, epsilon=epsilon)
    return y if axes == [1] else channels_last(b, y)


@layer("LayerNormalization")
@layer.keeps_mask
def layer_normalization(
    b: Builder,
    inputs: Floats,
    *,
    axis: Axis | list[Axis],
    epsilon: float,
    center: bool,
    scale: bool,
    rms_scaling: bool = False,
    weights: Weights,
) -> Var:
    rank = rank_of(inputs)
    axes = sorted(positive_axes(axis, rank))
    if rms_scaling:  # Despite its name, it divides by the standard deviation.
        centered = inputs - b.ReduceMean(inputs, axes)
        deviation = b.Sqrt(b.ReduceMean(centered * centered, axes) + epsilon)
        return _affine(b, inputs / deviation, weights, axes)
    if axes and axes == list(range(axes[0], rank)) and "gamma" in weights:
        gamma, beta = weights["gamma"], weights.get("beta")
        return b.LayerNormalization(inputs, gamma, beta, axis=axes[0] - rank, epsilon=epsilon)
    return _affine(b, _standardized(b, inputs, axes, epsilon), weights, axes)


@layer("RMSNormalization")
def rms_normalization(
    b: Builder, x: Floats, *, axis: Axis | list[Axis], epsilon: float, weights: Weights
) -> Var:
    axes = positive_axes(axis, rank_of(x))
    return x / b.Sqrt(b.ReduceMean(x * x, axes) + epsilon) * weights["gamma"]


@layer("GroupNormalization")
@layer.keeps_mask
def group_normalization(
    b: Builder,
    inputs: Floats,
    *,
    groups: int,
    axis: Axis,
    epsilon: float,
    center: bool,
    scale: bool,
    weights: Weights,
    version: int,
) -> Var:
    require(version == 3 or mask_of(inputs) is None, "a masked input is not supported.")
    rank, dims = rank_of(inputs), sizes(b, inputs)
    (axis,) = positive_axes(axis, rank)
    groups = dims[axis] if groups == -1 else groups
    is_even = isinstance(dims[axis], int) and groups > 0 and dims[axis] % groups == 0
    require(is_even, f"its channels do not divide into {groups} groups.")
    x = arrays.reshape(b, inputs, [*dims[:axis], groups, dims[axis] // groups, *dims[axis + 1 :]])
    others = [at for at in range(1, rank + 1) if at != axis]
    y = _standardized(b, x, others, epsilon)
    return _affine(b, arrays.reshape(b, y, dims), weights, [axis])


@layer("UnitNormalization")
@layer.keeps_mask
def unit_normalization(b: Builder, inputs: Floats, *, axis: Axis | list[Axis], version: int) -> Var:
    return unit_length(b, inputs, axis, 1e-24 if version == 3 else 1e-12)


def unit_length(b: Builder, x: Var, axis: int | list[int], least_square: float) -> Var:
    """Divide by the Euclidean norm, whose square counts as at least `least_square`."""
    squares = b.ReduceSum(x * x, positive_axes(axis, rank_of(x)))
    return x / b.Sqrt(b.Max(squares, least_square))
