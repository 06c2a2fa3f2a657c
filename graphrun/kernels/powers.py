"""Powers, quotients and remainders of floats and integers, with NumPy's results at the edges."""

import math
import operator

from graphrun.kernels import coefficients as fits
from graphrun.kernels import maths
from graphrun.kernels.language import (
    DOUBLE,
    INT,
    UINT,
    Value,
    Variable,
    constant,
    fma,
    loop_while,
    where,
)

# (2 atanh(s) - 2 s - 2/3 s**3) / s**5, in powers of s**2
_ATANH_TAIL = tuple(2 / odd for odd in range(5, 27, 2))
# These add up to 2/3.
_TWO_THIRDS = 2 / 3, 2.0**-53 / 3


def power(base: Value, exponent: Value) -> Value:
    """Compute Pow, in the dtype of `base`. A result that the dtype can hold is exact."""
    if base.dtype.kind != "f" and exponent.dtype.kind != "f":
        return _integer_power(base, exponent)
    x, y = base.to(DOUBLE), exponent.to(DOUBLE)
    is_single = base.dtype.kind == "f" and base.dtype != DOUBLE
    size = maths.exp(y * maths.log(abs(x))) if is_single else _precise_power(abs(x), y)
    is_whole = y.equals(y.apply("floor"))
    is_odd = is_whole & (y * 0.5).differs((y * 0.5).apply("floor"))
    result = where(is_odd, size.apply("copysign", x), size)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    is_one = y.equals(0) | x.equals(1) | x.equals(-1) & abs(y).equals(math.inf)
    result = where(is_one, 1.0, result).to(base.dtype)
    if base.dtype.kind == "f":
        return result
    whole = y.to(INT)
    return where(whole.to(DOUBLE).equals(y), _integer_power(base, whole), result)


def _precise_power(x: Value, y: Value) -> Value:
    """Compute x**y for x >= 0. The logarithm needs more digits than one float64 has."""
    high, low = _precise_log(x)
    product, error = _exact_product(y, maths.with_edges_of_log(x, high))
    return maths.precise_exp(product, where(abs(product) < 800, fma(y, low, error), 0.0))


def _precise_log(x: Value) -> tuple[Value, Value]:
    """Return two floats that add up to log(x), by way of log(1 + f) = 2 atanh(f / (2 + f))."""
    n, f = maths.exponent_and_fraction(x)
    s = f / (f + 2)
    product, error = _exact_product(s, f)
    s_low = (f - 2 * s - product - error) / (f + 2)
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    third, third_low = _exact_product(cube, constant(_TWO_THIRDS[0], DOUBLE, 1))
    third_low += fma(square_low, s, cube_low) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    tail = fma(cube * square, maths.polynomial(square, _ATANH_TAIL), third_low)
    tail += 2 * s_low * fma(square, square + 1, 1.0)
    high, low = maths.exact_sum(2 * s, third)
    high, lower = maths.exact_sum(n * fits.LN2_64[0], high)
    return maths.exact_sum(high, fma(n, fits.LN2_64[1], lower + low + tail))


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """Return a * b and its rounding error (Dekker), since not every CPU has a fused product."""
    a_high, b_high = ((x.bits_as(INT) & -(1 << 27)).bits_as(DOUBLE) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    error = fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, -product)))
    return product, fma(a_low, b_low, error)


def _integer_power(base: Value, exponent: Value) -> Value:
    """Raise by repeated squaring, which wraps. Only 1 and -1 survive a negative exponent."""
    is_negative = exponent < 0
    left = Variable(where(is_negative, exponent & 1, exponent).to(UINT))
    result, factor = Variable(constant(1, base.dtype, base.lanes)), Variable(base)
    with loop_while(lambda: (left > 0).fold(operator.or_)):
        result.set(where((left & 1) > 0, result * factor, result))
        factor.set(factor * factor)
        left.set(left >> 1)
    return where(is_negative & abs(base).differs(1), 0, result)


def is_zero_to_negative_power(base: Value, exponent: Value) -> Value:
    is_whole = exponent.to(INT).to(exponent.dtype).equals(exponent)
    return base.equals(0) & (exponent < 0) & is_whole


def divide(a: Value, b: Value) -> Value:
    """Compute Div. Integers are rounded toward zero, and a divisor of 0 counts as 1."""
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.itemsize < 8:  # Floats divide in vectors, and this is exact.
        return (a.to(DOUBLE) / where(b.equals(0), 1, b).to(DOUBLE)).to(a.dtype)
    # Unsigned, as the least integer over -1 would stop the process.
    size = abs(a).bits_as(UINT) // where(b.equals(0), 1, abs(b)).bits_as(UINT)
    return where((a < 0) ^ (b < 0), -size, size).bits_as(a.dtype)


def is_zero_divisor(_: Value, b: Value) -> Value:
    return b.equals(0)


def remainder(a: Value, b: Value, *, fmod: int) -> Value:
    """Compute Mod. The result has the sign of `b` or, with `fmod`, of `a`."""
    rest = _float_remainder(a, b) if a.dtype.kind == "f" else a - divide(a, b) * b
    if fmod:
        return rest
    rest = where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return rest.apply("copysign", b) if a.dtype.kind == "f" else rest


def _float_remainder(a: Value, b: Value) -> Value:
    """Compute C's fmod by long division, in which each step is exact."""
    is_valid = (abs(a) < math.inf) & (abs(b) > 0)
    least = where(is_valid, abs(b), 1.0)
    rest, step = Variable(where(is_valid, abs(a), 0.0)), Variable(least)
    with loop_while(lambda: (2 * step <= rest).fold(operator.or_)):
        step.set(where(2 * step <= rest, 2 * step, step))
    with loop_while(lambda: (rest >= least).fold(operator.or_)):
        rest.set(where(rest >= step, rest - step, rest))
        step.set(where(step > least, 0.5 * step, step))
    return where(is_valid, rest.apply("copysign", a), math.nan)
