"""Pools, their transposes MaxUnpool and Col2Im, and LRN, which pools across channels."""

import math
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import speculate, typical
from graphrun.compiler.lowering.images import (
    FEW_CHANNELS,
    channels_last,
    filler_row,
    needs_small_sizes,
    on_pixels,
    slide_channelwise,
)
from graphrun.compiler.lowering.indexed import Indexed, check_range
from graphrun.compiler.lowering.launches import FLOAT, launch, needs
from graphrun.compiler.lowering.lines import flattened
from graphrun.compiler.lowering.rules.copies import padded
from graphrun.compiler.lowering.rules.planes import pooled_by_axes
from graphrun.compiler.lowering.rules.reductions import MAX, SUM, Reduction, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import all_surely_equal, maximum, minimum, surely_equal
from graphrun.kernels import pixel_windows
from graphrun.kernels.formulas import cast, with_options
from graphrun.kernels.language import INT
from graphrun.kernels.pooling import magnitude_power, pool, response_normalized
from graphrun.ops import BoundOp
from graphrun.ops.common import ints, sizes
from graphrun.ops.pooling import unpooled_shape
from graphrun.ops.windows import SlidingWindow, sliding_window

# A larger window is faster one axis at a time.
_MOST_TAPS = 64


@rule("MaxPool", outputs=2)
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    output_count: int,
    storage_order: int = 0,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array | tuple[Array, ...]:
    needs(storage_order in (0, 1))
    window = sliding_window(x.shape[2:], kernel_shape, at_least_one=True, **geometry)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
    how = MAX._replace(initial=float(lowest))
    if output_count > 1:
        order = (0, 1, *range(x.ndim)[:1:-1]) if storage_order else None
        return _pooled_by_pixel(x, window, how, dense_strides(x.shape, order))
    epilogue = finish(x.shape[:2] + window.output, x.dtype)
    if x.dtype.kind in "iu":  # Bytes, which floats hold exactly.
        epilogue = epilogue.after(with_options(cast, 1, dtype=x.dtype))
        if _suits_channels(x, window) and not _suits_lines(x, window):
            return _pooled_by_channels(x, window, epilogue, how)
        x = x.astype(FLOAT)
    return _pooled(x, window, epilogue, how)


