"""Matrix products and convolutions, in floats or in exact integers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.indexing import OUT_OF_RANGE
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
from graphrun.kernels.language.values import DType
from graphrun.kernels.task import Range, Task
from graphrun.kernels.tiles import (
    STRIP_TILES,
    LeftRows,
    MultiplyStrip,
    Panel,
    Taps,
    Tile,
    as_float,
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

    `depth` counts words, each a float or four integers. The panels' row stride is their whole
    depth, which is greater if this launch takes only a part of it.
    """
    left = task.matrices[-2]
    rows = matrix_rows(left.row(task.rows.start), left.row_stride, task.rows.size)
    _multiply(task, lambda _: rows, 1, depth, tile, formula, task.scratch)


def conv(
    task: Task, depth: Value, group_size: Value, *sliding: Any, tile: Tile, formula: Formula
) -> None:
    """Convolve as an indirect matrix product, in which each row of the output is a pixel.

    The matrices are those of `matmul`, with an image on the left. Each `group_size` columns read
    the next `depth` of the image's channels.
    """
    window = Sliding(*sliding)
    table = TapTable(task, task.matrices[-2].pointer, window, tile.word)

    def rows_for(column: Value) -> LeftRows:
        channel = column // group_size * depth
        return lambda first, _: Taps(*table.rows_from(first), channel)

    _multiply(task, rows_for, window.taps, depth, tile, formula, table.end)


def _multiply(
    task: Task,
    rows_for: Callable[[Value], LeftRows],
    taps: Value | int,
    depth: Value,
    tile: Tile,
    formula: Formula,
    scratch: Pointer,
) -> None:
    panels = task.matrices[-1]

    def for_panel(column: Value) -> MultiplyStrip:
        left, following = rows_for(column), panels.row(column + tile.columns)
        panel = Panel(panels.row(column), depth, taps, following)
        if tile.narrow is None:
            return strip_multiplier(tile, left, task.rows.size, panel, tile.columns)
        return _narrow_multiplier(tile, left, task.rows.size, panel, scratch.to(FLOAT))

    # A call costs little beside a long sum, and what the formula reads is best fetched in bits.
    tiles = where(depth * taps > _SHALLOW, 1, constant(STRIP_TILES, INT, 1))
    store_tiles(task, tile, tiles, FLOAT if tile.word == FLOAT else INT32, for_panel, formula)


def _narrow_multiplier(
    tile: Tile, left: LeftRows, count: Value, panel: Panel, scratch: Pointer
) -> MultiplyStrip:
    """Multiply by a narrow panel: widened in registers for a few rows, or else once."""
    is_shared = count > _FEW_TILES * tile.rows
    with when(is_shared), loop(0, panel.depth * panel.taps * tile.columns, tile.columns) as row:
        for column in range(0, tile.columns, cpu().lanes):
            scratch[Span(row + column)] = as_float(panel.start[Span(row + column)], tile.narrow)
    ways = (tile._replace(narrow=None), replace(panel, start=scratch)), (tile, panel)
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
                epilogue.prefetch(row, column, tile.columns)
            multiply(sums, first, height)
            for span in spans(column, smaller(column + tile.columns, task.columns.stop)):
                result = partial(_vector_in_row, sums + (span.start - column), tile.columns)
                epilogue.store_rows(top, height, span, result, tile.rows)


def _vector_in_row(start: Pointer, width: int, row: Value) -> Value:
    return start[Span(row * width)]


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


def checked_index(task: Task, index: Value, size: Value) -> Value:
    """Return an index counted from the start. If it is out of range, trap and return 0."""
    index = index.to(INT)
    is_valid = (index >= -size) & (index < size)
    with when(~is_valid):
        task.trap(OUT_OF_RANGE, index, size)
    return where(is_valid, where(index < 0, index + size, index), 0)


def gather_columns(task: Task, indices: Pointer, size: Value, *, tile: Tile) -> None:
    """Copy the packed column at each index to a row. Matrices: the output, and the panels."""
    out, panels = task.matrices
    with loop(*task.rows) as row:
        index = checked_index(task, indices[row], size)
        column = panels.row(index - index % tile.columns) + index % tile.columns
        for span in spans(*task.columns):
            stored = column.gather(span, constant(tile.columns, INT, 1))
            out[row, span] = as_float(stored, tile.narrow) if out.pointer.dtype == FLOAT else stored
