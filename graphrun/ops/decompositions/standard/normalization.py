"""Normalization layers, from simpler ops.

ONNX's function bodies for them take the variance in one pass, or compute float64 in float32.
"""

import numpy as np
from onnx import TensorProto

from graphrun.ir.builder import Builder, Var
from graphrun.ops import normalization as ops
from graphrun.ops.common import normal_axis
from graphrun.ops.operands import float_type
from graphrun.ops.portable import cast_like, plus, rank_of, reshaped, shaped_like, size_of, widened


def stashed(x: Var, stash_type: int = TensorProto.FLOAT) -> Var:
    """`x` in the precision that its statistics are taken in."""
    is_double = float_type("stash_type", stash_type) == np.float64
    return x.astype(np.float64) if is_double else widened(x)


def _moments(b: Builder, x: Var, axes: list[int]) -> tuple[Var, Var, Var]:
    """The deviations, mean and variance."""
    x = widened(x)
    mean = b.ReduceMean(x, axes)
    deviations = x - mean
    return deviations, mean, b.ReduceMean(deviations * deviations, axes)


def _standardized(b: Builder, x: Var, axes: list[int], epsilon: float) -> tuple[Var, Var, Var]:
    """`x` with mean 0 and variance 1, its old mean, and its inverse standard deviation."""
    deviations, mean, variance = _moments(b, x, axes)
    inverse = 1 / b.Sqrt(variance + epsilon)
    return deviations * inverse, mean, inverse


def axes_from(axis: int, x: Var) -> list[int]:
    return list(range(axis, 0) if axis < 0 else range(normal_axis(axis, rank_of(x)), rank_of(x)))


def _by_channel(b: Builder, parameter: Var, x: Var) -> Var:
    """Shape a parameter to broadcast with `x` from its second axis on."""
    trailing = rank_of(x) - 1 - rank_of(parameter)
    parameter = cast_like(b, parameter, x)
    return b.Unsqueeze(parameter, list(range(-trailing, 0))) if trailing > 0 else parameter


@ops.layer_normalization.lowering
def layer_normalization(
    b: Builder,
    x: Var,
    scale: Var,
    bias: Var | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Var]:
    y, mean, inverse = _standardized(b, stashed(x, stash_type), axes_from(axis, x), epsilon)
    y = plus(y * cast_like(b, scale, y), None if bias is None else cast_like(b, bias, y))
    return [cast_like(b, y, x), b.Cast(mean, to=stash_type), b.Cast(inverse, to=stash_type)]


@ops.rms_normalization.lowering
def rms_normalization(
    b: Builder, x: Var, scale: Var, *, axis: int, epsilon: float, stash_type: int
) -> Var:
    x = stashed(x, stash_type)
    y = x / b.Sqrt(b.ReduceMean(x * x, axes_from(axis, x)) + epsilon)
    return cast_like(b, y * cast_like(b, scale, y), scale)


@ops.group_normalization.lowering
def group_normalization(
    b: Builder, x: Var, scale: Var, bias: Var, *, num_groups: int, epsilon: float, stash_type: int
) -> Var:
    size = b.ReduceProd(b.Shape(x, start=1)) / num_groups
    groups = reshaped(b, stashed(x, stash_type), [size_of(b, x, 0), num_groups, size])
    y = shaped_like(b, _standardized(b, groups, [2], epsilon)[0], x)
    return _scaled_by_channel(b, y, x, scale, bias)


@ops.instance_normalization.lowering
def instance_normalization(b: Builder, x: Var, scale: Var, bias: Var, *, epsilon: float) -> Var:
    return _scaled_by_channel(b, _standardized(b, x, axes_from(2, x), epsilon)[0], x, scale, bias)


def _scaled_by_channel(b: Builder, y: Var, x: Var, *parameters: Var) -> Var:
    """`y` scaled and shifted, in the dtype of `x`."""
    scale, bias = (cast_like(b, _by_channel(b, p, widened(x)), y) for p in parameters)
    return cast_like(b, y * scale + bias, x)


@ops.batch_normalization.lowering
@ops.batch_normalization_by_outputs.lowering
def batch_normalization(
    b: Builder,
    x: Var,
    *parameters: Var,
    epsilon: float,
    momentum: float,
    output_count: int,
    training_mode: int | None = None,
    is_test: int = 0,
    spatial: int = 1,
) -> list[Var]:
    """Before opset 14, it trains if the node has outputs for the statistics."""
    wide = widened(x)
    scale, bias, mean, variance = (_by_channel(b, parameter, wide) for parameter in parameters)
    statistics = []
    if (output_count > 1 and not is_test) if training_mode is None else training_mode:
        axes = [0, *range(2, rank_of(x))] if spatial else [0]
        _, mean, variance = _moments(b, wide, axes)
        olds = parameters[2:]
        news = [cast_like(b, shaped_like(b, new, olds[0]), olds[0]) for new in (mean, variance)]
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip(olds, news, strict=True)
        ]
        statistics = running + news
    y = (wide - mean) * (scale / b.Sqrt(variance + epsilon)) + bias
    return [cast_like(b, y, x), *statistics]


@ops.lp_normalization.lowering
def lp_normalization(b: Builder, x: Var, *, axis: int, p: int) -> Var:
    norm = b.ReduceL1(x, [axis]) if p == 1 else b.ReduceL2(x, [axis])
    is_zero = b.Equal(norm, 0)
    return b.Where(is_zero, 0, x / b.Where(is_zero, 1, norm))


@ops.mean_variance_normalization.lowering
def mean_variance_normalization(
    b: Builder, x: Var, *, axes: tuple[int, ...], epsilon: float = 1e-9
) -> Var:
    deviations, _, variance = _moments(b, x, list(axes))
    return cast_like(b, deviations / (b.Sqrt(variance) + epsilon), x)


@ops.lrn.lowering
def lrn(b: Builder, x: Var, *, size: int, alpha: float, beta: float, bias: float) -> Var:
    planes = reshaped(
        b, x * x, [size_of(b, x, 0), 1, size_of(b, x, 1), b.ReduceProd(b.Shape(x, start=2))]
    )
    pads = [(size - 1) // 2, 0, size // 2, 0]
    energy = b.AveragePool(planes, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    return x / (bias + alpha * shaped_like(b, energy, x)) ** beta
