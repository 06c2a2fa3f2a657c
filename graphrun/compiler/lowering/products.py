"""What matrix products and convolutions share: packing the right matrix, and cutting blocks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, ArraySpec, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed, speculate, typical
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, target
from graphrun.compiler.lowering.strides import Ints, reshaped_strides
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import SMALL
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import ceil_div, maximum, minimum, round_up, surely_equal
from graphrun.kernels import gemm
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import INT32
from graphrun.kernels.language.halves import fast_half_dtypes
from graphrun.kernels.opcodes import WORTH_SHARING
from graphrun.kernels.tiles import AddProducts, Tile, add_float_products, best_tile
from graphrun.ops.common import joint_shape

# Sums of more terms than this are added up in parts.
_DEEP = 1024
# A tap of no more steps than this would spend much of its time on its loop.
_SHORT_TAP = 9
_LEAST_PART, _MOST_PARTS = 64, 32
# What a block of the left matrix, or all of the right one, may take of the second-level cache.
_CACHE_BYTES = 256 << 10
# With fewer weights than this, a convolution saves too little memory by keeping them narrow.
WORTH_NARROWING = 1 << 14


class Panels(NamedTuple):
    """A stack of matrices of `depth` rows, packed as [..., panel, depth, tile.columns].

    A row takes so many `steps` of multiplying, each with one word of the left matrix.
    """

    array: Array
    tile: Tile
    steps: int = 1

    @property
    def depth(self) -> int:
        return self.array.shape[-2]

    def stack(self, outer: Ints) -> Array:
        """The panels as a matrix argument of a launch, broadcast to `outer`.

        Its `row(column)` is the start of the panel that begins with that column.
        """
        starts = only_start(self.array, 3, outer)
        whole_depth = self.array.strides[-3] // self.array.shape[-1]
        return starts.view(starts.shape, (*starts.strides[:-2], whole_depth, 1))

    def rows(self, part: slice) -> "Panels":
        """A view of some of each panel's rows."""
        return self._replace(array=self.array[..., part, :])


def only_start(array: Array, own_axes: int, outer: Ints) -> Array:
    """A matrix argument that gives only start addresses. The kernel indexes the last axes."""
    starts = array.view(array.shape[:-own_axes], array.strides[:-own_axes]).broadcast_to(outer)
    return array.view((*outer, 2, 2), (*starts.strides, 2, 1))


def packing_cpu() -> Cpu:
    """The CPU that decides how weights are stored."""
    return target().packed_for or target().cpu


def tile_for_weights(
    columns: int | None = None, add_products: AddProducts = add_float_products
) -> Tile:
    """The best tile for a matrix of weights. See `best_tile`."""
    return best_tile(target().cpu, columns, target().packed_for, add_products)


