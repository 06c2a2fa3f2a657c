"""Keeps float32 weights in a narrower type, if they were made from one or fit one exactly.

A constant's recipe tells how it was made, whatever views have been taken of it since.
"""

import math
import pickle
from typing import NamedTuple

from graphrun.compiler.lowering.arrays import Array, ArraySpec, derived, made_by
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import FLOAT, target
from graphrun.compiler.lowering.products import all_but_last_part, narrowest, panels_of, product
from graphrun.compiler.lowering.quantized_matrix import BITS, QuantizedMatrix
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.ir import Node
from graphrun.ir.dtypes import dtype_name
from graphrun.kernels.language.halves import HALVES
from graphrun.ops.common import normal_axis

# With fewer elements, the memory saved is not worth a launch that widens the rows.
_LARGE_TABLE = 1 << 18


def float_product(a: Array, b: Array, shape: Ints, epilogue: Epilogue) -> Array:
    """`a` times a stack of matrices, as a result of `shape`."""
    b = _before_cast(b)
    if quantized := _before_dequantizing(b):
        return quantized.times(a, shape, epilogue)

    def compute(part: slice, finish: Epilogue) -> Array:
        panels = panels_of(b[..., part, :], may_narrow=True)
        return product(a[..., part], panels, b.shape[-1], shape, finish)

    return compute(*all_but_last_part(b.shape[-2], 1, epilogue, compute))


def narrow_table(table: Array) -> Array:
    """A large matrix of embeddings in 16 bits, if that loses nothing. Otherwise it is unchanged."""
    is_large = table.is_constant and table.ndim == 2 and table.size >= _LARGE_TABLE
    if not is_large or (dtype := narrowest(table)) == table.dtype:
        return table
    one_panel = ArraySpec(dtype, (1, *table.shape))
    return derived(recipes.packed, table, table.shape[1], dtype, like=one_panel)[0]


class _Origin(NamedTuple):
    node: Node
    inputs: list[Array | None]


def _origin(array: Array, op: str) -> _Origin | None:
    """The node and inputs behind the array's whole buffer, if folding an `op` made it."""
    recipe = array.buffer.recipe
    if not (recipe and array.is_constant and recipe.function is recipes.output):
        return None
    function, arguments = recipe.arguments[0]
    if function is not recipes.outputs_of or (node := pickle.loads(arguments[0])).full_op != op:
        return None
    inputs = [source and made_by(source) for source in arguments[1:]]
    return _Origin(node, [each if isinstance(each, Array) else None for each in inputs])


def _before_cast(b: Array) -> Array:
    source = origin.inputs[0] if (origin := _origin(b, "Cast")) else None
    if source is None or source.dtype not in HALVES:
        return b
    return Array(source.buffer, source.dtype, b.shape, b.strides, b.offset)


def _before_dequantizing(b: Array) -> QuantizedMatrix | None:
    """The quantized form of a matrix that is a whole DequantizeLinear result, or its transpose."""
    origin = _origin(b, "DequantizeLinear")
    if origin is None or b.ndim != 2 or (b.dtype != FLOAT and target().exact):
        return None
    integers, scales, zeros = [*origin.inputs, None][:3]
    if not (integers and scales and integers.size == b.size):
        return None
    bits, is_transposed = BITS.get(dtype_name(integers.dtype)), not b.is_contiguous
    if not bits or (is_transposed and not b.transpose().is_contiguous):
        return None
    depth, columns = b.shape
    block = _block(origin.node, integers.shape, scales.size, b.shape, is_transposed)
    if block is None or (block < depth and block * bits % 32):
        return None

    def by_block(x: Array) -> Array:
        if x.size == 1:
            return x.reshape(1, 1).broadcast_to((1, columns))
        return x.reshape(columns, -1).transpose() if is_transposed else x.reshape(-1, columns)

    if scales.dtype != FLOAT:
        scales = derived(recipes.as_floats, scales, like=ArraySpec(FLOAT, scales.shape))
    matrix = integers.view(b.shape, b.strides)
    return QuantizedMatrix.of_integers(
        matrix, min(block, depth), by_block(scales), zeros and by_block(zeros)
    )


def _block(node: Node, shape: Ints, scales: int, matrix: Ints, is_transposed: bool) -> int | None:
    """How many values of a column share a scale, if the scales form a matrix of such blocks."""
    depth, columns = matrix
    if scales == 1:
        return depth
    axis = normal_axis(node.attributes.get("axis", 1), len(shape))
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if block := node.attributes.get("block_size"):
        is_aligned = length == depth or length % block == 0 == depth % block
        return block if is_aligned and inner == (1 if is_transposed else columns) else None
    if is_transposed:
        return inner if outer == 1 and depth % inner == 0 else None
    return depth if (length, inner) == (columns, 1) else None
