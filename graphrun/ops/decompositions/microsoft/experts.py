"""Mixtures of experts. Standard ops cannot route tokens, so every expert sees them all."""

from collections.abc import Callable
from typing import Any

from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import choose
from graphrun.ops.decompositions.microsoft.block_quantized import unpacked
from graphrun.ops.decompositions.microsoft.common import lowering, with_absent
from graphrun.ops.microsoft import experts as ops
from graphrun.ops.microsoft.typed import refuse
from graphrun.ops.portable import END, rank_of, scaled, shaped_like, size_of, sliced


@lowering(ops.mixture)
def _mixture(
    b: Builder, x: Var, router: Var, *layers: Any, normalize_routing_weights: int, **attributes: Any
) -> Var:
    shares = b.Softmax(router)
    return _mixed(
        b, x, router, shares, normalize_routing_weights, *with_absent(layers, 4), **attributes
    )


@lowering(ops.quantized_mixture)
def _quantized_mixture(
    b: Builder,
    x: Var,
    router: Var,
    *inputs: Any,
    accuracy_level: int,
    block_size: int,
    expert_weight_bits: int,
    normalize_routing_weights: int,
    quant_type: str,
    weights_prepacked: int,
    **attributes: Any,
) -> Var:
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked > 0)
    by_layer = [attributes.pop(f"fc{at}_expert_weight_bits") for at in (1, 2, 3)]
    ops.check_bits(expert_weight_bits, *by_layer)
    inputs, bits = with_absent(inputs, 13), expert_weight_bits

    def weights(packed: Var, scales: Var, zero_points: Var | None) -> Var:
        by_block = b.Reshape(scales, [0, 0, -1, 1])
        zero: Var | int = 2 ** (bits - 1)
        if zero_points is not None:
            leading = [0] * (rank_of(scales) - 1)
            zero = b.Reshape(unpacked(b, zero_points, bits, scales), [*leading, -1])
            zero = shaped_like(b, sliced(b, zero, -1, 0, size_of(b, scales, -1)), by_block)
        values = b.Reshape(unpacked(b, packed, bits, scales), [b.Shape(by_block, end=3), -1])
        return b.Reshape((values - zero) * by_block, [0, 0, -1])

    first, second = (weights(inputs[3 * at], inputs[3 * at + 1], inputs[9 + at]) for at in (0, 1))
    given = inputs[12]
    shares, normalize = (
        (b.Softmax(router), 1) if given is None else (given, normalize_routing_weights)
    )
    return _mixed(
        b, x, router, shares, normalize, first, inputs[2], second, inputs[5], **attributes
    )


def _mixed(
    b: Builder,
    x: Var,
    router: Var,
    shares: Var,
    normalize: int,
    first: Var,
    first_bias: Var | None,
    second: Var,
    second_bias: Var | None,
    *,
    k: int,
    use_sparse_mixer: int,
    **activation: Any,
) -> Var:
    def layer(tokens: Var, weights: Var, bias: Var | None) -> Var:
        y = tokens @ b.Transpose(weights, perm=[0, 2, 1])
        return y if bias is None else y + b.Unsqueeze(bias, [1])

    # Of equal experts the last wins, so TopK gets them backward.
    _, from_last = b.TopK(sliced(b, router, 1, -1, -END, -1), [k])
    chosen = size_of(b, router, 1) - 1 - from_last
    shares = b.GatherElements(shares, chosen, axis=1)
    shares = shares / b.ReduceSum(shares, [1]) if normalize else shares
    hidden = _activated(b, layer(b.Flatten(x, axis=-1), first, first_bias), **activation)
    by_token = b.Transpose(layer(hidden, second, second_bias), perm=[1, 0, 2])
    picked = b.GatherND(by_token, b.Unsqueeze(chosen, [2]), batch_dims=1)
    return shaped_like(b, b.Unsqueeze(shares, [1]) @ picked, x)


def _activated(
    b: Builder,
    x: Var,
    *,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit: float,
    swiglu_limit_after_activation: int,
) -> Var:
    def swiglu() -> Var:
        gate = b.Min(sliced(b, x, 2, 0, step=2), swiglu_limit)
        linear = b.Clip(sliced(b, x, 2, 1, step=2), -swiglu_limit, swiglu_limit)
        return gate * b.Sigmoid(scaled(gate, activation_alpha)) * (linear + activation_beta)

    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation)
    ops.check_fusion(activation_type, swiglu_fusion)
    functions: dict[str, Callable[[], Var]] = {
        "relu": lambda: b.Relu(x),
        "gelu": lambda: b.Gelu(x, approximate="tanh"),
        "silu": lambda: x * b.Sigmoid(x),
        "identity": lambda: x,
        "swiglu": swiglu,
    }
    return choose("activation_type", activation_type, functions)()
