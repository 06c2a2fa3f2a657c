"""The heart of every matrix product: a tile of the result, summed up in registers.

The right-hand matrix is packed in *panels*, each as wide as a tile, so that it is read in order.
The left-hand one is read where it lies, through one pointer for each row and *tap*. A matrix
product has one tap, and a convolution has one for each position in its window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import (
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    cases,
    constant,
    cpu,
    fma,
    loop,
    loop_while,
    smaller,
    when,
    where,
)
from graphrun.kernels.language.halves import widened
from graphrun.kernels.language.values import DType

# Gives the start of a row, from a tap and a row.
RowPointer: TypeAlias = Callable[[Value, Value], Pointer]
# Gives the new sums, from the old ones and a vector from each side.
AddProducts: TypeAlias = Callable[[Value, Value, Value], Value]

CACHE_LINE = 64
TALLEST = 8
_UNROLL = 4
# The bytes by which a stream of weights is asked for before it is read.
_STREAM_AHEAD = 4096
# Long sums are rounded less if they are added up in parts of about this many terms.
_PART = 256

# By the number of registers: a tile's rows, its vectors, and the share of the peak that it gets.
# With 32, LLVM loads all rows ahead of their use, so a tile of 8 x 3 would not fit.
_SHAPES = {
    16: ((6, 2, 1.0), (4, 3, 0.95), (8, 1, 0.75)),
    32: ((8, 2, 1.0), (6, 3, 0.99), (8, 1, 0.7)),
}


def add_float_products(total: Value, a: Value, b: Value) -> Value:
    return fma(a, b, total)


class Tile(NamedTuple):
    """With `half`, the panels hold the bits of that dtype."""

    rows: int
    columns: int
    add_products: AddProducts = add_float_products
    is_deep: bool = False
    half: DType | None = None


@cache
def best_tile(target: Cpu, columns: int | None = None) -> Tile:
    """The tile that covers so many columns fastest. For a number that varies, give None."""

    def speed(shape: tuple[int, int, float]) -> float:
        width = shape[1] * target.lanes
        if columns is None:
            return shape[1] == 2
        return shape[2] * columns / (columns + -columns % width)

    rows, vectors, _ = max(_SHAPES[target.registers], key=speed)
    return Tile(rows, vectors * target.lanes)


@dataclass(frozen=True)
class Panel:
    """`taps * depth` rows of a tile's width. `following` is the panel that will be needed next."""

    start: Pointer
    depth: Value
    taps: Number = 1
    following: Pointer | None = None


def matrix_rows(first: Pointer, stride: Number, count: Value) -> RowPointer:
    """A tile may be taller than what is left of the matrix. It then reads the last row again."""
    return lambda _, row: first + smaller(row, count - 1) * stride


def multiply_into(
    target: Pointer, stride: Number, tile: Tile, left: RowPointer, count: Value, panel: Panel
) -> None:
    """Write `count` rows of the product to `target`, which has room for TALLEST rows more."""
    ahead = Lookahead(tile, count, panel)
    with row_tiles(tile, count) as (first, height):
        multiply_tile(target + first * stride, stride, tile, left, first, height, panel, ahead)


