import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun.errors import GraphrunError, tolerating_failure
from graphrun.interpreter import Interpreter
from graphrun.passes.optimize import optimized
from tests.export.support import assert_all_close, floats, graph_of


def numbers(*shape):
    return ", ".join(f"{x:.2f}" for x in floats(*shape, seed=sum(shape)).flat)


CONSTANTS = f"""<int64 i0 = {{0}}, int64 i1 = {{1}}, int64[1] v0 = {{0}}, int64[1] v1 = {{1}},
    int64[1] v2 = {{2}}, int64[1] v4 = {{4}}, int64[1] back = {{-1}},
    int64[1] start = {{{-(2**63) + 1}}}, int64[1] end = {{{2**63 - 1}}},
    int64[3] halves = {{-1, 2, 2}}, int64[4] split = {{0, 0, 2, 2}}, int64[2] rows = {{-1, 4}},
    int64[3] ones = {{1, 1, 1}}, int64[6] pads = {{0, 0, 1, 0, 0, 2}}, float zero = {{0}},
    int64[6] shift = {{0, 0, 1, 0, 0, -1}}, float one = {{1}}, float two = {{2}},
    float[1, 1, 1, 1] deep = {{1}}, float[4] b = {{{numbers(4)}}}, float[4] var = {{1, 2, 3, 4}},
    float[4, 1] column = {{{numbers(4, 1)}}}, float[4, 4] w = {{{numbers(4, 4)}}},
    float[4, 4, 2] k = {{{numbers(4, 4, 2)}}}, bool yes = {{1}}>"""

# Each makes @ from #, the value before it. `x` is the graph's input.
STEPS = """
    @ = Identity(#)
    @ = Dropout(#)
    @ = Relu(#)
    @ = Neg(#)
    @ = Add(#, x)
    @ = Add(#, zero)
    @ = Sub(zero, #)
    @ = Mul(#, deep)
    @ = Div(one, #)
    @ = Div(#, two)
    @ = Add(b, #)
    @ = Mul(#, b)
    @ = Sub(#, column)
    @ = Mul(column, #)
    @ = MatMul(#, w)
    @ = Gemm<transB=1, beta=0.5, alpha=2.0>(#, w, b)
    @ = Conv(#, k, b)
    @ = Conv<auto_pad="SAME_UPPER", strides=[2]>(#, k)
    @ = ConvTranspose(#, k)
    @ = BatchNormalization(#, b, b, b, var)
    @ = Pad(#, pads)
    @ = Pad(#, pads, one)
    @ = Pad(#, shift)
    @ = Transpose<perm=[0, 2, 1]>(#)
    @ = Transpose<perm=[1, 2, 0]>(#)
    @ = Transpose(#)
    @ = Reshape(#, halves)
    @ = Reshape(#, split)
    @ = Reshape(#, rows)
    @ = Flatten<axis=2>(#)
    @ = Unsqueeze(#, v1)
    @ = Unsqueeze(#, back)
    @ = Squeeze(#, v1)
    @ = ReduceSum<keepdims=0>(#, v1)
    @ = Slice(#, v0, end, v1)
    @ = Slice(#, v1, end, back)
    @ = Slice(#, v0, v2, v1)
    @ = Slice(#, back, start, v1, back)
    @ = Slice(#, v0, v0, v1)
    @ = Tile(#, ones)
    @ = Concat<axis=1>(#, x)
    @ = Concat<axis=-1>(#, #)
    @a = Cast<to=11>(#) @ = Cast<to=1>(@a)
    @a = Cast<to=10>(#) @ = Cast<to=1>(@a)
    @a = Cast<to=6>(#) @b = Cast<to=7>(@a) @ = CastLike(@b, x)
    @a = Less(#, zero) @b = Not(@a) @ = Where(@b, #, two)
    @ = Where(yes, two, #)
    @a = Shape(x) @ = Reshape(#, @a)
    @a = Shape(x) @ = Expand(#, @a)
    @a = Shape<end=1>(#) @b = Concat<axis=0>(@a, back) @ = Reshape(#, @b)
    @a = Shape<start=1, end=2>(x) @b = Concat<axis=0>(@a, back, v4) @ = Reshape(#, @b)
    @a = Shape<start=1, end=2>(x) @ = Slice(#, v0, @a, v1)
    @a = Shape(#) @b = Gather(@a, i1) @c = Unsqueeze(@b, v0) @d = Cast<to=1>(@c) @ = Mul(#, @d)
    @a = Size(#) @b = Sub(@a, i1) @c = Div(@b, i1) @d = Cast<to=1>(@c) @ = Add(#, @d)
    @a = Shape<start=1, end=2>(#) @b = Equal(@a, v4) @ = If(@b) <BRANCHES>
    @a = Loop(i1, yes, #) <LOOP> @ = Identity(@a)
"""
BRANCHES = """then_branch = t () => (r) { r = Neg(#) },
    else_branch = e () => (r) { s = Shape(#) r = Expand(two, s) }"""
LOOP = """body = l (i, go, now) => (on, next) { on = Identity(go) s = Shape(now)
    r = Reshape(now, s) next = Concat<axis=0>(r, #) }"""
