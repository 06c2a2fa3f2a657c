"""Inputs that TensorFlow refuses are refused after the import too, in any runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import graphrun
from graphrun import GraphrunError
from tests.importers.checks import load
from tests.importers.stored import read_cases
from tests.importers.tensorflow.files import Graph, run_op
from tests.library.support import LEVEL, imported

GOOD, BAD = np.float32([1, 4]), np.float32([1, -4])
# See make_assertion_cases.py.
CASES = {case.name: case for case in read_cases(Path(__file__).with_name("assertions.tar.xz"))}
FAILURE = "the model asserts|values must be finite"


def check_samples(case, run, error=GraphrunError, message=FAILURE):
    """`run` gives TensorFlow's outputs, and fails where TensorFlow does."""
    assert {bool(expected) for _, expected in case.samples} == {True, False}
    for feeds, expected in case.samples:
        if not expected:
            with pytest.raises(error, match=message):
                run(feeds)
        for name, wanted in expected.items():
            assert_array_equal(run(feeds)[name], wanted, strict=True)


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_a_run_fails_where_tensorflow_does(case):
    check_samples(case, (model := load(case)).run)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    exported = model.to_onnx(optimize=True).SerializeToString()
    session = onnxruntime.InferenceSession(exported, options)

    def run(feeds):
        return dict(zip(model.outputs, session.run(None, feeds), strict=True))

    check_samples(case, run, Exception, "condition must hold|values must be finite")


@pytest.mark.parametrize("name", ["in nested loops", "in a condition", "always false"])
def test_compiled_code_fails_where_tensorflow_does(name, tmp_path):
    case = CASES[f"{name}, saved"]
    exported = load(case).to_onnx()
    check_samples(case, graphrun.load(exported, engine="compiled").run)
    graphrun.compile(exported, tmp_path / "net", cpu=LEVEL, inputs=case.samples[0][0])
    check_samples(case, imported(tmp_path / "net").load().run, Exception)


@pytest.mark.parametrize("form", ["version 1", "frozen", "saved"])
def test_an_assertion_adds_no_branch(form):
    nodes = load(CASES[f"in both branches, {form}"]).to_onnx().graph.node
    (branch,) = [node for node in nodes if node.op_type == "If"]
    assert "If" not in {node.op_type for side in branch.attribute for node in side.g.node}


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
    with pytest.raises(GraphrunError, match="the model asserts 'positive'"):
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


def test_a_cut_keeps_an_assertion_on_an_input_that_stays():
    g = roots()
    g.Add("y", g.Neg(g.input("other", [None]), name="shift"), name="sum")
    model = g.load(inputs=["shift:0"])
    with pytest.raises(GraphrunError, match="asserts 'positive'"):
        model.run({"x:0": BAD, "shift:0": GOOD})


def test_a_cut_removes_an_assertion_in_a_branch_before_it():
    g = Graph()
    body = g.function("body", "x", lambda f, x: [f.Assert(f.Odd(x), name="a") and x], ["a"])
    front = g.Case(0, g.input("x", []), branches=[body])
    g.Sqrt(g.Abs("x", name="size"), f"^{front}", name="y")
    assert g.load(inputs=["size:0"]).run({"size:0": 4})["y:0"] == 2


def in_a_branch(test):
    g = Graph()

    def body(f, x):
        return [f.Assert(getattr(f, test)(x, 0.0), name="positive") and f.Sqrt(x)]

    branch = g.function("body", "x", body, ["positive"])
    g.Case(0, g.input("x", [None]), branches=[branch], name="y")
    return g


@pytest.mark.parametrize("build", [lambda test: roots(test=test), in_a_branch])
@pytest.mark.parametrize("test", ["Odd", "Cast"])  # An unknown op, and one with too many inputs.
def test_a_condition_that_cannot_be_imported_has_a_way_out(build, test):
    with pytest.raises(GraphrunError, match=rf"{test}.*Only assertions.*--input positive"):
        build(test).load()
    assert_array_equal(build(test).load(inputs=["positive"]).run({"x:0": GOOD})["y:0"], [1, 2])


def test_an_op_that_an_output_needs_too_is_not_blamed_on_an_assertion():
    g = Graph()
    odd = g.Odd(g.input("x", []))
    g.Identity(odd, f"^{g.Assert(odd)}")
    with pytest.raises(GraphrunError, match=r"'Odd' .* use --input on 'Odd_1:0'"):
        g.load()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_check_numerics_refuses_what_is_not_finite(bad):
    assert_array_equal(run_op("CheckNumerics", BAD), BAD)
    with pytest.raises(GraphrunError, match=FAILURE):
        run_op("CheckNumerics", np.float32([1, bad]))
