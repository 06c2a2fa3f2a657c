"""A formula over every element: as a kernel of its own, or as the last step of another."""

import operator
from collections.abc import Callable, Sequence

from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    INT,
    Number,
    Span,
    Value,
    constant,
    local_array,
    loop,
    spans,
    when,
    where,
)
from graphrun.kernels.task import Access, Matrix, Task
from graphrun.kernels.transposing import copy_block

# The largest block where an input is strided, so that all its cache lines are used before they go.
STRIDED_BLOCK = 64, 80


def elementwise(task: Task, *, formula: Formula) -> None:
    """Apply a formula to each element. Matrices: the output, then the formula's inputs."""
    out, *inputs = task.matrices
    inputs = [_staged(task, m) if m.access == Access.TRANSPOSED else m for m in inputs]
    with loop(*task.rows) as row:
        for span in spans(*task.columns):
            out[row, span] = formula(*(matrix[row, span] for matrix in inputs))


def check_elements(task: Task, *, is_bad: Formula, cause: str) -> None:
    """Trap if `is_bad` holds for an element. Matrices: one that is unused, then its inputs."""
    with loop(*task.rows) as row:
        for span in spans(*task.columns):
            inputs = [matrix[row, span] for matrix in task.matrices[1:]]
            flags = span.padded(is_bad(*inputs), False)
            with when(flags.fold(operator.or_)):
                task.trap(cause, *[_first_where(flags, x) for x in inputs[: cause.count("{}")]])


def _first_where(flags: Value, vector: Value) -> Value:
    found = vector[vector.lanes - 1]
    for lane in reversed(range(vector.lanes - 1)):
        found = where(flags[lane], vector[lane], found)
    return found


def _staged(task: Task, matrix: Matrix) -> Matrix:
    """Copy the task's block of a transposed `matrix` to the stack, with its columns adjacent."""
    height, width = STRIDED_BLOCK
    stage = local_array(matrix.pointer.dtype, height * width)
    origin = stage + -(task.rows.start * width + task.columns.start)
    staged = Matrix(origin, (constant(width, INT, 1), constant(1, INT, 1)), Access.DENSE)

    def write(row: Value, span: Span, vector: Value) -> None:
        staged[row, Span(span.start)] = vector

    copy_block(matrix, task.rows, task.columns, write)
    return staged


class EpilogueStore:
    """Stores `formula(result, *inputs)`, while a kernel's result is still in registers."""

    def __init__(self, matrices: Sequence[Matrix], formula: Formula) -> None:
        self._out, *self._inputs = matrices
        self._formula = formula

    def for_columns(self, span: Span) -> Callable[[Number, Value], None]:
        """Return a function that stores a result in a row, having loaded what rows share."""
        shared = [m[0, span] if m.access == Access.PER_COLUMN else None for m in self._inputs]

        def store(row: Number, result: Value) -> None:
            inputs = (
                matrix[row, span] if value is None else value
                for matrix, value in zip(self._inputs, shared, strict=True)
            )
            self._out[row, span] = self._formula(result, *inputs)

        return store

    def prefetch(self, row: Number, column: Value) -> None:
        """Prefetch the output and the dense inputs at one place."""
        for matrix in (self._out, *self._inputs):
            if matrix.access == Access.DENSE:
                (matrix.row(row) + column).prefetch()
