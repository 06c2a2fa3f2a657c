"""Elementwise ops that join no chain, as they need more than a formula of their inputs."""

import operator
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.launches import FLOAT, NATIVE, needs, needs_floats
from graphrun.compiler.lowering.rules.indexing import counting, take
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.dtypes import dtype_name, dtype_of_code
from graphrun.ir.sizes import ceil_div
from graphrun.kernels import formulas
from graphrun.kernels.formulas import Formula, with_options
from graphrun.kernels.language.halves import HALVES
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis, with_size
from graphrun.ops.quantization.linear import quantized_dtype

_GELUS = {"none": formulas.gelu, "tanh": formulas.gelu_tanh}


@rule("CastLike")
def cast_like(x: Array, like: Array, *, round_mode: str = "up", **_: Any) -> Array:
    needs(round_mode in ("up", "down", "nearest") and x.dtype in NATIVE | HALVES)
    return x.astype(like.dtype)


@rule("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float) -> Array:
    return _gated(with_options(formulas.swish, 1, alpha=alpha), gate, value)


@rule("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str) -> Array:
    needs(approximate in _GELUS)
    return _gated(_GELUS[approximate], gate, value)


def _gated(activation: Formula, gate: Array, value: Array) -> Array:
    needs(gate.shape == value.shape)
    return apply(with_options(formulas.gated, 2, activation=activation), gate, value)


@rule("QuantizeLinear")
def quantize_blocks(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int,
    block_size: int,
    bound: BoundOp,
    **_: Any,
) -> Array:
    """Quantize with a scale for each block. Without blocks, it is a formula."""
    needs(not bound.attributes.get("precision"), "it sets the precision of its division")
    dtype = quantized_dtype(zero, bound.attributes["output_dtype"])
    needs(dtype in NATIVE and dtype.itemsize <= 2, f"it has no kernel for {dtype_name(dtype)}")
    formula = with_options(formulas.quantize, 2 + bool(zero), dtype=dtype)
    return apply(formula, x, *_for_each_element(x, scale, zero, axis, block_size), dtype=dtype)


@rule("DequantizeLinear")
def dequantize_blocks(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int = 0,
) -> Array:
    """Dequantize with a scale for each block. Without blocks, it is a formula."""
    needs_floats(scale)
    needs(not output_dtype or dtype_of_code(output_dtype) == FLOAT, "it gives no float32")
    parameters = _for_each_element(x, scale, zero, axis, block_size)
    return apply(formulas.dequantize, x, *parameters, dtype=FLOAT)


def _for_each_element(
    x: Array, scale: Array, zero: Array | None, axis: int, block_size: int
) -> list[Array]:
    """The scale and any zero point, repeated to fill their blocks."""
    needs(block_size > 0 and (zero is None or zero.shape == scale.shape))
    given = [scale] if zero is None else [scale, zero]
    if not scale.ndim:
        return given
    length = x.shape[axis := normal_axis(axis, x.ndim)]
    needs(scale.shape == with_size(x.shape, axis, ceil_div(length, block_size)))
    blocks = apply(operator.floordiv, counting(length), constant(block_size, np.int64))
    return [take(each, blocks, axis) for each in given]
