"""Quantization-aware training, as QuantizeLinear and DequantizeLinear, and quantized weights."""

from dataclasses import dataclass

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import fixed, rank_of
from graphrun.importers.tensorflow.ops.table import DT_FLOAT, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ops import BoundOp
from graphrun.ops.portable import shared_dtype

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "MatMul")
_AFTER_A_PRODUCT = ("Add", "BatchNormalization", "Clip", "Relu", "Reshape", "Transpose")


@dataclass(frozen=True)
class _Grid:
    """The values `(q - zero) * scale`, for the integers `q` from `least` to `most`.

    `scale` and `zero` are scalars, or vary along `axis` and broadcast against the tensor.
    """

    scale: Var
    zero: Var
    least: int
    most: int
    axis: int = -1


def _rounded(b: Builder, x: Var, steps: Var, grid: _Grid) -> Var:
    """Round `x` to the grid. `steps` is `q - zero`, rounded and clamped just as TensorFlow does.

    A grid that ONNX's integers can hold, and that is known before the run, gives a QDQ pair.
    """
    scale, zero = grid.scale.constant, grid.zero.constant
    fitting = (np.iinfo(t) for t in (np.uint8, np.int8, np.uint16, np.int16))
    integers = next((t for t in fitting if t.min <= grid.least and grid.most <= t.max), None)
    if scale is None or zero is None or not integers or scale.dtype != np.float32:
        return steps * grid.scale
    if not (scale >= np.finfo(np.float32).tiny).all():
        return steps * grid.scale
    shape, axis = ((), None) if scale.size == 1 else ((-1,), grid.axis)
    zeros = np.broadcast_to(zero, scale.shape).astype(integers.dtype)
    parameters = scale.reshape(shape), zeros.reshape(shape)
    if x.constant is not None:
        return b.DequantizeLinear(
            (steps + grid.zero).astype(integers.dtype), *parameters, axis=axis
        )
    if _needs_own_rounding(b, x, scale):
        x = steps * grid.scale
    elif (grid.least, grid.most) != (integers.min, integers.max):
        low, high = ((end - grid.zero) * grid.scale for end in (grid.least, grid.most))
        x = b.Min(b.Max(x, low), high) if shape else b.Clip(x, b.Squeeze(low), b.Squeeze(high))
    return b.DequantizeLinear(b.QuantizeLinear(x, *parameters, axis=axis), *parameters, axis=axis)


def _needs_own_rounding(b: Builder, x: Var, scale: Tensor) -> bool:
    """Whether QuantizeLinear alone could take `x` to another step than TensorFlow does.

    It breaks ties otherwise. A layer's sum of products ties only by an accident of its own
    rounding, unless the scales are powers of two, so there it follows directly and can be fused.
    But onnxruntime would round a dense layer's bias in order to fuse it.
    """
    node, has_bias = _producer(b, x.name), False
    while node and node.op in _AFTER_A_PRODUCT:
        has_bias |= node.op == "Add"
        node = _producer(b, node.inputs[0])
    if not node or node.op not in _PRODUCTS or (has_bias and node.op == "MatMul"):
        return True
    return bool((np.frexp(scale)[0] == 0.5).all())


def _producer(b: Builder, name: str) -> Node | None:
    return next((node for node in reversed(b.nodes) if name in node.outputs), None)


def weights_for(b: Builder, x: Var, weights: Var) -> Var:
    """The right operand of a matrix product, as floats unless `x` is quantized to 8 bits as well.

    Given quantized weights alone, onnxruntime would quantize `x` of its own accord.
    """
    node = None if weights.constant is not None else _producer(b, weights.name)
    if not node or node.op != "DequantizeLinear":
        return weights
    operands = [b.var(name).constant for name in node.inputs]
    if any(operand is None for operand in operands):
        return weights
    left = _producer(b, x.name)
    if left and left.op == node.op and b.var(left.inputs[0]).dtype in (np.int8, np.uint8):
        return weights
    return b.Constant(value=BoundOp(node)(operands)[0])


