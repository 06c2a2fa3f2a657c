"""Special functions, which ONNX lacks. They are worked out in float64, to at least 8 digits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.arithmetic import xlogy
from graphrun.importers.pytorch.ops.table import (
    Precise,
    aten,
)
from graphrun.importers.pytorch.ops.unary import add_formulas
from graphrun.importers.slicing import checked_count, int64
from graphrun.ir.builder import Builder, Var

_SHIFT = 8
# The Bernoulli numbers B(2), B(4) and so on, for Stirling's series and its derivatives.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_ROOT_2 = math.sqrt(2)


def _series(b: Builder, x: Var, coefficients: Any) -> Var:
    """The polynomial whose coefficients rise from the constant one."""
    powers = b.Unsqueeze(x, [-1]) ** np.arange(float(len(coefficients)))
    return b.ReduceSum(powers * np.array(coefficients), [-1], keepdims=0)


@cache
def _fit(name: str, middle: float) -> Any:
    """A polynomial in t, for x = middle (1 + t) / (1 - t), of a function that levels off."""
    from scipy import special

    smooth: Any = {
        "erfcx": lambda x: special.erfcx(x) * (1 + x),
        "i0e": lambda x: special.i0e(x) * np.sqrt(1 + x),
        "i1e": lambda x: special.i1e(x) * (1 + x) ** 1.5 / x,
    }[name]
    series = np.polynomial.chebyshev.chebinterpolate(
        lambda t: smooth(middle * (1 + t) / (1 - t)), 28
    )
    return np.polynomial.chebyshev.cheb2poly(series)


def _fitted(b: Builder, name: str, middle: float, x: Var) -> Var:
    return _series(b, 1 - 2 * middle / (x + middle), _fit(name, middle))


def _erfcx(b: Builder, x: Var) -> Var:
    right = _fitted(b, "erfcx", 2, abs(x)) / (1 + abs(x))
    return b.Where(x < 0, 2 * b.Exp(x * x) - right, right)


def _erfc(b: Builder, x: Var) -> Var:
    tail = _fitted(b, "erfcx", 2, abs(x)) / (1 + abs(x)) * b.Exp(-x * x)
    return b.Where(x < 0, 2 - tail, tail)


def _log_ndtr(b: Builder, x: Var) -> Var:
    left, tail = b.Log(_erfcx(b, -x / _ROOT_2) / 2) - x * x / 2, _erfc(b, x / _ROOT_2) / 2
    return b.Where(x < 0, left, b.Where(tail < 1e-8, -tail, b.Log(1 - tail)))


def _erfcinv(b: Builder, p: Var) -> Var:
    """For p up to 1, by Newton's method on the logarithm, which is concave."""
    goal = b.Log(p)
    y = b.Sqrt(math.pi / 4 - goal) - math.sqrt(math.pi / 4)
    for _ in range(4):
        scale = _fitted(b, "erfcx", 2, y) / (1 + y)
        y = y + (b.Log(scale) - y * y - goal) * scale * (math.sqrt(math.pi) / 2)
    return b.Where(b.Equal(p, 0), math.inf, y)


def _erfinv(b: Builder, x: Var) -> Var:
    near_zero = x * math.sqrt(math.pi) / 2 * (1 + x * x * math.pi / 12)
    return b.Where(abs(x) < 1e-2, near_zero, b.Sign(x) * _erfcinv(b, 1 - abs(x)))


def _i0e(b: Builder, x: Var) -> Var:
    return _fitted(b, "i0e", 4, abs(x)) / b.Sqrt(1 + abs(x))


def _i1e(b: Builder, x: Var) -> Var:
    return _fitted(b, "i1e", 4, abs(x)) * x / (1 + abs(x)) ** 1.5


def _shifted(b: Builder, x: Var) -> tuple[Var, Var]:
    """x or 1 - x, whichever is larger, raised to where Stirling's series holds; and the steps."""
    z = b.Max(x, 1 - x)
    return z + _SHIFT, b.Unsqueeze(z, [-1]) + np.arange(float(_SHIFT))


def _lgamma(b: Builder, x: Var) -> Var:
    z, steps = _shifted(b, x)
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    right = (z - 0.5) * b.Log(z) - z + math.log(2 * math.pi) / 2 + _series(b, z**-2, terms) / z
    right = right - c.total(b, b.Log(steps), [-1])
    left = b.Log(math.pi / abs(b.Sin(math.pi * (x - b.Round(x))))) - right
    return b.Where(b.IsInf(x), math.inf, b.Where(x < 0.5, left, right))


def _digamma(b: Builder, x: Var) -> Var:
    z, steps = _shifted(b, x)
    terms = [0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI, 1))]
    right = b.Log(z) - 0.5 / z - _series(b, z**-2, terms) - c.total(b, 1 / steps, [-1])
    angle = math.pi * (x - b.Round(x))
    left = right - math.pi * b.Sin(angle + math.pi / 2) / b.Sin(angle)
    pole = b.Where(x < 0, math.nan, -1 / x)
    return b.Where(x < 0.5, b.Where(b.Equal(angle, 0), pole, left), right)


