"""An order that the standard leaves open is no difference, but any other result is."""

import numpy as np
import pytest

import graphrun
from graphrun.validation.references.single_node import NodeRunner
from tests.validation.graphs import model, named, normal

TOP_K = "g (float[4, 32] x) => (float[4, 6] v, int64[4, 6] i) { v, i = TopK<sorted = 0>(x, k) }"
SCATTER = "g (float[4] x, float[3] u) => (float[4] y) { y = ScatterElements(x, at, u) }"
SCATTER_ND = "g (float[4] x, float[3] u) => (float[4] y) { y = ScatterND(x, rows, u) }"
POOL = """g (float[1, 1, 4] x) => (float[1, 1, 2] y, int64[1, 1, 2] i) {
    y, i = MaxPool<kernel_shape = [2], strides = [2]>(x) }"""
BOXES = """g (float[1, 3, 4] b, float[1, 1, 3] s) => (int64[n, 3] y) {
    y = NonMaxSuppression(b, s, k, overlap) }"""
CONSTANTS = {"k": [6], "at": [1, 1, 2], "rows": [[1], [1], [2]], "overlap": np.float32([0.5])}
UPDATES = {"x": [0, 0, 0, 0], "u": [5, 6, 7]}
TIED_BOXES = {"b": [[[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6]]], "s": [[[0.5, 0.5, 0.25]]]}


def flipped(y, *_):
    return tuple(each[:, ::-1] for each in y)


@pytest.mark.parametrize(
    ("text", "inputs", "op", "allowed", "wrong"),
    [
        (TOP_K, {"x": normal(4, 32)}, "TopK", flipped, lambda y, *_: (y[0], y[1][:, ::-1])),
        (SCATTER, UPDATES, "ScatterElements", [0, 5, 7, 0], [0, 7, 6, 0]),
        (SCATTER_ND, UPDATES, "ScatterND", [0, 5, 7, 0], [5, 6, 7, 0]),
        (POOL, {"x": [[[1, 1, 1, 0]]]}, "MaxPool", [1, 2], [2, 2]),
        (BOXES, TIED_BOXES, "NonMaxSuppression", [0, 0, 2, 0, 0, 1], [0, 0, 0, 0, 0, 1]),
    ],
)
def test_only_what_is_allowed_agrees(monkeypatch, text, inputs, op, allowed, wrong):
    def answer(result):
        def run(_, case, *options):
            *rest, last = case.outputs
            if callable(result):
                return [list(result(case.outputs))]
            return [[*rest, np.array(result, last.dtype).reshape(last.shape)]]

        monkeypatch.setattr(NodeRunner, "_run", run)
        [row] = graphrun.validate(model(text, **CONSTANTS), inputs).table
        return row.op, row.status

    assert (answer(allowed), answer(wrong)) == ((op, "agree"), (op, "differ"))


def test_onnxruntimes_own_order_raises_no_alarm_in_the_whole_model():
    assert graphrun.validate(model(TOP_K, k=[6])).verdict == "agree"


def test_expected_values_may_come_in_another_order_only_if_unsorted():
    x = normal(4, 32)
    expected = {"v": np.sort(x)[:, -6:], "i": np.argsort(x)[:, -6:]}
    assert graphrun.validate(model(TOP_K, k=[6]), {"x": x}, expect=expected).verdict == "agree"
    sorted_ = model(TOP_K.replace("sorted = 0", "sorted = 1"), k=[6])
    assert named(graphrun.validate(sorted_, {"x": x}, expect=expected)) == [["v"]]
