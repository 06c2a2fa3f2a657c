"""The microkernel of every matrix product: a tile of the result, accumulated in registers.

The right-hand matrix is packed in *panels*, each as wide as a tile, so that it is read in order.
The left-hand one is read where it lies, through one pointer for each row and *tap*. A matrix
product has one tap, and a convolution has one for each position in its window. One call works out
a *strip* of a few tiles, one below the other.

A panel that was packed for a CPU with wider vectors takes several passes, each over some columns.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language import (
    FLOAT,
    INT,
    INT32,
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
from graphrun.kernels.language.halves import HALVES, widened
from graphrun.kernels.language.special import (
    INT8,
    INT16,
    add_pair_products,
    add_small_byte_products,
    finish_before_loading,
)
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
_PART = 128

# By the number of registers: a tile's rows, its vectors, and the share of the peak that it gets.
_SHAPES = {
    16: ((6, 2, 1.0), (4, 3, 0.95), (8, 1, 0.75)),
    32: ((6, 4, 1.0), (5, 5, 0.97), (6, 3, 0.95), (8, 2, 0.9), (8, 1, 0.62)),
}


def add_float_products(total: Value, a: Value, b: Value) -> Value:
    return fma(a, b, total)


class Tile(NamedTuple):
    """A block of the result: `rows` by a panel's `columns`, of which `held` fit in registers.

    With `narrow`, the panels hold that dtype in place of float32. With `short_depth`, each tap
    has just that many steps, which are unrolled.
    """

    rows: int
    columns: int
    held: int
    add_products: AddProducts = add_float_products
    is_deep: bool = False
    narrow: DType | None = None
    short_depth: int | None = None

    @property
    def in_pairs(self) -> bool:
        """Whether bytes are multiplied as pairs of int16, so that a column takes two lanes."""
        return self.add_products is add_pair_products

    @property
    def word(self) -> DType:
        """What a step reads from the left matrix: a float, four bytes or four int16."""
        return FLOAT if self.add_products is add_float_products else INT if self.in_pairs else INT32

    @property
    def strip_room(self) -> int:
        """The most rows that a strip reads or writes."""
        return STRIP_TILES * self.rows + MAX_TILE_ROWS


@cache
def best_tile(
    target: Cpu,
    columns: int | None = None,
    packed_for: Cpu | None = None,
    add_products: AddProducts = add_float_products,
) -> Tile:
    """Return the tile that covers so many columns fastest. For a number that varies, give None.

    With `packed_for`, its panels are as wide as that CPU's would be.
    """
    width = _best_width(packed_for or target, columns)
    lanes_each = 2 if add_products is add_pair_products else 1
    _, rows, held = max(
        (speed, rows, held)
        for rows, vectors, speed in _SHAPES[target.registers]
        if vectors % lanes_each == 0 == width % (held := vectors * target.lanes // lanes_each)
    )
    is_tight = (rows + 1) * held // target.lanes > target.registers - 5
    if add_products is add_small_byte_products and is_tight and rows > SHORT_TILE_ROWS:
        rows -= 1  # It needs two more registers than the others.
    return Tile(rows, width, held, add_products)


def _best_width(target: Cpu, columns: int | None) -> int:
    if columns is None:
        return 2 * target.lanes
    widths = {vectors * target.lanes: speed for _, vectors, speed in _SHAPES[target.registers]}
    return max(widths, key=lambda width: widths[width] * columns / (columns + -columns % width))


def as_float(stored: Value, narrow: DType | None) -> Value:
    """Convert what a panel holds to float32. See `Tile.narrow`."""
    return widened(stored, narrow) if narrow in HALVES else stored.to(FLOAT)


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
    lines = _lines_ahead(tile, panel.start) * (tile.columns // tile.held)
    share = panel.depth // _UNROLL * panel.taps * (pace * lines)

    def multiply(target: Pointer, first: Value, height: Value) -> None:
        given = target, stride, height, count, ahead, pace, panel.start, panel.depth, panel.taps
        call_shared(_strip, *given, *left(first, height), tile=tile)
        ahead.set(ahead + share * (height // tile.rows))

    return multiply


def _lines_ahead(tile: Tile, panel: Pointer) -> int:
    """Return the cache lines to prefetch in a pass of the inner loop: half of what it reads."""
    return max(1, _UNROLL * panel.dtype.itemsize * tile.held // CACHE_LINE // 2)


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


def passes(tile: Tile) -> AbstractContextManager[Number]:
    """Loop over the parts of a panel that fit in registers, giving each one's first column."""
    return loop(0, tile.columns, tile.held) if tile.held < tile.columns else nullcontext(0)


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
            _multiply_tile(tile, rows, target, stride, left, panel)
            continue
        for first, rows in row_tiles(tile, height):
            own = left._replace(table=left.table + first)
            _multiply_tile(tile, rows, target + first * stride, stride, own, panel, fetch_following)


