"""A product of two dequantized operands, as an exact integer product times their scales."""

import operator
from collections.abc import Sequence

import numpy as np

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.launches import FLOAT, builder, needs
from graphrun.compiler.lowering.rules.convolution import with_bias
from graphrun.compiler.lowering.rules.quantized import conv_integer, matmul_integer, per_column
from graphrun.compiler.lowering.rules.registry import Values, own_rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir import Node
from graphrun.kernels import formulas
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
# So many products of two differences of bytes cannot overflow an int32.
_MOST_TERMS = 2**31 // 255**2


@own_rule("IntegerProduct")
def integer_product(values: Values, *, parts: Sequence[Node], finish: Finish = no_finish) -> Array:
    left, right, product = (builder().context.bound[node] for node in parts)
    x, x_scale, x_zero = _dequantized(left, values)
    w, w_scale, w_zero = _dequantized(right, values)
    op, attributes = product.node.op, product.attributes
    bias = values[(*product.node.inputs, "")[2]]
    # The axis of the weights that the output's channels run along.
    axis = 0 if op == "Conv" or attributes.get("transB") else 1
    needs(w.ndim > 1 and (bias is None or bias.dtype == FLOAT))
    needs(w_scale.size == 1 or normal_axis(right.attributes.get("axis", 1), w.ndim) == axis)
    needs(w.size <= _MOST_TERMS * w.shape[axis], "its sums could overflow 32 bits")

    def scaled(shape: Ints, _: object) -> Epilogue:
        epilogue = finish(shape, FLOAT)
        if op == "Conv":
            epilogue = with_bias(epilogue, bias, shape)
        elif bias:
            epilogue = epilogue.after(operator.add, bias.broadcast_to(shape))
        by_output = per_column(w_scale, w.shape[axis], w.ndim - 2)
        return epilogue.after(formulas.scale_sums, x_scale.reshape(()), by_output)

    if op == "Conv":
        return conv_integer(x, w, x_zero, w_zero, finish=scaled, **attributes)
    if op == "Gemm":
        needs(x.ndim == 2 and attributes["alpha"] == 1 and (not bias or attributes["beta"] == 1))
        x = x.transpose() if attributes["transA"] else x
    return matmul_integer(x, w if axis else w.transpose(), x_zero, w_zero, finish=scaled)


def _dequantized(bound: BoundOp, values: Values) -> tuple[Array, Array, Array | None]:
    """The inputs of a valid DequantizeLinear that turns bytes into float32, not by blocks."""
    quantized, scale, zero = (values[name] for name in (*bound.node.inputs, "")[:3])
    needs(
        not zero or (zero.dtype == quantized.dtype and zero.size == scale.size and zero.ndim <= 1)
    )
    needs(quantized.dtype in _BYTES and scale.dtype == FLOAT and scale.ndim <= 1)
    needs(not (bound.attributes.get("block_size") or bound.attributes.get("output_dtype")))
    return quantized, scale, zero
