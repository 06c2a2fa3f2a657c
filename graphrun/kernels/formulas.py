"""Elementwise ops on vectors, and chains of them. A kernel applies a formula as it stores.

`compiler/fusion/pointwise.py` says which op each one stands for.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrun.kernels import maths, powers
from graphrun.kernels.language import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    Number,
    Value,
    cpu,
    fma,
    larger,
    smaller,
    where,
)
from graphrun.kernels.language.halves import HALVES, narrowed, widened

# An index that is out of every range.
_OUT_OF_RANGE = 1 << 62
# Added to a small float, it rounds that to an integer, which the sum's low bits then hold.
_ROUNDER = 1.5 * 2**23


class Term(NamedTuple):
    """One step of a chain. `arguments` index the chain's inputs and then its earlier terms."""

    function: Callable[..., Value]
    arguments: tuple[int | None, ...]
    options: tuple[tuple[str, Any], ...] = ()


class Chain(NamedTuple):
    """A formula made of others. Its result is that of its last term."""

    terms: tuple[Term, ...]

    def __call__(self, *inputs: Value) -> Value:
        values = list(inputs)
        for function, arguments, options in self.terms:
            given = (None if at is None else values[at] for at in arguments)
            values.append(function(*given, **dict(options)))
        return values[-1]


class Nested(NamedTuple):
    """`outer`, with its first input computed by `inner` from the first `taken` inputs."""

    inner: "Formula"
    taken: int
    outer: "Formula"

    def __call__(self, *inputs: Value) -> Value:
        return self.outer(self.inner(*inputs[: self.taken]), *inputs[self.taken :])


Formula: TypeAlias = Callable[..., Value] | Chain | Nested


def identity(x: Value) -> Value:
    return x


def cast(x: Value, *, dtype: np.dtype[Any], half: np.dtype[Any] | None = None) -> Value:
    """Convert to `dtype`. With `half`, `x` holds the bits of that 16-bit float."""
    x = x if half is None else widened(x, half)
    return narrowed(x, dtype) if dtype in HALVES else x.to(dtype)


def total(first: Value, *rest: Value) -> Value:
    return sum(rest, first)


def mean(*values: Value) -> Value:
    return total(*values) / len(values)


def largest(*values: Value) -> Value:
    return reduce(maths.maximum, values)


def smallest(*values: Value) -> Value:
    return reduce(maths.minimum, values)


def equal(a: Value, b: Value) -> Value:
    return a.equals(b)


def is_nan(x: Value) -> Value:
    return x.is_nan()


def is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    below, above = x.equals(-math.inf), x.equals(math.inf)
    return below & bool(detect_negative) | above & bool(detect_positive)


def bit_cast(x: Value, *, dtype: np.dtype[Any], to: int) -> Value:
    return x.to(dtype) if BOOL in (x.dtype, dtype) else x.bits_as(dtype)


def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    """Compute BitShift. An amount that is negative or too large shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (amount >= 0) & (amount <= last)
    if direction == "LEFT":
        return where(fits, x << amount, 0)
    return where(fits, x >> amount, x >> last >> 1)


def square(x: Value) -> Value:
    return x * x


def squared_distance(x: Value, centre: Value) -> Value:
    return square(x - centre)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def reciprocal(x: Value) -> Value:
    return 1 / x


def unary(x: Value, *, name: str) -> Value:
    """Apply the LLVM intrinsic of that name."""
    return x.apply(name)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x) if x.dtype.kind != "u" else x)


def power(x: Value, y: Value, *, exponent: float) -> Value:
    """Raise `x` to a constant `y`, which equals `exponent`: a half, or a small whole number."""
    if x.dtype.kind != "f" and exponent < 1:
        return powers.power(x, y)
    if abs(exponent) == 0.5:  # Unlike a root, a power of -0 or -inf has no sign.
        product = where(x.equals(-math.inf), math.inf, abs(x.apply("sqrt")))
    else:
        product = reduce(operator.mul, [x] * abs(int(exponent)))
    return product if exponent > 0 else 1 / product


def affine(x: Value, scale: Value, shift: Value) -> Value:
    return fma(x, scale, shift)


def scaled_sum(x: Value, y: Value | None = None, *, alpha: float, beta: float) -> Value:
    """Finish a Gemm. Integers stay exact under whole factors, and else go by way of float64."""

    def scaled(term: Value, factor: float) -> Value:
        if term.dtype.kind == "f":
            return term * factor
        if not float(factor).is_integer():
            return term.to(DOUBLE) * factor
        return term * (int(factor) % 2 ** (8 * term.dtype.itemsize))

    terms = [scaled(x, alpha), *([] if y is None else [scaled(y, beta)])]
    common = np.result_type(*[term.dtype for term in terms])
    return total(*[term.to(common) for term in terms]).to(x.dtype)


def standardize(x: Value, mean: Value, scale: Value, shift: Value) -> Value:
    return fma(x - mean.to(x.dtype), scale.to(x.dtype), shift.to(x.dtype))


def inverse_deviation(variance: Value, scale: Value, epsilon: Value) -> Value:
    """Return a normalization's factor: `scale` over the standard deviation."""
    return scale / (variance + epsilon).apply("sqrt")


