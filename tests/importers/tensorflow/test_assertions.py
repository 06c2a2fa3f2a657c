"""Inputs that TensorFlow refuses are refused after the import too, in any runtime."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import graphrun
from graphrun import GraphrunError
from tests.importers.tensorflow.files import Graph, run_op

GOOD, BAD = np.float32([1, 4]), np.float32([1, -4])


def bare(g, condition):
    return g.Assert(condition, "x", name="positive")


def in_tensorflow_1(g, condition):
    switch = g.Switch(condition, condition)
    yes, no = g.Identity(f"{switch}:1"), g.Identity(switch)
    assertion = bare(g, g.Switch(condition, condition))
    return g.Merge(g.Identity(no, f"^{assertion}"), yes)


def in_tensorflow_2(g, condition):
    yes = g.function("yes", "c", lambda f, c: [f.Identity(c)])
    no = g.function("no", "c", lambda f, c: [f.Assert(c, name="a") and f.Identity(c, "^a")])
    return g.If(condition, condition, then_branch=yes, else_branch=no, name="positive")


def roots(assertion=bare, test="Greater"):
    g = Graph()
    condition = g.All(getattr(g, test)(g.input("x", [None]), 0.0), [0])
    g.Sqrt(g.Abs("x", f"^{assertion(g, condition)}", name="size"), name="y")
    return g


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize("assertion", [bare, in_tensorflow_1, in_tensorflow_2])
def test_a_false_assertion_stops_the_run(assertion, engine):
    model = graphrun.load(roots(assertion).data(), engine=engine)
    assert_array_equal(model.run({"x:0": GOOD})["y:0"], [1, 2])
    with pytest.raises(GraphrunError, match="positive/condition must hold"):
        model.run({"x:0": BAD})


def test_an_assertion_survives_an_optimized_export():
    session = onnxruntime.InferenceSession(
        roots().load().to_onnx(optimize=True).SerializeToString()
    )
    assert_array_equal(session.run(None, {"x:0": GOOD})[0], [1, 2])
    with pytest.raises(Exception, match="condition must hold"):
        session.run(None, {"x:0": BAD})


def test_a_cut_removes_the_assertions_before_it():
    model = roots().load(inputs=["size:0"])
    assert_array_equal(model.run({"size:0": GOOD})["y:0"], [1, 2])


def test_an_assertion_in_a_branch_that_is_not_taken_does_not_fail():
    g = Graph()
    switch = g.Switch(g.input("x", []), g.input("on", [], np.bool_))
    assertion = g.Assert(g.Switch(g.Greater("x", 0.0), "on") + ":1")
    g.Merge(switch, g.Sqrt(f"{switch}:1", f"^{assertion}"), name="y")
    assert g.load().run({"x:0": -4, "on:0": False})["y:0"] == -4


def test_a_condition_that_cannot_be_imported_is_named(caplog):
    assert_array_equal(roots(test="Odd").load().run({"x:0": GOOD})["y:0"], [1, 2])
    assert "left out: 'positive'" in caplog.text


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_check_numerics_refuses_what_is_not_finite(bad):
    assert_array_equal(run_op("CheckNumerics", BAD), BAD)
    with pytest.raises(GraphrunError, match="y/values must be finite"):
        run_op("CheckNumerics", np.float32([1, bad]))
