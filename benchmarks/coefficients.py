"""Derive the constants of graphrun/kernels/maths.py, and print them as Python.

    python benchmarks/coefficients.py

Each polynomial has the least worst error in the function that it serves, by Remez's algorithm.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.special import erf, erfc

Curve = Callable[[np.ndarray], np.ndarray]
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
    "_EXP": Fit(
        5,
        (-HALF_LN2, HALF_LN2),
        1,
        lambda r: (np.expm1(r) - r) / r**2,
        lambda r: r**2 / np.expm1(r),
    ),
    "_EXP2": Fit(5, (-0.5, 0.5), 1, lambda r: (2**r - 1) / r, lambda r: r / 2**r),
    "_LOG": Fit(
        3,
        (0, LARGEST_S),
        2,
        lambda s: (2 * np.arctanh(s) / s - 2) / s**2,
        lambda s: s**3 / np.arctanh(s),
    ),
    "_ERF_NEAR": Fit(6, (0, 0.92), 2, lambda x: erf(x) / x - 1, lambda x: x / erf(x)),
    "_ERF_FAR": Fit(7, (0.92, 4), 1, lambda x: np.log2(erfc(x)), erfc),
    "_SIN": Fit(
        3, (0, EIGHTH_TURN), 2, lambda r: (np.sin(r) / r - 1) / r**2, lambda r: r**3 / np.sin(r)
    ),
    "_COS": Fit(
        4, (0, EIGHTH_TURN), 2, lambda r: (np.cos(r) - 1) / r**2, lambda r: r**2 / np.cos(r)
    ),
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


def pi(bits: int = 400) -> Fraction:
    """By Machin's formula."""

    def arctan_of_inverse(n: int) -> Fraction:
        return sum(Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(bits // 4))

    return 16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239)


def quarter_turn() -> tuple[float, ...]:
    """pi / 2 as three floats of 11 bits, and one for the rest."""
    parts, rest = [], pi() / 2
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - 11)
        parts.append(round(rest / unit) * unit)
        rest -= parts[-1]
    return (*map(float, parts), shortened(rest))


def two_over_pi(words: int = 5) -> tuple[int, ...]:
    return tuple(math.floor(2 / pi() * 2 ** (64 * word)) % 2**64 for word in range(words))


def shortened(value: float | Fraction) -> float:
    """To nine digits, which tell any two float32 apart."""
    return float(f"{float(value):.9g}")


def constants() -> dict[str, tuple[float, ...]]:
    fitted = {name: tuple(map(shortened, minimax(fit))) for name, fit in FITS.items()}
    return fitted | {"_QUARTER_TURN": quarter_turn(), "_TWO_OVER_PI": two_over_pi()}


if __name__ == "__main__":
    for name, values in constants().items():
        texts = (f"0x{x:X}" if isinstance(x, int) and x else repr(x) for x in values)
        print(f"{name} = ({', '.join(texts)})")
