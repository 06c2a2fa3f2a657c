"""Between quantized integers and the real numbers that they stand for."""

import math
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.importers.tflite.ops.table import tflite_op
from graphrun.importers.tflite.tensors import Quantization
from graphrun.ir.builder import Builder, Var


@tflite_op("DEQUANTIZE")
def dequantize(b: Builder, x: Var, *, source: Quantization | None) -> Var:
    if source is None:
        return x.astype(np.float32)
    # The int64 bias of an int16 op fits int32 only as a rule, and DequantizeLinear takes no int64.
    if source.dtype == np.int64:
        return x.astype(np.float32) * list(source.scales)
    scale, zero_point, attributes = _parameters(source)
    return b.DequantizeLinear(x.astype(zero_point.dtype), scale, zero_point, **attributes)


@tflite_op("QUANTIZE")
def quantize(
    b: Builder, x: Var, *, target: Quantization | None, source: Quantization | None = None
) -> Var:
    if target is None:
        raise GraphrunError("its result has no scale.")
    if target.dtype == np.int32 and source:
        return _requantized_to_int32(b, x, source, target)
    require(target.dtype.itemsize <= 2, f"it cannot quantize {x.dtype} to {target.dtype}.")
    scale, zero_point, attributes = _parameters(target)
    return b.QuantizeLinear(dequantize(b, x, source=source), scale, zero_point, **attributes)


def _requantized_to_int32(b: Builder, x: Var, source: Quantization, target: Quantization) -> Var:
    """Rescale to int32, which QuantizeLinear cannot give, rounding twice as LiteRT does."""
    fraction, exponent = math.frexp(source.scales[0] / target.scales[0])
    multiplier = round(fraction * 2**31) * 2.0 ** (max(exponent, 0) - 31)
    product = b.Floor((x.astype(np.float64) - source.zero_points[0]) * multiplier + 0.5)
    shifted = b.Sign(product) * b.Floor(abs(product) * 2.0 ** min(exponent, 0) + 0.5)
    return (shifted + target.zero_points[0]).astype(np.int32)


def nudge_ties(b: Builder, mean: Var, target: Quantization | None, terms: int) -> Var:
    """Nudge a mean so that QuantizeLinear rounds a tie away from the integer 0, as LiteRT does.

    One in four means of four integers is a tie. The nudge is too small to carry any other mean of
    that many `terms` past a half.
    """
    if target is None:
        return mean
    scale, zero_point = target.scales[0], target.zero_points[0]
    nudge = np.float32(scale / (4 * terms))
    return mean + b.Where(mean > -zero_point * scale, nudge, -nudge)


def _parameters(quantization: Quantization) -> tuple[Any, Any, dict[str, int]]:
    scales = np.array(quantization.scales, np.float32)
    zero_points = np.array(quantization.zero_points).astype(quantization.dtype)
    if scales.size == 1:
        return scales.reshape(()), zero_points.reshape(()), {}
    return scales, zero_points, {"axis": quantization.axis}


@tflite_op("FAKE_QUANT")
def fake_quant(b: Builder, x: Var, *, min: float, max: float, num_bits: int) -> Var:
    """Round to `num_bits` bits and back. The range is nudged so that 0 is one of its steps."""
    require(min < max and 2 <= num_bits <= 16, "its range or its number of bits is not valid.")
    steps = 2**num_bits - 1
    scale = np.float32(max - min) / np.float32(steps)
    low = -np.clip(np.floor(0.5 - min / scale), 0, steps) * scale
    clipped = b.Clip(x, float(low), float(low + steps * scale))
    return b.Floor((clipped - float(low)) / float(scale) + 0.5) * float(scale) + float(low)
