"""A shortcut for a node on weights gives what its op gives, and leaves the op its refusals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.compiler.program.shortcuts import by_shortcut
from graphrun.ops import BoundOp
from tests.compiler.support import node, noise, rngs, with_specials

bytes_ = st.sampled_from(["i1", "u1"])


def assert_agrees(one, *inputs):
    with np.errstate(all="ignore"):
        actual = by_shortcut(one, inputs)
        try:
            (expected,) = BoundOp(one)(inputs)
        except GraphrunError:
            assert actual is None
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@settings(max_examples=60)
@given(rngs, bytes_, bytes_, st.sampled_from([(), (3,), (5,)]), st.integers(-3, 2))
def test_quantizing_and_dequantizing(rng, dtype, zero_dtype, shape, axis):
    scale, zero = noise(rng, *shape) / 50, rng.integers(0, 256, shape).astype(zero_dtype)
    parameters = np.asarray(scale), np.asarray(zero)
    x = with_specials(rng, noise(rng, 3, 5))
    assert_agrees(node("QuantizeLinear", "x s z", axis=axis), x, *parameters)
    levels = rng.integers(0, 256, (3, 5)).astype(dtype)
    assert_agrees(node("DequantizeLinear", "x s z", axis=axis), levels, *parameters)


@pytest.mark.parametrize("last", [2, 3])
def test_gather_and_cast(last):
    table = noise(np.random.default_rng(0), 3, 4).astype("f2")
    assert_agrees(node("Gather", "x i"), table, np.array([[0, last]]))
    assert_agrees(node("Cast", "x", to=1), table)
