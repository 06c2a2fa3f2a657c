"""Upgrading changes no value, whatever the op, its opset and what the file declares."""

import numpy as np
import pytest
from hypothesis import given, settings

import graphrun
from graphrun.interpreter import Interpreter
from graphrun.model import loaded
from graphrun.passes.opsets.upgrades import UPGRADES
from graphrun.passes.upgrade import is_upgraded, upgraded
from tests.export.support import floats, graph_of
from tests.ops.case import assert_same
from tests.ops.table import case_strategy, versions

CHANGES = [(op, at) for op, at in sorted(UPGRADES) if min(versions(op)) < at <= 21]
# These versions have forms that no later one has, or checks that none makes.
MAY_STAY = {"BatchNormalization", "Scan", "Upsample"}


@pytest.mark.parametrize(("op", "change"), CHANGES)
def test_an_upgraded_node_gives_the_same_values(op, change):
    @settings(max_examples=settings().max_examples // 5)
    @given(case_strategy(op, max(at for at in versions(op) if at < change)))
    def check(case):
        graph = upgraded(loaded(graphrun.load(case.model(), engine="numpy")).graph)
        assert op in MAY_STAY or all(map(is_upgraded, graph.all_nodes()))
        assert_same(Interpreter(graph).run(case.feeds), case.run(), 1e-6, 1e-6)

    check()


def test_a_graph_with_nothing_to_upgrade_is_not_copied():
    graph = graph_of("g (float[2] x) => (y) { a = Relu(x) y = Softmax(a) }", 13)
    assert upgraded(graph) is graph


def test_labels_and_names_stay_in_subgraphs_too():
    graph = graph_of(
        """g (float[2] x, bool c) => (y) { y = If(c) <
        then_branch = yes () => (a) { [widen] a = Unsqueeze<axes=[0]>(x) },
        else_branch = no () => (b) { b = ReduceMax(x) }> }""",
        opset=11,
    )
    nodes = [node for node in upgraded(graph).all_nodes() if node.op != "Constant"]
    assert all(map(is_upgraded, nodes))
    assert {node.label for node in nodes} == {"y", "widen", "b"}
    assert {node.source.label for node in upgraded(graph).all_nodes()} == {"y", "widen", "b"}


def test_a_rank_that_is_declared_wrongly_is_not_believed():
    text = """g (float[2, 3, 4] x, int64[n] s) => (y) <float[6, 4] a>
        { a = Reshape(x, s) y = Softmax(a) }"""
    graph, x = graph_of(text, 11), floats(2, 3, 4)
    feeds = {"x": x, "s": np.array(x.shape)}
    assert_same(Interpreter(upgraded(graph)).run(feeds), Interpreter(graph).run(feeds), 1e-6, 0)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Unsqueeze<axis=0>(x)"),
        (11, "Softmax<axis=2>(x)"),
        (6, "Add(x, v)"),
        (6, "Add<broadcast=1>(v, x)"),
        (6, "Add<broadcast=1>(one, none)"),
        (6, "Add(x, free)"),
        (6, "Add<broadcast=1, axis=1>(x, x)"),
        (18, "GroupNormalization<num_groups=2>(x, v, column)"),
        (1, "Concat<axis=0>(count, count)"),
        (6, "Gemm(x, x, v)"),
        (9, "Upsample(x, v)"),
        (7, "Upsample<scales=[1.0, 0.5]>(x)"),
    ],
)
def test_a_faulty_node_is_left_for_the_engine_to_report(opset, node):
    inputs = "float[2, 2] x, float[2] v, float[n, 2] free, int64[1] count"
    inputs += ", float[1] one, float[0] none, float[2, 1] column"
    graph = graph_of(f"g ({inputs}) => (y) {{ y = {node} }}", opset)
    assert upgraded(graph).nodes == graph.nodes
