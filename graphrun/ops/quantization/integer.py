"""Matrix products and convolutions of 8-bit integers.

They go through BLAS for its speed, and are exact all the same: a float holds every integer up to a
bound, and no sum here is let past it. The results wrap at 32 bits, as the spec allows.
"""

from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import FLOATS, DType
from graphrun.limits import check_deadline
from graphrun.ops.common import Shape, Shaped
from graphrun.ops.convolution import conv, conv_shape, with_bias
from graphrun.ops.linalg import matmul, matmul_shape, product_shape
from graphrun.ops.quantization.linear import centred, encoded
from graphrun.ops.registry import Trait, op, shape_function

_EXACT_IN_FLOAT32 = 2**24


def per_row(values: Tensor, a: Tensor) -> Tensor:
    """A scale or zero point of a product's left operand, shaped to broadcast against it."""
    return _per_line(values[:, None] if values.ndim == 1 else values, a, -1, "row")


def per_column(values: Tensor, b: Tensor) -> Tensor:
    """A scale or zero point of a product's right operand, shaped to broadcast against it."""
    return _per_line(values[None] if values.ndim == 1 else values, b, -2, "column")


def per_tensor(values: Tensor) -> Tensor:
    require(values.size == 1, f"it needs a single scale or zero point, not {list(values.shape)}")
    return values.reshape(())


def dequantized(values: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """Dequantize to float32, with a single scale and zero point."""
    real = centred(values, None if zero_point is None else per_tensor(zero_point))
    real *= per_tensor(scale)
    return real


def quantized(real: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    """Quantize with a single scale and zero point."""
    steps = real / per_tensor(scale).astype(np.float32)
    return encoded(steps, None if zero_point is None else per_tensor(zero_point), dtype)


def _per_line(values: Tensor, matrix: Tensor, summed_axis: int, line: str) -> Tensor:
    if values.size == 1:
        return values.reshape(())
    sizes = zip(values.shape[::-1], matrix.shape[::-1], strict=False)
    fits = values.ndim <= matrix.ndim and all(size in (1, full) for size, full in sizes)
    require(
        fits and values.shape[summed_axis] == 1,
        f"a scale or zero point must be single, or one for each {line} of {list(matrix.shape)}",
    )
    return values


def _largest_offset(values: Tensor, zero_point: Tensor | None) -> int:
    """How far a value of this dtype can lie from the zero point."""
    bounds = np.iinfo(values.dtype)
    zero = np.zeros(1, int) if zero_point is None else zero_point.astype(int)
    return int(np.maximum(bounds.max - zero, zero - bounds.min).max(initial=1))


def _factors(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None
) -> tuple[Tensor, Tensor]:
    matmul_shape(a.shape, b.shape)
    return (
        centred(a, None if a_zero_point is None else per_row(a_zero_point, a)),
        centred(b, None if b_zero_point is None else per_column(b_zero_point, b)),
    )


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    left, right = _factors(a, b, a_zero_point, b_zero_point)
    step = _EXACT_IN_FLOAT32 // (
        _largest_offset(a, a_zero_point) * _largest_offset(b, b_zero_point)
    )

    def partial_sums(start: int) -> Tensor:
        check_deadline()
        part = slice(start, start + step)
        rows = right[part] if right.ndim == 1 else right[..., part, :]
        return matmul(left[..., part], rows).astype(np.int32)

    sums = partial_sums(0)
    for start in range(step, a.shape[-1], step):
        sums += partial_sums(start)
    return sums


def scaled_sums(sums: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """The real product of `a` and `b` as float32, from the integer one."""
    row_scale, column_scale = per_row(a_scale, a), per_column(b_scale, b)
    scale = row_scale.astype(np.float32) * column_scale.astype(np.float32)
    if scale.ndim and min(a.ndim, b.ndim) == 1:  # The product has lost the vector's axis.
        scale = scale.squeeze(-2 if a.ndim == 1 else -1)
    return np.multiply(sums, scale, dtype=np.float32)


shape_function(matmul_integer)(product_shape)


@op("QLinearMatMul", Trait.QUANTIZES, since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    if a.dtype in FLOATS or b.dtype in FLOATS:
        sums = matmul(*_factors(a, b, a_zero_point, b_zero_point))
    else:
        sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    y = scaled_sums(sums, a, a_scale, b, b_scale)
    return quantized(y, y_scale, y_zero_point, y_zero_point.dtype)


def _per_map(values: Tensor, maps: int, axes_after: int) -> Tensor:
    """A scale or zero point of a convolution's weights."""
    fits = values.size == 1 or values.shape == (maps,)
    require(fits, f"its weights need 1 scale or zero point, or {maps}, not {list(values.shape)}")
    return values.reshape(values.size, *[1] * axes_after)


@op("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    require(w.ndim > 2, f"its weights need rank 3 or more, not {w.ndim}")
    image = centred(x, None if x_zero_point is None else per_tensor(x_zero_point))
    kernel = centred(
        w, None if w_zero_point is None else _per_map(w_zero_point, len(w), w.ndim - 1)
    )
    heaviest = np.abs(kernel).sum(tuple(range(1, w.ndim)), np.float64).max(initial=0)
    if _largest_offset(x, x_zero_point) * heaviest <= _EXACT_IN_FLOAT32:
        return conv(image, kernel, **geometry).astype(np.int32)
    sums = conv(image.astype(np.float64), kernel.astype(np.float64), **geometry)
    return sums.astype(np.int64).astype(np.int32)


shape_function(conv_integer)(conv_shape)


@op("QLinearConv", Trait.QUANTIZES, since=10)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = with_bias(conv_integer(x, w, x_zero_point, w_zero_point, **geometry), bias)
    scale = per_tensor(x_scale) * _per_map(w_scale, len(w), w.ndim - 2) / per_tensor(y_scale)
    steps = np.multiply(sums, scale, dtype=np.float32)
    return encoded(steps, per_tensor(y_zero_point), y_zero_point.dtype)


@shape_function(qlinear_conv)
def qlinear_conv_shape(x: Shaped, *others: Any, **attributes: Any) -> Shape:
    return conv_shape(x, others[2], **attributes)
