"""Sums, maxima and the like. Each task reduces its own block, to one row or one column."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Range, Task

Combine: TypeAlias = Callable[[Value, Value], Value]

_CHAINS = 4
# A float32 sum takes at most this many terms before it is carried over.
_TERMS_IN_A_BLOCK = 64


@contextmanager
def summed_in_blocks(
    indices: Range, step: int, totals: Sequence[Variable], combine: Combine = operator.add
) -> Iterator[Range]:
    """Cut a loop that adds to `totals` at each `step` into blocks, and give each block's range.

    Between blocks the totals are carried over with Kahan's compensation, so a sum's error does not
    grow with its length. Anything but a sum of floats gets the whole range at once.
    """
    if combine is not operator.add or totals[0].dtype != FLOAT:
        yield indices
        return
    size, carried = step * _TERMS_IN_A_BLOCK, [Variable(constant(0)) for _ in totals]
    with loop(*indices, size) as first:
        yield Range(first, smaller(first + size, indices.stop))
        with when(first + size < indices.stop):
            for total, earlier in zip(totals, carried, strict=True):
                rounded = earlier + total
                lost = total - (rounded - earlier)
                total.set(where(abs(lost) < math.inf, lost, 0.0))
                earlier.set(rounded)
    for total, earlier in zip(totals, carried, strict=True):
        total += earlier


def fold_row(
    columns: Range, read: Callable[[Span], Value], combine: Combine, initial: Value
) -> Value:
    """Reduce `read` over a row to a scalar. Several partial results advance at once."""
    lanes = cpu().lanes
    totals = [Variable(initial) for _ in range(_CHAINS)]
    bulk = columns.stop - columns.size % (_CHAINS * lanes)
    with summed_in_blocks(Range(columns.start, bulk), _CHAINS * lanes, totals, combine) as block:
        with loop(*block, _CHAINS * lanes) as column:
            for at, total in enumerate(totals):
                total.set(combine(total.get(), read(Span(column + at * lanes))))
    a, b, c, d = totals
    for span in spans(bulk, columns.stop):
        a.set(combine(a.get(), span.padded(read(span), initial)))
    return combine(combine(a, b), combine(c, d)).fold(combine)


def reduce_columns(
    task: Task, block: Value, divisor: Value, *, formula: Formula, combine: Combine, initial: float
) -> None:
    """Reduce each `block` columns to one. Matrices: the output, then the formula's inputs."""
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
    """Reduce each `block` rows to one. Matrices: the output, then the formula's inputs."""
    out, *inputs = task.matrices
    start = constant(initial, out.pointer.dtype)
    for span in spans(*task.columns):

        def read(row: Value, span: Span = span) -> Value:
            return formula(*(matrix[row, span] for matrix in inputs))

        even, odd = Variable(start), Variable(start)
        pairs = task.rows.stop - task.rows.size % 2
        with summed_in_blocks(Range(task.rows.start, pairs), 2, (even, odd), combine) as rows:
            with loop(*rows, 2) as row:
                even.set(combine(even.get(), read(row)))
                odd.set(combine(odd.get(), read(row + 1)))
        with loop(pairs, task.rows.stop) as row:
            even.set(combine(even.get(), read(row)))
        out[task.rows.start // block, span] = _divided(combine(even, odd), divisor)


def index_of_extreme(x: Value, extreme: Value, place: Value, *, nowhere: int) -> Value:
    """Return `place` where `x` is the extreme or a NaN, and else `nowhere`."""
    return where(x.equals(extreme) | x.is_nan(), place, nowhere)


def _divided(total: Value, divisor: Value) -> Value:
    """Divide a sum of floats, for a mean. Integers are left as they are."""
    return total / divisor.to(FLOAT) if total.dtype == FLOAT else total
