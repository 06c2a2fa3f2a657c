"""Attention for a block of queries at a time, so that their scores never leave the cache."""

import math
from collections.abc import Sequence
from enum import Enum, auto

from graphrun.kernels.formulas import Formula, identity
from graphrun.kernels.language import (
    FLOAT,
    INT,
    Pointer,
    Span,
    Value,
    Variable,
    choice,
    constant,
    cpu,
    fma,
    local_array,
    loop,
    smaller,
    spans,
    when,
)
from graphrun.kernels.normalization import exponentials
from graphrun.kernels.task import Matrix, Task
from graphrun.kernels.tiles import (
    CACHE_LINE,
    MAX_TILE_ROWS,
    Panel,
    Tile,
    matrix_rows,
    multiply_into,
)
from graphrun.kernels.windows import Count, padded_row_size

# How many rows ahead keys and values are fetched.
_PREFETCH_ROWS = 16


class Zeroed(Enum):
    """Which rows of the softmax are 0 where they would be NaN."""

    NOTHING = auto()
    MASKED_ROWS = auto()
    ALL_NAN_ROWS = auto()


def row_floats(columns: Count, tile: Tile) -> Count:
    """Return the floats to allocate for a row, so that it holds whole tiles."""
    return padded_row_size((columns + tile.columns - 1) // tile.columns * tile.columns)


def attention(
    task: Task,
    depth: Value,
    value_size: Value,
    *,
    key_tile: Tile,
    value_tile: Tile,
    formula: Formula,
    zeroed: Zeroed,
) -> None:
    """Compute `softmax(formula(queries @ keys, ...)) @ values`. The task's columns count keys.

    Matrices: the output, the formula's other inputs, the queries, and panels of keys and of values.
    """
    out, *inputs, queries, keys, values = task.matrices
    count, length = task.rows.size, task.columns.size
    stride, out_stride = row_floats(length, key_tile), row_floats(value_size, value_tile)
    scores = task.scratch.to(FLOAT)
    results = scores + (count + MAX_TILE_ROWS) * stride
    scales = results + (count + MAX_TILE_ROWS) * out_stride

    left = matrix_rows(queries.row(task.rows.start), queries.row_stride, count)
    with loop(0, length, key_tile.columns) as column:
        panel = Panel(keys.pointer + column * depth, depth)
        multiply_into(scores + column, stride, key_tile, left, count, panel)

    with loop(count) as index:
        _apply_to_scores(task, scores + index * stride, inputs, task.rows.start + index, formula)
    with loop(count) as index:
        scales[index] = _exponentiate(task, scores + index * stride, zeroed)

    with loop(0, value_size, value_tile.columns) as column:
        panel = Panel(values.pointer + column * length, length)
        weights = matrix_rows(scores, stride, count)
        multiply_into(results + column, out_stride, value_tile, weights, count, panel)
    with loop(count) as index:
        for span in spans(value_size):
            result = (results + index * out_stride)[Span(span.start)]
            out.row(task.rows.start + index)[span] = result * scales[index]


def attention_in_place(
    task: Task, *, depth: int, value_size: int, formula: Formula, zeroed: Zeroed
) -> None:
    """Compute `attention` without packing keys and values, which pays for a few queries.

    The last two matrices are the keys and the values as they lie, with a dense row for each.
    """
    out, *inputs, queries, keys, values = task.matrices
    lanes, length, scores = cpu().lanes, task.columns.size, task.scratch.to(FLOAT)
    products = local_array(FLOAT, lanes * lanes)
    with loop(*task.rows) as row:
        query = [(span, queries.row(row)[span]) for span in _fixed_spans(depth)]
        with loop(0, length, lanes) as first:
            with loop(lanes) as lane:
                key = keys.pointer + smaller(first + lane, length - 1) * keys.row_stride
                _prefetch(key + _PREFETCH_ROWS * keys.row_stride, depth)
                total = constant(0)
                for span, part in query:
                    total = fma(key[span], part, total)
                products[Span(lane * lanes)] = total
            scores[Span(first)] = _sum_lanes([products[Span(at * lanes)] for at in range(lanes)])
        _apply_to_scores(task, scores, inputs, row, formula)
        scale = _exponentiate(task, scores, zeroed)
        sums = [(span, Variable(constant(0))) for span in _fixed_spans(value_size)]
        with loop(length) as place:
            value, weight = values.pointer + place * values.row_stride, scores[place]
            _prefetch(value + _PREFETCH_ROWS * values.row_stride, value_size)
            for span, part in sums:
                part.set(fma(value[span], weight, part))
        for span, part in sums:
            out.row(row)[span] = part * scale


def _apply_to_scores(
    task: Task, scores: Pointer, inputs: Sequence[Matrix], row: Value, formula: Formula
) -> None:
    """Scale and mask a row of scores in place, by `formula`."""
    for span in spans(task.columns.size) if formula is not identity else ():
        others = (matrix[row, span] for matrix in inputs)
        scores[Span(span.start)] = formula(scores[Span(span.start)], *others)


def _exponentiate(task: Task, scores: Pointer, zeroed: Zeroed) -> Value:
    """Replace a row of scores with their exponentials, and return 1 over their sum."""
    top, total = exponentials(scores, scores, task.columns, exact_top=zeroed is Zeroed.MASKED_ROWS)
    scale = Variable(1 / total)
    if zeroed is not Zeroed.NOTHING:
        with when(total.is_nan()):
            if zeroed is Zeroed.MASKED_ROWS:
                with when(top.differs(-math.inf)):
                    task.trap()
            scale.set(1.0)
            for span in spans(task.columns.size):
                scores[span] = constant(0)
    return scale.get()


def _fixed_spans(size: int) -> list[Span]:
    """Return the vectors that cover a size that is known while compiling."""
    lanes = cpu().lanes
    return [
        Span(start, constant(size - start, INT, 1) if size - start < lanes else None)
        for start in range(0, size, lanes)
    ]


def _prefetch(row: Pointer, size: int) -> None:
    for start in range(0, size, CACHE_LINE // 4):
        (row + start).prefetch()


def _sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector of each vector's sum. There are as many vectors as lanes."""
    evens, odds = (range(start, 2 * cpu().lanes, 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick(evens, b) + a.pick(odds, b) for a, b in pairs]
    return vectors[0]


def write_cache_rows(task: Task, room: Value, *, circular: bool) -> None:
    """Write new rows into a cache of `room` rows, and trap if one falls outside.

    Matrices: the cache, the new rows, and the row at which those start.
    """
    cache, new, starts = task.matrices
    start = starts.pointer[0].to(INT)
    with loop(*task.rows) as row:
        place = (start + row) % room if circular else start + row
        with choice((start >= 0) & (place >= 0) & (place < room)) as (inside, outside):
            with inside:
                for span in spans(*task.columns):
                    cache[place, span] = new[row, span]
            with outside:
                task.trap()
