"""Attention, recurrent layers and bags of embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.pytorch.calls import AtenCall, leaves
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.activations import safe_softmax
from graphrun.importers.pytorch.ops.scatter import index_reduce
from graphrun.importers.pytorch.ops.table import (
    Converted,
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import sliced, swapped


@aten("scaled_dot_product_attention")
def attention(
    b: Builder,
    query: Converted,
    key: Converted,
    value: Converted,
    call: AtenCall,
    attn_mask: Var | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Var:
    require(not dropout_p, c.IN_TRAINING)
    q, k, v = (meta.sizes if meta else () for meta in call.input_metas[:3])
    if attn_mask is not None and attn_mask.dtype != np.bool_:
        attn_mask = attn_mask.astype(c.dtype_of(query))
    is_plain = len(q) in (3, 4) and k[:-2] == v[:-2] and len(q) == len(k)
    # ONNX's op broadcasts no batch, and takes the root of its scale.
    if (
        is_plain
        and q[:-3] == k[:-3]
        and (enable_gqa or q[-3] == k[-3])
        and (scale or 1) > 0 != scale
    ):
        front = [0] * (len(q) == 3)
        if attn_mask is not None:
            attn_mask = b.Expand(attn_mask, [c.size(b, query, -2), c.size(b, key, -2)])
        inputs = (c.unsqueeze(b, x, front) for x in (query, key, value))
        settings = {"is_causal": is_causal or None, "scale": scale and float(scale), "opset": 23}
        return c.squeeze(b, b.Attention(*inputs, attn_mask, **settings), front)
    if enable_gqa:
        heads = c.count_to(b, count := c.size(b, query, -3))
        key, value = (b.Gather(x, heads * c.size(b, x, -3) / count, axis=-3) for x in (key, value))
    query, key, value = map(c.widened, (query, key, value))
    width = c.tensor(b, c.size(b, query, -1), query.dtype)
    scores = query @ swapped(b, key) * (1 / b.Sqrt(width) if scale is None else scale)
    if is_causal:
        attn_mask = c.positions(b, scores, -1) <= c.positions(b, scores, -2)
    if attn_mask is not None:
        is_flags = attn_mask.dtype == np.bool_
        scores = (
            b.Where(attn_mask, scores, -math.inf) if is_flags else scores + c.widened(attn_mask)
        )
    return safe_softmax(b, scores, -1, c.dtype_of(scores)) @ value


def _add_recurrent(name: str, op: str, gates: Sequence[int], activation: str = "") -> None:
    """`gates` lists PyTorch's gates in ONNX's order."""

    def stacked(b: Builder, directions: Sequence[Var]) -> Var:
        parts = (b.Split(x, num_outputs=len(gates), outputs=len(gates)) for x in directions)
        return arrays.pack(b, [b.Concat(*(x[at] for at in gates), axis=0) for x in parts], 0)

    @aten(name)
    def recurrent(
        b: Builder,
        x: Precise,
        hx: list[Precise],
        params: list[Precise],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Var, ...]:
        require(not (train and dropout and num_layers > 1), c.IN_TRAINING)
        ways, each = 1 + bidirectional, 4 if has_biases else 2
        require(len(params) == num_layers * ways * each, "its proj_size is not supported.")
        settings: dict[str, Any] = {
            "direction": "bidirectional" if bidirectional else None,
            "hidden_size": c.fixed_size(params[1], 1),
            "activations": [activation] * ways if activation else None,
            "linear_before_reset": 1 if op == "GRU" else None,
            "outputs": 3 if op == "LSTM" else 2,
        }
        x, finals = c.permute(b, x, [1, 0, 2]) if batch_first else x, []
        for first in range(0, num_layers * ways, ways):
            own = params[first * each : (first + ways) * each]
            w, r, *biases = (stacked(b, own[at::each]) for at in range(each))
            bias = b.Concat(*biases, axis=1) if biases else None
            states = (sliced(b, state, 0, first, first + ways) for state in leaves(hx))
            y, *last = b.emit(op, x, w, r, bias, None, *states, **settings)
            x = (
                b.Reshape(c.permute(b, y, [0, 2, 1, 3]), [0, 0, -1])
                if ways > 1
                else b.Squeeze(y, [1])
            )
            finals.append(last)
        x = c.permute(b, x, [1, 0, 2]) if batch_first else x
        return x, *(b.Concat(*layers, axis=0) for layers in zip(*finals, strict=True))

    @aten(f"{name}_cell")
    def cell(
        b: Builder,
        x: Precise,
        hx: list[Precise],
        w_ih: Precise,
        w_hh: Precise,
        b_ih: Precise | None = None,
        b_hh: Precise | None = None,
    ) -> list[Var]:
        x, *states = (b.Unsqueeze(y, [0]) for y in (x, *leaves(hx)))
        blank = c.full(b, [c.size(b, w_ih, 0)], 0, x.dtype)
        params = [w_ih, w_hh, *(blank if bias is None else bias for bias in (b_ih, b_hh))]
        _, *last = recurrent(b, x, states, params, True, 1, 0, False, False, False)
        return [b.Squeeze(y, [0]) for y in last]


_add_recurrent("lstm", "LSTM", (0, 3, 1, 2))
_add_recurrent("gru", "GRU", (1, 0, 2))
_add_recurrent("rnn_tanh", "RNN", (0,), "Tanh")
_add_recurrent("rnn_relu", "RNN", (0,), "Relu")


@aten("embedding_bag")
def embedding_bag(
    b: Builder,
    weight: Var,
    indices: Var,
    offsets: Var,
    mode: int = 0,
    per_sample_weights: Precise | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Any, ...]:
    """Here a negative `padding_idx` counts from the end."""
    padding = -1 if padding_idx is None else padding_idx % c.size(b, weight, 0)
    return _bags(
        b, weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding
    )


@aten("_embedding_bag _embedding_bag_forward_only")
def _bags(
    b: Builder,
    weight: Var,
    indices: Var,
    offsets: Var,
    mode: int = 0,
    per_sample_weights: Precise | None = None,
    include_last_offset: bool = False,
    padding_idx: Size = -1,
) -> tuple[Any, ...]:
    """Its other results serve only the backward pass."""
    require(mode in (0, 1, 2), f"its mode {mode} is unknown.")
    indices, offsets = c.flat(b, indices), int64(offsets)
    rows = c.widened(b.Gather(weight, indices))
    if per_sample_weights is not None:
        rows = rows * b.Reshape(per_sample_weights, [-1, 1])
    # Each offset starts the next bag. What belongs to no bag goes to a spare one, at the end.
    marks = c.full(b, [c.size(b, indices, 0) + 1], 0, c.INT64)
    ones = c.full(b, b.Shape(offsets), 1, c.INT64)
    bags = (
        sliced(b, b.CumSum(b.ScatterElements(marks, offsets, ones, reduction="add"), 0), 0, 0, -1)
        - 1
    )
    if isinstance(padding_idx, Var) or padding_idx >= 0:
        bags = b.Where(b.Equal(int64(indices), padding_idx), -1, bags)
    count = c.size(b, offsets, 0) + (not include_last_offset)
    y = c.full(b, [count, c.size(b, weight, 1)], 0, rows.dtype)
    y = index_reduce(b, y, 0, bags, rows, "amax" if mode == 2 else "sum", include_self=mode != 2)
    if mode == 1:
        ones = c.full(b, b.Shape(bags), 1, y.dtype)
        sizes = b.ScatterElements(c.full(b, [count], 0, y.dtype), bags, ones, reduction="add")
        y = y / b.Unsqueeze(b.Max(sizes, 1), [1])
    return sliced(b, y, 0, 0, -1), None, None, None
