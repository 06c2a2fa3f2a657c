"""Attention over a cache of keys and values, in which each sample has its own length."""

from __future__ import annotations

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.attention import (
    attention_scores,
    grouped_product,
    masked_softmax,
    merge_heads,
    split_heads,
)
from graphrun.ops.common import scalar
from graphrun.ops.microsoft.attention import rotary_embedding
from graphrun.ops.microsoft.normalization import root_mean_normalized
from graphrun.ops.microsoft.typed import Integers, Real, Unsupported, microsoft_op, refuse
from graphrun.ops.operands import check_broadcasts, check_indices, check_rank, check_shape


@microsoft_op("GroupQueryAttention")
def group_query_attention(
    query: Real,
    key: Real | None,
    value: Real | None,
    past_key: Real | None,
    past_value: Real | None,
    seqlens_k: Integers,
    total_sequence_length: Integers,
    cos_cache: Real | None = None,
    sin_cache: Real | None = None,
    position_ids: Integers | None = None,
    attention_bias: Real | None = None,
    head_sink: Real | None = None,
    k_scale: Unsupported | None = None,
    v_scale: Unsupported | None = None,
    q_norm_weight: Real | None = None,
    k_norm_weight: Real | None = None,
    query_seqlens: Unsupported | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Real, Real, Real]:
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(kv_cache_bit_width=kv_cache_bit_width, qk_output=qk_output)
    refuse(sliding_window_cache=sliding_window_cache)
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    total = scalar("total_sequence_length", total_sequence_length)
    lengths, places = _places(seqlens_k, total, len(q), q.shape[2])
    if q_norm_weight is not None:
        q = root_mean_normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)[0]
    if k_norm_weight is not None:
        k = root_mean_normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)[0]
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise GraphrunError("with do_rotary, it needs cos_cache and sin_cache")
        angles = places if position_ids is None else position_ids, cos_cache, sin_cache
        q, k = (rotary_embedding(x, *angles, interleaved=rotary_interleaved) for x in (q, k))
    require((past_key is None) == (past_value is None), "it needs past_key and past_value together")
    keys, values = _cached(past_key, k, places, total), _cached(past_value, v, places, total)

    scores = attention_scores(q, keys[:, :, :total], scale or None)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        check_broadcasts("attention_bias", attention_bias, scores.shape)
        scores += attention_bias
    np.copyto(scores, -np.inf, where=~_visible(lengths, places, total, causal, local_window_size))
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(num_heads, q.dtype)
    weights = _softmax_with_sink(scores, head_sink)
    return merge_heads(grouped_product(weights, values[:, :, :total])), keys, values


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[Tensor]:
    check_rank("query", query, 3)
    require(heads > 0 and kv_heads > 0, "its num_heads and kv_num_heads must be positive")
    if key is None and value is None:
        packed = split_heads("packed query", query, heads + 2 * kv_heads)
        return np.split(packed, [heads, heads + kv_heads], axis=1)
    if key is None or value is None:
        raise GraphrunError("it needs key and value together")
    q = split_heads("query", query, heads)
    check_shape("key", key, (*query.shape[:2], kv_heads * q.shape[3]))
    check_shape("value", value, key.shape)
    return [q, split_heads("key", key, kv_heads), split_heads("value", value, kv_heads)]


def _places(seqlens_k: Tensor, total: int, batch: int, new: int) -> tuple[Tensor, Tensor]:
    """Each sample's length with its new tokens, and the places of those in the cache.

    The first prompt starts at 0, and may be padded on the right. Later tokens end at the length.
    """
    require(total >= new, f"its total_sequence_length is {total}, but it has {new} new tokens")
    require(seqlens_k.size == batch, f"its seqlens_k needs {batch} items, one for each sample")
    check_indices("seqlens_k", seqlens_k, total)
    lengths = seqlens_k.reshape(batch, 1).astype(np.int64) + 1
    starts = np.zeros_like(lengths) if total == new else lengths - new
    require((starts >= 0).all(), "its seqlens_k leaves no room for the new tokens")
    return lengths, starts + np.arange(new)


def _cached(past: Tensor | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The past, then the new tokens, then zeros up to the longer of `total` and the past."""
    batch, heads, _, features = new.shape
    past = new[:, :, :0] if past is None else past
    check_rank("past", past, 4)
    check_shape("past", past, (batch, heads, past.shape[2], features))
    require(total - new.shape[2] <= past.shape[2], f"its past is too short for a total of {total}")
    shape = batch, heads, max(total, past.shape[2]), features
    reserve(shape, new.itemsize)
    present = np.zeros(shape, new.dtype)
    for sample, start in enumerate(places.min(1, initial=total).tolist()):
        present[sample, :, :start] = past[sample, :, :start]
        present[sample, :, start : start + new.shape[2]] = new[sample]
    return present


def _visible(lengths: Tensor, places: Tensor, total: int, causal: int, window: int) -> Tensor:
    require(causal or window < 0, "its local_window_size needs causal=1")
    key, query = np.arange(total), places[:, None, :, None]
    visible = key < lengths[:, None, None]
    if causal:
        visible = visible & (key <= query)
    return visible & (key > query - window) if window >= 0 else visible


def _softmax_with_sink(scores: Tensor, sink: Tensor | None) -> Tensor:
    """A sink is the score of one more key, which has no value."""
    if sink is None:
        return masked_softmax(scores)
    check_shape("head_sink", sink, scores.shape[1:2])
    column = np.broadcast_to(sink[:, None, None], (*scores.shape[:3], 1))
    return masked_softmax(np.concatenate([scores, column], axis=3))[..., :-1]
