"""Graphs of QuantizeLinear and DequantizeLinear, in which bytes pass from kernel to kernel."""

import numpy as np
import pytest

from tests.compiler.support import check, node, noise

pytestmark = pytest.mark.usefixtures("guard_pages")
rng = np.random.default_rng(0)
# With powers of two, floats are as exact as integers.
CONSTANTS = {
    "s": np.float32(1 / 16),
    "t": np.float32(1 / 256),
    "z": np.int8(-7),
    **{f"{name}.levels": rng.integers(-127, 128, (16, 16, 1, 1), np.int8) for name in "by"},
    "first": np.array([0]),
}
FEEDS = {"x": np.ascontiguousarray(3 * noise(rng, 1, 16, 5, 7))}


def rounded(source, target):
    return [
        node("QuantizeLinear", f"{source} s z", f"{target}.q"),
        node("DequantizeLinear", f"{target}.q s z", target),
    ]


def layer(source, target):
    return [
        node("DequantizeLinear", f"{target}.levels t", f"{target}.w"),
        node("Conv", f"{source} {target}.w", f"{target}.sum"),
        *rounded(f"{target}.sum", target),
    ]


def ran(nodes, outputs="y", **constants):
    return check(nodes, FEEDS, CONSTANTS | constants, outputs, tolerance=0)


def between_products(runners):
    first, last = (at for at, name in enumerate(runners) if name == "matmul")
    return runners[first + 1 : last]


@pytest.mark.parametrize(("outputs", "passes"), [("y", []), ("y b.q", ["elementwise"])])
def test_int8_is_converted_only_if_something_else_reads_it(outputs, passes):
    nodes = [*rounded("x", "a"), *layer("a", "b"), *layer("b", "y")]
    assert between_products(ran(nodes, outputs)) == passes


def test_int8_stays_unsigned_through_views():
    *first, _ = layer("a", "b")
    moved = [
        node("Unsqueeze", "b.q first", "u"),
        node("Squeeze", "u first", "c.q"),
        node("DequantizeLinear", "c.q s z", "c"),
    ]
    assert between_products(ran([*rounded("x", "a"), *first, *moved, *layer("c", "y")])) == []


def test_bytes_are_pooled_as_they_are():
    pool = [node("MaxPool", "b", "p", kernel_shape=[3, 3], pads=[1] * 4), *rounded("p", "c")]
    nodes = [*rounded("x", "a"), *layer("a", "b"), *pool, *layer("c", "y")]
    assert between_products(ran(nodes)) == ["pool"]


@pytest.mark.parametrize(("scale", "dilation", "pad"), [(-1 / 16, 1, 1), (1, 8, 1), (1, 1, 2)])
def test_a_pool_that_differs_on_bytes_takes_floats(scale, dilation, pad):
    geometry = {"dilations": [1, dilation], "pads": [0, pad, 0, 1]}
    pool = node("MaxPool", "a", kernel_shape=[2, 2], **geometry)
    ran([*rounded("x", "a"), pool], s=np.float32(scale))


def test_split_and_concat_move_bytes():
    nodes = [
        *rounded("x", "a"),
        node("Split", "a", "left right", axis=1, num_outputs=2),
        node("Neg", "left", "negative"),
        node("Concat", "right negative", "joined", axis=1),
        *rounded("joined", "y"),
    ]
    assert "numpy" not in ran(nodes)


@pytest.mark.parametrize("axis", [0, -2])
def test_weights_that_the_graph_quantizes_and_transposes_are_multiplied_as_integers(axis):
    nodes = [
        node("Transpose", "x", "pixels", perm=[0, 2, 3, 1]),
        *rounded("pixels", "a"),
        node("QuantizeLinear", "big scales zeros", "q", axis=axis),
        node("DequantizeLinear", "q scales zeros", "d", axis=axis),
        node("Transpose", "d", "matrix", perm=[1, 0]),
        node("MatMul", "a matrix"),
    ]
    scales = 2.0 ** rng.integers(-7, -4, 80).astype("f4")
    big = noise(rng, 80, 16)
    big[:3, 0] = np.nan, np.inf, -np.inf
    runners = ran(nodes, big=big, scales=scales, zeros=rng.integers(-3, 3, 80, "i1"))
    assert runners[-1] == "matmul"
