"""Whatever the search may choose gives a valid model that is near its source."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrun
from graphrun.model import loaded
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.preparing import prepared
from graphrun.quantizer.runtimes import Runtimes
from graphrun.quantizer.storage import stored
from graphrun.quantizer.tuning import ARITHMETICS
from graphrun.quantizer.weights import find_weights
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import output_error
from tests.quantizer import models

NEAR = {"float16": 0.005, "int8": 0.06, "int4": 0.3}


@cache
def calibrated(build, target):
    source, feeds = build()
    model = graphrun.load(source, engine="numpy")
    program, calibration = prepared(loaded(model).program, target, feeds).program, Calibration()
    weights = find_weights(program.graph, calibration, target)
    expected = Case(program.graph, feeds).run(calibration)
    return program, Runtimes(model, program), calibration, weights, feeds, expected


@pytest.mark.parametrize("target", NEAR)
@pytest.mark.parametrize("build", [models.language, models.residual, models.branching, models.wide])
@settings(max_examples=12)
@given(data=st.data())
def test_any_choice_gives_a_sound_model(build, target, data):
    program, runtimes, calibration, weights, feeds, expected = calibrated(build, target)
    formats = {w: data.draw(st.sampled_from(w.formats(target))) for w in weights}
    storage = stored(program.graph, program.opsets[""], formats)
    arithmetic = ARITHMETICS[target](storage, calibration)
    graph = arithmetic.applied({node for node in arithmetic.costs if not data.draw(st.booleans())})

    outputs = Case(graph, feeds).run()
    assert [x.dtype for x in outputs] == [x.dtype for x in expected]
    assert output_error(expected, outputs) < NEAR[target]
    theirs = models.in_onnxruntime(runtimes.model(graph).to_onnx(), feeds)
    assert output_error(outputs, theirs) < min(NEAR[target], 0.02)
    casts = [node for node in graph.all_nodes() if node.op == "Cast"]
    assert not {node.inputs[0] for node in casts} & {node.outputs[0] for node in casts}
    held = sum(x.nbytes for part in graph.walk() for x in part.constants.values())
    assert held < sum(weight.byte_count(form) for weight, form in formats.items()) + 2000


def test_onnxruntime_leaves_a_kept_convolution_in_float32():
    program, runtimes, calibration, weights, feeds, _ = calibrated(models.residual, "int8")
    formats = {w: w.formats("int8")[-1 if w.name == "w3" else 0] for w in weights}
    arithmetic = ARITHMETICS["int8"](stored(program.graph, 17, formats), calibration)
    graph = arithmetic.applied(set(arithmetic.costs))
    theirs = models.in_onnxruntime(runtimes.model(graph).to_onnx(), feeds)
    np.testing.assert_allclose(theirs[0], Case(graph, feeds).run()[0], atol=1e-5)
