"""Invalid neural network nodes are refused with their cause, and so are those that ask too much."""

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.errors import LimitError
from tests.ops.case import Case

HUGE = 1 << 40


def ones(*shape):
    return np.ones(shape, np.float32)


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def node(op, *inputs, opset=29, outputs=1, **attributes):
    return Case(op, opset, inputs, attributes, outputs)


def each(names, rows):
    return pytest.mark.parametrize(names, rows, ids=lambda item: getattr(item, "op", ""))


IMAGE, KERNEL = ones(1, 2, 4, 4), ones(2, 2, 3, 3)
HEADS = ones(1, 2, 3, 4)
RNN = ones(3, 1, 2), ones(1, 2, 2), ones(1, 2, 2)
TOKENS = ones(1, 3, 4), ones(1, 3, 4), ones(1, 3, 4)
BOX = f32([0, 0, 1, 1])
CROPPING = {"coordinate_transformation_mode": "tf_crop_and_resize"}

INVALID = [
    (node("MatMul", ones(2, 3), ones(4, 2)), "rows of length 3 by columns of length 4"),
    (node("MatMul", ones(2, 1, 1), ones(3, 1, 1)), "do not broadcast"),
    (node("MatMul", ones(), ones(1)), "scalar"),
    (node("Gemm", ones(1, 2), ones(2, 2), ones(3, 2)), "C of shape .3, 2. does not broadcast"),
    (node("Gemm", ones(2, 2, 2), ones(2, 2), opset=13), "A must have rank 2"),
    (node("Gemm", ones(2, 2), ones(2, 2), ones(2), opset=6), "broadcast=1"),
    (node("GroupedMatMul", ones(1, 2), ones(2, 2, 2), i64([-1])), "holds -1"),
    (node("Det", ones(2, 3)), "square"),
    (node("Einsum", ones(2), equation="i,j"), "2 terms for 1 inputs"),
    (node("Einsum", ones(2), equation="ij"), "does not fit"),
    (node("Einsum", ones(2), equation="1"), "must be letters"),
    (node("Einsum", ones(2), equation="i->j"), "letter of its own"),
    (node("Einsum", ones(2), equation="i->ii"), "repeats"),
    (node("Einsum", ones(2, 1), equation="ii"), "not square"),
    (node("Einsum", ones(2), ones(3), equation="i,i"), "both 2 and 3"),
    (node("Conv", IMAGE, ones(2, 3, 1, 1)), "2 channels, but its weights take 3"),
    (node("Conv", IMAGE, ones(2, 2, 5, 1)), "kernel spans 5"),
    (node("Conv", IMAGE, ones(2, 2, 1)), "same rank"),
    (node("Conv", IMAGE, ones(3, 1, 1, 1), group=2), "group is 2"),
    (node("Conv", IMAGE, KERNEL, ones(1)), "bias must have shape .2."),
    (node("Conv", IMAGE, KERNEL, kernel_shape=[2, 2]), "kernel_shape"),
    (node("Conv", IMAGE, KERNEL, strides=[1, 0]), "strides .* at least 1"),
    (node("Conv", IMAGE, KERNEL, pads=[1, 1]), "pads must have 4 entries"),
    (node("Conv", IMAGE, KERNEL, pads=[-1, 0, 0, 0]), "at least 0"),
    (node("Conv", IMAGE, KERNEL, auto_pad="SAME"), "auto_pad is 'SAME'"),
    (node("Conv", IMAGE, KERNEL, auto_pad="VALID", pads=[1] * 4), "contradict"),
    (node("ConvTranspose", IMAGE, KERNEL, output_padding=[1, 1]), "output_padding"),
    (node("ConvTranspose", IMAGE, KERNEL, pads=[4] * 4), "size -2"),
    (node("DeformConv", IMAGE, KERNEL, ones(1, 9, 2, 2)), "offset must have shape"),
    (node("Col2Im", ones(1, 4, 5), i64(3, 3), i64(2, 2)), "shape .1, 4, 4."),
    (
        node("CausalConvWithState", ones(1, 2, 3), ones(2, 1, 2), None, ones(1, 2, 2), outputs=2),
        "past_state",
    ),
    (node("MaxPool", IMAGE, kernel_shape=[2]), "kernel_shape must have 2 entries"),
    (node("MaxPool", ones(4, 4), kernel_shape=[2]), "spatial axis"),
    (node("LpPool", IMAGE, kernel_shape=[2, 2], p=0), "p must be positive"),
    (node("MaxUnpool", ones(1, 1, 1), i64([[2]]), kernel_shape=[2]), "holds 2"),
    (node("BatchNormalization", IMAGE, ones(1), ones(2), ones(2), ones(2)), "scale must have"),
    (node("BatchNormalization", IMAGE, *[ones(2)] * 4, outputs=3), "3 outputs"),
    (node("LayerNormalization", ones(1, 2), ones(3, 2)), "does not broadcast"),
    (node("LayerNormalization", ones(2), ones(2), axis=1), "axis 1 is out of range"),
    (node("RMSNormalization", ones(2), ones(2), stash_type=7), "float type"),
    (node("GroupNormalization", IMAGE, ones(2), ones(2), num_groups=3), "num_groups is 3"),
    (node("LpNormalization", IMAGE, p=3), "1 or 2"),
    (node("LRN", IMAGE, size=0), "size must be positive"),
    (node("Softmax", ones(2), opset=11), "axis 1 is out of range"),
    (node("NegativeLogLikelihoodLoss", ones(1, 2), i64(-1)), "target holds -1"),
    (node("SoftmaxCrossEntropyLoss", ones(1, 2), i64(0), reduction="max"), "reduction is 'max'"),
    (node("Resize", ones(2)), "either scales or sizes"),
    (node("Resize", ones(2), None, f32(2), i64(4)), "not both"),
    (node("Resize", ones(2, 2), None, f32(2)), "vector of 2 entries"),
    (node("Resize", ones(2), None, f32(0)), "must be positive"),
    (node("Resize", ones(2), None, f32(np.nan)), "must be (positive and )?finite"),
    (node("Resize", ones(2), f32(0, np.nan), f32(2), **CROPPING), "roi .*must be finite"),
    (node("Resize", ones(0), None, None, i64(2)), "empty axis"),
    (node("Resize", ones(2), None, f32(2), mode="area"), "mode is 'area'"),
    (node("Resize", np.array(["a"], object), None, f32(2), mode="linear"), "cannot interpolate"),
    (node("Upsample", ones(2), f32(0.5), opset=9), "at least 1"),
    (node("GridSample", IMAGE, ones(1, 2, 2, 3)), "grid must have shape"),
    (node("GridSample", IMAGE, ones(1, 2, 2, 2), mode="bilinear"), "mode is 'bilinear'"),
    (node("AffineGrid", ones(1, 2, 3), i64(2, 1, 2, 2)), "theta must have shape"),
    (node("RoiAlign", IMAGE, BOX, i64(1)), "batch_indices holds 1"),
    (node("RoiAlign", IMAGE, BOX * np.nan, i64(0)), "finite"),
    (node("MaxRoiPool", IMAGE, f32([-1, 0, 0, 1, 1]), pooled_shape=[1, 1]), "batch index"),
    (node("NonMaxSuppression", BOX[None], ones(1, 1, 1), i64(1), f32(2)), "between 0 and 1"),
    (node("RNN", *RNN, hidden_size=3), "W must have shape"),
    (node("RNN", *RNN, direction="up"), "direction is 'up'"),
    (node("RNN", *RNN, activations=["Gelu"]), "activation is 'Gelu'"),
    (node("RNN", *RNN, activations=["ScaledTanh"]), "needs activation_alpha"),
    (node("RNN", *RNN, None, np.array([4], np.int32)), "sequence_lens holds 4"),
    (node("Attention", *TOKENS), "number of heads"),
    (node("Attention", ones(1, 3, 3, 4), HEADS, HEADS), "3 query heads"),
    (node("Attention", HEADS, HEADS, HEADS, ones(2, 3)), "attn_mask .* does not broadcast"),
    (node("Attention", HEADS, HEADS, HEADS, None, HEADS), "together"),
    (node("RotaryEmbedding", HEADS, ones(2, 2), ones(2, 2), i64([0, 1, 2])), "holds 2"),
    (node("RotaryEmbedding", HEADS, *[ones(1, 3, 1)] * 2, rotary_embedding_dim=3), "even"),
    (node("LinearAttention", *TOKENS, outputs=2, q_num_heads=1, kv_num_heads=1), "needs decay"),
]

