"""The frame that all importers share, tried on a toy format."""

import numpy as np
import pytest

import graphrun
from graphrun.errors import GraphrunError, LimitError
from graphrun.importers.converter import converted, fixed
from graphrun.importers.protobufs import message_classes
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.table import OpTable
from graphrun.ir import TensorType
from graphrun.limits import Limits

toy_op = OpTable("Toy")
ROWS = TensorType(np.dtype(np.float32), ("n", 100))
WEIGHTS = {"w": np.arange(300, dtype=np.float32).reshape(3, 100)}


@toy_op("dense")
def dense(b, x, w, *, scale=1.0):
    turned = b.Transpose(w) * scale
    fixed(turned, "kernel")
    return x @ turned


@toy_op("copy")
def copy(b, x):
    return x


@toy_op("twice")
def twice(b, x, *, body):
    def step(_, going, y):
        return going, *b.inline(body, y)

    count, flag = TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())
    return b.Loop(2, True, x, body=b.subgraph(step, count, flag, x.type))


def node(op, name, *inputs, **attributes):
    return SourceNode(op, name, inputs, [f"{name}:0"], attributes)


def imported(nodes, outputs, /, **request):
    graph = SourceGraph(nodes, {"x": ROWS, "label": ROWS}, outputs, WEIGHTS)
    return converted(graph, toy_op, Request(**request))


def test_nodes_are_ordered_folded_and_keep_their_names():
    nodes = [node("copy", "out", "fc:0"), node("dense", "fc", "x", "w", scale=2.0)]
    program = imported(nodes, ["out:0", "fc:0"])
    assert [(n.op, n.name) for n in program.graph.nodes if n.op != "Identity"] == [("MatMul", "fc")]
    assert str(program.graph.types["out:0"]) == "float32[n, 3]"
    x = np.ones((2, 100), np.float32)
    got = graphrun.Model(program, engine="numpy").run({"x": x})
    assert list(got) == ["out:0", "fc:0"]
    for value in got.values():
        np.testing.assert_array_equal(value, 2 * x @ WEIGHTS["w"].T)


def test_a_body_is_converted_inside_a_loop():
    halve = {"w": np.eye(100, dtype=np.float32) / 2}
    body = SourceGraph([node("dense", "fc", "x", "w")], {"x": None}, ["fc:0"], halve)
    program = imported([node("twice", "loop", "x", body=body)], ["loop:0"])
    model = graphrun.load(graphrun.Model(program).to_onnx(), engine="numpy")
    assert (model.run({"x": np.ones((1, 100), np.float32)})["loop:0"] == 0.25).all()


def test_unknown_ops_are_listed_together_unless_they_are_pruned():
    body = SourceGraph([node("inner", "c", "x")], {"x": None}, ["c:0"])
    nodes = [
        node("dense", "fc", "x", "w"),
        node("odd", "a", "fc:0", "label"),
        node("odd", "b", "a:0"),
        node("twice", "loop", "b:0", body=body),
    ]
    listed = r"2 Toy ops .*'odd' \(2 nodes, first 'a'\), 'inner' \(1 node, first 'c'\)"
    with pytest.raises(GraphrunError, match=listed):
        imported(nodes, ["loop:0"])
    assert imported(nodes, ["loop:0"], outputs=("fc:0",)).graph.inputs == ("x",)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("copy", "y", "y:0")], "depends on its own result"),
        ([node("copy", "y", "z")], "reads the value 'z', which nothing defines"),
        ([node("copy", "Y", "x")], "Did you mean 'Y:0'"),
        ([node("dense", "y", "x", "x")], r"node 'y' \(dense\) cannot be imported: its kernel must"),
        ([node("twice", "y", "x")], "it lacks 'body'"),
    ],
)
def test_a_faulty_graph_names_the_node(nodes, message):
    with pytest.raises(GraphrunError, match=message):
        imported(nodes, ["y:0"])


def test_a_body_that_calls_itself_meets_the_depth_limit():
    nodes = []
    body = SourceGraph(nodes, {"x": None}, ["y:0"])
    nodes.append(node("twice", "y", "x", body=body))
    with Limits(max_depth=5).enforced(), pytest.raises(LimitError, match="--max-depth"):
        imported(nodes, ["y:0"])


def test_only_an_input_without_a_rank_takes_the_shape_of_the_sample():
    declared = {"x": ROWS, "y": TensorType(ROWS.dtype)}
    request = Request(sample=lambda graph: dict.fromkeys(graph.inputs, np.zeros((4, 100))))
    assert [kind.shape for kind in request.input_types(declared).values()] == [("n", 100), (4, 100)]


def test_message_classes_have_maps_enums_and_presence():
    classes = message_classes(
        "toy",
        Kind={"NONE": 0, "SOME": 2},
        Item="Kind kind = 1; repeated float values = 2; map<string, Item> sub_items = 3",
    )
    item = classes["Item"](values=[1.5], sub_items={"a": {"kind": "NONE"}})
    again = classes["Item"].FromString(item.SerializeToString())
    assert again.values == [1.5]
    assert again.sub_items["a"].HasField("kind")
    assert not again.HasField("kind")
