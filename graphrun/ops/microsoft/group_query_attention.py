"""Attention over a cache of keys and values, in which each sample has its own length."""

from __future__ import annotations

from typing import Annotated, TypeAlias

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
from graphrun.ops.microsoft.kv_cache import Codec, appended, evicted, window_of
from graphrun.ops.microsoft.normalization import root_mean_normalized
from graphrun.ops.microsoft.typed import (
    Floats,
    Integers,
    Real,
    UnsupportedInput,
    microsoft_op,
    refuse,
)
from graphrun.ops.operands import check_broadcasts, check_indices, check_rank, check_shape
from graphrun.ops.registry import Trait
from graphrun.ops.signature import Constraint

Cached: TypeAlias = Annotated[Tensor, Constraint("float float16 bfloat16 double int8 uint8", "C")]


@microsoft_op("GroupQueryAttention", Trait.SPECIALIZED)
def group_query_attention(
    query: Real,
    key: Real | None,
    value: Real | None,
    past_key: Cached | None,
    past_value: Cached | None,
    seqlens_k: Integers,
    total_sequence_length: Integers,
    cos_cache: Real | None = None,
    sin_cache: Real | None = None,
    position_ids: Integers | None = None,
    attention_bias: Real | None = None,
    head_sink: Real | None = None,
    k_scale: Floats | None = None,
    v_scale: Floats | None = None,
    q_norm_weight: Real | None = None,
    k_norm_weight: Real | None = None,
    query_seqlens: UnsupportedInput | None = None,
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
    """A key and value of no tokens mean that the cache, another layer's, has them already."""
    refuse(qk_output=qk_output)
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
        at = _positions(position_ids, places, total)
        q, k = (
            rotary_embedding(
                x, at[:, : x.shape[2]], cos_cache, sin_cache, interleaved=rotary_interleaved
            )
            for x in (q, k)
        )
    require((past_key is None) == (past_value is None), "it needs past_key and past_value together")
    check_broadcasts("attention_bias", attention_bias, (*q.shape[:3], total))

    # From here on, places count from the cache's first row.
    if sliding_window_cache:
        room = 0 if past_key is None else past_key.shape[2]
        require(0 < local_window_size <= room, "its past must have room for local_window_size")
        dropped = evicted(places[:, :1], room, local_window_size)
        to_drop = evicted(lengths, room, local_window_size) - dropped
        lengths, places = lengths - dropped, places - dropped
        total = int(places.max(initial=0)) + 1
        if attention_bias is not None:
            attention_bias = window_of(attention_bias, dropped, total, axis=3)
    k_codec = Codec(k_quant_type, k_scale, kv_cache_bit_width, k)
    v_codec = Codec(v_quant_type, v_scale, kv_cache_bit_width, v)
    starts = places.min(1, initial=total) if k.shape[2] else lengths[:, 0]
    keys = appended(past_key, k_codec.encoded(k), starts, total)
    values = appended(past_value, v_codec.encoded(v), starts, total)

    scores = attention_scores(q, k_codec.decoded(keys[:, :, :total]), scale or None)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        scores += attention_bias
    np.copyto(scores, -np.inf, where=~_visible(lengths, places, total, causal, local_window_size))
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(num_heads, q.dtype)
    y = grouped_product(
        _softmax_with_sink(scores, head_sink), v_codec.decoded(values[:, :, :total])
    )
    if sliding_window_cache:
        keys, values = (window_of(cache, to_drop, room, axis=2) for cache in (keys, values))
    return merge_heads(y), keys, values


@microsoft_op("SparseAttention", Trait.SPECIALIZED)
def sparse_attention(
    query: Real,
    key: Real | None,
    value: Real | None,
    past_key: Real,
    past_value: Real,
    row_starts: Integers,
    columns: Integers,
    total_sequence_length: Integers,
    lengths: Integers,
    cos_cache: Real | None = None,
    sin_cache: Real | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> tuple[Real, Real, Real]:
    """Heads take turns at the layouts, which list the blocks of keys that each block sees."""
    check_rank("block_row_indices", row_starts, 2)
    check_rank("block_col_indices", columns, 2)
    require(sparse_block_size > 0, "its sparse_block_size must be positive")
    total, count = scalar("total_sequence_length", total_sequence_length), row_starts.shape[1] - 1
    require(total <= count * sparse_block_size, f"its layouts are too small for {total} tokens")
    _, places = _places(lengths - 1, total, len(query), query.shape[1])
    reserve((num_heads, max(places.size * total, count * count)), query.itemsize)
    biases = np.full((len(row_starts), count, count), -np.inf, query.dtype)
    for bias, starts, listed in zip(biases, row_starts, columns, strict=True):
        listed = listed[: starts[-1]]
        check_indices("block_col_indices", listed, count)
        bias[np.searchsorted(starts[1:], np.arange(len(listed)), "right"), listed] = 0
    layouts = np.arange(num_heads)[:, None, None] % len(biases)
    blocks = places[:, None, :, None] // sparse_block_size, np.arange(total) // sparse_block_size
    return group_query_attention(
        query,
        key,
        value,
        past_key,
        past_value,
        lengths - 1,
        total_sequence_length,
        cos_cache,
        sin_cache,
        attention_bias=biases[layouts, *blocks],
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        scale=scale,
    )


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
    tokens = query.shape[1] if key.size else 0
    check_shape("key", key, (len(query), tokens, kv_heads * q.shape[3]))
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


def _positions(given: Tensor | None, places: Tensor, total: int) -> Tensor:
    """The rotary positions. On the first prompt, onnxruntime counts on from the first id."""
    if given is None:
        return places
    check_rank("position_ids", given, 2)
    new = places.shape[1]
    require(given.shape[1] >= new, f"its position_ids must have {new} columns")
    return given[:1, :1] + places if total == new else given[:, :new]


def _visible(lengths: Tensor, places: Tensor, total: int, causal: int, window: int) -> Tensor:
    require(causal or window < 0, "its local_window_size needs causal=1")
    key, query = np.arange(total), places[:, None, :, None]
    visible = key < lengths[:, None, None]
    if causal:
        visible = visible & (key <= query)
    return visible & (key > query - window) if window >= 0 else visible


def _softmax_with_sink(scores: Tensor, sink: Tensor | None) -> Tensor:
    """Softmax with an attention sink: the score of one more key, which has no value."""
    if sink is None:
        return masked_softmax(scores)
    check_shape("head_sink", sink, scores.shape[1:2])
    column = np.broadcast_to(sink[:, None, None], (*scores.shape[:3], 1))
    return masked_softmax(np.concatenate([scores, column], axis=3))[..., :-1]
