"""Which variables become state, and tables from files. test_cases.py checks their numbers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphrun
from graphrun import GraphrunError
from graphrun.model import loaded
from tests.importers.tensorflow.files import Graph, save_model, shape_proto
from tests.importers.tensorflow.test_control_flow import v1_cond, v1_loop

X = np.float32([1, 2])


def accumulator(folder):
    g = Graph()

    def add(f, x, total, gain):
        f.AssignAddVariableOp(total, f.Mul(x, f.ReadVariableOp(gain)), name="add")
        return [f.ReadVariableOp(total, "^add")]

    handles = [g.VarHandleOp(name=x, shape={"shape": shape_proto([2])}) for x in ("total", "gain")]
    function = g.function("accumulate", "x total gain", add, ["add"])
    g.StatefulPartitionedCall(g.input("serve_x", [2]), *handles, f=function, name="f")
    signatures = {"serving_default": ({"x": [2]}, {"y": "f:0"})}
    return save_model(folder, g, dict(zip(handles, [10 * X, -X], strict=True)), signatures)


def test_an_assigned_variable_is_an_optional_input_and_an_output(tmp_path):
    model = graphrun.load(accumulator(tmp_path), engine="numpy")
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y", "total.next"])
    assert loaded(model).graph.inputs == ("x", "total")
    for _ in range(2):  # A run changes nothing.
        assert model.run({"x": X})["total.next"].tolist() == [9, 16]
    assert model.run({"x": X, "total": X})["y"].tolist() == [0, -2]


@pytest.mark.parametrize("output", ["y", "total.next"])
def test_the_next_value_is_an_output_like_any_other(tmp_path, output):
    model = graphrun.load(accumulator(tmp_path), outputs=[output], engine="numpy")
    assert {k: y.tolist() for k, y in model.run({"x": X, "total": X}).items()} == {output: [0, -2]}


def test_a_variable_with_no_first_value_must_be_given():
    g = Graph()
    total = g.VariableV2(name="total", dtype=np.float32, shape={"shape": shape_proto([2])})
    g.Neg(g.AssignAdd(total, g.input("x", [2])), name="y")
    model = g.load()
    assert list(model.inputs) == ["x:0", "total"]
    assert_array_equal(model.run({"x:0": X, "total": X})["total.next"], 2 * X)


def test_what_changes_only_in_training_is_no_state_by_default():
    def train(x, after):
        noise = g.RandomUniform(g.constant([2], after), dtype=np.float32, seed=1, name="noise")
        return [g.Mul(x, g.AssignSub(mean, noise))]

    g = Graph()
    mean = g.constant(X, name="mean")
    phase = g.PlaceholderWithDefault(np.array(False), dtype=np.bool_, name="phase")
    (y,) = v1_cond(g, "cond", phase, g.input("x", [2]), train, lambda x, _: [g.Sub(x, mean)])
    for outputs in (None, [f"{y}:0"]):
        graph = loaded(g.load(outputs=outputs)).graph
        assert (graph.inputs, [node.op for node in graph.nodes]) == (("x:0",), ["Sub"])
    assert list(g.load(inputs=["phase"]).outputs) == [f"{y}:0", "noise/offset.next", "mean.next"]


def test_an_assignment_in_a_loop_of_version_1_is_refused():
    g = Graph()
    start, total = g.input("x", []), g.constant(1.0)
    v1_loop(g, "loop", [start], total, g.Less, lambda x, total: [g.AssignAdd(total, x)])
    with pytest.raises(GraphrunError, match=r"\(AssignAdd\) assigns.* inside a loop"):
        g.load()


@pytest.mark.parametrize(
    ("op", "bounds", "mean", "deviation"),
    [
        ("RandomUniform", (), 0.5, 12**-0.5),
        ("RandomStandardNormal", (), 0, 1),
        ("RandomUniformInt", (-1, 2), 0, (2 / 3) ** 0.5),
    ],
)
def test_an_op_without_a_seed_draws_anew_in_each_run(op, bounds, mean, deviation):
    g = Graph()
    getattr(g, op)([100, 500], *bounds, dtype=np.int32 if bounds else np.float32, name="y")
    model = g.load()
    (first,), (second,) = (model.run({}).values() for _ in range(2))
    assert first.shape == (100, 500) and not np.array_equal(first, second)
    assert abs(first.mean() - mean) < 0.03 and abs(first.std() - deviation) < 0.03


def with_vocabulary(folder, text, path="/elsewhere/words.txt", **settings):
    """A frozen graph, which names its file as it was on the machine that trained it."""
    g = Graph()
    table = g.HashTableV2(key_dtype=object, value_dtype=np.int64)
    settings = {"key_index": -2, "value_index": -1, **settings}
    g.InitializeTableFromTextFileV2(table, np.array(path, object), **settings)
    g.LookupTableFindV2(table, g.input("x", [None], object), np.array(-1), name="y")
    (folder / "words.txt").write_text(text)
    (folder / "model.pb").write_bytes(g.data())
    return graphrun.load(folder / "model.pb", engine="numpy")


@pytest.mark.parametrize("path", ["/elsewhere/words.txt", "C:\\data\\words.txt", "../words.txt"])
def test_a_frozen_graphs_vocabulary_lies_beside_it(tmp_path, path):
    model = with_vocabulary(tmp_path, "a\nb c", path)
    assert model.run({"x:0": ["b c", "b", "a"]})["y:0"].tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("a\n\nb\n", {}, "'words.txt': line 2 is empty"),
        ("a\n", {"vocab_size": 2}, "1 line, and not 2"),
        ("a\t1\nb\n", {"key_index": 0, "value_index": 1}, "line 2 has no column 1"),
        ("a\tone\n", {"key_index": 0, "value_index": 1}, "'one' on line 1 is no int64"),
        (f"a\t{2**63}\n", {"key_index": 0, "value_index": 1}, "on line 1 is no int64"),
        ("a\n", {"path": "other.txt"}, "'other.txt' is missing"),
        ("a\n", {"path": "assets/../../words.txt"}, "outside the model's folder"),
    ],
)
def test_a_faulty_vocabulary_is_explained(tmp_path, text, settings, message):
    with pytest.raises(GraphrunError, match=message):
        with_vocabulary(tmp_path, text, **settings)


@pytest.mark.parametrize(("index", "total"), [(0, 1), (1, 3), (2, 1), (7, 1)])
def test_a_variable_is_assigned_only_in_its_branch_of_a_lowered_case(index, total):
    g = Graph()
    variable = g.VarHandleOp(name="v", dtype=np.float32, shape={"shape": {}})
    sides = g._SwitchN(g.input("x", []), g.input("at", [], np.int32), num_outs=3)
    write = g.AssignAddVariableOp(variable, f"{sides}:1")
    g.Merge(sides, g.Neg(f"{sides}:1", f"^{write}"), f"{sides}:2", name="y")
    assert g.load().run({"x:0": 2, "at:0": index, "v": 1})["v.next"] == total
