import gc
import weakref

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.inference import scope
from graphrun.interpreter import Interpreter
from graphrun.passes.optimize import optimized
from graphrun.passes.simplify import simplified
from graphrun.rewrite import Op, declined_rules, node_rule, only_if, rewrite, rule
from tests.export.support import graph_of


def graph_with(nodes, outputs="y"):
    return graph_of(f"g (float[2] x, bool c) => ({outputs}) <float two = {{2}}> {{ {nodes} }}")


def ops(graph):
    return " ".join(node.op for node in graph.all_nodes())


@rule(Op("Mul", Op("Neg", "x"), "factor"), absorbs=True)
def negate_factor(b, m):
    only_if(m.constant(m.factor).size == 1, "it has several factors")
    return b.Mul(m.x, -m.constant(m.factor))


@pytest.mark.parametrize("product", ["Mul(n, two)", "Mul(two, n)"])
def test_a_match_is_replaced_and_the_rest_is_untouched(product):
    graph = graph_with(f"r = Relu(x) n = Neg(r) [scale] m = {product} y = Abs(m)")
    result = rewrite(graph, [negate_factor])
    assert ops(result) == "Relu Mul Abs"
    first, new, last = result.nodes
    assert (first, last) == (graph.nodes[0], graph.nodes[-1])
    assert (new.name, new.outputs, new.origin) == ("scale", ("m",), graph.nodes[2])
    assert Interpreter(result).run({"x": np.float32([3, -1])})[0].tolist() == [6, 0]


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [
        ("n = Neg(x) y = Mul(n, x)", "y", "'x' is not constant"),
        ("n = Neg(x) y = Mul(n, two)", "y, n", "'n' is needed elsewhere"),
    ],
)
def test_a_rule_that_declines_says_why_and_leaves_the_graph(nodes, outputs, reason):
    graph = simplified(graph_with(nodes, outputs))
    with declined_rules() as reasons:
        assert rewrite(graph, [negate_factor]) is graph
    assert list(reasons) == [f"negate_factor does not apply at 'y': {reason}"]


def test_nothing_is_inferred_unless_a_rule_asks(monkeypatch):
    monkeypatch.setattr(scope, "output_shapes", None)
    assert ops(rewrite(graph_with("n = Neg(x) y = Mul(n, two)"), [negate_factor])) == "Mul"


def test_rules_reach_into_subgraphs_and_see_outer_constants():
    branch = "g () => (r) { n = Neg(x) r = Mul(n, two) }"
    graph = graph_with(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>")
    assert ops(rewrite(graph, [negate_factor])) == "If Mul Mul"
    assert ops(rewrite(graph, [negate_factor], subgraphs=False)) == ops(graph)


def test_a_name_that_a_subgraph_reuses_is_not_brought_into_it():
    branch = "g () => (r) { a = Relu(x) r = Add(a, copy) }"
    graph = graph_with(
        f"a = Neg(x) copy = Identity(a) y = If(c) <then_branch = {branch}, else_branch = {branch}>"
    )
    feeds = {"x": np.float32([3, -1]), "c": np.array(True)}
    assert Interpreter(simplified(graph)).run(feeds)[0].tolist() == [0, 1]


def test_a_node_that_lost_its_readers_can_be_read_again():
    nodes = "t = Transpose(x) u = Transpose(t) n = Neg(x) m = Neg(n) k = Neg(x) y = Sum(u, m, k)"
    assert ops(optimized(graph_with(nodes))) == "Neg Sum"


def test_with_keep_values_every_value_stays():
    graph = graph_with("unused = Abs(x) same = Relu(x) y = Neg(same)")
    drop = node_rule(lambda node: node.op == "Relu", lambda b, node: b.var(node.inputs[0]))
    assert ops(rewrite(graph, [drop], keep_values=True)) == "Abs Identity Neg"
    assert ops(rewrite(graph, [drop])) == "Neg"


def test_an_output_that_is_read_cannot_be_left_out():
    graph = graph_with("y, mask = Dropout(x)", "y, mask")
    with declined_rules() as reasons:
        assert ops(optimized(graph)) == "Dropout"
    assert "drop_dropout does not apply at 'y': its output 'mask' is needed" in reasons


def test_a_rule_that_feeds_itself_is_an_error():
    again = node_rule(lambda node: node.op == "Neg", lambda b, node: b.Neg(b.var(node.inputs[0])))
    with pytest.raises(GraphrunError, match="without end"):
        rewrite(graph_with("y = Neg(x)"), [again])


def test_a_rewrite_keeps_no_weight_alive():
    branch = "g () => (r) { n = Neg(x) r = Mul(n, two) }"
    graph = graph_with(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>")
    weight = weakref.ref(graph.constants["two"])
    gc.disable()
    try:
        optimized(graph)
        del graph
        assert weight() is None
    finally:
        gc.enable()
