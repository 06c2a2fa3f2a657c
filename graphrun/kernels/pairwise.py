"""Dot products and distances between each row of one matrix and each row of another.

Vectors run along the rows, so unlike `tiled_sums.py` it wastes nothing on a side with few of them.
"""

import operator
from collections.abc import Sequence
from itertools import zip_longest

from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    INT,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    loop,
    smaller,
    when,
)
from graphrun.kernels.reductions import summed_in_blocks
from graphrun.kernels.task import Range, Task


def squared_difference(a: Value, b: Value) -> Value:
    return (a - b) * (a - b)


def pairwise_sums(
    task: Task,
    left: Pointer,
    right: Pointer,
    strides: tuple[Value, Value],
    depth: Value,
    *,
    term: Formula,
    tile: tuple[int, int],
) -> None:
    """Sum the terms of each row of `left` with each of `right`, in the output's dtype.

    The sides of `tile` are powers of two. All sums are added in one order, so equal rows tie.
    """
    (out,), lanes = task.matrices, cpu().lanes
    dtype, whole = out.pointer.dtype, depth - depth % lanes
    with loop(*task.rows, tile[0]) as top, loop(*task.columns, tile[1]) as first:
        # A tile that overhangs repeats the last row or column.
        rows = [smaller(top + at, task.rows.stop - 1) for at in range(tile[0])]
        columns = [smaller(first + at, task.columns.stop - 1) for at in range(tile[1])]
        totals = [Variable(constant(0, dtype)) for _ in range(tile[0] * tile[1])]

        def add(span: Span) -> None:
            a = [(left + row * strides[0])[span].to(dtype) for row in rows]
            b = [(right + column * strides[1])[span].to(dtype) for column in columns]
            for at, total in enumerate(totals):
                pair = a[at // tile[1]], b[at % tile[1]]
                total.set(fma(*pair, total) if term is operator.mul else total + term(*pair))

        with summed_in_blocks(Range(constant(0, INT, 1), whole), lanes, totals) as block:
            with loop(*block, lanes) as start:
                add(Span(start))
        with when(whole < depth):
            add(Span(whole, depth - whole))
        for at, total in enumerate(_lane_sums(totals)):
            out.row(rows[at // tile[1]])[columns[at % tile[1]]] = total


def _lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """Add up each vector's lanes. Two vectors share each addition, as long as there are two."""
    width = vectors[0].lanes
    while width := width // 2:
        count = vectors[0].lanes * min(2, len(vectors))
        low = [lane for lane in range(count) if not lane & width]
        high = [lane + width for lane in low]
        pairs = zip_longest(vectors[::2], vectors[1::2])
        vectors = [a.pick(low, b) + a.pick(high, b) for a, b in pairs]
    return [each[lane] for each in vectors for lane in range(each.lanes)]