LINES = STEPS.replace("BRANCHES", BRANCHES.replace("\n", "")).replace(
    "LOOP", LOOP.replace("\n", "")
)


def graph_with(nodes, shape="n, m, 4", outputs="y"):
    return graph_of(f"g (float[{shape}] x) => ({outputs}) {CONSTANTS} {{ {nodes} }}", opset=18)


def run(graph, *shape):
    return Interpreter(graph).run({"x": floats(*shape)})


@settings(max_examples=settings().max_examples * 3)
@given(
    st.lists(st.sampled_from(LINES.strip().splitlines()), min_size=3, max_size=9),
    st.sampled_from(["n, m, 4", "?, ?, ?", "n, 4, 4", "2, 4, 4"]),
    st.integers(0, 9),
)
def test_the_results_stay_the_same(steps, declared, shown):
    nodes, names = "", ["x"]
    for at, step in enumerate(steps):
        more = nodes + step.replace("#", names[-1]).replace("@", f"t{at}_")
        with tolerating_failure():
            run(graph_with(more, declared, f"t{at}_"), 2, 4, 4)
            nodes, names = more, [*names, f"t{at}_"]
    graph = graph_with(nodes, declared, ", ".join({names[-1], *names[shown : shown + 1]}))
    result = optimized(graph)
    assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
    assert len(list(result.all_nodes())) <= len(list(graph.all_nodes()))
    for shape in ((2, 4, 4), (1, 4, 4), (3, 1, 4), (2, 6, 4), (1, 2, 1)):
        fixed = zip(declared.split(", "), shape, strict=True)
        if all(not dim.isdigit() or int(dim) == size for dim, size in fixed):
            try:
                expected = run(graph, *shape)
            except GraphrunError:
                continue
            assert_all_close(run(result, *shape), expected, 1e-3, 1e-3)


HEADS = """s = Shape(x) n = Gather(s, i0) m = Gather(s, i1) nv = Unsqueeze(n, v0)
    mv = Unsqueeze(m, v0) t = Concat<axis=0>(nv, mv, v2, v2)"""


@pytest.mark.parametrize(
    ("nodes", "shape", "left"),
    [
        (f"{HEADS} y = Reshape(x, t)", "n, m, 4", "Reshape"),
        (f"{HEADS} y = Cast<to=1>(t)", "2, 3, 4", ""),
        ("a = Relu(x) t = Shape(x) s = Shape(a) y = Add(s, t)", "?, ?, ?", "Shape Add"),
        ("a = Transpose(x) c = Transpose(a) y = Relu(c)", "n, m, 4", "Relu"),
        ("a = Unsqueeze(x, v1) y = Unsqueeze(a, back)", "n, m, 4", "Unsqueeze"),
        ("a = ReduceSum<keepdims=0>(x, v1) y = Unsqueeze(a, v1)", "n, m, 4", "ReduceSum"),
        ("a = Slice(x, v1, end, v1) y = Slice(a, v0, v2, v2)", "n, m, 4", "Slice"),
        ("a = Cast<to=11>(x) y = Cast<to=10>(a)", "n, m, 4", "Cast"),
        ("a = Cast<to=10>(x) y = Cast<to=1>(a)", "n, m, 4", "Cast Cast"),
        ("a = Pad(x, pads) c = Conv(a, k) d = Mul(c, two) y = Sub(d, column)", "n, 4, m", "Conv"),
        ("c = Conv(x, k) y = Mul(c, b)", "n, 4, 5", "Conv Mul"),
        ("c = Conv(x, k) d = Mul(c, two) y = Add(c, d)", "n, 4, m", "Conv Mul Add"),
        ("a = MatMul(x, w) y = Add(b, a)", "n, 4", "Gemm"),
        ("a = MatMul(x, w) y = Add(b, a)", "n, m, 4", "MatMul Add"),
        (
            f"s = Shape<start=2>(x) e = Equal(s, v4) y = If(e) <{BRANCHES.replace('#', 'x')}>",
            "n, m, 4",
            "Neg",
        ),
    ],
)
def test_the_nodes_that_are_left(nodes, shape, left):
    assert [node.op for node in optimized(graph_with(nodes, shape)).all_nodes()] == left.split()


def test_an_empty_batch_still_runs():
    graph = graph_with(
        "s = Shape<end=1>(x) a = Flatten(x) f = Shape(a) y = Reshape<allowzero=1>(x, f)"
    )
    assert run(optimized(graph), 0, 3, 4)[0].shape == (0, 12)


def test_a_declared_size_of_an_inner_value_is_not_believed():
    graph = graph_with("a = Squeeze(x) y = Shape(a)", outputs="y, float[7] a")
    assert run(optimized(graph), 2, 1, 4)[0].tolist() == [2, 4]


def test_equal_weights_are_stored_once():
    twins = f"float[9, 4] p = {{{numbers(9, 4)}}}, float[9, 4] q = {{{numbers(9, 4)}}}"
    graph = graph_of(f"g (float[9, 4] x) => (y) <{twins}> {{ a = Mul(x, p) y = Add(a, q) }}")
    (weight,) = optimized(graph).constants.values()
    np.testing.assert_array_equal(weight, graph.constants["q"])
