"""Sliding windows over images. Here an image is [batch, *space, channels], as kernels want it."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed
from graphrun.compiler.lowering.launches import FLOAT, launch, needs
from graphrun.compiler.lowering.products import (
    Panels,
    even_parts,
    multiply,
    only_start,
    tasks_wanted,
)
from graphrun.compiler.lowering.strides import Ints, reshaped_strides
from graphrun.ir import Tensor
from graphrun.ir.sizes import all_surely_equal, ceil_div, maximum, minimum, surely_equal
from graphrun.kernels import gemm
from graphrun.kernels.pooling import RUN, WIDEST_LINE, Run
from graphrun.kernels.windows import table_bytes
from graphrun.limits import reserve
from graphrun.ops.windows import SlidingWindow

# Fewer channels than this are too short a loop, and leave most of a vector empty.
FEW_CHANNELS = 8
# Pads, strides and extents are multiplied by an image's strides, which must not overflow.
_FARTHEST = 1 << 28


def channels_last(x: Array) -> Array:
    return x.moveaxis(1, -1)


def on_pixels(shape: Ints, epilogue: Epilogue, compute: Callable[[Array, Epilogue], None]) -> Array:
    """A channels-first result of `shape`, which `compute` fills through a channels-last view."""
    out = empty(shape, epilogue.dtype, (0, *range(2, len(shape)), 1))
    compute(channels_last(out), epilogue.viewed(shape, channels_last))
    return out


def as_rows(out: Array, epilogue: Epilogue, compute: Callable[[list[Array]], None]) -> None:
    """Let `compute` fill in an image, given it and the epilogue's inputs with a row per pixel."""
    shape = math.prod(out.shape[:-1]), out.shape[-1]
    inputs = epilogue.viewed(out.shape, lambda x: x.reshape(shape)).inputs
    is_regular = reshaped_strides(out.shape, out.strides, shape)
    rows = out.reshape(shape) if is_regular else empty(shape, out.dtype)
    compute([rows, *inputs])
    if not is_regular:
        out[...] = rows.reshape(out.shape)


def needs_small_sizes(window: SlidingWindow) -> None:
    sizes = window.extents + window.strides + window.before + window.after
    needs(all(abs(size) < _FARTHEST for size in sizes if is_fixed(size)))


def sliding(
    image: Array, window: SlidingWindow, filler: Array, shifts: Array | None = None
) -> tuple[Any, ...]:
    """The arguments that `kernels.windows.Sliding` describes."""
    needs_small_sizes(window)
    batch = image.shape[0]
    shifts = shifts or constant(tap_shifts(window.kernel, window.dilations))
    return (
        shifts.shape[0],
        shifts,
        filler,
        (batch, *window.output),
        (1, *window.strides),
        (0, *window.before),
        (batch, *window.input),
        image.strides[:-1],
    )


def tap_shifts(kernel: Ints, dilations: Ints) -> Tensor:
    """A row for each tap, with its displacement along the batch and each axis of the space."""
    kernel = tuple(map(int, kernel))
    reserve((*kernel, 1 + len(kernel)), 8)
    taps = np.indices((1, *kernel), np.int64).reshape(1 + len(kernel), -1).T
    return taps * (1, *dilations)


def filler_row(count: int, value: float = 0.0) -> Array:
    """The row of values that a tap reads where it falls in the padding."""
    return constant(value, FLOAT).broadcast_to((count,)).contiguous()


