"""3 x 3 convolution by Winograd's method, which trades most multiplications for additions.

The image is cut into overlapping patches, each of which gives `side` x `side` output pixels. A
patch and the weights are both transformed, so that each position in the patch is one matrix
product over the channels. A third transform turns those products into pixels.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphrun.kernels.elementwise import Epilogue
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    INT32,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    local_array,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import MAX_TILE_ROWS, Panel, Tile, matrix_rows, multiply_into
from graphrun.kernels.windows import Count, Sliding, TapTable, padded_row_size, unravel
from graphrun.kernels.winograd_transforms import transforms


def plane_size(patches: Count, width: Count) -> Count:
    """The floats for each position."""
    return padded_row_size(patches * width)


def winograd_conv(
    task: Task,
    channels: Value,
    output_shape: tuple[Value, Value],
    *sliding: Any,
    side: int,
    tile: Tile,
    formula: Formula,
) -> None:
    """Matrices: the output, the formula's other inputs, the image, the transformed weights.

    The task's rows count patches. Each panel of weights holds all positions, one after another.
    """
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
    _transform_products(task, products, window, output_shape, side, Epilogue(stored, formula))


def _either(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer.at(where(condition, if_true.address, if_false.address), FLOAT)


class _Planes:
    """For each position in a patch, a matrix with a row for each patch."""

    def __init__(self, start: Pointer, patches: Value, width: Value) -> None:
        self._start, self.width, self._size = start, width, plane_size(patches, width)

    def row(self, position: Number, patch: Number) -> Pointer:
        return self._start + (self._size * position + self.width * patch)


def _transform_patches(
    table: TapTable, patches: _Planes, count: Value, channels: Value, side: int
) -> None:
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
    epilogue: Epilogue,
) -> None:
    (height, width), lanes = output_shape, cpu().lanes
    pixels, poison = local_array(FLOAT, side * side * lanes), Variable(constant(0, INT32))
    with loop(task.rows.size) as patch:
        image, down, across = unravel(task.rows.start + patch, window.outputs)
        top, left = down * side, across * side
        for span in spans(*task.columns):

            def read(position: Value, span: Span = span) -> Value:
                return products.row(position, patch)[Span(span.start - task.columns.start)]

            def write(pixel: Value, value: Value) -> None:
                pixels[Span(pixel * lanes)] = value

            _both_axes(transforms(side).results, read, write)
            store = epilogue.for_columns(span)
            with loop(smaller(side, height - top)) as y, loop(smaller(side, width - left)) as x:
                value = pixels[Span((y * side + x) * lanes)]
                poison.set(poison | (value - value).bits_as(INT32))
                store((image * height + top + y) * width + left + x, value)
    # An infinity or a NaN has spread over its whole patch, further than it should.
    with when(poison.fold(operator.or_).differs(0)):
        task.trap()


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
    results = []
    for row in matrix.tolist():
        # A factor of 1 goes first, where it costs nothing.
        terms = sorted((at for at, factor in enumerate(row) if factor), key=lambda at: row[at] != 1)
        total = values[terms[0]] * row[terms[0]]
        for at in terms[1:]:
            total = fma(values[at], row[at], total)
        results.append(total)
    return results
