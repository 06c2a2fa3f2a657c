"""The inverse trigonometric functions and the hyperbolic ones, for float32 and float64.

Each is within four units in the last place.
"""

import math

from graphrun.kernels import coefficients as fits
from graphrun.kernels import maths
from graphrun.kernels.language import FLOAT, Value, constant, fma, smaller, where

# Beyond this, 1 is lost in a sum, even in float64. Its square still fits a float32.
_LARGE = 2.0**53


def _angle(y: Value, x: Value) -> Value:
    """Compute atan(y / x), for x and y that are not negative."""
    is_steep = y > x
    short, long = where(is_steep, x, y), where(is_steep, y, x)
    is_turned = short > long * math.tan(math.pi / 8)
    t = where(is_turned, short - long, short) / where(is_turned, short + long, long)
    series = maths.polynomial(t * t, fits.ATAN if x.dtype == FLOAT else fits.ATAN_64)
    angle = fma(t * t * t, series, t)
    angle = where(is_turned, angle + math.pi / 4, angle)
    return where(is_steep, math.pi / 2 - angle, angle)


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).apply("sqrt")


def atan(x: Value) -> Value:
    return _angle(abs(x), constant(1, x.dtype, x.lanes)).apply("copysign", x)


def asin(x: Value) -> Value:
    return _angle(abs(x), _other_leg(x)).apply("copysign", x)


def acos(x: Value) -> Value:
    angle = _angle(_other_leg(x), abs(x))
    return where(x < 0, math.pi - angle, angle)


def sinh(x: Value) -> Value:
    grown = maths.expm1(smaller(20.0, abs(x)))
    near = 0.5 * (grown + grown / (grown + 1))
    return where(abs(x) > 20, maths.exp(abs(x), halved=True), near).apply("copysign", x)


def cosh(x: Value) -> Value:
    half = maths.exp(abs(x), halved=True)
    return half + 0.25 / half


def _log_of_twice_or(x: Value, excess: Value) -> Value:
    """Compute log(1 + excess) or, for a large `x`, log(2 x)."""
    logarithm = maths.log1p(where(x > _LARGE, x, excess))
    return where(x > _LARGE, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size = abs(x)
    excess = size + x * x / (1 + fma(x, x, 1.0).apply("sqrt"))
    return _log_of_twice_or(size, excess).apply("copysign", x)


def acosh(x: Value) -> Value:
    result = _log_of_twice_or(x, x - 1 + ((x - 1) * (x + 1)).apply("sqrt"))
    return where(x < 1, math.nan, result)


def atanh(x: Value) -> Value:
    size = abs(x)
    return (0.5 * maths.log1p(2 * size / (1 - size))).apply("copysign", x)
