"""3 x 3 convolution by Winograd's method, which trades most multiplications for additions.

The image is cut into overlapping patches, each of which gives `side` x `side` output pixels. A
patch and the weights are both transformed, so that each position in the patch is one matrix
product over the channels. A third transform turns those products into pixels.

The transforms mix all pixels of a patch, so each result is rounded relative to the largest. Where
one dwarfs the others, as beside a fill value or a region of zeros, the patch is computed directly.
So is one that holds an infinity or a NaN.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    larger,
    local_array,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.language.values import DType, as_value
from graphrun.kernels.opcodes import SystemFunction
from graphrun.kernels.subroutines import call_shared
from graphrun.kernels.system import call_system, words_at
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import MAX_TILE_ROWS, Panel, Tile, as_float, matrix_rows, multiply_into
from graphrun.kernels.windows import Count, Sliding, TapTable, padded_row_size, unravel
from graphrun.kernels.winograd_transforms import transforms

# As bits of a float32: infinity, and the factor of 2**10 that a patch's results may span.
_INFINITY, _WIDEST_RANGE = 0xFF << 23, 10 << 23


def plane_size(patches: Count, width: Count) -> Count:
    """Return the floats to allocate for each position in a patch."""
    return padded_row_size(patches * width)


class _Filters(NamedTuple):
    """A panel of the direct method's weights, from one column on. See `recipes.packed_filters`."""

    start: Pointer
    channels: Value
    part: Value
    width: Number

    def taps(self, channel: Value, narrow: DType | None) -> list[Value]:
        """Load a vector for each of an input channel's nine taps."""
        first = channel - channel % self.part
        row, step = first * 8 + channel, smaller(self.part, self.channels - first)
        rows = (self.start[Span((row + tap * step) * self.width)] for tap in range(9))
        return [as_float(vector, narrow) for vector in rows]


def winograd_weights(
    task: Task, done: Pointer, system: Value, channels: Value, part: Value, *, side: int, tile: Tile
) -> None:
    """Transform one panel of weights, unless its flag in `done` says that a run has.

    Matrices: the transformed panels, and those of the direct method. Runs that do it at the same
    time write the same values. Few patches read the source again, so the host may unmap its pages.
    """
    target, source = (matrix.row(task.columns.start) for matrix in task.matrices)
    flag, matrix = done.to(INT) + task.columns.start // tile.columns, transforms(side).weights
    with when(flag.atomic_read().equals(0)):
        with loop(channels) as channel, loop(0, tile.columns, cpu().lanes) as column:
            taps = _Filters(source + column, channels, part, tile.columns).taps(
                channel, tile.narrow
            )
            lines = [_apply(matrix, [x.to(DOUBLE) for x in taps[at::3]]) for at in range(3)]
            rows = (_apply(matrix, list(line)) for line in zip(*lines, strict=True))
            for position, value in enumerate(itertools.chain(*rows)):
                place = (position * channels + channel) * tile.columns + column
                target[Span(place)] = value.to(FLOAT)
        flag.atomic("xchg", 1)
        forget = words_at(system)[SystemFunction.FORGET_PAGES]
        with when(forget.differs(0)):
            call_system(forget, source.address, channels * 9 * tile.columns * source.dtype.itemsize)


