"""TFLite's and SameDiff's assertions stop a run, although no output reads them."""

import numpy as np
import onnxruntime
import pytest

import graphrun
from graphrun import GraphrunError
from tests.importers.samediff.files import node, saved
from tests.importers.tflite.files import Subgraph, Tensor, fed, written
from tests.importers.tflite.support import op

GOOD, BAD = (
    {"x": np.array(2, "f"), "w": np.array(5, "f")},
    {"x": np.array(-2, "f"), "w": np.array(5, "f")},
)


def asserting(value, test="GREATER"):
    """The ops that assert that `value` is positive."""
    positive = op(test, value, 0.0, to=Tensor("bool", name="positive"))
    return [positive, op("FlexAssert", *positive.outputs, value, to=[])]


def tflite(checks, *bodies):
    """y = -x + w. `checks` gets x, and gives the ops that lead to no output."""
    x, w = fed(0.0, name="x"), fed(0.0, name="w")
    minus = op("NEG", x, to=Tensor(name="minus"))
    total = op("ADD", *minus.outputs, w, to=Tensor(name="y"), kind="Add")
    return written(Subgraph([x, w], [minus, *checks(x), total], total.outputs), *bodies)


def in_a_branch():
    """As tf.Assert makes it: the branch that is taken if x is below 1 asserts."""

    def checks(x):
        low = op("LESS", x, 1.0, to="bool")
        options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
        return [low, op("IF", *low.outputs, x, kind="If", **options)]

    inner, other = Tensor(), Tensor()
    return tflite(
        checks, Subgraph([inner], asserting(inner), [inner]), Subgraph([other], [], [other])
    )


def in_a_loop(part):
    """It adds 1 to x until that is 3."""
    seen, turn = Tensor(), Tensor()
    going, step = op("LESS", seen, 3.0, to="bool"), op("ADD", turn, 1.0, kind="Add")
    test = Subgraph([seen], [*asserting(seen) * (part == "test"), going], going.outputs)
    body = Subgraph([turn], [*asserting(turn) * (part == "body"), step], step.outputs)
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    return tflite(lambda x: [op("WHILE", x, kind="While", **options)], test, body)


def samediff(test="greater"):
    nodes = [
        node(test, "x zero", "positive", types=["bool"]),
        node("Assert", "positive", "positive/Assert"),
    ]
    nodes += [node("neg", "x", "minus"), node("add", "minus w")]
    return saved(nodes, {"x": ("f", []), "w": ("f", [])}, {"zero": np.float32(0)})


MODELS = {
    "tflite": tflite(asserting),
    "tflite branch": in_a_branch(),
    "tflite loop body": in_a_loop("body"),
    "tflite loop condition": in_a_loop("test"),
    "samediff": samediff(),
}
each_model = pytest.mark.parametrize("data", MODELS.values(), ids=MODELS)


@each_model
def test_a_false_assertion_stops_the_run_also_after_converting(data, engine):
    model = graphrun.load(data, engine=engine)
    assert (list(model.inputs), model.run(GOOD)) == (["x", "w"], {"y": 3})
    with pytest.raises(GraphrunError, match="asserts 'positive/Assert', which is false"):
        model.run(BAD)
    session = onnxruntime.InferenceSession(model.to_onnx(optimize=True).SerializeToString())
    assert session.run(None, GOOD) == [3]
    with pytest.raises(Exception, match="condition must hold"):
        session.run(None, BAD)


@each_model
def test_naming_an_assertion_as_an_input_removes_it(data):
    model = graphrun.load(data, inputs=["positive/Assert"], engine="numpy")
    assert model.run(BAD) == {"y": 7}


@each_model
def test_a_cut_keeps_an_assertion_only_if_it_keeps_what_that_reads(data):
    tail = graphrun.load(data, inputs=["minus"], engine="numpy")
    assert tail.run({"minus": 2, "w": 5}) == {"y": 7}
    head = graphrun.load(data, outputs=["minus"], engine="numpy")
    assert head.run({"x": 2}) == {"minus": -2}
    with pytest.raises(GraphrunError, match="positive/Assert"):
        head.run({"x": -2})


@pytest.mark.parametrize("data", [tflite(lambda x: asserting(x, "Odd")), samediff("Odd")])
def test_an_assertion_that_cannot_be_imported_names_the_way_out(data):
    with pytest.raises(GraphrunError, match=r"'Odd'.*--input positive/Assert"):
        graphrun.load(data)
    assert graphrun.load(data, inputs=["positive/Assert"], engine="numpy").run(BAD) == {"y": 7}


def test_an_assertion_on_labels_goes_with_the_loss():
    nodes = [node("neg", "x"), node("Assert", "label", "check")]
    data = saved(nodes, {"x": ("f", [1]), "label": ("bool", [1])}, labels=["label"])
    assert graphrun.load(data, engine="numpy").run({"x": [1]}) == {"y": [-1]}
