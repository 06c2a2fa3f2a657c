"""Matrix products and convolutions, in floats or in exact integers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    INT,
    INT32,
    Number,
    Pointer,
    Span,
    Value,
    choice,
    constant,
    cpu,
    local_array,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.language.halves import widened
from graphrun.kernels.language.values import DType
from graphrun.kernels.task import Range, Task
from graphrun.kernels.tiles import (
    CACHE_LINE,
    STRIP_TILES,
    LeftRows,
    MultiplyStrip,
    Panel,
    Taps,
    Tile,
    matrix_rows,
    strip_multiplier,
    strips,
)
from graphrun.kernels.transposing import copy_block
from graphrun.kernels.windows import Sliding, TapTable

_SHALLOW = 100
_FEW_TILES = 3


def matmul(task: Task, depth: Value, *, tile: Tile, formula: Formula) -> None:
    """Multiply a matrix by packed panels, and store the result through a formula.

    Matrices: the output, the formula's other inputs, the left matrix, the panels.

    `depth` counts 32-bit words, into which narrow integers are grouped.
    """
    left = task.matrices[-2]
    first = left.row(task.rows.start).to(_word(task))
    stride = left.row_stride * left.pointer.dtype.itemsize // 4
    rows = matrix_rows(first, stride, task.rows.size)
    _multiply(task, lambda _: rows, 1, depth, tile, formula)


def conv(
    task: Task, depth: Value, group_size: Value, *sliding: Any, tile: Tile, formula: Formula
) -> None:
    """Convolve as an indirect matrix product, in which each row of the output is a pixel.

    The matrices are those of `matmul`, with an image on the left. Each `group_size` columns read
    the next `depth` of the image's channels.
    """
    window = Sliding(*sliding)
    table = TapTable(task, task.matrices[-2].pointer, window, _word(task))

    def rows_for(column: Value) -> LeftRows:
        channel = column // group_size * depth
        return lambda first, _: Taps(*table.rows_from(first), channel)

    _multiply(task, rows_for, window.taps, depth, tile, formula)


def _word(task: Task) -> DType:
    """Return the dtype that the left matrix is read as, and the sums are kept in."""
    return FLOAT if task.matrices[-2].pointer.dtype == FLOAT else INT32


def _multiply(
    task: Task,
    rows_for: Callable[[Value], LeftRows],
    taps: Value | int,
    depth: Value,
    tile: Tile,
    formula: Formula,
) -> None:
    panels = task.matrices[-1].pointer

    def for_panel(column: Value) -> MultiplyStrip:
        left, start = rows_for(column), panels + column * depth * taps
        panel = Panel(start, depth, taps, following=start + depth * taps * tile.columns)
        if tile.half is None:
            return strip_multiplier(tile, left, task.rows.size, panel, tile.columns)
        return _half_multiplier(tile, left, task.rows.size, panel, task.scratch.to(FLOAT))

    # A call costs little beside a long sum, and what the formula reads is best fetched in bits.
    tiles = where(depth * taps > _SHALLOW, 1, constant(STRIP_TILES, INT, 1))
    store_tiles(task, tile, tiles, _word(task), for_panel, formula)


def _half_multiplier(
    tile: Tile, left: LeftRows, count: Value, panel: Panel, scratch: Pointer
) -> MultiplyStrip:
    """Multiply by a 16-bit panel: widened in registers for a few rows, or else once."""
    assert tile.half is not None
    is_shared = count > _FEW_TILES * tile.rows
    with when(is_shared), loop(0, panel.depth * panel.taps * tile.columns, tile.columns) as row:
        for column in range(0, tile.columns, cpu().lanes):
            scratch[Span(row + column)] = widened(panel.start[Span(row + column)], tile.half)
    ways = (tile._replace(half=None), replace(panel, start=scratch)), (tile, panel)
    multipliers = [strip_multiplier(way, left, count, right, tile.columns) for way, right in ways]

    def multiply(target: Pointer, first: Value, height: Value) -> None:
        with choice(is_shared) as branches:
            for branch, multiplier in zip(branches, multipliers, strict=True):
                with branch:
                    multiplier(target, first, height)

    return multiply


def store_tiles(
    task: Task,
    tile: Tile,
    tiles: Number,
    dtype: DType,
    for_panel: Callable[[Value], MultiplyStrip],
    formula: Formula,
) -> None:
    """Compute the task's block in strips of `tiles`, as `dtype`, and store it by the formula."""
    epilogue = EpilogueStore(task.matrices[:-2], formula)
    sums = local_array(dtype, tile.strip_room * tile.columns)
    with loop(*task.columns, tile.columns) as column:
        multiply = for_panel(column)
        with strips(tile, task.rows.size, tiles) as (first, height):
            top = task.rows.start + first
            with loop(top, top + height) as row:
                for line in range(0, tile.columns, CACHE_LINE // 4):
                    epilogue.prefetch(row, column + line)
            multiply(sums, first, height)
            for span in spans(column, smaller(column + tile.columns, task.columns.stop)):
                store = epilogue.for_columns(span)
                with loop(height) as row:
                    store(top + row, sums[Span(row * tile.columns + span.start - column)])


def pack_panels(task: Task, depth: Value, *, width: int) -> None:
    """Pack a matrix of `depth` rows into panels. The last one is padded with zeros.

    Matrices: the panels, and the matrix.
    """
    panels, source = task.matrices
    with loop(*task.columns, width) as column:
        panel = panels.pointer + column * depth
        stop = smaller(column + width, task.columns.stop)
        with when(stop - column < width), loop(*task.rows) as row:
            for lane in range(0, width, cpu().lanes):
                panel[Span(row * width + lane)] = 0

        def write(row: Value, span: Span, vector: Value) -> None:
            panel[Span(row * width + span.start - column)] = span.padded(vector, 0)

        copy_block(source, task.rows, Range(column, stop), write)
