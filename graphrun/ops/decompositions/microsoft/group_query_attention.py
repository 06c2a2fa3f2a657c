"""Attention over a cache in which each sample has its own length."""

from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir.builder import Builder, Var
from graphrun.ops.decompositions.microsoft.attention import (
    merge_heads,
    rotated,
    scores_of,
    split_heads,
)
from graphrun.ops.decompositions.microsoft.common import lowering, with_absent
from graphrun.ops.microsoft import group_query_attention as ops
from graphrun.ops.portable import cast_like, filled, flat, plus, size_of, sliced


@lowering(ops.group_query_attention)
def _group_query_attention(
    b: Builder,
    query: Var,
    key: Var | None,
    value: Var | None,
    past_key: Var | None,
    past_value: Var | None,
    seqlens_k: Var,
    total: Var,
    *optional: Any,
    num_heads: int,
    kv_num_heads: int,
    causal: int,
    do_rotary: int,
    k_norm_epsilon: float,
    local_window_size: int,
    q_norm_epsilon: float,
    qk_norm_epsilon: float,
    rotary_interleaved: int,
    scale: float,
    sliding_window_cache: int,
    smooth_softmax: int,
    softcap: float,
) -> list[Var]:
    cos, sin, position_ids, bias, sink, _, _, q_norm, k_norm = with_absent(optional, 9)
    q, k, v = _heads(b, query, key, value, num_heads, kv_num_heads)
    new, total = size_of(b, q, 2), b.Reshape(total.astype(np.int64), [])
    lengths, starts, places = _places(b, seqlens_k, total, new)
    if q_norm is not None:
        q = b.RMSNormalization(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon, opset=23)
    if k_norm is not None:
        k = b.RMSNormalization(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon, opset=23)
    stored = size_of(b, k, 2)  # It is 0 where the cache is another layer's.
    if do_rotary:
        at = places
        if position_ids is not None:
            given = position_ids.astype(np.int64)
            counted = b.Gather(flat(b, given), 0) + places
            at = b.Where(b.Equal(total, new), counted, sliced(b, given, 1, 0, new))
        q, k = (
            rotated(b, x, b.Gather(cos, own), b.Gather(sin, own), rotary_interleaved)
            for x, own in ((q, at), (k, sliced(b, at, 1, 0, stored)))
        )
    if sliding_window_cache:
        if past_key is None:
            raise GraphrunError("its past must have room for local_window_size")
        room = size_of(b, past_key, 2)
        dropped = _evicted(b, starts, room, local_window_size)
        to_drop = _evicted(b, lengths, room, local_window_size) - dropped
        lengths, starts, places = lengths - dropped, starts - dropped, places - dropped
        total = b.ReduceMax(starts, keepdims=0) + new
        bias = None if bias is None else _window_of(b, bias, dropped, total, axis=3)
    kept = b.Where(b.Equal(stored, 0), lengths, starts)
    keys, values = (
        _appended(b, past, x, kept, sliced(b, places, 1, 0, stored), total)
        for past, x in ((past_key, k), (past_value, v))
    )

    def regrouped(x: Var, heads: int, rows: Var) -> Var:
        return b.Reshape(x, [0, heads, rows, 0])

    grouped = kv_num_heads, new * (num_heads // kv_num_heads)
    scores = scores_of(b, regrouped(q, *grouped), sliced(b, keys, 2, 0, total), scale)
    scores = regrouped(scores, num_heads, new)
    scores = plus(softcap * b.Tanh(scores / softcap) if softcap else scores, bias)
    visible = _visible(b, lengths, places, total, causal, local_window_size)
    if sink is None and smooth_softmax == 1:
        sink = filled(b, q, 0, [num_heads])
    weights = _softmax_with_sink(b, b.Where(visible, scores, -np.inf), sink)
    if local_window_size >= 0:  # A token of the padding may then see no key at all.
        weights = b.Where(visible, weights, 0)
    y = regrouped(regrouped(weights, *grouped) @ sliced(b, values, 2, 0, total), num_heads, new)
    if sliding_window_cache:
        keys, values = (_window_of(b, cache, to_drop, room, axis=2) for cache in (keys, values))
    return [merge_heads(b, y), keys, values]


@lowering(ops.sparse_attention)
def _sparse_attention(
    b: Builder, *inputs: Any, num_heads: int, sparse_block_size: int, **attributes: Any
) -> list[Var]:
    row_starts, columns, total, lengths, cos, sin = with_absent(inputs[5:], 6)
    row_starts, columns = (b.Unsqueeze(x.astype(np.int64), [2]) for x in (row_starts, columns))
    blocks = b.Range(0, size_of(b, row_starts, 1) - 1, 1)
    entries = b.Range(0, size_of(b, columns, 1), 1)
    in_row = (entries >= sliced(b, row_starts, 1, 0, -1)) & (entries < sliced(b, row_starts, 1, 1))
    seen = in_row.astype(np.float32) @ b.Equal(columns, blocks).astype(np.float32)
    seen = b.Gather(seen, b.Range(0, num_heads, 1) % size_of(b, columns, 0))
    count = b.Reshape(total.astype(np.int64), [])
    *_, places = _places(b, lengths - 1, count, size_of(b, inputs[0], 1))
    by_key = b.Gather(seen, b.Range(0, count, 1) / sparse_block_size, axis=2)
    seen = b.Transpose(b.Gather(by_key, places / sparse_block_size, axis=1), perm=[1, 0, 2, 3])
    bias = cast_like(b, b.Log(b.Sign(seen)), inputs[0])
    return b.emit(
        ops.group_query_attention.name,
        *(*inputs[:5], lengths - 1, total, cos, sin, None, bias),
        num_heads=num_heads,
        outputs=3,
        **attributes,
    )


def _heads(
    b: Builder, query: Var, key: Var | None, value: Var | None, heads: int, kv_heads: int
) -> list[Var]:
    if key is None or value is None:
        packed = split_heads(b, query, heads + 2 * kv_heads)
        return b.Split(packed, [heads, kv_heads, kv_heads], axis=1, outputs=3)
    return [split_heads(b, query, heads), *(split_heads(b, x, kv_heads) for x in (key, value))]


def _places(b: Builder, seqlens_k: Var, total: Var, new: Var) -> tuple[Var, Var, Var]:
    """In a row for each sample: its length, the place of its first new token, and those of all."""
    lengths = b.Reshape(seqlens_k.astype(np.int64), [-1, 1]) + 1
    starts = b.Where(b.Equal(total, new), 0, lengths - new)
    return lengths, starts, starts + b.Range(0, new, 1)


def _appended(b: Builder, past: Var | None, new: Var, kept: Var, places: Var, total: Var) -> Var:
    past = sliced(b, new, 2, 0, 0) if past is None else past
    room = b.Max(total, size_of(b, past, 2))
    blank = filled(b, new, 0, [b.Shape(new, end=2), room - size_of(b, past, 2), size_of(b, new, 3)])
    is_kept = b.Unsqueeze(b.Range(0, room, 1) < kept, [1, 3])
    cache = b.Where(is_kept, b.Concat(past, blank, axis=2), 0)
    return b.ScatterElements(
        cache, b.Expand(b.Unsqueeze(places, [1, 3]), b.Shape(new)), new, axis=2
    )


def _evicted(b: Builder, tokens: Var, room: Var, window: int) -> Var:
    step = room - (window - 1)
    return (b.Max(tokens - room, 0) + step - 1) / step * step


def _window_of(b: Builder, x: Var, starts: Var, length: Var, axis: int) -> Var:
    places = b.Min(starts + b.Range(0, length, 1), size_of(b, x, axis) - 1)
    x = b.Expand(x, [size_of(b, starts, 0), 1, 1, 1])
    shape = [length if at == axis else size_of(b, x, at) for at in range(4)]
    return b.GatherElements(x, b.Expand(b.Unsqueeze(places, [1, 5 - axis]), shape), axis=axis)


def _visible(b: Builder, lengths: Var, places: Var, total: Var, causal: int, window: int) -> Var:
    key, query = b.Range(0, total, 1), b.Unsqueeze(places, [1, 3])
    visible = key < b.Unsqueeze(lengths, [1, 2])
    if causal:
        visible &= key <= query
    return visible & (key > query - window) if window >= 0 else visible


def _softmax_with_sink(b: Builder, scores: Var, sink: Var | None) -> Var:
    if sink is None:
        return b.Softmax(scores)
    column = b.Expand(b.Reshape(sink, [-1, 1, 1]), [b.Shape(scores, end=3), 1])
    return sliced(b, b.Softmax(b.Concat(scores, column, axis=3)), 3, 0, -1)
