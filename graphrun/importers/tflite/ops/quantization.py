"""Between codes and the numbers that they stand for."""

from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.tflite.ops.table import tflite_op
from graphrun.importers.tflite.tensors import Quantization
from graphrun.ir.builder import Builder, Var


@tflite_op("DEQUANTIZE")
def dequantize(b: Builder, x: Var, *, source: Quantization | None) -> Var:
    if source is None:
        return x.astype(np.float32)
    # The int64 bias of an int16 op fits int32 only as a rule, and ONNX has no such codes.
    if source.dtype == np.int64:
        return x.astype(np.float32) * list(source.scales)
    scale, zero_point, attributes = _parameters(source)
    return b.DequantizeLinear(x.astype(zero_point.dtype), scale, zero_point, **attributes)


@tflite_op("QUANTIZE")
def quantize(
    b: Builder, x: Var, *, target: Quantization | None, source: Quantization | None = None
) -> Var:
    require(target and target.dtype.itemsize <= 2, "its result must be codes of up to 16 bits.")
    assert target
    scale, zero_point, attributes = _parameters(target)
    return b.QuantizeLinear(dequantize(b, x, source=source), scale, zero_point, **attributes)


def with_ties_broken(b: Builder, mean: Var, target: Quantization | None, terms: int) -> Var:
    """LiteRT rounds a mean of codes away from the code 0, and QuantizeLinear would round to even.

    One in four means of four codes is such a tie. So a mean of that many `terms` moves outwards,
    by too little to carry any other past a half.
    """
    if target is None:
        return mean
    (scale,), (zero_point,) = target.scales, target.zero_points
    nudge = np.float32(scale / (4 * terms))
    return mean + b.Where(mean > -zero_point * scale, nudge, -nudge)


def _parameters(quantization: Quantization) -> tuple[Any, Any, dict[str, int]]:
    # ONNX has codes of two bits only in later opsets.
    dtype = np.dtype(np.int8) if quantization.dtype.name == "int2" else quantization.dtype
    scales = np.array(quantization.scales, np.float32)
    zero_points = np.array(quantization.zero_points, dtype)
    if scales.size == 1:
        return scales.reshape(()), zero_points.reshape(()), {}
    return scales, zero_points, {"axis": quantization.axis}


@tflite_op("FAKE_QUANT")
def fake_quant(b: Builder, x: Var, *, min: float, max: float, num_bits: int) -> Var:
    """The range is nudged so that 0 has a code."""
    require(min < max and 2 <= num_bits <= 16, "its range or its number of bits is not valid.")
    steps = 2**num_bits - 1
    scale = np.float32(max - min) / np.float32(steps)
    low = -np.clip(np.floor(0.5 - min / scale), 0, steps) * scale
    clipped = b.Clip(x, float(low), float(low + steps * scale))
    return b.Floor((clipped - float(low)) / float(scale) + 0.5) * float(scale) + float(low)
