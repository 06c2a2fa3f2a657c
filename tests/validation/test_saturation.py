"""A model that onnxruntime gets right here may saturate on another CPU. The report says so."""

import numpy as np
import pytest

import graphrun
from tests.formats.support import node, tensor_type

INTEGER = [node("MatMulInteger", "x w", "y")]
WEIGHT = [node("DequantizeLinear", "w scale", "v"), node("MatMul", "real v", "y")]
QDQ = [node("DequantizeLinear", "x scale", "real"), *WEIGHT]
WEIGHT_ONLY = [node("Cast", "x", "real", to=1), *WEIGHT]


@pytest.mark.parametrize(
    ("nodes", "dtype", "peak", "is_noted"),
    [
        (INTEGER, "int8", 127, True),
        (INTEGER, "int8", -128, True),
        (QDQ, "int8", 65, True),
        (INTEGER, "int8", 64, False),
        (INTEGER, "uint8", 255, False),
        (WEIGHT_ONLY, "int8", 127, False),
    ],
)
@pytest.mark.parametrize("outputs_only", [False, True])
def test_products_that_can_saturate_are_noted(nodes, dtype, peak, is_noted, outputs_only):
    constants = {
        "w": {"dtype": dtype, "data": [[peak], [peak]]},
        "scale": {"dtype": "float32", "data": 0.5},
    }
    inputs = {"x": tensor_type("uint8", 1, 2)}
    graph = {"inputs": inputs, "constants": constants, "nodes": nodes, "outputs": ["y"]}
    report = graphrun.validate(graph, {"x": np.uint8([[1, 0]])}, outputs_only=outputs_only)
    assert report.verdict == "agree"
    assert any("x64quantprecision" in note.message for note in report.notes) == is_noted
