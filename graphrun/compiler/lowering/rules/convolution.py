"""Convolution and its transpose."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.images import (
    FEW_CHANNELS,
    channels_last,
    convolve,
    on_pixels,
    slide_channelwise,
    stays_within_rows,
    tap_shifts,
)
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, needs_floats
from graphrun.compiler.lowering.narrow import narrow_filters
from graphrun.compiler.lowering.products import all_but_last_part, filter_panels, panels_of, product
from graphrun.compiler.lowering.rules.copies import padded
from graphrun.compiler.lowering.rules.planes import convolved_planes, overlapped, suits_planes
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.rules.unfolded import folded_conv_transpose, unfolded_conv
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.lowering.winograd import best_side, convolve_by_patches
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import all_surely_equal, bounds, ceil_div, maximum
from graphrun.kernels import non_finite
from graphrun.kernels.pooling import depthwise_conv
from graphrun.ops.common import with_size
from graphrun.ops.windows import SlidingWindow, conv_transpose_window, conv_window


def with_bias(epilogue: Epilogue, bias: Array | None, shape: Ints) -> Epilogue:
    if bias is None:
        return epilogue
    needs(bias.shape == shape[1:2])
    return epilogue.after(operator.add, bias.reshape(-1, *(1,) * (len(shape) - 2)))


def _narrowed(weights: Array, axis: int, out: Array, epilogue: Epilogue) -> tuple[Array, Epilogue]:
    """The weights in the dtype that the model has them in, and the epilogue to go with those."""
    if weights.shape[1] == 1:  # It may be depthwise, and that kernel takes only floats.
        return weights, epilogue
    narrow, factors = narrow_filters(weights, axis)
    if factors is None:
        return narrow, epilogue
    if factors.size not in (1, out.shape[-1]):
        return weights, epilogue
    return narrow, epilogue.after(operator.mul, factors)


@rule("Conv")
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    group: int,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    needs_floats(x, or_double=True)
    needs(weights.size)
    window = conv_window(x.shape, weights.shape, group=group, **geometry)
    shape = (x.shape[0], weights.shape[0], *window.output)
    x = x.view(with_size(x.shape, 1, group * weights.shape[1]), x.strides)
    epilogue = with_bias(finish(shape, x.dtype), bias, shape)
    if x.dtype != FLOAT:
        return epilogue(unfolded_conv(x, window, weights, group))
    if suits_planes(window, weights.shape, group):
        return epilogue(convolved_planes(x, window, weights, group))

    def compute(out: Array, epilogue: Epilogue) -> None:
        stored, scaled = _narrowed(weights, 0, out, epilogue)
        _convolve(channels_last(x), window, stored, group, out, scaled)

    return on_pixels(shape, epilogue, compute)


def _convolve(
    image: Array, window: SlidingWindow, weights: Array, groups: int, out: Array, epilogue: Epilogue
) -> None:
    channels = groups * weights.shape[1]
    if groups == 1 and channels < FEW_CHANNELS and window.kernel[-1] > 1 == window.dilations[-1]:
        image, window = _with_padded_rows(image, window)
    image = image.with_dense_rows()
    if groups == channels == weights.shape[0] > 1:
        by_tap = weights.reshape(channels, -1).transpose().with_dense_rows()
        slide_channelwise(depthwise_conv, image, window, out, epilogue, by_tap)
    elif groups == 1 and (side := best_side(image.shape[0], window, weights)):
        convolve_by_patches(image, window, weights, side, out, epilogue)
    elif groups == 1:

        def compute(part: slice, finish: Epilogue, into: Array | None = None) -> Array:
            panels, into = filter_panels(weights, 1, part), into or empty(out.shape)
            convolve(image[..., part], window, panels, into, finish)
            return into

        compute(*all_but_last_part(channels, window.taps, epilogue, compute), out)
    else:
        convolve(image, window, filter_panels(weights, groups), out, epilogue)


def _with_padded_rows(image: Array, window: SlidingWindow) -> tuple[Array, SlidingWindow]:
    """Copy the image with its last axis padded, so that the taps along it can be merged."""
    before, after = window.before[-1], window.reach_after[-1]
    if before < 0 or stays_within_rows(window):
        return image.contiguous(), window
    order = tuple(range(image.ndim))
    image = padded(image, {image.ndim - 2: (before, after)}, constant(0, FLOAT), order)
    befores, afters = (*window.before[:-1], 0), (*window.after[:-1], 0)
    return image, replace(window, input=image.shape[1:-1], before=befores, after=afters)


@rule("ConvTranspose")
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    group: int,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    needs_floats(x, or_double=True)
    needs(weights.size)
    window = conv_transpose_window(x.shape, weights.shape, group=group, **geometry)
    shape = (x.shape[0], weights.shape[1] * group, *window.output)
    epilogue = with_bias(finish(shape, x.dtype), bias, shape)
    x = x.view(with_size(x.shape, 1, weights.shape[0]), x.strides)
    if x.dtype != FLOAT:
        return epilogue(folded_conv_transpose(x, window, weights, group))
    image = channels_last(x)
    if group == 1 and _suits_blocks(window, weights):
        return on_pixels(shape, epilogue, partial(_by_blocks, image, window, weights))
    is_finite = weights.is_constant and weights.fact(recipes.is_finite)

    def compute(out: Array, epilogue: Epilogue) -> None:
        if is_finite:
            stored, scaled = _narrowed(weights, 1, out, epilogue)
            _by_phases(image, window, _with_channels_swapped(stored, group), group, out, scaled)
        else:
            epilogue(_with_any_weights(image, window, weights, group), out)

    return on_pixels(shape, epilogue, compute)


def _suits_blocks(window: SlidingWindow, weights: Array) -> bool:
    """Whether `_by_blocks` is faster. Blocks that overlap take a pass to add up, which pays if a
    phase cannot fill a vector."""
    if window.taps == 1 or window.kernel != window.extents:
        return False
    (inputs, outputs), layers = weights.shape[:2], window.taps // math.prod(window.strides)
    return window.kernel == window.strides or (outputs < FEW_CHANNELS and 0 < layers <= 4 * inputs)


def _by_blocks(
    image: Array, window: SlidingWindow, weights: Array, out: Array, epilogue: Epilogue
) -> None:
    """Compute ConvTranspose as one matrix product, which turns each pixel into a block."""
    (batch, *space, inputs), rank, channels = image.shape, window.rank, out.shape[-1]
    # Blocks that overlap are added up in vectors of pixels.
    if is_tiled := window.kernel == window.strides:
        weights, epilogue = _narrowed(weights, 1, out, epilogue)
    pixels = image.reshape(batch * math.prod(space), inputs)
    matrix = weights.moveaxis(1, -1).reshape(inputs, -1)
    left, right = (pixels, matrix) if is_tiled else (matrix.transpose(), pixels.transpose())
    shape = left.shape[0], right.shape[1]
    blocks = product(left, panels_of(right), shape[1], shape, Epilogue(FLOAT))
    blocks = blocks if is_tiled else blocks.transpose()
    spread = overlapped(blocks.reshape(batch, *space, *window.kernel, channels), window)
    whole = tuple(map(operator.mul, spread.shape[1:-1:2], window.strides))
    if all_surely_equal((*whole, *window.before), (*window.output, *[0] * rank)):
        by_strides = epilogue.viewed(out.shape, lambda x: x.reshape(spread.shape))
        by_strides(spread, out.reshape(spread.shape))
    else:
        kept = map(slice, window.before, map(operator.add, window.before, window.output))
        epilogue(spread.reshape(batch, *whole, channels)[(slice(None), *kept)], out)


class _Phase(NamedTuple):
    """Along one axis, every `stride`th output is a plain convolution by some of the taps."""

    first: int
    taps: slice
    dilation: int
    before: int


def _phases(window: SlidingWindow, axis: int) -> Iterator[_Phase]:
    stride, dilation, before = (
        window.strides[axis],
        window.dilations[axis],
        int(window.before[axis]),
    )
    common = math.gcd(stride, dilation)
    for first in range(min(stride, bounds(window.output[axis])[1])):
        lasts = reversed(range(window.kernel[axis]))
        last = next((k for k in lasts if (first + before - k * dilation) % stride == 0), None)
        taps = slice(0) if last is None else slice(last, None, -stride // common)
        start = (first + before - (last or 0) * dilation) // stride
        yield _Phase(first, taps, dilation // common, -start)


def _by_phases(
    image: Array, window: SlidingWindow, weights: Array, groups: int, out: Array, epilogue: Epilogue
) -> None:
    """Compute ConvTranspose as a Conv for each phase. The weights are in Conv's order, and must be
    finite, since the phases pad with zeros that the op never multiplies by."""
    needs(math.prod(window.strides) <= 1024)
    image, ones = image.with_dense_rows(), (1,) * window.rank
    for phases in itertools.product(*(_phases(window, axis) for axis in range(window.rank))):
        firsts, taps, dilations, before = zip(*phases, strict=True)
        view = partial(_phase_of, firsts, window.strides)
        part, kernel = view(out), weights[(..., *taps)]
        finish = epilogue.viewed(out.shape, view)
        if kernel.size:
            own = SlidingWindow(
                window.input, kernel.shape[2:], ones, dilations, before, before, part.shape[1:-1]
            )
            _convolve(image, replace(own, after=own.reach_after), kernel, groups, part, finish)
        else:
            finish(constant(0, FLOAT), part)


def _phase_of(firsts: Ints, strides: Ints, image: Array) -> Array:
    """View every `strides`th pixel from `firsts` on. Unlike a slice, this takes no guard."""
    (batch, *space, channels), steps = image.shape, image.strides[1:-1]
    axes = zip(space, firsts, strides, strict=True)
    counts = [ceil_div(maximum(size - first, 0), stride) for size, first, stride in axes]
    return image.view(
        (batch, *counts, channels),
        (image.strides[0], *map(operator.mul, steps, strides), image.strides[-1]),
        skip=sum(map(operator.mul, steps, firsts)),
    )


def _with_any_weights(image: Array, window: SlidingWindow, weights: Array, groups: int) -> Array:
    """Compute ConvTranspose for weights that may be infinite or NaN. Those are added apart."""
    filters = _with_channels_swapped(weights, groups).contiguous()
    maps, out = filters.shape[0], empty((image.shape[0], *window.output, filters.shape[0]))
    _by_phases(image, window, apply(non_finite.as_finite, filters), groups, out, Epilogue(FLOAT))
    launch(
        non_finite.add_transposed_taps,
        [filters.reshape(maps, -1)],
        maps // groups,
        window.taps,
        constant(tap_shifts(window.kernel, window.dilations)),
        (1, *window.strides),
        (0, *window.before),
        *(part for x in (image, out) for part in (x, x.shape[:-1], x.strides)),
        block=(16, filters.size // maps),
        cycles=filters.size,
    )
    return out


def _with_channels_swapped(weights: Array, groups: int) -> Array:
    """Reorder ConvTranspose's weights [inputs, outputs per group, *kernel] into Conv's."""
    inputs, outputs, *kernel = weights.shape
    grouped = weights.reshape(groups, inputs // groups, outputs, -1).transpose(0, 2, 1, 3)
    return grouped.reshape(groups * outputs, inputs // groups, *kernel)
