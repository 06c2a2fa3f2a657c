from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper, parser

import graphrun
from graphrun.ir import Node
from graphrun.ir.dtypes import dtype_name
from graphrun.ops import registered_ops
from graphrun.ops.lowering import has_lowering
from graphrun.ops.microsoft.kv_cache import evicted
from tests.export.support import in_graphrun, in_onnxruntime
from tests.ops.case import Case, assert_same, f32, run_op
from tests.ops.cases.microsoft import MS
from tests.ops.oracle import run_onnxruntime
from tests.ops.table import case_strategy, drawers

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
    for name, definitions in registered_ops().items()
    if ".microsoft." in definitions[min(definitions)].function.__module__
    and name in drawers()
    and has_lowering(Node(name.rpartition(".")[2], (), (), domain=name.rpartition(".")[0]))
]


def assert_exports(case, expected):
    """The standard ops give `expected`, here and in onnxruntime, whatever sizes are declared."""
    proto = case.model()
    for info in proto.graph.input[: len(case.inputs[0].ravel()) % 2]:
        for at, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"size{at}"
    exported = graphrun.load(proto, engine="numpy").to_onnx()
    assert not any(node.domain for node in exported.graph.node)
    for run_on in (in_graphrun, in_onnxruntime):
        assert_same(run_on(exported, case.feeds), expected, case.rtol, case.atol)


@pytest.mark.parametrize("name", LOWERED)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_an_op_exports_as_standard_ops_that_agree_with_it(name, data):
    case = data.draw(case_strategy(name, 1))
    if name.endswith(("SimplifiedLayerNormalization", "SkipLayerNormalization")):
        case = replace(case, outputs=4 if "Skip" in name else 2)
    if any(dtype_name(x.dtype).endswith("int4") for x in case.feeds.values()):
        case = replace(case, constants={at for at, x in enumerate(case.inputs) if x is not None})
    assert_exports(case, case.run())


def test_only_what_standard_ops_cannot_express_lacks_a_lowering():
    ours = {name for name in registered_ops() if name.startswith(MS)}
    nodes = (Node(name.removeprefix(MS), (), (), domain=MS[:-1]) for name in ours)
    lacking = {node.op for node in nodes if not has_lowering(node)}
    assert lacking == {"Inverse", "MurmurHash3", "Tokenizer"}


def grouped_attention(inputs, **attributes):
    attributes |= {"num_heads": 2, "kv_num_heads": 1}
    return Case(MS + "GroupQueryAttention", 1, tuple(inputs), attributes, outputs=3)


def counts(*lengths):
    return np.array(lengths, np.int32) - 1, np.array(max(lengths), np.int32)


@pytest.mark.parametrize(("tokens", "lengths"), [(1, [6, 4]), (3, [6]), (6, [6, 2])])
def test_a_layer_can_read_the_cache_of_another(tokens, lengths, engine):
    batch, angles = len(lengths), real(8, 8)
    qkv = real(batch, tokens, 32), *[real(batch, 0, 16)] * 2
    caches = real(batch, 1, 6, 16), real(batch, 1, 6, 16)
    case = grouped_attention([*qkv, *caches, *counts(*lengths), angles, angles], do_rotary=1)
    expected = run_onnxruntime(case, like=case.run())
    assert_same(case.run(engine), expected)
    assert_exports(case, expected)


@pytest.mark.parametrize("room", [3, 5])
def test_a_windowed_cache_drops_what_onnxruntime_drops(room, engine):
    caches, total, angles = [np.zeros((1, 1, room, 16), np.float32)] * 2, 0, real(20, 8)
    for tokens in (2, 1, 1, 7, 1, 3):
        total += tokens
        inputs = real(1, tokens, 64), None, None, *caches, *counts(total), angles, angles
        options = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
        case = grouped_attention([*inputs, None, real(1, 2, tokens, total)], **options)
        y, *caches = results = case.run(engine)
        theirs = run_onnxruntime(case, like=results)
        held = total - int(evicted(np.array(total), room, 3))  # Later rows may hold anything.
        assert_same(
            [y, *(x[:, :, :held] for x in caches)],
            [theirs[0], *(x[:, :, :held] for x in theirs[1:])],
        )
        assert_exports(case, results)


