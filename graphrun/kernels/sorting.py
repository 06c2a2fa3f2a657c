"""A stable sort, and the kernels of TopK and Unique. NaN counts as larger than any number."""

from collections.abc import Callable

import numpy as np

from graphrun.kernels.language import (
    INT,
    INT32,
    Pointer,
    Span,
    Value,
    Variable,
    choice,
    constant,
    cpu,
    local_array,
    loop,
    smaller,
    spans,
    when,
    where,
)
from graphrun.kernels.language.masks import true_lanes
from graphrun.kernels.language.memory import lane_numbers
from graphrun.kernels.language.values import DType, as_value
from graphrun.kernels.subroutines import call_shared
from graphrun.kernels.task import Task

# Up to so many vectors of keys, comparing all pairs is quicker than a radix sort.
_FEW_VECTORS = 12
# Up to so many vectors read, searching a row once for each winner is quicker than sorting.
_LITTLE_WORK = 24
_DIGITS = 256


def key_dtype(dtype: DType) -> DType:
    """Return the dtype of the sort keys for elements of `dtype`."""
    return INT if dtype.itemsize == 8 else INT32


def sort_words(capacity: int, dtype: DType) -> int:
    """Return the 64-bit words that a `Sorter` needs for so many elements of `dtype`."""
    return capacity * (2 + key_dtype(dtype).itemsize // 4)


def sort_key(x: Value) -> Value:
    """Return signed integers that compare as `x` does. All NaNs are equal, as are 0 and -0."""
    dtype = key_dtype(x.dtype)
    limits = np.iinfo(dtype)
    if x.dtype.kind == "f":
        bits = x.bits_as(dtype)
        size = bits & limits.max
        return where(x.is_nan(), limits.max, where(bits < 0, -size, size))
    is_shifted = x.dtype.kind == "u" and x.dtype.itemsize == dtype.itemsize
    return x.bits_as(dtype) ^ limits.min if is_shifted else x.to(dtype)


class Sorter:
    """Sorts `keys` and their `indices` together, in memory of `sort_words(capacity, dtype)`."""

    def __init__(self, memory: Pointer, capacity: Value, dtype: DType) -> None:
        self.indices, self._capacity = memory.to(INT), capacity
        self.keys = (self.indices + 2 * capacity).to(key_dtype(dtype))

    def sort(self, count: Value) -> None:
        """Sort the first `count` pairs by rising key. Those with equal keys keep their order."""
        call_shared(_sort, self.keys, self.indices, count, self._capacity)

    def select(self, keys_at: Callable[[Span], Value], length: Value, wanted: Value) -> None:
        """Put the indices of the `wanted` least of a row's keys first, in order."""
        is_little = wanted * (length + 4 * cpu().lanes) <= _LITTLE_WORK * cpu().lanes
        with choice(is_little) as (little, much):
            with little:
                self._pick_in_turn(keys_at, length, wanted)
            with much:
                self._sort_candidates(keys_at, length, wanted)

    def _pick_in_turn(self, keys_at: Callable[[Span], Value], length: Value, wanted: Value) -> None:
        """Search the row once for each index, for the first pair that follows the one before."""
        dtype, limits = self.keys.dtype, np.iinfo(self.keys.dtype)
        last_key, last_place = (Variable(constant(x, dtype, 1)) for x in (limits.min, -1))
        with loop(wanted) as rank:
            least, first = (Variable(constant(limits.max, dtype)) for _ in range(2))
            for span in spans(length):
                keys, places = keys_at(span), lane_numbers(dtype) + as_value(span.start).to(dtype)
                follows = (keys > last_key) | (keys.equals(last_key) & (places > last_place))
                is_first = span.padded(follows, False) & ((keys < least) | first.equals(limits.max))
                least.set(where(is_first, keys, least))
                first.set(where(is_first, places, first))
            last_key.set(least.fold(smaller))
            last_place.set(where(least.equals(last_key), first, limits.max).fold(smaller))
            self.indices[rank] = last_place.to(INT)

    def _sort_candidates(
        self, keys_at: Callable[[Span], Value], length: Value, wanted: Value
    ) -> None:
        groups = (2 * wanted + cpu().lanes - 1) & -cpu().lanes
        count = Variable(length)
        with choice(2 * groups <= length) as (few, most):
            with few:
                bound = self._bound(keys_at, length, wanted, groups)
                count.set(self._collect(keys_at, length, wanted, bound))
            with most:
                for span in spans(length):
                    self.keys[span] = keys_at(span)
                    self.indices[span] = lane_numbers(INT) + span.start
        self.sort(count.get())

    def _bound(
        self, keys_at: Callable[[Span], Value], length: Value, wanted: Value, groups: Value
    ) -> Value:
        """Return a key that at least `wanted` do not exceed, and seldom many more: the row is dealt
        into groups, and it is the one of that rank among their minima."""
        with loop(0, groups, cpu().lanes) as at:
            self.keys[Span(at)] = np.iinfo(self.keys.dtype).max
        with loop(0, length - groups + 1, groups) as start, loop(0, groups, cpu().lanes) as at:
            self.keys[Span(at)] = smaller(self.keys[Span(at)], keys_at(Span(start + at)))
        self.sort(groups)
        return self.keys[wanted - 1]

    def _collect(
        self, keys_at: Callable[[Span], Value], length: Value, wanted: Value, bound: Value
    ) -> Value:
        """List the keys up to `bound`, and return their number. Ties that cannot win are left."""
        count, staged = Variable(0), local_array(self.keys.dtype, cpu().lanes)
        for span in spans(length):
            staged[Span(0)] = keys = keys_at(span)
            is_chosen = where(count < wanted, keys <= bound, keys < bound)
            with true_lanes(span.padded(is_chosen, False)) as lane:
                self.keys[count], self.indices[count] = staged[lane], span.start + lane
                count += 1
        return count.get()


def _sort(keys: Pointer, indices: Pointer, count: Value, capacity: Value) -> None:
    """Sort pairs. Each array has a second half, from `capacity` on, to move them to."""
    half = Variable(capacity)
    with choice(count <= _FEW_VECTORS * cpu().lanes) as (few, many):
        with few:
            _rank_sort(keys, indices, count, capacity)
        with many:
            half.set(_radix_sort(keys, indices, count, capacity))
    with when(half > 0), loop(count) as at:
        keys[at], indices[at] = keys[capacity + at], indices[capacity + at]


def _rank_sort(keys: Pointer, indices: Pointer, count: Value, capacity: Value) -> None:
    """Move each pair to the second half, after as many others as must come before it."""
    ranks = local_array(INT32, _FEW_VECTORS * cpu().lanes)
    for span in spans(count):
        own, places = keys[span], (lane_numbers(INT) + span.start).to(INT32)
        rank = Variable(constant(0, INT32))
        with loop(count) as other:
            is_before = (own > keys[other]) | (own.equals(keys[other]) & (places > other.to(INT32)))
            rank.set(where(is_before, rank + 1, rank))
        ranks[Span(span.start)] = rank.get()
    with loop(count) as at:
        target = capacity + ranks[at].to(INT)
        keys[target], indices[target] = keys[at], indices[at]


def _radix_sort(keys: Pointer, indices: Pointer, count: Value, capacity: Value) -> Value:
    """Sort byte by byte from the lowest, and return the start of the half that has the result."""
    width = keys.dtype.itemsize
    tallies, source = local_array(INT, width * _DIGITS), Variable(0)

    def digit(key: Value, byte: Value | int) -> Value:
        return (key.to(INT) ^ -(1 << 8 * width - 1)) >> 8 * byte & _DIGITS - 1

    with loop(0, width * _DIGITS, cpu().lanes) as at:
        tallies[Span(at)] = 0
    with loop(count) as at:
        key = keys[at]
        for each in range(width):
            tallies[each * _DIGITS + digit(key, each)] += 1
    with loop(width) as byte:
        starts, target = tallies + byte * _DIGITS, capacity - source
        with when(starts[digit(keys[source], byte)] < count):  # Or else all have the same digit.
            total = Variable(target)
            with loop(_DIGITS) as at:
                starts[at], tally = total.get(), starts[at]
                total += tally
            with loop(source.get(), source + count) as at:
                key = keys[at]
                place = starts[digit(key, byte)]
                starts[digit(key, byte)] = place + 1
                keys[place], indices[place] = key, indices[at]
            source.set(target)
    return source.get()


def top_k(task: Task, memory: Pointer, length: Value, rows: Value, *, largest: bool) -> None:
    """Find the top of each row. Matrices: the values, their indices, and the dense input.

    `memory` has room to sort a row, for each task of so many `rows`.
    """
    values, indices, x = task.matrices
    dtype = x.pointer.dtype
    own = memory + task.rows.start // rows * length * sort_words(1, dtype)
    sorter = Sorter(own, length, dtype)
    with loop(*task.rows) as row:

        def keys_at(span: Span) -> Value:
            keys = sort_key(x.row(row)[span])
            return ~keys if largest else keys

        sorter.select(keys_at, length, task.columns.stop)
        with loop(*task.columns) as at:
            indices.row(row)[at] = index = sorter.indices[at]
            values.row(row)[at] = x.row(row)[index]


def unique_rows(
    task: Task, memory: Pointer, length: Value, width: Value, total: Pointer, *, is_sorted: bool
) -> None:
    """Find the `total` distinct rows of a matrix. It is one task.

    Matrices: a row each for the first places, the inverse and the counts, and then the input.
    """
    *results, x = task.matrices
    firsts, inverse, counts = (each.pointer for each in results)
    sorter = Sorter(memory, length, x.pointer.dtype)
    order = sorter.indices

    def key(row: Value, column: Value) -> Value:
        return sort_key(x.pointer[row * x.row_stride + column * x.column_stride])

    with loop(length) as at:
        order[at] = at
    with loop(width) as column:  # The sort is stable, so the last one decides first.
        with loop(length) as at:
            sorter.keys[at] = key(order[at], width - 1 - column)
        sorter.sort(length)
    # Each row's first equal, which `inverse` holds until the distinct rows have their numbers.
    first = Variable(0)
    with loop(length) as at:
        row, is_new = order[at], Variable(at.equals(0))
        with loop(width) as column:
            is_new.set(is_new | key(row, column).differs(key(first, column)))
        first.set(where(is_new, row, first))
        inverse[row] = first.get()
    count = Variable(0)
    with loop(length) as at:
        row = order[at] if is_sorted else at
        with choice(inverse[row].equals(row)) as (new, seen):
            with new:
                firsts[count], counts[count], inverse[row] = row, 1, count.get()
                count += 1
            with seen:
                inverse[row] = number = inverse[inverse[row]]
                counts[number] += 1
    total[0] = count.get()
