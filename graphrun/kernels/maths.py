"""Vector exp, log, tanh, erf, sin and cos, within three units in the last place.

They take float32 or float64, and give the same dtype. tan is within four units.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphrun.kernels import coefficients as fits
from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    UINT,
    Value,
    Variable,
    constant,
    constant_array,
    fma,
    larger,
    local_array,
    loop,
    smaller,
    when,
    where,
)
from graphrun.kernels.language.values import DType, high_product


class _Precision(NamedTuple):
    """The bits of a float dtype, and the constants that serve it."""

    integer: DType
    mantissa_bits: int
    bias: int
    # exp is 0 at the first, and normal from the second. Even its half overflows at the third.
    exp_limits: tuple[float, float, float]
    # The largest angle that `quarter_turn` can reduce.
    largest_angle: float
    ln2: Sequence[float]
    quarter_turn: Sequence[float]
    exp: Sequence[float]
    log: Sequence[float]
    sin: Sequence[float]
    cos: Sequence[float]

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to an integer, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.mantissa_bits


_PRECISIONS = {
    FLOAT: _Precision(
        INT32, 23, 127, (-104.0, -85.0, 90.0), 2.0**13,
        fits.LN2, fits.QUARTER_TURN, fits.EXP, fits.LOG, fits.SIN, fits.COS,
    ),
    DOUBLE: _Precision(
        INT, 52, 1023, (-746.0, -706.0, 711.0), 2.0**20,
        fits.LN2_64, fits.QUARTER_TURN_64, fits.EXP_64, fits.LOG_64, fits.SIN_64, fits.COS_64,
    ),
}  # fmt: skip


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


def _bits(x: Value) -> Value:
    return x.bits_as(_PRECISIONS[x.dtype].integer)


def _power_of_two(exponent: Value) -> Value:
    """Return 2**exponent, as the float that is as wide as `exponent`. Only its low bits count."""
    dtype = FLOAT if exponent.dtype == INT32 else DOUBLE
    precision = _PRECISIONS[dtype]
    return ((exponent + precision.bias) << precision.mantissa_bits).bits_as(dtype)


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Return a + b and its rounding error, where `a` is 0 or has the larger exponent."""
    total = a + b
    return total, b - (total - a)


def _split(x: Value) -> tuple[Value, Value]:
    """Return the floats n + rounder and n, for the whole n that is nearest to x / log(2)."""
    rounder = _PRECISIONS[x.dtype].rounder
    shifted = fma(x, 1 / math.log(2), rounder)
    return shifted, shifted - rounder


def _reduce(x: Value) -> tuple[Value, Value]:
    """Return the floats n + rounder and p for which exp(x) = 2**n * (1 + p)."""
    precision, (shifted, n) = _PRECISIONS[x.dtype], _split(x)
    rest = fma(n, -precision.ln2[1], fma(n, -precision.ln2[0], x))
    return shifted, fma(rest * rest, polynomial(rest, precision.exp), rest)


def _two_factors(exponent: Value) -> tuple[Value, Value]:
    """Split 2**exponent in two, as it may be out of range where a product with it is not."""
    return _power_of_two(exponent >> 1), _power_of_two(exponent - (exponent >> 1))


def exp(x: Value, *, halved: bool = False) -> Value:
    """Compute exp(x) or, if `halved`, half of it."""
    lowest, _, highest = _PRECISIONS[x.dtype].exp_limits
    shifted, part = _reduce(clamp(x, lowest, highest))
    first, second = _two_factors(_bits(shifted) - int(halved))
    return fma(part, first, first) * second


def precise_exp(x: Value, tail: Value) -> Value:
    """Compute exp(x + tail) in float64, within little more than half a unit in the last place."""
    lowest, _, highest = _PRECISIONS[DOUBLE].exp_limits
    x = clamp(x, lowest, highest)
    (shifted, n), (high, low) = _split(x), fits.LN2_64
    rest, error = exact_sum(fma(n, -high, x), fma(n, -low, tail))
    head, lost = exact_sum(constant(1, DOUBLE, 1), rest)
    small = fma(rest * rest, polynomial(rest, fits.EXP_64), fma(error, head, lost))
    first, second = _two_factors(_bits(shifted))
    return (head + small) * first * second


def exp_of_negative(x: Value) -> Value:
    """Compute exp faster, for x <= 0. Nearly subnormal results become 0, as subnormals are slow."""
    _, lowest, _ = _PRECISIONS[x.dtype].exp_limits
    shifted, part = _reduce(larger(lowest, x))
    scale = _power_of_two(_bits(shifted))
    return where(x < lowest, 0.0, fma(part, scale, scale))


def expm1(x: Value) -> Value:
    """Compute exp(x) - 1, for x <= 88, or x <= 709 in float64."""
    shifted, part = _reduce(larger(-40.0, x))
    scale = _power_of_two(_bits(shifted))
    return fma(part, scale, scale - 1)


def exponent_and_fraction(x: Value) -> tuple[Value, Value]:
    """Return floats n and f for which a positive x is 2**n * (1 + f), with 1 + f near 1."""
    precision = _PRECISIONS[x.dtype]
    width, subnormal = precision.mantissa_bits, x < 2.0 ** (1 - precision.bias)
    bits = _bits(where(subnormal, x * 2.0**width, x))
    exponent = bits - np.array(math.sqrt(0.5), x.dtype).view(bits.dtype).item() >> width
    n = exponent.to(INT32).to(x.dtype)
    return where(subnormal, n - width, n), (bits - (exponent << width)).bits_as(x.dtype) - 1


