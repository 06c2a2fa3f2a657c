"""Layer normalization fused with the sums that come before it."""

from __future__ import annotations

import math

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import normal_axis
from graphrun.ops.microsoft.fused import biased
from graphrun.ops.microsoft.typed import Integers, OtherReal, QuantizedTensor, Real, microsoft_op
from graphrun.ops.normalization import layer_normalization
from graphrun.ops.operands import (
    at_least,
    check_broadcasts,
    check_indices,
    check_rank,
    check_shape,
    float_type,
)
from graphrun.ops.quantization.integer import dequantized
from graphrun.ops.registry import Trait, op


def root_mean_normalized(
    x: Tensor, scale: Tensor, epsilon: float, axis: int = -1
) -> tuple[Tensor, Tensor]:
    """RMSNormalization's result, and the inverse of the root that it divides by."""
    check_broadcasts("scale", scale, x.shape)
    axes = tuple(range(normal_axis(axis, x.ndim), x.ndim))
    squares = np.square(x).sum(axes, keepdims=True)
    inverse = 1 / np.sqrt(squares / math.prod(x.shape[axis:]) + epsilon)
    return x * inverse * scale, inverse


@op("SimplifiedLayerNormalization", widen=True)
def simplified_layer_normalization(
    x: OtherReal, scale: Real, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Real, Tensor]:
    stash = float_type("stash_type", stash_type)
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    y, inverse = root_mean_normalized(at_least(wide, stash), scale, epsilon, axis)
    return y.astype(scale.dtype, copy=False), inverse.astype(stash)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    check_broadcasts("skip", skip, x.shape)
    return biased(x + skip, bias)


@microsoft_op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Real,
    skip: Real,
    gamma: Real,
    beta: Real | None = None,
    bias: Real | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Real, Tensor, Tensor, Real]:
    total = _skip_sum(x, skip, bias)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@microsoft_op("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Real, skip: Real, gamma: Real, bias: Real | None = None, *, epsilon: float = 1e-12
) -> tuple[Real, Tensor, Tensor, Real]:
    """The second output is the mean that was taken away, which here is 0."""
    total = _skip_sum(x, skip, bias)
    y, inverse = root_mean_normalized(total, gamma, epsilon)
    return y, np.zeros(inverse.shape, np.float32), inverse.astype(np.float32), total


def _embedded(name: str, ids: Tensor, table: Tensor) -> Tensor:
    check_rank(f"table for {name}", table, 2)
    check_indices(name, ids, len(table))
    reserve((*ids.shape, table.shape[1]), 4)
    return table[ids]


def _embeddings(
    input_ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """The tokens' rows in each table that is given."""
    check_rank("input_ids", input_ids, 2)
    check_shape("segment_ids", segment_ids, input_ids.shape)
    check_broadcasts("position_ids", position_ids, input_ids.shape)
    require((segment_ids is None) == (segments is None), "it needs segment ids and table together")
    position_ids = np.arange(input_ids.shape[1]) if position_ids is None else position_ids
    rows = [
        _embedded("input_ids", input_ids, words),
        _embedded("position_ids", position_ids, positions),
    ]
    if segment_ids is not None and segments is not None:
        rows.append(_embedded("segment_ids", segment_ids, segments))
    require(len({part.shape[-1] for part in rows}) == 1, "its tables differ in width")
    return rows


def _token_counts(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    check_shape("mask", mask, input_ids.shape)
    return np.zeros(len(input_ids), np.int32) if mask is None else (mask == 1).sum(1, np.int32)


@microsoft_op("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Integers,
    segment_ids: Integers | None,
    words: Real,
    positions: Real,
    segments: Real | None,
    gamma: Real,
    beta: Real,
    mask: Integers | None = None,
    position_ids: Integers | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Real, Tensor, Real]:
    """`mask_index_type` is only a hint for shape inference."""
    first, *rest = _embeddings(input_ids, position_ids, segment_ids, words, positions, segments)
    total = sum(rest, first)
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return y, _token_counts(input_ids, mask), total


@microsoft_op("QEmbedLayerNormalization", Trait.SPECIALIZED)
def quantized_embed_layer_normalization(
    input_ids: Integers,
    segment_ids: Integers | None,
    words: QuantizedTensor,
    positions: QuantizedTensor,
    segments: QuantizedTensor | None,
    gamma: QuantizedTensor,
    beta: QuantizedTensor,
    mask: Integers | None,
    word_scale: Real,
    position_scale: Real,
    segment_scale: Real | None,
    gamma_scale: Real,
    beta_scale: Real,
    word_zero_point: QuantizedTensor,
    position_zero_point: QuantizedTensor,
    segment_zero_point: QuantizedTensor | None,
    gamma_zero_point: QuantizedTensor,
    beta_zero_point: QuantizedTensor,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Real, Tensor]:
    rows = _embeddings(input_ids, None, segment_ids, words, positions, segments)
    require((segments is None) == (segment_scale is None), "its segment table needs a scale")
    total = dequantized(rows[0], word_scale, word_zero_point)
    total += dequantized(rows[1], position_scale, position_zero_point)
    if segment_scale is not None:
        total += dequantized(rows[2], segment_scale, segment_zero_point)
    gamma = dequantized(gamma, gamma_scale, gamma_zero_point)
    beta = dequantized(beta, beta_scale, beta_zero_point)
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return y, _token_counts(input_ids, mask)
