"""Products of 8-bit integers, all exact, and dynamic quantization.

The usual way takes the zero points off both sides, and multiplies the differences as int16 pairs.
Where the weights fit in bytes that the CPU can multiply without saturating, it takes four raw
values at a time instead, and the epilogue takes off what the left zero point has added.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.arrays import Array, ArraySpec, apply, constant, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.images import channels_last, convolve, on_pixels, slide_channelwise
from graphrun.compiler.lowering.launches import FLOAT, needs, target
from graphrun.compiler.lowering.products import Panels, panels_of, product
from graphrun.compiler.lowering.rules.convolution import with_bias
from graphrun.compiler.lowering.rules.reductions import MAX, MIN, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import ceil_div, round_up
from graphrun.kernels import formulas
from graphrun.kernels.formulas import with_options
from graphrun.kernels.language import special
from graphrun.kernels.pooling import depthwise_conv
from graphrun.kernels.tiles import AddProducts, best_tile
from graphrun.ops.linalg import matmul_shape
from graphrun.ops.windows import SlidingWindow, conv_window

UINT8, INT16, INT32 = map(np.dtype, ("uint8", "int16", "int32"))
# Up to this many products of differences add up exactly in float32.
_EXACT_TAPS = 2**24 // 255**2
# With no more channels than this, a tap is too short a loop of its own.
_FEW_CHANNELS = 12


@rule("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = (
        reduced(how._replace(initial=0.0), range(x.ndim), x).reshape(()) for how in (MIN, MAX)
    )
    needs(x.size > 1)
    scale = apply(formulas.dynamic_scale, low, high)
    zero = apply(formulas.dynamic_zero_point, low, scale, dtype=UINT8)
    quantized = apply(with_options(formulas.quantize, 3, dtype=UINT8), x, scale, zero, dtype=UINT8)
    return quantized, scale, zero


class _PackedWeights(NamedTuple):
    """Packed integer weights. `sums` has each column's total, if the panels hold bytes."""

    panels: Panels
    sums: Array | None


def _weights(quantized: Array, zero: Array | None) -> _PackedWeights:
    """Pack weights [..., taps, channels, columns], less `zero`, which broadcasts to them."""
    if zero is not None and zero.value.any():
        quantized = derived(
            recipes.subtract_zero_points, quantized, zero, like=ArraySpec(INT16, quantized.shape)
        )
    add_products = _best_products(*quantized.fact(recipes.min_and_max))
    in_bytes = add_products is not special.add_pair_products
    (*outer, taps, channels, columns), group = quantized.shape, 4 if in_bytes else 2
    spec = ArraySpec(INT32, (*outer, taps * ceil_div(channels, group), columns))
    words = derived(recipes.as_words, quantized, group, like=spec)
    sums = derived(
        recipes.column_sums, quantized, like=ArraySpec(INT32, (math.prod(outer) * columns,))
    )
    tile = best_tile(target().cpu, columns)._replace(add_products=add_products)
    if add_products is special.add_small_byte_products and tile.rows == 6:
        tile = tile._replace(rows=5)  # It needs two more registers than the others.
    return _PackedWeights(panels_of(words, tile), sums if in_bytes else None)


def _best_products(low: int, high: int) -> AddProducts:
    if target().cpu.byte_products and low >= -128 and high <= 127:
        return special.add_byte_products
    is_small = max(-low, high) <= special.SMALL_BYTE
    return special.add_small_byte_products if is_small else special.add_pair_products


def _as_words(quantized: Array, zero: Array, in_bytes: bool) -> Array:
    """The left operand, with rows padded to whole words. The padding meets weights of 0."""
    is_ready = in_bytes and quantized.dtype == UINT8 and quantized.shape[-1] % 4 == 0
    if is_ready and quantized.is_contiguous:
        return quantized
    words = _room_for_words(quantized.shape, in_bytes)
    _write_words(words[..., : quantized.shape[-1]], quantized, zero)
    return words


def _room_for_words(shape: Ints, in_bytes: bool) -> Array:
    depth = round_up(shape[-1], 4 if in_bytes else 2)
    return empty((*shape[:-1], depth), UINT8 if in_bytes else INT16)


def _write_words(words: Array, quantized: Array, zero: Array) -> None:
    if words.dtype == UINT8:
        apply(formulas.unsigned, quantized, out=words)
    else:
        apply(
            with_options(formulas.subtract_zero_point, 2, dtype=INT16), quantized, zero, out=words
        )


def _with_margins(
    image: Array, zero: Array, in_bytes: bool, window: SlidingWindow
) -> tuple[Array, SlidingWindow]:
    """The image as words, with each line's padding in place, so that a line's taps are one."""
    *outer, length, channels = image.shape
    before, after = window.before[-1], window.reach_after[-1]
    words = _room_for_words((*outer, before + length + after, channels), in_bytes)
    _write_words(words, zero, zero)
    _write_words(words[..., before : before + length, :channels], image, zero)
    last = {"input": before + length + after, "before": 0, "after": 0}
    changes = {field: (*getattr(window, field)[:-1], size) for field, size in last.items()}
    return words, replace(window, **changes)


