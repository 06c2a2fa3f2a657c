"""Attention for a block of queries at a time, so that their scores never leave the cache."""

import math
from enum import Enum, auto

from graphrun.kernels.formulas import Formula, identity
from graphrun.kernels.language import FLOAT, Span, Value, constant, loop, spans, when
from graphrun.kernels.normalization import exponentials
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import TALLEST, Panel, Tile, matrix_rows, multiply_into
from graphrun.kernels.windows import Count, odd_lines


class Zeroed(Enum):
    """Which rows of the softmax are 0 where they would be NaN."""

    NOTHING = auto()
    MASKED_ROWS = auto()
    ALL_NAN_ROWS = auto()


def row_floats(columns: Count, tile: Tile) -> Count:
    """Room for whole tiles."""
    return odd_lines((columns + tile.columns - 1) // tile.columns * tile.columns)


def attention(
    task: Task,
    depth: Value,
    value_size: Value,
    *,
    tile: Tile,
    formula: Formula,
    zeroed: Zeroed,
) -> None:
    """`softmax(formula(queries @ keys, ...)) @ values`. The task's columns count keys.

    Matrices: the output, the formula's other inputs, the queries, and panels of keys and of
    values.
    """
    out, *inputs, queries, keys, values = task.matrices
    count, length = task.rows.size, task.columns.size
    stride, out_stride = row_floats(length, tile), row_floats(value_size, tile)
    scores = task.scratch.to(FLOAT)
    results = scores + (count + TALLEST) * stride
    scales = results + (count + TALLEST) * out_stride

    left = matrix_rows(queries.row(task.rows.start), queries.row_stride, count)
    with loop(0, length, tile.columns) as column:
        panel = Panel(keys.pointer + column * depth, depth)
        multiply_into(scores + column, stride, tile, left, count, panel)

    with loop(count) as index:
        row = scores + index * stride
        for span in spans(length) if formula is not identity else ():
            others = (matrix[task.rows.start + index, span] for matrix in inputs)
            row[Span(span.start)] = formula(row[Span(span.start)], *others)
    with loop(count) as index:
        row = scores + index * stride
        top, total = exponentials(row, row, task.columns, exact_top=zeroed is Zeroed.MASKED_ROWS)
        scales[index] = 1 / total
        if zeroed is not Zeroed.NOTHING:
            with when(total.is_nan()):
                if zeroed is Zeroed.MASKED_ROWS:
                    with when(top.differs(-math.inf)):
                        task.give_up()
                scales[index] = 1.0
                for span in spans(length):
                    row[span] = constant(0)

    with loop(0, value_size, tile.columns) as column:
        panel = Panel(values.pointer + column * length, length)
        weights = matrix_rows(scores, stride, count)
        multiply_into(results + column, out_stride, tile, weights, count, panel)
    with loop(count) as index:
        for span in spans(value_size):
            result = (results + index * out_stride)[Span(span.start)]
            out.row(task.rows.start + index)[span] = result * scales[index]
