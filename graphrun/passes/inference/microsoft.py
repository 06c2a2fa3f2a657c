"""The types of onnxruntime's own ops, for which ONNX has no schema."""

import numpy as np

from graphrun.ir import TensorType, Type
from graphrun.ir.sizes import maximum
from graphrun.passes.inference.calls import Call, Rule, Shape, UnknownError, attempted
from graphrun.passes.inference.shapes import same_shape


def output_type(call: Call) -> Type | None:
    """For a node whose op is in `RULES`."""
    rule, like = RULES[call.node.full_op]
    if "EmbedLayerNormalization" in call.node.op and call.at == 1:
        return TensorType(np.dtype(np.int32), attempted(lambda call: call.shape(0)[:1], call))
    return TensorType(getattr(call.fact(like).type, "dtype", None), attempted(rule, call))


def _group_query_attention(call: Call) -> Shape:
    batch, length, width = call.shape(0)
    heads, shared = call.setting("num_heads"), call.setting("kv_num_heads")
    size = call.dims.apply(lambda whole: whole // (heads + 2 * shared * (not call.has(1))), width)
    if call.at == 0:
        return batch, length, call.dims.product((heads, size))
    # The cache may come with room to spare.
    past = call.shape(3)[2] if call.has(3) else 0
    return batch, shared, call.dims.apply(maximum, past, call.values(6)[0]), size


def _attention(call: Call) -> Shape:
    if call.at:
        raise UnknownError
    third = call.dims.apply(lambda whole: whole // 3, call.shape(1)[1])
    return *call.shape(0)[:2], (call.setting("qkv_hidden_sizes") or (third,))[-1]


def _multi_head_attention(call: Call) -> Shape:
    if call.at or len(call.shape(2)) != 3:
        raise UnknownError
    return *call.shape(0)[:2], call.shape(2)[2]


def _gather_blocks(call: Call) -> Shape:
    data, axis = list(call.shape(0)), call.setting("gather_axis", 0) % len(call.shape(0))
    if getattr(call.fact(0).type, "dtype", None) == np.uint8:
        data[-1] = call.dims.product((data[-1], 8 // call.setting("bits", 4)))
    return *data[:axis], *call.shape(1), *data[axis + 1 :]


# The rule for the shapes, and the input whose dtype the outputs have.
RULES: dict[str, tuple[Rule, int]] = {
    f"com.microsoft.{op}": entry
    for op, entry in {
        "Attention": (_attention, 0),
        "EmbedLayerNormalization": (lambda call: (*call.shape(0), call.shape(2)[1]), 2),
        "GatherBlockQuantized": (_gather_blocks, 2),
        "GroupQueryAttention": (_group_query_attention, 0),
        "MatMulNBits": (lambda call: (*call.shape(0)[:-1], call.setting("N")), 0),
        "MultiHeadAttention": (_multi_head_attention, 0),
        "RotaryEmbedding": (same_shape, 0),
    }.items()
}
