from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper, parser

import graphrun
from graphrun.ir import Node
from graphrun.ops import registered_ops
from graphrun.ops.lowering import has_lowering
from graphrun.ops.signature import find_schema
from tests.ops.case import assert_same, f32, run_op
from tests.ops.table import case_strategy

RNG = np.random.default_rng(0)


def run(name, *inputs, **attributes):
    return run_op(f"com.microsoft.{name}", *inputs, opset=1, **attributes)


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_packed_attention_inputs_mean_the_same_as_separate_ones():
    packed, bias = real(2, 4, 2, 3, 5), real(30)
    q, k, v = (packed[:, :, :, at].reshape(2, 4, 10) for at in range(3))
    apart = run("MultiHeadAttention", q, k, v, bias, num_heads=2)
    assert_same(run("MultiHeadAttention", packed, None, None, bias, num_heads=2), apart)
    assert_same(run("MultiHeadAttention", q, packed[:, :, :, 1:], None, bias, num_heads=2), apart)


def test_a_mask_may_give_ends_and_starts():
    inputs = real(2, 4, 6), real(6, 18), real(18)
    flags, bounds = (
        np.array([[0, 1, 1, 0], [0, 0, 1, 1]], np.int32),
        np.array([3, 4, 1, 2], np.int32),
    )
    assert_same(*(run("Attention", *inputs, mask, num_heads=2) for mask in (bounds, flags)))


def test_decoding_token_by_token_agrees_with_one_prompt():
    qkv, angles = real(1, 5, (4 + 2 + 2) * 8), real(5, 4)
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3}

    def attend(tokens, cache, total):
        lengths = np.array([total - 1], np.int32), np.array(total, np.int32)
        inputs = tokens, None, None, *cache, *lengths, np.cos(angles), np.sin(angles)
        return run("GroupQueryAttention", *inputs, outputs=3, **options)

    (whole, *whole_cache), cache = attend(qkv, [None, None], 5), [None, None]
    for at in range(5):
        y, *cache = attend(qkv[:, at : at + 1], cache, at + 1)
        assert_same(y, whole[:, at : at + 1])
    assert_same(cache, whole_cache)


def test_group_indices_choose_each_weights_scale():
    ones, groups = np.full((1, 2, 8), 0x99, np.uint8), np.arange(32, dtype=np.int32) % 2
    inputs = np.eye(32, dtype=np.float32), ones, f32([[2, 3]]), None, groups
    assert run("MatMulNBits", *inputs, K=32, N=1, block_size=16).ravel().tolist() == [2, 3] * 16


def test_fused_conv_adds_before_its_activation():
    inputs = f32([[[1, 2]]]), f32([[[2]]]), f32([1]), f32([[[-5, 1]]])
    assert run("FusedConv", *inputs, activation="Relu").tolist() == [[[0, 6]]]


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_half_precision_is_rounded_once_and_statistics_stay_float32(name):
    x = np.array([[60000, -60000]], np.float16)
    y, mean, inverse, _ = run(name, x, x, np.ones(2, np.float16), outputs=4)
    assert_same(
        [y, mean, inverse], [np.array([[1, -1]], np.float16), f32([[0]]), f32([[1 / 12e4]])]
    )


LOWERED = [
    name
    for name, meanings in registered_ops().items()
    if ".microsoft." in meanings[min(meanings)].function.__module__
    and has_lowering(Node(name.rpartition(".")[2], (), (), domain=name.rpartition(".")[0]))
]


@pytest.mark.parametrize("name", LOWERED)
@given(data=st.data())
def test_a_fused_op_exports_as_standard_ops_that_agree_with_it(name, data):
    case = data.draw(case_strategy(name, 1))
    if "Normalization" in name:
        case = replace(case, outputs=4 if "Skip" in name else 2)
    exported = graphrun.load(case.model(), engine="numpy").to_onnx()
    assert all(find_schema(node.op_type, 21) and not node.domain for node in exported.graph.node)
    outputs = graphrun.load(exported, engine="numpy").run(case.feeds)
    assert_same(list(outputs.values()), case.run())


def test_a_model_still_runs_after_onnxruntime_has_optimized_it(tmp_path, engine):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, 2, 4] x) => (float[2, 2] y) <int64[1] first = {0}, float half = {0.5}> {
            c = Conv(x, kernel)
            r = LeakyRelu(c)
            rows = Squeeze(r, first)
            m = Gemm(rows, weights)
            h = Tanh(m)
            t = Transpose(h)
            p = MatMul(h, t)
            y = Mul(p, half)
        }""")
    weights = {"kernel": real(2, 2, 1), "weights": real(4, 3)}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    options, feeds = onnxruntime.SessionOptions(), {"x": real(1, 2, 4)}
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    [expected] = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    fused = {node.op_type for node in onnx.load(path).graph.node}
    assert fused >= {"FusedConv", "FusedGemm", "FusedMatMul"}
    assert_same(graphrun.load(path, engine=engine).run(feeds)["y"], expected)
