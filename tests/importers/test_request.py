"""`shapes`, `outputs` and `weights`, on ONNX models."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import inspect

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21, "odd": 1]>
    g (float[1, n] x, float[1, n] label) => (float[1, n] y, float loss) {
        hidden = Relu(x)
        y = Neg(hidden)
        loss = odd.Loss(y, label)
    }""")


def test_outputs_drop_unknown_ops_and_needless_inputs():
    model = graphrun.load(MODEL, outputs=["hidden"], engine="numpy")
    assert list(model.inputs) == ["x"]
    assert model.run({"x": [[-1, 2]]})["hidden"].tolist() == [[0, 2]]
    assert [output.name for output in model.to_onnx().graph.output] == ["hidden"]


@pytest.mark.parametrize("shape", [(1, 5), (4, np.int64(5)), ("batch", 5)])
def test_shapes_reach_the_outputs(shape):
    model = graphrun.load(MODEL, shapes={"x": shape}, outputs="y")
    assert model.inputs["x"].shape == model.outputs["y"].shape == shape
    onnx.checker.check_model(model.to_onnx(), full_check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shapes": {"X": (1, 2)}}, "Did you mean 'x'"),
        ({"shapes": {"x": (2,)}}, "one size for each axis"),
        ({"shapes": {"x": (-1, 2)}}, "a name for one that is free"),
        ({"shapes": {"x": "1,2"}}, "List its sizes"),
        ({"shapes": (1, 2)}, "a dict by input name"),
        ({"outputs": ["hiden"]}, "Did you mean 'hidden'"),
        ({"outputs": []}, "outputs is empty"),
        ({"weights": "w.bin"}, "only a BigDL model"),
    ],
)
def test_a_bad_keyword_is_explained(keywords, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(MODEL, **keywords)


@pytest.mark.parametrize("typed", ["x=4,5", "x = [4, 5]", "x=(4,5,)", "x=4x5"])
def test_a_shape_may_be_typed_as_it_is_shown(tmp_path, typed):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    result = CliRunner().invoke(inspect.command, [str(path), "--json", "--shape", typed])
    assert "float32[4, 5]" in json.dumps(json.loads(result.output)["inputs"])
