"""onnxruntime's ops on weights of a few bits, with a scale for each block of them."""

import operator

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.epilogues import Finish, no_finish
from graphrun.compiler.lowering.launches import FLOAT, needs, needs_floats, target
from graphrun.compiler.lowering.quantized_matrix import QuantizedMatrix
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.sizes import ceil_div
from graphrun.kernels.language.special import SHORT_SUM, UINT8
from graphrun.ops.common import normal_axis

# The `accuracy_level` that allows int8 activations.
_INT8_LEVEL = 4


@rule("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int,
    bits: int,
    finish: Finish = no_finish,
) -> Array:
    needs_floats(a, scales, bias)
    needs(g_idx is None, "it has no kernel for g_idx")
    needs(bits in (2, 4, 8) and block_size >= 16 and block_size.bit_count() == 1)
    needs(K > 0 and N > 0 and a.shape[-1:] == (K,) and (bias is None or bias.shape == (N,)))
    blocks, shape = ceil_div(K, block_size), (*a.shape[:-1], N)
    if zeros is not None:
        needs(zeros.dtype in (UINT8, FLOAT))
        zeros = zeros.reshape(N, blocks if zeros.dtype == FLOAT else ceil_div(blocks * bits, 8))
    rows = b.reshape(N, blocks * block_size * bits // 8)
    if K % SHORT_SUM == 0:  # What fills up the last block need not be read.
        rows = rows[:, : K * bits // 8]
    weights = QuantizedMatrix.of_bytes(rows, bits, block_size, scales.reshape(N, blocks), zeros)
    epilogue = finish(shape, FLOAT)
    epilogue = epilogue.after(operator.add, bias) if bias else epilogue
    in_bytes = accuracy_level == _INT8_LEVEL and not target().exact
    return weights.times(a, shape, epilogue, in_bytes=in_bytes)


@rule("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Array:
    needs_floats(scales)
    needs(data.ndim == 2 and data.size)
    needs((normal_axis(gather_axis, 2), normal_axis(quantize_axis, 2)) == (0, 1))
    needs(dtype_name(data.dtype) in ("int4", "uint4", "uint8") and bits in (2, 4, 8))
    needs(block_size > 0 and block_size % 16 == 0 and (not zeros or zeros.dtype == data.dtype))
    per_element = 8 // bits if data.dtype == UINT8 else 1
    count, length = data.shape[0], data.shape[1] * per_element
    needs(scales.shape == (count, blocks := ceil_div(length, block_size)))
    needs(not zeros or zeros.shape == (count, ceil_div(blocks, per_element)))
    if data.dtype == UINT8:
        table = QuantizedMatrix.of_bytes(data, bits, block_size, scales, zeros)
    else:
        zeros = zeros and zeros.transpose()
        table = QuantizedMatrix.of_integers(data.transpose(), block_size, scales.transpose(), zeros)
    return table.columns(indices.reshape(indices.size), length).reshape(*indices.shape, length)