def scaled_as(x: Value, scale: Value) -> Value:
    """Multiply in the wider of the two dtypes, for a result in that of `scale`."""
    wider = np.result_type(x.dtype, scale.dtype)
    return (x.to(wider) * scale.to(wider)).to(scale.dtype)


def over_norm(x: Value, norm: Value) -> Value:
    return x / where(norm.equals(0), math.inf, norm)


def z_score(x: Value, mean: Value, deviation: Value, *, epsilon: float) -> Value:
    return (x - mean) / (deviation + epsilon)


def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Clamp `x`. A bound that is left out is the dtype's last finite value."""
    limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    clipped = smaller(
        limits.max if high is None else high, larger(limits.min if low is None else low, x)
    )
    for bound in (low, high):
        if bound is not None:  # 0 or NaN, and worked out before the loop if it is a scalar.
            clipped = clipped + where(bound.is_nan(), bound, 0)
    return clipped


def relu(x: Value) -> Value:
    return larger(0, x)


def prelu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


def leaky_relu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, x * alpha, x)


def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


def shrink(x: Value, *, bias: float, lambd: float) -> Value:
    if x.dtype.kind == "f":
        return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))
    bound = math.floor(lambd)
    below, above = _is_less(x, -bound), ~_is_less(x, bound + 1)
    return where(below, _integer_plus(x, bias), where(above, _integer_plus(x, -bias), 0))


def _is_less(x: Value, bound: int) -> Value:
    """Compare integers with a number that their dtype may not hold."""
    limits = np.iinfo(x.dtype)
    return x < max(bound, limits.min) if bound <= limits.max else x.equals(x)


def _integer_plus(x: Value, amount: float) -> Value:
    """Add a float to integers, exactly, and then round toward zero."""
    whole = math.floor(amount)
    floored = x + whole % 2 ** (8 * x.dtype.itemsize)
    return floored if whole == amount else floored + _is_less(x, -whole).to(x.dtype)


def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


def expm1(x: Value) -> Value:
    return where(x > 40, maths.exp(x), maths.expm1(smaller(40.0, x))).apply("copysign", x)


def celu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, expm1(x / alpha) * alpha, x)


def elu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, maths.expm1(smaller(0.0, x)) * alpha, x)


def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return elu(x, alpha=alpha) * gamma


def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return maths.clamp(x * alpha + beta, 0.0, 1.0)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


def swish(x: Value, *, alpha: float) -> Value:
    return x * maths.sigmoid(x * alpha)


def mish(x: Value) -> Value:
    return x * maths.tanh(maths.softplus(x))


def erf(x: Value) -> Value:
    return maths.erf(x if x.dtype.kind == "f" else x.to(DOUBLE)).to(x.dtype)


