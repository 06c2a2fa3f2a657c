"""A model gives the same values before and after conversion, here and in onnxruntime."""

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.export.downgrades import DOWNGRADES
from graphrun.ops import registered_ops
from graphrun.passes.opsets.upgrades import UPGRADES
from tests.export.support import (
    assert_all_close,
    floats,
    in_graphrun,
    in_onnxruntime,
    loaded,
    op_names,
)

FEEDS = {"x": floats(2, 4, 3, 5)}
CONSTANTS = """float[4] c = {1, -2, 3, 4}, float[4] v = {1, 2, 3, 4}, float[2] pair = {2, -1},
    float[5] row = {1, 2, 3, 4, 5}, float[4] zoom = {1, 1, 0.7, 1.7}, float[4] up = {1, 1, 2, 3},
    int64[1] one = {1}, int64[1] last = {-1}, int64[2] two = {1, 2}, int64[0] none = {},
    int64 k = {1}, int64 depth = {3}, int64[3] classes = {-1, 0, 2}, int64[2] empty = {3, 0},
    int64[2] parts = {3, 2}"""

# The opset that the nodes are written in, the target, and the nodes.
CONVERSIONS = [
    (6, 13, "y = Add<broadcast=1, axis=1>(x, c)"),
    (6, 13, "y = PRelu(x, c)"),
    (6, 13, "y = BatchNormalization<is_test=1>(x, c, c, c, v)"),
    (1, 13, "y = Concat(x, x)"),
    (1, 13, "y = Selu(x)"),
    (1, 13, "y = Reshape<shape=[0, -1]>(x)"),
    (9, 13, "y = Clip<min=0.5>(x)"),
    (9, 21, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=7.0>(x)"),
    (9, 13, "y = Slice<starts=[1], ends=[3], axes=[3]>(x)"),
    (9, 13, "y, at = TopK<k=2>(x)"),
    (9, 13, "y, mask = Dropout<ratio=0.3>(x)"),
    (7, 13, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
    (9, 11, 'y = Upsample<mode="linear">(x, up)'),
    (10, 19, "y = Resize(x, zoom)"),
    (10, 13, "y = OneHot(classes, depth, pair)"),
    (9, 13, "y = Scatter(c, two, pair)"),
    (11, 13, "y = Softmax(x)"),
    (11, 21, "y = LogSoftmax<axis=2>(x)"),
    (11, 21, "y = Hardmax<axis=-1>(x)"),
    (11, 21, "a = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[0]>(a)"),
    (11, 21, "a, y = Split<axis=3, split=[1, 4]>(x)"),
    (13, 18, "a, y = Split<axis=1>(x)"),
    (11, 21, "a = ReduceSum<axes=[1]>(x) y = ReduceMax(a)"),
    (17, 20, "a = Unsqueeze(x, last) y = DFT(a)"),
    (
        16,
        20,
        'a, g = Split<axis=3>(x, parts) y = GridSample<mode="bicubic">(x, g)',
    ),
    (18, 21, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
    (17, 29, "y = HammingWindow(depth)"),
    (21, 13, "y = GroupNormalization<num_groups=2>(x, c, v)"),
    (21, 13, "y = LayerNormalization(x, row, row)"),
    (21, 13, "a = Gelu(x) b = HardSwish(a) y = CastLike(b, k)"),
    (11, 17, "y = LayerNormalization(x, row)"),
    (21, 13, "y = Trilu<upper=0>(x, k)"),
    (21, 13, "y = Shape<start=1, end=-1>(x)"),
    (21, 13, "a, y = Split<axis=3, num_outputs=2>(x)"),
    (21, 13, "y = ReduceMean<keepdims=0>(x, two)"),
    (21, 13, "y = ReduceSumSquare<noop_with_empty_axes=1>(x, none)"),
    (21, 13, "y = Pad(x, two, , last)"),
    (21, 13, "s = Abs(pair) y = Resize<axes=[3, 2]>(x, , s)"),
    (21, 13, "a = Cast<to=1>(none) y = Reshape<allowzero=1>(a, empty)"),
    (21, 13, "s = Shape(x) y = Reshape<allowzero=1>(x, s)"),
    (21, 11, "y = Softmax<axis=1>(x)"),
    (21, 11, "a = Unsqueeze(x, one) y = ReduceSum(a, last)"),
    (21, 11, "y = Resize(x, , up)"),
    (23, 21, "y = Attention<is_causal=1>(x, x, x)"),
    (29, 21, "y = HammingWindow(depth)"),
    (28, 21, "y = Mod(x, row)"),
    (29, 21, "a = Abs(x) b = Log1p(a) y = Expm1(b)"),
]


def model_of(nodes, opset):
    return loaded(f"g (float[n, 4, 3, 5] x) => (y) <{CONSTANTS}> {{ {nodes} }}", opset)


@pytest.mark.parametrize(("source", "target", "nodes"), CONVERSIONS)
def test_conversion_keeps_the_values(source, target, nodes):
    model = model_of(nodes, source)
    expected, converted = list(model.run(FEEDS).values()), model.to_onnx(target)
    assert [(entry.domain, entry.version) for entry in converted.opset_import] == [("", target)]
    assert_all_close(in_graphrun(converted, FEEDS), expected, rtol=1e-4, atol=1e-5)
    if target < 29:
        assert_all_close(in_onnxruntime(converted, FEEDS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "target", "nodes", "cause"),
    [
        (21, 13, "y = BitwiseNot(two)", "only from opset 18"),
        (21, 18, 'y = Pad<mode="wrap">(x, two, , last)', "'wrap' is newer"),
        (29, 28, 'y = ScatterElements<reduction="mean">(c, last, c)', "'mean' is newer"),
        (29, 21, 'y = ScatterND<reduction="mean">(c, last, c)', "'mean' is newer"),
        (21, 13, "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(x)", "'dilations'"),
        (21, 13, "a = Shape<end=1>(x) y = ReduceMax(x, a)", "must then be constant"),
        (21, 13, "a = Cast<to=3>(x) y = Add(a, a)", "cannot be int8"),
        (13, 9, "y = Gather(c, last)", "opset 11 at most"),
    ],
)
def test_a_node_that_cannot_be_converted_is_named(source, target, nodes, cause):
    with pytest.raises(GraphrunError, match=rf"node 'y' .* to {target}: .*{cause}"):
        model_of(nodes, source).to_onnx(target)


def test_an_unchanged_meaning_needs_no_other_nodes():
    assert op_names(model_of("a = Relu(x) y = Softmax<axis=3>(a)", 7).to_onnx(28)) == [
        "Relu",
        "Softmax",
    ]


def test_subgraphs_are_converted():
    model = loaded(
        """g (float[2, 4, 3, 5] x, bool flag) => (y) { y = If(flag) <
        then_branch = yes () => (a) { a = Softmax(x) },
        else_branch = no () => (b) { b = Neg(x) }> }""",
        opset=11,
    )
    feeds = {**FEEDS, "flag": np.array(True)}
    assert_all_close(in_onnxruntime(model.to_onnx(21), feeds), model.run(feeds).values())


@pytest.mark.parametrize(("source", "chosen"), [(6, 13), (9, 9), (29, 28)])
def test_the_default_opset_is_the_nearest_that_onnxruntime_loads(source, chosen):
    converted = model_of("y = Relu(x)", source).to_onnx()
    assert converted.opset_import[0].version == chosen
    assert_all_close(in_onnxruntime(converted, FEEDS), [np.maximum(FEEDS["x"], 0)])


def test_every_change_of_meaning_since_opset_11_has_an_adapter():
    changes = {
        (name, version)
        for name, meanings in registered_ops().items()
        for version in meanings
        if "." not in name and version > max(11, min(meanings))
    }
    assert changes <= UPGRADES.keys() | DOWNGRADES.keys()


@pytest.mark.parametrize(
    "node", ["Max(x, low, x)", "Min(x, low)", "Clip(x, low, high)", "Clip(x, , high)"]
)
def test_extremes_of_integers_go_down_to_11(node):
    model = loaded(
        f"g (int64[3] x) => (y) <int64 low = {{0}}, int64 high = {{7}}> {{ y = {node} }}"
    )
    feeds = {"x": np.array([-3, 2, 2**60 + 1])}
    assert_all_close(in_onnxruntime(model.to_onnx(opset=11), feeds), [model.run(feeds)["y"]])
