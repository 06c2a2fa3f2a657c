"""Gather, scatter and cumulative sums. An index out of range traps."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np

from graphrun.kernels.language import (
    INT,
    Pointer,
    Span,
    Value,
    Variable,
    choice,
    constant,
    cpu,
    larger,
    local_array,
    loop,
    loop_while,
    spans,
    when,
    where,
)
from graphrun.kernels.language.masks import count_true
from graphrun.kernels.language.memory import lane_numbers
from graphrun.kernels.task import Access, Matrix, Task

OUT_OF_RANGE = "the index {} is out of range for an axis of length {}"

Combine = Callable[[Value, Value], Value]
_Axes = tuple[Value, ...]
_DENSE = (Access.DENSE, Access.PER_COLUMN)


@contextmanager
def _offset_of(
    task: Task, index: Pointer, step: Value, sizes: _Axes, strides: _Axes
) -> Iterator[Value]:
    """Give the offset that an index names, or trap and skip the enclosed code.

    The index has a coordinate for each of `sizes`, `step` apart. Negative ones count from the end.
    """
    given = [index[at * step].to(INT) for at in range(len(sizes))]
    places = list(map(_from_start, given, sizes))
    are_bad = [_unsigned(x) >= _unsigned(size) for x, size in zip(places, sizes, strict=True)]
    with choice(~reduce(operator.or_, are_bad)) as (valid, invalid):
        with valid:
            yield reduce(operator.add, map(operator.mul, places, strides))
        with invalid:
            for is_bad, x, size in zip(are_bad, given, sizes, strict=True):
                with when(is_bad):
                    task.trap(OUT_OF_RANGE, x, size)


def _from_start(index: Value, size: Value) -> Value:
    return where(index < 0, index + size, index)


def _unsigned(x: Value) -> Value:
    """Return an integer's bits as unsigned, so that one comparison also finds it below 0."""
    return x.bits_as(np.dtype(np.uint64))


def _along(matrix: Matrix, row: Value) -> Callable[[Value], Pointer]:
    """Return a function that gives the address of each column of one row."""
    start, is_dense = matrix.row(row), matrix.access in _DENSE
    return lambda column: start + (column if is_dense else column * matrix.column_stride)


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
            target, index, start = (_along(matrix, row) for matrix in task.matrices)
            done = task.columns.start
            if len(sizes) == 1 and indices.access in _DENSE:
                done = _gather_vectors(task, row, sizes[0], strides[0])
            with loop(done, task.columns.stop) as column:
                with _offset_of(task, index(column), step, sizes, strides) as offset:
                    target(column)[0] = start(column)[offset]


def _gather_vectors(task: Task, row: Value, size: Value, stride: Value) -> Value:
    """Gather a row by whole vectors of valid indices, and return the first column that is left."""
    x, lanes = task.matrices[2], cpu().lanes
    target, index, start = (_along(matrix, row) for matrix in task.matrices)
    done, stop = Variable(task.columns.start), Variable(task.columns.stop)
    offsets, steps = local_array(INT, lanes), lane_numbers(INT) * x.column_stride
    with loop_while(lambda: done + lanes <= stop):
        column = done.get()
        places = _from_start(index(column)[Span(0)].to(INT), size)
        with choice(count_true(_unsigned(places) >= _unsigned(size)) > 0) as (invalid, valid):
            with invalid:
                stop.set(column)
            with valid:
                offsets[Span(0)] = places * stride + steps
                origin = start(column)
                for lane in range(lanes):
                    target(column + lane)[0] = origin[offsets[lane]]
                done += lanes
    return done.get()


def scatter(
    task: Task, step: Value, sizes: _Axes, strides: _Axes, *, combine: Combine | None
) -> None:
    """Write each update where its index says, or `combine` it with what is there, in order.

    Matrices: the output as seen at index 0, the indices, and the updates.
    """
    out, indices, updates = task.matrices
    with loop(*task.rows) as row:
        # An output counts as dense even where its columns all start at one place.
        start, index, update = out.row(row), _along(indices, row), _along(updates, row)
        with loop(*task.columns) as column:
            with _offset_of(task, index(column), step, sizes, strides) as offset:
                target, new = start + (column * out.column_stride + offset), update(column)[0]
                target[0] = combine(target[0], new) if combine else new


def scatter_rows(
    task: Task,
    step: Value,
    sizes: _Axes,
    strides: _Axes,
    count: Value,
    share: Value,
    *,
    combine: Combine | None,
) -> None:
    """Do as `scatter` does, for `count` rows that have one index each.

    The task's row is the number of a `share` of the offsets. It skips the updates outside that.
    """
    out, indices, updates = task.matrices
    with loop(count) as row, _offset_of(task, indices.row(row), step, sizes, strides) as offset:
        with when(_unsigned(offset - task.rows.start * share) < _unsigned(share)):
            target = out.pointer + offset
            for span in spans(*task.columns):
                new = updates[row, span]
                target[span] = combine(target[span], new) if combine else new


def is_outside(x: Value, _: Value, low: Value, high: Value) -> Value:
    """Return whether an integer lies outside [low, high). The second is only for the message."""
    return (x.to(INT) < low) | (x.to(INT) >= high)


def count(task: Task) -> None:
    """Fill a row with 0, 1, 2 and so on."""
    (out,) = task.matrices
    with loop(*task.columns) as column:
        out.pointer[column] = column


def accumulate(task: Task, *, combine: Combine, initial: int, exclusive: bool) -> None:
    """Take running sums or products along whole rows. Matrices: the output, and the input."""
    with loop(*task.rows) as row:
        out, x = (_along(matrix, row) for matrix in task.matrices)
        total = Variable(constant(initial, task.matrices[0].pointer.dtype, 1))
        with loop(*task.columns) as column:
            before = total.get()
            total.set(combine(before, x(column)[0]))
            out(column)[0] = before if exclusive else total.get()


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
