"""The microkernel of every matrix product: a tile of the result, accumulated in registers.

The right-hand matrix is packed in *panels*, each as wide as a tile, so that it is read in order.
The left-hand one is read where it lies, through one pointer for each row and *tap*. A matrix
product has one tap, and a convolution has one for each position in its window. One call works out
a *strip* of a few tiles, one below the other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import (
    INT,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    cases,
    constant,
    cpu,
    fma,
    local_array,
    loop,
    loop_while,
    smaller,
    vector,
    when,
    where,
)
from graphrun.kernels.language.halves import widened
from graphrun.kernels.language.values import DType, as_value
from graphrun.kernels.subroutines import call_shared

# Gives the new sums, from the old ones and a vector from each side.
AddProducts: TypeAlias = Callable[[Value, Value, Value], Value]
# Writes a strip's sums to a pointer, given its first row and its height.
MultiplyStrip: TypeAlias = Callable[[Pointer, Value, Value], None]

CACHE_LINE = 64
MAX_TILE_ROWS, SHORT_TILE_ROWS = 8, 4
STRIP_TILES = 4
_UNROLL = 4
# The bytes by which a stream of weights is asked for before it is read.
_STREAM_AHEAD = 4096
# Long sums are rounded less if they are added up in parts of about this many terms.
_PART = 256

# By the number of registers: a tile's rows, its vectors, and the share of the peak that it gets.
# With 32, LLVM loads all rows ahead of their use, so a tile of 8 x 3 would not fit.
_SHAPES = {
    16: ((6, 2, 1.0), (4, 3, 0.95), (8, 1, 0.75)),
    32: ((6, 4, 1.0), (6, 3, 0.95), (8, 2, 0.9), (8, 1, 0.62)),
}


def add_float_products(total: Value, a: Value, b: Value) -> Value:
    return fma(a, b, total)


class Tile(NamedTuple):
    """The block of a result that stays in registers. With `half`, the panels hold that dtype."""

    rows: int
    columns: int
    add_products: AddProducts = add_float_products
    is_deep: bool = False
    half: DType | None = None

    @property
    def strip_room(self) -> int:
        """The most rows that a strip reads or writes."""
        return STRIP_TILES * self.rows + MAX_TILE_ROWS


@cache
def best_tile(target: Cpu, columns: int | None = None) -> Tile:
    """Return the tile that covers so many columns fastest. For a number that varies, give None."""

    def speed(shape: tuple[int, int, float]) -> float:
        width = shape[1] * target.lanes
        if columns is None:
            return shape[1] == 2
        return shape[2] * columns / (columns + -columns % width)

    rows, vectors, _ = max(_SHAPES[target.registers], key=speed)
    return Tile(rows, vectors * target.lanes)


@dataclass(frozen=True)
class Panel:
    """A packed strip of the right matrix: `taps * depth` rows of a tile's width.

    `following` is the panel that will be needed next.
    """

    start: Pointer
    depth: Value
    taps: Number = 1
    following: Pointer | None = None


class Taps(NamedTuple):
    """A strip's left matrix. Row `r` of tap `t` is `skip` words after `table[t * stride + r]`."""

    table: Pointer
    stride: Number = 0
    skip: Number = 0


# Gives them for the strip of some first row and height.
LeftRows: TypeAlias = Callable[[Value, Value], Taps]


def matrix_rows(start: Pointer, stride: Number, count: Value) -> LeftRows:
    """Address a plain matrix's rows. A tile that reaches past the end repeats the last row."""

    def taps(first: Value, height: Value) -> Taps:
        table = local_array(INT, (STRIP_TILES + 2) * MAX_TILE_ROWS)
        steps = vector([as_value(row) for row in range(MAX_TILE_ROWS)])
        with loop(0, height + 3, MAX_TILE_ROWS) as at:
            rows = smaller(first + at + steps, count - 1)
            (table + at).write(start.address + rows * (stride * start.dtype.itemsize))
        return Taps(table)

    return taps


def multiply_into(
    target: Pointer, stride: Number, tile: Tile, left: LeftRows, count: Value, panel: Panel
) -> None:
    """Write `count` rows of the product to `target`, which has room for MAX_TILE_ROWS rows more."""
    multiply = strip_multiplier(tile, left, count, panel, stride)
    with strips(tile, count, STRIP_TILES) as (first, height):
        multiply(target + first * stride, first, height)


