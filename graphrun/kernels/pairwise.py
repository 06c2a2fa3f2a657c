"""Dot products and distances between each row of one matrix and each row of another."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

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
    spans,
    when,
)
from graphrun.kernels.reductions import summed_in_blocks
from graphrun.kernels.task import Range, Task

# Adds the term of two elements to a sum: `add_term(a, b, total)`.
AddTerm = Callable[[Value, Value, Value], Value]


def add_product(a: Value, b: Value, total: Value) -> Value:
    return fma(a, b, total)


def add_squared_difference(a: Value, b: Value, total: Value) -> Value:
    return fma(a - b, a - b, total)


def pairwise_sums(
    task: Task,
    left: Pointer,
    right: Pointer,
    strides: tuple[Value, Value],
    depth: Value,
    *,
    add_term: AddTerm,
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
                total.set(add_term(a[at // tile[1]], b[at % tile[1]], total.get()))

        with summed_in_blocks(Range(constant(0, INT, 1), whole), lanes, totals) as block:
            with loop(*block, lanes) as start:
                add(Span(start))
        with when(whole < depth):
            add(Span(whole, depth - whole))
        for at, total in enumerate(_lane_sums(totals)):
            out.row(rows[at // tile[1]])[columns[at % tile[1]]] = total


def short_pairwise_sums(
    task: Task,
    left: Pointer,
    right: Pointer,
    strides: tuple[Value, Value],
    depth: Value,
    *,
    add_term: AddTerm,
    tile: tuple[int, int],
) -> None:
    """Do what `pairwise_sums` does, for many short rows on the right, which come transposed."""
    (out,) = task.matrices
    dtype = out.pointer.dtype
    with loop(*task.rows, tile[0]) as top:
        rows = [smaller(top + at, task.rows.stop - 1) for at in range(tile[0])]
        for span in spans(*task.columns):
            totals = [Variable(constant(0, dtype)) for _ in rows]
            with loop(depth) as at:
                b = (right + at * strides[1])[span].to(dtype)
                for row, total in zip(rows, totals, strict=True):
                    total.set(add_term(left[row * strides[0] + at].to(dtype), b, total.get()))
            for row, total in zip(rows, totals, strict=True):
                out[row, span] = total.get()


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
