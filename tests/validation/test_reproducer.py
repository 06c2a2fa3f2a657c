import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import graphrun
from graphrun.validation.diagnose.shrink import fewest
from tests.validation.graphs import backward_slice, double_quantization, model, normal

WITHOUT_OTHER_PACKAGES = (
    "import runpy, sys; sys.modules.update(onnx=None, graphrun=None, ml_dtypes=None);"
    "runpy.run_path(sys.argv[1])"
)


def run_script(folder):
    command = [sys.executable, "-c", WITHOUT_OTHER_PACKAGES, folder / "repro.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout


def test_an_optimizer_fault_is_shrunk_into_onnx_test_layout(tmp_path):
    graphrun.validate(double_quantization(), repro=tmp_path)
    small = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(small, full_check=True)
    assert [node.op_type for node in small.graph.node] == ["QuantizeLinear", "DequantizeLinear"] * 2
    x, y = (
        numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0" / name))
        for name in ("input_0.pb", "output_0.pb")
    )
    np.testing.assert_array_equal(graphrun.load(small, engine="numpy").run({"b": x})["d2"], y)
    status, printed = run_script(tmp_path)
    assert status == 1
    assert "without DoubleQDQPairsRemover: right" in printed
    assert "Mismatched elements" in printed


def test_a_node_fault_is_one_node_and_a_second_reproducer_replaces_it_whole(tmp_path):
    graphrun.validate(backward_slice(), repro=tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) == 1
    assert run_script(tmp_path) == (1, "With ORT_DISABLE_ALL: the shape is (5,), not (0,)\n")
    graphrun.validate(double_quantization(), repro=tmp_path)
    assert len(list(tmp_path.glob("test_data_set_0/input_*"))) == 1


def test_each_finding_gets_a_script_whatever_its_types(tmp_path, plant):
    plant("Cast", lambda y, _: y[::-1])
    plant("SequenceInsert", lambda y, *_: y[::-1])
    text = """g (bfloat16[4] x, seq(float) s, float[2] t) => (float8e5m2[4] y, seq(float) z) {
        y = Cast<to = 19>(x)
        z = SequenceInsert(s, t)
    }"""
    proto = model(text)
    proto.graph.input[1].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    proto.graph.output[1].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    feeds = {"x": normal(4).astype(ml_dtypes.bfloat16), "s": [normal(2, seed=1)], "t": normal(2)}
    graphrun.validate(proto, feeds, repro=tmp_path)
    for folder in (tmp_path, tmp_path / "finding_2"):
        status, printed = run_script(folder)
        assert (status, "Mismatched elements" in printed) == (1, True)


def test_a_model_of_the_users_own_is_never_replaced(tmp_path):
    onnx.save(backward_slice(), tmp_path / "model.onnx")
    with pytest.raises(graphrun.GraphrunError, match="Pick another folder"):
        graphrun.validate(tmp_path / "model.onnx", repro=tmp_path)


@given(st.sets(st.integers(0, 99), min_size=1, max_size=6))
def test_fewest_keeps_exactly_what_is_needed(needed):
    assert fewest(range(100), needed.issubset) == sorted(needed)
