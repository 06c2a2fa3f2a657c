"""Decides when a convolution is faster by Winograd's method, and launches it."""

import math

from graphrun.compiler.lowering.arrays import Array, ArraySpec, derived
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.guards import is_fixed, speculate
from graphrun.compiler.lowering.images import as_rows, filler_row, sliding
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, target
from graphrun.compiler.lowering.products import (
    Panels,
    even_parts,
    filter_panels,
    only_start,
    part_size,
)
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import ceil_div, maximum, minimum, round_up
from graphrun.kernels.opcodes import Register
from graphrun.kernels.tiles import MAX_TILE_ROWS
from graphrun.kernels.windows import table_bytes
from graphrun.kernels.winograd import plane_size, winograd_conv, winograd_weights
from graphrun.ops.windows import SlidingWindow

# Rough costs in cycles: transforming one vector of a patch, and fetching one weight from memory.
_TRANSFORM, _FETCH = 3.0, 0.8


def best_side(batch: int, window: SlidingWindow, weights: Array) -> int | None:
    """The side of a patch's output, or None if the direct way is best."""
    outputs, inputs = weights.shape[:2]
    is_plain = window.kernel == (3, 3) and window.strides == window.dilations == (1, 1)
    if not is_plain or not weights.is_constant or min(inputs, outputs) < 16:
        return None
    # A patch's rounding errors leak into its neighbours' windows, where a result may have to be 0.
    if target().exact or builder().is_sensitive:
        return None
    if weights.dtype.kind != "i" and weights.fact(recipes.has_integer_channel):
        return None
    lanes = target().cpu.lanes
    batch, *output = _representative(batch, *window.output)

    def cycles(rows: int, positions: int, transformed: int) -> float:
        products = positions * inputs * outputs * max(rows / (2 * lanes), _FETCH)
        return products + rows * positions * transformed / lanes * _TRANSFORM

    costs: dict[int | None, float] = {None: cycles(batch * math.prod(output), 9, 0)}
    for side in (2, 4):
        patches = batch * math.prod(-(-size // side) for size in output)
        costs[side] = 1.2 * cycles(patches, (side + 2) ** 2, inputs + outputs)
    return min(costs, key=costs.__getitem__)


def _representative(*sizes: int) -> tuple[int, ...]:
    """Sizes for the cost model. Those that vary fall into a few classes by their product."""
    if is_fixed(*sizes):
        return sizes
    pixels = math.prod(sizes)
    side = 6 if speculate(lambda: pixels < 100) else 14 if speculate(lambda: pixels < 400) else 48
    return 1, side, side


def convolve_by_patches(
    image: Array, window: SlidingWindow, weights: Array, side: int, out: Array, epilogue: Epilogue
) -> None:
    (outputs, inputs), positions = weights.shape[:2], (side + 2) ** 2
    filters, part = filter_panels(weights, 1), part_size(inputs, 9)
    tile, transformed = filters.tile, _transformed(filters, inputs, part, side)
    counts = tuple(ceil_div(size, side) for size in window.output)
    patches = image.shape[0] * math.prod(counts)
    grid = SlidingWindow(
        window.input, (side + 2,) * 2, (side,) * 2, (1, 1), window.before, window.after, counts
    )
    rows, columns = _block(patches, inputs, outputs, positions, tile.rows, tile.columns)
    floats = plane_size(rows, inputs + -inputs % 16) + plane_size(rows + MAX_TILE_ROWS, columns)

    def compute(stored: list[Array]) -> None:
        launch(
            winograd_conv,
            [*stored, only_start(image, 4, ()), transformed],
            filters.array,
            inputs,
            part,
            window.output,
            *sliding(image, grid, filler_row(inputs)),
            size=(patches, outputs),
            block=(rows, columns),
            cycles=patches * positions * inputs * outputs // (2 * target().cpu.lanes),
            scratch=table_bytes(rows, positions) + 4 * positions * floats,
            side=side,
            tile=tile,
            formula=epilogue.formula,
        )

    as_rows(out, epilogue, compute)


def _transformed(filters: Panels, inputs: int, part: int, side: int) -> Array:
    """The transformed weights, as a launch's matrix. The first run that needs them makes them."""
    _, count, _, width = filters.array.shape
    shape, flags = (count, (side + 2) ** 2 * inputs, width), round_up(2 * count, 16)
    like = ArraySpec(FLOAT, (flags + math.prod(shape),))
    # In a tuple, the recipe is only a name, and is not evaluated.
    origin = filters.array.buffer.recipe, side
    memory = derived(recipes.zeroed, 4 * like.shape[0], origin, like=like)
    transformed = Panels(memory[flags:].reshape(shape), filters.tile).stack(())
    launch(
        winograd_weights,
        [transformed, filters.stack((1,))[0]],
        memory,
        Register.SYSTEM,
        inputs,
        part,
        size=(1, count * width),
        block=(1, width),
        cycles=memory.size // 16,
        side=side,
        tile=filters.tile,
    )
    return transformed


def _block(
    patches: int, inputs: int, outputs: int, positions: int, tile_rows: int, tile_columns: int
) -> tuple[int, int]:
    """A task's patches and columns. Each task reads all weights, so large ones get large tasks."""
    threads = builder().threads
    weights_fit = 4 * positions * inputs * outputs <= 1 << 20
    rows = even_parts(patches, 2 * tile_rows if weights_fit else 54, tile_rows)
    blocks = ceil_div(patches, rows)
    # With few blocks, the threads also share out the columns, unless the blocks come out even.
    is_uneven = minimum(blocks % threads, maximum(0, 4 * threads - blocks), 1)
    return rows, even_parts(outputs, outputs // maximum(is_uneven * threads, 1), tile_columns)
