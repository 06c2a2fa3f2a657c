import mpmath
import numpy as np
import pytest
from scipy import special

from graphrun.kernels import jit, maths, powers, random, trigonometry
from graphrun.kernels.cpu import Cpu, target_cpu
from graphrun.kernels.elementwise import elementwise
from graphrun.kernels.formulas import with_options
from graphrun.kernels.task import Access, Variant
from graphrun.model import profile
from tests.compiler.support import models, node

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(0, x),
}
# A quotient adds to the error of these.
UNITS = dict.fromkeys(EXACT, 3) | dict.fromkeys(["Tan", "Asin", "Acos"], 4)
EDGES = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1]


@pytest.fixture(params=["", "sse"])
def each_level(request, monkeypatch):
    """SSE has no fused multiply-add."""
    if request.param and not target_cpu().is_x86:
        pytest.skip("the host cannot run this code")
    if request.param:
        monkeypatch.setenv("GRAPHRUN_CPU", request.param)


def on_kernels(op, attributes=(), **feeds):
    model, _ = models([node(op, " ".join(feeds), opset=29, **dict(attributes))], feeds)
    assert "numpy" not in [timing.runner for timing in profile(model, feeds)]
    return model.run(feeds)["y"]


def assert_within_units(actual, exact, units, floor=0):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
    finite, zero = np.isfinite(rounded), (rounded == 0) & (actual == 0)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]))
    unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(actual.dtype).max * 0.75))
    error = np.maximum(np.abs(actual[finite] - exact[finite]) - floor, 0) / unit
    assert error.max() <= units


@pytest.mark.parametrize("op", EXACT)
def test_float32_is_within_a_few_units_in_the_last_place(op):
    every_kind = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
    edges = np.float32([*EDGES, 88.72, 88.73, 89.41, 89.42, -103.9, 1e-45])
    x = np.concatenate([every_kind, edges, np.linspace(-12, 12, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x.astype(np.float64))
    # Sigmoid gives 0 for results this small, to keep subnormal numbers out of later products.
    assert_within_units(on_kernels(op, x=x), exact, UNITS[op], 2e-37 if op == "Sigmoid" else 0)


@pytest.mark.parametrize("op", EXACT)
def test_float64_is_within_a_few_units_of_the_systems_library(op):
    rng = np.random.default_rng(0)
    every_kind = rng.integers(2**64, size=50_000, dtype=np.uint64).view(np.float64)
    edges = [*EDGES, 709.78, 709.79, 710.47, 710.48, -745.1, -745.2, 5e-324]
    turns = np.pi / 2 * rng.integers(2**21, size=10_000)
    spread = [rng.uniform(-size, size, 50_000) for size in (1, 7, 800)]
    x = np.concatenate([every_kind, edges, turns, *spread])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x)
    assert_within_units(on_kernels(op, x=x), exact, UNITS[op], 3e-307 if op == "Sigmoid" else 0)


def test_the_float64_that_is_nearest_to_a_multiple_of_a_quarter_turn_keeps_its_digits(each_level):
    x = 6381956970095103 * 2.0**797
    assert_within_units(on_kernels("Cos", x=np.array([x])), np.array([float(mpmath.cos(x))]), 3)


def pairs(dtype):
    """Each pair of some special numbers, and then many pairs of any size."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    some = [0, 1, 2, 3, 0.5, 2.5, 2.0**23 + 1, 2.0**53, np.inf, np.nan]
    some = np.array([*some, limits.max, limits.smallest_subnormal], dtype)
    grid = np.meshgrid(*[np.concatenate([some, -some])] * 2)
    any_bits = rng.integers(256, size=(2, 2000 * limits.bits // 8), dtype=np.uint8).view(dtype)
    return np.concatenate([np.reshape(grid, (2, -1)), any_bits], axis=1)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_are_within_one_unit_up_to_overflow(each_level, dtype):
    rng, top = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    bases = np.exp(rng.standard_normal(50_000) * 10.0 ** rng.integers(-5, 2, 50_000))
    large = np.array([bases, rng.uniform(-top, top, 50_000) / np.log(bases)], dtype)
    x, y = np.concatenate([pairs(dtype), large], axis=1)
    with np.errstate(all="ignore"):
        exact = np.float_power(x, y)
    assert_within_units(on_kernels("Pow", a=x, b=y), exact, 1)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_a_power_that_the_dtype_can_hold_is_exact(dtype):
    cases = [
        (n, k, n**k)
        for n in range(2, 300)
        for k in range(53)
        if n**k < 2 ** (24 if dtype == "f4" else 53)
    ]
    cases += [(power, 0.5, n) for n, k, power in cases if k == 2]
    x, y, exact = np.array(cases).T
    np.testing.assert_array_equal(on_kernels("Pow", a=x.astype(dtype), b=y), exact)


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_of_floats_are_exact(dtype, fmod):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        exact = np.fmod(x, y) if fmod else np.mod(x, y)
    assert_within_units(on_kernels("Mod", {"fmod": fmod}, a=x, b=y), exact, 0)


@pytest.mark.parametrize(
    ("formula", "dtypes"),
    [
        (maths.tan, "f4 f4"),
        (trigonometry.asinh, "f8 f8"),
        (powers.power, "i8 i8 f8"),
        (powers.divide, "u8 u8 u8"),
        (with_options(powers.remainder, 2, fmod=0), "f8 f8 f8"),
        (with_options(random.normal, 3, dtype=np.dtype("f2")), "f2 u8 f8 f8"),
    ],
)
@pytest.mark.parametrize(
    "target", [("aarch64", "generic", "+neon"), ("x86_64", "x86-64-v2", "+sse4.2")]
)
def test_no_cpu_needs_a_library_function(target, formula, dtypes):
    matrices = tuple((np.dtype(name), Access.DENSE) for name in dtypes.split())
    kernel = Variant(elementwise, (("formula", formula),), matrices)
    assert jit.machine_code(kernel, Cpu.with_features(*target))  # The linker would refuse it.
