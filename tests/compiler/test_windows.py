import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.support import (
    check,
    node,
    noise,
    rngs,
    sizes,
    small,
    split_weights,
    threads,
    with_specials,
)

pytestmark = pytest.mark.usefixtures("each_cpu")


@st.composite
def windows(draw):
    """The spatial shape of an input, and the attributes of a window that fits it."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def each(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, dilations = each(1, 9 if rank == 1 else 3), each(1, 2)
    space = [
        (k - 1) * d + more
        for k, d, more in zip(kernel, dilations, each(1, 30 if rank == 1 else 11), strict=True)
    ]
    pads = [min(pad, k - 1) for pad, k in zip(each(0, 2, 2 * rank), kernel * 2, strict=True)]
    return space, {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": each(1, 3),
        "pads": pads,
    }


channels = st.sampled_from(
    [(1, 3, 16), (1, 1, 5), (1, 12, 24), (2, 9, 3), (19, 1, 1), (3, 1, 2), (3, 4, 16)]
)


@given(rngs, windows(), small, channels, st.booleans(), threads)
def test_conv(rng, window, batch, channels, is_constant, threads):
    (space, attributes), (groups, inputs, outputs) = window, channels
    x = with_specials(rng, noise(rng, batch, groups * inputs, *space))
    w, b = (
        noise(rng, groups * outputs, inputs, *attributes["kernel_shape"]),
        noise(rng, groups * outputs),
    )
    conv = node("Conv", "x w b", group=groups, **attributes)
    assert "numpy" not in check(
        [conv], *split_weights(is_constant, {"x": x}, w=w, b=b), threads=threads
    )


@given(rngs, windows(), small, channels, st.booleans(), st.booleans())
def test_conv_transpose(rng, window, batch, channels, is_constant, tiles):
    (space, attributes), (groups, inputs, outputs) = window, channels
    kernel = attributes["kernel_shape"]
    if tiles:
        attributes = {"strides": kernel}
    else:
        attributes["output_padding"] = [int(rng.integers(s)) for s in attributes["strides"]]
    x = with_specials(rng, noise(rng, batch, groups * inputs, *space))
    w, b = noise(rng, groups * inputs, outputs, *kernel), noise(rng, groups * outputs)
    conv = node("ConvTranspose", "x w b", group=groups, **attributes)
    assert "numpy" not in check([conv], *split_weights(is_constant, {"x": x}, w=w, b=b))


@given(rngs, windows(), sizes, st.sampled_from(["MaxPool", "AveragePool"]), st.booleans(), threads)
def test_pooling(rng, window, channels, op, ceil_mode, threads):
    space, attributes = window
    if op == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    x = with_specials(rng, noise(rng, 2, channels, *space))
    assert "pool" in check(
        [node(op, "x", ceil_mode=int(ceil_mode), **attributes)], {"x": x}, threads=threads
    )


@given(
    rngs,
    st.integers(1, 2),
    st.integers(7, 30),
    st.integers(7, 30),
    st.sampled_from([(64, 64), (99, 70)]),
    threads,
)
def test_winograd_with_a_residual(rng, batch, height, width, channels, threads):
    inputs, outputs = channels
    feeds = {
        "x": noise(rng, batch, inputs, height, width),
        "r": noise(rng, batch, outputs, height, width),
    }
    nodes = [node("Conv", "x w", "z", pads=[1, 1, 1, 1]), node("Add", "z r")]
    ran = check(
        nodes, feeds, {"w": noise(rng, outputs, inputs, 3, 3)}, threads=threads, tolerance=1e-5
    )
    assert "winograd_conv" in ran or min(height, width) < 12


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_winograd_does_not_spread_a_value_that_is_not_finite(special):
    rng = np.random.default_rng(0)
    x = noise(rng, 1, 64, 20, 20)
    x[0, 3, 5, 6] = special
    assert "winograd_conv" in check(
        [node("Conv", "x w")], {"x": x}, {"w": noise(rng, 64, 64, 3, 3)}
    )


def test_channels_stay_adjacent_from_layer_to_layer():
    rng = np.random.default_rng(0)
    nodes = [
        node("Conv", "x w", "a", strides=[2, 2]),
        node("BatchNormalization", "a v v v v", "b"),
        node("HardSwish", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2]),
        node("Conv", "d depthwise", "e", group=16),
        node("GlobalAveragePool", "e"),
    ]
    constants = {"w": noise(rng, 16, 9, 3, 3), "v": noise(rng, 16) ** 2 + 1}
    constants["depthwise"] = noise(rng, 16, 1, 3, 3)
    ran = check(nodes, {"x": noise(rng, 1, 9, 15, 15)}, constants)
    assert ran == ["elementwise", "conv", "pool", "depthwise_conv", "reduce_rows", "reduce_rows"]
