"""The ops of decoders: rotary embeddings, and attention over a KV cache."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty, layout_of
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import speculate
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, needs_floats
from graphrun.compiler.lowering.rules.attention import (
    FAR,
    attend_by_heads,
    heads_of,
    joined_heads,
    window,
)
from graphrun.compiler.lowering.rules.copies import continuation
from graphrun.compiler.lowering.rules.embeddings import rows_of
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.normalization import normalize_rows
from graphrun.compiler.lowering.rules.registry import Values, lowered, own_rule, rule
from graphrun.ir import Node
from graphrun.ir.sizes import maximum, surely_equal
from graphrun.kernels import attention_formulas as formulas
from graphrun.kernels.attention import write_cache_rows
from graphrun.ops.common import normal_axis, with_size

_INT64 = np.dtype(np.int64)


def _rotated(heads: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Rotate pairs of features by angles [batch, sequence, pairs]. Further features are kept."""
    needs_floats(heads, cos, sin)
    (batch, _, count, features), pairs = heads.shape, cos.shape[-1]
    needs(cos.ndim == 3 and sin.shape == cos.shape and 0 < 2 * pairs <= features)
    out = empty(heads.shape, FLOAT, layout_of(heads.shape, [heads]))

    def paired(x: Array) -> Array:
        rotating = x[..., : 2 * pairs]
        if interleaved:
            return rotating.reshape(*x.shape[:3], pairs, 2).moveaxis(3, 4)
        return rotating.reshape(*x.shape[:3], 2, pairs)

    angles = (each.broadcast_to((batch, count, pairs))[:, None, :, None] for each in (cos, sin))
    inputs = paired(heads), paired(heads)[..., ::-1, :], *angles, constant([[-1], [1]], FLOAT)
    apply(formulas.rotary_embedding, *inputs, out=paired(out))
    out[..., 2 * pairs :] = heads[..., 2 * pairs :]
    return out


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
) -> Array:
    heads = heads_of(x, num_heads if x.ndim == 3 else None)
    needs(
        cos.ndim
        and sin.shape == cos.shape
        and 2 * cos.shape[-1] == (rotary_embedding_dim or heads.shape[3])
    )
    if positions:
        needs(positions.ndim == 2)
        cos, sin = rows_of(cos, positions), rows_of(sin, positions)
    y = _rotated(heads, cos, sin, interleaved)
    return joined_heads(y) if x.ndim == 3 else y


