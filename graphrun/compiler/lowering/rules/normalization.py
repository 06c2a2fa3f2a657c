"""Softmax, and normalization by a mean and a variance."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphrun.compiler.lowering.arrays import (
    Array,
    apply,
    constant,
    empty,
    stacked,
)
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.launches import FLOAT, launch, needs
from graphrun.compiler.lowering.rules.reductions import MEAN, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import axis_order, merged
from graphrun.ir.sizes import maximum
from graphrun.kernels import formulas
from graphrun.kernels import normalization as kernels
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis


def _by_rows(
    kernel: Callable[..., None],
    x: Array,
    axes: Sequence[int],
    epilogue: Epilogue,
    *arguments: float,
    **options: Any,
) -> Array:
    """Launch a kernel for which `axes` together make one row."""
    needs(x.dtype == FLOAT and x.size)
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
        block=(maximum(1, 4096 // width), width),
        cycles=3 * x.size // 2,
        scratch=4 * width if kernel is kernels.softmax else 0,
        formula=epilogue.formula,
        **options,
    )
    return out


@rule("Softmax", "LogSoftmax")
def softmax(x: Array, *, axis: int, bound: BoundOp, finish: Finish = no_finish) -> Array:
    kernel = kernels.softmax if bound.node.op == "Softmax" else kernels.log_softmax
    return _by_rows(kernel, x, [normal_axis(axis, x.ndim)], finish(x.shape, FLOAT))


def normalize_rows(
    x: Array, axes: Sequence[int], epsilon: float, epilogue: Epilogue, *, centered: bool
) -> Array:
    return _by_rows(kernels.layer_norm, x, axes, epilogue, epsilon, centered=centered)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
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
) -> Array:
    needs(stash_type == 1 and scale.dtype == FLOAT and (bias is None or bias.dtype == FLOAT))
    epilogue = finish(x.shape, FLOAT)
    epilogue = (
        epilogue.after(operator.mul, scale)
        if bias is None
        else epilogue.after(formulas.affine, scale, bias)
    )
    axes = range(normal_axis(axis, x.ndim), x.ndim)
    return normalize_rows(
        x, axes, epsilon, epilogue, centered=bound.node.op == "LayerNormalization"
    )


@rule("InstanceNormalization")
def instance_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float, finish: Finish = no_finish
) -> Array:
    needs(x.ndim > 2)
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
    finish: Finish = no_finish,
) -> Array:
    """Normalize with reduction kernels, which keep whatever layout `x` has."""
    needs(x.ndim > 2 and x.size and scale.shape == bias.shape == x.shape[1:2])
    needs(num_groups > 0 and x.shape[1] % num_groups == 0)
    batch, channels, *space = x.shape
    ones = (1,) * len(space)
    grouped = x.reshape(batch, num_groups, channels // num_groups, *space)
    axes = range(2, grouped.ndim)

    def per_channel(statistic: Array) -> Array:
        return statistic.broadcast_to(grouped.shape[:3] + ones).reshape(batch, channels, *ones)

    mean = reduced(MEAN, axes, grouped)
    variance = reduced(MEAN._replace(each=formulas.squared_distance), axes, grouped, mean)
    scale, bias = scale.reshape(channels, *ones), bias.reshape(channels, *ones)
    factor = apply(
        formulas.inverse_deviation, per_channel(variance), scale, constant(epsilon, FLOAT)
    )
    return finish(x.shape, FLOAT).after(formulas.standardize, per_channel(mean), factor, bias)(x)
