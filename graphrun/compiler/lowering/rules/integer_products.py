"""Exact products of 8-bit integers.

Weights are stored as int8 for every CPU, four to a word. The left operand is made unsigned, and
the epilogue takes off what the zero points have added. A CPU that cannot multiply bytes without
saturating takes the left operand as int16, and widens the weights as it reads them.
"""

import operator
from typing import NamedTuple

from graphrun.compiler.lowering.arrays import Array, ArraySpec, apply, constant, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import target
from graphrun.compiler.lowering.products import Panels, panels_of, product, tile_for_weights
from graphrun.compiler.lowering.rules.copies import padded
from graphrun.compiler.lowering.rules.reductions import Reduction, reduced
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import ceil_div, round_up, surely_equal
from graphrun.kernels import formulas, integer_formulas
from graphrun.kernels.language import INT32, special
from graphrun.kernels.language.special import INT8, INT16, UINT8
from graphrun.kernels.tiles import AddProducts

_SIGNED_SUM = Reduction(operator.add, 0, integer_formulas.signed, dtype=INT32)


class IntegerWeights(NamedTuple):
    """Packed int8 weights. `sums` [..., columns] has each column's total.

    `zero` is their zero point, unless that has been taken off the packed values.
    """

    panels: Panels
    sums: Array
    zero: Array | None

    @property
    def left_dtype(self) -> DType:
        """The dtype in which the kernel reads the other operand."""
        return INT16 if self.panels.tile.in_pairs else UINT8


def integer_weights(
    quantized: Array, zero: Array | None, like: IntegerWeights | None = None
) -> IntegerWeights:
    """Pack weights [..., taps, channels, columns], to which `zero` broadcasts.

    With `like`, they are multiplied in the same way as those, and so take the same left operand.
    """
    *outer, taps, channels, columns = quantized.shape
    zero, depth = zero or constant(0, quantized.dtype), taps * ceil_div(channels, 4)
    shift, largest = _middle(quantized.dtype), 128
    if quantized.is_constant and zero.is_constant:
        low, high = quantized.fact(recipes.centred_range, zero.recipe)
        if low >= -128 and high <= 127:
            shift, largest = zero, max(-low, high)
    add_products = like.panels.tile.add_products if like else _best_products(largest)
    tile, left_over = (
        tile_for_weights(typical(columns), add_products),
        None if shift is zero else zero,
    )
    if not quantized.is_constant:
        words = _as_words(quantized).reshape(*outer, depth, columns)
        return IntegerWeights(panels_of(words, tile), _column_sums(quantized), left_over)
    spec = ArraySpec(INT32, (*outer, ceil_div(columns, tile.columns), depth, tile.columns))
    packed = derived(recipes.packed_bytes, quantized, shift, tile.columns, like=spec)
    sums = derived(recipes.column_sums, quantized, shift, like=ArraySpec(INT32, (*outer, columns)))
    return IntegerWeights(Panels(packed, tile), sums, left_over)


def _middle(dtype: DType) -> Array:
    """The byte that becomes 0 when it is made an int8."""
    return constant(128 * (dtype == UINT8), dtype)


def _as_words(quantized: Array) -> Array:
    """Pack four channels into each word, as `recipes.packed_bytes` does."""
    if not surely_equal(missing := -quantized.shape[-2] % 4, 0):
        quantized = padded(quantized, {quantized.ndim - 2: (0, missing)}, _middle(quantized.dtype))
    (*outer, channels, columns), (*steps, step, across) = quantized.shape, quantized.strides
    shape = *outer, channels // 4, columns
    places = (quantized.view(shape, (*steps, 4 * step, across), at * step) for at in range(4))
    return apply(integer_formulas.as_word, *places, dtype=INT32)


def _column_sums(quantized: Array) -> Array:
    return reduced(_SIGNED_SUM, (quantized.ndim - 3, quantized.ndim - 2), quantized)[..., 0, 0, :]


def _best_products(largest: int) -> AddProducts:
    if target().cpu.byte_products:
        return special.add_byte_products
    is_small = largest <= special.SMALL_BYTE
    return special.add_small_byte_products if is_small else special.add_pair_products


def left_operand(quantized: Array, dtype: DType) -> Array:
    """The left operand, with rows padded to whole words. The padding meets weights of 0."""
    is_ready = quantized.dtype == dtype and surely_equal(quantized.shape[-1] % 4, 0)
    if is_ready and quantized.is_contiguous:
        return quantized
    words = empty((*quantized.shape[:-1], round_up(quantized.shape[-1], 4)), dtype)
    write_unsigned(words.view(quantized.shape, words.strides), quantized)
    return words


def write_unsigned(out: Array, quantized: Array) -> Array:
    """Fill `out`, which is part of a left operand, and return it."""
    formula = formulas.unsigned if out.dtype == UINT8 else integer_formulas.unsigned_as_int16
    return apply(formula, quantized, out=out)


def ones_like(weights: IntegerWeights, shape: Ints) -> IntegerWeights:
    """Weights of one column, which add up what the left operand brings to weights of `shape`."""
    ones = constant(1, INT8).broadcast_to((*shape[:-1], 1))
    return integer_weights(ones, None, like=weights)


def integer_product(
    a: Array, a_zero: Array, b: Array, b_zero: Array | None, shape: Ints, epilogue: Epilogue
) -> Array:
    """`(a - a_zero) @ (b - b_zero)`, as a result of `shape`."""
    b_zero = b_zero or constant(0, b.dtype)
    by_column = b_zero.broadcast_to((*b.shape[:-2], 1, b.shape[-1]))
    weights = integer_weights(b[..., None, :, :], by_column[..., None, :, :])
    left = left_operand(a, weights.left_dtype)

    def times(right: IntegerWeights, columns: int, finish: Epilogue) -> Array:
        sums = right.sums[..., None, :] if right.sums.ndim > 1 and a.ndim > 1 else right.sums
        finish = finish.after(formulas.correct_for_zero_point, a_zero, sums)
        return product(left, right.panels, columns, (*shape[:-1], columns), finish)

    if weights.zero:
        ones = ones_like(weights, (*b.shape[:-2], 1, *b.shape[-2:]))
        left_sums = times(ones, 1, Epilogue(INT32))
        epilogue = epilogue.after(integer_formulas.correct_for_weight_zero_point, b_zero, left_sums)
    return times(weights, b.shape[-1], epilogue)
