"""Sliding windows over an image whose channels lie side by side, without copying it.

A task first fills a table with the address of each of its output pixels' taps. A tap that falls
in the padding points at a row of filler. The inner loops then know nothing of strides or borders.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from graphrun.kernels.language import (
    Number,
    Pointer,
    Value,
    Variable,
    loop,
    loop_while,
    smaller,
    vector,
    when,
    where,
)
from graphrun.kernels.language.values import DType, as_value
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import MAX_TILE_ROWS

_UNSIGNED = np.dtype("uint64")
# The table is filled in vectors of so many rows.
_AT_ONCE = MAX_TILE_ROWS
Count = TypeVar("Count", int, Value)


class Sliding(NamedTuple):
    """The arguments that describe a window. The batch counts as the first axis.

    For each tap, `shifts` holds its displacement along each axis.
    """

    taps: Value
    shifts: Pointer
    filler: Pointer
    outputs: tuple[Value, ...]
    steps: tuple[Value, ...]
    before: tuple[Value, ...]
    inputs: tuple[Value, ...]
    strides: tuple[Value, ...]


def padded_row_size(floats: Count) -> Count:
    """Round a row up to an odd number of cache lines, so that rows spread over the cache."""
    return (floats + 15) // 32 * 32 + 16


def table_bytes(rows: int, taps: int) -> int:
    """Return the scratch space that a `TapTable` takes."""
    return table_height(rows) * 8 * taps


def table_height(rows: Count) -> Count:
    """Return the entries to allow for each tap, with room for a vector past the last row."""
    return (rows + 2 * _AT_ONCE - 1) // _AT_ONCE * _AT_ONCE


class TapTable:
    """The indirection buffer: call it with a tap and a row of the task's block for a pointer.

    `end` is the scratch space that is left over. The rows of a tile that reach past the task's
    last one read the filler.
    """

    def __init__(self, task: Task, image: Pointer, window: Sliding, dtype: DType) -> None:
        self._dtype, self._table, count = dtype, task.scratch, task.rows.size
        self._height = table_height(count)
        self.end = self._table + self._height * window.taps
        pixel = [Variable(index) for index in unravel(task.rows.start, window.outputs)]
        done = Variable(0)
        with loop_while(lambda: done < count):
            length = smaller(window.outputs[-1] - pixel[-1], count - done)
            write_addresses(
                self._table + done, self._height, image, window, pixel, length, window.steps[-1]
            )
            done += length
            pixel[-1].set(window.outputs[-1] - 1)
            increment(pixel, window.outputs)
        with loop(window.taps) as tap:
            (self._table + (tap * self._height + count)).write(
                window.filler.address.spread(_AT_ONCE)
            )

    def rows_from(self, row: Value) -> tuple[Pointer, Value]:
        """Return where the first tap of `row` is in the table, and how far apart its taps are."""
        return self._table + row, self._height

    def __call__(self, tap: Value, row: Value) -> Pointer:
        return Pointer.at(self._table[tap * self._height + row], self._dtype)


def write_addresses(
    table: Pointer,
    pitch: Number,
    image: Pointer,
    window: Sliding,
    pixel: Sequence[Value],
    count: Number,
    step: Value,
) -> None:
    """For each tap of an output pixel, write its address and those `step` by `step` after it along
    the last axis. Each tap's `count` addresses, rounded up to whole vectors, lie `pitch` apart."""
    axes = zip(pixel, window.steps, window.before, strict=True)
    corner = [index * stride - before for index, stride, before in axes]
    ahead = vector([as_value(at) for at in range(_AT_ONCE)]) * step
    stride = window.strides[-1] * image.dtype.itemsize
    with loop(window.taps) as tap:
        place = [x + window.shifts[tap * len(corner) + axis] for axis, x in enumerate(corner)]
        # As unsigned numbers, positions before the start are past the end.
        width = window.inputs[-1]
        for index, size in zip(place[:-1], window.inputs, strict=False):
            width = where(index.to(_UNSIGNED) < size.to(_UNSIGNED), width, 0)
        start = (image + dot(place, window.strides)).address
        across, addresses = Variable(ahead + place[-1]), Variable(ahead * stride + start)
        with loop(0, count, _AT_ONCE) as at:
            is_inside = across.to(_UNSIGNED) < width.to(_UNSIGNED)
            (table + (tap * pitch + at)).write(where(is_inside, addresses, window.filler.address))
            across += _AT_ONCE * step
            addresses += _AT_ONCE * step * stride


def unravel(number: Value, sizes: tuple[Value, ...]) -> list[Value]:
    """Split a flat index into one for each axis, as `np.unravel_index` does."""
    indices: list[Value] = []
    for size in reversed(sizes[1:]):
        indices.insert(0, number % size)
        number //= size
    return [number, *indices]


def increment(indices: list[Variable], sizes: tuple[Value, ...]) -> None:
    """Advance an index of several axes by one element."""
    indices[-1] += 1
    if len(indices) > 1:
        with when(indices[-1].equals(sizes[-1])):
            indices[-1].set(0)
            increment(indices[:-1], sizes[:-1])


def dot(left: list[Value], right: tuple[Value, ...]) -> Value:
    first, *rest = (a * b for a, b in zip(left, right, strict=True))
    return sum(rest, first)