@tf_op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    b: Builder, x: Var, low: Var, high: Var, *, num_bits: int = 8, narrow_range: bool = False
) -> Var:
    """Round to a range that is nudged so that 0 is one of its steps. An empty one gives zeros."""
    require(2 <= num_bits <= 16, "its num_bits must be from 2 to 16.")
    least, most = int(narrow_range), 2**num_bits - 1
    is_empty = b.Equal(low, high)
    width = b.Where(is_empty, 1, high - low)
    scale, inverse = width / (most - least), (most - least) / width
    zero = b.Floor(b.Clip(least - low / scale, least, most) + 0.5)
    start, end = (least - zero) * scale, (most - zero) * scale
    steps = b.Floor((b.Max(b.Min(x, end), start) - start) * inverse - (zero - least) + 0.5)
    return _rounded(b, x, steps, _Grid(b.Where(is_empty, 0, scale), zero, least, most))


@tf_op("FakeQuantWithMinMaxArgs")
def fake_quant_by_attributes(
    b: Builder,
    x: Var,
    *,
    min: float = -6,
    max: float = 6,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Var:
    low, high = b.constant(min, np.float32), b.constant(max, np.float32)
    return fake_quant(b, x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@tf_op("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    b: Builder,
    x: Var,
    low: Var,
    high: Var,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Var:
    """Round to the finest steps, symmetric about 0, that cover the range. An axis of -1 is none."""
    require(0 < num_bits < 63, "its num_bits must be from 1 to 62.")
    most = 2 ** (num_bits - signed_input) - 1
    least = -most - (not narrow_range) if signed_input else 0
    if not range_given:
        others = None if axis == -1 else [at for at in range(rank_of(x)) if at != axis]
        low, high = (
            b.emit(op, x, others, keepdims=others is not None) if others != [] else x
            for op in ("ReduceMin", "ReduceMax")
        )
    elif axis != -1:
        low, high = (b.Reshape(end, [-1, *[1] * (rank_of(x) - axis - 1)]) for end in (low, high))
    largest = np.finfo(shared_dtype(x)).max
    from_low = b.Where(least * low > 0, least / low, largest)
    from_high = b.Where(most * high > 0, most / high, largest)
    scale = b.Where(from_low < from_high, low / least, high / most)
    scaled = x * b.Min(from_low, from_high)
    steps = b.Floor(scaled + 0.5) if round_mode == "HALF_UP" else b.Round(scaled)
    grid = _Grid(scale, b.constant(0, x.dtype), least, most, axis)
    if range_given:
        return _rounded(b, x, b.Clip(steps, least, most), grid)
    # Nothing is clamped, so a negative number stays one even if the input is called unsigned.
    return _rounded(b, x, steps, grid) if signed_input else steps * scale


@tf_op("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    b: Builder,
    x: Var,
    low: Var,
    high: Var,
    num_bits: Var,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Var:
    return quantize_and_dequantize(
        b,
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=fixed(num_bits, "num_bits").item(),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@tf_op("Dequantize")
def dequantize(
    b: Builder,
    x: Var,
    low: Var,
    high: Var,
    *,
    mode: str = "MIN_COMBINED",
    axis: int = -1,
    dtype: int = DT_FLOAT,
) -> Var:
    """Turn weights back into floats, as TensorFlow 1's `quantize_weights` stored them."""
    is_plain = x.dtype == np.uint8 and mode != "SCALED" and axis == -1
    require(is_plain, "only quint8 with one range is supported, and not the mode SCALED.")
    scale = (high - low) / 255
    if mode == "MIN_FIRST":  # The minimum moves to a multiple of the scale, away from 0 at a tie.
        nudged = b.Sign(low) * b.Floor(abs(low / scale) + 0.5) * scale
        low = b.Where(b.Equal(scale, 0), low, nudged)
    return (x.astype(np.float32) * scale + low).astype(dtype_of(dtype))
