from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun.formats import read_program
from graphrun.inference import inferred
from graphrun.ir import TensorType
from graphrun.ops.registry import Trait, registered_ops
from tests.export.support import graph_of
from tests.ops.table import case_strategy, drawers, versions

HEAD = """g (float[batch, length, 8] x, bool flag, int64[2] free) => (y)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2, -1}, int64 k = {1}>"""
LOOP = "y = Loop(k, flag, x) <body = b (i, go, now) => (on, next) { on = Identity(go) next = "


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (
            "s = Shape(x) f = Slice(s, zero, two) t = Concat<axis=0>(f, heads) y = Reshape(x, t)",
            "float32[batch, length, 2, 4]",
        ),
        ("s = Shape(x) n = Gather(s, k) z = Sub(k, k) y = Range(z, n, k)", "int64[length]"),
        ("s = Shape<end=2>(x) y = Expand(flag, s)", "bool[batch, length]"),
        ("y = Reshape(x, free)", "float32[?, ?]"),
        ("y = ReduceSum<keepdims=0>(x, free)", "float32[?]"),
        ("y = libnd4j.mergemaxindex(x, x)", "int32[batch, length, 8]"),
        ("y = bigdl.Sum(x, two)", "float32[batch, 8]"),
        (
            "y = bigdl.SplitAndSelect<dimension=3, index=1, numSplit=4>(x)",
            "float32[batch, length, 2]",
        ),
        ("a = mylab.Unknown(x) y = IsNaN(a)", "bool[...]"),
        (LOOP + "Neg(now) }>", "float32[batch, length, 8]"),
        (LOOP + "Concat<axis=2>(now, x) }>", "float32[batch, length, ?]"),
        (LOOP + "Unsqueeze(now, zero) }>", "float32[...]"),
        (
            "y = If(flag) <then_branch = t () => (a) { a = Neg(x) },"
            "else_branch = e () => (b) { b = ReduceSum(x, two) }>",
            "float32[batch, length, ?]",
        ),
    ],
)
def test_the_type_of_the_output(nodes, expected):
    assert str(inferred(graph_of(f"{HEAD} {{ {nodes} }}")).types["y"]) == expected


def test_a_default_that_a_caller_may_override_is_no_constant():
    graph = graph_of("g (float[6] x, int64[2] s = {2, 3}) => (y) { y = Reshape(x, s) }")
    assert str(inferred(graph).types["y"]) == "float32[?, ?]"


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_window_that_would_start_in_the_padding_does_not_count(op):
    attributes = "kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1"
    graph = graph_of(f"g (float[n, 3, 2] x) => (y) {{ y = {op}<{attributes}>(x) }}")
    assert graph.nodes[0].opset < 22
    assert str(inferred(graph).types["y"]) == "float32[n, 3, 1]"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Concat<axis=2>(x, x, row)", "n, 3, 2 * h + 1, w"),
        ("y = Flatten<axis=2>(x)", "3 * n, h * w"),
        ("y = Reshape(x, rows)", "n, 3 * h * w"),
        (
            "y = MaxPool<kernel_shape=[3, 3], strides=[2, 1], pads=[1, 0, 1, 0]>(x)",
            "n, 3, (h + 1) // 2, w - 2",
        ),
        ("y = Resize(x, , twice)", "n, 3, 2 * h, w // 2"),
        ("y = Slice(x, one, end, two)", "n, 3, max(h - min(1, h), 0), w"),
        ("s = Shape<start=3>(x) p = Slice(table, zero, s) y = Add(x, p)", "n, 3, h, w"),
        ("s = Shape<start=3>(x) m = Add(s, one) y = ConstantOfShape(m)", "w + 1"),
        ("t = Transpose<perm=[0, 1, 3, 2]>(x) y = Add(x, t)", "n, 3, ?, ?"),
    ],
)
def test_sizes_are_formulas(nodes, expected):
    head = f"""g (float[n, 3, h, w] x, float[n, 3, 1, w] row, float[512] table) => (y)
        <int64[2] rows = {{0, -1}}, float[4] twice = {{1, 1, 2, 0.5}}, int64[1] zero = {{0}},
         int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{{2**63 - 1}}}>"""
    assert str(inferred(graph_of(f"{head} {{ {nodes} }}")).types["y"]) == f"float32[{expected}]"


def test_a_formula_stays_short():
    nodes = " ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(60))
    text = f"g (float[n] x) => (y) {{ s0 = Shape(x) {nodes} y = ConstantOfShape(s60) }}"
    assert str(inferred(graph_of(text)).types["y"]) == "float32[?]"


OPS = {"com.microsoft.GroupQueryAttention", "Add", "Where"} | {
    name
    for name, definitions in registered_ops().items()
    if any(op.output_shape or Trait.KEEPS_SHAPE in op.traits for op in definitions.values())
}


@pytest.mark.parametrize("op", sorted(OPS & {*drawers()}))
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_formulas_give_the_sizes_of_a_run(op, data):
    """Some of the inputs' sizes become names, such as n5 for 5."""
    case = data.draw(case_strategy(op, data.draw(st.sampled_from(versions(op)))))
    graph, named = (
        read_program(case.model()).graph,
        data.draw(st.sets(st.integers(1, 9), min_size=5)),
    )
    types = {
        name: TensorType(x.dtype, tuple(f"n{size}" if size in named else size for size in x.shape))
        for name, x in case.feeds.items()
        if isinstance(x, np.ndarray)
    }
    found = inferred(replace(graph, types=types)).types
    for name, value in zip(graph.outputs, case.run("numpy"), strict=True):
        kind = found.get(name)
        if isinstance(kind, TensorType) and kind.shape is not None:
            sizes = [eval(str(dim), {f"n{size}": size for size in named}) for dim in kind.shape]
            pairs = zip(sizes, value.shape, strict=True)
            assert all(a in (None, b) for a, b in pairs), kind
