"""Sums over each pair of a row and a column, in any dtype: matrix products, and distances."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    choice,
    constant,
    cpu,
    fma,
    larger,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Access, Matrix, Range, Task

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
    packed = task.scratch.to(right.pointer.dtype)
    sums = packed + (PANEL_DEPTH - task.rows.start) * width
    lanes = cpu().lanes * 4 // max(4, packed.dtype.itemsize)
    tiles = _Tiles(task.rows, lefts, term, place, sums, width, lanes)
    with loop(*task.columns, width) as first:
        columns = Range(first, smaller(first + width, task.columns.stop))
        # Copying a panel pays if several tiles read it. It also fills up one that is too narrow.
        is_packed = (task.rows.size > 2 * TILE_ROWS) | (columns.size < width)
        with loop(0, larger(depth, 1), PANEL_DEPTH) as top:
            steps = Range(top, smaller(top + PANEL_DEPTH, depth))
            source = right.pointer + top * right.row_stride + first
            with when(is_packed), loop(steps.size) as step:
                for at in range(0, width, cpu().lanes):
                    span = Span(step * right.row_stride + at, columns.size - at)
                    packed[Span(step * width + at)] = source[span]
            panel = Pointer.at(where(is_packed, packed.address, source.address), packed.dtype)
            stride = where(is_packed, width, right.row_stride)
            with choice(columns.size > width - lanes) as (whole, narrow):
                with whole:
                    tiles.add(panel, stride, steps, range(0, width, lanes))
                with narrow, loop(0, columns.size, lanes) as offset:
                    tiles.add(panel, stride, steps, [offset])
        with loop(*task.rows) as row:
            for span in spans(*columns):
                epilogue.for_columns(span)(row, sums[Span(row * width + span.start - first)])


class _Tiles(NamedTuple):
    """A task's rows, whose `sums` are worked out a few rows at a time, in registers of `lanes`."""

    rows: Range
    lefts: Sequence[Matrix]
    term: Formula
    place: int
    sums: Pointer
    width: int
    lanes: int

    def add(self, panel: Pointer, stride: Value, steps: Range, offsets: Sequence[Number]) -> None:
        """Add a panel's terms, for a register's worth of columns at each offset."""
        whole = self.rows.stop - self.rows.size % TILE_ROWS
        zero = constant(0, panel.dtype, self.lanes)
        for rows, height in ((self.rows.start, whole), TILE_ROWS), ((whole, self.rows.stop), 1):
            with loop(*rows, height) as first:
                totals = [[Variable(zero) for _ in offsets] for _ in range(height)]
                with loop(steps.size) as step:
                    vectors = [(panel + step * stride + at).read(self.lanes) for at in offsets]
                    for at, row in enumerate(totals):
                        self._add_step(row, first + at, steps.start + step, vectors)
                for at, row in enumerate(totals):
                    for offset, total in zip(offsets, row, strict=True):
                        target = self.sums + (first + at) * self.width + offset
                        target.write(total + where(steps.start > 0, target.read(self.lanes), zero))

    def _add_step(
        self, totals: Sequence[Variable], row: Value, step: Value, vectors: Sequence[Value]
    ) -> None:
        scalars = [x.row(row)[step * _column_stride(x)].spread(self.lanes) for x in self.lefts]
        for total, vector in zip(totals, vectors, strict=True):
            if self.term is operator.mul:
                total.set(fma(scalars[0], vector, total))
            else:
                total.set(total + self.term(*scalars[: self.place], vector, *scalars[self.place :]))


def _column_stride(matrix: Matrix) -> Number:
    return 1 if matrix.access in (Access.DENSE, Access.PER_COLUMN) else matrix.column_stride