def convolve(
    image: Array,
    window: SlidingWindow,
    panels: Panels,
    out: Array,
    epilogue: Epilogue,
    filler: Array | None = None,
) -> None:
    """Launch a convolution. `panels` has a matrix per group, with a row per tap and channel."""
    groups = panels.array.shape[0]
    depth = image.shape[-1] // groups
    window = _with_runs_joined(window, image) if groups == 1 else window
    taps, axes = window.taps, 1 + window.rank
    flat = math.prod(image.shape[:-1]), groups, depth
    is_pointwise = max(window.strides) == 1 and all_surely_equal(
        (*window.output, *window.before), (*window.input, *[0] * window.rank)
    )
    is_matrix = taps == 1 and is_pointwise and reshaped_strides(image.shape, image.strides, flat)

    def compute(stored: list[Array]) -> None:
        by_group = [
            x.reshape(x.shape[0], groups, out.shape[-1] // groups).moveaxis(1, 0) for x in stored
        ]
        if is_matrix:
            left = image.reshape(flat).moveaxis(1, 0)
            multiply(gemm.matmul, by_group, left, panels, epilogue.formula)
            return
        # Where each panel holds whole columns of one group, all groups can share a table of taps.
        outputs = by_group[0].shape[-1]
        is_joined = groups > 1 and not outputs % panels.tile.columns
        joined = Panels(panels.array.reshape(-1, *panels.array.shape[-2:]), panels.tile)
        multiply(
            gemm.conv,
            stored if is_joined else by_group,
            only_start(image, image.ndim, ())
            if is_joined
            else image.view((groups, 2, 2), (depth, 2, 1)),
            joined if is_joined else panels,
            epilogue.formula,
            outputs,
            *sliding(image, window, filler or filler_row(groups * panels.depth // taps)),
            taps=taps,
            scratch=lambda rows: table_bytes(rows, taps, axes),
        )

    as_rows(out, epilogue, compute)


def _with_runs_joined(window: SlidingWindow, image: Array) -> SlidingWindow:
    """Merge the taps along the last axis into one, if they are adjacent and never padding."""
    is_dense = surely_equal(image.strides[-2], image.shape[-1]) and window.dilations[-1] == 1
    if not (is_dense and stays_within_rows(window)):
        return window
    return replace(window, kernel=(*window.kernel[:-1], 1))


def stays_within_rows(window: SlidingWindow) -> bool:
    """Whether a convolution surely reads no padding along the last axis."""
    # With a free size and a stride, only the pads tell.
    ends = window.after[-1], window.reach_after[-1]
    return surely_equal(window.before[-1], 0) and any(surely_equal(end, 0) for end in ends)


def slide_channelwise(
    kernel: Callable[..., None],
    image: Array,
    window: SlidingWindow,
    out: Array,
    epilogue: Epilogue,
    *weights: Array,
    filler: float = 0.0,
    **options: Any,
) -> None:
    """Launch one of `kernels.pooling`."""
    needs_small_sizes(window)
    image, window = _without_unit_width(image, window)
    channels, width = image.shape[-1], window.output[-1]
    is_one_line = window.dilations[-1] == 1 and window.kernel[-1] <= WIDEST_LINE
    run = Run(int(window.kernel[-1]) if is_one_line else 1, window.strides[-1])
    outputs, steps = (
        (*window.output[:-1], ceil_div(width, RUN)),
        (*window.strides[:-1], RUN * run.stride),
    )
    shifts = _run_shifts(window.kernel, window.dilations, run)
    runs, taps = image.shape[0] * math.prod(outputs), shifts.shape[0]
    arguments = sliding(
        image, replace(window, output=outputs, strides=steps), filler_row(channels, filler), shifts
    )
    cycles = out.size * (window.taps + 8) // 12
    rows = even_parts(runs, minimum(24, 4096 // taps, runs // tasks_wanted(cycles)), 1)

    def compute(stored: list[Array]) -> None:
        launch(
            kernel,
            [*stored, only_start(image, image.ndim, ()), *weights],
            width,
            *arguments,
            size=(runs, channels),
            block=(rows, maximum(channels, 1)),
            cycles=cycles,
            scratch=table_bytes(rows, taps, 1 + window.rank),
            run=run,
            formula=epilogue.formula,
            **options,
        )

    as_rows(out, epilogue, compute)


def _without_unit_width(image: Array, window: SlidingWindow) -> tuple[Array, SlidingWindow]:
    """Drop a last axis of width 1, in which sequences are often stored. It would fill only one
    pixel of each run."""
    last = window.input[-1], window.kernel[-1], window.output[-1], window.before[-1]
    if window.rank == 1 or not all_surely_equal(last, (1, 1, 1, 0)):
        return image, window
    shorter = SlidingWindow(*(getattr(window, field.name)[:-1] for field in fields(window)))
    return _without_unit_width(image[..., 0, :], shorter)


def _run_shifts(kernel: Ints, dilations: Ints, run: Run) -> Array:
    lines = tap_shifts(kernel, dilations)[:: run.width]
    shifts = lines.repeat(len(run.offsets), axis=0)
    shifts[:, -1] += np.tile(run.offsets, len(lines))
    return constant(shifts)
