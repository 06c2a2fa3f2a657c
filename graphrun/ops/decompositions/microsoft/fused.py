"""Fused products, activations and normalizations."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphrun.ir.builder import Builder, Var
from graphrun.ops.decompositions.microsoft.common import lowering
from graphrun.ops.decompositions.microsoft.quantized import dequantized
from graphrun.ops.decompositions.standard.normalization import axes_from, stashed
from graphrun.ops.microsoft import extras, fused, normalization
from graphrun.ops.portable import fitting, plus, rank_of, size_of, zeros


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
@lowering(extras.transpose_matmul)
def _fused_matmul(b: Builder, left: Var, right: Var, *, alpha: float, **flags: int) -> Var:
    def transposed(x: Var, matrices: int, batch: int) -> Var:
        if not (matrices or batch):
            return x
        order = fused.transposed_axes(rank_of(x), matrices, batch)
        return b.Transpose(x, perm=order)

    left = transposed(left, flags["transA"], flags.get("transBatchA", 0))
    y = left @ transposed(right, flags["transB"], flags.get("transBatchB", 0))
    return y if alpha == 1 else y * alpha


@lowering(fused.gelu)
def _gelu(b: Builder, x: Var) -> Var:
    return b.Gelu(x)


def _biased(x: Var, bias: Var | None) -> Var:
    return x if bias is None else x + fitting("its bias", bias, x)


@lowering(fused.bias_gelu)
def _bias_gelu(b: Builder, x: Var, bias: Var) -> Var:
    return b.Gelu(_biased(x, bias))


@lowering(fused.fast_gelu)
def _fast_gelu(b: Builder, x: Var, bias: Var | None = None) -> Var:
    return b.Gelu(_biased(x, bias), approximate="tanh")


@lowering(fused.quick_gelu)
def _quick_gelu(b: Builder, x: Var, *, alpha: float) -> Var:
    return x * b.Sigmoid(x * alpha)


def _inverse_root_mean_square(b: Builder, x: Var, epsilon: float, axis: int = -1) -> Var:
    return b.Reciprocal(b.Sqrt(b.ReduceMean(x * x, axes_from(axis, x)) + epsilon))


@lowering(normalization.simplified_layer_normalization)
def _simplified_layer_normalization(
    b: Builder, x: Var, scale: Var, *, axis: int, epsilon: float, stash_type: int, output_count: int
) -> list[Var]:
    y = b.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type, opset=23)
    if output_count == 1:
        return [y]
    inverse = _inverse_root_mean_square(b, stashed(x, stash_type), epsilon, axis)
    return [y, b.Cast(inverse, to=stash_type)]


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
    total = _biased(x + fitting("its skip", skip, x), bias)
    return *b.LayerNormalization(total, gamma, beta, epsilon=epsilon, outputs=3), total


@lowering(normalization.skip_simplified_layer_normalization)
def _skip_simplified_layer_normalization(
    b: Builder, x: Var, skip: Var, gamma: Var, bias: Var | None = None, *, epsilon: float
) -> tuple[Var, ...]:
    total = _biased(x + fitting("its skip", skip, x), bias)
    inverse = _inverse_root_mean_square(b, total, epsilon)
    mean = b.ConstantOfShape(b.Shape(inverse))
    y = b.RMSNormalization(total, gamma, epsilon=epsilon, opset=23)
    return y, mean, inverse.astype(np.float32), total


def _embedded(
    b: Builder, ids: Sequence[Var | None], tables: Sequence[Var | None]
) -> list[Var | None]:
    """The rows for words, positions and segments. Positions count from 0 unless they are given."""
    words, positions, segments = ids
    assert words is not None
    positions = b.Range(0, size_of(b, words, 1), 1) if positions is None else positions
    pairs = zip(tables, (words, positions, segments), strict=True)
    return [None if table is None else b.Gather(table, at) for table, at in pairs]


def _token_counts(b: Builder, ids: Var, mask: Var | None) -> Var:
    if mask is None:
        return zeros(b, [size_of(b, ids, 0)], np.int32)
    return b.ReduceSum(b.Equal(mask, 1).astype(np.int32), [1], keepdims=0)


@lowering(normalization.embed_layer_normalization)
def _embed_layer_normalization(
    b: Builder,
    ids: Var,
    segment_ids: Var | None,
    words: Var,
    positions: Var,
    segments: Var | None,
    gamma: Var,
    beta: Var,
    mask: Var | None,
    position_ids: Var | None,
    *,
    epsilon: float,
    mask_index_type: int,
) -> tuple[Var, ...]:
    rows = _embedded(b, (ids, position_ids, segment_ids), (words, positions, segments))
    total = reduce(operator.add, [part for part in rows if part is not None])
    y = b.LayerNormalization(total, gamma, beta, epsilon=epsilon)
    return y, _token_counts(b, ids, mask), total


@lowering(normalization.quantized_embed_layer_normalization)
def _quantized_embed_layer_normalization(
    b: Builder,
    ids: Var,
    segment_ids: Var | None,
    *inputs: Any,
    epsilon: float,
    mask_index_type: int,
) -> tuple[Var, Var]:
    integers = *_embedded(b, (ids, None, segment_ids), inputs[:3]), *inputs[3:5]
    mask, scales, zero_points = inputs[5], inputs[6:11], inputs[11:]
    *rows, gamma, beta = (
        dequantized(b, x, *parameters)
        for x, *parameters in zip(integers, scales, zero_points, strict=True)
        if x is not None
    )
    y = b.LayerNormalization(reduce(operator.add, rows), gamma, beta, epsilon=epsilon)
    return y, _token_counts(b, ids, mask)
