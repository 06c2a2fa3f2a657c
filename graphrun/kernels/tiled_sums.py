"""Sums over each pair of a row and a column, in any dtype: matrix products, and distances."""

import operator
from collections.abc import Sequence

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Matrix, Range, Task

TILE_ROWS = 6
# A panel has this many rows at most, so that it stays in the first-level cache.
PANEL_DEPTH = 128


def tiled_sums(
    task: Task, depth: Value, *, term: Formula, place: int, count: int, width: int, formula: Formula
) -> None:
    """Sum `term` along the depth for each row and column, and store the sum through `formula`.

    Matrices: the output, the formula's other inputs, and the term's `count` inputs. The input at
    `place` is [depth, columns] with dense rows, and the others are [rows, depth]. The scratch space
    holds a panel of `width` columns, and as many sums for each row.
    """
    stored, lefts = task.matrices[:-count], list(task.matrices[-count:])
    right, epilogue = lefts.pop(place), EpilogueStore(stored, formula)
    dtype, offsets = right.pointer.dtype, range(0, width, cpu().lanes)
    packed = task.scratch.to(dtype)
    sums = packed + (PANEL_DEPTH - task.rows.start) * width
    whole_tiles = task.rows.stop - task.rows.size % TILE_ROWS
    with loop(*task.columns, width) as first:
        columns = Range(first, smaller(first + width, task.columns.stop))
        with loop(task.rows.start * width, task.rows.stop * width, cpu().lanes) as index:
            sums[Span(index)] = constant(0, dtype)
        # Copying a panel pays if several tiles read it. It also fills up one that is too narrow.
        is_packed = (task.rows.size > 2 * TILE_ROWS) | (columns.size < width)
        with loop(0, depth, PANEL_DEPTH) as top:
            steps = Range(top, smaller(top + PANEL_DEPTH, depth))
            source = right.pointer + top * right.row_stride + first
            with when(is_packed), loop(steps.size) as step:
                for at in offsets:
                    span = Span(step * right.row_stride + at, columns.size - at)
                    packed[Span(step * width + at)] = source[span]
            panel = Pointer.at(where(is_packed, packed.address, source.address), dtype)
            stride = where(is_packed, width, right.row_stride)
            parts = (task.rows.start, whole_tiles, TILE_ROWS), (whole_tiles, task.rows.stop, 1)
            for start, stop, height in parts:
                with loop(start, stop, height) as row:
                    tile = _Tile([row + at for at in range(height)], offsets, panel)
                    with loop(steps.size) as step:
                        tile.add(term, lefts, top + step, place, panel + step * stride)
                    tile.add_to(sums, width)
        with loop(*task.rows) as row:
            for span in spans(*columns):
                epilogue.for_columns(span)(row, sums[Span(row * width + span.start - first)])


class _Tile:
    """The sums of a few rows and a panel's columns, held in registers."""

    def __init__(self, rows: Sequence[Value], offsets: Sequence[int], panel: Pointer) -> None:
        self._rows, self._offsets = rows, offsets
        self._totals = [[Variable(constant(0, panel.dtype)) for _ in offsets] for _ in rows]

    def add(
        self, term: Formula, lefts: Sequence[Matrix], step: Value, place: int, right: Pointer
    ) -> None:
        """Add the terms of one step along the depth."""
        vectors = [right[Span(at)] for at in self._offsets]
        for row, totals in zip(self._rows, self._totals, strict=True):
            scalars = [x.row(row)[step * x.column_stride].spread(cpu().lanes) for x in lefts]
            for total, vector in zip(totals, vectors, strict=True):
                inputs = [*scalars[:place], vector, *scalars[place:]]
                is_product = term is operator.mul
                total.set(fma(*inputs, total) if is_product else total + term(*inputs))  # type: ignore[call-arg]

    def add_to(self, sums: Pointer, width: int) -> None:
        for row, totals in zip(self._rows, self._totals, strict=True):
            for at, total in zip(self._offsets, totals, strict=True):
                sums[Span(row * width + at)] += total
