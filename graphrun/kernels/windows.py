"""Sliding windows over an image whose channels lie side by side, without copying it.

A task first fills a table with the address of each of its output pixels' taps. A tap that falls
in the padding points at a row of filler. The inner loops then know nothing of strides or borders.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from graphrun.kernels.language import (
    Pointer,
    Span,
    Value,
    Variable,
    cpu,
    loop,
    when,
    where,
)
from graphrun.kernels.language.values import DType
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import MAX_TILE_ROWS

_UNSIGNED = np.dtype("uint64")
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


def table_bytes(rows: int, taps: int, axes: int) -> int:
    """Return the scratch space that a `TapTable` takes."""
    return _padded(rows) * 8 * (taps + 1 + axes)


def _padded(rows: Count) -> Count:
    return (rows + MAX_TILE_ROWS + 15) // 16 * 16


class TapTable:
    """The indirection buffer: call it with a tap and a row of the task's block for a pointer.

    `end` is the scratch space that is left over.
    """

    def __init__(self, task: Task, image: Pointer, window: Sliding, dtype: DType) -> None:
        self._dtype = dtype
        self._height = height = _padded(task.rows.size)
        self._table = task.scratch
        corners = self._table + height * window.taps
        axes = range(len(window.inputs))
        positions = [corners + height * (1 + axis) for axis in axes]
        self.end = corners + height * (1 + len(axes))
        self._find_corners(task, image, window, corners, positions)
        with loop(window.taps) as tap:
            shifts = [window.shifts[tap * len(axes) + axis] for axis in axes]
            offset = dot(shifts, window.strides) * image.dtype.itemsize
            with loop(0, height, cpu().lanes) as row:
                # As unsigned numbers, positions before the start are past the end.
                first, *rest = (
                    (positions[axis][Span(row)] + shifts[axis]).to(_UNSIGNED)
                    < window.inputs[axis].to(_UNSIGNED)
                    for axis in axes
                )
                for inside in rest:
                    first &= inside
                address = where(first, corners[Span(row)] + offset, window.filler.address)
                self._table[Span(tap * height + row)] = address

    def _find_corners(
        self,
        task: Task,
        image: Pointer,
        window: Sliding,
        corners: Pointer,
        positions: list[Pointer],
    ) -> None:
        """Work out where each window starts. Rows past the last pixel fall outside the batch."""
        pixel = [Variable(index) for index in unravel(task.rows.start, window.outputs)]
        with loop(self._height) as row:
            axes = zip(pixel, window.steps, window.before, strict=True)
            corner = [index * step - before for index, step, before in axes]
            corners[row] = (image + dot(corner, window.strides)).address
            for position, index in zip(positions, corner, strict=True):
                position[row] = index
            _increment(pixel, window.outputs)

    def rows_from(self, row: Value) -> tuple[Pointer, Value]:
        """Return where the first tap of `row` is in the table, and how far apart its taps are."""
        return self._table + row, self._height

    def __call__(self, tap: Value, row: Value) -> Pointer:
        return Pointer.at(self._table[tap * self._height + row], self._dtype)


def unravel(number: Value, sizes: tuple[Value, ...]) -> list[Value]:
    """Split a flat index into one for each axis, as `np.unravel_index` does."""
    indices: list[Value] = []
    for size in reversed(sizes[1:]):
        indices.insert(0, number % size)
        number //= size
    return [number, *indices]


def _increment(indices: list[Variable], sizes: tuple[Value, ...]) -> None:
    """Advance an index of several axes by one element."""
    indices[-1] += 1
    if len(indices) > 1:
        with when(indices[-1].equals(sizes[-1])):
            indices[-1].set(0)
            _increment(indices[:-1], sizes[:-1])


def dot(left: list[Value], right: tuple[Value, ...]) -> Value:
    first, *rest = (a * b for a, b in zip(left, right, strict=True))
    return sum(rest, first)
