"""PyTorch writes `unbind` as a SplitToSequence that only onnxruntime reads as meant."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import graphrun

X = np.arange(6, dtype=np.float32).reshape(3, 2)
# As in an export, the outputs are declared by the standard's reading.
TEXT = """<ir_version: 9, opset_import: ["": 20], producer_name: "{producer}">
g (float[rows, 2] x) => (float[1, 2] row, float[?, ?, 1] stacked, float[rows, 2] same) {{
    one = Constant <value = int64 {{1}}> ()
    items = SplitToSequence <keepdims = 0> (x, one)
    row = SequenceAt(items, one)
    yes = Constant <value = bool {{1}}> ()
    stacked = Loop(one, yes) <body = body (int64 at, bool go) => (bool on, float[?, 1] column) {{
        columns = SplitToSequence <axis = 1, keepdims = 0> (x, one)
        column = SequenceAt(columns, at)
        on = Identity(go)
    }}>
    same = Identity(x)
}}"""


def load(producer, engine="numpy"):
    return graphrun.load(onnx.parser.parse_model(TEXT.format(producer=producer)), engine=engine)


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_pytorch_s_unbind_drops_the_axis(engine):
    results = load("pytorch", engine).run({"x": X})
    assert_array_equal(results["row"], X[1], strict=True)
    assert_array_equal(results["stacked"], X.T[:1], strict=True)


def test_the_converted_file_is_standard_and_declares_the_right_shapes():
    proto = load("pytorch").to_onnx()
    assert [len(y.type.tensor_type.shape.dim) for y in proto.graph.output] == [1, 2, 2]
    assert proto.graph.output[2].type.tensor_type.shape.dim[0].dim_param == "rows"
    proto.producer_name = "another"
    assert graphrun.load(proto, engine="numpy").run({"x": X})["row"].shape == (2,)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert_array_equal(session.run(["row"], {"x": X})[0], X[1], strict=True)


def test_any_other_file_follows_the_standard():
    assert_array_equal(load("another").run({"x": X})["row"], X[1:2], strict=True)
