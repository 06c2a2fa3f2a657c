"""Kernels that take a whole row at a time: softmax and layer normalization."""

import math
import operator

from graphrun.kernels import maths
from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula, square
from graphrun.kernels.language import (
    Pointer,
    Value,
    Variable,
    constant,
    cpu,
    larger,
    loop,
    spans,
    where,
)
from graphrun.kernels.reductions import fold_row, summed_in_blocks
from graphrun.kernels.task import Range, Task


def exponentials(
    source: Pointer, target: Pointer, columns: Range, *, exact_top: bool = False
) -> tuple[Value, Value]:
    """Write exp(x - max) for a row, and return the max and the sum.

    A NaN shows in the sum and, with `exact_top`, in the max.
    """
    combine = maths.maximum if exact_top else larger
    top = fold_row(columns, lambda span: source[span], combine, constant(-math.inf, source.dtype))
    total = Variable(constant(0, source.dtype))
    with summed_in_blocks(columns, cpu().lanes, [total]) as block:
        for span in spans(*block):
            target[span] = value = maths.exp_of_negative(source[span] - top)
            total += span.padded(value, 0.0)
    return top, total.fold(operator.add)


def softmax(task: Task, *, formula: Formula) -> None:
    """Compute each row's softmax, with a row of scratch space.

    Matrices: the output, the formula's other inputs, the input.
    """
    *stored, x = task.matrices
    epilogue, row_of_exps = EpilogueStore(stored, formula), task.scratch.to(x.pointer.dtype)
    with loop(*task.rows) as row:
        _, total = exponentials(x.row(row), row_of_exps, task.columns)
        scale = 1 / total
        for span in spans(*task.columns):
            epilogue.for_columns(span)(row, row_of_exps[span] * scale)


def log_softmax(task: Task, *, formula: Formula) -> None:
    """Compute each row's log-softmax. The matrices are those of `softmax`."""
    *stored, x = task.matrices
    epilogue, zero = EpilogueStore(stored, formula), constant(0, x.pointer.dtype)
    with loop(*task.rows) as row:
        source = x.row(row)
        top = fold_row(task.columns, lambda span: source[span], larger, zero - math.inf)
        # The largest terms are 1 each. Summed apart from them, tiny ones keep their digits.
        ones, rest = Variable(zero), Variable(zero)
        with summed_in_blocks(task.columns, cpu().lanes, [ones, rest]) as block:
            for span in spans(*block):
                shifted = span.padded(source[span] - top, -math.inf)
                ones += shifted.equals(0).to(zero.dtype)
                rest += where(shifted.equals(0), 0.0, maths.exp(shifted))
        logarithm = maths.log1p(rest.fold(operator.add) + (ones.fold(operator.add) - 1))
        for span in spans(*task.columns):
            epilogue.for_columns(span)(row, source[span] - top - logarithm)


def layer_norm(task: Task, epsilon: Value, *, centered: bool, formula: Formula) -> None:
    """Normalize each row, as LayerNorm does or, unless `centered`, as RMSNorm does.

    Matrices: the output, the formula's other inputs, the input. The formula applies the scale.
    """
    *stored, x = task.matrices
    epilogue, zero = EpilogueStore(stored, formula), constant(0, x.pointer.dtype)
    size = task.columns.size.to(zero.dtype)
    with loop(*task.rows) as row:
        source, mean = x.row(row), zero[0]
        if centered:
            mean = fold_row(task.columns, lambda span: source[span], operator.add, zero) / size
        squares = fold_row(
            task.columns, lambda span: square(source[span] - mean), operator.add, zero
        )
        scale = 1 / (squares / size + epsilon.bits_as(zero.dtype)).apply("sqrt")
        for span in spans(*task.columns):
            epilogue.for_columns(span)(row, (source[span] - mean) * scale)