def prefetch_ahead(start: Pointer, count: int) -> None:
    """For a stream of weights, of which `count` are being read from `start`."""
    size = start.dtype.itemsize
    for line in range(0, count * size, CACHE_LINE):
        (start + (line + _STREAM_AHEAD) // size).prefetch()


class Lookahead:
    """Fetches the following panel from memory, bit by bit, while this one is in use."""

    def __init__(self, tile: Tile, count: Value, panel: Panel) -> None:
        self._lines = max(1, _UNROLL * panel.start.dtype.itemsize * tile.columns // CACHE_LINE // 2)
        self._next = None if panel.following is None else Variable(panel.following.address)
        tiles = (count + tile.rows - 1) // tile.rows
        self._step = smaller(CACHE_LINE, (2 * CACHE_LINE + tiles - 1) // tiles)

    def advance(self) -> None:
        if self._next is not None:
            for _ in range(self._lines):
                Pointer.at(self._next, self._next.dtype).prefetch(soon=False)
                self._next += self._step


@contextmanager
def row_tiles(tile: Tile, count: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over `count` rows in tiles, giving each one's first row and its height."""
    first = Variable(0)
    with loop_while(lambda: first < count):
        left = count - first
        # Two tiles of four rows are faster than a full one and a sliver.
        height = where((left > tile.rows) & (left <= 8), 4, smaller(left, tile.rows))
        yield first.get(), height
        first += height


def tile_heights(tile: Tile, height: Value) -> Iterator[int]:
    """The body of a `for` over these is written for a few heights. The least that fits runs."""
    fitting = where(height > 4, tile.rows, where(height > 1, 4, constant(1, height.dtype, 1)))
    return cases(fitting, sorted({tile.rows, 4, 1}))


def multiply_tile(
    target: Pointer,
    stride: Number,
    tile: Tile,
    left: RowPointer,
    first: Value,
    height: Value,
    panel: Panel,
    ahead: Lookahead,
) -> None:
    """Write one tile of the product to `target`."""
    for rows in tile_heights(tile, height):
        _Sums(tile, rows, target, stride).add_up(left, first, panel, ahead)


class _Sums:
    """The registers of one tile."""

    def __init__(self, tile: Tile, height: int, target: Pointer, stride: Number) -> None:
        self._tile, self._height = tile, height
        self._columns = range(0, tile.columns, cpu().lanes)
        self._places = [
            (target + stride * row + column) for row in range(height) for column in self._columns
        ]
        # A single row would wait on its own last sum, so it keeps several and adds them at the end.
        copies = _UNROLL if height == 1 else 1
        self._zero = constant(0, target.dtype)
        self._sums = [[Variable(self._zero) for _ in self._places] for _ in range(copies)]

    def add_up(self, left: RowPointer, first: Value, panel: Panel, ahead: Lookahead) -> None:
        width, is_deep = self._tile.columns, self._tile.is_deep
        pending = Variable(0)
        for place in self._places if is_deep else ():
            place[Span(0)] = self._zero
        with loop(panel.taps) as tap:
            rows = [left(tap, first + row) for row in range(self._height)]
            right = panel.start + tap * panel.depth * width
            if is_deep:
                with loop(0, panel.depth, _PART) as start:
                    stop = smaller(start + _PART, panel.depth)
                    self._steps(rows, right, start, stop, ahead)
                    pending += stop - start
                    with when(pending >= _PART):
                        self._flush()
                        pending.set(0)
            else:
                self._steps(rows, right, 0, panel.depth, ahead)
        self._flush()

    def _steps(
        self, rows: list[Pointer], right: Pointer, start: Number, stop: Value, ahead: Lookahead
    ) -> None:
        whole = stop - stop % _UNROLL
        width = self._tile.columns
        with loop(start, whole, _UNROLL) as k:
            ahead.advance()
            lefts, rights = [row + k for row in rows], right + k * width
            for step in range(_UNROLL):
                sums = self._sums[step % len(self._sums)]
                self._step([left + step for left in lefts], rights + step * width, sums)
        with loop(whole, stop) as k:
            self._step([row + k for row in rows], right + k * width, self._sums[0])

    def _step(self, lefts: list[Pointer], right: Pointer, sums: list[Variable]) -> None:
        vectors = [right[Span(column)] for column in self._columns]
        if self._tile.half is not None:
            vectors = [widened(vector, self._tile.half) for vector in vectors]
        totals = iter(sums)
        for left in lefts:
            a = left[0].spread(cpu().lanes)
            for b in vectors:
                total = next(totals)
                total.set(self._tile.add_products(total.get(), a, b))

    def _flush(self) -> None:
        for place, first, *others in zip(self._places, *self._sums, strict=True):
            total = sum(others, first.get())
            place[Span(0)] = total + place[Span(0)] if self._tile.is_deep else total
            for variable in (first, *others):
                variable.set(self._zero)