def panels_of(matrices: Array, tile: Tile | None = None, *, may_narrow: bool = False) -> Panels:
    """Pack a stack of matrices into panels. They hold floats, or words of a few integers.

    A weight is packed once, and anything else in each run. With `may_narrow`, a float32 weight is
    packed in 16 bits if that loses nothing, as when the model was trained in those.
    """
    *outer, depth, columns = matrices.shape
    tile = tile or (tile_for_weights(columns) if matrices.is_constant else best_tile(target().cpu))
    width = tile.columns
    shape = (*outer, ceil_div(columns, width), depth, width)
    if matrices.is_constant:
        like = ArraySpec(narrowest(matrices) if may_narrow else matrices.dtype, shape)
        return _as_panels(derived(recipes.packed, matrices, width, like.dtype, like=like), tile)
    panels = Panels(empty(shape, matrices.dtype), tile)
    launch(
        gemm.pack_panels,
        [panels.stack(tuple(outer)), matrices],
        depth,
        size=(depth, columns),
        block=(256, width * maximum(1, 256 // maximum(depth, 1)) * 2),
        cycles=matrices.size * (2 if surely_equal(matrices.strides[-1], 1) else 5) // 5,
        width=width,
    )
    return panels


def filter_panels(weights: Array, groups: int, channels: slice = slice(None)) -> Panels:
    """Pack Conv's weights as a matrix for each group, with a row for each tap and input channel.

    `channels` are all, or with one group they may be one of the parts of `all_but_last_part`.
    """
    (maps, inputs), taps = weights.shape[:2], math.prod(weights.shape[2:])
    by_group = weights.reshape(groups, maps // groups, inputs, taps)
    if not weights.is_constant:
        matrices = by_group[:, :, channels].transpose(0, 3, 2, 1)
        return panels_of(matrices.reshape(groups, -1, maps // groups))
    tile, part = (
        tile_for_weights(maps // groups),
        part_size(inputs, taps) if groups == 1 else inputs,
    )
    shape = groups, ceil_div(maps // groups, tile.columns), inputs * taps, tile.columns
    like = ArraySpec(narrowest(weights) if weights.size > WORTH_NARROWING else weights.dtype, shape)
    packed = derived(recipes.packed_filters, by_group, part, tile.columns, like.dtype, like=like)
    start, stop, _ = channels.indices(inputs)
    return _as_panels(packed, tile).rows(slice(start * taps, stop * taps))


def _as_panels(packed: Array, tile: Tile) -> Panels:
    is_narrow = packed.dtype.itemsize < 4
    return Panels(packed.bits, tile._replace(narrow=packed.dtype) if is_narrow else tile)


def narrowest(weights: Array) -> DType:
    """The dtype in which to keep a constant, with no bit lost."""
    if weights.dtype != FLOAT or weights.size <= SMALL:
        return weights.dtype
    exact = (x for x in fast_half_dtypes(packing_cpu()) if weights.fact(recipes.is_exact_in, x))
    return next(exact, FLOAT)


def product(
    a: Array,
    panels: Panels,
    columns: int,
    shape: Ints,
    epilogue: Epilogue,
    *arguments: Any,
    kernel: Callable[..., None] = gemm.matmul,
    **options: Any,
) -> Array:
    """`a` times a packed stack of matrices, as a result of `shape`."""
    a = (a if a.ndim > 1 else a[None]).with_dense_rows()
    right_outer = panels.array.shape[:-3]
    outer = joint_shape(a.shape[:-2], right_outer)
    out = empty(shape, epilogue.dtype)
    stack = (*outer, a.shape[-2], columns)
    stored = [out.reshape(stack), *epilogue.viewed(shape, lambda x: x.reshape(stack)).inputs]
    matrices = [*stored, a.broadcast_to((*outer, *a.shape[-2:]))]
    # One matrix on the right serves the whole stack best if the stack is one tall matrix.
    if outer and surely_equal(math.prod(right_outer), 1):
        tall = [(*(1,) * len(outer), math.prod(x.shape[:-1]), x.shape[-1]) for x in matrices]
        pairs = list(zip(matrices, tall, strict=True))
        if all(reshaped_strides(x.shape, x.strides, dims) for x, dims in pairs):
            matrices = [x.reshape(dims) for x, dims in pairs]
    *stored, left = matrices
    multiply(kernel, stored, left, panels, epilogue.formula, *arguments, **options)
    return out


def all_but_last_part(
    depth: int, taps: int, epilogue: Epilogue, compute: Callable[[slice, Epilogue], Array]
) -> tuple[slice, Epilogue]:
    """Split a product along its depth if its panels would overflow the cache.

    Gives the last part, and the epilogue that adds the others to it.
    """
    if not is_fixed(depth, taps) or (step := part_size(depth, taps)) >= depth:
        return slice(None), epilogue
    *starts, last = range(0, depth, step)
    adding = Epilogue(FLOAT)
    for start in starts:
        adding = Epilogue(FLOAT, operator.add, (compute(slice(start, start + step), adding),))
    return slice(last, None), epilogue.after(operator.add, *adding.inputs)


def part_size(depth: int, taps: int) -> int:
    """How much of the depth one launch takes. It ignores the rows, as it orders packed filters."""
    if depth * taps <= _DEEP * 3 // 2:
        return depth
    return even_parts(depth, max(_DEEP // taps, _LEAST_PART, depth // _MOST_PARTS), 16)


def multiply(
    kernel: Callable[..., None],
    stored: Sequence[Array],
    left: Array,
    panels: Panels,
    formula: Formula,
    *arguments: Any,
    taps: int = 1,
    scratch: Callable[[int], int] = lambda rows: 0,
    **options: Any,
) -> None:
    """Launch a kernel like `gemm.matmul`. `stored` are the output and the formula's inputs."""
    *outer, rows, columns = stored[0].shape
    is_deep = panels.array.dtype != INT32 and not speculate(lambda: panels.depth <= _DEEP)
    tile, each = panels.tile._replace(is_deep=is_deep), panels.depth // taps
    if taps > 1 and not is_deep and is_fixed(each) and each <= _SHORT_TAP:
        tile = tile._replace(short_depth=each)
    # Below a few rows, the time goes into reading the panels.
    width, stacks = round_up(columns, tile.columns), math.prod(outer)
    depth = panels.depth * panels.steps
    # Each tap and each of the formula's inputs costs about as much as a few more steps.
    steps = depth + 2 * taps + 4 + 2 * len(stored)
    cycles = stacks * maximum(rows, 6) * width * steps // (2 * target().cpu.lanes)
    block = _block(rows, width, depth, tile, stacks, tasks_wanted(cycles))
    matrices = [*stored, left, panels.stack(tuple(outer))]
    launch(
        kernel,
        matrices,
        each,
        *arguments,
        block=block,
        cycles=cycles,
        scratch=scratch(block[0]) + (0 if tile.narrow is None else 4 * depth * tile.columns),
        tile=tile,
        formula=formula,
        **options,
    )


def tasks_wanted(cycles: int) -> int:
    """How many tasks to launch: enough to balance the threads, but none that is all overhead."""
    threads = builder().threads
    most = minimum(12 * threads, 24 * (threads - 1))  # One thread wants one task.
    return maximum(1, minimum(most, 2 * cycles // WORTH_SHARING))


def _block(
    rows: int, width: int, depth: int, tile: Tile, stacks: int, tasks: int
) -> tuple[int, int]:
    """A task's rows and columns. The rows stay in the cache while the panels stream past."""
    if typical(4 * depth * width) <= _CACHE_BYTES:
        # The panels stay too, so the output can go in order.
        most = minimum(
            max(48, 4096 // max(typical(width), 16)), maximum(12, rows * stacks // tasks)
        )
    else:
        most = minimum(264, maximum(72, _CACHE_BYTES // (4 * maximum(depth, 1))))
    height = even_parts(rows, most, tile.rows)
    return height, even_parts(width, width * ceil_div(rows, height) * stacks // tasks, tile.columns)


def even_parts(size: int, most: int, unit: int) -> int:
    """The size of about equal parts of about `most`, in whole units."""
    units = maximum(1, ceil_div(size, unit))
    parts = maximum(1, ceil_div(units, maximum(1, (most + unit // 2) // unit)))
    return maximum(1, ceil_div(units, parts)) * unit