GREEDY = [
    node("MatMul", ones(1 << 20, 0), ones(0, 1 << 20)),
    node("Gemm", ones(1 << 20, 0), ones(0, 1 << 20)),
    node("Einsum", *[ones(1 << 10)] * 4, equation="i,j,k,l"),
    node("Conv", IMAGE, KERNEL, pads=[HUGE, 0, 0, 0]),
    node("Conv", IMAGE, KERNEL, dilations=[HUGE, 1], auto_pad="SAME_UPPER"),
    node("ConvTranspose", IMAGE, KERNEL, strides=[HUGE, 1]),
    node("ConvTranspose", IMAGE, KERNEL, output_shape=[HUGE, 4]),
    node("Col2Im", ones(1, 1, 1), i64(HUGE, 1), i64(1, 1), strides=[HUGE, 1]),
    node("CausalConvWithState", ones(1, 1, 1), ones(1, 1, 2), dilation=HUGE, outputs=2),
    node("MaxPool", IMAGE, kernel_shape=[1, 1], pads=[HUGE, 0, 0, 0]),
    node("AveragePool", IMAGE, kernel_shape=[HUGE, 1], pads=[HUGE - 1, 0, HUGE - 1, 0]),
    node("GlobalAveragePool", ones(1 << 20, 1 << 20, 0)),
    node("MaxUnpool", ones(1, 1, 1), i64([[0]]), i64(1, 1, HUGE), kernel_shape=[2]),
    node("LayerNormalization", ones(HUGE, 0), ones(0), outputs=3),
    node("Resize", ones(2, 2), None, f32(1e6, 1e6)),
    node("Upsample", ones(2), f32(1e30), opset=9),
    node("AffineGrid", ones(1, 2, 3), i64(1, 1, HUGE, 2)),
    node("RoiAlign", IMAGE, BOX, i64(0), output_height=HUGE),
    node("MaxRoiPool", IMAGE, f32([0, 0, 0, 1, 1]), pooled_shape=[HUGE, 1]),
    node("RNN", ones(HUGE, 1, 0), ones(1, 2, 0), ones(1, 2, 2)),
    node("Attention", *[ones(1, 1, 1 << 20, 0)] * 3),
]
ENDLESS = [
    node("RoiAlign", IMAGE, BOX, i64(0), sampling_ratio=1 << 20),
    node("RoiAlign", IMAGE, BOX * 1e9, i64(0)),
]


@each(("case", "cause"), INVALID)
def test_an_invalid_node_is_refused_with_its_cause(case, cause, engine):
    with pytest.raises(GraphrunError, match=f"{case.op}.*{cause}"):
        case.run(engine)


@each("case", GREEDY)
def test_a_small_node_cannot_ask_for_a_terabyte(case, engine):
    with pytest.raises(LimitError, match="memory limit"):
        case.run(engine)


@each("case", ENDLESS)
def test_a_region_cannot_take_a_trillion_samples(case, engine):
    """NumPy would hold them all. The kernel needs no memory for them, but would never end."""
    cause = "memory limit" if engine == "numpy" else "too many samples"
    with pytest.raises(GraphrunError, match=cause):
        case.run(engine)


def test_an_empty_resize_to_a_huge_size_makes_no_huge_table():
    case = node("Resize", ones(2, 0), None, None, i64(HUGE, 0))
    assert case.run("compiled")[0].shape == (HUGE, 0)
    with pytest.raises(LimitError, match="memory limit"):
        case.run("numpy")
