"""Max and average pooling."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, ArraySpec, apply, constant, tables
from graphrun.compiler.lowering.epilogues import Epilogue, Finish, no_finish
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.images import (
    FEW_CHANNELS,
    channels_last,
    needs_small_sizes,
    on_pixels,
    slide_channelwise,
)
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.planes import pooled_by_axes
from graphrun.compiler.lowering.rules.reductions import MAX, SUM, Reduction
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import all_surely_equal
from graphrun.kernels.formulas import cast, with_options
from graphrun.kernels.pooling import pool
from graphrun.ops.windows import SlidingWindow, sliding_window

# A larger window is faster one axis at a time.
_MOST_TAPS = 64


@rule("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: tuple[int, ...],
    storage_order: int = 0,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    needs(x.size and storage_order in (0, 1))
    window = sliding_window(x.shape[2:], kernel_shape, **geometry)
    epilogue, lowest = finish(x.shape[:2] + window.output, x.dtype), -math.inf
    if x.dtype != FLOAT:  # Bytes, which floats hold exactly.
        needs(x.dtype.kind in "iu", "it has no kernel for this dtype")
        epilogue, lowest = (
            epilogue.after(with_options(cast, 1, dtype=x.dtype)),
            np.iinfo(x.dtype).min,
        )
        x = apply(with_options(cast, 1, dtype=FLOAT), x, dtype=FLOAT)
    return _pooled(x, window, epilogue, MAX._replace(initial=float(lowest)))


@rule("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: tuple[int, ...],
    count_include_pad: int = 0,
    finish: Finish = no_finish,
    **geometry: Any,
) -> Array:
    needs(x.dtype == FLOAT and x.size)
    window = sliding_window(x.shape[2:], kernel_shape, **geometry)
    inside = (*window.reach_after, *window.before)
    if all_surely_equal(inside, [0] * len(inside)) or (
        count_include_pad and not geometry.get("ceil_mode")
    ):
        divisor = constant(window.taps, FLOAT)
    else:
        settings = kernel_shape, tuple(geometry.items()), bool(count_include_pad)
        spec = ArraySpec(FLOAT, (x.shape[0], *window.output))
        (counts,) = tables(recipes.pool_counts, settings, (x.shape[0], *x.shape[2:]), spec)
        divisor = counts[:, None]
    epilogue = finish(x.shape[:2] + window.output, FLOAT)
    return _pooled(x, window, epilogue.after(operator.truediv, divisor), SUM)


def _pooled(x: Array, window: SlidingWindow, epilogue: Epilogue, how: Reduction) -> Array:
    needs_small_sizes(x, window)
    if typical(x.shape[1]) < FEW_CHANNELS or window.taps > _MOST_TAPS:
        overhangs = map(operator.lt, map(typical, window.input), window.extents)
        return epilogue(pooled_by_axes(x, window.trimmed() if any(overhangs) else window, how))
    image, start = channels_last(x).with_dense_rows(), how.initial
    compute = partial(
        slide_channelwise, pool, image, window, filler=start, combine=how.combine, initial=start
    )
    return on_pixels(x.shape[:2] + window.output, epilogue, compute)