def _single(parameter: Array | None, like: Array) -> Array:
    return constant(0, like.dtype) if parameter is None else parameter.reshape(())


def per_column(parameter: Array, columns: int, axes_after: int = 0) -> Array:
    needs(parameter.size == 1 or parameter.shape == (columns,))
    return parameter.reshape(-1, *(1,) * axes_after)


def _are_bytes(*arrays: Array) -> bool:
    return all(array.dtype.kind in "iu" and array.size for array in arrays)


@rule("MatMulInteger")
def matmul_integer(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    *,
    finish: Finish = no_finish,
) -> Array:
    needs(_are_bytes(a, b) and b.ndim == 2)
    shape, zero = matmul_shape(a.shape, b.shape), _single(a_zero, a)
    b_zero = b_zero and per_column(b_zero, b.shape[1])
    panels, sums = _weights(b[None], b_zero)
    epilogue = finish(shape, INT32)
    if sums:
        epilogue = epilogue.after(formulas.correct_for_zero_point, zero, sums)
    return product(_as_words(a, zero, bool(sums)), panels, b.shape[1], shape, epilogue)


@rule("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
    *,
    finish: Finish = no_finish,
) -> Array:
    needs(scale.dtype == FLOAT and _are_bytes(zero) and b.ndim == 2)

    def requantized(shape: Ints, _: object) -> Epilogue:
        encode = with_options(formulas.quantize, 3, dtype=zero.dtype)
        epilogue = finish(shape, zero.dtype).after(encode, scale.reshape(()), zero.reshape(()))
        return epilogue.after(
            formulas.scale_sums, a_scale.reshape(()), per_column(b_scale, shape[-1])
        )

    return matmul_integer(a, b, a_zero, b_zero, finish=requantized)


@rule("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    group: int,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    needs(_are_bytes(x, w))
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    shape = (x.shape[0], w.shape[0], *window.output)
    zero, w_zero = _single(x_zero, x), w_zero and per_column(w_zero, w.shape[0])
    is_depthwise = group == x.shape[1] == w.shape[0] > 1 and window.taps <= _EXACT_TAPS
    compute = _depthwise if is_depthwise else partial(_convolve, groups=group)
    return on_pixels(
        shape, finish(shape, INT32), partial(compute, channels_last(x), zero, window, w, w_zero)
    )


def _convolve(
    image: Array,
    zero: Array,
    window: SlidingWindow,
    w: Array,
    w_zero: Array | None,
    out: Array,
    epilogue: Epilogue,
    *,
    groups: int,
) -> None:
    quantized = w.reshape(groups, w.shape[0] // groups, w.shape[1], -1).transpose(0, 3, 2, 1)
    zeros = w_zero and w_zero.broadcast_to(w.shape[:1]).reshape(groups, 1, 1, -1)
    panels, sums = _weights(quantized, zeros)
    is_shallow = groups == 1 and w.shape[1] <= _FEW_CHANNELS and window.dilations[-1] == 1
    if is_shallow and 0 < window.before[-1] < window.kernel[-1]:
        words, window = _with_margins(image, zero, bool(sums), window)
    else:
        words = _as_words(image.reshape(*image.shape[:-1], groups, -1), zero, bool(sums))
        words = words.reshape(*image.shape[:-1], -1)
    filler = None
    if sums:
        epilogue = epilogue.after(formulas.correct_for_zero_point, zero, sums)
        filler = apply(formulas.unsigned, zero, out=empty((4 * groups * panels.depth,), UINT8))
    convolve(words, window, panels, out, epilogue, filler)


def _depthwise(
    image: Array,
    zero: Array,
    window: SlidingWindow,
    w: Array,
    w_zero: Array | None,
    out: Array,
    epilogue: Epilogue,
) -> None:
    centre = with_options(formulas.subtract_zero_point, 2, dtype=FLOAT)
    by_tap = w.reshape(w.shape[0], -1).transpose()
    weights = apply(centre, by_tap, w_zero or constant(0, w.dtype), out=empty(by_tap.shape))
    centred = apply(centre, image, zero, out=empty(image.shape))
    epilogue = epilogue.after(with_options(formulas.cast, 1, dtype=INT32))
    slide_channelwise(depthwise_conv, centred, window, out, epilogue, weights)


@rule("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    *,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    def requantized(shape: Ints, _: object) -> Epilogue:
        by_map = per_column(w_scale, shape[1], len(shape) - 2)
        factor = apply(formulas.combined_scale, x_scale.reshape(()), by_map, scale.reshape(()))
        epilogue = finish(shape, zero.dtype).after(formulas.requantize, factor, zero.reshape(()))
        return with_bias(epilogue, bias, shape)

    return conv_integer(x, w, x_zero, w_zero, finish=requantized, **geometry)