@rule("AveragePool")
def average_pool(
    x: Array,
    *,
    bound: BoundOp,
    kernel_shape: Ints,
    count_include_pad: int = 0,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    window = sliding_window(x.shape[2:], kernel_shape, at_least_one=True, **geometry)
    counted = _with_pads_as_input(window) if count_include_pad else window
    is_floor = not geometry.get("ceil_mode")
    if (is_floor and count_include_pad and bound.node.opset < 19) or _is_inside(counted, is_floor):
        divisor = constant(window.taps, x.dtype)
    else:
        divisor = _tap_counts(x.shape[0], counted, x.dtype)[:, None]
    epilogue = finish(x.shape[:2] + window.output, x.dtype)
    return _pooled(x, window, epilogue.after(operator.truediv, divisor), SUM)


def _with_pads_as_input(window: SlidingWindow) -> SlidingWindow:
    """The same windows, over an input that takes in the pads that `ops.pooling` counts."""
    after, none = (
        window.reach_after if max(window.dilations) > 1 else window.after,
        (0,) * window.rank,
    )
    lengths = tuple(map(sum, zip(window.before, window.input, after, strict=True)))
    return replace(window, input=lengths, before=none, after=none)


def _is_inside(window: SlidingWindow, is_floor: bool) -> bool:
    """Whether no tap is known to leave the input."""
    none = (0,) * window.rank
    if not all_surely_equal(window.before, none):
        return False
    if is_floor and all_surely_equal(window.after, none):
        return speculate(lambda: all(map(operator.ge, window.input, window.extents)))
    return all_surely_equal(window.reach_after, none)


def _described(window: SlidingWindow, batch: int | None = None) -> Ints:
    """The numbers of a `WindowAxis` for each axis. With `batch`, that is the first."""
    needs_small_sizes(window)
    fields = window.input, window.output, window.kernel, window.strides, window.dilations
    first = () if batch is None else (batch, batch, 1, 1, 1, 0)
    return (*first, *(n for axis in zip(*fields, window.before, strict=True) for n in axis))


def _tap_counts(batch: int, window: SlidingWindow, dtype: DType) -> Array:
    """How many taps of each window lie inside the input, as [batch, *output]."""
    counts = empty((batch, *window.output), dtype)
    *lines, width = counts.shape
    launch(
        pixel_windows.count_taps,
        [counts.view((math.prod(lines), width), (width, 1))],
        _described(window, batch),
        block=(64, 1024),
        cycles=2 * counts.size,
    )
    return counts


@rule("LpPool")
def lp_pool(
    x: Array, *, kernel_shape: Ints, p: float, finish: Finish = no_finish, **geometry: Any
) -> Array:
    needs(p > 0)
    window = sliding_window(x.shape[2:], kernel_shape, at_least_one=True, **geometry)
    power, root = (with_options(magnitude_power, 1, exponent=each) for each in (float(p), 1 / p))
    epilogue = finish(x.shape[:2] + window.output, x.dtype)
    return _pooled(apply(power, x), window, epilogue.after(root), SUM)


@rule("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float) -> Array:
    needs(p > 0 and x.ndim >= 2)
    power, root = (with_options(magnitude_power, 1, exponent=each) for each in (float(p), 1 / p))
    return apply(root, reduced(SUM._replace(each=power), range(2, x.ndim), x))


def _pooled(x: Array, window: SlidingWindow, epilogue: Epilogue, how: Reduction) -> Array:
    if _suits_lines(x, window):
        return _pooled_by_lines(x, window, epilogue, how)
    if x.dtype != FLOAT or surely_equal(x.size, 0):
        return epilogue(_pooled_by_pixel(x, window, how)[0])
    if not _suits_channels(x, window):
        needs_small_sizes(window)
        overhangs = map(operator.lt, map(typical, window.input), window.extents)
        return epilogue(pooled_by_axes(x, window.trimmed() if any(overhangs) else window, how))
    return _pooled_by_channels(x, window, epilogue, how)


def _suits_channels(x: Array, window: SlidingWindow) -> bool:
    return typical(x.shape[1]) >= FEW_CHANNELS and window.taps <= _MOST_TAPS


def _pooled_by_channels(
    x: Array, window: SlidingWindow, epilogue: Epilogue, how: Reduction
) -> Array:
    image, start = channels_last(x).with_dense_rows(), how.initial
    compute = partial(
        slide_channelwise,
        pool,
        image,
        window,
        filler=filler_row(x.shape[1], start, x.dtype),
        combine=how.combine,
        initial=start,
    )
    return on_pixels(x.shape[:2] + window.output, epilogue, compute)


def _suits_lines(x: Array, window: SlidingWindow) -> bool:
    """Whether the input lies in planes, with lines that fill a vector, and the window is small."""
    is_planar = surely_equal(x.strides[-1], 1) and typical(window.output[-1]) >= FEW_CHANNELS
    return is_planar and window.strides[-1] <= 4 and max(window.extents) <= _MOST_TAPS


def _pooled_by_lines(x: Array, window: SlidingWindow, epilogue: Epilogue, how: Reduction) -> Array:
    out = empty(x.shape[:2] + window.output, epilogue.dtype)
    shape = (*x.shape[:2], math.prod(window.output[:-1]), window.output[-1])
    inputs = epilogue.viewed(out.shape, lambda each: flattened(each, 2, x.ndim - 1)).inputs
    width, step = maximum(minimum(shape[-1], 2048), 1), window.strides[-1]
    rows = minimum(4096 // width, 64)
    launch(
        pixel_windows.pool_lines,
        [
            out.view(shape, dense_strides(shape)),
            *inputs,
            x.view((*shape[:2], 2, 2), (*x.strides[:2], 2, 1)),
        ],
        _described(window, 1 if window.rank == 1 else None),
        x.strides[2:-1] or (0,),
        block=(rows, width),
        cycles=out.size * (sum(window.kernel) + 4) // 4,
        scratch=x.dtype.itemsize * (rows * (width * step + _MOST_TAPS + 16) + 16 * step),
        step=step,
        combine=how.combine,
        initial=how.initial,
        formula=epilogue.formula,
    )
    return out


def _pooled_by_pixel(
    x: Array, window: SlidingWindow, how: Reduction, numbering: Ints | None = None
) -> tuple[Array, ...]:
    """Pool any dtype. With `numbering`, the strides of the input's flat indices, this also gives
    the index of each maximum."""
    shape, order = x.shape[:2] + window.output, (0, *range(2, x.ndim), 1)
    results = [empty(shape, dtype, order) for dtype in (x.dtype, INT)[: 2 if numbering else 1]]
    image, (batch, channels) = channels_last(x).with_dense_rows(), x.shape[:2]
    rows = batch * math.prod(window.output)
    launch(
        pixel_windows.pool_pixels,
        [
            *(each.view((rows, channels), (channels, 1)) for each in results),
            image.view((2, 2), (1, 1)),
        ],
        _described(window, batch),
        image.strides[:-1],
        tuple(numbering[axis] for axis in order) if numbering else (),
        block=(64, maximum(channels, 1)),
        cycles=rows * (channels // 4 + 8) * minimum(window.taps, math.prod(window.input)),
        combine=how.combine,
        initial=how.initial,
    )
    return tuple(results)


@rule("MaxUnpool")
def max_unpool(x: Array, indices: Array, wanted: Array | None = None, **geometry: Any) -> Array:
    needs(indices.shape == x.shape)
    out = _zeros(unpooled_shape(x, wanted.elements if wanted else None, **geometry), x.dtype)
    check_range(indices, 0, out.size, out.size, "its indices holds {}, outside the range [0, {})")
    Indexed.elements(out.reshape(out.size), indices.reshape(x.size), 0).write(x.reshape(x.size))
    return out


def _zeros(shape: Ints, dtype: DType) -> Array:
    out = empty(shape, dtype)
    out[...] = constant(np.zeros((), dtype))
    return out


@rule("Col2Im")
def col2im(x: Array, image_shape: Array, block_shape: Array, **geometry: Any) -> Array:
    needs(x.ndim == 3 and x.dtype.kind != "b")
    space = tuple(sizes("image_shape", image_shape.elements))
    window = sliding_window(space, tuple(ints(block_shape.elements)), **geometry)
    batch, channels = x.shape[0], x.shape[1] // window.taps
    needs(x.shape[1:] == (channels * window.taps, math.prod(window.output)))
    out, (of_batch, of_tap, of_window) = _zeros((batch, channels, *space), x.dtype), x.strides
    of_channel = of_tap * window.taps
    steps = [
        [unit * step for step in dense_strides(counts)]
        for unit, counts in ((of_tap, window.kernel), (of_window, window.output))
    ]
    if window.strides[-1] > 1 and typical(window.kernel[-1]) >= FEW_CHANNELS:
        # Taps and windows can swap roles, and the kernel's vectors run along the windows.
        swapped = {"strides": window.dilations, "dilations": window.strides}
        window, steps = (
            replace(window, kernel=window.output, output=window.kernel, **swapped),
            steps[::-1],
        )
    launch(
        pixel_windows.col2im,
        [
            out.view((batch, channels, 2), (*out.strides[:2], 1)),
            x.view((batch, channels, 2), (of_batch, of_channel, steps[1][-1])),
        ],
        _described(window),
        out.strides[2:],
        (*steps[0], *steps[1]),
        size=(channels * minimum(x.shape[2], 1), 2),  # Only windows bound the taps.
        block=(1, 2),
        cycles=x.size,
    )
    return out


@rule("LRN")
def local_response_normalization(
    x: Array, *, size: int, alpha: float, beta: float, bias: float
) -> Array:
    needs(size > 0 and x.ndim >= 2)
    below, above = (minimum(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    wider = padded(x, {1: (below, above)}, constant(0, x.dtype))
    windows = wider.view((below + 1 + above, *x.shape), (wider.strides[1], *wider.strides))
    energy = reduced(
        SUM._replace(each=with_options(magnitude_power, 1, exponent=2.0)), [0], windows
    )
    formula = with_options(response_normalized, 2, scale=alpha / size, bias=bias, beta=beta)
    return apply(formula, x, energy[0])
