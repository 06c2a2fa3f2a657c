"""Preparing features: filling in, scaling, normalizing, looking up, and counting n-grams."""

import math
import operator

from graphrun.kernels import maths
from graphrun.kernels.elementwise import EpilogueStore
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    loop,
    loop_while,
    spans,
    when,
    where,
)
from graphrun.kernels.reductions import fold_row
from graphrun.kernels.task import Task

# The words of a trie's node: its first child, and the output column that it counts for, or -1.
FIRST_CHILD, COLUMN, NODE_WORDS = range(3)


def rescale(x: Value, offset: Value, scale: Value) -> Value:
    wide = FLOAT if x.dtype == FLOAT else DOUBLE
    return ((x.to(wide) - offset.to(wide)) * scale.to(wide)).to(FLOAT)


def binarize(x: Value, threshold: Value) -> Value:
    return (x.to(threshold.dtype) > threshold).to(x.dtype)


def impute(x: Value, imputed: Value, replaced: Value) -> Value:
    is_missing = x.to(replaced.dtype).equals(replaced) | (x.is_nan() & replaced.is_nan())
    return where(is_missing, imputed, x)


def one_hot(position: Value, column: Value) -> Value:
    return position.equals(column).to(FLOAT)


def normalize(task: Task, *, norm: str, formula: Formula) -> None:
    """Divide each row by its norm in float64, unless that is 0. The last matrix is the input."""
    *stored, x = task.matrices
    epilogue = EpilogueStore(stored, formula)
    combine, initial = (maths.maximum, -math.inf) if norm == "MAX" else (operator.add, 0.0)
    with loop(*task.rows) as row:

        def term(span: Span) -> Value:
            value = x[row, span].to(DOUBLE)
            return value * value if norm == "L2" else abs(value) if norm == "L1" else value

        total = fold_row(task.columns, term, combine, constant(initial, DOUBLE))
        divisor = where(total.equals(0), 1.0, total.apply("sqrt") if norm == "L2" else total)
        for span in spans(*task.columns):
            value = x[row, span]
            # Only a float64 can be so small that its reciprocal overflows.
            wide = value / divisor if value.dtype == DOUBLE else value.to(DOUBLE) * (1 / divisor)
            epilogue.for_columns(span)(row, wide.to(FLOAT))


def look_up(
    task: Task, keys: Pointer, count: Value, values: Pointer, *, truncates: bool, is_strict: bool
) -> None:
    """Give each element the value of its key. Matrices: the output and the input, as one row.

    After the values of the `count` rising keys come that of any other number, and that of NaN.
    If it `is_strict`, a negative value is an error.
    """
    out, x = task.matrices
    with loop(*task.columns) as column:
        key = x.pointer[column * x.column_stride].to(keys.dtype)
        at, is_found = _search(
            keys, constant(0, INT, 1), count, key.apply("trunc") if truncates else key
        )
        out.pointer[column] = value = values[where(is_found, at, count + key.is_nan().to(INT))]
        if is_strict:
            with when(value < 0):
                task.trap("{} is not one of its categories", x.pointer[column * x.column_stride])


def _search(keys: Pointer, start: Value, stop: Value, key: Value) -> tuple[Value, Value]:
    """Return where `key` is in a range of rising keys, and whether it is there at all.

    It reads the first key even of an empty range.
    """
    at, left = Variable(start), Variable(stop - start)
    with loop_while(lambda: left > 1):
        half = left >> 1
        at += _without_branching(where(keys[at + half] <= key, half, 0))
        left.set(left - half)
    return at.get(), (left > 0) & keys[at].equals(key)


def _without_branching(selected: Value) -> Value:
    """Keep LLVM from turning a `where` into a branch, which would be mispredicted half the time."""
    selected.ir.set_metadata("unpredictable", selected.ir.module.add_metadata([]))
    return selected


def count_ngrams(
    task: Task,
    tokens: Pointer,
    nodes: Pointer,
    weights: Pointer,
    node_count: Value,
    length: Value,
    strides: Value,
    *,
    is_counted: bool,
    formula: Formula,
) -> None:
    """Weigh the n-grams in each row of the last matrix, which has `length` columns.

    The n-grams are a trie whose root is node 0. A node is reached by its token, and its children
    are a run with rising tokens that ends where the next node's starts. An n-gram's tokens are 1
    to `strides` apart. Unless it `is_counted`, its weight is added only once.
    """
    *stored, x = task.matrices
    epilogue, counts = EpilogueStore(stored, formula), task.scratch.to(INT32)
    seen, totals = counts + node_count, (counts + 2 * node_count).to(FLOAT)
    for span in spans(node_count):
        counts[span] = 0

    def word(node: Value, place: int) -> Value:
        return nodes[node * NODE_WORDS + place].to(INT)

    with loop(*task.rows) as row:
        seen_count = Variable(0)

        def child(node: Value, at: Value) -> tuple[Value, Value]:
            token = x.row(row)[at * x.column_stride].to(INT)
            return _search(tokens, word(node, FIRST_CHILD), word(node + 1, FIRST_CHILD), token)

        def count(node: Value) -> None:
            seen[seen_count] = node.to(INT32)
            seen_count.set(seen_count + counts[node].equals(0).to(INT))
            counts[node] += 1

        with loop(length) as start:
            first, is_known = child(constant(0, INT, 1), start)
            with when(is_known):
                count(first)
                with loop(1, strides + 1) as stride:
                    node, at = Variable(first), Variable(start + stride)
                    with loop_while(lambda: at < length):
                        following, is_found = child(node, at)
                        node.set(following)
                        at.set(where(is_found, at + stride, length))
                        with when(is_found):
                            count(following)
        for span in spans(*task.columns):
            totals[span] = 0.0
        with loop(seen_count) as place:
            found = seen[place].to(INT)
            with when(word(found, COLUMN) >= 0):
                times = counts[found].to(FLOAT) if is_counted else 1.0
                totals[word(found, COLUMN)] += weights[found] * times
            counts[found] = 0
        for span in spans(*task.columns):
            epilogue.for_columns(span)(row, totals[span])