def strip_multiplier(
    tile: Tile, left: LeftRows, count: Value, panel: Panel, stride: Number
) -> MultiplyStrip:
    """Return a function that multiplies a strip by `panel`, and prefetches the next panel."""
    tiles = (count + tile.rows - 1) // tile.rows
    pace: Number = 0
    if panel.following:
        for_all = 2 * CACHE_LINE * panel.following.dtype.itemsize // panel.start.dtype.itemsize
        pace = smaller(CACHE_LINE, (for_all + tiles - 1) // tiles)
    ahead = Variable((panel.following or panel.start).address)
    share = panel.depth // _UNROLL * panel.taps * (pace * _lines_ahead(tile, panel.start))

    def multiply(target: Pointer, first: Value, height: Value) -> None:
        given = target, stride, height, count, ahead, pace, panel.start, panel.depth, panel.taps
        call_shared(_strip, *given, *left(first, height), tile=tile)
        ahead.set(ahead + share * (height // tile.rows))

    return multiply


def _lines_ahead(tile: Tile, panel: Pointer) -> int:
    """Return the cache lines to prefetch in a pass of the inner loop: half of what it reads."""
    return max(1, _UNROLL * panel.dtype.itemsize * tile.columns // CACHE_LINE // 2)


def prefetch_ahead(start: Pointer, count: int) -> None:
    """Prefetch further along a stream of weights, of which `count` are read at `start`."""
    size = start.dtype.itemsize
    for line in range(0, count * size, CACHE_LINE):
        (start + (line + _STREAM_AHEAD) // size).prefetch()


@contextmanager
def strips(tile: Tile, count: Value, tiles: Number) -> Iterator[tuple[Value, Value]]:
    """Loop over `count` rows in strips of so many tiles, giving each one's first row and height."""
    first, usual = Variable(0), as_value(tiles * tile.rows)
    with loop_while(lambda: first < count):
        height = where(count - first > usual + 2, usual, count - first)
        yield first.get(), height
        first += height


def row_tiles(tile: Tile, count: Value) -> Iterator[tuple[Value, int]]:
    """Loop over the tiles of `count` rows, giving each one's first row and its height.

    The body of the `for` is emitted once for each height.
    """
    first = Variable(0)
    with loop_while(lambda: first < count):
        left = count - first
        # Two tiles of four rows are faster than a full one and a sliver.
        is_low = (left <= SHORT_TILE_ROWS) | ((left > tile.rows) & (left <= 2 * SHORT_TILE_ROWS))
        height = where(is_low, SHORT_TILE_ROWS, constant(tile.rows, INT, 1))
        for rows in cases(height, sorted({tile.rows, SHORT_TILE_ROWS})):
            yield first.get(), rows
        first += height


def _strip(
    target: Pointer, stride: Value, height: Value, count: Value, *rest: Any, tile: Tile
) -> None:
    """Multiply a strip by a panel. `count` is the rows of all strips, and picks the method."""
    line, pace, panel, left = Variable(rest[0]), rest[1], Panel(*rest[2:5]), Taps(*rest[5:])

    def fetch_following() -> None:
        for _ in range(_lines_ahead(tile, panel.start)):
            Pointer.at(line, INT).prefetch(soon=False)
            line.set(line + pace)

    for rows in cases(
        where(count > 1, where(count > SHORT_TILE_ROWS, 0, constant(SHORT_TILE_ROWS, INT, 1)), 1),
        (0, 1, SHORT_TILE_ROWS),
    ):
        if rows:
            _Accumulators(tile, rows, target, stride).accumulate(left, panel)
            continue
        for first, rows in row_tiles(tile, height):
            sums = _Accumulators(tile, rows, target + first * stride, stride, fetch_following)
            sums.accumulate(left._replace(table=left.table + first), panel)


class _Accumulators:
    """The registers that hold one tile's sums.

    With nothing to `fetch` meanwhile, it reads the panel's quarters side by side, since a CPU
    fetches several streams from memory faster than one.
    """

    def __init__(
        self,
        tile: Tile,
        height: int,
        target: Pointer,
        stride: Number,
        fetch: Callable[[], None] | None = None,
    ) -> None:
        self._tile, self._height, self._fetch, self._word = tile, height, fetch, target.dtype
        self._columns = range(0, tile.columns, cpu().lanes)
        self._places = [
            (target + stride * row + column) for row in range(height) for column in self._columns
        ]
        # A single row would wait on its own last sum, so it keeps several and adds them at the end.
        copies = _UNROLL if height == 1 else 1
        self._zero = constant(0, target.dtype)
        self._sums = [[Variable(self._zero) for _ in self._places] for _ in range(copies)]

    def accumulate(self, left: Taps, panel: Panel) -> None:
        width, is_deep = self._tile.columns, self._tile.is_deep
        pending = Variable(0)
        for place in self._places if is_deep else ():
            place[Span(0)] = self._zero
        with loop(panel.taps) as tap:
            table = left.table + tap * left.stride
            rows = [Pointer.at(table[row], self._word) + left.skip for row in range(self._height)]
            right = panel.start + tap * panel.depth * width
            if is_deep:
                part = _PART * (1 if self._fetch else _UNROLL)
                with loop(0, panel.depth, part) as start:
                    stop = smaller(start + part, panel.depth)
                    self._steps(rows, right, start, stop)
                    pending += stop - start
                    with when(pending >= _PART):
                        self._flush()
                        pending.set(0)
            else:
                self._steps(rows, right, 0, panel.depth)
        self._flush()

    def _steps(self, rows: list[Pointer], right: Pointer, start: Number, stop: Value) -> None:
        whole = stop - stop % _UNROLL
        width = self._tile.columns
        apart = 1 if self._fetch else (whole - start) // _UNROLL
        passes = (whole, _UNROLL) if self._fetch else (start + apart, 1)
        with loop(start, *passes) as k:
            lefts, rights = [row + k for row in rows], right + k * width
            if self._fetch:
                self._fetch()
            for turn in range(_UNROLL):
                sums, step = self._sums[turn % len(self._sums)], apart * turn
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
        """Store the sums, or add them to the stored ones if the product is deep, and reset."""
        for place, first, *others in zip(self._places, *self._sums, strict=True):
            total = sum(others, first.get())
            place[Span(0)] = total + place[Span(0)] if self._tile.is_deep else total
            for variable in (first, *others):
                variable.set(self._zero)
