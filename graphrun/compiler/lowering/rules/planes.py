"""Sliding windows for shapes that `images.py` is slow on: few channels, or a wide kernel.

Here an image is [batch, channels, *space], and its padding is real.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.images import tap_shifts
from graphrun.compiler.lowering.launches import FLOAT, launch, target
from graphrun.compiler.lowering.products import only_start, packing_cpu
from graphrun.compiler.lowering.rules.copies import padded
from graphrun.compiler.lowering.rules.reductions import SUM, Reduction, reduced
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.ir.sizes import all_surely_equal, ceil_div, maximum, minimum
from graphrun.kernels.planes import MOST_OUTPUTS, conv_planes
from graphrun.kernels.pooling import WIDEST_LINE
from graphrun.ops.common import with_size
from graphrun.ops.windows import SlidingWindow

# Every kernel's width divides it, and its rows of input stay in the cache.
_PIXELS_IN_A_BLOCK = 1920
# Longer sums are left to the kernels that add them up in parts.
_DEEPEST = 4096


def suits_planes(window: SlidingWindow, weights: Ints, groups: int) -> bool:
    """Whether a convolution with weights of that shape is faster by `convolved_planes`."""
    outputs, inputs, lanes = weights[0] // groups, weights[1], packing_cpu().lanes
    if not is_fixed(*weights):
        return False
    if inputs == outputs == 1 and groups > lanes // 2:
        is_thin = window.kernel[-1] > WIDEST_LINE
    else:
        is_thin = outputs <= max(lanes // 2, MOST_OUTPUTS)
    if not is_thin or window.taps * inputs > _DEEPEST or math.prod(window.strides) > window.taps:
        return False
    pixels, plane = (math.prod(map(typical, sizes)) for sizes in (window.output, _plane(window)))
    return 4 * lanes <= pixels and plane <= 5 * pixels


def _plane(window: SlidingWindow) -> Ints:
    """The size of the padded input, in strides."""
    axes = zip(window.before, window.input, window.reach_after, window.strides, strict=True)
    return tuple(ceil_div(before + size + after, stride) for before, size, after, stride in axes)


def convolved_planes(x: Array, window: SlidingWindow, weights: Array, groups: int) -> Array:
    """Convolve flattened planes. Windows that straddle two lines are computed, then skipped."""
    (batch, channels), (maps, inputs), plane = x.shape[:2], weights.shape[:2], _plane(window)
    axes = zip(window.before, window.input, plane, window.strides, strict=True)
    margins = [(before, count * stride - before - size) for before, size, count, stride in axes]
    x = _with_margins(x, 2, margins, 0.0, order=tuple(range(x.ndim)))
    # A plane for each place within a stride, so that neighbouring windows read neighbours.
    split = x.reshape(batch, channels, *_interleaved(plane, window.strides))
    image = split.transpose(0, 1, *range(3, split.ndim, 2), *range(2, split.ndim, 2)).contiguous()
    steps, places = np.divmod(tap_shifts(window.kernel, window.dilations)[:, 1:], window.strides)
    pitches, outputs = dense_strides(plane), maps // groups
    length = 1 + sum((size - 1) * pitch for size, pitch in zip(window.output, pitches, strict=True))
    length *= minimum(math.prod(window.output), 1)
    out = empty((batch, groups, outputs, length))
    by_group = image.reshape(batch, groups, inputs, math.prod(image.shape[2:]))
    matrices = weights.reshape(groups, outputs, -1).with_dense_rows()
    rows = min(outputs, MOST_OUTPUTS)
    launch(
        conv_planes,
        [
            out,
            matrices.broadcast_to((batch, *matrices.shape)),
            only_start(by_group, 2, (batch, groups)),
        ],
        inputs,
        by_group.strides[2],
        window.taps,
        constant(np.hstack([places, steps])),
        image.strides[2:],
        block=(rows, _PIXELS_IN_A_BLOCK),
        cycles=out.size * (inputs * window.taps + 4) // target().cpu.lanes,
        scratch=8 * window.taps,
        outputs=rows,
    )
    return out.view((batch, maps, *window.output), (maps * length, length, *pitches))


def pooled_by_axes(x: Array, window: SlidingWindow, how: Reduction) -> Array:
    """Pool along each axis in turn, which costs the sum of the kernel's sides and not its area."""
    for at, axis in enumerate(range(2, x.ndim)):
        before, count = window.before[at], window.output[at]
        x = _with_margins(x, axis, [(maximum(before, 0), window.reach_after[at])], how.initial)
        step = x.strides[axis]
        windows = x.view(
            (window.kernel[at], *with_size(x.shape, axis, count)),
            (step * window.dilations[at], *with_size(x.strides, axis, step * window.strides[at])),
            skip=-minimum(before, 0) * step,
        )
        x = reduced(how, [0], windows)[0]
    return x


def overlapped(blocks: Array, window: SlidingWindow) -> Array:
    """The sum of `blocks` [batch, *space, *kernel, channels], laid one stride apart.

    It is [batch, count, stride, count, stride, ..., channels], and includes what the pads cut off.
    """
    rank, batch, channels = window.rank, blocks.shape[0], blocks.shape[-1]
    axes = list(zip(window.input, window.kernel, window.strides, window.after, strict=True))
    # How many blocks reach each stride of the result, and how many strides that has.
    layers = [ceil_div(kernel, stride) for _, kernel, stride, _ in axes]
    counts = [
        size - 1 + ceil_div(kernel - minimum(after, 0), stride)
        for size, kernel, stride, after in axes
    ]
    around = [
        (n - 1, count - size) for n, count, (size, *_) in zip(layers, counts, axes, strict=True)
    ]
    within = [(0, -kernel % stride) for _, kernel, stride, _ in axes]
    blocks = _with_margins(blocks, 1, around + within, 0.0)
    of_block, of_tap = blocks.strides[1 : 1 + rank], blocks.strides[1 + rank : -1]
    # The next layer is from the next block, and from one stride earlier in it.
    of_layer = [b - t * s for b, t, s in zip(of_block, of_tap, window.strides, strict=True)]
    stack = blocks.view(
        (*layers, batch, *_interleaved(counts, window.strides), channels),
        (*of_layer, blocks.strides[0], *_interleaved(of_block, of_tap), blocks.strides[-1]),
        skip=sum((n - 1) * t * s for n, t, s in zip(layers, of_tap, window.strides, strict=True)),
    )
    total = stack if math.prod(layers) == 1 else reduced(SUM, range(rank), stack)
    return total[(0,) * rank]


def _with_margins(
    x: Array, axis: int, pairs: Sequence[tuple[int, int]], filler: float, order: Ints | None = None
) -> Array:
    """Pad `x`. `pairs` are the counts before and after each axis, from `axis` on."""
    margins = {
        at: pair for at, pair in enumerate(pairs, axis) if not all_surely_equal(pair, (0, 0))
    }
    return padded(x, margins, constant(filler, FLOAT), order) if margins else x


def _interleaved(first: Sequence[int], second: Sequence[int]) -> Ints:
    return tuple(each for pair in zip(first, second, strict=True) for each in pair)