_FORMULAS: dict[str, Callable[[Builder, Var], Var]] = {
    "digamma special_digamma special_psi": _digamma,
    "erfc special_erfc": _erfc,
    "erfinv special_erfinv": _erfinv,
    "i0 special_i0 special_modified_bessel_i0": lambda b, x: _i0e(b, x) * b.Exp(abs(x)),
    "lgamma special_gammaln": _lgamma,
    "special_entr": lambda b, x: b.Where(x < 0, -math.inf, -xlogy(b, x, x)),
    "special_erfcx": _erfcx,
    "special_i0e": _i0e,
    "special_i1 special_modified_bessel_i1": lambda b, x: _i1e(b, x) * b.Exp(abs(x)),
    "special_i1e": _i1e,
    "special_log_ndtr": _log_ndtr,
    "special_ndtr": lambda b, x: _erfc(b, -x / _ROOT_2) / 2,
    "special_ndtri": lambda b, x: b.Sign(x - 0.5) * _ROOT_2 * _erfcinv(b, 2 * b.Min(x, 1 - x)),
    "special_spherical_bessel_j0": lambda b, x: b.Where(
        b.IsInf(x), 0, b.Where(b.Equal(x, 0), 1, b.Sin(x) / x)
    ),
}


def _in_float64(formula: Callable[[Builder, Var], Var]) -> Callable[[Builder, Var], Var]:
    return lambda b, x: formula(b, x.astype(np.float64))


add_formulas({names: _in_float64(formula) for names, formula in _FORMULAS.items()})


@aten("mvlgamma special_multigammaln")
def mvlgamma(b: Builder, x: Precise, p: int) -> Var:
    halves = b.Unsqueeze(x.astype(np.float64), [-1]) - np.arange(checked_count(p)) / 2
    return c.total(b, _lgamma(b, halves), [-1]) + p * (p - 1) / 4 * math.log(math.pi)


@aten("special_zeta")
def zeta(b: Builder, x: Precise, other: Precise) -> Var:
    """Hurwitz's, by the Euler-Maclaurin formula, once enough terms have made q positive."""
    s, q = x.astype(np.float64), other.astype(np.float64)
    is_pole = (q <= 0) & b.Equal(q, b.Floor(q))
    depths = c.flat(b, b.Where((q < 0) & ~is_pole, -q, 0))
    count = int64(b.ReduceMax(b.Concat(depths, [0], axis=0), keepdims=0)) + 16

    def add_term(k: Var, sums: Var) -> list[Var]:
        return [sums + (q + k.astype(np.float64)) ** -s]

    (sums,) = c.for_loop(b, count, add_term, [c.full(b, b.Shape(s + q), 0, s.dtype)])
    z = q + count.astype(np.float64)
    power = z**-s
    sums, term = sums + power * (z / (s - 1) + 0.5), power * s / z
    for k, number in enumerate(_BERNOULLI, 1):
        sums = sums + term * (number / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    is_undefined = (s < 1) | ((q < 0) & ~is_pole & ~b.Equal(s, b.Floor(s)))
    return b.Where(is_undefined, math.nan, b.Where(is_pole | b.Equal(s, 1), math.inf, sums))


@aten("polygamma special_polygamma")
def polygamma(b: Builder, n: int, x: Precise) -> Var:
    require(0 <= n <= 170, f"its order cannot be {n}.")
    x = x.astype(np.float64)
    if n == 0:
        return _digamma(b, x)
    return zeta(b, b.constant(n + 1.0, np.float64), x) * ((-1.0) ** (n + 1) * math.factorial(n))


# The polynomial of degree 1, and that of degree k + 1 from those of degree k and k - 1.
_Step = Callable[[Var, Var, Var, Var], Var]
_CHEBYSHEV: _Step = lambda x, k, last, before: 2 * x * last - before  # noqa: E731
_POLYNOMIALS: dict[str, tuple[Callable[[Var], Var], _Step]] = {
    "chebyshev_polynomial_t": (lambda x: x, _CHEBYSHEV),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _CHEBYSHEV),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _CHEBYSHEV),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _CHEBYSHEV),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}


def _add_polynomial(name: str, first: Callable[[Var], Var], step: _Step) -> None:
    @aten(f"special_{name}")
    def polynomial(b: Builder, x: Precise, n: Precise) -> Var:
        x, degree = c.like(b, x.astype(np.float64), n), int64(n)
        x = 2 * x - 1 if name.startswith("shifted") else x

        def rise(k: Var, low: Var, high: Var) -> list[Var]:
            higher = step(x, (k + 1).astype(np.float64), high, low)
            return [b.Where(k < degree, high, low), higher]

        count = b.ReduceMax(b.Concat(c.flat(b, degree), [0], axis=0), keepdims=0)
        y, _ = c.for_loop(b, count, rise, [c.full(b, b.Shape(x), 1, x.dtype), first(x)])
        return b.Where(degree < 0, 0, y)


for _name, _recurrence in _POLYNOMIALS.items():
    _add_polynomial(_name, *_recurrence)
    if _name.startswith("chebyshev"):
        _add_polynomial(f"shifted_{_name}", *_recurrence)
