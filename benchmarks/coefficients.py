"""Derive the constants of graphrun/kernels/coefficients.py, and print them as Python.

    python benchmarks/coefficients.py

Each float32 polynomial has the least worst error in the function that it serves, by Remez's
algorithm. The float64 ones are least-squares fits at Chebyshev's points, which come close to that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath
import numpy as np
from scipy.special import erf, erfc

Curve = Callable[[Any], Any]
POINTS = 100_000  # An even number, so that none is 0, where most targets divide.


class Fit(NamedTuple):
    """A polynomial in x**`power` for `target`. `weight` times its error is that of the result."""

    terms: int
    span: tuple[float, float]
    power: int
    target: Curve
    weight: Curve


HALF_LN2, EIGHTH_TURN = math.log(2) / 2, math.pi / 4
LARGEST_S = (math.sqrt(2) - 1) / (math.sqrt(2) + 1)
FITS = {
    "EXP": Fit(
        5,
        (-HALF_LN2, HALF_LN2),
        1,
        lambda r: (np.expm1(r) - r) / r**2,
        lambda r: r**2 / np.expm1(r),
    ),
    "EXP2": Fit(5, (-0.5, 0.5), 1, lambda r: (2**r - 1) / r, lambda r: r / 2**r),
    "LOG": Fit(
        3,
        (0, LARGEST_S),
        2,
        lambda s: (2 * np.arctanh(s) / s - 2) / s**2,
        lambda s: s**3 / np.arctanh(s),
    ),
    "ERF_NEAR": Fit(6, (0, 0.92), 2, lambda x: erf(x) / x - 1, lambda x: x / erf(x)),
    "ERF_FAR": Fit(7, (0.92, 4), 1, lambda x: np.log2(erfc(x)), erfc),
    "SIN": Fit(
        3, (0, EIGHTH_TURN), 2, lambda r: (np.sin(r) / r - 1) / r**2, lambda r: r**3 / np.sin(r)
    ),
    "COS": Fit(
        4, (0, EIGHTH_TURN), 2, lambda r: (np.cos(r) - 1) / r**2, lambda r: r**2 / np.cos(r)
    ),
}
# Wide enough for the digits that the normal equations lose, and for those of 2 / pi.
mp = mpmath.MPContext()
mp.prec = 1300
_ATAN = Fit(11, (0, math.sqrt(2) - 1), 2, lambda t: (mp.atan(t) / t - 1) / t**2, lambda t: t**2)
PRECISE_FITS = {
    "EXP_64": Fit(11, (-HALF_LN2, HALF_LN2), 1, lambda r: (mp.expm1(r) - r) / r**2, abs),
    "LOG_64": Fit(7, (0, LARGEST_S), 2, lambda s: (2 * mp.atanh(s) / s - 2) / s**2, lambda s: s**2),
    "ERF_NEAR_64": Fit(12, (0, 1), 2, lambda x: mp.erf(x) / x - 1, lambda x: x / mp.erf(x)),
    "ERF_FAR_64": Fit(17, (0, 5), 1, lambda u: mp.log(mp.erfc(1 + u)), lambda u: mp.erfc(1 + u)),
    "SIN_64": Fit(6, (0, EIGHTH_TURN), 2, lambda r: (mp.sin(r) / r - 1) / r**2, lambda r: r**2),
    "COS_64": Fit(7, (0, EIGHTH_TURN), 2, lambda r: (mp.cos(r) - 1) / r**2, lambda r: r**2),
    "ATAN_64": _ATAN,
    "ATAN": _ATAN._replace(terms=5),
}


def minimax(fit: Fit) -> np.ndarray:
    """The best fit is the one whose worst error is reached, with alternating signs, at one more
    point than it has terms. Level the error at such points, move them to its peaks, and repeat."""
    x = np.linspace(*fit.span, POINTS)
    x = x[x != 0]
    weight = np.abs(fit.weight(x))
    basis = np.vander(x**fit.power, fit.terms, increasing=True) * weight[:, None]
    target, signs = fit.target(x) * weight, (-1) ** np.arange(fit.terms + 1)
    coefficients = np.linalg.lstsq(basis, target)[0]
    for _ in range(8):
        error = target - basis @ coefficients
        at = peaks(error)
        *coefficients, level = np.linalg.solve(np.column_stack([basis[at], signs]), target[at])
    assert np.abs(error).max() < 1.0001 * abs(level), "the fit has not converged"
    return np.array(coefficients)


def peaks(error: np.ndarray) -> list[int]:
    """Where `error` is largest in each stretch of one sign. Rounding's noise makes no stretch."""
    clear = np.flatnonzero(np.abs(error) > 1e-14)
    stretches = np.split(clear, np.flatnonzero(np.diff(error[clear] > 0)) + 1)
    return [stretch[np.abs(error[stretch]).argmax()] for stretch in stretches]


def least_squares(fit: Fit, points: int = 60) -> tuple[float, ...]:
    low, high = map(mp.mpf, fit.span)
    nodes = [low + (high - low) * mp.cospi((k + 0.5) / (2 * points)) ** 2 for k in range(points)]
    weights = [(x, fit.weight(x)) for x in nodes]
    basis = mp.matrix([[w * x ** (fit.power * k) for k in range(fit.terms)] for x, w in weights])
    target = mp.matrix([w * fit.target(x) for x, w in weights])
    return tuple(map(float, mp.lu_solve(basis.T * basis, basis.T * target)))


def in_parts(number: Any, *widths: int) -> tuple[float, ...]:
    """Split a number into floats of so many bits, and one for the rest."""
    parts = []
    for bits in widths:
        unit = mp.ldexp(1, mp.frexp(number)[1] - bits)
        parts.append(mp.nint(number / unit) * unit)
        number -= parts[-1]
    return tuple(map(float, (*parts, number)))


def shortened(value: float) -> float:
    """To nine digits, which tell any two float32 apart."""
    return float(f"{float(value):.9g}")


def constants() -> dict[str, tuple[float, ...]]:
    return {
        **{name: tuple(map(shortened, minimax(fit))) for name, fit in FITS.items()},
        **{name: least_squares(fit) for name, fit in PRECISE_FITS.items()},
        "LN2": in_parts(mp.log(2), 9),
        "LN2_64": in_parts(mp.log(2), 32),
        "QUARTER_TURN": in_parts(mp.pi / 2, 11, 11, 11),
        "QUARTER_TURN_64": in_parts(mp.pi / 2, 33, 33, 33),
        "TWO_OVER_PI": tuple(int(mp.ldexp(2 / mp.pi, 64 * word)) % 2**64 for word in range(20)),
    }


if __name__ == "__main__":
    for name, values in constants().items():
        texts = (f"0x{x:X}" if isinstance(x, int) and x else repr(x) for x in values)
        print(f"{name} = ({', '.join(texts)})")
