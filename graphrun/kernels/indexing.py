"""Gather, scatter, interpolation and cumulative sums. An index out of range traps."""

from graphrun.kernels.language import (
    INT,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    spans,
    vector,
    when,
    where,
)
from graphrun.kernels.task import Task

_OUT_OF_RANGE = -(1 << 63)


def _normalize_index(index: Value, size: Value) -> tuple[Value, Value]:
    """Return an index counted from the start, and whether it is in range."""
    index = where(index < 0, index.to(INT) + size, index.to(INT))
    return index, (index >= 0) & (index < size)


def _checked_index(task: Task, index: Value, size: Value) -> Value:
    """Return an index counted from the start. If it is out of range, trap and return 0."""
    index, is_valid = _normalize_index(index, size)
    with when(~is_valid):
        task.trap()
    return where(is_valid, index, 0)


def flat_index(outer: Value, index: Value, size: Value) -> Value:
    """Combine the indices of two axes into one, which is out of range if either was."""
    index, is_valid = _normalize_index(index, size)
    return where(is_valid & (outer >= 0), outer * size + index, _OUT_OF_RANGE)


def gather_rows(task: Task, indices: Pointer, size: Value) -> None:
    """Copy the row at each index. Matrices: the output, and an input with `size` rows."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        source = _checked_index(task, indices[row], size)
        for span in spans(*task.columns):
            out[row, span] = x[source, span]


def scatter_rows(task: Task, indices: Pointer, size: Value) -> None:
    """Copy each row to its index. Matrices: an output with `size` rows, and the input."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        target = _checked_index(task, indices[row], size)
        for span in spans(*task.columns):
            out[target, span] = x[row, span]


def gather_columns(task: Task, indices: Pointer, size: Value) -> None:
    """Copy the column at each index. Matrices: the output, and the input."""
    out, x = task.matrices
    with loop(*task.rows) as row, loop(*task.columns) as column:
        source = _checked_index(task, indices[column], size)
        out.row(row)[column * out.column_stride] = x.row(row)[source * x.column_stride]


def gather_along_axis(task: Task, size: Value, stride: Value) -> None:
    """Copy one element for each index, as GatherElements does.

    Matrices: the output, the indices, and the input as seen at index 0.
    """
    out, indices, x = task.matrices
    with loop(*task.rows) as row, loop(*task.columns) as column:
        index = _checked_index(task, indices.row(row)[column * indices.column_stride], size)
        out.row(row)[column] = x.row(row)[column * x.column_stride + index * stride]


def interpolate_rows(task: Task, indices: Pointer, weights: Pointer, taps: Value) -> None:
    """Make each output row a weighted sum of `taps` input rows. The indices must be in range."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        for span in spans(*task.columns):
            total = Variable(constant(0))
            with loop(row * taps, (row + 1) * taps) as tap:
                total.set(fma(x[indices[tap], span], weights[tap], total))
            out[row, span] = total.get()


def interpolate_columns(task: Task, indices: Pointer, weights: Pointer, taps: Value) -> None:
    """Make each output column a weighted sum of `taps` input columns."""
    out, x = task.matrices
    for span in spans(*task.columns):
        with loop(*task.rows) as row:
            total = Variable(constant(0))
            with loop(taps) as tap:
                places = [column * taps + tap for column in span.indices()]
                sources = vector([x.row(row)[indices[at] * x.column_stride] for at in places])
                total.set(fma(sources, vector([weights[at] for at in places]), total))
            out[row, span] = total.get()


def count(task: Task) -> None:
    """Fill a row with 0, 1, 2 and so on."""
    (out,) = task.matrices
    with loop(*task.columns) as column:
        out.pointer[column] = column


def cumsum(task: Task, *, exclusive: bool) -> None:
    """Sum cumulatively along whole rows. Matrices: the output, and the input."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        total = Variable(constant(0, out.pointer.dtype, 1))
        with loop(*task.columns) as column:
            before = total.get()
            total += x.row(row)[column * x.column_stride]
            out.row(row)[column * out.column_stride] = before if exclusive else total.get()


def cumsum_of_rows(task: Task, *, exclusive: bool) -> None:
    """Sum cumulatively down whole columns."""
    out, x = task.matrices
    for span in spans(*task.columns):
        out[0, span] = constant(0, out.pointer.dtype) if exclusive else x[0, span]
    with loop(1, task.rows.stop) as row:
        for span in spans(*task.columns):
            out[row, span] = out[row - 1, span] + x[row - int(exclusive), span]
