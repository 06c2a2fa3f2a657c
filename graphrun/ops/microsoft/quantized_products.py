"""Matrix products with 8-bit operands, fused with their scaling."""

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.ops.microsoft.fused import biased
from graphrun.ops.microsoft.typed import (
    Integers,
    OtherQuantizedTensor,
    OutputQuantizedTensor,
    QuantizedTensor,
    Real,
    microsoft_op,
)
from graphrun.ops.operands import check_broadcasts, check_rank
from graphrun.ops.quantization.integer import matmul_integer, quantized, scaled_sums
from graphrun.ops.quantization.linear import dynamic_quantize_linear
from graphrun.ops.registry import Trait


@microsoft_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: QuantizedTensor,
    b: OtherQuantizedTensor,
    a_scale: Real,
    b_scale: Real,
    a_zero_point: QuantizedTensor | None = None,
    b_zero_point: OtherQuantizedTensor | None = None,
    bias: Real | None = None,
) -> Real:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    if a_scale.size > 1 and b_scale.size == 1 and a_scale.shape[-1] > 1:
        # The optimizer takes the scales from a Mul, in whichever order that has them.
        a_scale, b_scale = b_scale, a_scale
    return biased(scaled_sums(sums, a, a_scale, b, b_scale), bias)


@microsoft_op("DynamicQuantizeMatMul", Trait.QUANTIZES)
def dynamic_quantize_matmul(
    a: Real,
    b: QuantizedTensor,
    b_scale: Real,
    b_zero_point: QuantizedTensor | None = None,
    bias: Real | None = None,
) -> Real:
    a_quantized, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(a_quantized, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft_op("QGemm", Trait.QUANTIZES)
def quantized_gemm(
    a: QuantizedTensor,
    a_scale: Real,
    a_zero_point: QuantizedTensor,
    b: OtherQuantizedTensor,
    b_scale: Real,
    b_zero_point: OtherQuantizedTensor,
    c: Integers | None = None,
    y_scale: Real | None = None,
    y_zero_point: OutputQuantizedTensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without `y_scale` and `y_zero_point`, the result is float32."""
    check_rank("A", a, 2)
    check_rank("B", b, 2)
    a, b = a.T if transA else a, b.T if transB else b
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    check_broadcasts("C", c, sums.shape)
    y = scaled_sums(sums if c is None else sums + c, a, a_scale * np.float32(alpha), b, b_scale)
    if y_scale is None and y_zero_point is None:
        return y
    if y_scale is None or y_zero_point is None:
        raise GraphrunError("it needs y_scale and y_zero_point together")
    return quantized(y, y_scale, y_zero_point, y_zero_point.dtype)
