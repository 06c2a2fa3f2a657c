"""Mixtures of experts: each token goes through the few feed-forward layers that a router picks."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.activation import gelu, relu, swish
from graphrun.ops.common import choose
from graphrun.ops.linalg import matmul
from graphrun.ops.microsoft.block_quantized import unpacked
from graphrun.ops.microsoft.typed import Bytes, Real, UnsupportedInput, microsoft_op, refuse
from graphrun.ops.operands import check_rank, check_shape
from graphrun.ops.registry import Trait
from graphrun.ops.softmax import softmax

# Given an expert and its tokens, a layer's results.
ExpertLayer: TypeAlias = Callable[[int, Tensor], Tensor]


@microsoft_op("MoE", Trait.SPECIALIZED)
def mixture(
    x: Real,
    router: Real,
    fc1: Real,
    fc1_bias: Real | None,
    fc2: Real,
    fc2_bias: Real | None = None,
    fc3: UnsupportedInput | None = None,
    fc3_bias: UnsupportedInput | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Real:
    """`router` holds logits. As in onnxruntime on the CPU, `use_sparse_mixer` has no effect."""
    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation)
    chosen = _chosen(router, k)
    shares = _shares(softmax(router), chosen, normalize_routing_weights)
    act = _activation(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    )
    first = _layer(fc1, fc1_bias, router, fc1.__getitem__)
    return _mixed(x, chosen, shares, first, act, _layer(fc2, fc2_bias, router, fc2.__getitem__))


@microsoft_op("QMoE", Trait.SPECIALIZED)
def quantized_mixture(
    x: Real,
    router: Real,
    fc1: Bytes,
    fc1_scales: Real,
    fc1_bias: Real | None,
    fc2: Bytes,
    fc2_scales: Real,
    fc2_bias: Real | None = None,
    fc3: UnsupportedInput | None = None,
    fc3_scales: UnsupportedInput | None = None,
    fc3_bias: UnsupportedInput | None = None,
    fc1_zero_points: Bytes | None = None,
    fc2_zero_points: Bytes | None = None,
    fc3_zero_points: UnsupportedInput | None = None,
    router_weights: Real | None = None,
    fc1_global_scale: UnsupportedInput | None = None,
    fc2_global_scale: UnsupportedInput | None = None,
    fc1_act_scale: UnsupportedInput | None = None,
    fc2_act_scale: UnsupportedInput | None = None,
    fc1_act_block_scale: UnsupportedInput | None = None,
    fc2_act_block_scale: UnsupportedInput | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Real:
    """Unlike MoE's, the chosen experts' shares always add up to 1, unless they are given."""
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked > 0)
    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation)
    check_bits(
        expert_weight_bits, fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    )
    check_shape("router_weights", router_weights, router.shape)
    chosen = _chosen(router, k)
    if router_weights is None:
        shares = _shares(softmax(router), chosen, normalize=1)
    else:
        shares = _shares(router_weights, chosen, normalize_routing_weights)
    act = _activation(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    )
    first, second = (
        _layer(
            packed,
            bias,
            router,
            partial(_weights, packed, scales, zeros, expert_weight_bits, block_size),
        )
        for packed, scales, zeros, bias in (
            (fc1, fc1_scales, fc1_zero_points, fc1_bias),
            (fc2, fc2_scales, fc2_zero_points, fc2_bias),
        )
    )
    return _mixed(x, chosen, shares, first, act, second)


def check_bits(bits: int, *by_layer: int | None) -> None:
    """Refuse a layer whose weights have another number of bits than the others'."""
    refuse(
        **{f"fc{at}_expert_weight_bits": x not in (None, bits) for at, x in enumerate(by_layer, 1)}
    )


def _chosen(router: Tensor, k: int) -> Tensor:
    """Each token's experts. Of equal ones, the last wins."""
    check_rank("router_probs", router, 2)
    require(0 < k <= router.shape[1], f"its k must be from 1 to {router.shape[1]}, its experts")
    return np.argsort(router, stable=True)[:, -k:]


def _shares(weights: Tensor, chosen: Tensor, normalize: int) -> Tensor:
    shares = np.take_along_axis(weights, chosen, 1)
    return shares / shares.sum(1, keepdims=True) if normalize else shares


def _weights(
    packed: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int, block: int, expert: int
) -> Tensor:
    """Dequantize an expert, by row or by block. Zero points are packed along their last axis."""
    weights = unpacked(packed[expert], bits)
    rows, depth = weights.shape
    blocks = depth // block if scales.ndim == 3 and block > 0 else 1
    require(scales.size == len(packed) * rows * blocks, "its scales do not fit its weights")
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        zeros = unpacked(zero_points[expert], bits)[..., : scales.shape[-1]].reshape(
            rows, blocks, 1
        )
    by_block = weights.reshape(rows, blocks, -1)
    by_block -= zeros
    by_block *= scales[expert].reshape(rows, blocks, 1)
    return weights


def _layer(
    stored: Tensor, bias: Tensor | None, router: Tensor, weights: Callable[[int], Tensor]
) -> ExpertLayer:
    check_rank("weights", stored, 3)
    require(
        len(stored) == router.shape[1], f"its weights must be those of {router.shape[1]} experts"
    )
    check_shape("bias", bias, stored.shape[:2])
    return lambda expert, x: matmul(x, weights(expert).T) + (0 if bias is None else bias[expert])


def check_fusion(activation: str, fusion: int) -> None:
    require(activation != "swiglu" or fusion == 1, "graphrun supports only a swiglu_fusion of 1")


def _activation(
    name: str, fusion: int, alpha: float, beta: float, limit: float
) -> Callable[[Tensor], Tensor]:
    def swiglu(x: Tensor) -> Tensor:
        gate, linear = np.minimum(x[:, ::2], limit), x[:, 1::2].clip(-limit, limit)
        return swish(gate, alpha=alpha) * (linear + beta)

    check_fusion(name, fusion)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "relu": relu,
        "gelu": partial(gelu, approximate="tanh"),
        "silu": partial(swish, alpha=1.0),
        "identity": np.asarray,
        "swiglu": swiglu,
    }
    return choose("activation_type", name, functions)


def _mixed(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: ExpertLayer,
    activation: Callable[[Tensor], Tensor],
    second: ExpertLayer,
) -> Tensor:
    require(x.ndim in (2, 3), f"its input must have rank 2 or 3, not {x.ndim}")
    tokens = x.reshape(-1, x.shape[-1])
    require(len(tokens) == len(chosen), f"its router_probs needs {len(tokens)} rows")
    reserve(x.shape, x.itemsize)
    y = np.zeros_like(tokens)
    for expert in np.unique(chosen).tolist():
        check_deadline()
        rows, slots = np.nonzero(chosen == expert)
        result = second(expert, activation(first(expert, tokens[rows])))
        check_shape("experts' result", result, (len(rows), x.shape[-1]))
        y[rows] += shares[rows, slots, None] * result
    return y.reshape(x.shape)
