"""Vector exp, log, tanh, erf, sin and cos for float32, each within three units in the last place.

The polynomials are minimax fits, lowest power first. benchmarks/coefficients.py derives them, and
the digits of pi.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from graphrun.kernels.language import (
    FLOAT,
    INT,
    INT32,
    Value,
    Variable,
    constant,
    fma,
    larger,
    smaller,
    when,
    where,
)

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP = (0.499999982, 0.166665437, 0.0416671996, 0.00836651394, 0.00138825228)
# (2**r - 1) / r, for |r| <= 1/2
_EXP2 = (0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647272)
# (2 atanh(s) / s - 2) / s**2, in powers of s**2, for |s| <= 0.1716
_LOG = (0.666667761, 0.39977574, 0.298709372)
# erf(x) / x - 1, in powers of x**2, for x <= 0.92
_ERF_NEAR = (0.12837915, -0.376124965, 0.11281846, -0.02676772, 0.00499483043, -0.000599940647)
# log2(1 - erf(x)), for 0.92 <= x <= 4
_ERF_FAR = (
    -0.000298663758, -1.6268224, -0.919380248, -0.149832976, 0.0320130296, -0.00437667929,
    0.000281247231,
)  # fmt: skip
# (sin(r) / r - 1) / r**2 and (cos(r) - 1) / r**2, in powers of r**2, for |r| <= pi / 4
_SIN = (-0.166666546, 0.00833216076, -0.000195152832)
_COS = (-0.499999997, 0.0416666204, -0.00138866816, 2.43835673e-05)

# These add up to pi / 2. The first three stay exact when multiplied by up to 2**13 quarter turns.
_QUARTER_TURN = (1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.56334415e-12)
_LARGEST_ANGLE = 8192.0
# In words of 64 bits, from the one before the point.
_TWO_OVER_PI = (0, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041, 0xFE5163ABDEBBC561)
_UINT64 = np.dtype(np.uint64)
# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a small float to an integer, which then stands in the sum's low bits.
_ROUNDER = 1.5 * 2**23
_MANTISSA_BITS, _BIAS = 23, 127


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The lowest power comes first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    """Clamp `x`, keeping a NaN."""
    return smaller(high, larger(low, x))


def maximum(a: Value, b: Value) -> Value:
    """Return the larger, or NaN if either is."""
    return where(a.is_nan(), a, larger(a, b))


def minimum(a: Value, b: Value) -> Value:
    """Return the smaller, or NaN if either is."""
    return where(a.is_nan(), a, smaller(a, b))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _MANTISSA_BITS).bits_as(FLOAT)


def _reduce(x: Value) -> tuple[Value, Value]:
    """Return the floats n + _ROUNDER and p for which exp(x) = 2**n * (1 + p)."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted, fma(rest * rest, polynomial(rest, _EXP), rest)


def exp(x: Value) -> Value:
    shifted, part = _reduce(clamp(x, -104.0, 89.0))
    exponent = (shifted.bits_as(INT32) << 10) >> 10
    # In two steps, as 2**n alone may be out of range where the result is not.
    half = _power_of_two(exponent >> 1)
    return fma(part, half, half) * _power_of_two(exponent - (exponent >> 1))


def exp_of_negative(x: Value) -> Value:
    """Compute exp faster, for x <= 0. Results under 1e-37 become 0, as subnormals are slow."""
    shifted, part = _reduce(larger(-85.0, x))
    scale = _power_of_two(shifted.bits_as(INT32))
    return where(x < -85.0, 0.0, fma(part, scale, scale))


def expm1(x: Value) -> Value:
    """Compute exp(x) - 1, for x <= 88."""
    shifted, part = _reduce(larger(-30.0, x))
    scale = _power_of_two(shifted.bits_as(INT32))
    return fma(part, scale, scale - 1)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).bits_as(INT32)
    # Split x into 2**n * m, with m between sqrt(1/2) and sqrt(2).
    exponent = (bits - 0x3F3504F3) >> _MANTISSA_BITS
    above_one = (bits - (exponent << _MANTISSA_BITS)).bits_as(FLOAT) - 1
    n = exponent.to(FLOAT) - where(subnormal, 24.0, 0.0)
    s = above_one / (above_one + 2)
    of_mantissa = fma(s, fma(s * s, polynomial(s * s, _LOG), -above_one), above_one)
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, of_mantissa))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """Compute log(1 + x), for finite x >= 0."""
    rounded = 1 + x
    # The second term puts back what rounding took from x.
    return log(rounded) + (x - (rounded - 1)) / rounded


def softplus(x: Value) -> Value:
    return larger(0.0, x) + log1p(exp(-abs(x)))


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return where(x < 0, small, 1.0) / (1 + small)


def tanh(x: Value) -> Value:
    grown = expm1(2 * smaller(10.0, abs(x)))
    return (grown / (grown + 2)).apply("copysign", x)


def erf(x: Value) -> Value:
    size = smaller(4.0, abs(x))
    near = fma(size, polynomial(size * size, _ERF_NEAR), size)
    exponent = polynomial(size, _ERF_FAR)
    shifted = exponent + _ROUNDER
    rest = exponent - (shifted - _ROUNDER)
    far = fma(fma(rest, polynomial(rest, _EXP2), 1.0), -_power_of_two(shifted.bits_as(INT32)), 1.0)
    return where(size > 0.92, far, near).apply("copysign", x)


def sin(x: Value) -> Value:
    return _shifted_sine(x, 0)


def cos(x: Value) -> Value:
    return _shifted_sine(x, 1)


def _shifted_sine(x: Value, quarters_ahead: int) -> Value:
    """Compute sin(x + quarters_ahead * pi / 2)."""
    shifted = fma(x, 2 / math.pi, _ROUNDER)
    reduced, turned = Variable(x), Variable(shifted.bits_as(INT32))
    for part in _QUARTER_TURN:
        reduced.set(fma(shifted - _ROUNDER, -part, reduced))
    is_large = abs(x) > _LARGEST_ANGLE
    with when(is_large.fold(operator.or_)):
        for variable, value in zip((turned, reduced), _quarter_turns(x), strict=True):
            variable.set(where(is_large, value, variable))
    rest, quarters = reduced.get(), turned + quarters_ahead
    square = rest * rest
    sine = fma(rest * square, polynomial(square, _SIN), rest)
    size = where((quarters & 1).equals(0), sine, fma(square, polynomial(square, _COS), 1.0))
    return where((quarters & 2).equals(0), size, -size)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Split a large angle into quarter turns, modulo 4, and the rest (Payne and Hanek)."""
    bits = abs(x).bits_as(INT32).to(_UINT64)
    mantissa = bits & 2**_MANTISSA_BITS - 1 | 2**_MANTISSA_BITS
    # Bits of 2 / pi before this one only add whole turns.
    first = (bits >> _MANTISSA_BITS) - (_BIAS + _MANTISSA_BITS - 62)
    a, b, c = (
        where(
            first < 64, constant(low, _UINT64), where(first < 128, constant(middle, _UINT64), high)
        )
        for low, middle, high in (_TWO_OVER_PI[at : at + 3] for at in range(3))
    )
    turns = mantissa * a.apply("fshl", b, first) + (
        mantissa * (b.apply("fshl", c, first) >> 32) >> 32
    )
    turns = where(x < 0, 0 - turns, turns)
    quarters = turns + 2**61 >> 62
    rest = (turns - (quarters << 62)).bits_as(INT).to(FLOAT) * (math.pi / 2**63)
    return quarters.to(INT32), rest + (x - x)
