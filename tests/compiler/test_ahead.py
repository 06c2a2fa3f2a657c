"""Programs that are made from types alone, against the numpy engine. The long form:

python -m tests.compiler.test_ahead FIRST_SEED COUNT
"""

import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from graphrun import GraphrunError, Model
from graphrun.compiler.ahead import all_blocks
from graphrun.compiler.ahead.explorer import Explorer
from graphrun.compiler.ahead.terms import FAR
from graphrun.compiler.lowering import Compiler
from graphrun.compiler.program import store
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.target import Target
from graphrun.formats.inputs.size_guards import InputSizes, with_size_guards
from graphrun.ir import Graph, Program, TensorType
from graphrun.kernels.cpu import target_cpu
from graphrun.kernels.opcodes import Opcode
from tests.compiler.shapeless import random_graph
from tests.compiler.support import assert_close, node, noise
from tests.compiler.test_shape_sequences import LIMITS, SIZES, feeds_for, outcome, verdict

rng = np.random.default_rng(0)


def typed(nodes, inputs, constants=None, outputs="y"):
    """`inputs` has a shape for each float32 input, or a dtype and a shape."""
    types = {
        name: TensorType(np.dtype(x[0]), x[1]) if x and isinstance(x[0], type) else floats(x)
        for name, x in inputs.items()
    }
    constants = {name: np.asarray(x) for name, x in (constants or {}).items()}
    return Graph(tuple(nodes), tuple(inputs), tuple(outputs.split()), constants, types)


def floats(shape):
    return TensorType(np.dtype(np.float32), shape)


def compiled(graph, **dims):
    return all_blocks(graph, Target(target_cpu()), WeightStore(graph), dims)


def runner(graph, program):
    """A function that runs the graph on these blocks, and can make no other.

    Only a model's first run tries the blocks in their order, as a library does.
    """

    def run(feeds):
        model = Model(Program(graph, {"": 21}), engine="compiled", threads=1, limits=LIMITS)
        with (
            mock.patch.object(store, "load", lambda _: program.blocks),
            mock.patch.object(store, "save"),
            mock.patch.object(Compiler, "block", side_effect=GraphrunError("no block")),
        ):
            return model.run(feeds)

    return run


def assert_right(graph, program, runs):
    run, reference = runner(graph, program), Model(Program(graph, {"": 21}), engine="numpy")
    for feeds in runs:
        for name, expected in reference.run(feeds).items():
            assert_close(run(feeds)[name], expected, 1e-5)


