"""The ops that multiply 8-bit integers, and dynamic quantization. All are exact."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, ArraySpec, apply, constant, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import speculate
from graphrun.compiler.lowering.images import (
    channels_last,
    convolve,
    filler_row,
    on_pixels,
    slide_channelwise,
)
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.convolution import with_bias
from graphrun.compiler.lowering.rules.integer_products import (
    IntegerWeights,
    integer_product,
    integer_weights,
    left_operand,
    ones_like,
    write_unsigned,
)
from graphrun.compiler.lowering.rules.reductions import MAX, MIN, SUM, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program import recipes
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import round_up
from graphrun.kernels import formulas, integer_formulas
from graphrun.kernels.formulas import with_options
from graphrun.kernels.language import INT32
from graphrun.kernels.language.special import UINT8
from graphrun.kernels.pooling import depthwise_conv
from graphrun.ops.common import with_size
from graphrun.ops.linalg import matmul_shape
from graphrun.ops.windows import SlidingWindow, conv_window

# Up to this many products of differences add up exactly in float32.
_EXACT_TAPS = 2**24 // 255**2
# With no more channels than this, a tap is too short a loop of its own.
_FEW_CHANNELS = 12


@rule("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    # The range takes in 0, even if there is only one value and so nothing to reduce.
    low, high = (
        reduced(how._replace(initial=0.0, each=each), range(x.ndim), x).reshape(())
        for how, each in ((MIN, integer_formulas.at_most_zero), (MAX, formulas.relu))
    )
    scale = apply(formulas.dynamic_scale, low, high)
    zero = apply(formulas.dynamic_zero_point, low, scale, dtype=UINT8)
    quantized = apply(with_options(formulas.quantize, 3, dtype=UINT8), x, scale, zero, dtype=UINT8)
    return quantized, scale, zero


def _with_margins(
    image: Array, zero: Array, dtype: DType, window: SlidingWindow
) -> tuple[Array, SlidingWindow]:
    """The image as words, with each line's padding in place, so that a line's taps are one."""
    *outer, length, channels = image.shape
    before, after = window.before[-1], window.reach_after[-1]
    words = write_unsigned(
        empty((*outer, before + length + after, round_up(channels, 4)), dtype), zero
    )
    write_unsigned(words.view(image.shape, words.strides, before * words.strides[-2]), image)
    last = {"input": before + length + after, "before": 0, "after": 0}
    changes = {field: (*getattr(window, field)[:-1], size) for field, size in last.items()}
    return words, replace(window, **changes)


def _single(parameter: Array | None, like: Array) -> Array:
    return constant(0, like.dtype) if parameter is None else parameter.reshape(())


def per_column(parameter: Array, columns: int, axes_after: int = 0) -> Array:
    needs(parameter.size == 1 or parameter.shape == (columns,))
    return parameter.reshape(-1, *(1,) * axes_after)


def _are_bytes(*arrays: Array) -> bool:
    return all(array.dtype.kind in "iu" for array in arrays)


@rule("MatMulInteger")
def matmul_integer(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    *,
    finish: Finish = no_finish,
) -> Array:
    needs(_are_bytes(a, b) and b.ndim >= 2 and b.shape[-2] and b.shape[-1])
    shape, zero = matmul_shape(a.shape, b.shape), _single(a_zero, a)
    b_zero = b_zero and per_column(b_zero, b.shape[-1])
    return integer_product(a, zero, b, b_zero, shape, finish(shape, INT32))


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
    needs(scale.dtype == FLOAT and _are_bytes(zero))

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
    needs(_are_bytes(x, w) and w.size)
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    shape = (x.shape[0], w.shape[0], *window.output)
    x = x.view(with_size(x.shape, 1, group * w.shape[1]), x.strides)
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
    weights = integer_weights(quantized, zeros)
    dtype, (*pixels, maps) = weights.left_dtype, out.shape
    is_shallow = groups == 1 and w.shape[1] <= _FEW_CHANNELS and window.dilations[-1] == 1
    if is_shallow and speculate(lambda: 0 < window.before[-1] < window.kernel[-1]):
        words, window = _with_margins(image, zero, dtype, window)
    else:
        words = left_operand(image.reshape(*image.shape[:-1], groups, w.shape[1]), dtype)
        words = words.reshape(*image.shape[:-1], groups * words.shape[-1])
    filler = _filler(4 * groups * weights.panels.depth, zero, dtype)

    def compute(right: IntegerWeights, into: Array, finish: Epilogue) -> Array:
        finish = finish.after(formulas.correct_for_zero_point, zero, right.sums.reshape(-1))
        convolve(words, window, right.panels, into, finish, filler)
        return into

    if weights.zero:
        ones = ones_like(weights, quantized.shape)
        by_group = compute(ones, empty((*pixels, groups), INT32), Epilogue(INT32))[..., None]
        left_sums = by_group.broadcast_to((*pixels, groups, maps // groups)).reshape(out.shape)
        correct = integer_formulas.correct_for_weight_zero_point
        epilogue = epilogue.after(correct, weights.zero.reshape(-1), left_sums)
    compute(weights, out, epilogue)


def _filler(count: int, zero: Array, dtype: DType) -> Array:
    """The row of a left operand that stands for zeros."""
    if zero.is_constant:
        return filler_row(count, int(zero.value) - np.iinfo(zero.dtype).min, dtype)
    return write_unsigned(empty((count,), dtype), zero)


def _depthwise(
    image: Array,
    zero: Array,
    window: SlidingWindow,
    w: Array,
    w_zero: Array | None,
    out: Array,
    epilogue: Epilogue,
) -> None:
    """Convolve in floats, which hold these sums exactly. The image stays in bytes."""
    by_tap, w_zero = w.reshape(w.shape[0], -1).transpose(), w_zero or constant(0, w.dtype)
    if w.is_constant and w_zero.is_constant:
        weights = derived(
            recipes.centred, by_tap, w_zero, FLOAT, like=ArraySpec(FLOAT, by_tap.shape)
        )
        sums = derived(
            recipes.column_sums, by_tap[None], w_zero, like=ArraySpec(INT32, w.shape[:1])
        )
    else:
        centre = with_options(formulas.subtract_zero_point, 2, dtype=FLOAT)
        weights = apply(centre, by_tap, w_zero, out=empty(by_tap.shape))
        sums = reduced(SUM, [0], weights)[0]
    filler = zero.broadcast_to(w.shape[:1]).contiguous()
    epilogue = epilogue.after(integer_formulas.centred_sum, zero, sums)
    slide_channelwise(
        depthwise_conv, image.with_dense_rows(), window, out, epilogue, weights, filler=filler
    )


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
