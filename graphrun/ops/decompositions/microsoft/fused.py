"""The fused float ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.ir.builder import Builder, Var
from graphrun.ops.decompositions.microsoft.widening import lowering
from graphrun.ops.decompositions.standard.normalization import axes_from, stashed
from graphrun.ops.microsoft import fused, normalization
from graphrun.ops.portable import cast_like, plus, rank_of


def _activated(b: Builder, x: Var, activation: str, parameters: dict[str, Any]) -> Var:
    if activation == "Clip":
        return b.Clip(x, parameters["min"], parameters["max"])
    return b.emit(activation, x, **parameters) if activation else x


@lowering(fused.fused_conv)
def _fused_conv(
    b: Builder,
    x: Var,
    w: Var,
    bias: Var | None = None,
    addend: Var | None = None,
    *,
    activation: str,
    activation_params: Sequence[float],
    **geometry: Any,
) -> Var:
    parameters = fused.conv_activation(activation, activation_params)
    return _activated(b, plus(b.Conv(x, w, bias, **geometry), addend), activation, parameters)


@lowering(fused.fused_gemm)
def _fused_gemm(b: Builder, *inputs: Var | None, activation: str, **attributes: Any) -> Var:
    given = {name: attributes.pop(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    parameters = fused.gemm_activation(activation, **given)
    return _activated(b, b.Gemm(*inputs, **attributes), activation, parameters)


@lowering(fused.fused_matmul)
def _fused_matmul(b: Builder, left: Var, right: Var, *, alpha: float, **flags: int) -> Var:
    def transposed(x: Var, matrices: int, batch: int) -> Var:
        if not (matrices or batch):
            return x
        order = fused.transposed_axes(rank_of(x), matrices, batch)
        return b.Transpose(x, perm=order)

    left = transposed(left, flags["transA"], flags["transBatchA"])
    y = left @ transposed(right, flags["transB"], flags["transBatchB"])
    return y if alpha == 1 else y * alpha


@lowering(fused.gelu)
def _gelu(b: Builder, x: Var) -> Var:
    return b.Gelu(x)


@lowering(fused.bias_gelu)
def _bias_gelu(b: Builder, x: Var, bias: Var) -> Var:
    return b.Gelu(x + bias)


@lowering(fused.fast_gelu)
def _fast_gelu(b: Builder, x: Var, bias: Var | None = None) -> Var:
    return b.Gelu(plus(x, bias), approximate="tanh")


@lowering(fused.quick_gelu)
def _quick_gelu(b: Builder, x: Var, *, alpha: float) -> Var:
    return x * b.Sigmoid(x * alpha)


def _inverse_root_mean_square(b: Builder, x: Var, epsilon: float, axis: int = -1) -> Var:
    return b.Reciprocal(b.Sqrt(b.ReduceMean(x * x, axes_from(axis, x)) + epsilon))


@lowering(normalization.simplified_layer_normalization)
def _simplified_layer_normalization(
    b: Builder, x: Var, scale: Var, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Var, Var]:
    x = stashed(x, stash_type)
    inverse = _inverse_root_mean_square(b, x, epsilon, axis)
    y = x * inverse * cast_like(b, scale, x)
    return cast_like(b, y, scale), b.Cast(inverse, to=stash_type)


@lowering(normalization.skip_layer_normalization)
def _skip_layer_normalization(
    b: Builder,
    x: Var,
    skip: Var,
    gamma: Var,
    beta: Var | None = None,
    bias: Var | None = None,
    *,
    epsilon: float,
) -> tuple[Var, ...]:
    total = plus(x + skip, bias)
    return *b.LayerNormalization(total, gamma, beta, epsilon=epsilon, outputs=3), total


@lowering(normalization.skip_simplified_layer_normalization)
def _skip_simplified_layer_normalization(
    b: Builder, x: Var, skip: Var, gamma: Var, bias: Var | None = None, *, epsilon: float
) -> tuple[Var, ...]:
    total = plus(x + skip, bias)
    inverse = _inverse_root_mean_square(b, total, epsilon)
    mean = b.ConstantOfShape(b.Shape(inverse))
    return total * inverse * gamma, mean, inverse.astype(np.float32), total
