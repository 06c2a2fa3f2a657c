"""Winograd's method, and where it must not be used."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrun import Model
from graphrun.ir import Graph, Program
from graphrun.model import profile
from tests.compiler.support import check, node, noise, rngs, threads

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
    assert "winograd_conv" in check([node("Conv", "x w")], {"x": x}, {"w": WEIGHTS})


def leaks(after, weights=WEIGHTS, exact=False):
    """Whether a window that sees only zeros gives anything else, in `z` and ahead of `after`."""
    constants = {"w": weights, "k": np.array(0.5, np.float32)}
    graph = Graph((node("Conv", "x w", "z"), *after), ("x",), ("z", "y"), constants)
    model = Model(Program(graph, {"": 21}), engine="compiled", exact=exact)
    x = noise(rng, 1, 64, 24, 24)
    x[..., 6:15, 6:15] = 0
    has_leaked = model.run({"x": x})["z"][..., 6:13, 6:13].any()
    assert has_leaked == ("winograd_conv" in [each.runner for each in profile(model, {"x": x})])
    return has_leaked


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
def test_nothing_leaks_ahead_of_a_comparison_a_rounding_or_a_division(last):
    assert not leaks([node("Relu", "z", "a"), node("Transpose", "a", "r"), last])


def test_nothing_leaks_with_exact_or_with_whole_weights():
    after, counting = [node("Div", "z k")], WEIGHTS.copy()
    counting[7] = 1
    assert leaks(after)
    assert not leaks(after, exact=True)
    assert not leaks(after, counting)
