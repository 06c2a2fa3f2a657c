"""One program serves all shapes, falls back by the step, and can be stopped and read."""

import operator
import threading
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError, Limits
from graphrun.compiler import engine
from graphrun.compiler.lowering.guards import Guards
from graphrun.compiler.memory import Slabs
from graphrun.errors import LimitError
from graphrun.ir import Graph, Program
from graphrun.ir.sizes import evaluated, expression
from graphrun.kernels.opcodes import Opcode
from graphrun.limits import stopped_when
from graphrun.model import Model, profile, program_listing
from tests.compiler.support import assert_close, blocks, check, models, node, noise

rng = np.random.default_rng(0)
sums = st.lists(st.integers(-4, 4), min_size=4, max_size=4)
QUESTIONS = operator.lt, operator.le, operator.eq, lambda a, b: a % 3 == b, lambda a, _: int(a)


@given(st.lists(st.tuples(sums, st.integers(-9, 9), st.sampled_from(QUESTIONS)), max_size=5))
def test_wherever_the_guards_hold_the_answers_are_the_same(questions):
    def answers(a, b):
        return [ask(p * a + q * b + r * a * b + s, n) for (p, q, r, s), n, ask in questions]

    guards = []
    scope = Guards(
        lambda opcode, size, *ends: guards.append((opcode, expression(size), ends)), lambda *_: None
    )
    found = answers(scope.symbol("a", 0, 9, 3), scope.symbol("b", 0, 9, 2))
    passing = []
    for a, b in np.ndindex(10, 10):
        values = [evaluated(size, {"a": a, "b": b}.get) for _, size, _ in guards]
        if all(
            ends[0] <= value <= ends[1] if opcode == Opcode.WITHIN else value != ends[0]
            for value, (opcode, _, ends) in zip(values, guards, strict=True)
        ):
            passing.append((a, b))
    assert (3, 2) in passing
    assert all(answers(a, b) == found for a, b in passing)


