"""Functions, TensorFlow 2's If, While and lists, and TensorFlow 1's Switch and Merge."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.importers.tensorflow.files import Graph

X = np.float32([[1, 2], [3, 4], [5, 6]])


def ops_of(model):
    return [node.op_type for node in model.to_onnx().graph.node]


def test_a_function_names_an_ops_outputs_by_argument():
    g = Graph()

    def best(f, x):
        f.TopKV2(x, 1, name="top")
        return ["top:indices:0", "top:values:0"]

    function = g.function("best", "x", best)
    g.PartitionedCall(g.input("x", [None, 2]), f=function, name="a")
    g.PartitionedCall(g.Neg("x"), f=function, name="b")
    outputs = {name: y[0, 0] for name, y in g.load().run({"x:0": X}).items()}
    assert outputs == {"a:0": 1, "a:1": 2, "b:0": 0, "b:1": -1}


@pytest.mark.parametrize(("index", "expected"), [(0, -X), (1, X * X), (2, X), (-1, X), (7, X)])
def test_case(index, expected):
    g = Graph()
    ops = ("Neg", "Square", "Identity")
    branches = [g.function(f"do{op}", "x", lambda f, x, op=op: [getattr(f, op)(x)]) for op in ops]
    g.Case(g.input("at", [], np.int32), g.input("x", [None, 2]), branches=branches, name="y")
    assert_array_equal(g.load().run({"at:0": np.int32(index), "x:0": X})["y:0"], expected)


def running_sum(index, length, shape=(2,), first=0):
    """Each turn adds a row of x to a total, and writes that to a list at `index(f, turn)`."""
    g = Graph()
    x = g.input("x", [None, 2])
    count = g.Unpack(g.Shape(x), num=2)

    def body(f, turn, total, items, rows, count):
        total = f.AddV2(total, f.TensorListGetItem(rows, turn, [2]))
        items = f.TensorListSetItem(items, index(f, turn), total)
        return [f.AddV2(turn, 1), total, f.Identity(items), rows, count]

    arguments = "turn total items rows count"
    cond = g.function("cond", arguments, lambda f, *xs: [f.Less(xs[0], xs[4])])
    blank = g.TensorListReserve(shape, length or count, element_dtype=np.float32)
    values = first, [0.0, 0.0], blank, g.TensorListFromTensor(x, [2]), count
    g.While(*values, cond=cond, body=g.function("body", arguments, body), name="loop")
    g.TensorListStack("loop:2", shape, name="y")
    return g


@pytest.mark.parametrize(
    ("index", "length", "shape", "expected"),
    [
        (lambda f, turn: turn, None, -1, X.cumsum(0)),
        (lambda f, turn: turn, 4, [2], [*X.cumsum(0), [0, 0]]),
        (lambda f, turn: 0, 1, [-1], [X.sum(0)]),
    ],
)
def test_a_list_that_a_loop_fills_needs_no_sequence(index, length, shape, expected):
    model = running_sum(index, length, shape).load()
    assert_array_equal(model.run({"x:0": X})["y:0"], expected)
    assert not any("Sequence" in op for op in ops_of(model))


@pytest.mark.parametrize(
    ("index", "first", "expected"),
    [
        (lambda f, turn: f.Sub(2, turn), 0, X.cumsum(0)[::-1]),
        (lambda f, turn: 1, 0, [[0, 0], X.sum(0), [0, 0]]),
        (lambda f, turn: turn, 1, [[0, 0], *X[1:].cumsum(0)]),
    ],
)
def test_a_list_may_be_written_in_any_order(index, first, expected):
    assert_array_equal(running_sum(index, 3, first=first).load().run({"x:0": X})["y:0"], expected)


def test_a_loop_that_never_turns_leaves_zeros():
    outputs = running_sum(lambda f, turn: turn, 2).load().run({"x:0": X[:0]})
    assert_array_equal(outputs["y:0"], np.zeros((2, 2)))


def test_a_tensor_array_grows():
    g = Graph()
    handle = g.TensorArrayV3(0, dtype=np.float32, dynamic_size=True)
    flow = g.TensorArrayWriteV3(handle, 2, g.input("x", [None, 2]), f"{handle}:1")
    g.TensorArraySizeV3(handle, flow, name="size")
    g.TensorArrayGatherV3(handle, [2, 0], flow, name="y")
    outputs = g.load().run({"x:0": X})
    assert outputs["size:0"] == 3
    assert_array_equal(outputs["y:0"], [X, 0 * X])


def v1_loop(g, name, initial, invariant, test, update):
    """As `tf.while_loop` of TensorFlow 1 writes it."""
    merges = [
        g.Merge(g.Enter(x, frame_name=name), f"{name}/next{at}") for at, x in enumerate(initial)
    ]
    inside = g.Enter(invariant, frame_name=name, is_constant=True)
    going = g.LoopCond(test(*merges, inside))
    switches = [g.Switch(merge, going) for merge in merges]
    for at, x in enumerate(update(*(g.Identity(f"{x}:1") for x in switches), inside)):
        g.NextIteration(x, name=f"{name}/next{at}")
    return [g.Exit(switch) for switch in switches]


def v1_cond(g, name, predicate, x, then, otherwise):
    switch = g.Switch(x, g.Identity(predicate))
    pivots = g.Switch(predicate, predicate)
    after = [f"^{g.Identity(f'{pivots}:{side}')}" for side in (0, 1)]
    pairs = zip(otherwise(switch, after[0]), then(f"{switch}:1", after[1]), strict=True)
    return [g.Merge(*pair, name=f"{name}/Merge{at}") for at, pair in enumerate(pairs)]


def collatz():
    """Counts the steps to 1, with a conditional inside a loop."""
    g = Graph()

    def step(n, count, one):
        is_odd = g.Equal(g.FloorMod(n, 2), one)
        odd, even = lambda n, _: [g.Add(g.Mul(n, 3), 1)], lambda n, _: [g.FloorDiv(n, 2)]
        return *v1_cond(g, "cond", is_odd, n, odd, even), g.Add(count, one)

    start = g.input("n", [], np.int32)
    _, count = v1_loop(g, "loop", [start, 0], 1, lambda n, _, one: g.Greater(n, one), step)
    g.Identity(count, name="steps")
    return g


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (6, 8), (7, 16)])
def test_switch_and_merge_in_a_loop(start, steps):
    assert collatz().load().run({"n:0": np.int32(start)}) == {"steps:0": steps}


def test_only_the_branch_that_is_taken_runs():
    g = Graph()
    at = g.input("at", [], np.int32)

    def inside(at, _):
        return [row := g.Gather(X, at), g.Sum(row, 0)]

    def outside(_, after):
        return [g.constant([0.0], after), g.constant(-1.0, after)]

    v1_cond(g, "cond", g.Less(at, 3), at, inside, outside)
    model = g.load()
    assert ops_of(model).count("If") == 1
    for index, expected in ((1, [[3, 4], 7]), (9, [[0], -1])):
        assert [y.tolist() for y in model.run({"at:0": np.int32(index)}).values()] == expected


def test_a_size_that_a_loop_changes_is_not_folded():
    g = Graph()
    test, double = lambda x, most: g.Less(g.Size(x), most), lambda x, _: [g.ConcatV2(x, x, 0)]
    (result,) = v1_loop(g, "loop", [g.input("x", [3, 2])], 20, test, double)
    assert_array_equal(g.load().run({"x:0": X})[f"{result}:0"], np.tile(X, (4, 1)))