def _multiply_tile(
    tile: Tile,
    height: int,
    target: Pointer,
    stride: Number,
    left: Taps,
    panel: Panel,
    fetch: Callable[[], None] | None = None,
) -> None:
    """Multiply `height` rows by a panel, in as many passes as the registers call for."""
    if height == 1:  # It waits for memory, so it should read whole rows of the panel.
        most = cpu().registers // 2 * cpu().lanes // (1 + tile.in_pairs)
        widths = range(tile.held, most + 1, tile.held)
        tile = tile._replace(held=max(width for width in widths if tile.columns % width == 0))
    with passes(tile) as column:
        part = Panel(panel.start + column, panel.depth, panel.taps)
        _Accumulators(tile, height, target + column, stride, fetch).accumulate(left, part)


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
        self._tile, self._height, self._fetch = tile, height, fetch
        self._columns = range(0, tile.held, cpu().lanes // (1 + tile.in_pairs))
        self._places = [
            (target + stride * row + column)
            for row in range(height)
            for column in range(0, tile.held, cpu().lanes)
        ]
        # A single row would wait on its own last sum, so it keeps several and adds them at the end.
        count = height * len(self._columns)
        copies = min(_UNROLL, cpu().registers * 3 // 4 // count) if height == 1 else 1
        self._zero = constant(0, target.dtype)
        self._sums = [[Variable(self._zero) for _ in range(count)] for _ in range(copies)]

    def accumulate(self, left: Taps, panel: Panel) -> None:
        width, is_deep, short = self._tile.columns, self._tile.is_deep, self._tile.short_depth
        pending = Variable(0)
        for place in self._places if is_deep else ():
            place[Span(0)] = self._zero
        with loop(panel.taps) as tap:
            table = left.table + tap * left.stride
            word = self._tile.word
            rows = [Pointer.at(table[row], word) + left.skip for row in range(self._height)]
            right = panel.start + tap * (short or panel.depth) * width
            if short:
                for k in range(short):
                    if self._fetch and k % _UNROLL == _UNROLL - 1:
                        self._fetch()
                    sums = self._sums[k % len(self._sums)]
                    self._step([row + k for row in rows], right + k * width, sums)
            elif is_deep:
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
        vectors, totals = [self._vector(right + column) for column in self._columns], iter(sums)
        for left in lefts:
            a = left[0].spread(self._columns.step).bits_as(self._zero.dtype)
            for b in vectors:
                total = next(totals)
                total.set(self._tile.add_products(total.get(), a, b))
        finish_before_loading(sums)

    def _vector(self, right: Pointer) -> Value:
        if self._tile.in_pairs:
            return right.to(INT8).read(2 * cpu().lanes).to(INT16).bits_as(INT32)
        stored = right[Span(0)]
        return stored if self._tile.narrow is None else as_float(stored, self._tile.narrow)

    def _flush(self) -> None:
        """Store the sums, or add them to the stored ones if the product is deep, and reset."""
        totals = [sum(others, first.get()) for first, *others in zip(*self._sums, strict=True)]
        totals = add_neighbours(totals) if self._tile.in_pairs else totals
        for place, total in zip(self._places, totals, strict=True):
            place[Span(0)] = total + place[Span(0)] if self._tile.is_deep else total
        for sums in self._sums:
            for variable in sums:
                variable.set(self._zero)


def add_neighbours(vectors: list[Value]) -> list[Value]:
    """Add up adjacent lanes, which makes one vector of each two."""
    evens, odds = (range(start, 2 * cpu().lanes, 2) for start in (0, 1))
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [a.pick(evens, b) + a.pick(odds, b) for a, b in pairs]
