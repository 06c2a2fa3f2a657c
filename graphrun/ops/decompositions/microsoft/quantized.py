"""Ops on tensors that are quantized to 8 bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.ops.decompositions.microsoft.common import lowering, with_absent
from graphrun.ops.microsoft import qlinear, quantized_lstm, quantized_products
from graphrun.ops.portable import (
    cast_like,
    plus,
    rank_of,
    scaled,
    size_of,
    sliced,
    zeros,
)
from graphrun.ops.registry import OpDefinition


def _scalar(b: Builder, x: Var) -> Var:
    return x if x.rank == 0 else b.Reshape(x, [])


def _scalar_if_single(b: Builder, x: Var) -> Var:
    return _scalar(b, x) if x.shape is not None and set(x.shape) <= {1} else x


def dequantized(b: Builder, quantized: Var, scale: Var, zero_point: Var | None) -> Var:
    zero = None if zero_point is None else _scalar(b, zero_point)
    return b.DequantizeLinear(quantized, _scalar(b, scale), zero)


def _quantized(b: Builder, x: Var, like: Var, scale: Var, zero_point: Var | None = None) -> Var:
    zero = cast_like(b, b.constant(0), like) if zero_point is None else _scalar(b, zero_point)
    return b.QuantizeLinear(x, _scalar(b, scale), zero)


def _channels_first(b: Builder, layer: Callable[[Var], Var], x: Var, channels_last: int) -> Var:
    if not channels_last:
        return layer(x)
    last = rank_of(x) - 1
    y = layer(b.Transpose(x, perm=[0, last, *range(1, last)]))
    return b.Transpose(y, perm=[0, *range(2, last + 1), 1])


@lowering(qlinear.quantize)
def _quantize(b: Builder, *inputs: Var | None, axis: int) -> Var:
    return b.QuantizeLinear(*inputs, axis=axis)


@lowering(qlinear.dequantize)
def _dequantize(b: Builder, *inputs: Var | None, axis: int) -> Var:
    return b.DequantizeLinear(*inputs, axis=axis)


def _in_floats(op: OpDefinition[..., Any], name: str, count: int = 1) -> None:
    """Lower `op` to dequantizing `count` inputs, the standard op `name`, and quantizing."""

    @lowering(op)
    def lower(b: Builder, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Var:
        def layer(first: Var) -> Var:
            given = first, *inputs[1:]
            reals = (dequantized(b, *given[3 * at : 3 * at + 3]) for at in range(count))
            return _quantized(b, b.emit(name, *reals, **attributes), first, *given[3 * count :])

        return _channels_first(b, layer, inputs[0], channels_last)


_in_floats(qlinear.qlinear_add, "Add", 2)
_in_floats(qlinear.qlinear_mul, "Mul", 2)
_in_floats(qlinear.qlinear_sigmoid, "Sigmoid")
_in_floats(qlinear.qlinear_leaky_relu, "LeakyRelu")
_in_floats(qlinear.qlinear_global_average_pool, "GlobalAveragePool")
_in_floats(qlinear.qlinear_average_pool, "AveragePool")
_in_floats(qlinear.qlinear_softmax, "Softmax")  # Its attribute `opset` goes to the builder.


@lowering(qlinear.qlinear_concat)
def _concat(b: Builder, scale: Var, zero_point: Var, *inputs: Var, axis: int) -> Var:
    parts = (dequantized(b, *inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return _quantized(b, b.Concat(*parts, axis=axis), zero_point, scale, zero_point)


@lowering(qlinear.qlinear_where)
def _where(b: Builder, condition: Var, *inputs: Var) -> Var:
    y = b.Where(condition, dequantized(b, *inputs[:3]), dequantized(b, *inputs[3:6]))
    return _quantized(b, y, inputs[0], *inputs[6:])


@lowering(qlinear.qlinear_conv)
def _conv(b: Builder, x: Var, *rest: Var | None, channels_last: int, **window: Any) -> Var:
    return _channels_first(b, lambda image: b.QLinearConv(image, *rest, **window), x, channels_last)


@lowering(qlinear.nhwc_max_pool)
def _max_pool(b: Builder, x: Var, **window: Any) -> Var:
    return _channels_first(b, partial(b.MaxPool, **window), x, channels_last=1)


def _scaled_sums(b: Builder, sums: Var, left_scale: Var, right_scale: Var) -> Var:
    """Scale integer sums. As in the op, a left vector is per row unless the right is a scalar."""
    left, right = _scalar_if_single(b, left_scale), _scalar_if_single(b, right_scale)
    left = b.Unsqueeze(left, [1]) if left.rank == 1 and right.rank != 0 else left
    return sums.astype(np.float32) * (left * right)


@lowering(quantized_products.matmul_integer_to_float)
def matmul_integer_to_float(
    b: Builder,
    left: Var,
    right: Var,
    left_scale: Var,
    right_scale: Var,
    left_zero: Var | None,
    right_zero: Var | None,
    bias: Var | None,
) -> Var:
    sums = b.MatMulInteger(left, right, left_zero, right_zero)
    return plus(_scaled_sums(b, sums, left_scale, right_scale), bias)


@lowering(quantized_products.dynamic_quantize_matmul)
def _dynamic_quantize_matmul(
    b: Builder, x: Var, weights: Var, scale: Var, zero_point: Var | None, bias: Var | None
) -> Var:
    quantized, own_scale, own_zero = b.DynamicQuantizeLinear(x)
    return matmul_integer_to_float(
        b, quantized, weights, own_scale, scale, own_zero, zero_point, bias
    )


@lowering(quantized_products.quantized_gemm)
def _gemm(b: Builder, *inputs: Any, alpha: float, transA: int, transB: int) -> Var:
    left, left_scale, left_zero, right, right_scale, right_zero = inputs[:6]
    bias, scale, zero_point = with_absent(inputs[6:], 3)
    require((scale is None) == (zero_point is None), "it needs y_scale and y_zero_point together")
    left, right = b.Transpose(left) if transA else left, b.Transpose(right) if transB else right
    sums = plus(b.MatMulInteger(left, right, left_zero, right_zero), bias)
    y = _scaled_sums(b, sums, scaled(left_scale, alpha), right_scale)
    return y if scale is None else _quantized(b, y, left, scale, zero_point)


@lowering(quantized_lstm.dynamic_quantize_lstm)
def _lstm(
    b: Builder,
    x: Var,
    *inputs: Any,
    hidden_size: int,
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    activations: Sequence[str],
    direction: str,
    input_forget: int,
) -> list[Var]:
    """A Scan for each direction, whose body is one step of the standard LSTM."""
    w, r, bias, lengths, initial_h, initial_c, _, *parameters = inputs
    passes = quantized_lstm.passes_of(direction, activations)

    def weights(quantized: Var, scale: Var, zero_point: Var) -> Var:
        scale, zero = (b.Reshape(v.astype(np.float32), [0, 1, -1]) for v in (scale, zero_point))
        return b.Transpose((quantized.astype(np.float32) - zero) * scale, perm=[0, 2, 1])

    def as_if_quantized(value: Var) -> Var:
        return b.DequantizeLinear(*b.DynamicQuantizeLinear(value))

    def cell(own: list[Var | None], h: Var, c: Var, token: Var) -> list[Var]:
        _, h, c = b.LSTM(
            *(b.Unsqueeze(token, [0]), *own, None, as_if_quantized(h), c),
            hidden_size=hidden_size,
            input_forget=input_forget,
            outputs=3,
        )
        return [h, c, h]

    def masked_cell(own: list[Var | None], h: Var, c: Var, token: Var, left: Var) -> list[Var]:
        """`left` counts the steps that each sample still has."""
        new_h, new_c, _ = cell(own, b.Where(left >= 0, h, 0.0), c, token)
        return [b.Where(left > 0, *pair) for pair in ((new_h, h), (new_c, c), (new_h, 0.0))]

    blank = zeros(b, [len(passes), size_of(b, x, 1), hidden_size], np.float32)
    states = [blank if state is None else state for state in (initial_h, initial_c)]
    kinds = [TensorType(np.dtype(np.float32), (None,) * rank) for rank in (3, 3, 2)]
    if lengths is not None:
        lengths = lengths.astype(np.int64)
        times = b.Unsqueeze(b.Range(0, b.Gather(b.Shape(x), 0), 1), [1, 2])
        left = b.Unsqueeze(lengths, [1]) - times
        x = b.Where(times < b.ReduceMax(lengths), x, 0.0)
        states = [b.Where(b.Unsqueeze(lengths, [1]) > 0, state, 0.0) for state in states]
        kinds.append(TensorType(np.dtype(np.int64), (None, 1)))
    by_pass = [weights(w, *parameters[:2]), weights(r, *parameters[2:]), bias, *states]
    tokens, results = as_if_quantized(x), []
    for at, stride in enumerate(passes):
        *own, h, c = (None if v is None else sliced(b, v, 0, at, at + 1) for v in by_pass)
        body = b.subgraph(partial(cell if lengths is None else masked_cell, own), *kinds)
        if lengths is None:
            order = {f"scan_{end}_directions": [int(stride < 0)] for end in ("input", "output")}
            h, c, y = b.Scan(h, c, tokens, body=body, num_scan_inputs=1, outputs=3, **order)
        else:
            ordered = b.ReverseSequence(tokens, lengths) if stride < 0 else tokens
            h, c, y = b.Scan(h, c, ordered, left, body=body, num_scan_inputs=2, outputs=3)
            if stride < 0:
                y = b.Unsqueeze(b.ReverseSequence(b.Squeeze(y, [1]), lengths), [1])
        results.append((h, c, y))
    h, c, y = (
        b.Concat(*parts, axis=axis) for *parts, axis in zip(*results, (0, 0, 1), strict=True)
    )
    return [y, h, c]
