"""Products with weights of 2, 4 or 8 bits, which are dequantized in registers.

A column's values are packed into 32-bit words, low bits first, and the words into panels. The
scales have panels of their own, with a row for each block of values, and so have the zero points.

The left matrix holds floats, or the *runs* that `quantize_runs` makes of them: some int8, their
scale, and their sum times the midpoint of the weights' range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphrun.kernels.formulas import Formula
from graphrun.kernels.gemm import checked_index, store_tiles
from graphrun.kernels.language import (
    FLOAT,
    INT,
    INT32,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    cpu,
    fma,
    larger,
    loop,
    smaller,
    where,
)
from graphrun.kernels.language.halves import widened
from graphrun.kernels.language.special import INT8, QuantizedSums
from graphrun.kernels.language.values import DType
from graphrun.kernels.subroutines import call_shared
from graphrun.kernels.task import Task
from graphrun.kernels.tiles import (
    MultiplyStrip,
    Tile,
    matrix_rows,
    passes,
    prefetch_ahead,
    row_tiles,
)

# The words that follow a run's values.
RUN_TRAILER = 2
# So many floats are quantized at once, whatever the CPU.
_GROUP = 16


def quantize_runs(task: Task, length: Value, *, bits: int) -> None:
    """Quantize activations to int8, with a scale for each run of `length`.

    Matrices: the runs, and the floats. Each of the task's columns is one run.
    """
    runs, x = task.matrices
    # In the order in which masks take the values out of a word of weights.
    order = sorted(range(_GROUP), key=lambda at: (at * bits // 32, at * bits % 8))
    with loop(*task.rows) as row, loop(*task.columns) as run:
        source = x.row(row) + run * length
        target = runs.row(row) + run * (length // 4 + RUN_TRAILER)
        # Compared as integers, so that a NaN is the largest and reaches the result.
        sizes, total = (Variable(constant(0, INT32, _GROUP)) for _ in range(2))
        with loop(0, length, _GROUP) as at:
            sizes.set(larger(sizes, abs((source + at).read(_GROUP)).bits_as(INT32)))
        scale = sizes.fold(larger).bits_as(FLOAT) / 127
        inverse = 1 / larger(scale, 1e-37)
        with loop(0, length, _GROUP) as at:
            quantized = ((source + at).read(_GROUP) * inverse).apply("rint").to(INT32)
            total += quantized
            (target + at // 4).write(quantized.to(INT8).pick(order))
        trailer = (target + length // 4).to(FLOAT)
        trailer[0], trailer[1] = scale, (total.fold(Value.__add__) << bits - 1).to(FLOAT)


class _QuantizedPanels(NamedTuple):
    """Pointers to packed weights, their scales and their zero points.

    `depth` and `block` count words. With no `zeros`, the zero point is the midpoint of the range.
    With `half`, the scales are the bits of that dtype.
    """

    bits: int
    half: DType | None
    words: Pointer
    depth: Value
    block: Value
    scales: Pointer
    zeros: Pointer | None = None

    @property
    def blocks(self) -> Value:
        return (self.depth + self.block - 1) // self.block

    @property
    def middle(self) -> float:
        return 2.0 ** (self.bits - 1)

    def scale(self, stored: Value) -> Value:
        return stored if self.half is None else widened(stored, self.half)

    def from_column(self, first: Number, lane: Number = 0) -> "_QuantizedPanels":
        """Advance to column `first + lane`, where `first` is the first of a panel."""
        skip = first * self.blocks + lane
        return self._replace(
            words=self.words + (first * self.depth + lane),
            scales=self.scales + skip,
            zeros=self.zeros and self.zeros + skip,
        )

    @property
    def arguments(self) -> list[Value | Pointer]:
        """Return the fields that are known only at run time, for a subroutine."""
        return [part for part in self[2:] if part is not None]


def block_matmul(
    task: Task,
    depth: Value,
    run: Value,
    block: Value,
    scales: Pointer,
    zeros: Pointer | None = None,
    *,
    bits: int,
    half: DType | None,
    tile: Tile,
    formula: Formula,
) -> None:
    """Multiply by quantized weights. Each `run` words are summed, and then scaled.

    The matrices are those of `gemm.matmul`.
    """
    *_, left, panels = task.matrices
    rows = matrix_rows(left.row(task.rows.start), left.row_stride, task.rows.size)
    weights = _QuantizedPanels(bits, half, panels.pointer, depth, block, scales, zeros)

    def for_panel(column: Value) -> MultiplyStrip:
        panel = weights.from_column(column).arguments

        def multiply(totals: Pointer, first: Value, height: Value) -> None:
            given = totals, height, rows(first, height).table, run, *panel
            call_shared(_strip, *given, bits=bits, half=half, tile=tile, word=left.pointer.dtype)

        return multiply

    store_tiles(task, tile, 2, FLOAT, for_panel, formula)


def block_matvec(
    task: Task,
    depth: Value,
    run: Value,
    block: Value,
    scales: Pointer,
    zeros: Pointer | None = None,
    *,
    bits: int,
    half: DType | None,
    width: int,
    tile: Tile,
    formula: Formula,
) -> None:
    """Compute `block_matmul` for one row. Its tile may span several panels of `width`."""
    *_, left, panels = task.matrices
    weights = _QuantizedPanels(bits, half, panels.pointer, depth, block, scales, zeros)

    def for_tile(column: Value) -> MultiplyStrip:
        panel = weights.from_column(column).arguments
        given = left.row(task.rows.start), run, task.columns.stop - column, *panel
        options = {"bits": bits, "half": half, "width": width, "count": tile.columns // width}
        return lambda totals, *_: call_shared(_row_of_panels, totals, *given, **options)

    store_tiles(task, tile, 1, FLOAT, for_tile, formula)


def _row_of_panels(
    totals: Pointer,
    left: Pointer,
    run: Value,
    columns: Value,
    *weights: Any,
    bits: int,
    half: DType | None,
    width: int,
    count: int,
) -> None:
    """Multiply one row by `count` panels. Past the last column, it reads the last panel again."""
    last = (columns - 1) // width * width
    firsts = [smaller(at * width, last) for at in range(count)]
    panels = _QuantizedPanels(bits, half, *weights)
    _PanelMultiplier(panels, width, width, run, firsts).multiply([left], totals)


def _strip(
    totals: Pointer,
    height: Value,
    table: Pointer,
    run: Value,
    *weights: Any,
    bits: int,
    half: DType | None,
    tile: Tile,
    word: DType,
) -> None:
    """Multiply `height` rows, whose addresses are in `table`, by one panel."""
    panels = _QuantizedPanels(bits, half, *weights)
    for first, rows in row_tiles(tile, height):
        lefts = [Pointer.at(table[first + row], word) for row in range(rows)]
        with passes(tile) as column:
            part = _PanelMultiplier(panels.from_column(0, column), tile.columns, tile.held, run)
            part.multiply(lefts, totals + (first * tile.columns + column))


@dataclass(frozen=True)
class _PanelMultiplier:
    """Multiplies rows by the panels that start at the columns `firsts`.

    Its methods give a vector for each row, and for each part of the `held` columns of each panel.
    """

    weights: _QuantizedPanels
    width: int
    held: int
    run: Value
    firsts: Sequence[Number] = (0,)

    @property
    def _vectors(self) -> int:
        return len(self.firsts) * self.held // cpu().lanes

    def multiply(self, rows: list[Pointer], totals: Pointer) -> None:
        weights, in_bytes = self.weights, rows[0].dtype != FLOAT
        columns = range(0, self._vectors * cpu().lanes, cpu().lanes)
        places = [Span(row * self.width + column) for row in range(len(rows)) for column in columns]
        for place in places:
            totals[place] = 0
        done = Variable(0)
        with loop(weights.blocks) as block:
            end = smaller((block + 1) * weights.block, weights.depth)
            with loop(block * weights.block, end, self.run) as start:
                lefts, words = [row + done for row in rows], weights.words + start * self.width
                count = smaller(self.run, end - start)
                sums = (self._with_bytes if in_bytes else self._with_floats)(
                    lefts, words, count, block
                )
                stored = self._row(weights.scales, block, weights.blocks)
                scales = [*map(weights.scale, stored)] * len(rows)
                for place, total, scale in zip(places, sums, scales, strict=True):
                    totals[place] = fma(total, scale, totals[place])
                values = count * (32 // weights.bits)
                done += values // 4 + RUN_TRAILER if in_bytes else values

    def _row(self, panels: Pointer, row: Value, rows: Value) -> list[Value]:
        starts = [panels + first * rows + row * self.width for first in self.firsts]
        if len(starts) == 1:  # With several, asking would only hinder the CPU's own fetching.
            prefetch_ahead(starts[0], self.held)
        return [x[Span(column)] for x in starts for column in range(0, self.held, cpu().lanes)]

    def _zeros(self, block: Value) -> list[Value]:
        if self.weights.zeros is None:
            return [constant(self.weights.middle)] * self._vectors
        return [x.to(FLOAT) for x in self._row(self.weights.zeros, block, self.weights.blocks)]

    def _with_floats(
        self, lefts: list[Pointer], words: Pointer, count: Value, block: Value
    ) -> list[Value]:
        bits, zeros = self.weights.bits, self._zeros(block)
        sums = [[Variable(constant(0)) for _ in zeros] for _ in lefts]
        with loop(count) as at:
            row = self._row(words, at, self.weights.depth)
            for place in range(32 // bits):
                quantized = [(word >> place * bits & (1 << bits) - 1).to(FLOAT) for word in row]
                centred = [value - zero for value, zero in zip(quantized, zeros, strict=True)]
                for left, totals in zip(lefts, sums, strict=True):
                    a = (left + at * (32 // bits))[place]
                    for total, b in zip(totals, centred, strict=True):
                        total.set(fma(a, b, total))
        return [total.get() for totals in sums for total in totals]

    def _with_bytes(
        self, lefts: list[Pointer], words: Pointer, count: Value, block: Value
    ) -> list[Value]:
        bits, lanes = self.weights.bits, cpu().lanes
        mask = -1 if bits == 8 else 0x01010101 * ((1 << bits) - 1)
        sums = [[QuantizedSums(bits) for _ in range(self._vectors)] for _ in lefts]
        with loop(count) as at:
            row = self._row(words, at, self.weights.depth)
            for place in range(8 // bits):
                quantized = [word >> place * bits & mask for word in row]
                for left, totals in zip(lefts, sums, strict=True):
                    a = (left + at * (8 // bits))[place].spread(lanes)
                    for total, b in zip(totals, quantized, strict=True):
                        total.add(b, a)
        shares = [zero * (-1 / self.weights.middle) for zero in self._zeros(block)]
        trailers = [(left + count * (8 // bits)).to(FLOAT) for left in lefts]
        return [
            fma(share, trailer[1], total.get().to(FLOAT)) * trailer[0]
            for trailer, totals in zip(trailers, sums, strict=True)
            for share, total in zip(shares, totals, strict=True)
        ]


def gather_dequantized(
    task: Task,
    indices: Pointer,
    size: Value,
    words: Pointer,
    depth: Value,
    block: Value,
    scales: Pointer,
    zeros: Pointer | None = None,
    *,
    bits: int,
    half: DType | None,
    width: int,
    checks_indices: bool,
) -> None:
    """Dequantize the weights' columns at `indices`, as rows.

    An index out of range gives zeros, or with `checks_indices` an error.
    """
    (out,), per_word = task.matrices, 32 // bits
    with loop(*task.rows) as row:
        given = checked_index(task, indices[row], size) if checks_indices else indices[row].to(INT)
        is_valid = (given >= -size) & (given < size)
        index = where(is_valid, where(given < 0, given + size, given), 0)
        weights = _QuantizedPanels(bits, half, words, depth, block, scales, zeros)
        column = weights.from_column(index - index % width, index % width)
        with loop(weights.blocks) as at:
            zero = column.zeros[at * width].to(FLOAT) if column.zeros else weights.middle
            scale, start = weights.scale(column.scales[at * width]), at * block * per_word
            with loop(start, smaller(start + block * per_word, task.columns.stop)) as k:
                word = column.words[k // per_word * width]
                value = word >> (k % per_word * bits).to(INT32) & (1 << bits) - 1
                out.row(row)[k] = where(is_valid, (value.to(FLOAT) - zero) * scale, 0)
