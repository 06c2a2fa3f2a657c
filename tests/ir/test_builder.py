from dataclasses import replace

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.inference import builder_for
from graphrun.interpreter import Interpreter
from tests.export.support import graph_of

X = np.array([[1, -2], [3, 4]], np.float64)


def evaluated(expression):
    graph = graph_of("g (double[n, 2] x) => (x) {}")
    b = builder_for(graph)
    y = expression(b, b.var("x"))
    (value,) = Interpreter(replace(graph, nodes=tuple(b.nodes), outputs=(y.name,))).run({"x": X})
    assert (y.dtype, y.rank) == (value.dtype, value.ndim)
    return value


def branch(b, x):
    return b.If(True, then_branch=b.subgraph(lambda: x + 1), else_branch=b.subgraph(lambda: x))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda b, x: 1 - x * 0.1, 1 - X * 0.1),
        (lambda b, x: X @ x**2, X @ X**2),
        (lambda b, x: b.Where((x > 0) & ~(x >= 4), x, 0), [[1, 0], [3, 0]]),
        (lambda b, x: b.Clip(x, None, 2), np.minimum(X, 2)),
        (lambda b, x: b.Reshape(x, [1, b.Size(x)]), X.reshape(1, 4)),
        (lambda b, x: b.TopK(x, [1])[1], [[0], [1]]),
        (lambda b, x: b.emit("ReduceSum", x, axes=[0], opset=11), [[4, 2]]),
        (lambda b, x: b.emit("libnd4j.matrix_diag_part", x).astype("int8"), [1, 4]),
        (branch, X + 1),
    ],
)
def test_expressions(expression, expected):
    np.testing.assert_array_equal(evaluated(expression), expected)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda b, x: b.Wher(x), "Did you mean 'Where'"),
        (lambda b, x: x.astype("int32") * 0.5, "0.5 is not a value of dtype int32"),
        (lambda b, x: x if x > 0 else -x, "cannot branch"),
    ],
)
def test_mistakes(expression, message):
    with pytest.raises(GraphrunError, match=message):
        evaluated(expression)
