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
    where,
)
from graphrun.kernels.language.values import as_value
from graphrun.kernels.normalization import exponentials
from graphrun.kernels.task import Matrix, Range, Task
from graphrun.kernels.tiles import (
    CACHE_LINE,
    MAX_TILE_ROWS,
    Panel,
    Tile,
    add_neighbours,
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
    length: Value,
    depth: Value,
    value_size: Value,
    *,
    key_tile: Tile,
    value_tile: Tile,
    formula: Formula,
    zeroed: Zeroed,
) -> None:
    """Compute `softmax(formula(queries @ keys, ...)) @ values`, for `length` keys.

    Matrices: the output, the formula's other inputs, the queries, and panels of keys and of values.
    """
    out, *inputs, queries, keys, values = task.matrices
    count = task.rows.size
    stride, out_stride = row_floats(length, key_tile), row_floats(value_size, value_tile)
    scores = task.scratch.to(FLOAT)
    results = scores + (count + MAX_TILE_ROWS) * stride
    scales = results + (count + MAX_TILE_ROWS) * out_stride

    left = matrix_rows(queries.row(task.rows.start), queries.row_stride, count)
    with loop(0, length, key_tile.columns) as column:
        panel = Panel(keys.pointer + column * depth, depth)
        multiply_into(scores + column, stride, key_tile, left, count, panel)

    with loop(count) as index:
        _apply_to_scores(length, scores + index * stride, inputs, task.rows.start + index, formula)
    with loop(count) as index:
        scales[index] = _exponentiate(length, scores + index * stride, zeroed)

    with loop(0, value_size, value_tile.columns) as column:
        panel = Panel(values.pointer + column * length, length)
        weights = matrix_rows(scores, stride, count)
        multiply_into(results + column, out_stride, value_tile, weights, count, panel)
    with loop(count) as index:
        for span in spans(value_size):
            result = (results + index * out_stride)[Span(span.start)]
            out.row(task.rows.start + index)[span] = result * scales[index]


def attention_in_place(
    task: Task, length: Value, *, depth: int, value_size: int, formula: Formula, zeroed: Zeroed
) -> None:
    """Compute `attention` without packing keys and values, which pays for a few queries.

    The last two matrices are the keys and the values as they lie, with a dense row for each.
    """
    out, *inputs, queries, keys, values = task.matrices
    lanes, scores = cpu().lanes, task.scratch.to(FLOAT)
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
        _apply_to_scores(length, scores, inputs, row, formula)
        scale = _exponentiate(length, scores, zeroed)
        sums = [(span, Variable(constant(0))) for span in _fixed_spans(value_size)]
        with loop(length) as place:
            value, weight = values.pointer + place * values.row_stride, scores[place]
            _prefetch(value + _PREFETCH_ROWS * values.row_stride, value_size)
            for span, part in sums:
                part.set(fma(value[span], weight, part))
        for span, part in sums:
            out.row(row)[span] = part * scale


def _apply_to_scores(
    length: Value, scores: Pointer, inputs: Sequence[Matrix], row: Value, formula: Formula
) -> None:
    """Scale and mask a row of scores in place, by `formula`."""
    for span in spans(length) if formula is not identity else ():
        others = (matrix[row, span] for matrix in inputs)
        scores[Span(span.start)] = formula(scores[Span(span.start)], *others)


def _exponentiate(length: Value, scores: Pointer, zeroed: Zeroed) -> Value:
    """Replace a row of scores with their exponentials, and return 1 over their sum."""
    keys = Range(as_value(0), length)
    top, total = exponentials(scores, scores, keys, exact_top=zeroed is Zeroed.MASKED_ROWS)
    scale = Variable(where(length > 0, 1 / total, 1.0))
    if zeroed is not Zeroed.NOTHING:
        with when(top.equals(-math.inf) if zeroed is Zeroed.MASKED_ROWS else total.is_nan()):
            scale.set(1.0)
            for span in spans(length):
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
    while len(vectors) > 1:
        vectors = add_neighbours(vectors)
    return vectors[0]


def write_cache_rows(task: Task, room: Value, count: Value, *, circular: bool) -> None:
    """Write `count` new rows into a cache of `room` rows, and trap if they do not fit.

    Matrices: the cache, the new rows, and the row at which those start.
    """
    cache, new, starts = task.matrices
    start = starts.pointer[0].to(INT)
    if circular:
        start = where(start < 0, room - 1 - ~start % room, start % room)
    with choice((start >= 0) & (start <= room - (1 if circular else count))) as (inside, outside):
        with inside, loop(*task.rows) as row:
            place = (start + row) % room if circular else start + row
            for span in spans(*task.columns):
                cache[place, span] = new[row, span]
        with outside:
            task.trap("its write_indices must lie between 0 and {}", room - count)
