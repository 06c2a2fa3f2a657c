"""Softmax attention and rotary embeddings. Inside, all is [batch, heads, sequence, features]."""

import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import if_decidable
from graphrun.limits import reserve
from graphrun.ops.binding import Body
from graphrun.ops.common import Shape, Shaped
from graphrun.ops.linalg import matmul
from graphrun.ops.operands import (
    at_least,
    check_broadcasts,
    check_indices,
    check_rank,
    check_shape,
    float_type,
)
from graphrun.ops.patches import padded
from graphrun.ops.registry import op, shape_function


def split_heads(name: str, x: Tensor, heads: int | None) -> Tensor:
    """[batch, sequence, heads * features] as [batch, heads, sequence, features]."""
    if x.ndim == 4:
        require(not heads or heads == x.shape[1], f"its {name} does not have {heads} heads")
        return x
    require(x.ndim == 3, f"its {name} must have rank 3 or 4, not {x.ndim}")
    if not heads or heads < 0 or x.shape[2] % heads:
        raise GraphrunError(
            f"its {name} has rank 3, so it needs a number of heads that divides {x.shape[2]}"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * features)


def attention_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """The scaled product of each query with each key."""
    check_shape("K", k, (len(q), *k.shape[1:3], q.shape[3]))
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[3], 1))
    return grouped_product(q * scale, k.mT)


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where each head of `b` serves a run of adjacent heads of `a`."""
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    require(groups and heads % groups == 0, f"its {heads} query heads cannot share {groups} others")
    stacked = a.reshape(batch, groups, heads // groups * rows, depth)
    return matmul(stacked, b).reshape(batch, heads, rows, b.shape[3])


def masked_softmax(scores: Tensor) -> Tensor:
    """Softmax over the last axis. A row that is all masked gives zeros, not NaN."""
    if not scores.size:
        return scores
    peak = scores.max(-1, keepdims=True)
    masked = peak == -np.inf
    y = scores - np.where(masked, 0, peak)
    np.exp(y, out=y)
    y /= np.where(masked, 1, y.sum(-1, keepdims=True))
    return y


@op("Attention", since=23, widen=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require(q.ndim == k.ndim == v.ndim, "its Q, K and V must have the same rank")
    require(0 <= qk_matmul_output_mode <= 3, "its qk_matmul_output_mode must be 0, 1, 2 or 3")
    require(min(left_window_size, right_window_size) >= -1, "its window sizes must be -1 or more")
    require((past_key is None) == (past_value is None), "it needs past_key and past_value together")
    require(past_key is None or key_counts is None, "it cannot take nonpad_kv_seqlen with a past")
    queries = split_heads("Q", q, q_num_heads)
    keys = _extended("past_key", past_key, split_heads("K", k, kv_num_heads))
    values = _extended("past_value", past_value, split_heads("V", v, kv_num_heads))
    check_shape("V", values, keys.shape[:3] + values.shape[3:])
    raw = attention_scores(queries, keys, scale)
    capped = softcap * np.tanh(raw / softcap) if softcap else raw
    past_length = 0 if past_key is None else past_key.shape[2]
    ahead = 0 if is_causal else right_window_size
    visible = _visible_keys(raw.shape, past_length, key_counts, left_window_size, ahead)
    biased = _masked(capped, mask, visible)
    precise = at_least(biased, _precision(softmax_precision, raw))
    weights = masked_softmax(precise).astype(raw.dtype, copy=False)
    y = grouped_product(weights, values).astype(raw.dtype, copy=False)
    stage = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return merge_heads(y) if q.ndim == 3 else y, keys, values, stage


@shape_function(attention)
def attention_shapes(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    mask: Shaped | None = None,
    past_key: Shaped | None = None,
    *others: Shaped | None,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    **_: Any,
) -> list[Shape] | None:
    """The outputs' shapes. ONNX's own inference uses 0 for a size that it does not know."""

    def by_head(x: Shaped, heads: int) -> Shape:
        return x.shape if x.ndim == 4 else (x.shape[0], heads, x.shape[1], x.shape[2] // heads)

    with if_decidable:
        queries, keys = by_head(q, q_num_heads), by_head(k, kv_num_heads)
        width = by_head(v, kv_num_heads)[3]
        total = keys[2] + (0 if past_key is None else past_key.shape[2])
        y = (*queries[:3], width) if q.ndim == 4 else (*q.shape[:2], queries[1] * width)
        return [y, (*keys[:2], total, keys[3]), (*keys[:2], total, width), (*queries[:3], total)]
    return None


def _extended(name: str, past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    check_rank(name, past, 4)
    check_shape(name, past, (*new.shape[:2], past.shape[2], new.shape[3]))
    return np.concatenate([past, new], axis=2)


def _visible_keys(
    shape: tuple[int, ...], past_length: int, key_counts: Tensor | None, behind: int, ahead: int
) -> Tensor | None:
    """Which keys each query may see by position, or None for all. -1 leaves a side open."""
    if key_counts is None and (0 in shape or max(behind, ahead) < 0):
        return None
    batch, _, queries, keys = shape
    reserve((max(batch, 1), queries + 1, keys + 1))
    key, query = np.arange(keys), np.arange(queries)[:, None] + past_length
    visible = np.ones((), bool)
    if key_counts is not None:
        check_shape("nonpad_kv_seqlen", key_counts, (batch,))
        check_indices("nonpad_kv_seqlen", key_counts, keys + 1)
        counts = key_counts.reshape(batch, 1, 1, 1)
        visible, query = key < counts, query + counts - queries
    if behind >= 0:
        visible = visible & (key >= query - min(behind, queries + keys))
    if ahead >= 0:
        visible = visible & (key <= query + min(ahead, queries + keys))
    return visible


def _masked(scores: Tensor, mask: Tensor | None, visible: Tensor | None) -> Tensor:
    bias: Tensor = np.zeros((), scores.dtype)
    if mask is not None:
        bias = np.where(mask, bias, -np.inf) if mask.dtype == bool else mask.astype(scores.dtype)
        if bias.ndim and bias.shape[-1] < scores.shape[-1]:
            bias = padded(bias, (0,), (scores.shape[-1] - bias.shape[-1],), -np.inf)
        check_broadcasts("attn_mask", bias, scores.shape)
    if visible is not None:
        bias = np.where(visible, bias, -np.inf)
    return scores if mask is None and visible is None else scores + bias


def _precision(code: int | None, scores: Tensor) -> DType:
    return scores.dtype if code is None else float_type("softmax_precision", code)


@op("ai.onnx.preview.FlexAttention", widen=True)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Body | None,
    prob_mod: Body | None,
) -> Tensor:
    for name, x in (("Q", q), ("K", k), ("V", v)):
        check_rank(name, x, 4)
    check_shape("V", v, k.shape[:3] + v.shape[3:])
    scores = attention_scores(q, k, scale)
    precision = _precision(softmax_precision, scores)
    weights = masked_softmax(_modified("score_mod", score_mod, scores, precision))
    weights = _modified("prob_mod", prob_mod, weights, precision)
    return grouped_product(weights.astype(v.dtype, copy=False), v)


def _modified(name: str, body: Body | None, x: Tensor, precision: DType) -> Tensor:
    """Run a modifier subgraph in `precision`. The work around it is in float32 at least."""
    if body is not None:
        results = body(x.astype(precision, copy=False))
        if len(results) != 1 or not isinstance(results[0], np.ndarray):
            raise GraphrunError(f"its {name} must give one tensor")
        check_shape(f"{name}'s result", results[0], x.shape)
        x = results[0].astype(at_least(x, precision).dtype, copy=False)
    return at_least(x, precision)


@op("RotaryEmbedding", since=23, widen=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
) -> Tensor:
    heads = split_heads("input", x, num_heads if x.ndim == 3 else None)
    batch, _, length, features = heads.shape
    width = rotary_embedding_dim or features
    require(
        0 <= width <= features and width % 2 == 0,
        f"it rotates {width} features, but needs an even number, of at most {features}",
    )
    half = width // 2
    check_rank("cos_cache", cos, 3 if positions is None else 2)
    check_shape("cos_cache", cos, (*cos.shape[:-1], half))
    check_shape("sin_cache", sin, cos.shape)
    if positions is not None:
        check_rank("position_ids", positions, 2)
        check_indices("position_ids", positions, len(cos))
        check_broadcasts("position_ids", positions, (batch, length))
        cos, sin = cos[positions], sin[positions]
    check_broadcasts("cos_cache", cos, (batch, length, half))
    cos, sin = cos[:, None], sin[:, None]
    real, imaginary = (
        (slice(0, width, 2), slice(1, width, 2))
        if interleaved
        else (slice(half), slice(half, width))
    )
    y = heads.copy(order="K")
    y[..., real] = cos * heads[..., real] - sin * heads[..., imaginary]
    y[..., imaginary] = sin * heads[..., real] + cos * heads[..., imaginary]
    return merge_heads(y) if x.ndim == 3 else y
