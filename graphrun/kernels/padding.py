"""Padding that repeats an array's own elements."""

from graphrun.kernels.language import Value, larger, loop, smaller, spans, where
from graphrun.kernels.task import Access, Task


def fill_margins(task: Task, before: Value, size: Value, *, mode: str) -> None:
    """Fill the rows around the `size` that start at `before`, from those. The task's rows count
    only the margins."""
    (x,) = task.matrices
    with loop(*task.rows) as number:
        row = where(number < before, number, number + size)
        source = before + _source(row - before, size, mode)
        if x.access == Access.DENSE:
            for span in spans(*task.columns):
                x[row, span] = x[source, span]
        else:
            with loop(*task.columns) as column:
                x.row(row)[column * x.column_stride] = x.row(source)[column * x.column_stride]


def _source(position: Value, size: Value, mode: str) -> Value:
    """Return the index that a position outside an axis reads."""
    last = size - 1
    if mode == "edge":
        return smaller(larger(position, 0), last)
    if mode == "wrap":
        return where(position < 0, last - ~position % size, position % size)
    return last - abs(abs(position) % larger(2 * last, 1) - last)
