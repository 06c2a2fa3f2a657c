"""Files that are off the standard run as in onnxruntime, say so, and convert to valid ones."""

import numpy as np
import onnxruntime
import pytest

import graphrun
from graphrun.interpreter import Interpreter
from graphrun.model import loaded
from graphrun.ops.leniency import off_standard
from graphrun.passes.inline import spare_attributes
from tests.export.support import assert_all_close, floats, in_onnxruntime, parsed

FEEDS = {"x": floats(1, 2, 2, 5)}
CONSTANTS = """float[1, 0, 3, 1] empty = {}, int64[0] none = {}, int64[2] twice = {0, -4},
    int64 ten = {10}, bool[1] go = {1}, int64[1] one = {1}, int64[1] last = {-1}, float k = {2}"""
HALVE = """<body = b (int64 i, bool c, float[] s) => (bool c2, float[] s2)
    { s2 = Div(s, k) c2 = Less(i, three) }>"""
COUNT = """<body = b (int64[1] i, bool[1] c) => (bool[1] c2, int64[1] j)
    { c2 = Identity(c) j = Identity(i) }>"""
SHORT = "kernel_shape=[3, 2], strides=[3, 2]"
# The opset, the nodes, and a word of the note.
CASES = [
    (17, "y = Concat<axis=1>(empty, x)", "skipped"),
    (17, "y = ReduceSum(x, twice)", "twice"),
    (13, "y = ReduceL2<axes=[3, -1], keepdims=0>(x)", "twice"),
    (13, "y = Squeeze(x, twice)", "twice"),
    (13, "y = Squeeze(x, none)", "empty"),
    (11, "y = Squeeze<axes: ints = []>(x)", "empty"),
    (18, "a, y = Split<axis=1>(x)", "equal parts"),
    (17, f"three = Constant<value_int=3>() y = Loop(ten, , x) {HALVE}", "stops"),
    (17, f"z = Loop(ten, go) {COUNT} y = Shape(z)", "vector"),
    (11, f"y = AveragePool<{SHORT}>(x)", "one window"),
    (11, f"y = AveragePool<{SHORT}, count_include_pad=1>(x)", "one window"),
    (19, f"y = AveragePool<{SHORT}, count_include_pad=1>(x)", "one window"),
    (17, f"y, at = MaxPool<{SHORT}>(x)", "one window"),
    (18, f"y = LpPool<{SHORT}>(x)", "one window"),
    (7, "y = ImageScaler<scale=0.5, bias=[1.0, -1.0]>(x)", "not in the standard"),
    (7, "y = Crop<border=[1, 0, 2, 1]>(x)", "not in the standard"),
    (7, "y = Crop<border=[1, 1, 0, 0], scale=[1, 3]>(x)", "not in the standard"),
    (7, "y = Affine<alpha=2.0, beta=1.0>(x)", "not in the standard"),
    (7, "y = Scale<scale=2.0>(x)", "not in the standard"),
    (7, "y = ScaledTanh<alpha=2.0, beta=0.5>(x)", "not in the standard"),
    (7, "y = ParametricSoftplus<alpha=2.0, beta=0.5>(x)", "not in the standard"),
    (9, "y = DynamicSlice(x, one, last, last)", "not in the standard"),
    (9, "y = ThresholdedRelu(x)", "not in opset 9"),
    (8, "y = MeanVarianceNormalization(x)", "not in opset 8"),
    (8, "y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)", "opset 8"),
]
each_case = pytest.mark.parametrize(("opset", "nodes", "word"), CASES)


def model_of(nodes, opset, functions=""):
    text = f"g (float[n, c, h, w] x) => (y) <{CONSTANTS}> {{ {nodes} }} {functions}"
    return parsed(text, opset, ir_version=9)


def theirs(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, FEEDS)


def notes(proto):
    found = []

    def visitor(visit):
        found.extend(off_standard(visit.op, visit.inputs))
        return visit.outputs()

    Interpreter(loaded(graphrun.load(proto, engine="numpy")).graph).run(FEEDS, visitor)
    return found


@each_case
def test_it_runs_as_in_onnxruntime(opset, nodes, word, engine):
    proto = model_of(nodes, opset)
    assert_all_close(graphrun.load(proto, engine=engine).run(FEEDS).values(), theirs(proto))


@each_case
def test_it_gets_one_note(opset, nodes, word):
    [note] = notes(model_of(nodes, opset))
    assert word in note


@each_case
def test_it_converts_to_a_valid_file(opset, nodes, word):
    proto = model_of(nodes, opset)
    converted = graphrun.load(proto, engine="numpy").to_onnx()
    assert_all_close(in_onnxruntime(converted, FEEDS), theirs(proto))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis=1>(x, x)",
        "a, y = Split<axis=1, num_outputs=2>(x)",
        "a = Squeeze(x) y = ReduceSum(a, none)",
        f"y = AveragePool<{SHORT}, ceil_mode=1>(x)",
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
        """y = Loop(ten, , x) <body = b (int64 i, bool c, float[] s) => (bool c2, float[] s2)
            { s2 = Neg(s) c2 = Identity(c) }>""",
    ],
)
def test_a_standard_node_gets_no_note(nodes):
    assert notes(model_of(nodes, 18)) == []


def test_concat_refuses_an_empty_input_that_would_add_rows(engine):
    with pytest.raises(graphrun.GraphrunError, match="may differ only on axis 2"):
        graphrun.load(model_of("y = Concat<axis=2>(x, empty)", 17), engine=engine).run(FEEDS)


def test_attributes_with_no_effect(engine):
    function = '<domain: "local", opset_import: ["": 17]> f (v) => (r) { r = Neg<__note=1>(v) }'
    model = graphrun.load(model_of("y = local.f<training=0>(x)", 17, function), engine=engine)
    np.testing.assert_array_equal(model.run(FEEDS)["y"], -FEEDS["x"])
    assert [name for _, name in spare_attributes(loaded(model).program)] == ["training"]


def test_a_file_for_one_processor_says_how_to_save_a_portable_one():
    proto = parsed("g (float[1] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    proto.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(graphrun.GraphrunError, match=r"ORT_ENABLE_ALL.*ORT_ENABLE_EXTENDED"):
        graphrun.load(proto)
