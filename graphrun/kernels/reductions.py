"""Sums, maxima and the like. Each task reduces its own block, to one row or one column."""

from collections.abc import Callable
from typing import TypeAlias

from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    FLOAT,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    loop,
    spans,
    where,
)
from graphrun.kernels.task import Range, Task

Combine: TypeAlias = Callable[[Value, Value], Value]

_CHAINS = 4


def fold_row(
    columns: Range, read: Callable[[Span], Value], combine: Combine, initial: Value
) -> Value:
    """`read` over a row, combined into a scalar. Several partial results advance at once."""
    lanes = cpu().lanes
    totals = [Variable(initial) for _ in range(_CHAINS)]
    bulk = columns.stop - columns.size % (_CHAINS * lanes)
    with loop(columns.start, bulk, _CHAINS * lanes) as column:
        for at, total in enumerate(totals):
            total.set(combine(total.get(), read(Span(column + at * lanes))))
    a, b, c, d = totals
    for span in spans(bulk, columns.stop):
        a.set(combine(a.get(), span.padded(read(span), initial)))
    return combine(combine(a, b), combine(c, d)).fold(combine)


def reduce_columns(
    task: Task, block: Value, divisor: Value, *, formula: Formula, combine: Combine, initial: float
) -> None:
    """Matrices: the output, with a column for each `block` columns; then the formula's inputs."""
    out, *inputs = task.matrices
    start = constant(initial, out.pointer.dtype)
    with loop(*task.rows) as row:
        total = fold_row(
            task.columns,
            lambda span: formula(*(matrix[row, span] for matrix in inputs)),
            combine,
            start,
        )
        out.row(row)[task.columns.start // block * out.column_stride] = _divided(total, divisor)


def reduce_rows(
    task: Task, block: Value, divisor: Value, *, formula: Formula, combine: Combine, initial: float
) -> None:
    """Matrices: the output, with a row for each `block` rows; then the formula's inputs."""
    out, *inputs = task.matrices
    start = constant(initial, out.pointer.dtype)
    for span in spans(*task.columns):

        def read(row: Value, span: Span = span) -> Value:
            return formula(*(matrix[row, span] for matrix in inputs))

        even, odd = Variable(start), Variable(start)
        pairs = task.rows.stop - task.rows.size % 2
        with loop(task.rows.start, pairs, 2) as row:
            even.set(combine(even.get(), read(row)))
            odd.set(combine(odd.get(), read(row + 1)))
        with loop(pairs, task.rows.stop) as row:
            even.set(combine(even.get(), read(row)))
        out[task.rows.start // block, span] = _divided(combine(even, odd), divisor)


def index_of_extreme(x: Value, extreme: Value, place: Value, *, nowhere: int) -> Value:
    """`place` where `x` is the extreme. If there is a NaN, that is the extreme."""
    return where(x.equals(extreme) | x.is_nan(), place, nowhere)


def _divided(total: Value, divisor: Value) -> Value:
    """Only floats have a mean."""
    return total / divisor.to(FLOAT) if total.dtype == FLOAT else total
