"""The pools that `test_windows.py` leaves out, and their transposes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.ops.windows import sliding_window
from tests.compiler.general import count_general_blocks
from tests.compiler.support import check, models, node, noise, rngs, sizes, small, with_specials
from tests.compiler.test_windows import windows

pytestmark = pytest.mark.usefixtures("each_cpu")
few = settings(max_examples=7)


@few
@given(rngs, windows(), sizes, st.integers(0, 1), st.integers(0, 1))
def test_max_pool_gives_the_first_index_of_each_maximum(rng, window, channels, order, ceil_mode):
    space, attributes = window
    x = with_specials(rng, noise(rng, 2, channels, *space).round())
    pool = node("MaxPool", "x", "y at", storage_order=order, ceil_mode=ceil_mode, **attributes)
    assert "numpy" not in check([pool], {"x": x}, outputs="y at")


@few
@given(rngs, windows(), sizes, st.sampled_from(["MaxPool", "AveragePool"]), st.integers(0, 2))
def test_pools_of_float64(rng, window, channels, op, batch):
    space, attributes = window
    x = with_specials(rng, rng.standard_normal((batch, channels, *space)))
    assert "numpy" not in check([node(op, "x", **attributes)], {"x": x}, tolerance=1e-15)


@pytest.mark.parametrize("opset", [18, 19])
@pytest.mark.parametrize("include", [0, 1])
@pytest.mark.parametrize("pad", [0, 1])
def test_an_average_over_a_kernel_that_overhangs(opset, include, pad):
    window = {"kernel_shape": [12], "strides": [4], "pads": [pad, 0], "count_include_pad": include}
    x = noise(np.random.default_rng(0), 2, 9, 9)
    assert "numpy" not in check([node("AveragePool", "x", opset=opset, **window)], {"x": x})


@few
@given(rngs, windows(), sizes, st.sampled_from([1, 2, 3]))
def test_lp_pools(rng, window, channels, p):
    space, attributes = window
    nodes = [node("LpPool", "x", p=p, **attributes), node("GlobalLpPool", "x", "z", p=p)]
    x = with_specials(rng, noise(rng, 2, channels, *space))
    assert "numpy" not in check(nodes, {"x": x}, outputs="y z")


@few
@given(rngs, sizes, sizes, st.sampled_from([1, 2, 5, 99]), st.sampled_from([0.75, 0.6]))
def test_lrn(rng, channels, width, size, beta):
    x = with_specials(rng, noise(rng, 2, channels, 3, width))
    assert "numpy" not in check([node("LRN", "x", size=size, alpha=0.5, beta=beta)], {"x": x})


@few
@given(rngs, windows(), small, st.integers(0, 2))
def test_col2im(rng, window, channels, batch):
    space, attributes = window
    block = attributes.pop("kernel_shape")
    found = sliding_window(
        tuple(space), tuple(block), **{k: tuple(v) for k, v in attributes.items()}
    )
    x = with_specials(rng, noise(rng, batch, channels * found.taps, np.prod(found.output)))
    fold = node("Col2Im", "x image block", **attributes)
    assert "numpy" not in check([fold], {"x": x}, {"image": space, "block": block})


def test_col2im_overlaps_frames_of_a_signal():
    x, fold = (
        noise(np.random.default_rng(0), 2, 2 * 33, 9),
        node("Col2Im", "x image block", strides=[8], pads=[3, 2]),
    )
    assert "numpy" not in check([fold], {"x": x}, {"image": [92], "block": [33]})


@few
@given(
    rngs,
    windows(),
    st.sampled_from([30, 2100]),
    st.sampled_from(["MaxPool", "AveragePool"]),
    st.integers(0, 1),
)
def test_planes_are_pooled_as_they_lie(rng, window, more, op, ceil_mode):
    (*lines, width), attributes = window
    x = with_specials(rng, noise(rng, 2, 3, *lines, width + more))
    assert "pool_lines" in check([node(op, "x", ceil_mode=ceil_mode, **attributes)], {"x": x})


@pytest.mark.parametrize(
    "layer",
    [
        node("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2]),
        node("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1]),
        node("LRN", "x", size=5),
    ],
)
def test_one_block_serves_all_sizes(layer):
    rng = np.random.default_rng(0)
    shapes = [(2, 9, 12, 13), (1, 1, 2, 2), (0, 9, 5, 5), (2, 0, 5, 5), (3, 3, 0, 3)]
    assert count_general_blocks([layer], [{"x": noise(rng, *shape)} for shape in shapes]) == 1


def test_max_unpool_lets_the_later_value_win_and_names_a_bad_index():
    rng, unpool = np.random.default_rng(0), node("MaxUnpool", "x at", kernel_shape=[2], strides=[2])
    feeds = {"x": noise(rng, 2, 3, 9), "at": rng.integers(0, 108, (2, 3, 9))}
    assert "numpy" not in check([unpool], feeds)
    feeds["at"][1, 1, 1] = 108
    for model in models([unpool], feeds):
        with pytest.raises(GraphrunError, match=r"holds 108, outside the range \[0, 108\)"):
            model.run(feeds)
