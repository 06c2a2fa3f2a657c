"""Reductions, normalizations and copies, on inputs in any layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError
from tests.compiler.support import (
    check,
    models,
    node,
    noise,
    rngs,
    sizes,
    small,
    threads,
    with_specials,
)

pytestmark = pytest.mark.usefixtures("each_cpu")

shapes = st.tuples(small, sizes, sizes) | st.sampled_from([(2, 0, 3), (1, 2, 9000), (1, 300, 9)])
orders = st.permutations([0, 1, 2])
axes = st.integers(-3, 2)


def check_transposed(rng, shape, order, nodes, constants=None, **options):
    """The nodes read `x`, which has `shape` and any order of axes in memory."""
    stored = with_specials(rng, noise(rng, *shape)).transpose(np.argsort(order))
    ran = check(
        [node("Transpose", "t", "x", perm=order), *nodes], {"t": stored}, constants, **options
    )
    assert "numpy" not in ran or 0 in shape


@given(
    rngs,
    shapes,
    orders,
    st.sets(st.integers(0, 2)),
    st.booleans(),
    threads,
    st.sampled_from(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"]),
)
def test_reductions(rng, shape, order, chosen, keep, threads, op):
    constants = {"axes": np.array(sorted(chosen), np.int64)}
    nodes = [node(op, "x axes", keepdims=int(keep))]
    check_transposed(rng, shape, order, nodes, constants, threads=threads, tolerance=1e-4)


@given(rngs, st.tuples(small, small, sizes), orders, axes)
def test_product(rng, shape, order, axis):
    nodes = [node("Tanh", "x", "small"), node("ReduceProd", "small axes")]
    check_transposed(rng, shape, order, nodes, {"axes": [axis]})


@given(rngs, shapes, orders, axes, st.sampled_from(["ArgMax", "ArgMin"]), st.booleans(), threads)
def test_places_of_extremes(rng, shape, order, axis, op, last, threads):
    find = node(op, "tied", axis=axis, select_last_index=int(last), keepdims=int(rng.integers(2)))
    if shape[axis]:
        check_transposed(rng, shape, order, [node("Round", "x", "tied"), find], threads=threads)


@given(rngs, shapes, orders, axes, st.booleans(), st.booleans(), threads)
def test_running_sums(rng, shape, order, axis, exclusive, reverse, threads):
    nodes = [node("CumSum", "x axis", exclusive=int(exclusive), reverse=int(reverse))]
    check_transposed(rng, shape, order, nodes, {"axis": axis}, threads=threads)


def coordinates(rng, outer, sizes):
    return np.stack([rng.integers(-size, size, outer) for size in sizes], -1)


@given(rngs, st.tuples(small, sizes, sizes), orders, st.integers(0, 2), st.integers(1, 3), small)
def test_gather_nd(rng, shape, order, batch, depth, count):
    indices = coordinates(rng, (*shape[:batch], count), shape[batch:][:depth])
    check_transposed(rng, shape, order, [node("GatherND", "x i", batch_dims=batch)], {"i": indices})


@given(rngs, st.tuples(small, sizes, sizes), orders, st.integers(1, 3), small)
def test_scatter_nd(rng, shape, order, depth, count):
    given = {"i": coordinates(rng, (2, count), shape[:depth])}
    given["u"] = noise(rng, 2, count, *shape[depth:])
    check_transposed(rng, shape, order, [node("ScatterND", "x i u")], given)


@pytest.mark.parametrize("index", [[0, 3], [2, -3], [-3, 0], [2**62, 0], [1, -(2**63)]])
@pytest.mark.parametrize("step", [node("GatherND", "x i"), node("ScatterND", "x i u")])
def test_each_coordinate_must_be_in_range(step, index):
    compiled, _ = models([step], ["x", "i"], {"u": np.float32([1])})
    with pytest.raises(GraphrunError, match="out of range"):
        compiled.run({"x": np.zeros((2, 3), np.float32), "i": np.array([index])})


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_half_a_power_is_no_square_root(exponent):
    x = np.float32([-np.inf, -1, -0.0, 4])
    powers = [np.inf, np.nan, 0, 2] if exponent > 0 else [0, np.nan, np.inf, 0.5]
    for model in models([node("Pow", "x e")], ["x"], {"e": np.float32(exponent)}):
        np.testing.assert_array_equal(model.run({"x": x})["y"], powers)


@given(
    rngs,
    shapes,
    orders,
    axes,
    st.sampled_from(["Softmax", "LogSoftmax"]),
    st.sampled_from([11, 13]),
    threads,
)
def test_softmax(rng, shape, order, axis, op, opset, threads):
    check_transposed(rng, shape, order, [node(op, "x", axis=axis, opset=opset)], threads=threads)


@given(rngs, shapes, orders, axes, st.booleans(), threads)
def test_layer_normalization(rng, shape, order, axis, centered, threads):
    op, inputs = ("LayerNormalization", "x s s") if centered else ("RMSNormalization", "x s")
    nodes, constants = [node(op, inputs, axis=axis, opset=23)], {"s": noise(rng, *shape[axis:])}
    check_transposed(rng, shape, order, nodes, constants, threads=threads, tolerance=2e-5)


@given(rngs, small, small, st.integers(3, 70), orders)
def test_group_normalization(rng, groups, each, length, order):
    nodes = [node("GroupNormalization", "x s s", num_groups=groups)]
    constants = {"s": noise(rng, groups * each)}
    check_transposed(rng, (2, groups * each, length), order, nodes, constants, tolerance=2e-5)


@given(rngs, shapes.filter(all), orders, axes, st.sampled_from([(), (1,), (2, 9)]), threads)
def test_gather(rng, shape, order, axis, picks, threads):
    constants = {"i": rng.integers(-shape[axis], shape[axis], picks)}
    check_transposed(
        rng, shape, order, [node("Gather", "x i", axis=axis)], constants, threads=threads
    )


@given(rngs, shapes, orders, st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad(rng, shape, order, mode):
    constants = {"pads": rng.integers(0, 3, 6) | [1, 0, 0, 0, 0, 0], "fill": np.float32(7)}
    mode = "constant" if 0 in shape else mode
    check_transposed(rng, shape, order, [node("Pad", "x pads fill", mode=mode)], constants)


@given(rngs, shapes, orders, axes)
def test_concat_and_tile(rng, shape, order, axis):
    nodes = [
        node("Neg", "x", "n"),
        node("Concat", "x n x", "c", axis=axis),
        node("Tile", "c times"),
    ]
    check_transposed(rng, shape, order, nodes, {"times": rng.integers(1, 3, 3)})


@given(
    rngs,
    st.tuples(small, sizes, sizes),
    orders,
    st.sampled_from(["nearest", "linear"]),
    st.lists(st.sampled_from([1.0, 2.0, 1.5, 3.0]), min_size=3, max_size=3),
)
def test_resize(rng, shape, order, mode, scales):
    nodes = [node("Resize", "x _ scales", mode=mode)]
    check_transposed(rng, shape, order, nodes, {"scales": np.float32(scales)})


@given(rngs, shapes.filter(all), orders, axes, small)
def test_gather_elements(rng, shape, order, axis, count):
    picks = [
        count if at == axis % 3 else rng.integers(1, size + 1) for at, size in enumerate(shape)
    ]
    constants = {"i": rng.integers(-shape[axis], shape[axis], picks)}
    check_transposed(rng, shape, order, [node("GatherElements", "x i", axis=axis)], constants)
