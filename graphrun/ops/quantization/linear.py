"""Linear quantization: real = (quantized - zero point) * scale."""

from typing import Any

import ml_dtypes
import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import FLOATS, INTEGERS, DType, dtype_name, dtype_of_code
from graphrun.ops.cast import cast_to
from graphrun.ops.common import normal_axis
from graphrun.ops.registry import Trait, op

_FLOAT32, _FLOAT64, _UINT8 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.uint8)
_REAL_DTYPES = (_FLOAT32, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def centred(values: Tensor, zero_point: Tensor | None) -> Tensor:
    """`values - zero_point` as a new float32 array. It is exact for values of up to 16 bits."""
    if zero_point is None or not zero_point.any():
        return values.astype(np.float32)
    exact = _FLOAT64 if values.itemsize > 2 else _FLOAT32
    difference: Tensor = values.astype(exact)
    difference -= zero_point.astype(exact)
    return difference.astype(np.float32, copy=False)


def encoded(steps: Tensor, zero_point: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """The quantized values `steps` from the zero point. Among integers, NaN takes the lowest."""
    if dtype in FLOATS:
        shifted = steps if zero_point is None else steps + zero_point.astype(steps.dtype)
        return cast_to(np.asarray(shifted), dtype, saturate=bool(saturate))
    # Rounding comes first: with an odd zero point added, ties would go the other way.
    bounds = ml_dtypes.iinfo(dtype)
    values = np.asarray(np.rint(steps))
    if zero_point is not None:
        values += zero_point.astype(values.dtype)
    np.clip(values, bounds.min, bounds.max, out=values)
    values[np.isnan(values)] = bounds.min
    return values.astype(dtype)


@op("QuantizeLinear", Trait.QUANTIZES, since=23)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = quantized_dtype(zero_point, output_dtype)
    division = dtype_of_code(precision) if precision else _division_dtype(scale)
    require(division in (*_REAL_DTYPES, _FLOAT64), f"it cannot divide in {dtype_name(division)}")
    scale, zero_point = _spread(x, scale, zero_point, axis, block_size)
    steps = np.asarray(x.astype(division, copy=False) / scale.astype(division))
    steps = steps if division == _FLOAT64 else steps.astype(np.float32, copy=False)
    return encoded(steps, zero_point, dtype, saturate)


@op("QuantizeLinear", since=10)
def quantize_linear_in_float32(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, **attributes: int
) -> Tensor:
    """Before opset 23 the division has no stated precision, so its result is rounded only once."""
    scale = scale.astype(np.float32) if scale.dtype in FLOATS else scale
    return quantize_linear(x, scale, zero_point, **attributes)


@op("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of_code(output_dtype) if output_dtype else scale.dtype
    require(
        dtype in _REAL_DTYPES,
        f"it cannot give {dtype_name(dtype)}. Set output_dtype to float32, float16 or bfloat16",
    )
    scale, zero_point = _spread(x, scale, zero_point, axis, block_size)
    real = centred(x, zero_point)
    real *= scale.astype(np.float32)
    return real.astype(dtype, copy=False)


@op("DynamicQuantizeLinear", Trait.QUANTIZES, since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.array(1 if high == low else (high - low) / np.float32(255), np.float32)
    zero_point = encoded(-low / scale, None, _UINT8)
    return encoded(x / scale, zero_point, _UINT8), scale, zero_point


def quantized_dtype(zero_point: Any, output_dtype: int) -> DType:
    implied = _UINT8 if zero_point is None else zero_point.dtype
    dtype = dtype_of_code(output_dtype) if output_dtype else implied
    require(
        zero_point is None or dtype == implied,
        f"its output_dtype is {dtype_name(dtype)}, but its zero point is {dtype_name(implied)}",
    )
    fits = dtype.itemsize <= 2 if dtype in INTEGERS else dtype in FLOATS and dtype.itemsize == 1
    require(fits, f"it cannot quantize to {dtype_name(dtype)}")
    return dtype


def _division_dtype(scale: Tensor) -> DType:
    """The scale's own dtype or, if that cannot hold a quotient, a float that holds the scale."""
    if scale.dtype in _REAL_DTYPES:
        return scale.dtype
    return _FLOAT64 if scale.dtype in INTEGERS else _FLOAT32


def _spread(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int
) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point, shaped to broadcast against `x`."""
    require(block_size >= 0, f"its block_size is {block_size}, but cannot be negative")
    spread_scale = _spread_one(x, scale, axis, block_size)
    if zero_point is None:
        return spread_scale, None
    matching = zero_point.shape == scale.shape or zero_point.size == scale.size == 1
    require(matching, "its scale and its zero point must have the same shape")
    return spread_scale, _spread_one(x, zero_point, axis, block_size)


def _spread_one(x: Tensor, values: Tensor, axis: int, block_size: int) -> Tensor:
    if values.size == 1 and (values.ndim == 0 or (values.ndim == 1 and not block_size)):
        return values.reshape(())
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    if not block_size:
        require(values.shape == (length,), f"it needs 1 scale, or {length} for axis {axis}")
        return values.reshape(length, *[1] * (x.ndim - axis - 1))
    shape = (*x.shape[:axis], -(-length // block_size), *x.shape[axis + 1 :])
    require(values.shape == shape, f"for blocks of {block_size}, its scale must be {list(shape)}")
    return values.take(np.arange(length) // block_size, axis)
