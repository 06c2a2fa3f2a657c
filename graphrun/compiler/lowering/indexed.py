"""Launches the gather and the scatter kernel, which serve every op that takes indices."""

import math
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, constant, stacked
from graphrun.compiler.lowering.checks import refuse_any
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import builder, launch, needs
from graphrun.compiler.lowering.strides import Ints, axis_order, merged
from graphrun.ir.sizes import ceil_div, maximum, minimum, surely_equal
from graphrun.kernels import indexing
from graphrun.kernels.language import INT
from graphrun.ops.common import with_size

_ELEMENTS_IN_A_TASK, _WIDE_ROW = 8192, 1024


class Indexed(NamedTuple):
    """The elements of a table that indices name, as an array in which the indices run along `axis`.

    `origin` is the table as seen at index 0, and `indices` has each element's first coordinate.
    Further ones are `step` apart. `sizes` and `strides` are those of the table's indexed axes.
    """

    origin: Array
    indices: Array
    axis: int
    step: int
    sizes: Ints
    strides: Ints

    @classmethod
    def elements(cls, table: Array, indices: Array, axis: int) -> "Indexed":
        """Index one axis, with an index for each element, as GatherElements does."""
        needs(indices.ndim == table.ndim)
        needs(all(at == axis or size <= table.shape[at] for at, size in enumerate(indices.shape)))
        origin = table.view(indices.shape, with_size(table.strides, axis, 0))
        return cls(origin, indices, axis, 0, (table.shape[axis],), (table.strides[axis],))

    @classmethod
    def slices(cls, table: Array, indices: Array, axis: int) -> "Indexed":
        """Index the axes from `axis` on. `indices` has a list of coordinates for each place on the
        axes before, or one list for all."""
        *_, count, depth = indices.shape
        stop = axis + depth
        shape = (*table.shape[:axis], count, *table.shape[stop:])
        origin = table.view(shape, (*table.strides[:axis], 0, *table.strides[stop:]))
        leading = indices.strides[:-1] if indices.ndim > 2 else (0,) * axis + indices.strides[:1]
        spread = indices.view(shape, leading + (0,) * (len(shape) - axis - 1))
        sizes, strides = table.shape[axis:stop], table.strides[axis:stop]
        if any(surely_equal(size, 0) for size in shape):  # No kernel will look at the indices.
            for at, size in enumerate(sizes):
                check_range(indices[..., at], -size, size, size, indexing.OUT_OF_RANGE)
        return cls(origin, spread, axis, indices.strides[-1], sizes, strides)

    @property
    def shape(self) -> Ints:
        return self.origin.shape

    def read_into(self, out: Array) -> Array:
        """Gather the elements into `out`, and return that."""
        matrices, whole_rows, _ = self._matrices(out, self.origin)
        width = maximum(1, minimum(matrices[0].shape[-1], _ELEMENTS_IN_A_TASK))
        launch(
            indexing.gather,
            matrices,
            *self._coordinates,
            block=(_ELEMENTS_IN_A_TASK // width, width),
            cycles=_cycles(matrices[0], whole_rows),
            may_trap=True,
            whole_rows=whole_rows,
        )
        return out

    def write(self, updates: Array, combine: indexing.Combine | None = None) -> None:
        """Scatter `updates` over the elements. One task takes all that may meet in one place, in
        their order, so the result does not depend on threads."""
        matrices, whole_rows, is_down = self._matrices(self.origin, updates, keeps_bits=not combine)
        rows, columns = matrices[0].shape[-2:]
        common: Any = {
            "cycles": _cycles(matrices[0], whole_rows),
            "may_trap": True,
            "combine": combine,
        }
        if not whole_rows:
            height = rows if is_down else _ELEMENTS_IN_A_TASK // maximum(1, columns)
            block = maximum(1, height), _WIDE_ROW if is_down else maximum(1, columns)
            launch(indexing.scatter, matrices, *self._coordinates, block=block, **common)
            return
        # Threads that shared short rows by their columns would write to the same cache lines.
        shares = ceil_div(builder().threads, maximum(1, columns // _WIDE_ROW))
        end = 1 + sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))
        arguments = *self._coordinates, rows, ceil_div(end, shares)
        size, block = (shares, columns), (1, _WIDE_ROW)
        launch(indexing.scatter_rows, matrices, *arguments, size=size, block=block, **common)

    @property
    def _coordinates(self) -> tuple[int, Ints, Ints]:
        return self.step, self.sizes, self.strides

    def _matrices(
        self, target: Array, source: Array, keeps_bits: bool = True
    ) -> tuple[list[Array], bool, bool]:
        """Arrange a kernel's operands so that it writes adjacent elements. Also gives whether one
        index serves a row, and whether `axis` runs down the rows and not along them."""
        if keeps_bits:
            target, source = target.bits, source.bits
        arrays = [target, self.indices, source]
        others = [axis for axis in axis_order(target.strides) if axis != self.axis]
        *outer, last = merged(self.shape, [x.strides for x in arrays], others) or [(1, (0, 0, 0))]
        own = self.shape[self.axis], tuple([x.strides[self.axis] for x in arrays])
        is_down = surely_equal(last[1][0], 1) and typical(last[0]) > 1
        axes = [*outer, own, last] if is_down else [*outer, last, own]
        return stacked(arrays, axes), is_down and surely_equal(last[1][1], 0), is_down


def _cycles(matrices: Array, whole_rows: bool) -> int:
    per_row = matrices.shape[-1] // 2 + 8 if whole_rows else 3 * matrices.shape[-1]
    return per_row * math.prod(matrices.shape[:-1])


def check_range(x: Array, low: int, high: int, length: int, cause: str) -> None:
    """Make the run fail on an integer outside [low, high). `cause` shows it and `length`."""
    refuse_any(indexing.is_outside, cause, x, *(constant(n, INT) for n in (length, low, high)))
