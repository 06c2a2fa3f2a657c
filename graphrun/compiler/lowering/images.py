"""Sliding windows over images. Here an image is [batch, *space, channels], as kernels want it."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, target
from graphrun.compiler.lowering.products import (
    Panels,
    even_parts,
    multiply,
    only_start,
    tasks_wanted,
)
from graphrun.compiler.lowering.strides import Ints, reshaped_strides
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import all_surely_equal, ceil_div, maximum, minimum, surely_equal
from graphrun.kernels import gemm
from graphrun.kernels.pooling import WIDEST_LINE, Run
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
    sizes = window.extents + window.dilations + window.strides + window.before + window.after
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


def filler_row(count: int, value: float = 0.0, dtype: DType = FLOAT) -> Array:
    """The row of values that a tap reads where it falls in the padding."""
    return constant(value, dtype).broadcast_to((count,)).contiguous()


def convolve(
    image: Array,
    window: SlidingWindow,
    panels: Panels,
    out: Array,
    epilogue: Epilogue,
    filler: Array | None = None,
) -> None:
    """Launch a convolution. `panels` has a matrix per group, with a row per tap and channel."""
    (image, window), groups = _without_unit_width(image, window), panels.array.shape[0]
    depth = image.shape[-1] // groups
    window = _with_runs_joined(window, image) if groups == 1 else window
    taps = window.taps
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
            scratch=lambda rows: table_bytes(rows, taps),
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
    filler: Array | None = None,
    **options: Any,
) -> None:
    """Launch one of `kernels.pooling`."""
    needs_small_sizes(window)
    image, window = _without_unit_width(image, window)
    channels, width = image.shape[-1], window.output[-1]
    run, spacing, step = _best_run(window)
    lines = constant(tap_shifts(window.kernel, window.dilations)[:: run.width])
    runs = (
        image.shape[0]
        * math.prod(window.output[:-1])
        * ceil_div(width, run.length * spacing)
        * minimum(spacing, width)
    )
    filler = filler or filler_row(channels, 0, image.dtype)
    cycles = out.size * (window.taps + 8) // 12
    rows = even_parts(runs, minimum(24, runs // tasks_wanted(cycles)), 1)

    def compute(stored: list[Array]) -> None:
        launch(
            kernel,
            [*stored, only_start(image, image.ndim, ()), *weights],
            spacing,
            step,
            *sliding(image, window, filler, lines),
            size=(runs, channels),
            block=(rows, maximum(channels, 1)),
            cycles=cycles,
            scratch=table_bytes(run.reach, lines.shape[0]),
            run=run,
            formula=epilogue.formula,
            **options,
        )

    as_rows(out, epilogue, compute)


def _without_unit_width(image: Array, window: SlidingWindow) -> tuple[Array, SlidingWindow]:
    """Drop a last axis of width 1, in which sequences are often stored. Kernels are fastest
    along long lines."""
    last = window.input[-1], window.kernel[-1], window.output[-1], window.before[-1]
    if window.rank == 1 or not all_surely_equal(last, (1, 1, 1, 0)):
        return image, window
    shorter = SlidingWindow(*(getattr(window, field.name)[:-1] for field in fields(window)))
    return _without_unit_width(image[..., 0, :], shorter)


def _best_run(window: SlidingWindow) -> tuple[Run, int, int]:
    """The shape of a run, how far apart its pixels lie, and how far apart those that it reads."""
    taps, stride, dilation = int(window.kernel[-1]), window.strides[-1], window.dilations[-1]
    if taps > WIDEST_LINE or stride > taps or min(stride, dilation) > 1:
        taps, stride, spacing, step = 1, 1, 1, stride
    else:  # Windows that lie a dilation apart share their pixels.
        spacing = step = dilation
    across = ceil_div(typical(window.output[-1]), spacing)
    longest = min(12, target().cpu.registers - 2 - taps)
    # Starting a run costs about as much as three more pixels.
    length = min(range(4, longest + 1), key=lambda each: ceil_div(across, each) * (each + 3))
    return Run(length, taps, stride), spacing, step
