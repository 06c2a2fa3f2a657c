"""Gather, scatter and cumulative sums. An index out of range traps."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from graphrun.kernels.language import (
    INT,
    Pointer,
    Value,
    Variable,
    choice,
    constant,
    larger,
    loop,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Matrix, Task

OUT_OF_RANGE = "the index {} is out of range for an axis of length {}"

Combine = Callable[[Value, Value], Value]
_Axes = tuple[Value, ...]


@contextmanager
def _offset_of(
    task: Task, index: Pointer, step: Value, sizes: _Axes, strides: _Axes
) -> Iterator[Value]:
    """Give the offset that an index names, or trap and skip the enclosed code.

    The index has a coordinate for each of `sizes`, `step` apart. Negative ones count from the end.
    """
    given = [index[at * step].to(INT) for at in range(len(sizes))]
    places = [where(x < 0, x + size, x) for x, size in zip(given, sizes, strict=True)]
    are_bad = [(x < 0) | (x >= size) for x, size in zip(places, sizes, strict=True)]
    with choice(~reduce(operator.or_, are_bad)) as (valid, invalid):
        with valid:
            yield reduce(operator.add, map(operator.mul, places, strides))
        with invalid:
            for is_bad, x, size in zip(are_bad, given, sizes, strict=True):
                with when(is_bad):
                    task.trap(OUT_OF_RANGE, x, size)


def _at(matrix: Matrix, row: Value | int, column: Value) -> Pointer:
    return matrix.row(row) + column * matrix.column_stride


def _moved(matrix: Matrix, offset: Value) -> Matrix:
    return Matrix(matrix.pointer + offset, (matrix.row_stride, matrix.column_stride), matrix.access)


def gather(task: Task, step: Value, sizes: _Axes, strides: _Axes, *, whole_rows: bool) -> None:
    """Copy what each index names. With `whole_rows`, one index serves a row.

    Matrices: the output, the indices, and the input as seen at index 0.
    """
    out, indices, x = task.matrices
    with loop(*task.rows) as row:
        if whole_rows:
            with _offset_of(task, indices.row(row), step, sizes, strides) as offset:
                source = _moved(x, offset)
                for span in spans(*task.columns):
                    out[row, span] = source[row, span]
        else:
            with loop(*task.columns) as column:
                index = _at(indices, row, column)
                with _offset_of(task, index, step, sizes, strides) as offset:
                    _at(out, row, column)[0] = _at(x, row, column)[offset]


def scatter(
    task: Task,
    step: Value,
    sizes: _Axes,
    strides: _Axes,
    *,
    whole_rows: bool,
    combine: Combine | None,
) -> None:
    """Write each update where its index says, or `combine` it with what is there, in order.

    Matrices: the output as seen at index 0, the indices, and the updates.
    """
    out, indices, updates = task.matrices
    with loop(*task.rows) as row:
        if whole_rows:
            with _offset_of(task, indices.row(row), step, sizes, strides) as offset:
                target = out.row(row) + offset
                for span in spans(*task.columns):
                    new = updates[row, span]
                    target[span] = combine(target[span], new) if combine else new
        else:
            with loop(*task.columns) as column:
                index = _at(indices, row, column)
                with _offset_of(task, index, step, sizes, strides) as offset:
                    target, new = _at(out, row, column) + offset, _at(updates, row, column)[0]
                    target[0] = combine(target[0], new) if combine else new


def check_range(task: Task, low: Value, high: Value, length: Value, *, cause: str) -> None:
    """Trap on an integer outside [low, high). `cause` shows that integer and `length`."""
    (x,) = task.matrices
    with loop(*task.columns) as column:
        value = _at(x, 0, column)[0].to(INT)
        with when((value < low) | (value >= high)):
            task.trap(cause, value, length)


def count(task: Task) -> None:
    """Fill a row with 0, 1, 2 and so on."""
    (out,) = task.matrices
    with loop(*task.columns) as column:
        out.pointer[column] = column


def accumulate(task: Task, *, combine: Combine, initial: int, exclusive: bool) -> None:
    """Take running sums or products along whole rows. Matrices: the output, and the input."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        total = Variable(constant(initial, out.pointer.dtype, 1))
        with loop(*task.columns) as column:
            before = total.get()
            total.set(combine(before, _at(x, row, column)[0]))
            _at(out, row, column)[0] = before if exclusive else total.get()


def accumulate_rows(task: Task, *, combine: Combine, initial: int, exclusive: bool) -> None:
    """Take running sums or products down whole columns."""
    out, x = task.matrices
    for span in spans(*task.columns):
        out[0, span] = constant(initial, out.pointer.dtype) if exclusive else x[0, span]
    with loop(1, task.rows.stop) as row:
        for span in spans(*task.columns):
            out[row, span] = combine(out[row - 1, span], x[row - int(exclusive), span])


def floor_quotient(x: Value, count: Value) -> Value:
    """Divide by a positive count, rounding down."""
    count = larger(count, 1)  # The lanes past a row's end hold 0.
    return where(x < 0, ~(~x // count), x // count)


def floor_remainder(x: Value, count: Value) -> Value:
    """Return what `floor_quotient` leaves over."""
    return x - floor_quotient(x, count) * count


def one_hot(index: Value, place: Value, depth: Value, off: Value, on: Value) -> Value:
    """Return OneHot's element at `place` on its new axis."""
    chosen = index.to(INT)
    if index.dtype.kind != "u":
        chosen = where(chosen < 0, chosen + depth, chosen)
    return where(chosen.equals(place), on, off)


def is_on_diagonal(row: Value, column: Value, diagonal: Value) -> Value:
    """Return whether an element lies so many places above the main diagonal."""
    return (column - row).equals(diagonal)