def gelu(x: Value) -> Value:
    return 0.5 * x * (1 + maths.erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Value) -> Value:
    return x * maths.sigmoid(x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def gated(gate: Value, value: Value, *, activation: Formula) -> Value:
    return activation(gate) * value


def quantize(
    x: Value, scale: Value, zero: Value | None = None, *, dtype: np.dtype[Any], tame: bool = False
) -> Value:
    """Compute QuantizeLinear.

    A `tame` scale is positive, and so near 1 that no product with it under- or overflows.
    """
    if scale.dtype.kind != "f":  # Then the quotient is taken in float64.
        steps = _clamped((x.to(DOUBLE) / scale.to(DOUBLE)).apply("rint").to(FLOAT), zero, dtype)
    else:
        steps = _in_units_of_scale(x.to(FLOAT), scale.to(FLOAT), zero, dtype, tame)
    return _round_to_integer(steps, zero, dtype)


def round_trip(
    x: Value, scale: Value, zero: Value | None = None, *, dtype: np.dtype[Any], tame: bool = False
) -> Value:
    """Quantize and dequantize with the same parameters, as fake quantization does."""
    return (_in_units_of_scale(x.to(FLOAT), scale, zero, dtype, tame) + _ROUNDER - _ROUNDER) * scale


def _in_units_of_scale(
    x: Value, scale: Value, zero: Value | None, dtype: np.dtype[Any], tame: bool
) -> Value:
    """Return `x / scale`, clamped to the quantized range and not yet rounded."""
    if not (tame and cpu().has("avx512vl")):
        return _clamped(x / scale, zero, dtype)
    # Wide divisions are slow. One fused correction gives the same quotient to the last bit.
    x, inverse = _clamped(x, zero, dtype, scale), 1 / scale
    guess = x * inverse
    return fma(fma(-guess, scale, x), inverse, guess)


def _clamped(x: Value, zero: Value | None, dtype: np.dtype[Any], step: Number = 1.0) -> Value:
    """Clamp to what integers of at most 16 bits can stand for. NaN becomes the lowest."""
    limits, shift = np.iinfo(dtype), 0.0 if zero is None else zero.to(FLOAT)
    return smaller(larger(x, (limits.min - shift) * step), (limits.max - shift) * step)


def _round_to_integer(steps: Value, zero: Value | None, dtype: np.dtype[Any]) -> Value:
    """Round to even, add the zero point, and convert to `dtype`."""
    quantized = (steps + _ROUNDER).bits_as(INT32)
    return (quantized if zero is None else quantized + zero.to(INT32)).to(dtype)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    return (x.to(INT32) if zero is None else x.to(INT32) - zero.to(INT32)).to(FLOAT) * scale


def dynamic_scale(low: Value, high: Value) -> Value:
    """Return the scale that spreads a range over the 256 values of a byte."""
    return where(low.equals(high), 1.0, (high - low) / 255)


def subtract_zero_point(quantized: Value, zero: Value, *, dtype: np.dtype[Any]) -> Value:
    return (quantized.to(INT32) - zero.to(INT32)).to(dtype)


def unsigned(quantized: Value) -> Value:
    """Return an int8 as the uint8 that is 128 more."""
    byte = np.dtype("uint8")
    return quantized if quantized.dtype == byte else quantized.to(byte) ^ 128


def correct_for_zero_point(total: Value, zero: Value, weight_sum: Value) -> Value:
    """Subtract the activations' zero point's share from an integer product."""
    return total - unsigned(zero).to(INT32) * weight_sum


def dynamic_zero_point(low: Value, scale: Value) -> Value:
    """Return DynamicQuantizeLinear's zero point, for a range that starts at `low`."""
    return quantize(-low, scale, dtype=np.dtype("uint8"))


def scale_sums(total: Value, a_scale: Value, b_scale: Value) -> Value:
    """Dequantize an integer product."""
    return total.to(FLOAT) * (a_scale * b_scale)


def requantize(total: Value, scale: Value, zero: Value) -> Value:
    """Scale an integer product into the output's quantized range."""
    return _round_to_integer(_clamped(total.to(FLOAT) * scale, zero, zero.dtype), zero, zero.dtype)


def combined_scale(a: Value, b: Value, result: Value) -> Value:
    return a * b / result


def with_options(function: Callable[..., Value], inputs: int, **options: Any) -> Chain:
    """Return `function` of so many inputs, with its keywords filled in, as a formula."""
    return Chain((Term(function, tuple(range(inputs)), tuple(options.items())),))


def quantized_binary(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    adds: bool,
) -> Value:
    """Compute QLinearAdd or, without `adds`, QLinearMul."""
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    return quantize(left + right if adds else left * right, scale, zero, dtype=a.dtype)


def trilu(x: Value, row: Value, column: Value, diagonal: Value, *, upper: bool) -> Value:
    """Keep the elements of one triangle, and zero the rest."""
    return where(column - row >= diagonal if upper else column - row <= diagonal, x, 0)


def weighted_loss(log_probability: Value, weight: Value, is_ignored: Value) -> Value:
    return where(is_ignored, 0.0, -log_probability * weight)


def is_zero(x: Value) -> Value:
    return x.equals(0)


def is_endless(start: Value, limit: Value, step: Value) -> Value:
    return ~((limit - start) / step < math.inf)


def range_length(start: Value, limit: Value, step: Value) -> Value:
    """Return the length of a Range of floats, capped at one that no memory holds."""
    return maths.clamp((limit - start) / step, 0.0, 2.0**56).apply("ceil").to(INT)


def range_element(place: Value, start: Value, step: Value) -> Value:
    """Return element number `place` of a Range."""
    return start + place.to(start.dtype) * step


def reversed_index(time: Value, length: Value) -> Value:
    """Return the step that ReverseSequence reads. A negative length gives one out of range."""
    return where(length < 0, _OUT_OF_RANGE, where(time < length, length - 1 - time, time))
