"""Standard ops on 8-bit tensors. Each dequantizes its inputs, and quantizes its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import INTEGERS
from graphrun.ops.activation import leaky_relu, sigmoid
from graphrun.ops.common import broadcast_shape
from graphrun.ops.microsoft.typed import (
    Flags,
    Integers,
    OtherQuantizedTensor,
    OutputQuantizedTensor,
    QuantizedTensor,
    Real,
    microsoft_op,
)
from graphrun.ops.pooling import average_pool, global_average_pool, max_pool
from graphrun.ops.quantization import integer
from graphrun.ops.quantization.integer import dequantized, quantized
from graphrun.ops.quantization.linear import dequantize_linear, quantize_linear
from graphrun.ops.registry import OpDefinition, Trait
from graphrun.ops.shape import concat
from graphrun.ops.softmax import softmax, softmax_flattened


@microsoft_op("QuantizeLinear", Trait.QUANTIZES)
def quantize(x: Real, scale: Real, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize_linear(x, scale, zero_point, axis=axis)


@microsoft_op("DequantizeLinear")
def dequantize(x: Tensor, scale: Real, zero_point: Tensor | None = None, *, axis: int = 1) -> Real:
    require(x.dtype in INTEGERS and x.itemsize <= 4, "its input must be integers of up to 32 bits")
    require(zero_point is None or zero_point.dtype == x.dtype, "its zero point has another dtype")
    return dequantize_linear(x, scale, zero_point, axis=axis)


def _register_binary(name: str, function: np.ufunc) -> OpDefinition[..., Tensor]:
    @microsoft_op(name, Trait.QUANTIZES)
    def binary(
        a: QuantizedTensor,
        a_scale: Real,
        a_zero_point: QuantizedTensor | None,
        b: QuantizedTensor,
        b_scale: Real,
        b_zero_point: QuantizedTensor | None,
        c_scale: Real,
        c_zero_point: QuantizedTensor | None = None,
    ) -> QuantizedTensor:
        broadcast_shape(a, b)
        c = function(dequantized(a, a_scale, a_zero_point), dequantized(b, b_scale, b_zero_point))
        return quantized(c, c_scale, c_zero_point, a.dtype)

    return binary


qlinear_add = _register_binary("QLinearAdd", np.add)
qlinear_mul = _register_binary("QLinearMul", np.multiply)


@microsoft_op("QLinearSigmoid", Trait.QUANTIZES)
def qlinear_sigmoid(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor | None,
    y_scale: Real,
    y_zero_point: QuantizedTensor | None = None,
) -> QuantizedTensor:
    return quantized(sigmoid(dequantized(x, x_scale, x_zero_point)), y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearLeakyRelu", Trait.QUANTIZES)
def qlinear_leaky_relu(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor | None,
    y_scale: Real,
    y_zero_point: QuantizedTensor | None = None,
    *,
    alpha: float = 0.01,
) -> QuantizedTensor:
    y = leaky_relu(dequantized(x, x_scale, x_zero_point), alpha=alpha)
    return quantized(y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearSoftmax", Trait.QUANTIZES)
def qlinear_softmax(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor | None,
    y_scale: Real,
    y_zero_point: QuantizedTensor,
    *,
    opset: int,
    axis: int = -1,
) -> QuantizedTensor:
    function = softmax if opset >= 13 else softmax_flattened
    y = function(dequantized(x, x_scale, x_zero_point), axis=axis)
    return quantized(y, y_scale, y_zero_point, x.dtype)


def _channels_first(layer: Callable[[Tensor], Any], x: Tensor, channels_last: int) -> Tensor:
    require(x.ndim > 2, "its input needs a batch, a channel and a spatial axis")
    return np.moveaxis(layer(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else layer(x)


@microsoft_op("QLinearGlobalAveragePool", Trait.QUANTIZES)
def qlinear_global_average_pool(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor,
    y_scale: Real,
    y_zero_point: QuantizedTensor,
    *,
    channels_last: int = 0,
) -> QuantizedTensor:
    y = _channels_first(global_average_pool, dequantized(x, x_scale, x_zero_point), channels_last)
    return quantized(y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearAveragePool", Trait.QUANTIZES)
def qlinear_average_pool(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor | None,
    y_scale: Real,
    y_zero_point: QuantizedTensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> QuantizedTensor:
    pool = partial(
        average_pool,
        kernel_shape=tuple(kernel_shape),
        count_include_pad=count_include_pad,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        pads=pads,
        strides=strides,
    )
    y = _channels_first(pool, dequantized(x, x_scale, x_zero_point), channels_last)
    return quantized(y, y_scale, y_zero_point, x.dtype)


@microsoft_op("QLinearConv", Trait.QUANTIZES)
def qlinear_conv(
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor,
    w: OtherQuantizedTensor,
    w_scale: Real,
    w_zero_point: OtherQuantizedTensor,
    y_scale: Real,
    y_zero_point: OutputQuantizedTensor,
    bias: Integers | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> OutputQuantizedTensor:
    rest = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
    window: dict[str, Any] = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "strides": strides,
    }

    def convolve(image: Tensor) -> Tensor:
        return integer.qlinear_conv(
            image, *rest, group=group, auto_pad=auto_pad, pads=pads, **window
        )

    return _channels_first(convolve, x, channels_last)


@microsoft_op("NhwcMaxPool", Trait.EXACT)
def nhwc_max_pool(
    x: QuantizedTensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> QuantizedTensor:
    window: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    pool = partial(
        max_pool, kernel_shape=tuple(kernel_shape), auto_pad=auto_pad, ceil_mode=ceil_mode, **window
    )
    return _channels_first(pool, x, channels_last=1)


@microsoft_op("QLinearConcat", Trait.QUANTIZES)
def qlinear_concat(
    y_scale: Real, y_zero_point: QuantizedTensor, *inputs: Tensor, axis: int
) -> QuantizedTensor:
    require(inputs and len(inputs) % 3 == 0, "each of its tensors needs a scale and a zero point")
    tensors, scales, zero_points = inputs[::3], inputs[1::3], inputs[2::3]
    alike = all(x.dtype == y_zero_point.dtype for x in (*tensors, *zero_points))
    require(alike, "its tensors and zero points must all have one dtype")
    y = concat(*map(dequantized, tensors, scales, zero_points), axis=axis)
    return quantized(y, y_scale, y_zero_point, y_zero_point.dtype)


@microsoft_op("QLinearWhere", Trait.QUANTIZES)
def qlinear_where(
    condition: Flags,
    x: QuantizedTensor,
    x_scale: Real,
    x_zero_point: QuantizedTensor,
    y: QuantizedTensor,
    y_scale: Real,
    y_zero_point: QuantizedTensor,
    z_scale: Real,
    z_zero_point: QuantizedTensor,
) -> QuantizedTensor:
    broadcast_shape(condition, x, y)
    choices = dequantized(x, x_scale, x_zero_point), dequantized(y, y_scale, y_zero_point)
    return quantized(np.where(condition, *choices), z_scale, z_zero_point, x.dtype)
