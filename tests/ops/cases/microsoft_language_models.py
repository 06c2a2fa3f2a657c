import numpy as np

from tests.ops.cases.microsoft import MS, real
from tests.ops.table import cases

EXPERTS = 4


def routing(d):
    """The attributes, and how many results the first layer has for each feature."""
    activation = d.choice("swiglu", "relu", "gelu", "silu", "identity")
    attributes = {"k": d.integer(1, 3), "normalize_routing_weights": d.flag()}
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": d.maybe(0.7)}
        attributes |= {"activation_alpha": d.maybe(1.702), "activation_beta": d.maybe(1.0)}
    return attributes | {"activation_type": activation}, 1 + (activation == "swiglu")


def tokens(d, width):
    x = real(d, *d.shape(1, 2, max_size=3, empty=False), width)
    return x, real(d, x.size // width, EXPERTS)


@cases(MS + "MoE")
def mixture(d):
    (attributes, fused), (width, inner) = routing(d), d.integers(2, 2, 5)
    return d.case(
        *tokens(d, width),
        *(real(d, EXPERTS, fused * inner, width), d.maybe(real(d, EXPERTS, fused * inner))),
        *(real(d, EXPERTS, width, inner), d.maybe(real(d, EXPERTS, width))),
        **attributes,
    )


@cases(MS + "QMoE")
def quantized_mixture(d):
    (attributes, fused), block, has_zeros = routing(d), d.maybe(16), d.flag()
    # By blocks, onnxruntime takes 8-bit weights only with 8-bit activations.
    bits = d.choice(4, 2) if block else d.choice(4, 8)

    def layer(rows, depth):
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        zeros = d.tensor((*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8, 0, 255)
        packed = d.tensor((EXPERTS, rows, depth * bits // 8), np.uint8, 0, 255)
        scales = real(d, *shape) / 2**bits
        return packed, scales, d.maybe(real(d, EXPERTS, rows)), zeros if has_zeros else None

    (x, router), first, second = tokens(d, 32), layer(48 * fused, 32), layer(32, 48)
    return d.case(
        *(x, router, *first[:3], *second[:3], None, None, None, first[3], second[3], None),
        d.maybe(router + 2),
        block_size=block,
        expert_weight_bits=bits,
        **attributes,
    )


@cases(MS + "GatedAdd")
def gated_add(d):
    shape = d.shape(1, 3, empty=False)
    return d.case(real(d, *shape), real(d, *shape), real(d, *shape[:-1], 1))


@cases(MS + "GatedRMSNorm")
def gated_rms_norm(d):
    rows, heads, features = d.integers(3, 1, 4)
    x, gate = real(d, 2, rows, heads * features), real(d, 2, rows, heads * features)
    activation = d.choice(None, "swish", "sigmoid")
    return d.case(x, real(d, features), gate, activation=activation, epsilon=0.01)


@cases(MS + "LinearAttentionGate")
def linear_attention_gate(d):
    shape, has_rate = d.integers(3, 1, 4), d.flag()
    vectors = (real(d, shape[2]) for _ in range(2))
    return d.case(real(d, *shape), *vectors, *[real(d, *shape)] * has_rate, outputs=1 + has_rate)


@cases(MS + "CausalConvWithState")
def causal_conv_with_state(d):
    (batch, channels, length), taps, dilation = (
        d.integers(3, 1, 4),
        d.integer(2, 4),
        d.integer(1, 2),
    )
    return d.case(
        *(real(d, batch, channels, length), real(d, channels, 1, taps), d.maybe(real(d, channels))),
        d.maybe(real(d, batch, channels, (taps - 1) * dilation)),
        outputs=2,
        activation=d.maybe("silu"),
        dilation=dilation,
    )


@cases(MS + "LinearAttention")
def linear_attention(d):
    (batch, length, depth, width), rule = d.integers(4, 1, 3), d.choice("gated_delta", "linear")
    queries, keys, values = d.choice((2, 2, 4), (2, 2, 2), (4, 2, 2), (2, 4, 4))
    gates = [-abs(real(d, batch, length, values)), abs(real(d, batch, length, values))]
    return d.case(
        *(real(d, batch, length, n) for n in (queries * depth, keys * depth, values * width)),
        d.maybe(real(d, batch, values, depth, width)),
        *(gates if rule != "linear" else ()),
        outputs=2,
        q_num_heads=queries,
        kv_num_heads=values,
        update_rule=rule,
        scale=d.maybe(0.5),
    )


@cases(MS + "MRotaryEmbedding")
def multimodal_rotary_embedding(d):
    (batch, heads, length), section, spare = (
        d.integers(3, 1, 3),
        d.integers(3, 1, 3),
        d.choice(0, 2),
    )
    half = sum(section)
    features = 2 * half + spare
    return d.case(
        real(d, *d.choice((batch, heads, length, features), (batch, length, heads * features))),
        d.tensor((3, batch, length), np.int64, 0, 7),
        *(real(d, 8, half), real(d, 8, half)),
        mrope_section=section,
        mrope_layout=d.flag(),
        interleaved=d.flag(),
        num_heads=heads,
        rotary_embedding_dim=2 * half if spare else None,
        scale=d.maybe(0.5),
    )
