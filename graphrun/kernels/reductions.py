"""Sums, maxima and the like. Each task reduces its own block, to one row or one column."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from graphrun.kernels import maths, powers
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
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
# A sum of floats takes at most this many terms before it is carried over.
_TERMS_IN_A_BLOCK = 64


@contextmanager
def summed_in_blocks(
    indices: Range, step: int, totals: Sequence[Variable], combine: Combine = operator.add
) -> Iterator[Range]:
    """Cut a loop that adds to `totals` at each `step` into blocks, and give each block's range.

    Between blocks the totals are carried over with Kahan's compensation, so a sum's error does not
    grow with its length. Anything but a sum of floats gets the whole range at once.
    """
    if combine is not operator.add or totals[0].dtype.kind != "f":
        yield indices
        return
    size, carried = step * _TERMS_IN_A_BLOCK, [Variable(constant(0, x.dtype)) for x in totals]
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
    task: Task,
    length: Value,
    block: Value,
    divisor: Value,
    *,
    formula: Formula,
    combine: Combine,
    initial: float,
) -> None:
    """Reduce each `block` of the `length` columns to one. With no columns, there is still a task.

    Matrices: the output, then the formula's inputs.
    """
    out, *inputs = task.matrices
    start = constant(initial, out.pointer.dtype)
    with loop(*task.rows) as row:
        total = fold_row(
            Range(task.columns.start, smaller(task.columns.stop, length)),
            lambda span: formula(*(matrix[row, span] for matrix in inputs)),
            combine,
            start,
        )
        out.row(row)[task.columns.start // block * out.column_stride] = _divided(total, divisor)


def reduce_rows(
    task: Task,
    length: Value,
    block: Value,
    divisor: Value,
    *,
    formula: Formula,
    combine: Combine,
    initial: float,
) -> None:
    """Reduce each `block` of the `length` rows to one, as `reduce_columns` does for columns."""
    last = smaller(task.rows.stop, length)
    out, *inputs = task.matrices
    start = constant(initial, out.pointer.dtype)
    for span in spans(*task.columns):

        def read(row: Value, span: Span = span) -> Value:
            return formula(*(matrix[row, span] for matrix in inputs))

        even, odd = Variable(start), Variable(start)
        pairs = last - (last - task.rows.start) % 2
        with summed_in_blocks(Range(task.rows.start, pairs), 2, (even, odd), combine) as rows:
            with loop(*rows, 2) as row:
                even.set(combine(even.get(), read(row)))
                odd.set(combine(odd.get(), read(row + 1)))
        with loop(pairs, last) as row:
            even.set(combine(even.get(), read(row)))
        out[task.rows.start // block, span] = _divided(combine(even, odd), divisor)


def index_of_extreme(x: Value, extreme: Value, place: Value, *, nowhere: int) -> Value:
    """Return `place` where `x` is the extreme or a NaN, and else `nowhere`."""
    return where(x.equals(extreme) | x.is_nan(), place, nowhere)


def minus_finite(x: Value, peak: Value) -> Value:
    """Subtract the peak, unless it is infinite or NaN."""
    return x - where(abs(peak) < math.inf, peak, 0.0)


def exp_below_peak(x: Value, peak: Value) -> Value:
    return maths.exp(minus_finite(x, peak))


def log_plus_peak(total: Value, peak: Value) -> Value:
    return minus_finite(maths.log(total), -peak)


def floored_quotient(x: Value, count: Value) -> Value:
    """Divide integers by a positive count, in its dtype, and round down."""
    wide = x.to(count.dtype)
    quotient = powers.divide(wide, count)
    return quotient - (quotient * count > wide).to(count.dtype)


def floored_remainder(x: Value, count: Value) -> Value:
    return powers.remainder(x.to(count.dtype), count, fmod=0)


def integer_mean(quotients: Value, remainders: Value, count: Value) -> Value:
    """Round a mean toward zero, from the sums of the floored quotients and remainders."""
    floored = quotients + remainders // count
    return floored + ((floored < 0) & (remainders % count).differs(0)).to(count.dtype)


def _divided(total: Value, divisor: Value) -> Value:
    """Divide a sum of floats, for a mean. Integers are left as they are."""
    return total / divisor.to(total.dtype) if total.dtype.kind == "f" else total
