"""A formula over every element: as a kernel of its own, or as the last step of another."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from graphrun.kernels.formulas import Chain, Formula, Nested
from graphrun.kernels.language import (
    INT,
    Number,
    Span,
    Value,
    constant,
    cpu,
    local_array,
    loop,
    spans,
    when,
    where,
)
from graphrun.kernels.language.emitter import interleaved
from graphrun.kernels.language.values import as_value
from graphrun.kernels.task import Access, Matrix, Task
from graphrun.kernels.tiles import CACHE_LINE
from graphrun.kernels.transposing import copy_block

# The largest block where an input is strided, so that all its cache lines are used before they go.
STRIDED_BLOCK = 64, 80
_LONG_FORMULA = 4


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


def _length(formula: Formula) -> int:
    if isinstance(formula, Nested):
        return _length(formula.inner) + _length(formula.outer)
    return len(formula.terms) if isinstance(formula, Chain) else 1


class EpilogueStore:
    """Stores `formula(result, *inputs)`, while a kernel's result is still in registers."""

    def __init__(self, matrices: Sequence[Matrix], formula: Formula) -> None:
        self._out, *self._inputs = matrices
        self._formula = formula

    def for_columns(self, span: Span) -> Callable[[Number, Value], None]:
        """Return a function that stores a result in a row, having loaded what rows share."""
        inputs = self._reader(span)

        def store(row: Number, result: Value) -> None:
            self._out[row, span] = self._apply(result, inputs(row))

        return store

    def _apply(self, result: Value, inputs: Sequence[Value]) -> Value:
        return self._formula(result, *inputs)

    def _reader(self, span: Span) -> Callable[[Number], list[Value]]:
        shared = [m[0, span] if m.access == Access.PER_COLUMN else None for m in self._inputs]
        pairs = list(zip(self._inputs, shared, strict=True))
        return lambda row: [matrix[row, span] if x is None else x for matrix, x in pairs]

    def store_rows(
        self,
        first: Value,
        count: Value,
        span: Span,
        result: Callable[[Value], Value],
        usual: int,
        step: Number = 1,
    ) -> None:
        """Store `result(at)` in `count` rows that lie `step` apart.

        A long formula takes several rows at a time, which suits a multiple of the `usual` count.
        """
        store, grouped = self.for_columns(span), as_value(0)
        group = usual // -(-usual // (cpu().registers // 5))
        if span.count is None and _length(self._formula) >= _LONG_FORMULA:
            grouped, inputs = count - count % group, self._reader(span)
            with loop(0, grouped, group) as start:
                rows = [start + at for at in range(group)]
                steps = (partial(self._apply, result(at), inputs(first + at * step)) for at in rows)
                for at, value in zip(rows, interleaved(list(steps)), strict=True):
                    self._out[first + at * step, span] = value
        with loop(grouped, count) as at:
            store(first + at * step, result(at))

    def prefetch(self, row: Number, first: Value, count: int) -> None:
        """Prefetch `count` columns of one row, in the output and the dense inputs."""
        for matrix in (self._out, *self._inputs):
            step = CACHE_LINE // matrix.pointer.dtype.itemsize
            for column in range(0, count, step) if matrix.access == Access.DENSE else ():
                (matrix.row(row) + first + column).prefetch()
