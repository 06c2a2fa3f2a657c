import warnings

import numpy as np
import pytest

from graphrun.errors import LimitError
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, SparseTensor
from graphrun.limits import Limits

X = {"x": np.array([1.0, 4.0])}
CHAIN = Graph(
    (Node("Sqrt", ("x",), ("a",)), Node("Neg", ("a",), ("b",)), Node("Add", ("b", "w"), ("y",))),
    inputs=("x", "w"),
    outputs=("y",),
    constants={"w": np.array(10.0)},
)
BRANCH = Graph((Node("Neg", ("x",), ("inner",)),), (), ("inner",))
IF = Node("If", ("c",), ("y",), {"then_branch": BRANCH, "else_branch": BRANCH})
BRANCHING = Graph((IF,), ("x",), ("y",), {"c": np.array(True)})


def test_an_input_overrides_its_constant_for_one_run():
    interpreter = Interpreter(CHAIN)
    assert interpreter.run({**X, "w": np.array(0.0)})[0].tolist() == [-1, -2]
    assert interpreter.run(X)[0].tolist() == [9, 8]


def test_values_are_freed_after_their_last_use():
    interpreter = Interpreter(CHAIN)
    values = interpreter.initial_values(X)
    alive = ["".join(sorted(values)) for _ in interpreter.steps(values)]
    assert (alive, list(values)) == (["awx", "abw", "bwy"], ["y"])


def test_a_value_changed_between_steps_is_what_later_nodes_read():
    interpreter = Interpreter(CHAIN)
    values = interpreter.initial_values(X)
    for node in interpreter.steps(values):
        if node.op == "Sqrt":
            values["a"] = np.array([3.0])
    assert values["y"].tolist() == [7]


def test_a_visitor_replaces_results_inside_subgraphs():
    def doubled(visit):
        return [2 * y for y in visit.outputs()] if visit.node.op == "Neg" else visit.outputs()

    assert Interpreter(BRANCHING).run(X, doubled)[0].tolist() == [-2, -8]


def test_a_weight_that_is_not_held_lives_only_while_it_is_needed():
    interpreter = Interpreter(CHAIN, hold_weights=False)
    values = interpreter.initial_values(X)
    assert ["w" in values for _ in interpreter.steps(values)] == [False, False, True]


def test_a_profile_counts_the_time_in_a_subgraph_once():
    assert [timing.nodes for timing in Interpreter(BRANCHING).profile(X)] == [BRANCH.nodes]


def test_constants_are_dense_and_read_only():
    sparse = SparseTensor(np.array([5.0]), np.array([1]), (3,))
    (result,) = Interpreter(Graph((), (), ("w",), {"w": sparse})).run({})
    assert (result.tolist(), result.flags.writeable) == ([0, 5, 0], False)


def test_nan_comes_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert np.isnan(Interpreter(CHAIN).run({"x": np.array(-1.0)})[0])


def test_a_passed_deadline_stops_the_run():
    with pytest.raises(LimitError, match="--timeout"), Limits(timeout=1e-9).enforced():
        Interpreter(CHAIN).run(X)
