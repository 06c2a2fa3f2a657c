"""Properties of ops, and the nodes that they become. test_cases.py checks every op's numbers."""

import itertools
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from graphrun import GraphrunError
from graphrun.model import loaded
from tests.importers.tensorflow.files import Graph, run_op

RNG = np.random.default_rng(0)
CUBE = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
IMAGES = RNG.normal(size=(2, 7, 6, 4)).astype(np.float32)

BOUND = st.none() | st.integers(-8, 7)
INDEX = st.integers(-4, 3) | st.builds(slice, BOUND, BOUND, st.sampled_from([1, 2, -1, -3]))


@given(st.lists(INDEX, min_size=1, max_size=3), st.lists(st.integers(0, 4), max_size=2), st.data())
def test_strided_slice_is_numpys_indexing(index, new_axes, data):
    for at in new_axes:
        index.insert(at, None)
    if data.draw(st.booleans()):
        index.insert(data.draw(st.integers(0, len(index))), ...)
    parts = [
        x if isinstance(x, slice) else slice(x if isinstance(x, int) else 0, 0, 1) for x in index
    ]

    def mask(flags):
        return sum(flag << at for at, flag in enumerate(flags))

    bounds = np.int32([(x.start or 0, x.stop or 0, x.step) for x in parts]).T.copy()
    result = run_op(
        "StridedSlice",
        CUBE,
        *bounds,
        begin_mask=mask(x.start is None for x in parts),
        end_mask=mask(x.stop is None for x in parts),
        ellipsis_mask=mask(x is ... for x in index),
        new_axis_mask=mask(x is None for x in index),
        shrink_axis_mask=mask(isinstance(x, int) for x in index),
    )
    assert_array_equal(result, CUBE[tuple(index)], strict=True)


@given(
    st.sampled_from(["REFLECT", "SYMMETRIC"]), st.lists(st.integers(0, 3), min_size=6, max_size=6)
)
def test_mirror_pad(mode, pads):
    pads = np.int32(pads).reshape(3, 2)
    assert_array_equal(run_op("MirrorPad", CUBE, pads, mode=mode), np.pad(CUBE, pads, mode.lower()))


@given(st.sampled_from([np.int32, np.float32]), st.integers(-9, 9), st.integers(-4, 4).filter(bool))
def test_division_rounds_down(dtype, x, y):
    operands = np.array([x], dtype), np.array([y], dtype)
    assert (run_op("FloorDiv", *operands), run_op("FloorMod", *operands)) == divmod(x, y)


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_gather_with_a_batch(axis):
    indices = RNG.integers(0, 5, (4, 2, 3))
    expected = [x.take(at, axis - (axis > 0)) for x, at in zip(CUBE, indices, strict=True)]
    assert_array_equal(run_op("GatherV2", CUBE, indices, axis, fed=2, batch_dims=1), expected)


def test_a_band_is_the_custom_op_only_where_its_limits_are_constant():
    g = Graph()
    x = g.input("x", [None, None, None])
    g.MatrixBandPart(x, 1, 2, name="constant")
    g.MatrixBandPart(x, g.input("lower", [], np.int32), 2, name="computed")
    model = g.load()
    assert [node.op for node in loaded(model).graph.nodes].count("matrix_band_part") == 1
    for result in model.run({"x:0": CUBE, "lower:0": np.int32(1)}).values():
        assert_array_equal(result, np.triu(np.tril(CUBE, 2), -1))


