import numpy as np
import pytest

from graphrun.interpreter import Interpreter
from graphrun.passes.optimize import optimized
from tests.export.support import floats, graph_of
from tests.rewrite.random_graphs import BRANCHES, CONSTANTS, numbers


def graph_with(nodes, shape="n, m, 4", outputs="y"):
    return graph_of(f"g (float[{shape}] x) => ({outputs}) {CONSTANTS} {{ {nodes} }}", opset=18)


def run(graph, *shape):
    return Interpreter(graph).run({"x": floats(*shape)})


HEADS = """s = Shape(x) n = Gather(s, i0) m = Gather(s, i1) nv = Unsqueeze(n, v0)
    mv = Unsqueeze(m, v0) t = Concat<axis=0>(nv, mv, v2, v2)"""


@pytest.mark.parametrize(
    ("nodes", "shape", "left"),
    [
        (f"{HEADS} y = Reshape(x, t)", "n, m, 4", "Reshape"),
        (f"{HEADS} y = Cast<to=1>(t)", "2, 3, 4", ""),
        ("a = Relu(x) t = Shape(x) s = Shape(a) y = Add(s, t)", "?, ?, ?", "Shape Add"),
        ("a = Transpose(x) c = Transpose(a) y = Relu(c)", "n, m, 4", "Relu"),
        ("a = Unsqueeze(x, v1) y = Unsqueeze(a, back)", "n, m, 4", "Unsqueeze"),
        ("a = ReduceSum<keepdims=0>(x, v1) y = Unsqueeze(a, v1)", "n, m, 4", "ReduceSum"),
        ("a = Slice(x, v1, end, v1) y = Slice(a, v0, v2, v2)", "n, m, 4", "Slice"),
        ("a = Cast<to=11>(x) y = Cast<to=10>(a)", "n, m, 4", "Cast"),
        ("a = Cast<to=10>(x) y = Cast<to=1>(a)", "n, m, 4", "Cast Cast"),
        ("a = Pad(x, pads) c = Conv(a, k) d = Mul(c, two) y = Sub(d, column)", "n, 4, m", "Conv"),
        ("c = Conv(x, k) y = Mul(c, b)", "n, 4, 5", "Conv Mul"),
        ("c = Conv(x, k) d = Mul(c, two) y = Add(c, d)", "n, 4, m", "Conv Mul Add"),
        ("a = MatMul(x, w) y = Add(b, a)", "n, 4", "Gemm"),
        ("a = MatMul(x, w) y = Add(b, a)", "n, m, 4", "MatMul Add"),
        (
            f"s = Shape<start=2>(x) e = Equal(s, v4) y = If(e) <{BRANCHES.replace('#', 'x')}>",
            "n, m, 4",
            "Neg",
        ),
    ],
)
def test_the_nodes_that_are_left(nodes, shape, left):
    assert [node.op for node in optimized(graph_with(nodes, shape)).all_nodes()] == left.split()


def test_an_empty_batch_still_runs():
    graph = graph_with(
        "s = Shape<end=1>(x) a = Flatten(x) f = Shape(a) y = Reshape<allowzero=1>(x, f)"
    )
    assert run(optimized(graph), 0, 3, 4)[0].shape == (0, 12)


def test_a_declared_size_of_an_inner_value_is_not_believed():
    graph = graph_with("a = Squeeze(x) y = Shape(a)", outputs="y, float[7] a")
    assert run(optimized(graph), 2, 1, 4)[0].tolist() == [2, 4]


def test_equal_weights_are_stored_once():
    twins = f"float[9, 4] p = {{{numbers(9, 4)}}}, float[9, 4] q = {{{numbers(9, 4)}}}"
    graph = graph_of(f"g (float[9, 4] x) => (y) <{twins}> {{ a = Mul(x, p) y = Add(a, q) }}")
    (weight,) = optimized(graph).constants.values()
    np.testing.assert_array_equal(weight, graph.constants["q"])
