"""What matrix products and convolutions share: packing the right matrix, and cutting blocks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.arrays import FLOAT, Array, constant, empty
from graphrun.compiler.recorder import WORTH_SHARING, launch, target
from graphrun.compiler.strides import Ints
from graphrun.formats.storage.mapping import release
from graphrun.ir import Tensor
from graphrun.kernels import gemm
from graphrun.kernels.formulas import Formula
from graphrun.kernels.tiles import Tile, best_tile
from graphrun.limits import reserve

# Sums of more terms than this are added up in parts.
_DEEP = 1024
# What a block of the left matrix, or all of the right one, may take of the second-level cache.
_CACHE_BYTES = 256 << 10
_PACKED_AT_ONCE = 1 << 20


class Panels(NamedTuple):
    """A stack of matrices of `depth` rows, packed as [..., panel, depth, tile.columns]."""

    array: Array
    tile: Tile

    @property
    def depth(self) -> int:
        return self.array.shape[-2]

    def stack(self, outer: Ints) -> Array:
        """As a launch's matrix."""
        return only_start(self.array, 3, outer)


def only_start(array: Array, own_axes: int, outer: Ints) -> Array:
    """A launch's matrix, for an array whose last axes the kernel finds its own way through."""
    starts = array.view(array.shape[:-own_axes], array.strides[:-own_axes]).broadcast_to(outer)
    return array.view((*outer, 2, 2), (*starts.strides, 2, 1))


def panels_of(
    right: Array,
    purpose: Hashable = None,
    arrange: Callable[[Any], Any] = lambda matrix: matrix,
    tile: Tile | None = None,
) -> Panels:
    """`arrange(right)`, a stack of matrices, as panels. A weight is packed once, for its `purpose`.

    `arrange` is given a NumPy array or a planning-time one.
    """
    if right.can_keep((purpose, tile)):
        return right.derive((purpose, tile), lambda weight: packed(arrange(weight), tile))
    matrices = arrange(right)
    *outer, depth, columns = matrices.shape
    tile = tile or best_tile(target().cpu)
    width = tile.columns
    panels = Panels(empty((*outer, -(-columns // width), depth, width)), tile)
    launch(
        gemm.pack_panels,
        [panels.stack(tuple(outer)), matrices],
        depth,
        size=(depth, columns),
        block=(256, width * max(1, 256 // depth) * 2),
        cycles=matrices.size * (0.4 if matrices.strides[-1] == 1 else 1),
        width=width,
    )
    return panels


def packed(matrices: Tensor, tile: Tile | None = None) -> Panels:
    """Pack a constant of floats, or of words that each hold a few integers."""
    *outer, depth, columns = matrices.shape
    tile = tile or best_tile(target().cpu, columns)
    width = tile.columns
    shape = (*outer, -(-columns // width), depth, width)
    reserve(shape, 4)
    panels = target().slabs.take(4 * int(np.prod(shape))).view(matrices.dtype).reshape(shape)
    whole = columns // width
    source = matrices[..., : whole * width].reshape(*outer, depth, whole, width).swapaxes(-2, -3)
    # In pieces, in the order of the source, so that a mapped weight is never in memory twice.
    axis = -3 if abs(source.strides[-3]) > abs(source.strides[-2]) else -2
    source, filled = (np.moveaxis(a, axis, 0) for a in (source, panels[..., :whole, :, :]))
    step = max(1, len(source) * _PACKED_AT_ONCE // max(1, source.size))
    for start in range(0, len(source), step):
        filled[start : start + step] = source[start : start + step]
        release(source[start : start + step])
    panels[..., whole:, :, :] = 0
    panels[..., whole:, :, : columns % width] = matrices[..., None, :, whole * width :]
    return Panels(constant(panels, is_weight=True), tile)


def multiply(
    kernel: Callable[..., None],
    stored: Sequence[Array],
    left: Array,
    panels: Panels,
    formula: Formula,
    *arguments: Any,
    taps: int = 1,
    scratch: Callable[[int], int] = lambda rows: 0,
) -> None:
    """Launch `gemm.matmul` or `gemm.conv`. `stored` are the output and the formula's inputs."""
    *outer, rows, columns = stored[0].shape
    is_deep = panels.depth > _DEEP and panels.array.dtype == FLOAT
    tile = panels.tile._replace(is_deep=is_deep)
    # Below a few rows, the time goes into reading the panels.
    width = columns + -columns % tile.columns
    stacks = stored[0].size // (rows * columns)
    cycles = stacks * max(rows, 6) * width * (panels.depth + 8) / (2 * target().cpu.lanes)
    block = _block(rows, width, panels.depth, tile, tasks_wanted(cycles) / stacks)
    matrices = [*stored, left, panels.stack(tuple(outer))]
    launch(
        kernel,
        matrices,
        panels.depth // taps,
        *arguments,
        block=block,
        cycles=cycles,
        scratch=scratch(block[0]),
        tile=tile,
        formula=formula,
    )


def tasks_wanted(cycles: float) -> float:
    """Enough that threads finish together, but no task so small that it is all overhead."""
    threads = target().threads
    return 1 if threads == 1 else max(1, min(12 * threads, 2 * cycles / WORTH_SHARING))


def _block(rows: int, width: int, depth: int, tile: Tile, tasks: float) -> tuple[int, int]:
    """A block's rows stay in the cache while the panels stream past them."""
    if 4 * depth * width <= _CACHE_BYTES:
        most = min(48, max(12, rows / tasks))  # The panels stay too, so the output can go in order.
    else:
        most = min(264, max(72, _CACHE_BYTES // (4 * depth)))
    height = even_parts(rows, most, tile.rows)
    return height, even_parts(width, width * -(-rows // height) / tasks, tile.columns)


def even_parts(size: int, most: float, unit: int) -> int:
    """The size of about equal parts of about `most`, in whole units."""
    units = -(-size // unit)
    parts = max(1, -(-units // max(1, round(most / unit))))
    return -(-units // parts) * unit