def convolved(x, w, stride=1, dilation=1):
    """With TensorFlow's SAME padding."""
    counts = [-(-size // stride) for size in x.shape[1:3]]
    axes = zip(counts, w.shape, x.shape[1:], strict=False)
    totals = [max((n - 1) * stride + (k - 1) * dilation + 1 - size, 0) for n, k, size in axes]
    x = np.pad(x, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
    return sum(
        x[:, i * dilation :: stride, j * dilation :: stride][:, : counts[0], : counts[1]] @ w[i, j]
        for i, j in itertools.product(*map(range, w.shape[:2]))
    )


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_convolution(height, width, stride, is_first):
    w = np.random.default_rng(0).normal(size=(height, width, 4, 3)).astype(np.float32)
    perm, name = ([0, 3, 1, 2], "NCHW") if is_first else ([0, 1, 2, 3], "NHWC")
    strides = [[1, stride, stride, 1][axis] for axis in perm]
    y = run_op(
        "Conv2D", IMAGES.transpose(perm), w, strides=strides, padding="SAME", data_format=name
    )
    assert_allclose(y, convolved(IMAGES, w, stride).transpose(perm), atol=1e-4)


def test_a_convolutional_network_keeps_one_transpose_at_each_end():
    g = Graph()
    w, depthwise = (np.float32(RNG.normal(size=(3, 3, 4, count))) for count in (4, 2))
    ones, scale = [1, 1, 1, 1], np.float32([1, 2, 3, 4])
    # As TensorFlow writes a dilation of 2.
    y = g.SpaceToBatchND(g.input("x", [None, 7, 6, 4]), [2, 2], [[2, 3], [2, 2]])
    y = g.BatchToSpaceND(g.Conv2D(y, w, strides=ones, padding="VALID"), [2, 2], [[0, 1], [0, 0]])
    y = g.FusedBatchNormV3(y, scale, scale, -scale, scale**2, is_training=False, epsilon=0.0)
    g.DepthwiseConv2dNative(g.Relu6(y), depthwise, strides=[1, 2, 2, 1], padding="SAME", name="y")
    model = g.load()
    hidden = np.clip(convolved(IMAGES, w, dilation=2) + 2 * scale, 0, 6)
    spread = (depthwise[:, :, :, None] * np.eye(4)[:, :, None]).reshape(3, 3, 4, 8)
    assert_allclose(model.run({"x:0": IMAGES})["y:0"], convolved(hidden, spread, 2), atol=1e-4)
    ops = [node.op_type for node in model.to_onnx().graph.node]
    assert (ops.count("Transpose"), ops.count("Reshape")) == (2, 0)
    assert model.outputs["y:0"].shape == ("batch", 4, 3, 8)


def fake_quantized_layers():
    g = Graph()
    y = g.FakeQuantWithMinMaxArgs(g.input("x", [None, 7, 6, 4]), min=-3.0, max=3.1)
    for seed in range(2):
        w = np.random.default_rng(seed).normal(size=(3, 3, 4, 4)).astype(np.float32) / 6
        w = g.FakeQuantWithMinMaxVarsPerChannel(w, [-0.5, -0.4, -0.3, -0.2], [0.5, 0.4, 0.3, 0.2])
        y = g.Relu(g.Conv2D(y, w, strides=[1, 1, 1, 1], padding="SAME"))
        y = g.FakeQuantWithMinMaxVars(y, 0.0, 5.0)
    return g.load().to_onnx()


def test_quantization_aware_layers_become_pairs_that_onnxruntime_fuses(tmp_path):
    proto, options = fake_quantized_layers(), onnxruntime.SessionOptions()
    ops = Counter(node.op_type for node in proto.graph.node)
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"], ops["Floor"]) == (3, 5, 1)
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    fused = onnx.load(options.optimized_model_filepath).graph.node
    assert [node.op_type for node in fused if "Conv" in node.op_type] == ["QLinearConv"] * 2


@given(st.dictionaries(st.integers(-3, 3), st.integers(0, 9)), st.booleans(), st.booleans())
def test_a_lookup_table_is_a_dict(pairs, has_text_keys, has_text_values):
    def as_array(numbers, is_text):
        return np.array([f"é{n}" for n in numbers], object) if is_text else np.int64([*numbers])

    g, asked = Graph(), range(-4, 4)
    table, x = g.HashTableV2(), as_array(asked, has_text_keys).reshape(2, 4)
    contents = as_array(pairs, has_text_keys), as_array(pairs.values(), has_text_values)
    g.LookupTableImportV2(g.Identity(table), *contents)
    default = as_array([-1], has_text_values).reshape(())
    g.LookupTableFindV2(table, g.input("x", [None, 4], x.dtype), default, name="y")
    g.LookupTableSizeV2(table, name="size")
    found = g.load(outputs=["y:0", "size:0"]).run({"x:0": x})
    wanted = as_array([pairs.get(key, -1) for key in asked], has_text_values)
    assert_array_equal(found["y:0"], wanted.reshape(2, 4), strict=True)
    assert found["size:0"] == len(pairs)


def test_a_table_without_contents_is_refused():
    g = Graph()
    g.LookupTableFindV2(g.HashTableV2(name="words"), g.input("x", [2], np.int32), -1)
    with pytest.raises(GraphrunError, match=r"'words'.* does not hold this table's contents"):
        g.load()


@pytest.mark.parametrize(("stride", "is_dilated"), [(1, True), (2, False)])
def test_a_plain_convolution_of_tiles_is_a_dilated_one(stride, is_dilated):
    g, weights = Graph(), np.ones((2, 2, 1, 1), np.float32)
    blocks, none = np.int32([2, 2]), np.zeros((2, 2), np.int32)
    tiles = g.SpaceToBatchND(g.input("x", [None, 8, 8, 1]), blocks, none)
    convolved = g.Conv2D(tiles, weights, strides=[1, stride, stride, 1], padding="VALID")
    g.BatchToSpaceND(convolved, blocks, none, name="y")
    model, x = g.load(), np.arange(64, dtype=np.float32).reshape(1, 8, 8, 1)
    (conv,) = (node for node in model.to_onnx().graph.node if node.op_type == "Conv")
    assert any(each.name == "dilations" for each in conv.attribute) == is_dilated
    sums = x[:, :-2, :-2] + x[:, 2:, :-2] + x[:, :-2, 2:] + x[:, 2:, 2:]
    kept = range(6) if is_dilated else [0, 1, 4, 5]
    assert_array_equal(model.run({"x:0": x})["y:0"], sums[:, kept][:, :, kept])


@pytest.mark.parametrize("op", ["UnsortedSegmentSum", "ScatterNd"])
def test_onnxruntime_loses_no_update_of_a_converted_sum(op):
    g, ones, ids = Graph(), np.ones((20_000, 64), np.float32), np.arange(20_000) % 2
    x = g.input("x", [None, 64])
    getattr(g, op)(*((ids[:, None], x, [2, 64]) if op == "ScatterNd" else (x, ids, 2)), name="y")
    proto, options = g.load().to_onnx(), onnxruntime.SessionOptions()
    assert "ScatterND" not in [node.op_type for node in proto.graph.node]  # Its threads race.
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert (session.run(None, {"x:0": ones})[0] == 10_000).all()
