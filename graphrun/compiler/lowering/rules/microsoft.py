"""onnxruntime's quantized products, as its own tools write them into files."""

import operator

import numpy as np

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.quantized import dynamic_quantize, matmul_integer, per_column
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.kernels import formulas


@rule("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
    *,
    finish: Finish = no_finish,
) -> Array:
    needs(all(x is None or x.dtype == FLOAT for x in (a_scale, b_scale, bias)))
    for quantized, zero in ((a, a_zero), (b, b_zero)):
        needs(
            quantized.dtype in (np.int8, np.uint8)
            and (zero is None or zero.dtype == quantized.dtype)
        )

    def scaled(shape: Ints, _: object) -> Epilogue:
        epilogue = finish(shape, FLOAT)
        epilogue = epilogue.after(operator.add, bias) if bias else epilogue
        # The optimizer takes the scales from a Mul, in whichever order that has them.
        single, by_column = sorted((a_scale, b_scale), key=lambda scale: typical(scale.size))
        return epilogue.after(
            formulas.scale_sums, single.reshape(()), per_column(by_column, shape[-1])
        )

    return matmul_integer(a, b, a_zero, b_zero, finish=scaled)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    bias: Array | None = None,
    *,
    finish: Finish = no_finish,
) -> Array:
    quantized, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero, b_zero, bias, finish=finish)