@rule("com.microsoft.RotaryEmbedding")
def rotary_embedding_by_ids(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Array:
    needs(x.ndim in (3, 4) and cos.ndim == 2 and sin.shape == cos.shape and cos.size)
    width = rotary_embedding_dim or 2 * cos.shape[1]
    needs(width > 1)
    if positions.ndim < 2 and positions.size == 1:  # It is the first token's.
        positions = apply(formulas.add_indices, counting(x.shape[-2]), positions.reshape(1, 1))
    return rotary_embedding(
        x,
        cos[:, : width // 2],
        sin[:, : width // 2],
        positions,
        num_heads=num_heads or x.shape[-1] // width,
        rotary_embedding_dim=width,
        interleaved=interleaved,
    )


def _put(cache: Array, new: Array, starts: Array, axis: int, *, circular: bool = False) -> None:
    """Write each sample's `new` rows along `axis`, from its start."""
    whole, rows = (x.bits[..., None] if axis == x.ndim - 1 else x.bits for x in (cache, new))
    whole, rows = whole.moveaxis(axis, -2), rows.moveaxis(axis, -2)
    firsts = starts.reshape(starts.size, *[1] * (rows.ndim - 1)).broadcast_to(rows.shape)
    # Seen with two rows at least, so that it counts as a matrix whose rows differ.
    matrices = [whole.view(with_size(rows.shape, rows.ndim - 2, 2), whole.strides), rows, firsts]
    count, columns = rows.shape[-2:]
    launch(
        write_cache_rows,
        matrices,
        cache.shape[axis],
        count,
        size=(count, columns),
        block=(maximum(1, 8192 // maximum(columns, 1)), maximum(columns, 1)),
        cycles=rows.size // 2,
        may_trap=True,
        circular=circular,
    )


@rule("TensorScatter")
def tensor_scatter(
    past: Array, update: Array, starts: Array | None = None, *, axis: int, mode: str
) -> Array:
    axis = normal_axis(axis, past.ndim)
    needs(axis and mode in ("linear", "circular") and update.ndim == past.ndim)
    needs(update.shape == with_size(past.shape, axis, update.shape[axis]))
    needs(
        update.shape[axis] <= past.shape[axis]
        and (starts is None or starts.shape == past.shape[:1])
    )
    present = past.copy()
    _put(present, update, starts or constant(0, _INT64), axis, circular=mode == "circular")
    return present


@own_rule("WithExtremes")
def with_extremes(values: Values, *, parts: Sequence[Node], extremes: Sequence[str]) -> Any:
    return lowered(parts[0], values, extremes=[values[name] for name in extremes])


@rule("com.microsoft.GroupQueryAttention", outputs=3)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_places: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    *_: None,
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
    smooth_softmax: int,
    softcap: float,
    extremes: Sequence[Array] = (),
) -> tuple[Array, Array, Array]:
    """`extremes` are the least and the greatest of `last_places`."""
    needs_floats(query, key, value, past_key, past_value, bias, q_norm, k_norm)
    needs(not (head_sink or smooth_softmax == 1), "its softmax has a sink")
    needs(not (k_scale or v_scale), "its cache is quantized")
    needs(causal or local_window_size < 0)
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    batch, count = q.shape[0], q.shape[2]
    needs(batch and count)
    needs(
        last_places.size == batch and total_length.size == 1 and bool(past_key) == bool(past_value)
    )
    needs(extremes or batch == 1)
    least, most = (each.elements.item() + 1 for each in extremes or [last_places] * 2)
    total = total_length.elements.item()
    # The first prompt starts at 0, and may be padded on the right. Later tokens end at the length.
    is_first = total == count
    needs(total >= count and least >= (1 if is_first else count) and most <= total)
    lengths = apply(
        formulas.add_indices, last_places.reshape(batch, 1), constant(1, _INT64), dtype=_INT64
    )
    starts = (
        constant([[0]], _INT64)
        if is_first
        else apply(formulas.add_indices, lengths, constant(-count, _INT64))
    )
    q, k = (
        _normalized(x, weight, epsilon or qk_norm_epsilon) if weight else x
        for x, weight, epsilon in ((q, q_norm, q_norm_epsilon), (k, k_norm, k_norm_epsilon))
    )
    earliest, are_even = 0 if is_first else least - count, speculate(lambda: least == total)
    if do_rotary:
        needs(cos and sin and cos.ndim == 2 and sin.shape == cos.shape)
        assert cos and sin
        places = apply(formulas.add_indices, counting(count), starts)
        if position_ids:
            needs(position_ids.ndim == 2 and position_ids.shape[1] >= count and position_ids.size)
            first = position_ids[:1, :1]
            places = (
                apply(formulas.add_indices, places, first) if is_first else position_ids[:, :count]
            )
        known = cos.shape[0]
        if not position_ids and (is_first or are_even) and speculate(lambda: total <= known):
            cos, sin = (x[None, total - count : total] for x in (cos, sin))
        else:
            cos, sin = rows_of(cos, places), rows_of(sin, places)
        q, k = (_rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    keys, values = (
        _appended(*pair, starts, earliest, total) for pair in ((past_key, k), (past_value, v))
    )
    epilogue = Epilogue(FLOAT)
    if local_window_size >= 0 or not (surely_equal(count, 1) and are_even):
        behind = local_window_size - 1 if local_window_size >= 0 else FAR
        ends = starts[:, None, None], lengths[:, None, None]
        epilogue = window((count, total), *ends, behind, 0 if causal else FAR, adds=False)
    if bias:
        epilogue = epilogue.after(operator.add, bias)
    if softcap:
        epilogue = epilogue.after(formulas.soft_cap, constant(softcap, FLOAT))
    y = attend_by_heads(q, keys[:, :, :total], values[:, :, :total], scale or None, epilogue)
    return joined_heads(y), keys, values


def _split(
    query: Array, key: Array | None, value: Array | None, heads: int, groups: int
) -> list[Array]:
    needs(query.ndim == 3 and heads > 0 and groups > 0 and bool(key) == bool(value))
    if key and value:
        q = heads_of(query, heads)
        needs(
            key.shape == value.shape == (*query.shape[:2], groups * q.shape[3]),
            "its cache is another layer's",
        )
        return [q, heads_of(key, groups), heads_of(value, groups)]
    packed = heads_of(query, heads + 2 * groups)
    return [packed[:, :heads], packed[:, heads : heads + groups], packed[:, heads + groups :]]


def _normalized(x: Array, weight: Array, epsilon: float) -> Array:
    needs(weight.shape == x.shape[-1:])
    return normalize_rows(x, [3], epsilon, Epilogue(FLOAT, operator.mul, (weight,)), centered=False)


def _appended(past: Array | None, new: Array, starts: Array, earliest: int, total: int) -> Array:
    """The new KV cache: each sample's past up to its start, its new rows, and then zeros."""
    past = past or new[:, :, :0]
    needs(past.ndim == 4 and with_size(past.shape, 2, 0) == with_size(new.shape, 2, 0))
    before, count = past.shape[2], new.shape[2]
    needs(total - count <= before)
    if earliest >= before:  # Then all start there.
        present = continuation(past, 2, before + count)
        present[:, :, before:] = new
        return present
    present = empty(with_size(new.shape, 2, maximum(total, before)))
    kept = past, counting(before)[:, None], starts[:, None, None]
    apply(formulas.zero_from, *kept, out=present[:, :, :before])
    present[:, :, before:] = constant(0, FLOAT)
    _put(present, new, starts, 2)
    return present
