"""Attention and rotary embeddings. Inside, all is [batch, heads, sequence, features]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir.builder import Builder, Var
from graphrun.ops.decompositions.microsoft.common import lowering, with_absent
from graphrun.ops.decompositions.microsoft.quantized import matmul_integer_to_float
from graphrun.ops.microsoft import attention as ops
from graphrun.ops.microsoft.typed import refuse
from graphrun.ops.portable import cast_like, flat, guarded, plus, rank_of, scaled, size_of, sliced


def split_heads(b: Builder, x: Var, heads: Var | int) -> Var:
    if x.rank == 4:
        return x
    return b.Transpose(b.Reshape(x, [0, 0, heads, size_of(b, x, -1) / heads]), perm=[0, 2, 1, 3])


def merge_heads(b: Builder, x: Var) -> Var:
    width = size_of(b, x, 1) * size_of(b, x, 3)
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])


def scores_of(b: Builder, q: Var, k: Var, scale: float) -> Var:
    factor = scale or 1 / b.Sqrt(cast_like(b, size_of(b, q, 3), q))
    return q @ b.Transpose(k, perm=[0, 1, 3, 2]) * factor


def rotated(b: Builder, x: Var, cos: Var, sin: Var, interleaved: int) -> Var:
    """Rotate pairs of features by angles [batch, sequence, pairs]. Further features are kept."""
    half = size_of(b, cos, 2)
    cos, sin = b.Unsqueeze(cos, [1]), b.Unsqueeze(sin, [1])
    if interleaved:
        real, imaginary = (sliced(b, x, 3, start, 2 * half, 2) for start in (0, 1))
    else:
        real, imaginary = sliced(b, x, 3, 0, half), sliced(b, x, 3, half, 2 * half)
    parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    if interleaved:
        pairs = b.Concat(*(b.Unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [b.Reshape(pairs, [0, 0, 0, 2 * half])]
    if (size_of(b, x, 3) - 2 * half).constant != 0:
        parts.append(sliced(b, x, 3, 2 * half))
    return b.Concat(*parts, axis=3)


def _unmasked(b: Builder, mask: Var, batch: Var, keys: Var) -> Var:
    rank = rank_of(mask)
    require(rank in (1, 2, 3), f"graphrun does not support a mask of rank {rank}")
    if rank > 1:
        return b.Unsqueeze(mask, [1, 2] if rank == 2 else [1]) > 0
    is_other = (size_of(b, mask, 0) > 2 * batch).astype(np.int64)
    mask = guarded(b, mask.astype(np.int64), is_other, "a mask lists only ends and starts")
    bounds = b.Reshape(b.Pad(mask, [0, batch]), [-1, 1, 1, 1])
    key = b.Range(0, keys, 1)
    return (key < sliced(b, bounds, 0, 0, batch)) & (key >= sliced(b, bounds, 0, batch, 2 * batch))


def _attend(
    b: Builder,
    qkv: Sequence[Var],
    past: Sequence[Var | None],
    mask: Var | None,
    bias: Var | None,
    *,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> list[Var]:
    q, *new = qkv
    k, v = (
        x if old is None else b.Concat(old, x, axis=2) for old, x in zip(past, new, strict=True)
    )
    queries, keys = size_of(b, q, 2), size_of(b, k, 2)
    scores = plus(scores_of(b, q, k, scale), bias)
    if mask is not None:
        is_masked = ~_unmasked(b, mask, size_of(b, q, 0), keys)
        scores += cast_like(b, is_masked, q) * mask_filter_value
    if unidirectional:
        before = keys - size_of(b, new[0], 2)
        places = b.Unsqueeze(b.Range(before, before + queries, 1), [1])
        scores = b.Where((b.Range(0, keys, 1) <= places) | b.Equal(queries, 1), scores, -np.inf)
    return [merge_heads(b, b.Softmax(scores) @ v), k, v]


def _attend_to_itself(
    b: Builder,
    projected: Var,
    mask: Var | None,
    past: Var | None,
    bias: Var | None,
    *,
    num_heads: int,
    do_rotary: int,
    past_present_share_buffer: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> list[Var]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths: Any = qkv_hidden_sizes or [size_of(b, projected, -1) / 3] * 3
    qkv = [split_heads(b, x, num_heads) for x in b.Split(projected, widths, axis=2, outputs=3)]
    before = [None if past is None else b.Gather(past, at) for at in (0, 1)]
    y, k, v = _attend(b, qkv, before, mask, bias, **options)
    return [y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]


@lowering(ops.attention)
def _attention(
    b: Builder,
    x: Var,
    weights: Var,
    bias: Var | None,
    mask: Var | None,
    past: Var | None,
    attention_bias: Var | None,
    past_sequence_length: None,
    **attributes: Any,
) -> list[Var]:
    return _attend_to_itself(b, plus(x @ weights, bias), mask, past, attention_bias, **attributes)


@lowering(ops.quantized_attention)
def _quantized_attention(
    b: Builder,
    x: Var,
    weights: Var,
    bias: Var,
    x_scale: Var,
    scale_of_weights: Var,
    mask: Var | None,
    x_zero: Var | None,
    zero_of_weights: Var | None,
    past: Var | None,
    **attributes: Any,
) -> list[Var]:
    projected = matmul_integer_to_float(
        b, x, weights, x_scale, scale_of_weights, x_zero, zero_of_weights, bias
    )
    return _attend_to_itself(b, projected, mask, past, None, **attributes)


@lowering(ops.multi_head_attention)
def _multi_head_attention(
    b: Builder, *inputs: Var | None, num_heads: int, **options: Any
) -> list[Var]:
    *given, bias, mask, attention_bias, past_key, past_value = with_absent(inputs, 8)
    qkv: list[Var] = []
    lacks_bias: list[bool] = []
    for x in given:
        if x is not None and x.rank == 5:
            stacked = b.Transpose(x, perm=[3, 0, 2, 1, 4])
            qkv += [b.Gather(stacked, at) for at in range(2 if qkv else 3)]
        elif x is not None:
            qkv.append(split_heads(b, x, num_heads))
        lacks_bias += [x is not None and x.rank != 4] * (len(qkv) - len(lacks_bias))
    require(len(qkv) == 3, "it needs a query, a key and a value, packed or apart")
    if bias is not None:
        shares = b.Split(bias, [size_of(b, x, 3) * num_heads for x in qkv], outputs=3)
        for at in np.flatnonzero(lacks_bias):
            qkv[at] += b.Reshape(shares[at], [num_heads, 1, -1])
    return _attend(b, qkv, (past_key, past_value), mask, attention_bias, **options)


def _rotated_by_head(b: Builder, x: Var, cos: Var, sin: Var, heads: int, interleaved: int) -> Var:
    if rank_of(x) == 4:
        return rotated(b, x, cos, sin, interleaved)
    count = heads or size_of(b, x, 2) / (2 * size_of(b, cos, 2))
    return merge_heads(b, rotated(b, split_heads(b, x, count), cos, sin, interleaved))


@lowering(ops.rotary_embedding)
def _rotary_embedding(
    b: Builder,
    x: Var,
    positions: Var,
    *tables: Var,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Var:
    if rank_of(positions) < 2:
        counting = b.Range(0, size_of(b, x, -2), 1)
        positions = b.Reshape(positions.astype(np.int64), [1, 1]) + counting
    cos, sin = (b.Gather(table, positions) for table in tables)
    if rotary_embedding_dim:
        cos, sin = (sliced(b, each, 2, 0, rotary_embedding_dim // 2) for each in (cos, sin))
    return _rotated_by_head(b, x, cos, sin, num_heads, interleaved)


@lowering(ops.multimodal_rotary_embedding)
def _multimodal_rotary_embedding(
    b: Builder,
    x: Var,
    positions: Var,
    *tables: Var,
    mrope_section: Sequence[int],
    interleaved: int,
    mrope_layout: int,
    num_heads: int,
    rotary_embedding_dim: int,
    scale: float,
) -> Var:
    streams = ops.position_streams(mrope_section, mrope_layout)
    rows = b.Gather(b.Transpose(positions.astype(np.int64), perm=[1, 2, 0]), streams, axis=2)
    places = rows * size_of(b, tables[0], 1) + np.arange(len(streams))
    cos, sin = (scaled(b.Gather(flat(b, table), places), scale) for table in tables)
    return _rotated_by_head(b, x, cos, sin, num_heads, interleaved)
