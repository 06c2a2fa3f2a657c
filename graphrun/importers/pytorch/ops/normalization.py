"""Normalization layers, as ONNX's own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import AtenCall
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.common import widened
from graphrun.importers.pytorch.ops.reductions import moments, p_norm
from graphrun.importers.pytorch.ops.table import (
    TABLE,
    Converted,
    Precise,
    Size,
    aten,
)
from graphrun.ir.builder import Builder, Var


def _or_filled(b: Builder, given: Var | None, sizes: list[Any], value: int, x: Var) -> Var:
    return c.full(b, sizes, value, x.dtype) if given is None else given


def _inverse_root(b: Builder, variance: Var, eps: float) -> Var:
    return b.Reciprocal(b.Sqrt(variance + eps))


@aten("layer_norm native_layer_norm")
def layer_norm(
    b: Builder,
    x: Converted,
    normalized_shape: list[Size],
    weight: Converted | None = None,
    bias: Converted | None = None,
    eps: float = 1e-5,
) -> tuple[Var, Var, Var]:
    count = len(normalized_shape)
    variance, mean = moments(b, c.widened(x), range(-count, 0))
    weight = _or_filled(b, weight, normalized_shape, 1, x)
    y = b.LayerNormalization(x, weight, bias, axis=-count, epsilon=float(eps))
    return y, mean, _inverse_root(b, variance, eps)


@aten("rms_norm")
def rms_norm(
    b: Builder,
    x: Converted,
    normalized_shape: list[Size],
    weight: Converted | None = None,
    eps: float | None = None,
) -> Var:
    eps = float(np.finfo(c.precise(c.dtype_of(x))).eps if eps is None else eps)
    weight = _or_filled(b, weight, normalized_shape, 1, x)
    return b.RMSNormalization(x, weight, axis=-len(normalized_shape), epsilon=eps, opset=23)


@aten("group_norm")
def group_norm(
    b: Builder,
    x: Converted,
    num_groups: int,
    weight: Converted | None = None,
    bias: Converted | None = None,
    eps: float = 1e-5,
) -> Var:
    channels = [c.size(b, x, 1)]
    weight, bias = _or_filled(b, weight, channels, 1, x), _or_filled(b, bias, channels, 0, x)
    return b.GroupNormalization(x, weight, bias, num_groups=num_groups, epsilon=float(eps))


@aten("native_group_norm")
def native_group_norm(
    b: Builder,
    x: Converted,
    weight: Converted | None,
    bias: Converted | None,
    n: Size,
    c: Size,
    hxw: Size,
    group: int,
    eps: float,
) -> tuple[Var, Var, Var]:
    variance, mean = moments(b, b.Reshape(widened(x), [0, group, -1]), [2], keep=False)
    return group_norm(b, x, group, weight, bias, eps), mean, _inverse_root(b, variance, eps)


def _batch_axes(x: Var) -> list[int]:
    return [0, *range(2, rank_of(x))]


@aten("batch_norm native_batch_norm _native_batch_norm_legit")
def batch_norm(
    b: Builder,
    x: Converted,
    weight: Var | None,
    bias: Var | None,
    training: bool,
    momentum: Any,
    eps: float,
    running_mean: Var | None = None,
    running_var: Var | None = None,
) -> tuple[Var, Var, Var]:
    """In training mode, the batch's own statistics count."""
    mean, variance, channels = running_mean, running_var, [c.size(b, x, 1)]
    if training or mean is None or variance is None:
        variance, mean = moments(b, c.widened(x), _batch_axes(x), keep=False)
    factors = _or_filled(b, weight, channels, 1, x), _or_filled(b, bias, channels, 0, x)
    vectors = (*factors, mean, variance)
    # Runtimes want one dtype for all, and the statistics should not be rounded.
    dtype = c.promoted(x, *vectors)
    y = b.BatchNormalization(*(z.astype(dtype) for z in (x, *vectors)), epsilon=float(eps))
    return y, mean, _inverse_root(b, c.widened(variance), eps)


@aten("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    b: Builder,
    x: Converted,
    weight: Var | None,
    bias: Var | None,
    running_mean: Var,
    running_var: Var,
    momentum: Any,
    eps: float,
) -> tuple[Var, Var, Var]:
    return batch_norm(b, x, weight, bias, False, momentum, eps, running_mean, running_var)


@aten("instance_norm")
def instance_norm(
    b: Builder,
    x: Precise,
    weight: Precise | None,
    bias: Precise | None,
    running_mean: Precise | None,
    running_var: Precise | None,
    use_input_stats: bool,
    momentum: Any,
    eps: float,
) -> Var:
    if not use_input_stats:
        return batch_norm(b, x, weight, bias, False, momentum, eps, running_mean, running_var)[0]
    channels = [c.size(b, x, 1)]
    weight, bias = _or_filled(b, weight, channels, 1, x), _or_filled(b, bias, channels, 0, x)
    return b.InstanceNormalization(x, weight, bias, epsilon=float(eps))


def _moved_statistics(
    b: Builder, x: Var, old: Sequence[Var], momentum: Any, by_instance: bool = False
) -> list[Var]:
    axes = _batch_axes(x)[by_instance:]
    new = moments(b, c.widened(x), axes, keep=False, correction=1)[::-1]
    rate = c.tensor(b, momentum, new[0].dtype)
    pairs = zip(old, (c.mean(b, y, [0] * by_instance) for y in new), strict=True)
    return [
        (was.astype(c.dtype_of(now)) * (1 - rate) + now * rate).astype(c.dtype_of(was))
        for was, now in pairs
    ]


@TABLE("graphrun.running_statistics")
def running_statistics(b: Builder, *inputs: Var, call: AtenCall) -> tuple[Var, ...]:
    """The running mean and variance after a normalization in training mode."""
    given = call.given(inputs)
    old, by_instance = (given["running_mean"], given["running_var"]), "use_input_stats" in given
    return tuple(_moved_statistics(b, given["input"], old, given["momentum"], by_instance))


@aten("_native_batch_norm_legit_functional")
def batch_norm_functional(
    b: Builder,
    x: Converted,
    weight: Var | None,
    bias: Var | None,
    running_mean: Var,
    running_var: Var,
    training: bool,
    momentum: Any,
    eps: float,
) -> tuple[Var, ...]:
    old = [running_mean, running_var]
    new = _moved_statistics(b, x, old, momentum) if training else old
    return (*batch_norm(b, x, weight, bias, training, momentum, eps, *old), *new)


@aten("_weight_norm")
def weight_norm(b: Builder, x: Precise, g: Precise, dim: int = 0) -> Var:
    """A `dim` of -1 is the norm of the whole tensor."""
    kept = None if dim == -1 else c.axis_of(x, dim)
    return x * (g / p_norm(b, x, 2, [at for at in range(rank_of(x)) if at != kept], keep=True))