@pytest.mark.parametrize(("kind", "count"), [("PER_TENSOR", 1), ("PER_CHANNEL", 16)])
@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int8), (4, np.uint8)])
def test_a_quantized_cache(kind, count, bits, dtype, engine):
    caches = RNG.integers(0, 256, (2, 1, 1, 3, 2 * bits)).astype(dtype)
    scales = RNG.uniform(2, 4, (2, count)).astype(np.float32) / 2**bits
    inputs = real(1, 2, 64), None, None, *caches, *counts(5), *[None] * 5, *scales
    case = grouped_attention(inputs, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)
    assert_same(case.run(engine), run_onnxruntime(case, like=case.run()))


@pytest.mark.parametrize(("tokens", "total"), [(50, 50), (1, 50)])
def test_sparse_attention_sees_only_the_listed_blocks(tokens, total):
    rows, columns = (
        [[0, 1, 3, 5, 7], [0, 1, 2, 4, 6]],
        [[0, 0, 1, 1, 2, 0, 3], [0, 1, 0, 2, 2, 3, -1]],
    )
    inputs = real(1, tokens, 4 * 16), *real(2, 1, tokens, 32), *real(2, 1, 2, 64, 16)
    inputs += tuple(np.array(x, np.int32) for x in (rows, columns, total, [total]))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16}
    case = Case(MS + "SparseAttention", 1, inputs, attributes, outputs=3)
    # onnxruntime runs this op only in place on its cache.
    session = onnxruntime.InferenceSession(case.model().SerializeToString())
    binding = session.io_binding()
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in case.feeds.items()
    }
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    assert_same(case.run()[0], binding.copy_outputs_to_cpu()[0])
    assert_exports(case, case.run())


def test_an_output_that_is_left_out_need_not_exist():
    proto = Case(MS + "MultiHeadAttention", 1, (real(2, 3, 4),) * 3, {"num_heads": 2}, 3).model()
    proto.graph.node[0].output.append("")
    assert len(graphrun.load(proto).run({f"x{at}": real(2, 3, 4) for at in range(3)})) == 3


def test_of_equal_experts_the_last_wins():
    experts = np.arange(1, 4, dtype=np.float32).reshape(3, 1, 1)
    case = Case(MS + "MoE", 1, (f32([[1]]), f32([[0, 0, 0]]), experts, None, experts))
    assert_same(case.run(), [f32([[3]])])
    assert_exports(case, [f32([[3]])])


def test_a_singular_matrix_spoils_only_its_own_inverse():
    y = run("Inverse", f32([[[1, 1], [1, 1]], [[2, 0], [0, 4]]]))
    assert_same(y, f32([[[np.nan] * 2] * 2, [[0.5, 0], [0, 0.25]]]))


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


SCHEMAS = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()


@pytest.mark.parametrize("op", sorted(op for op in drawers() if op.startswith(MS)))
@settings(max_examples=1)
@given(data=st.data())
def test_a_node_may_spell_out_each_default_of_onnxruntime(op, data):
    defaults = {
        name: onnx.helper.get_attribute_value(default)
        for schema in SCHEMAS
        if f"{schema.domain}.{schema.name}" == op
        for name, attribute in schema.attributes.items()
        if (default := onnx.AttributeProto.FromString(attribute._default_value)).type
    }
    case = data.draw(case_strategy(op, 1))
    spelled = replace(case, attributes=defaults | case.attributes)
    assert_same(spelled.run(), case.run(), unspecified=case.unspecified)
    if has_lowering(Node(op.removeprefix(MS), (), (), opset=1, domain=MS[:-1])):
        graphrun.load(spelled.model()).to_onnx()
