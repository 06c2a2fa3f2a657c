"""The layers of models with linear attention."""

from typing import Any

from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import choose
from graphrun.ops.decompositions.microsoft.common import lowering
from graphrun.ops.microsoft import gated as ops
from graphrun.ops.microsoft.typed import refuse
from graphrun.ops.portable import cast_like, shaped_like, size_of


@lowering(ops.gated_add)
def _gated_add(b: Builder, x: Var, y: Var, gate: Var, gate_weight: None) -> Var:
    return x + y * gate


@lowering(ops.gated_rms_norm)
def _gated_rms_norm(
    b: Builder, x: Var, scale: Var, gate: Var, *, activation: str, epsilon: float
) -> Var:
    runs = b.Reshape(x, [-1, size_of(b, scale, 0)])
    y = shaped_like(b, b.RMSNormalization(runs, scale, epsilon=epsilon, opset=23), x) * b.Sigmoid(
        gate
    )
    return y * gate if choose("activation", activation, ops.GATE_ACTIVATIONS) else y


@lowering(ops.linear_attention_gate)
def _linear_attention_gate(
    b: Builder, x: Var, bias: Var, scale: Var, rate: Var | None
) -> list[Var]:
    decay = cast_like(b, scale, x) * b.Softplus(x + cast_like(b, bias, x))
    return [decay] if rate is None else [decay, b.Sigmoid(rate)]


@lowering(ops.causal_conv_with_state)
def _causal_conv(b: Builder, *inputs: Var | None, activation: str, dilation: int) -> list[Var]:
    return b.CausalConvWithState(*inputs, activation=activation, dilation=dilation, opset=29)


@lowering(ops.linear_attention)
def _linear_attention(
    b: Builder,
    query: Var,
    key: Var,
    *rest: Var | None,
    q_num_heads: int,
    kv_num_heads: int,
    **attributes: Any,
) -> list[Var]:
    depth, heads = size_of(b, query, 2) / q_num_heads, max(q_num_heads, kv_num_heads)

    def repeated(x: Var, wanted: int) -> Var:
        own = size_of(b, x, 2) / depth
        if own.constant == wanted:
            return x
        copies = b.Expand(b.Reshape(x, [0, 0, own, 1, depth]), [wanted / own, 1])
        return b.Reshape(copies, [0, 0, wanted * depth])

    refuse(state_window=attributes.pop("state_window"))
    query, key = repeated(query, heads), repeated(key, kv_num_heads)
    return b.LinearAttention(
        query, key, *rest, q_num_heads=heads, kv_num_heads=kv_num_heads, opset=27, **attributes
    )
