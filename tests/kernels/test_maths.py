import mpmath
import numpy as np
import pytest
from scipy import special

from tests.compiler.support import check, models, node

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(0, x),
}
EDGES = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1]


def on_kernels(op, **feeds):
    nodes = [node(op, " ".join(feeds))]
    assert "numpy" not in check(nodes, {name: np.ones(2, x.dtype) for name, x in feeds.items()})
    return models(nodes, feeds)[0].run(feeds)["y"]


def assert_within_units(actual, exact, units, floor=0):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
    finite, zero = np.isfinite(rounded), (rounded == 0) & (actual == 0)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]))
    unit = np.spacing(np.abs(rounded[finite]))
    error = np.maximum(np.abs(actual[finite] - exact[finite]) - floor, 0) / unit
    assert error.max() <= units


@pytest.mark.parametrize("op", EXACT)
def test_float32_is_within_three_units_in_the_last_place(op):
    every_kind = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
    edges = np.float32([*EDGES, 88.72, 88.73, -103.9, 1e-45])
    x = np.concatenate([every_kind, edges, np.linspace(-12, 12, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x.astype(np.float64))
    # Sigmoid gives 0 for results this small, to keep subnormal numbers out of later products.
    assert_within_units(on_kernels(op, x=x), exact, 3, 2e-37 if op == "Sigmoid" else 0)


@pytest.mark.parametrize("op", EXACT)
def test_float64_is_within_three_units_of_the_systems_library(op):
    rng = np.random.default_rng(0)
    every_kind = rng.integers(2**64, size=50_000, dtype=np.uint64).view(np.float64)
    edges = [*EDGES, 709.78, 709.79, -745.1, -745.2, 5e-324]
    turns = np.pi / 2 * rng.integers(2**21, size=10_000)
    spread = [rng.uniform(-size, size, 50_000) for size in (1, 7, 800)]
    x = np.concatenate([every_kind, edges, turns, *spread])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x)
    assert_within_units(on_kernels(op, x=x), exact, 3, 3e-307 if op == "Sigmoid" else 0)


def test_the_float64_that_is_nearest_to_a_multiple_of_a_quarter_turn_keeps_its_digits():
    x = 6381956970095103 * 2.0**797
    assert_within_units(on_kernels("Cos", x=np.array([x])), np.array([float(mpmath.cos(x))]), 3)
