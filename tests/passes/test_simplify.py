import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.ir import Graph
from graphrun.passes.simplify import simplified
from tests.compiler.support import node


def ops_left(*nodes, outputs=("y",), inputs=("x",), **constants):
    constants = {name: np.asarray(value) for name, value in constants.items()}
    graph = simplified(Graph(nodes, inputs, outputs, constants))
    assert (graph.inputs, graph.outputs, graph.captures) == (inputs, outputs, ())
    return [each.op for each in graph.all_nodes()], graph.constants


def test_constants_are_folded_and_what_is_unused_goes():
    ops, constants = ops_left(
        node("Add", "a a", "b"), node("Mul", "x b"), node("Neg", "x", "n"), a=2
    )
    assert (ops, dict(constants)) == (["Mul"], {"b": 4})


def test_an_input_with_a_default_is_no_constant():
    assert ops_left(node("Neg", "x"), x=1)[0] == ["Neg"]


def test_equal_nodes_merge_but_outputs_keep_their_names():
    nodes = (
        node("Identity", "x", "i"),
        node("Neg", "i", "a"),
        node("Neg", "x", "b"),
        node("Add", "a b"),
    )
    assert ops_left(*nodes)[0] == ["Neg", "Add"]
    assert ops_left(*nodes, outputs=("y", "b"))[0] == ["Neg", "Identity", "Add"]


@pytest.mark.parametrize(
    ("op", "inputs", "first", "second"),
    [
        ("LeakyRelu", "x", {"alpha": 0.0}, {"alpha": -0.0}),
        ("Softmax", "x", {"opset": 11}, {"opset": 13}),
        ("RandomNormal", "", {"shape": [2]}, {"shape": [2]}),
    ],
)
def test_nodes_that_only_look_equal_stay(op, inputs, first, second):
    nodes = node(op, inputs, "a", **first), node(op, inputs, "b", **second), node("Add", "a b")
    assert ops_left(*nodes)[0] == [op, op, "Add"]


def test_a_node_that_would_grow_the_file_or_fail_stays():
    assert ops_left(node("ConstantOfShape", "s"), s=[10**6, 10**6])[0] == ["ConstantOfShape"]
    assert ops_left(node("Gather", "s s"), s=[5])[0] == ["Gather"]
    assert ops_left(node("DequantizeLinear", "q s"), q=np.ones(99, "i1"), s=np.float32(1))[0]


def test_a_malformed_node_is_refused():
    with pytest.raises(GraphrunError, match=r"node 'y' \(Reshape\)"):
        ops_left(node("Reshape", ""))


def test_subgraphs_see_outer_constants():
    branch = Graph((node("Neg", "a", "n"), node("Add", "x n", "s")), (), ("s",))
    ops, _ = ops_left(node("If", "x", then_branch=branch, else_branch=branch), a=1)
    assert ops == ["If", "Add", "Add"]