def log(x: Value) -> Value:
    precision = _PRECISIONS[x.dtype]
    (n, fraction), (high, low) = exponent_and_fraction(x), precision.ln2
    s = fraction / (fraction + 2)
    of_mantissa = fma(s, fma(s * s, polynomial(s * s, precision.log), -fraction), fraction)
    return with_edges_of_log(x, fma(n, high, fma(n, low, of_mantissa)))


def with_edges_of_log(x: Value, result: Value) -> Value:
    """Correct a logarithm where `x` is zero, negative, infinite or NaN."""
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded  # What rounding took from x, or NaN at either end.
    return (log(rounded) + where(lost.is_nan(), 0.0, lost)).apply("copysign", x)


def softplus(x: Value) -> Value:
    return larger(0.0, x) + log1p(exp(-abs(x)))


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return where(x < 0, small, 1.0) / (1 + small)


def tanh(x: Value) -> Value:
    grown = expm1(2 * smaller(20.0, abs(x)))
    return (grown / (grown + 2)).apply("copysign", x)


def erf(x: Value) -> Value:
    is_single = x.dtype == FLOAT
    size = smaller(4.0 if is_single else 6.0, abs(x))
    near = polynomial(size * size, fits.ERF_NEAR if is_single else fits.ERF_NEAR_64)
    if is_single:
        exponent, rounder = polynomial(size, fits.ERF_FAR), _PRECISIONS[FLOAT].rounder
        shifted = exponent + rounder
        rest = exponent - (shifted - rounder)
        far = fma(fma(rest, polynomial(rest, fits.EXP2), 1.0), -_power_of_two(_bits(shifted)), 1.0)
    else:
        far = -expm1(polynomial(size - 1, fits.ERF_FAR_64))
    is_far = size > (0.92 if is_single else 1.0)
    return where(is_far, far, fma(size, near, size)).apply("copysign", x)


def sin(x: Value) -> Value:
    return _sine(*_quarter_turns(x))


def cos(x: Value) -> Value:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters + 1, rest)


def tan(x: Value) -> Value:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters, rest) / _sine(quarters + 1, rest)


def _sine(quarters: Value, rest: Value) -> Value:
    """Compute sin(quarters * pi / 2 + rest), for |rest| <= pi / 4."""
    precision, square = _PRECISIONS[rest.dtype], rest * rest
    sine = fma(rest * square, polynomial(square, precision.sin), rest).apply("copysign", rest)
    cosine = fma(square, polynomial(square, precision.cos), 1.0)
    size = where((quarters & 1).equals(0), sine, cosine)
    return where((quarters & 2).equals(0), size, -size)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Split an angle into quarter turns, of which only the low two bits count, and the rest."""
    precision = _PRECISIONS[x.dtype]
    shifted = fma(x, 2 / math.pi, precision.rounder)
    quarters, rest = Variable(_bits(shifted)), Variable(x)
    for part in precision.quarter_turn:
        rest.set(fma(shifted - precision.rounder, -part, rest))
    rest.set(where(x.equals(0), x, rest))
    is_large = abs(x) > precision.largest_angle
    with when(is_large.fold(operator.or_)):
        exact = _quarter_turns(x.to(DOUBLE)) if x.dtype == FLOAT else _huge_quarter_turns(x)
        for variable, value in zip((quarters, rest), exact, strict=True):
            variable.set(where(is_large, value.to(variable.dtype), variable))
    return quarters.get(), rest.get()


def _huge_quarter_turns(x: Value) -> tuple[Value, Value]:
    """Do `_quarter_turns` for a large float64, a lane at a time (Payne and Hanek)."""
    quarters, rests = local_array(INT, x.lanes), local_array(DOUBLE, x.lanes)
    table = constant_array(fits.TWO_OVER_PI, UINT)
    rests.write(larger(1.0, abs(x)))
    with loop(x.lanes) as lane:
        bits = rests[lane].bits_as(UINT)
        mantissa = bits & 2**52 - 1 | 2**52
        # Bits of 2 / pi before this one only add whole turns.
        first = (bits >> 52) - (1023 + 52 - 62)
        words = [table[(first >> 6).bits_as(INT) + at] for at in range(4)]
        a, b, c = (words[at].apply("fshl", words[at + 1], first) for at in range(3))
        # The quarter turns, with two bits before the point and 126 after it.
        low = mantissa * b + high_product(mantissa, c)
        high = mantissa * a + high_product(mantissa, b) + (low < mantissa * b).to(UINT)
        quarters[lane] = (high + 2**61 >> 62).bits_as(INT)
        fraction = high.apply("fshl", low, 2).bits_as(INT).to(DOUBLE)
        rests[lane] = fma((low << 2).to(DOUBLE), 2.0**-64, fraction) * (math.pi / 2**65)
    turned, rest = quarters.read(x.lanes), rests.read(x.lanes) + (x - x)
    return where(x < 0, -turned, turned), where(x < 0, -rest, rest)
