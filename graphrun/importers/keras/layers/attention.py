"""Attention layers."""

import math
import operator
from functools import reduce
from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.layers.activations import softmax
from graphrun.importers.keras.layers.masks import mask_of, with_mask
from graphrun.importers.keras.layers.table import (
    Axis,
    Floats,
    Size,
    Weights,
    layer,
    positive_axes,
    shape_of,
)
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import size_of


def _distances(b: Builder, query: Var, value: Var, axis: int) -> Var:
    """How many steps each query lies after each value, as [1, queries, values]."""
    rows, columns = (b.Range(0, size_of(b, x, axis), 1) for x in (query, value))
    return b.Unsqueeze(rows, [0, 2]) - columns


def _all_of(masks: list[Var]) -> Var | None:
    return reduce(operator.and_, masks) if masks else None


@layer("Attention", "AdditiveAttention")
def attention(
    b: Builder,
    inputs: list[Floats],
    *,
    use_scale: bool,
    score_mode: Literal["dot", "concat"] = "dot",
    causal: bool = False,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
    weights: Weights,
    version: int,
    node: SourceNode,
) -> tuple[Var, Var]:
    require(len(inputs) in (2, 3), "it takes a query, a value and perhaps a key.")
    query, value, key = inputs[0], inputs[1], inputs[-1]

    def scaled(x: Var) -> Var:
        return x * weights["scale"] if use_scale else x

    if node.op == "Attention" and score_mode == "dot":
        scores = scaled(query @ arrays.flipped(b, key))
    else:
        sums = b.Unsqueeze(query, [-2]) + b.Unsqueeze(key, [-3])
        if node.op == "Attention":
            terms = b.Tanh(scaled(sums)) * weights["concat_score_weight"]
        else:
            terms = scaled(b.Tanh(sums))
        scores = b.ReduceSum(terms, [-1], keepdims=0)
    masks = [] if (mask := mask_of(value)) is None else [b.Unsqueeze(mask, [-2])]
    if causal or use_causal_mask:
        masks.append(_distances(b, query, value, -2) >= 0)
    shares = softmax(b, scores, -1, _all_of(masks), clears=version == 3)
    y = shares @ value
    if (mask := mask_of(query)) is not None:
        y = b.Where(b.Unsqueeze(mask, [-1]), y, 0)
    return with_mask(y, mask), shares


def _projected(b: Builder, x: Var, weights: Weights, part: str, taken: int = 1) -> Var:
    """Apply one of the inner dense layers, which contracts the last `taken` axes of `x`."""
    kernel, bias = weights[f"{part}_dense/kernel"], weights.get(f"{part}_dense/bias")
    shape = shape_of(kernel, 3 if taken == 1 else None)
    kept = [0] * (rank_of(x) - taken)
    rows = b.Reshape(x, [*kept, math.prod(shape[:taken])]) if taken > 1 else x
    y = rows @ b.Reshape(kernel, [math.prod(shape[:taken]), -1])
    if bias is not None:
        y += b.Reshape(bias, [-1])
    return b.Reshape(y, [*kept, *shape[taken:]]) if len(shape) > taken + 1 else y


@layer("MultiHeadAttention", "GroupedQueryAttention")
def multi_head_attention(
    b: Builder,
    query: Floats,
    value: Floats,
    key: Var | None = None,
    *,
    attention_mask: Var | None = None,
    query_mask: Var | None = None,
    value_mask: Var | None = None,
    key_mask: Var | None = None,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
    attention_axes: Axis | list[Axis] | None = None,
    sliding_window: Size | None = None,
    use_gate: bool = False,
    use_bias: bool,
    dropout: float,
    num_heads: Any = None,
    num_query_heads: Any = None,
    num_key_value_heads: Any = None,
    key_dim: Any = None,
    value_dim: Any = None,
    head_dim: Any = None,
    output_shape: Any = None,
    weights: Weights,
    version: int,
) -> tuple[Var, Var]:
    """The kernels' shapes already hold the numbers of heads and their sizes."""
    rank = rank_of(query)
    require(rank == rank_of(value) >= 3, "its query and value must have one rank, of 3 or more.")
    masks = [] if attention_mask is None else [attention_mask.astype(np.bool_)]
    for x, given, axis in ((query, query_mask, -1), (value, value_mask, -2), (key, key_mask, -2)):
        if (mask := mask_of(x) if given is None else given) is not None:
            masks.append(b.Unsqueeze(mask.astype(np.bool_), [axis]))
    if use_causal_mask:
        masks.append(_distances(b, query, value, 1) >= 0)
    if sliding_window:
        masks.append(abs(_distances(b, query, value, 1)) < sliding_window)
    parts = {"query": query, "key": value if key is None else key, "value": value}
    q, k, v = (_projected(b, x, weights, part) for part, x in parts.items())
    _, heads, size = shape_of(weights["query_dense/kernel"])
    if (shared := shape_of(weights["key_dense/kernel"])[1]) != heads:
        k, v = (b.Gather(x, np.arange(heads) * shared // heads, axis=-2) for x in (k, v))
    axes = list(range(1, rank - 1))
    if attention_axes is not None:
        axes = positive_axes(attention_axes, rank)
    require(set(axes) <= set(range(1, rank - 1)), f"it cannot attend over {attention_axes}.")
    # Keras 3 has a fused path, which gives a fully masked query the mean of all values.
    is_fused = rank == 3 and not dropout and not return_attention_scores
    clears = version == 3 and not is_fused
    y, shares = _attend(b, q * size**-0.5, k, v, axes, _all_of(masks), clears)
    if use_gate:
        y *= b.Sigmoid(_projected(b, query, weights, "gate"))
    return with_mask(_projected(b, y, weights, "output", 2), mask_of(query)), shares


def _attend(
    b: Builder, q: Var, k: Var, v: Var, axes: list[int], mask: Var | None, clears: bool
) -> tuple[Var, Var]:
    """Attend over `axes`, of tensors that end in [heads, size]. Give the result and the scores."""
    last, count = rank_of(q) - 1, len(axes)
    order = [*(axis for axis in range(last) if axis not in axes), *axes, last]
    q, k, v = (b.Transpose(x, perm=order) for x in (q, k, v))
    outer, queries, keys = (
        sizes(b, q)[: last - count],
        sizes(b, q)[-count - 1 : -1],
        sizes(b, k)[-count - 1 : -1],
    )
    if count > 1:
        q, k, v = (arrays.reshape(b, x, [*outer, -1, sizes(b, x)[-1]]) for x in (q, k, v))
    scores = q @ arrays.flipped(b, k)
    if mask is not None:
        for _ in range(len(outer) + 2 * count - rank_of(mask)):
            mask = b.Unsqueeze(mask, [max(-2 * count - 1, -rank_of(mask) - 1)])
        if count > 1:
            mask = b.Reshape(b.Expand(mask, [*outer, *queries, *keys]), b.Shape(scores))
    shares = softmax(b, scores, -1, mask, clears)
    y = shares @ v
    if count > 1:
        y = arrays.reshape(b, y, [*outer, *queries, sizes(b, y)[-1]])
        shares = arrays.reshape(b, shares, [*outer, *queries, *keys])
    return b.Transpose(y, perm=np.argsort(order).tolist()), shares
