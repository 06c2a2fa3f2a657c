"""Winograd's method, and where it must not be used."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import Limits, Model
from graphrun.ir import Graph, Program
from graphrun.model import profile
from tests.compiler.support import assert_close, check, models, node, noise, rngs, threads

rng = np.random.default_rng(0)
WEIGHTS = noise(rng, 64, 64, 3, 3)


@pytest.mark.usefixtures("each_cpu")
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


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_winograd_does_not_spread_a_value_that_is_not_finite(special):
    x = noise(rng, 1, 64, 20, 20)
    x[0, 3, 5, 6] = special
    weights = WEIGHTS.copy()
    weights[:9, 3, 1, 1], weights[9, 3, 1, 1] = 0, 1e-30
    ran = check([node("Conv", "x w")], {"x": x}, {"w": weights}, tolerance=1e-5)
    assert "winograd_conv" in ran and "numpy" not in ran


@pytest.mark.usefixtures("each_cpu")
@given(
    rngs,
    st.sampled_from([(64, 13), (32, 26), (128, 6)]),
    st.sampled_from([1e20, 9.97e36, -3e37, 1e9, -99999]),
    st.sampled_from([1, 1e-12, 0]),
    st.sampled_from([slice(None), slice(3, 4)]),
)
def test_a_fill_value_changes_only_its_own_windows(rng, size, fill, scale, filled_channels):
    channels, side = size
    weights = rng.standard_normal((channels + 3, channels, 3, 3), np.float32) / channels**0.5
    compiled, reference = models([node("Conv", "x w", pads=[1, 1, 1, 1])], ["x"], {"w": weights})
    feeds = {"x": noise(rng, 2, channels, side, side + 1) * np.float32(scale)}
    clean = reference.run(feeds)["y"]
    y, x = rng.integers(side, size=2)
    feeds["x"][1, filled_channels, y, x] = fill * (scale or 1)
    actual, expected = compiled.run(feeds)["y"], reference.run(feeds)["y"]
    assert_close(actual, expected, 1e-5)
    for result in (actual, clean):
        result[1, :, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = 0
    np.testing.assert_allclose(actual, clean, rtol=0, atol=1e-4 * scale)
    ran = [each.runner for each in profile(compiled, feeds)]
    assert "winograd_conv" in ran and "numpy" not in ran


def test_its_scratch_space_is_given_back_before_the_next_kernel():
    nodes = [node("Conv", "x w", "z"), node("Expand", "z shape", "e"), node("Neg", "e")]
    constants = {"w": noise(rng, 256, 256, 3, 3) / 48, "shape": np.array([64, 1, 1, 1])}
    feeds, graph = {"x": noise(rng, 1, 256, 26, 26)}, Graph(tuple(nodes), ("x",), ("y",), constants)
    # The output takes 36 MB, and the scratch space of eight threads over 10.
    limits = Limits(max_memory=44 << 20)
    model = Model(Program(graph, {"": 21}), engine="compiled", threads=8, limits=limits)
    assert "winograd_conv" in [each.runner for each in profile(model, feeds)]
    assert_close(model.run(feeds)["y"], models(nodes, ["x"], constants)[1].run(feeds)["y"], 1e-4)


def uses_winograd(after, weights=WEIGHTS, exact=False):
    constants = {"w": weights, "k": np.array(0.5, np.float32)}
    graph = Graph((node("Conv", "x w", "z"), *after), ("x",), ("z", "y"), constants)
    model = Model(Program(graph, {"": 21}), engine="compiled", exact=exact)
    timings = profile(model, {"x": noise(rng, 1, 64, 24, 24)})
    return "winograd_conv" in [each.runner for each in timings]


@pytest.mark.parametrize(
    "last",
    [
        node("Greater", "r k"),
        node("Floor", "r"),
        node("Sign", "r"),
        node("Cast", "r", to=9),
        node("Div", "k r"),
        node("Log", "r"),
        node("NonZero", "r"),
    ],
    ids=lambda last: last.op,
)
def test_it_is_not_used_ahead_of_a_comparison_a_rounding_or_a_division(last):
    assert not uses_winograd([node("Relu", "z", "a"), node("Transpose", "a", "r"), last])


def test_it_is_not_used_with_exact_or_with_whole_weights():
    after, counting = [node("Div", "z k")], WEIGHTS.copy()
    counting[7] = 1
    assert uses_winograd(after)
    assert not uses_winograd(after, exact=True)
    assert not uses_winograd(after, counting)
