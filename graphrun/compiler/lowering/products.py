"""What matrix products and convolutions share: packing the right matrix, and cutting blocks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, ArraySpec, derived, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, target
from graphrun.compiler.lowering.strides import Ints, reshaped_strides
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import SMALL
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import ceil_div, maximum, minimum, round_up, surely_equal
from graphrun.kernels import gemm
from graphrun.kernels.formulas import Formula
from graphrun.kernels.language import INT32
from graphrun.kernels.language.halves import HALVES, fast_half_dtypes
from graphrun.kernels.opcodes import WORTH_SHARING
from graphrun.kernels.tiles import Tile, best_tile
from graphrun.ops.common import joint_shape

# Sums of more terms than this are added up in parts.
_DEEP = 1024
_LEAST_PART, _MOST_PARTS = 64, 32
# What a block of the left matrix, or all of the right one, may take of the second-level cache.
_CACHE_BYTES = 256 << 10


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
        """The panels as a matrix argument of a launch, broadcast to `outer`."""
        return only_start(self.array, 3, outer)


def only_start(array: Array, own_axes: int, outer: Ints) -> Array:
    """A matrix argument that gives only start addresses. The kernel indexes the last axes."""
    starts = array.view(array.shape[:-own_axes], array.strides[:-own_axes]).broadcast_to(outer)
    return array.view((*outer, 2, 2), (*starts.strides, 2, 1))


def panels_of(matrices: Array, tile: Tile | None = None, *, may_narrow: bool = False) -> Panels:
    """Pack a stack of matrices into panels. They hold floats, or words of a few integers.

    A weight is packed once, and anything else in each run. With `may_narrow`, a float32 weight is
    packed in 16 bits if that loses nothing, as when the model was trained in those.
    """
    *outer, depth, columns = matrices.shape
    tile = tile or best_tile(target().cpu, columns if matrices.is_constant else None)
    width = tile.columns
    shape = (*outer, ceil_div(columns, width), depth, width)
    if matrices.is_constant:
        like = ArraySpec(narrowest(matrices) if may_narrow else matrices.dtype, shape)
        packed = derived(recipes.packed, matrices, width, like.dtype, like=like)
        return Panels(packed.bits, tile._replace(half=like.dtype) if like.dtype in HALVES else tile)
    panels = Panels(empty(shape), tile)
    launch(
        gemm.pack_panels,
        [panels.stack(tuple(outer)), matrices],
        depth,
        size=(depth, columns),
        block=(256, width * maximum(1, 256 // depth) * 2),
        cycles=matrices.size * (2 if surely_equal(matrices.strides[-1], 1) else 5) // 5,
        width=width,
    )
    return panels


def narrowest(weights: Array) -> DType:
    """The dtype in which to keep a constant, with no bit lost."""
    if weights.dtype != FLOAT or weights.size <= SMALL:
        return weights.dtype
    exact = (x for x in fast_half_dtypes(target().cpu) if weights.fact(recipes.is_exact_in, x))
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

    Gives the last part, and the epilogue that adds the others to it. The parts do not depend on
    the rows, since all of a program's blocks share the packed weights.
    """
    if not is_fixed(depth, taps) or depth * taps <= _DEEP * 3 // 2:
        return slice(None), epilogue
    step = even_parts(depth, max(_DEEP // taps, _LEAST_PART, depth // _MOST_PARTS), 16)
    *starts, last = range(0, depth, step)
    adding = Epilogue(FLOAT)
    for start in starts:
        adding = Epilogue(FLOAT, operator.add, (compute(slice(start, start + step), adding),))
    return slice(last, None), epilogue.after(operator.add, *adding.inputs) if last else epilogue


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
    is_deep = panels.depth > _DEEP and panels.array.dtype != INT32
    tile = panels.tile._replace(is_deep=is_deep)
    # Below a few rows, the time goes into reading the panels.
    width, stacks = round_up(columns, tile.columns), math.prod(outer)
    depth = panels.depth * panels.steps
    cycles = stacks * maximum(rows, 6) * width * (depth + 8) // (2 * target().cpu.lanes)
    block = _block(rows, width, depth, tile, stacks, tasks_wanted(cycles))
    matrices = [*stored, left, panels.stack(tuple(outer))]
    launch(
        kernel,
        matrices,
        panels.depth // taps,
        *arguments,
        block=block,
        cycles=cycles,
        scratch=scratch(block[0]) if tile.half is None else 4 * depth * tile.columns,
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
        most = minimum(48, maximum(12, rows * stacks // tasks))
    else:
        most = minimum(264, maximum(72, _CACHE_BYTES // (4 * depth)))
    height = even_parts(rows, most, tile.rows)
    return height, even_parts(width, width * ceil_div(rows, height) * stacks // tasks, tile.columns)


def even_parts(size: int, most: int, unit: int) -> int:
    """The size of about equal parts of about `most`, in whole units."""
    units = maximum(1, ceil_div(size, unit))
    parts = maximum(1, ceil_div(units, maximum(1, (most + unit // 2) // unit)))
    return maximum(1, ceil_div(units, parts)) * unit
