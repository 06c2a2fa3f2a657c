"""The attention ops: their masks and caches. `attending.attend` does the rest."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.attending import attend
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed
from graphrun.compiler.lowering.launches import FLOAT, needs, needs_floats
from graphrun.compiler.lowering.narrow import float_product
from graphrun.compiler.lowering.rules.copies import concat, continuation
from graphrun.compiler.lowering.rules.embeddings import rows_of
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.sizes import maximum, minimum, surely_equal
from graphrun.kernels import attention_formulas as formulas
from graphrun.kernels.attention import Zeroed
from graphrun.kernels.formulas import with_options

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
# Further than any key lies, and yet an int32.
FAR = 1 << 30


def heads_of(x: Array, count: int | None) -> Array:
    """View `x` as [batch, heads, sequence, features]."""
    needs(x.ndim in (3, 4) and x.shape[-1])
    if x.ndim == 3:
        needs(count and count > 0 and x.shape[2] % count == 0)
        assert count
        x = x.reshape(*x.shape[:2], count, x.shape[2] // count).moveaxis(2, 1)
    needs(count == x.shape[1] if count else x.shape[1])
    return x


def joined_heads(x: Array) -> Array:
    return x.moveaxis(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def attend_by_heads(
    queries: Array, keys: Array, values: Array, scale: float | None, on_scaled: Epilogue
) -> Array:
    """Grouped-query attention: each key and value head serves consecutive query heads."""
    (batch, heads, count, depth), (_, groups, length, _) = queries.shape, keys.shape
    needs(keys.shape[0] == batch and values.shape[:3] == keys.shape[:3] and not heads % groups)
    if scale is None and not is_fixed(depth):
        factor = apply(formulas.default_scale, constant(depth, _INT64), dtype=FLOAT)
    else:
        factor = constant(1 / math.sqrt(depth) if scale is None else scale, FLOAT)

    def by_group(x: Array) -> Array:
        return x.reshape(batch, groups, heads // groups, *x.shape[2:])

    epilogue = on_scaled.after(operator.mul, factor).viewed((batch, heads, count, length), by_group)
    matrices = by_group(queries), keys[:, :, None].moveaxis(-1, -2), values[:, :, None]
    return attend(*matrices, lambda *_: epilogue, Zeroed.MASKED_ROWS).reshape(
        batch, heads, count, values.shape[3]
    )


def window(
    shape: tuple[int, int], starts: Array, lengths: Array, behind: int, ahead: int, *, adds: bool
) -> Epilogue:
    """An epilogue that masks the keys past a sample's length, or too far from a query. `shape`
    counts the queries and keys, and the first query is at position `starts`."""
    needs(shape[1] < FAR)
    places = counting(shape[0])[:, None], starts

    def bound(reach: int, limit: Array) -> Array:
        return apply(formulas.key_bound, *places, constant(reach, _INT64), limit, dtype=_INT32)

    first = constant(0, _INT32) if behind >= FAR else bound(-behind, constant(FAR, _INT64))
    keys = counting(shape[1]).astype(_INT32)
    formula = with_options(formulas.in_window, 4, adds=adds)
    return Epilogue(FLOAT, formula, (keys, first, bound(minimum(ahead, FAR), lengths)))


def _after(past: Array | None, new: Array) -> Array:
    needs(
        past is None
        or (past.ndim == 4 and (*past.shape[:2], past.shape[3]) == (*new.shape[:2], new.shape[3]))
    )
    return new if past is None else concat(past, new, axis=2)


@rule("Attention", outputs=3)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Array | None = None,
    *,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Array, Array, Array]:
    needs(q.ndim == k.ndim == v.ndim and bool(past_key) == bool(past_value))
    needs(not (past_key and key_counts) and min(left_window_size, right_window_size) >= -1)
    queries = heads_of(q, q_num_heads)
    keys, values = (
        _after(past_key, heads_of(k, kv_num_heads)),
        _after(past_value, heads_of(v, kv_num_heads)),
    )
    count, length = queries.shape[2], keys.shape[2]
    behind, ahead = (
        FAR if n < 0 else n for n in (left_window_size, 0 if is_causal else right_window_size)
    )
    starts, lengths = (
        constant(past_key.shape[2] if past_key else 0, _INT64),
        constant(length, _INT64),
    )
    if key_counts:
        needs(key_counts.shape == queries.shape[:1])
        checked = rows_of(counting(length + 1)[:, None], key_counts, "nonpad_kv_seqlen")
        lengths = checked.reshape(-1, 1, 1, 1)
        starts = apply(formulas.add_indices, lengths, constant(-count, _INT64))
    epilogue = Epilogue(FLOAT)
    if key_counts or min(behind, ahead) < FAR:
        epilogue = window((count, length), starts, lengths, behind, ahead, adds=True)
    if mask:
        needs(
            mask.dtype in (FLOAT, bool) and mask.shape[-1:] == (length,),
            "its mask is short, or of integers",
        )
        epilogue = epilogue.after(formulas.masked, mask)
    if softcap:
        epilogue = epilogue.after(formulas.soft_cap, constant(softcap, FLOAT))
    y = attend_by_heads(queries, keys, values, scale, epilogue)
    return y if q.ndim == 4 else joined_heads(y), keys, values


def _attend_as_onnxruntime(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    bias: Array | None,
    past_length: int,
    *,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> Array:
    (batch, _, count, _), length = queries.shape, keys.shape[2]
    epilogue = Epilogue(FLOAT)
    if unidirectional and not surely_equal(count, 1):
        ahead = FAR * maximum(2 - count, 0)  # A single query sees all keys.
        ends = constant(past_length, _INT64), constant(length, _INT64)
        epilogue = window((count, length), *ends, FAR, ahead, adds=True)
    if mask:
        if mask.ndim == 1:  # Each sample's end, and then perhaps its start.
            has_starts = mask.shape != (batch,)
            needs(not has_starts or mask.shape == (2 * batch,))
            bounds = mask.reshape(-1, 1)
            starts = bounds[batch:] if has_starts else constant(0, _INT32)
            mask = apply(formulas.in_bounds, counting(length), starts, bounds[:batch], dtype=_INT32)
        needs(mask.ndim in (2, 3))
        flags = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
        epilogue = epilogue.after(formulas.penalized, flags, constant(mask_filter_value, FLOAT))
    if bias:
        epilogue = epilogue.after(operator.add, bias)
    return joined_heads(attend_by_heads(queries, keys, values, scale or None, epilogue))


@rule("com.microsoft.Attention", outputs=2)
def projected_attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *_: None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    output_count: int,
) -> tuple[Array, ...]:
    needs_floats(x, weights, bias, past, attention_bias)
    needs(x.ndim == 3 and weights.ndim == 2 and weights.size and x.shape[2] == weights.shape[0])
    width = weights.shape[1]
    widths = qkv_hidden_sizes or [width // 3] * 3
    needs(len(widths) == 3 and min(widths) > 0 and sum(widths) == width)
    needs(bias is None or bias.shape == (width,))
    biased = Epilogue(FLOAT, operator.add, (bias,)) if bias else Epilogue(FLOAT)
    projected = float_product(x, weights, (*x.shape[:2], width), biased)
    ends = 0, widths[0], widths[0] + widths[1], width
    q, k, v = (heads_of(projected[..., ends[at] : ends[at + 1]], num_heads) for at in range(3))
    before, present = 0, []
    if past or output_count > 1:
        needs(k.shape == v.shape)
        empty_past = constant(0, FLOAT).broadcast_to((2, *k.shape[:2], 0, k.shape[3]))
        past = past or empty_past
        needs(past.ndim == 5 and (*past.shape[:3], past.shape[4]) == (2, *k.shape[:2], k.shape[3]))
        before = past.shape[3]
        present = [continuation(past, 3, before + k.shape[2])]
        present[0][0, :, :, before:], present[0][1, :, :, before:] = k, v
        k, v = present[0][0], present[0][1]
    settings: Any = {
        "mask_filter_value": mask_filter_value,
        "scale": scale,
        "unidirectional": unidirectional,
    }
    return _attend_as_onnxruntime(q, k, v, mask, attention_bias, before, **settings), *present


@rule("com.microsoft.MultiHeadAttention", outputs=3)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *_: None,
    num_heads: int,
    **settings: Any,
) -> tuple[Array, Array, Array]:
    needs_floats(query, key, value, bias, attention_bias, past_key, past_value)
    parts: list[Array] = []
    for given in filter(None, (query, key, value)):
        is_packed = given.ndim == 5
        parts += (
            [joined_heads(given[:, :, :, at].moveaxis(1, 2)) for at in range(int(given.shape[3]))]
            if is_packed
            else [given]
        )
    needs(len(parts) == 3 and bool(past_key) == bool(past_value))
    qkv, start = [heads_of(part, num_heads) for part in parts], 0
    needs(bias is None or bias.shape == (num_heads * sum(each.shape[3] for each in qkv),))
    for at, part in enumerate(parts):
        size = num_heads * qkv[at].shape[3]
        if bias and part.ndim == 3:  # Those of rank 4 come from a cache, and have had their bias.
            qkv[at] = heads_of(apply(operator.add, part, bias[start : start + size]), num_heads)
        start += size
    keys, values = _after(past_key, qkv[1]), _after(past_value, qkv[2])
    before = past_key.shape[2] if past_key else 0
    y = _attend_as_onnxruntime(qkv[0], keys, values, mask, attention_bias, before, **settings)
    return y, keys, values
