import numpy as np
import pytest
from onnx import helper, parser

import graphrun
from graphrun import GraphrunError, backend

A, B = np.array([5, 7], np.float32), np.array([1, 2], np.float32)
MODEL = parser.parse_model(
    """<ir_version: 10, opset_import: ["": 21]>
    main (float[2] a, float[2] b) => (float[2] difference, float[2] total) {
        total = Add(a, b)
        difference = Sub(a, b)
    }"""
)


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_and_outputs_go_by_position_or_by_name(inputs, engine):
    outputs = backend.prepare(MODEL, engine=engine).run(inputs)
    assert [value.tolist() for value in outputs] == [[4, 5], [6, 9]]
    assert outputs["total"].tolist() == [6, 9]


def test_run_model_does_both_steps():
    assert backend.run_model(MODEL, [A, B])[0].tolist() == [4, 5]


def test_run_node_skips_inputs_that_are_left_out():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [A, np.float32(6)])[0].tolist() == [5, 6]


def test_run_node_takes_an_opset():
    node = helper.make_node("Clip", ["x"], ["y"], max=6.0)
    assert backend.run_node(node, [A], opset_version=6)[0].tolist() == [5, 6]


def test_only_the_cpu_is_supported():
    assert [backend.supports_device(name) for name in ("CPU", "CPU:0", "CUDA")] == [1, 1, 0]
    with pytest.raises(GraphrunError, match="not on 'CUDA'"):
        backend.prepare(MODEL, "CUDA")


def test_the_number_of_inputs_is_checked():
    with pytest.raises(GraphrunError, match="expected 2 inputs, not 1"):
        backend.prepare(MODEL).run(A)


def test_a_prepared_model_is_exact_unless_told_otherwise():
    model = graphrun.load("docs/examples/dense.json").to_onnx()
    assert graphrun.backend.prepare(model)._model.exact
    assert not graphrun.backend.prepare(model, exact=False)._model.exact