def winograd_conv(
    task: Task,
    filters: Pointer,
    channels: Value,
    part: Value,
    output_shape: tuple[Value, Value],
    *sliding: Any,
    side: int,
    tile: Tile,
    formula: Formula,
) -> None:
    """Convolve by Winograd's method F(`side` x `side`, 3 x 3).

    Matrices: the output, the formula's other inputs, the image, the transformed weights.

    The task's rows count patches. Each panel of weights holds all positions, one after another.
    `filters` are the weights before their transform.
    """
    narrow, tile = tile.narrow, tile._replace(narrow=None)
    *stored, image, weights = task.matrices
    window = Sliding(*sliding)
    table = TapTable(task, image.pointer, window, FLOAT)
    count, positions = task.rows.size, (side + 2) ** 2
    patches = _Planes(table.end.to(FLOAT), count, (channels + 15) // 16 * 16)
    width = (task.columns.size + tile.columns - 1) // tile.columns * tile.columns
    products = _Planes(patches.row(positions, 0), count + MAX_TILE_ROWS, width)
    _transform_patches(table, patches, count, channels, side)
    with loop(positions) as position, loop(0, width, tile.columns) as column:
        panel_size = channels * tile.columns
        first = weights.pointer + task.columns.start * channels * positions + position * panel_size
        start = first + column * channels * positions
        is_last = column + tile.columns >= width
        following = _either(is_last, first + panel_size, start + panel_size * positions)
        left = matrix_rows(patches.row(position, 0), patches.width, count)
        panel = Panel(start, channels, following=following)
        multiply_into(products.row(position, 0) + column, width, tile, left, count, panel)

    def compute_directly(pixels: Pointer, patch: Value, column: Value) -> None:
        lane = column % tile.columns
        own = _Filters(
            filters + ((column - lane) * channels * 9 + lane), channels, part, tile.columns
        )
        call_shared(_direct_patch, pixels, *table.rows_from(patch), *own, side=side, narrow=narrow)

    epilogue = EpilogueStore(stored, formula)
    _transform_products(task, products, window, output_shape, side, epilogue, compute_directly)


def _either(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer.at(where(condition, if_true.address, if_false.address), FLOAT)


class _Planes:
    """Scratch space with a matrix for each position in a patch, and a row for each patch."""

    def __init__(self, start: Pointer, patches: Value, width: Value) -> None:
        self._start, self.width, self._size = start, width, plane_size(patches, width)

    def row(self, position: Number, patch: Number) -> Pointer:
        return self._start + (self._size * position + self.width * patch)


def _transform_patches(
    table: TapTable, patches: _Planes, count: Value, channels: Value, side: int
) -> None:
    """Apply the input transform to each patch."""
    with loop(count) as patch:
        for span in spans(channels):

            def read(position: Value, span: Span = span) -> Value:
                return table(position, patch)[span]

            def write(position: Value, value: Value, span: Span = span) -> None:
                patches.row(position, patch)[Span(span.start)] = value

            _both_axes(transforms(side).patch, read, write)


def _transform_products(
    task: Task,
    products: _Planes,
    window: Sliding,
    output_shape: tuple[Value, Value],
    side: int,
    epilogue: EpilogueStore,
    compute_directly: Callable[[Pointer, Value, Value], None],
) -> None:
    """Apply the output transform and store the pixels, computing uneven patches again."""
    (height, width), lanes = output_shape, cpu().lanes
    pixels = local_array(FLOAT, side * side * lanes)
    with loop(task.rows.size) as patch:
        image, down, across = unravel(task.rows.start + patch, window.outputs)
        top, left = down * side, across * side
        rows, columns = smaller(side, height - top), smaller(side, width - left)
        for span in spans(*task.columns):
            extremes = _Extremes()

            def read(position: Value, span: Span = span) -> Value:
                return products.row(position, patch)[Span(span.start - task.columns.start)]

            def write(pixel: Value, value: Value, extremes: _Extremes = extremes) -> None:
                pixels[Span(pixel * lanes)] = value
                extremes.include(value)

            _both_axes(transforms(side).results, read, write)
            with when(extremes.are_far_apart()):
                # A pixel past the image's edge may be tiny, but is not stored.
                extremes.smallest.set(_INFINITY)
                with loop(rows) as y, loop(columns) as x:
                    extremes.include(pixels[Span((y * side + x) * lanes)])
                with when(extremes.are_far_apart()):
                    compute_directly(pixels, patch, as_value(span.start))
            store = epilogue.for_columns(span)
            with loop(rows) as y, loop(columns) as x:
                value = pixels[Span((y * side + x) * lanes)]
                store((image * height + top + y) * width + left + x, value)


class _Extremes:
    """Each channel's largest and smallest magnitude in a patch, as the bits of a float32.

    Those are ordered as the floats are, and a NaN comes above infinity.
    """

    def __init__(self) -> None:
        self.largest, self.smallest = (Variable(constant(x, INT32)) for x in (0, _INFINITY))

    def include(self, value: Value) -> None:
        magnitude = abs(value).bits_as(INT32)
        self.largest.set(larger(self.largest, magnitude))
        self.smallest.set(smaller(self.smallest, magnitude))

    def are_far_apart(self) -> Value:
        """Whether each channel has a pixel that the peak dwarfs, or the peak is not finite."""
        peak = self.largest.fold(larger)
        return (peak - _WIDEST_RANGE > self.smallest.fold(larger)) | (peak >= _INFINITY)


def _direct_patch(
    pixels: Pointer,
    table: Pointer,
    table_stride: Value,
    *weights: Any,
    side: int,
    narrow: DType | None,
) -> None:
    """Convolve one patch window by window, for one vector of output channels."""
    lanes, size, filters = cpu().lanes, side + 2, _Filters(*weights)
    with loop(side * side) as pixel:
        pixels[Span(pixel * lanes)] = 0
    with loop(filters.channels) as channel:
        taps = filters.taps(channel, narrow)
        with loop(side) as y, loop(side) as x:
            total = pixels[place := Span((y * side + x) * lanes)]
            for down, across in itertools.product(range(3), repeat=2):
                source = table[((y + down) * size + x + across) * table_stride]
                total = fma(Pointer.at(source, FLOAT)[channel], taps[down * 3 + across], total)
            pixels[place] = total


def _both_axes(
    matrix: NDArray[np.float64],
    read: Callable[[Value], Value],
    write: Callable[[Value, Value], None],
) -> None:
    """Apply `matrix` down the columns of a square of vectors, and then along its rows."""
    (outputs, inputs), lanes = matrix.shape, cpu().lanes
    halfway = local_array(FLOAT, outputs * inputs * lanes)
    with loop(inputs) as x:
        for y, value in enumerate(_apply(matrix, [read(x + y * inputs) for y in range(inputs)])):
            halfway[Span((x + y * inputs) * lanes)] = value
    with loop(outputs) as row:
        values = [halfway[Span((row * inputs + x) * lanes)] for x in range(inputs)]
        for column, value in enumerate(_apply(matrix, values)):
            write(row * outputs + column, value)


def _apply(matrix: NDArray[np.float64], values: list[Value]) -> list[Value]:
    """Multiply a constant matrix by a column of vectors, skipping its zeros."""
    results = []
    for row in matrix.tolist():
        # A factor of 1 goes first, where it costs nothing.
        terms = sorted((at for at, factor in enumerate(row) if factor), key=lambda at: row[at] != 1)
        total = values[terms[0]] * row[terms[0]]
        for at in terms[1:]:
            total = fma(values[at], row[at], total)
        results.append(total)
    return results
