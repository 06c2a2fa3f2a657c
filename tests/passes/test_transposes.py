"""Cancelling transposes changes no result, and leaves few."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun.inference import Scope
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, TensorType, sorted_graph
from graphrun.ir.builder import Builder
from graphrun.ir.names import Names
from graphrun.passes.simplify import simplified
from graphrun.passes.transposes import without_transposes

FLOAT = np.dtype(np.float32)
RNG = np.random.default_rng(0)


def numbers(*shape):
    return RNG.standard_normal(shape).astype(FLOAT)


def cancelled(build, shape, free=()):
    """The rewritten graph, once it has given the same results as the original."""
    declared = tuple(f"n{axis}" if axis in free else size for axis, size in enumerate(shape))
    types = {"x": TensorType(FLOAT, declared)}
    b = Builder(Scope().nested({"x": TensorType(FLOAT, tuple(shape))}), Names(types))
    outputs = tuple(dict.fromkeys(value.name for value in build(b, b.var("x"))))
    before = simplified(Graph(tuple(b.nodes), ("x",), outputs, types=types))
    after = sorted_graph(without_transposes(before))
    feeds = {"x": numbers(*shape)}
    # An inner value that keeps its name keeps its numbers.
    kept = (*outputs, *(before.producers.keys() & after.producers.keys() - {*outputs}))
    results = (Interpreter(replace(graph, outputs=kept)).run(feeds) for graph in (after, before))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
    assert transposes(after) <= transposes(before)
    return after


def transposes(graph):
    return sum(node.op == "Transpose" for node in graph.all_nodes())


def quantized_weight(b, shape, axis):
    codes = RNG.integers(-9, 9, shape, np.int8)
    return b.DequantizeLinear(codes, np.abs(numbers(shape[axis])), axis=axis)


def step(draw, b, x, earlier):
    """One more op on `x`, whose sizes are fixed."""
    rank, shape = x.rank, x.shape
    axis, keep = draw(st.integers(-rank, rank - 1)), draw(st.booleans()) or rank == 1
    tail = [draw(st.sampled_from([size, size, 1])) for size in shape[axis:]]
    fitting = [y for y in earlier if y.shape == shape[rank - y.rank :]]
    counts = st.lists(st.integers(1, 2), min_size=rank, max_size=rank)
    scales = np.linspace(1 / 64, 1 / 8, shape[axis], dtype=FLOAT)
    steps = [
        lambda: b.Tanh(x),
        lambda: x * numbers(*tail),
        lambda: x + quantized_weight(b, tail, -1),
        lambda: x - draw(st.sampled_from(fitting)),
        lambda: b.Concat(
            x, draw(st.sampled_from([y for y in fitting if y.rank == rank])), axis=axis
        ),
        lambda: b.Split(b.Concat(x, -x, axis=axis), axis=axis, num_outputs=2, outputs=2)[1],
        lambda: b.Softmax(x, axis=axis),
        lambda: b.ReduceMax(x, [axis], keepdims=keep),
        lambda: b.ReduceMin(x, axes=[axis], keepdims=keep, opset=13),
        lambda: b.ArgMax(x, axis=axis, keepdims=keep).astype(FLOAT),
        lambda: b.Pad(x, [n - 1 for n in draw(counts) + draw(counts)], mode="edge"),
        lambda: b.Pad(x, [1, 0], 0.5, [axis]),
        lambda: b.Slice(x, [-1], [-9], [axis], [-2]),
        lambda: b.Slice(x, np.int32([0]), np.int32([1])),
        lambda: b.Tile(x, draw(counts)),
        lambda: b.Gather(x, [0, -1] if keep else 0, axis=axis),
        lambda: b.Unsqueeze(x, [axis]),
        lambda: b.Squeeze(b.Unsqueeze(x, [axis, rank + 1] if axis >= 0 else [0]), [max(axis, 0)]),
        lambda: b.DequantizeLinear(
            b.QuantizeLinear(b.Sign(x), scales, axis=axis), scales, axis=axis
        ),
        lambda: b.Shape(x, start=axis).astype(FLOAT),
        lambda: b.CumSum(x, axis),
        lambda: b.Flatten(x) @ quantized_weight(b, (np.prod(shape[1:], dtype=int), 2), int(keep)),
        lambda: b.If(
            b.ReduceSum(x, keepdims=0) > 1e9,
            then_branch=b.subgraph(lambda: x),
            else_branch=b.subgraph(lambda: b.Transpose(-b.Transpose(x))),
        ),
    ]
    return draw(st.sampled_from(steps))()


@settings(max_examples=max(200, settings().max_examples))
@given(st.data(), st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_any_graph_keeps_its_results(data, shape):
    draw = data.draw

    def build(b, x):
        values = [x]
        for _ in range(draw(st.integers(1, 5))):
            x = draw(st.sampled_from(values[-2:]))
            perm = draw(st.permutations(range(x.rank)))
            values.append(b.Transpose(x, perm=perm))
            for _ in range(draw(st.integers(1, 2))):
                values.append(step(draw, b, values[-1], values))
            if values[-1].rank == len(perm):
                values.append(b.Transpose(values[-1], perm=np.argsort(perm).tolist()))
            if np.prod(values[-1].shape) > 2000:
                break
        return values[-1], draw(st.sampled_from(values[1:]))

    cancelled(build, shape, free=draw(st.sets(st.integers(0, 3), max_size=2)))


def conv(b, x, channels):
    first = b.Transpose(x, perm=[0, 3, 1, 2])
    weights = b.Transpose(quantized_weight(b, (channels, 1, 1, x.shape[3]), 0), perm=[0, 3, 1, 2])
    return b.Transpose(b.Conv(first, weights) / 9, perm=[0, 2, 3, 1])


def residual(b, x):
    y = b.Relu(conv(b, b.Pad(x, [0, 1, 1, 0] * 2), 3) + numbers(3))
    y = b.Concat(conv(b, b.Slice(y, [1, 1], [-1, -1], [1, 2]), 3) + x, x, axis=-1)
    gate = b.Sigmoid(conv(b, b.Reshape(b.ReduceMean(y, [1, 2], keepdims=0), [-1, 1, 1, 6]), 6))
    return conv(b, y * gate, 2)


def one_dimensional(b, x):
    y = b.ReduceMax(x, [1], keepdims=0)
    for _ in range(3):
        y = b.Relu(b.Squeeze(b.Tanh(conv(b, b.Unsqueeze(y, [1]), 3)), [1]) + numbers(3))
    return b.ReduceMean(y, [1], keepdims=0)


def classifier(b, x):
    flat = b.Reshape(b.Relu(conv(b, x, 2)), [-1, 40])
    return b.Gemm(flat, numbers(7, 40), transB=1)


@pytest.mark.parametrize(
    ("network", "free", "left"),
    [(residual, (0, 1, 2), 2), (one_dimensional, (0, 2), 1), (classifier, (0,), 1)],
)
def test_a_convolutional_network_keeps_transposes_only_at_its_ends(network, free, left):
    assert transposes(cancelled(lambda b, x: [network(b, x)], (2, 4, 5, 3), free)) == left


def test_moving_an_axis_of_size_one_is_a_reshape():
    graph = cancelled(lambda b, x: [b.Transpose(x, perm=[0, 3, 1, 2])], (2, 4, 5, 1), free=(0,))
    assert [node.op for node in graph.nodes] == ["Reshape"]
