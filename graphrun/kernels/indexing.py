"""Elements picked by index. An index out of range makes the task give up."""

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

_NOWHERE = -(1 << 63)


def _from_the_front(index: Value, size: Value) -> tuple[Value, Value]:
    """The index, and whether it is in range."""
    index = where(index < 0, index.to(INT) + size, index.to(INT))
    return index, (index >= 0) & (index < size)


def _checked(task: Task, index: Value, size: Value) -> Value:
    """An index counted from the front, and safe to use even if it was out of range."""
    index, is_valid = _from_the_front(index, size)
    with when(~is_valid):
        task.trap()
    return where(is_valid, index, 0)


def flat_index(outer: Value, index: Value, size: Value) -> Value:
    """An index for two axes as one. It is out of range if either was."""
    index, is_valid = _from_the_front(index, size)
    return where(is_valid & (outer >= 0), outer * size + index, _NOWHERE)


def gather_rows(task: Task, indices: Pointer, size: Value) -> None:
    """Matrices: the output, and an input with `size` rows. Each output row has an index."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        source = _checked(task, indices[row], size)
        for span in spans(*task.columns):
            out[row, span] = x[source, span]


def scatter_rows(task: Task, indices: Pointer, size: Value) -> None:
    """Matrices: an output with `size` rows, and an input. Each input row has an index."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        target = _checked(task, indices[row], size)
        for span in spans(*task.columns):
            out[target, span] = x[row, span]


def gather_columns(task: Task, indices: Pointer, size: Value) -> None:
    """Like `gather_rows`, with an index for each output column."""
    out, x = task.matrices
    with loop(*task.rows) as row, loop(*task.columns) as column:
        source = _checked(task, indices[column], size)
        out.row(row)[column * out.column_stride] = x.row(row)[source * x.column_stride]


def gather_along_axis(task: Task, size: Value, stride: Value) -> None:
    """Matrices: the output, an index for each element, and the input as seen at index 0."""
    out, indices, x = task.matrices
    with loop(*task.rows) as row, loop(*task.columns) as column:
        index = _checked(task, indices.row(row)[column * indices.column_stride], size)
        out.row(row)[column] = x.row(row)[column * x.column_stride + index * stride]


def interpolate_rows(task: Task, indices: Pointer, weights: Pointer, taps: Value) -> None:
    """Each output row is a weighted sum of `taps` input rows, whose indices must be in range."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        for span in spans(*task.columns):
            total = Variable(constant(0))
            with loop(row * taps, (row + 1) * taps) as tap:
                total.set(fma(x[indices[tap], span], weights[tap], total))
            out[row, span] = total.get()


def interpolate_columns(task: Task, indices: Pointer, weights: Pointer, taps: Value) -> None:
    """Like `interpolate_rows`, for each output column."""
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
    """Each column gets its own number."""
    (out,) = task.matrices
    with loop(*task.columns) as column:
        out.pointer[column] = column


def cumsum(task: Task, *, exclusive: bool) -> None:
    """Matrices: the output and the input, each with whole rows."""
    out, x = task.matrices
    with loop(*task.rows) as row:
        total = Variable(constant(0, out.pointer.dtype, 1))
        with loop(*task.columns) as column:
            before = total.get()
            total += x.row(row)[column * x.column_stride]
            out.row(row)[column * out.column_stride] = before if exclusive else total.get()


def cumsum_of_rows(task: Task, *, exclusive: bool) -> None:
    """Like `cumsum`, down whole columns."""
    out, x = task.matrices
    for span in spans(*task.columns):
        out[0, span] = constant(0, out.pointer.dtype) if exclusive else x[0, span]
    with loop(1, task.rows.stop) as row:
        for span in spans(*task.columns):
            out[row, span] = out[row - 1, span] + x[row - int(exclusive), span]
