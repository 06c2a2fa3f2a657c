import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun.model import profile
from tests.compiler.support import (
    assert_close,
    check,
    models,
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
    [(1, 3, 16), (1, 1, 5), (1, 12, 24), (2, 9, 3), (19, 1, 1), (3, 1, 2), (3, 4, 16), (1, 6, 2)]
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
    pool = node(op, "x", ceil_mode=int(ceil_mode), **attributes)
    assert "numpy" not in check([pool], {"x": x}, threads=threads)


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("space", "stride"), [((21, 1), 1), ((21, 1), 2), ((1, 1), 1), ((9, 1, 1), 2)]
)
def test_a_sequence_may_be_an_image_of_width_one(op, space, stride):
    rng, ones = np.random.default_rng(0), [1] * (len(space) - 1)
    pads = [2, *[0] * len(ones)] * 2
    window = {"kernel_shape": [5, *ones], "strides": [stride] * len(space), "pads": pads}
    weights = {"w": noise(rng, 19, 1, 5, *ones)} if op == "Conv" else {}
    layer = node(op, " ".join(["x", *weights]), **window, **({"group": 19} if weights else {}))
    assert {"depthwise_conv", "pool"} & set(
        check([layer], {"x": noise(rng, 2, 19, *space)}, weights)
    )


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("side", "stride", "pad"), [(9, 1, 4), (40, 3, 20), (2000, 2000, 0)])
def test_a_wide_pool_goes_one_axis_at_a_time(op, side, stride, pad):
    window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    x = noise(np.random.default_rng(0), 2, 9, 12, 19)
    assert not {"numpy", "pool"} & set(check([node(op, "x", ceil_mode=1, **window)], {"x": x}))


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 5, 1), (1, 2, 3), (9, 1, 2)])
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_few_output_channels_fill_vectors_with_pixels(groups, inputs, outputs, strides):
    rng = np.random.default_rng(0)
    conv = node("Conv", "x w", group=groups, strides=strides, pads=[1, 0, 2, 3], dilations=[2, 1])
    weights = {"w": noise(rng, groups * outputs, inputs, 3, 4)}
    compiled, reference = models([conv], ["x"], weights, threads=3)
    for space in ((40, 61), (21, 30), (2, 1), (9, 2500)):
        feeds = {"x": with_specials(rng, noise(rng, 2, groups * inputs, *space))}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert "conv_planes" in [timing.runner for timing in profile(compiled, feeds)]


@pytest.mark.parametrize("outputs", [1, 9])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_conv_transpose_multiplies_no_padding_by_its_weights(outputs, is_constant, special):
    rng = np.random.default_rng(0)
    x, w = noise(rng, 1, 3, 6), noise(rng, 3, outputs, 5)
    w[1, 0, 4] = special
    check([node("ConvTranspose", "x w", strides=[2])], *split_weights(is_constant, {"x": x}, w=w))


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
