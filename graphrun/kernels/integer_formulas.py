"""The formulas around a product of 8-bit integers."""

from graphrun.kernels.formulas import unsigned
from graphrun.kernels.language import INT32, Value, smaller
from graphrun.kernels.language.special import INT16


def at_most_zero(x: Value) -> Value:
    """Return the smaller of `x` and 0. A NaN stays."""
    return smaller(0, x)


def unsigned_as_int16(quantized: Value) -> Value:
    """Return `unsigned(quantized)` as an int16."""
    return unsigned(quantized).to(INT16)


def signed(quantized: Value) -> Value:
    """Return a byte as an int32 from -128 to 127. A uint8 is lowered by 128."""
    return unsigned(quantized).to(INT32) - 128


def as_word(*quantized: Value) -> Value:
    """Pack four bytes, made `signed`, into an int32."""
    first, *rest = ((signed(byte) & 0xFF) << 8 * at for at, byte in enumerate(quantized))
    return sum(rest, first)


def correct_for_weight_zero_point(total: Value, zero: Value, left_sum: Value) -> Value:
    """Subtract the weights' zero point's share from an integer product."""
    return total - signed(zero) * left_sum


def centred_sum(total: Value, zero: Value, weight_sum: Value) -> Value:
    """Return a float sum of products of bytes as an int32, less the share of their zero point."""
    return total.to(INT32, fits=True) - zero.to(INT32) * weight_sum.to(INT32)
