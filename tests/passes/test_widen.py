import numpy as np
import pytest

from graphrun.interpreter import Interpreter
from graphrun.passes.widen import widened
from tests.export.support import floats, graph_of

X = {"x": (floats(2, 3) * 9).astype(np.float16)}
# In ONNX's text, a float16 is given by its bits. These are 1, 2 and 3, and then 0.333.
CONSTANTS = "float16[3] w = {15360, 16384, 16896}, float16 third = {13653}, int64[1] at = {2}"
BRANCHES = """<then_branch = yes () => (p) { q = Mul(a, w) p = Sub(q, third) },
    else_branch = no () => (r) { r = Identity(a) }>"""


def halves(nodes):
    return graph_of(f"g (float16[2, 3] x) => (y) <{CONSTANTS}> {{ {nodes} }}")


def ops(graph):
    return [node.op for node in graph.nodes]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Mul(x, third) b = Exp(a) c = Transpose(b) y = MatMul(b, c)",
        "a = Div(x, w) y, mean = LayerNormalization(a, w)",
        "a = Mul(x, third) b = Cast<to=1>(a) c = Sqrt(b) d = CastLike(c, a) y = Add(d, a)",
        "a = Mul(x, third) s = SequenceConstruct(a, x) y = ConcatFromSequence<axis=0>(s)",
        "a = Exp(x) b = Mul(a, a) y = Clip(b, third)",
        f"a = Mul(x, third) c = Cast<to=9>(third) y = If(c) {BRANCHES}",
    ],
)
def test_with_exact_no_bit_changes(nodes):
    graph = halves(nodes)
    [got], [wanted] = (Interpreter(each).run(X) for each in (widened(graph, True), graph))
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got, wanted)


def test_values_are_rounded_only_at_the_edges():
    graph = widened(halves("[square] a = Mul(x, x) b = Mul(a, a) c = Div(b, a) y = Div(c, x)"))
    assert ops(graph) == ["Cast", "Mul", "Mul", "Div", "Div", "Cast"]
    assert [node.label for node in graph.nodes[1:5]] == ["square", "b", "c", "y"]
    x = np.full((2, 3), 300, np.float16)  # Its square overflows float16.
    np.testing.assert_array_equal(Interpreter(graph).run({"x": x})[0], x, strict=True)


def test_a_weight_is_cast_only_after_its_rows_are_picked():
    graph = widened(halves("a = Gather(w, at) y = Add(x, a)"))
    assert ops(graph) == ["Gather", "Cast", "Cast", "Add", "Cast"]


def test_a_node_that_mixes_dtypes_is_left_to_be_refused():
    graph = halves("a = Cast<to=1>(x) y = Add(x, a)")
    assert widened(graph).nodes == graph.nodes


def test_a_graph_with_no_such_float_is_not_copied():
    graph = graph_of("g (float[2] x) => (y) { y = Cast<to=11>(x) }")
    assert widened(graph) is graph