def test_images_of_every_size_have_a_block():
    nodes = [
        node("Conv", "x w", "a", strides=[2, 2], pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b v", pads=[1] * 4),
    ]
    weights = {"w": noise(rng, 16, 3, 3, 3), "v": noise(rng, 16, 16, 3, 3)}
    graph = typed(nodes, {"x": ("n", 3, "h", "w")}, weights)
    program = compiled(graph)
    shapes = [(n, 3, h, w) for n in (0, 1, 2) for h in (1, 2, 5, 41) for w in (1, 3, 300)]
    assert_right(graph, program, ({"x": noise(rng, *shape)} for shape in shapes))
    assert program.examples[0] == {"x": (1, 3, 128, 128)}


def test_sizes_that_must_agree_are_varied_together():
    """As with a decoder's mask, which is as long as the past and the new tokens."""
    nodes = [
        node("Concat", "past x", "all", axis=1),
        node("Mul", "all mask", "masked"),
        node("Slice", "masked start stop axis"),
    ]
    inputs = {"past": ("b", "past"), "x": ("b", "new"), "mask": ("b", "total")}
    graph = typed(nodes, inputs, {"start": [-700], "stop": [900], "axis": [1]})
    runs = [
        {"past": noise(rng, b, p), "x": noise(rng, b, n), "mask": noise(rng, b, p + n)}
        for b in (1, 2)
        for p in (0, 1, 699, 5000)
        for n in (1, 2, 300)
    ]
    assert_right(graph, program := compiled(graph), runs)
    assert len(program.examples) > 2
    assert all(x["mask"][1] in (1, x["past"][1] + x["x"][1]) for x in program.examples)


def test_a_size_that_only_one_value_fits_is_found():
    nodes = [
        node("MaxPool", "x", "frames", kernel_shape=[400], strides=[160]),
        node("Add", "frames p"),
    ]
    graph = typed(nodes, {"x": (1, 1, "samples")}, {"p": noise(rng, 3000)})
    assert_right(graph, compiled(graph), [{"x": noise(rng, 1, 1, 480_300)}])


def test_both_branches_and_every_count_of_iterations_have_code():
    branches = {
        name: Graph((node(op, "state x", op),), (), (op,))
        for name, op in [("then_branch", "Add"), ("else_branch", "Mul")]
    }
    nodes = node("If", "flag", "next", **branches), node("Neg", "state", "row")
    body = Graph(nodes, ("i", "go", "state"), ("go", "next", "row"))
    inputs = {"x": ("n", 3), "flag": (bool, ()), "count": (np.int64, ())}
    graph = typed([node("Loop", "count _ x", "y rows", body=body)], inputs, outputs="y rows")
    runs = [
        {"x": noise(rng, n, 3) / 2, "flag": np.array(flag), "count": np.array(count)}
        for n in (1, 4)
        for flag in (True, False)
        for count in (1, 2, 16, 17, 70)
    ]
    assert_right(graph, compiled(graph), runs)


def test_a_count_from_data_may_be_zero():
    nodes = [
        node("Greater", "x zero", "is_positive"),
        node("NonZero", "is_positive", "places"),
        node("Slice", "places first second first", "rows"),
        node("Gather", "x rows", "picked"),
        node("MatMul", "picked w"),
    ]
    constants = {"zero": np.float32(0), "first": [0], "second": [1], "w": noise(rng, 4, 5)}
    graph = typed(nodes, {"x": ("n", 4)}, constants)
    runs = [{"x": noise(rng, n, 4) + shift} for n in (1, 9) for shift in (-99, -1.5, 99)]
    assert_right(graph, compiled(graph), runs)


def test_slices_at_places_from_data_take_few_blocks():
    inputs = {"x": ("n",), "start": (np.int64, (1,)), "stop": (np.int64, (1,))}
    graph = typed([node("Slice", "x start stop")], inputs)
    program, ends = compiled(graph), [np.array([end]) for end in (-9, -5, -1, 0, 2, 5, 9)]
    runs = ({"x": noise(rng, n), "start": a, "stop": b} for n in (0, 5) for a in ends for b in ends)
    assert_right(graph, program, runs)
    open_ends = {(Opcode.WITHIN, f"{name}[0]", FAR, FAR) for name in ("start", "stop")}
    assert sum(open_ends.isdisjoint(block.guards) for block in program.blocks) < 20


def test_many_free_sizes_broadcast_in_every_way():
    """There are far more ways than a position has room for."""
    nodes = [node("Sub", "a b", "first"), node("Softmax", "first", "soft"), node("Mul", "soft c")]
    graph = typed(nodes, dict.fromkeys("abc", (None,) * 4))
    program, shapes = compiled(graph), (rng.choice([0, 1, 2, 3, 17], 4) for _ in range(60))
    runs = [
        {name: noise(rng, *np.where(rng.random(4) < 0.4, 1, shape)) for name in "abc"}
        for shape in shapes
    ]
    assert_right(graph, program, runs)
    assert not program.gaps
    run = runner(graph, program)
    for axis in range(4):
        feeds = dict.fromkeys("ab", noise(rng, 3, 3, 3, 3))
        with pytest.raises(GraphrunError, match=r"'y' \(Mul\) does not take"):
            run(feeds | {"c": feeds["a"].take([0, 1], axis)})


def test_sizes_are_found_where_the_usual_ones_are_too_large():
    graph = typed([node("MaxPool", "x", kernel_shape=[2] * 4)], {"x": (None,) * 6})
    assert_right(graph, compiled(graph), [{"x": noise(rng, 2, 3, 2, 3, 4, 5)}])


def test_an_input_may_say_to_the_end():
    """Exporters write the largest int64 for a slice's open end, and for a loop with no count."""
    nodes = node("Neg", "state", "next"), node("Less", "i two", "again")
    body = Graph(nodes, ("i", "go", "state"), ("again", "next"))
    nodes = node("Slice", "x one stop", "part"), node("Loop", "count yes part", body=body)
    inputs = {"x": ("n",), "stop": (np.int64, (1,)), "count": (np.int64, ())}
    graph = typed(nodes, inputs, {"one": [1], "two": np.int64(2), "yes": True})
    ends = 2, np.iinfo(np.int64).max
    runs = ({"x": noise(rng, 5), "stop": [a], "count": b} for a in ends for b in ends)
    assert_right(graph, compiled(graph), runs)


def test_invalid_sizes_fail_at_the_node():
    graph = typed([node("Add", "a b", "sum")], {"a": ("n",), "b": ("m",)}, outputs="sum")
    run = runner(graph, compiled(graph))
    assert run({"a": noise(rng, 1), "b": noise(rng, 3)})["sum"].shape == (3,)
    with pytest.raises(GraphrunError, match=r"'sum' \(Add\) does not take"):
        run({"a": noise(rng, 2), "b": noise(rng, 3)})


def test_bounds_are_held_to():
    graph = typed([node("Relu", "x")], {"x": ("n",)})
    run = runner(graph, compiled(graph, n=(2, 8)))
    for size in range(12):
        result = outcome(mock.Mock(run=run), {"x": noise(rng, size)})
        assert isinstance(result, dict) == (2 <= size <= 8)
    with pytest.raises(GraphrunError, match="no free size 'm'; its free sizes are 'n'"):
        compiled(graph, m=(2, 8))


def test_the_guards_of_an_export_are_compiled_in():
    plain = typed([node("Relu", "x")], {"x": ("n",)})
    guarded = with_size_guards(plain, {"x": InputSizes(["n"], ["n % 3 == 1", "n <= 7"])})
    run = runner(plain, compiled(guarded))
    results = [outcome(mock.Mock(run=run), {"x": noise(rng, size)}) for size in range(12)]
    assert [at for at, result in enumerate(results) if isinstance(result, dict)] == [1, 4, 7]


def test_all_that_needs_python_is_refused_in_one_message():
    branch = Graph((node("Neg", "x", "minus"), node("Det", "minus", "hidden")), (), ("hidden",))
    other = Graph((node("ReduceSum", "x", "sum", keepdims=0),), (), ("sum",))
    nodes = [
        node("StringConcat", "words words", "twice"),
        node("Equal", "twice words", "same"),
        node("Not", "same", "differs"),
        node("Det", "x", "first"),
        node("If", "flag", "picked", then_branch=other, else_branch=branch),
        node("Add", "first picked", "total"),
        node("Cast", "total", to=8),
    ]
    with pytest.raises(GraphrunError) as raised:
        inputs = {"x": (3, 3), "flag": (bool, ()), "words": (object, (2,))}
        compiled(typed(nodes, inputs, outputs="y differs"))
    assert "'same' (Equal)" in str(raised.value)
    assert "'differs'" not in str(raised.value)
    for part in ("'first' (Det)", "'hidden' (Det)", "'y' (Cast)", "input 'words'", "output 'y'"):
        assert part in str(raised.value)


def test_a_node_is_not_blamed_for_the_unknown_rank_of_its_input():
    nodes = [node("Cast", "words", "numbers", to=1), node("Relu", "numbers")]
    with pytest.raises(GraphrunError, match=r"'numbers' \(Cast\)") as raised:
        compiled(typed(nodes, {"words": (object, None)}))
    assert "(Relu)" not in str(raised.value)


def test_a_branch_that_runs_at_no_size_is_named():
    branches = {
        name: Graph((node(op, reads, name),), (), (name,))
        for name, op, reads in [("then_branch", "Neg", "x"), ("else_branch", "MatMul", "x w")]
    }
    inputs = {"x": ("n", 3), "flag": (bool, ())}
    graph = typed([node("If", "flag", **branches)], inputs, {"w": noise(rng, 4, 5)})
    (gap,) = compiled(graph).gaps
    assert "(MatMul) in node 'y' (If) has no code for any of the sizes" in gap


def test_a_model_that_runs_at_no_size_is_refused():
    graph = typed([node("MatMul", "x w")], {"x": ("n", 3)}, {"w": noise(rng, 4, 5)})
    with pytest.raises(GraphrunError, match=r"no sizes were found.*'y' \(MatMul\)"):
        compiled(graph)


def only_stepwise():
    """Leave all sizes to the fallback."""
    return mock.patch.object(Explorer, "_has_room", lambda self, *_: self.is_stepwise)


def test_the_fallback_keeps_many_sizes_in_registers():
    names = [f"area{at}" for at in range(12)]
    nodes = [node("Shape", "x", "h", end=1), node("Shape", "x", "w", start=1)]
    for name in names:
        nodes += node("Add", f"w {name}_more", f"{name}_w"), node("Mul", f"h {name}_w", name)
    margins = {f"{name}_more": [at + 1] for at, name in enumerate(names)}
    graph = typed([*nodes, node("Concat", " ".join(names), axis=0)], {"x": ("h", "w")}, margins)
    with only_stepwise():
        program = compiled(graph)
    assert not program.gaps
    assert_right(graph, program, [{"x": noise(rng, 3, 5)}])


def verdicts(seed):
    """Hold a random graph's program to the numpy engine, except where it has owned to a gap."""
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    types = {name: floats((None,) * 3) for name in ("x", "other")} | graph.types
    graph = replace(graph, types={"n": TensorType(np.dtype(np.int64), ())} | types)
    with LIMITS.enforced():
        program = compiled(graph)
    assert Opcode.REQUEST not in {each[0] for block in program.blocks for each in block.body}
    run = mock.Mock(run=runner(graph, program))
    reference, found = Model(Program(graph, {"": 21}), engine="numpy", limits=LIMITS), []
    for feeds in (feeds_for(rng, graph, choices) for choices in SIZES * 3):
        actual, expected = outcome(run, feeds), outcome(reference, feeds)
        if isinstance(expected, dict) and "it runs no iteration" in str(actual):
            assert any("it runs no iteration" in gap for gap in program.gaps)
            found.append("in a gap")
        else:
            found.append(verdict(actual, expected))
    return found


@pytest.mark.parametrize("seed", [1, 3, 15, 20, 69])
def test_random_graphs_are_right_at_all_sizes(seed):
    found = Counter(verdicts(seed))
    assert found["same result"] >= 12
    assert not found["in a gap"]


@pytest.mark.parametrize("seed", [0, 2, 5, 6, 9, 10, 11, 13, 16, 17, 19, 21])
def test_the_fallback_alone_is_right_at_all_sizes(seed):
    with only_stepwise():
        assert Counter(verdicts(seed))["same result"] >= 12


def only_fast_at_first(most):
    """Leave to the fallback all that comes after so many fast blocks."""

    def has_room(explorer, *_):
        return explorer.is_stepwise or len(explorer.in_order()) < most

    return mock.patch.object(Explorer, "_has_room", has_room)


@pytest.mark.parametrize("seed", [0, 3, 5, 9, 13, 52])
def test_the_fallback_takes_over_in_the_middle_of_a_run(seed):
    with only_fast_at_first(12):
        assert Counter(verdicts(seed))["same result"] >= 12


def test_the_fallback_does_not_repeat_what_has_been_done():
    nodes = [
        node("MatMul", "x w", "product"),
        node("Transpose", "product", "turned"),
        node("NonZero", "turned", "places"),
        node("Transpose", "places", "pairs"),
        node("GatherND", "turned pairs"),
    ]
    graph = typed(nodes, {"x": ("n", 4)}, {"w": noise(rng, 4, 5)})
    with only_fast_at_first(1):
        program = compiled(graph)
    # Without the stepwise program's first blocks, a run cannot start again.
    restart = max(x.position for x in program.blocks if "'product'" in str(x.body))
    program = program._replace(blocks=[x for x in program.blocks if x.position != restart])
    assert restart
    assert_right(graph, program, [{"x": noise(rng, 1, 4)}])


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            print(seed, dict(Counter(verdicts(seed))), flush=True)
        except (GraphrunError, AssertionError) as error:
            print(seed, repr(error), flush=True)
