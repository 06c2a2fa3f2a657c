"""Keeps float32 weights in a narrower type, if they were made from one or fit one exactly.

A constant's recipe tells how it was made, whatever views have been taken of it since.
"""

import math
import pickle
from typing import NamedTuple

from graphrun.compiler.lowering.arrays import Array, ArraySpec, constant, derived, empty, made_by
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import FLOAT, Buffer, launch, needs, target
from graphrun.compiler.lowering.products import (
    WORTH_NARROWING,
    Panels,
    all_but_last_part,
    narrowest,
    panels_of,
    product,
)
from graphrun.compiler.lowering.quantized_matrix import BITS, QuantizedMatrix
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import viewed
from graphrun.ir import Node
from graphrun.ir.dtypes import dtype_name
from graphrun.kernels import gemm
from graphrun.kernels.language.halves import HALVES
from graphrun.kernels.language.special import INT8, INT16, UINT8
from graphrun.ops.common import normal_axis

# With fewer elements, the memory saved is not worth a launch that widens the rows.
_LARGE_TABLE = 1 << 18
_BYTES = (INT8, UINT8)


def float_product(a: Array, b: Array, shape: Ints, epilogue: Epilogue) -> Array:
    """`a` times a stack of matrices, as a result of `shape`."""
    stored = _stored(b)
    if isinstance(stored, QuantizedMatrix):
        return stored.times(a, shape, epilogue)

    def compute(part: slice, finish: Epilogue) -> Array:
        return product(a[..., part], stored.rows(part), b.shape[-1], shape, finish)

    return compute(*all_but_last_part(b.shape[-2], 1, epilogue, compute))


def _stored(b: Array) -> QuantizedMatrix | Panels:
    """The right matrix of a product, packed."""
    b = before_cast(b)
    return _before_dequantizing(b) or panels_of(b, may_narrow=True)


def packed_rows(table: Array, indices: Array, *, is_tied: bool) -> Array:
    """Look up rows of a constant table where they lie packed as the columns of a product's matrix.

    That suits a table that is quantized, or that `is_tied` to such a product.
    """
    needs(table.is_constant and table.ndim == 2 and table.size and indices.dtype.kind == "i")
    needs(table.dtype == FLOAT or table.dtype in HALVES)
    (count, length), stored = table.shape, _stored(table.transpose())
    indices = indices.reshape(indices.size).contiguous()
    if isinstance(stored, QuantizedMatrix):
        needs(table.dtype == FLOAT)
        return stored.columns(indices, length, checks_indices=True)
    needs(is_tied)
    out = empty((indices.size, length), table.dtype)
    launch(
        gemm.gather_columns,
        [out.bits, stored.stack(())],
        indices,
        count,
        block=(4, length),
        cycles=4 * out.size,
        may_trap=True,
        tile=stored.tile,
    )
    return out


def narrow_filters(weights: Array, axis: int) -> tuple[Array, Array | None]:
    """A convolution's weights as they were before a cast or a DequantizeLinear, and the factor
    that the latter leaves for each output channel. Those channels lie along `axis`."""
    if not weights.is_constant or weights.size <= WORTH_NARROWING:
        return weights, None
    weights = before_cast(weights)
    origin = _origin(weights, "DequantizeLinear")
    if origin is None or target().exact or not weights.is_contiguous:
        return weights, None
    integers, scales, zeros = [*origin.inputs, None][:3]
    if not (integers and scales and integers.shape == weights.shape and integers.dtype in _BYTES):
        return weights, None
    is_by_output = normal_axis(origin.node.attributes.get("axis", 1), weights.ndim) == axis
    if not (scales.size == 1 or (is_by_output and scales.ndim == 1)):
        return weights, None
    zeros = (zeros or constant(0, integers.dtype)).reshape(-1, *(1,) * (weights.ndim - 1 - axis))
    low, high = integers.fact(recipes.centred_range, zeros.recipe)
    like = ArraySpec(INT8 if low >= -128 and high <= 127 else INT16, weights.shape)
    factors = derived(recipes.as_floats, scales, like=ArraySpec(FLOAT, scales.shape))
    return derived(recipes.centred, integers, zeros, like.dtype, like=like), factors.reshape(-1)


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


def before_cast(b: Array) -> Array:
    """The 16-bit floats that a constant was cast from, or else the constant itself."""
    source = origin.inputs[0] if (origin := _origin(b, "Cast")) else None
    if source is None or source.dtype not in HALVES:
        return b
    recipe = source.buffer.recipe
    if recipe and recipe.function is viewed and b.is_contiguous and b.shape == source.shape:
        whole, *view = recipe.arguments  # So that all views of one weight can share its packing.
        return Array(Buffer(0, whole), *view)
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
