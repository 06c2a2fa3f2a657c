"""The error function and the normal distribution, which NumPy lacks.

In float32 they come from polynomials, which take a fraction of SciPy's time and spare its import.
"""

from collections.abc import Callable, Sequence

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.ir import Tensor
from graphrun.limits import check_deadline

# Both are minimax fits for relative error, with the highest power first.
# fmt: off
# erf(x) = tanh(x * P(x²)), for x² up to 16. Beyond that, erf rounds to 1.
_ERF_POLYNOMIAL = (
    3.7700265e-10, 1.3362313e-07, -5.603636e-06, 8.740584e-05, -0.00061939965,
    -0.00019210501, 0.10276912, 1.1283792,
)
# The normal distribution's tail beyond x is exp(-x² / 2) * t * P(t), where t = 4 / (4 + x).
_TAIL_POLYNOMIAL = (
    0.02517888, -0.15012993, 0.29050884, -0.1992583, 0.19716503,
    0.034928534, 0.103221245, 0.098592795, 0.09979286,
)
# fmt: on
_BLOCK = 1 << 15  # So many elements stay in the cache through all the passes.


def erf(x: Tensor) -> Tensor:
    """The error function. In float32 it is accurate to four units in the last place."""
    if x.dtype == np.float32:
        return _in_blocks(_erf, x)
    with fork_guard():
        from scipy import special

    return special.erf(x).astype(x.dtype, copy=False)


def normal_cdf(x: Tensor) -> Tensor:
    """(1 + erf(x / √2)) / 2, without that formula's cancellation for negative x."""
    if x.dtype == np.float32:
        return _in_blocks(_normal_cdf, x)
    with fork_guard():
        from scipy import special

    return special.ndtr(x)


def _erf(x: Tensor) -> Tensor:
    return np.tanh(x * _horner(_ERF_POLYNOMIAL, np.square(x).clip(0, 16)))


def _normal_cdf(x: Tensor) -> Tensor:
    t = 4 / (4 + np.abs(x))
    tail = np.exp(-0.5 * x * x) * t * _horner(_TAIL_POLYNOMIAL, t)
    return np.abs((x > 0) - tail)


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def _in_blocks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _BLOCK):
        check_deadline()
        result[start : start + _BLOCK] = function(flat[start : start + _BLOCK])
    return result.reshape(x.shape)
