"""The layers of models with linear attention, as onnxruntime-genai writes them."""

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ops import convolution
from graphrun.ops import linear_attention as standard
from graphrun.ops.activation import sigmoid, softplus
from graphrun.ops.attention import merge_heads, split_heads
from graphrun.ops.common import choose
from graphrun.ops.microsoft.normalization import root_mean_normalized
from graphrun.ops.microsoft.typed import (
    Floats,
    OtherReal,
    Real,
    UnsupportedInput,
    microsoft_op,
    refuse,
)
from graphrun.ops.operands import check_rank, check_shape
from graphrun.ops.registry import Trait

# Whether the gate's sigmoid is multiplied by the gate itself.
GATE_ACTIVATIONS = {"silu": True, "swish": True, "sigmoid": False}


@microsoft_op("GatedAdd", Trait.SPECIALIZED)
def gated_add(x: Real, y: Real, gate: Real, gate_weight: UnsupportedInput | None = None) -> Real:
    """x + y * gate, with one gate for each row."""
    check_shape("Y", y, x.shape)
    check_shape("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate


@microsoft_op("GatedRMSNorm", Trait.SPECIALIZED)
def gated_rms_norm(
    x: Real, scale: Real, gate: Real, *, activation: str = "silu", epsilon: float = 1e-5
) -> Real:
    """Each run of features that is as long as `scale` is normalized alone, and then gated."""
    check_rank("scale", scale, 1)
    check_shape("gate", gate, x.shape)
    require(x.ndim and scale.size and x.shape[-1] % scale.size == 0, "its scale does not fit X")
    y = root_mean_normalized(x.reshape(-1, scale.size), scale, epsilon)[0].reshape(x.shape)
    y *= sigmoid(gate)
    return y * gate if choose("activation", activation, GATE_ACTIVATIONS) else y


@microsoft_op("LinearAttentionGate", Trait.SPECIALIZED)
def linear_attention_gate(
    a: Real, dt_bias: Floats, decay_scale: Floats, b: Real | None = None
) -> tuple[Real, ...]:
    """The decay and, given `b`, the update rate."""
    check_shape("dt_bias", dt_bias, a.shape[-1:])
    check_shape("decay_scale", decay_scale, a.shape[-1:])
    check_shape("b", b, a.shape)
    decay = decay_scale * softplus(a + dt_bias)
    return (decay,) if b is None else (decay, sigmoid(b))


@microsoft_op("CausalConvWithState")
def causal_conv_with_state(
    x: Real,
    weight: Real,
    bias: Real | None = None,
    past_state: Real | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Real, Real]:
    refuse(
        channels_last=channels_last,
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        ndim=ndim != 1,
        state_channels_last=state_channels_last > 0,
        state_length=state_length,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )
    return convolution.causal_conv_with_state(
        x, weight, bias, past_state, activation=activation, dilation=dilation
    )


@microsoft_op("LinearAttention", Trait.SPECIALIZED)
def linear_attention(
    query: Real,
    key: Real,
    value: Real,
    past_state: OtherReal | None = None,
    decay: Real | None = None,
    beta: Real | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Real, OtherReal]:
    """The standard op, but the query and the key may have fewer heads than the value."""
    refuse(state_window=state_window)
    check_rank("key", key, 3)
    depth = split_heads("query", query, q_num_heads).shape[3]
    require(depth and kv_num_heads > 0, "it needs at least one head and one feature")
    heads = max(q_num_heads, kv_num_heads)
    y, state, _ = standard.linear_attention(
        _repeated("query", query, q_num_heads, heads),
        _repeated("key", key, key.shape[2] // depth, kv_num_heads),
        value,
        past_state,
        decay,
        beta,
        q_num_heads=heads,
        kv_num_heads=kv_num_heads,
        update_rule=update_rule,
        scale=scale,
        output_count=2,
    )
    return y, state


def _repeated(name: str, x: Tensor, heads: int, wanted: int) -> Tensor:
    require(heads and wanted % heads == 0, f"the {heads} heads of its {name} cannot serve {wanted}")
    return merge_heads(np.repeat(split_heads(name, x, heads), wanted // heads, axis=1))
