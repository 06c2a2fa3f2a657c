"""Convolutions as plain matrix products (im2col), for float64, which has no kernel of its own."""

import math
import operator

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.launches import needs
from graphrun.compiler.lowering.rules.copies import padded
from graphrun.compiler.lowering.rules.linalg import matmul
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.sizes import maximum, minimum
from graphrun.ops.windows import SlidingWindow

# A transposed convolution takes a launch for each tap.
_MOST_TAPS = 4096


def unfolded_conv(x: Array, window: SlidingWindow, weights: Array, groups: int) -> Array:
    """Multiply each group's filters by a matrix that has a column for each window."""
    befores = [maximum(before, 0) for before in window.before]
    margins = dict(enumerate(zip(befores, window.reach_after, strict=True), 2))
    image = padded(x, margins, constant(0, x.dtype))
    cropped = image[(..., *[slice(-minimum(before, 0), None) for before in window.before])]
    batch, filters = x.shape[0], weights.shape[0]
    depth, area = weights.shape[1] * window.taps, math.prod(window.output)
    columns = _windows(cropped, window, window.output).reshape(batch, groups, depth, area)
    sums = matmul(weights.reshape(groups, filters // groups, depth), columns)
    return sums.reshape(batch, filters, *window.output)


def folded_conv_transpose(x: Array, window: SlidingWindow, weights: Array, groups: int) -> Array:
    """Turn each pixel into a window by a matrix product, and add those up, a tap at a time."""
    needs(window.taps <= _MOST_TAPS, "its kernel has too many taps for float64")
    batch, depth, channels = x.shape[0], weights.shape[0] // groups, weights.shape[1] * groups
    filters = weights.reshape(groups, depth, weights.shape[1] * window.taps).moveaxis(1, 2)
    terms = matmul(filters, x.reshape(batch, groups, depth, math.prod(window.input)))
    terms = terms.reshape(batch, channels, *window.kernel, *window.input)
    # The sums have room for all of every window, and for all of the output.
    starts = [maximum(before, 0) for before in window.before]
    firsts = [maximum(-before, 0) for before in window.before]
    axes = zip(
        starts, window.output, firsts, window.input, window.strides, window.extents, strict=True
    )
    room = [
        maximum(start + count, first + (size - 1) * stride + extent)
        for start, count, first, size, stride, extent in axes
    ]
    sums = empty((batch, channels, *room), x.dtype)
    sums[...] = constant(0, x.dtype)
    targets = _windows(sums[(..., *[slice(first, None) for first in firsts])], window, window.input)
    for tap in np.ndindex(*map(int, window.kernel)):
        at = (slice(None), slice(None), *tap)
        apply(operator.add, targets[at], terms[at], out=targets[at])
    return sums[(..., *map(slice, starts, map(operator.add, starts, window.output)))]


def _windows(image: Array, window: SlidingWindow, counts: Ints) -> Array:
    """A view [batch, channels, *kernel, *counts] of so many windows along each axis."""
    steps = image.strides[2:]
    of_taps, of_windows = (map(operator.mul, steps, x) for x in (window.dilations, window.strides))
    shape = (*image.shape[:2], *window.kernel, *counts)
    return image.view(shape, (*image.strides[:2], *of_taps, *of_windows))
