"""Multi-head attention, with or without its input projection, and rotary embeddings."""

from collections.abc import Sequence

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops import attention as standard
from graphrun.ops.attention import merge_heads, split_heads
from graphrun.ops.linalg import matmul
from graphrun.ops.microsoft.fused import biased
from graphrun.ops.microsoft.quantized_products import matmul_integer_to_float
from graphrun.ops.microsoft.typed import (
    Integers,
    OtherQuantizedTensor,
    QuantizedTensor,
    Real,
    UnsupportedInput,
    microsoft_op,
    refuse,
)
from graphrun.ops.operands import check_broadcasts, check_indices, check_rank, check_shape
from graphrun.ops.registry import Trait

# A masked key's score is lowered by this much. So where all are masked, none is.
_MASK_FILTER_VALUE = -10000.0


def _unmasked(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Which keys are visible, from flags per key or pair, or from each sample's end and start."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise GraphrunError(f"graphrun does not support a mask of shape {list(mask.shape)}")
    key, bounds = np.arange(keys), mask.reshape(-1, 1, 1, 1)
    return (key < bounds[:batch]) & (key >= (bounds[batch:] if len(mask) > batch else 0))


def _attend(
    qkv: Sequence[Tensor],
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and all the keys and values so far. `qkv` have their heads split."""
    q, k, v = qkv
    keys = k.shape[2] + (0 if past[0] is None else past[0].shape[2])
    shape = (*q.shape[:3], keys)
    check_broadcasts("attention_bias", bias, shape)
    if mask is not None:
        penalty = np.where(_unmasked(mask, len(q), keys), 0, mask_filter_value).astype(q.dtype)
        check_broadcasts("mask", penalty, shape)
        bias = penalty if bias is None else bias + penalty
    if bias is not None:  # The standard op would pad a short last axis, not stretch it.
        bias = np.broadcast_to(bias, (*bias.shape[:-1], keys))
    is_causal = unidirectional and q.shape[2] > 1
    y, k, v, _ = standard.attention(q, k, v, bias, *past, scale=scale or None, is_causal=is_causal)
    return merge_heads(y), k, v


def _split_projection(x: Tensor, widths: Sequence[int] | None, heads: int) -> list[Tensor]:
    check_rank("input", x, 3)
    widths = widths or [x.shape[2] // 3] * 3
    fits = len(widths) == 3 and min(widths) > 0 and sum(widths) == x.shape[2]
    require(fits, f"its {x.shape[2]} projected features do not split into Q, K and V")
    parts = np.split(x, np.cumsum(widths[:2]), axis=2)
    return [split_heads(name, part, heads) for name, part in zip("QKV", parts, strict=True)]


def _unstacked(past: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if past is None:
        return None, None
    require(past.ndim == 5 and len(past) == 2, "its past must be a stack of keys and values")
    return past[0], past[1]


@microsoft_op("Attention", Trait.SPECIALIZED)
def attention(
    x: Real,
    weights: Real,
    bias: Real | None = None,
    mask_index: Integers | None = None,
    past: Real | None = None,
    attention_bias: Real | None = None,
    past_sequence_length: UnsupportedInput | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Real, Real]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    check_rank("weights", weights, 2)
    qkv = _split_projection(biased(matmul(x, weights), bias), qkv_hidden_sizes, num_heads)
    y, k, v = _attend(
        qkv, _unstacked(past), mask_index, attention_bias, mask_filter_value, scale, unidirectional
    )
    if output_count == 1:
        return y, np.zeros(0, y.dtype)
    require(k.shape == v.shape, "for the output present, its keys and values must be equally wide")
    return y, np.stack([k, v])


@microsoft_op("QAttention", Trait.SPECIALIZED)
def quantized_attention(
    x: QuantizedTensor,
    weights: OtherQuantizedTensor,
    bias: Real,
    x_scale: Real,
    weight_scale: Real,
    mask_index: Integers | None = None,
    x_zero_point: QuantizedTensor | None = None,
    weight_zero_point: OtherQuantizedTensor | None = None,
    past: Real | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Real, Real]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    qkv = _split_projection(projected, None, num_heads)
    y, k, v = _attend(
        qkv, _unstacked(past), mask_index, None, mask_filter_value, scale, unidirectional
    )
    return y, np.stack([k, v])


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    """Q, K and V apart. Packed ones come as [batch, sequence, heads, 2 or 3, features]."""
    parts = []
    for given in (query, key, value):
        if given is not None and given.ndim == 5:
            parts += [merge_heads(part) for part in given.transpose(3, 0, 2, 1, 4)]
        elif given is not None:
            parts.append(given)
    require(len(parts) == 3, "it needs a query, a key and a value, packed or apart")
    return parts


@microsoft_op("MultiHeadAttention", Trait.SPECIALIZED)
def multi_head_attention(
    query: Real,
    key: Real | None = None,
    value: Real | None = None,
    bias: Real | None = None,
    key_padding_mask: Integers | None = None,
    attention_bias: Real | None = None,
    past_key: Real | None = None,
    past_value: Real | None = None,
    past_sequence_length: UnsupportedInput | None = None,
    cache_indirection: UnsupportedInput | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Real, Real, Real]:
    """A key and value of rank 4 come from a cache, and so have had their bias."""
    parts = _unpacked(query, key, value)
    qkv = [split_heads(name, part, num_heads) for name, part in zip("QKV", parts, strict=True)]
    if bias is not None:
        ends = np.cumsum([num_heads * part.shape[3] for part in qkv])
        check_shape("bias", bias, (int(ends[-1]),))
        for at, share in enumerate(np.split(bias, ends[:2])):
            if parts[at].ndim == 3:
                qkv[at] = qkv[at] + share.reshape(num_heads, 1, qkv[at].shape[3])
    past = past_key, past_value
    return _attend(
        qkv, past, key_padding_mask, attention_bias, mask_filter_value, scale, unidirectional
    )


@microsoft_op("RotaryEmbedding", Trait.SPECIALIZED)
def rotary_embedding(
    x: Real,
    position_ids: Integers,
    cos_cache: Real,
    sin_cache: Real,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Real:
    """A single position id is that of the first token."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    require(x.ndim in (3, 4), f"its input must have rank 3 or 4, not {x.ndim}")
    check_rank("cos_cache", cos_cache, 2)
    check_shape("sin_cache", sin_cache, cos_cache.shape)
    width = rotary_embedding_dim or 2 * cos_cache.shape[1]
    require(width > 0, "it has no features to rotate")
    if position_ids.ndim < 2 and position_ids.size == 1:
        position_ids = position_ids.reshape(1, 1) + np.arange(x.shape[-2])
    return standard.rotary_embedding(
        x,
        cos_cache[:, : width // 2],
        sin_cache[:, : width // 2],
        position_ids,
        num_heads=num_heads or x.shape[-1] // width,
        rotary_embedding_dim=width,
        interleaved=interleaved,
    )


def position_streams(section: Sequence[int], layout: int) -> Tensor:
    """For each rotated pair, whether its angle comes from time (0), height (1) or width (2)."""
    require(len(section) == 3 and min(section) >= 0, "its mrope_section must be three sizes")
    require(layout in (0, 1), "its mrope_layout must be 0 or 1")
    reserve([sum(section)], 8)
    if not layout:
        return np.repeat(np.arange(3), section)
    turn, stream = np.divmod(np.arange(sum(section)), 3)
    return np.where(turn < np.take(section, stream), stream, 0)


@microsoft_op("MRotaryEmbedding", Trait.SPECIALIZED)
def multimodal_rotary_embedding(
    x: Real,
    position_ids: Integers,
    cos_cache: Real,
    sin_cache: Real,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Real:
    """A rotary embedding in which each token has three positions."""
    refuse(is_packed_batching=is_packed_batching)
    streams = position_streams(mrope_section, mrope_layout)
    require(position_ids.ndim == len(position_ids) == 3, "it needs three matrices of position_ids")
    check_rank("cos_cache", cos_cache, 2)
    check_indices("position_ids", position_ids, len(cos_cache))
    places = np.moveaxis(position_ids[streams], 0, -1), np.arange(len(streams))
    return standard.rotary_embedding(
        x,
        cos_cache[places] * scale,
        sin_cache[places] * scale,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
        interleaved=interleaved,
    )
