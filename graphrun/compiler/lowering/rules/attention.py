"""Softmax attention."""

import math
import operator

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    constant,
    empty,
)
from graphrun.compiler.lowering.epilogues import Epilogue, Finish
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, target
from graphrun.compiler.lowering.products import even_parts, panels_of, tasks_wanted
from graphrun.compiler.lowering.rules.copies import concat
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.sizes import maximum, minimum
from graphrun.kernels import attention as kernels
from graphrun.kernels import formulas
from graphrun.kernels.attention import Zeroed
from graphrun.kernels.tiles import TALLEST, best_tile
from graphrun.ops.linalg import matmul_shape

_SCORES_IN_A_BLOCK = 32 << 10


def attend(queries: Array, keys: Array, values: Array, on_scores: Finish, zeroed: Zeroed) -> Array:
    """`softmax(on_scores(queries @ keys)) @ values`."""
    needs(all(x.dtype == FLOAT and x.ndim > 1 and x.size for x in (queries, keys, values)))
    scores = matmul_shape(queries.shape, keys.shape)
    shape = matmul_shape(scores, values.shape)
    *outer, count, length = scores
    needs(shape[:-1] == scores[:-1])
    epilogue = on_scores(scores, FLOAT)
    needs(epilogue.dtype == FLOAT)
    depth, value_size, tile = queries.shape[-1], shape[-1], best_tile(target().cpu)
    # Heads side by side, since they are nearly always joined next.
    order = (
        (0, len(shape) - 2, *range(1, len(shape) - 2), len(shape) - 1) if len(shape) > 3 else None
    )
    out = empty(shape, FLOAT, order)
    matrices = [
        out,
        *(array.broadcast_to(scores) for array in epilogue.inputs),
        queries.with_dense_rows().broadcast_to((*outer, count, depth)),
        *(panels_of(x, tile).stack(tuple(outer)) for x in (keys, values)),
    ]
    cycles = math.prod(scores) * ((depth + value_size) // (2 * target().cpu.lanes) + 2)
    most = minimum(
        48, _SCORES_IN_A_BLOCK // length, count * math.prod(outer) // tasks_wanted(cycles)
    )
    rows = even_parts(count, maximum(most, 4 * tile.rows), tile.rows)
    row_floats = kernels.row_floats(length, tile) + kernels.row_floats(value_size, tile) + 1
    launch(
        kernels.attention,
        matrices,
        depth,
        value_size,
        size=(count, length),
        block=(rows, length),
        cycles=cycles,
        scratch=4 * (rows + TALLEST) * row_floats,
        may_give_up=zeroed is Zeroed.MASKED_ROWS,
        tile=tile,
        formula=epilogue.formula,
        zeroed=zeroed,
    )
    return out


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
    is_causal: int = 0,
) -> tuple[Array, Array, Array]:
    needs(q.ndim == k.ndim == v.ndim and key_counts is None and bool(past_key) == bool(past_value))
    queries = _heads(q, q_num_heads)
    keys, values = _heads(k, kv_num_heads, past_key), _heads(v, kv_num_heads, past_value)
    (batch, heads, count, depth), (_, groups, length, _) = queries.shape, keys.shape
    needs(keys.shape[0] == batch and values.shape[:3] == keys.shape[:3] and not heads % groups)
    scores = batch, heads, count, length
    epilogue = Epilogue(FLOAT)
    if is_causal:
        past = constant(past_key.shape[2] if past_key else 0, np.int64)
        epilogue = epilogue.after(formulas.causal, counting(length), counting(count)[:, None], past)
    if mask:
        needs(mask.dtype in (FLOAT, bool) and mask.shape[-1:] == (length,))
        epilogue = epilogue.after(formulas.masked, mask)
    epilogue = epilogue.after(
        operator.mul, constant(int(depth) ** -0.5 if scale is None else scale, FLOAT)
    )

    def by_group(x: Array) -> Array:
        return x.reshape(batch, groups, heads // groups, *x.shape[2:])

    y = attend(
        by_group(queries),
        keys[:, :, None].moveaxis(-1, -2),
        values[:, :, None],
        lambda *_: epilogue.viewed(scores, by_group),
        Zeroed.MASKED_ROWS,
    ).reshape(batch, heads, count, -1)
    return y if q.ndim == 4 else y.moveaxis(1, 2).reshape(batch, count, -1), keys, values


def _heads(x: Array, count: int | None, past: Array | None = None) -> Array:
    """As [batch, heads, sequence, features], after `past`."""
    needs(x.size and x.ndim in (3, 4))
    if x.ndim == 3:
        needs(count and count > 0)
        x = x.reshape(*x.shape[:2], count, -1).moveaxis(2, 1)
    needs(count in (None, x.shape[1]))
    return concat(past, x, axis=2) if past else x