def test_images_of_many_sizes_share_a_program():
    nodes = [
        node("Conv", "x w", "a", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("AveragePool", "a", "b", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Shape", "x", "size", start=2),
        node("Resize", "b _ _ size", "c", mode="linear", axes=[2, 3]),
        node("GlobalAveragePool", "c", "d"),
        node("Mul", "c d"),
    ]
    compiled, reference = models(nodes, ["x"], {"w": noise(rng, 8, 8, 3, 3)})
    for height, width in rng.integers(9, 70, (20, 2)):
        feeds = {"x": noise(rng, 1, 8, height, width)}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"], 1e-5)
    assert len(blocks(compiled, feeds)) == 1


def growing_loop():
    nodes = (
        node("Neg", "state", "a"),
        node("Concat", "a x", "next", axis=0),
        node("Abs", "x", "row"),
    )
    body = Graph(nodes, ("i", "go", "state"), ("go", "next", "row"))
    return [node("Loop", "n _ x", "y rows", body=body)]


def test_a_loop_whose_state_grows_stays_in_machine_code():
    compiled, reference = models(growing_loop(), ["x", "n"], outputs="y rows")
    for passes in (300, 1, 17):
        feeds = {"x": noise(rng, 1, 20), "n": np.array(passes)}
        np.testing.assert_equal(compiled.run(feeds), reference.run(feeds))
    assert "numpy" not in [timing.runner for timing in profile(compiled, feeds)]
    assert len(blocks(compiled, feeds)) < 25


def endless(**settings):
    body = Graph((node("Neg", "state", "next"),), ("i", "go", "state"), ("go", "next"))
    graph = Graph((node("Loop", "_ _ x", body=body),), ("x",), ("y",))
    return partial(Model(Program(graph, {"": 21}), engine="compiled", **settings).run, {"x": [1.0]})


def test_a_deadline_or_another_thread_stops_a_loop_of_kernels():
    with pytest.raises(LimitError, match="stopped after"):
        endless(limits=Limits(timeout=1))()
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(LimitError, match="told to stop"), stopped_when(stop.is_set):
        endless()()


def test_the_arena_is_held_to_the_memory_limit():
    doubling = Graph((node("Concat", "a a", "b", axis=0),), ("i", "go", "a"), ("go", "b"))
    graph = Graph(
        (node("Loop", "n _ x", "c", body=doubling), node("ReduceSum", "c")), ("x", "n"), ("y",)
    )
    model = Model(Program(graph, {"": 21}), engine="compiled", limits=Limits(max_memory=8 << 20))
    feeds = {"x": np.ones(8, "f4"), "n": np.array(16)}
    with pytest.raises(LimitError, match="memory limit"):
        model.run(feeds | {"n": np.array(70)})
    assert model.run(feeds)["y"] == 8 << 16


def test_only_the_step_that_fails_falls_back_and_says_why():
    nodes = [
        node("Neg", "x", "a"),
        node("LogCumSumExp", "a", "b", opset=29, axis=0),
        node("Cast", "b", to=17),
    ]
    compiled, _ = models(nodes, ["x"])
    timings = profile(compiled, {"x": noise(rng, 9)})
    assert [(timing.runner, timing.reason) for timing in timings[:2]] == [
        ("elementwise", ""),
        ("numpy", "the op has no kernel"),
    ]
    assert "float8" in timings[-1].reason


def test_a_bad_index_is_reported_by_its_step_with_no_second_run():
    nodes = [node("Neg", "x", "a"), node("Gather", "a i", "b"), node("Neg", "b")]
    compiled, _ = models(nodes, ["x", "i"])
    feeds, timings = {"x": noise(rng, 9, 9), "i": np.array([3, 9])}, []
    with pytest.raises(GraphrunError, match=r"node 'b' \(Gather\).*index 9"):
        compiled._engine(("y",), feeds).run(feeds, timings)
    assert [timing.runner for timing in timings] == ["elementwise", "gather"]


def test_other_outputs_share_the_packed_weights(monkeypatch):
    taken, take = [], Slabs.empty
    monkeypatch.setattr(Slabs, "empty", lambda *given: taken.append(1) or take(*given))
    nodes = [node("MatMul", "x w", "s"), node("Relu", "s", "a"), node("Neg", "s", "b")]
    compiled, _ = models(nodes, ["x"], {"w": noise(rng, 40, 40)}, "a b")
    for outputs in (["a", "b"], ["b", "a"], ["a"], ["s"]):
        compiled.run({"x": noise(rng, 2, 40)}, outputs)
    assert len(taken) == 1


def test_a_program_with_too_many_blocks_starts_afresh(monkeypatch):
    monkeypatch.setattr(engine, "_MOST_VERSIONS", 3)
    compiled, _ = models([node("Neg", "x")], ["x"])
    for rank in range(9):
        feeds = {"x": np.ones((1,) * rank, "f4")}
        assert compiled.run(feeds)["y"].shape == (1,) * rank
        assert len(blocks(compiled, feeds)) <= 3


def test_values_that_keep_changing_stop_taking_blocks():
    nodes = [node("Resize", "x _ scales", mode="linear")]
    compiled, reference = models(nodes, ["x", "scales"])
    for scale in np.linspace(1.1, 3, 30):
        feeds = {"x": noise(rng, 9, 9), "scales": np.float32([1, scale])}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert len(blocks(compiled, feeds)) < 12


def test_the_listing_shows_fusions_near_misses_and_guards():
    nodes = [
        node("MatMul", "x x", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights x", "mixed"),
        node("Relu", "mixed"),
    ]
    feeds = {"x": noise(rng, 9, 9)}
    assert check(nodes, feeds, outputs="y weights")
    compiled, _ = models(nodes, feeds, outputs="y weights")
    compiled.run(feeds)
    text = "\n".join(program_listing(compiled, feeds))
    assert "y = graphrun.WithEpilogue(weights, x)" in text
    assert "fuse_attention does not apply at 'y': 'weights' is needed elsewhere" in text
    assert "guard 2 <= x:0" in text and "launch softmax" in text


def test_sizes_stay_known_through_the_idioms_of_exporters():
    """PyTorch's pads are reordered by a Transpose, and TensorFlow's Tensordot uses ReduceProd."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Concat", "shape zeros", "pairs", axis=0),
        node("Reshape", "pairs square", "matrix"),
        node("Transpose", "matrix", "turned"),
        node("Reshape", "turned flat", "pads"),
        node("Pad", "x pads", "padded"),
        node("Shape", "padded", "new"),
        node("ReduceProd", "new first", "count"),
        node("Reshape", "padded count"),
    ]
    constants = {"zeros": [0, 0], "square": [2, 2], "flat": [-1], "first": [0]}
    compiled, reference = models(nodes, ["x"], constants)
    feeds = {"x": noise(rng, 9, 11)}
    assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert len(blocks(compiled, feeds)) == 1
