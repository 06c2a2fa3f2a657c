"""When a convolution is faster by Winograd's method, and planning it so."""

import math

import numpy as np

from graphrun.compiler.arrays import Array
from graphrun.compiler.epilogues import Epilogue
from graphrun.compiler.images import as_rows, filler_row, sliding
from graphrun.compiler.products import Panels, even_parts, only_start, packed
from graphrun.compiler.recorder import launch, target
from graphrun.ir import Tensor
from graphrun.kernels.tiles import TALLEST
from graphrun.kernels.windows import table_bytes
from graphrun.kernels.winograd import plane_size, transforms, winograd_conv
from graphrun.ops.windows import Window

# Rough costs in cycles: transforming one vector of a patch, and fetching one weight from memory.
_TRANSFORM, _FETCH = 3.0, 0.8


def best_side(batch: int, window: Window, weights: Array) -> int | None:
    """The side of a patch's output, or None if the direct way is best."""
    outputs, inputs = weights.shape[:2]
    is_plain = window.kernel == (3, 3) and window.strides == window.dilations == (1, 1)
    if target().exact or not is_plain or not weights.buffer.is_weight or min(inputs, outputs) < 16:
        return None
    lanes = target().cpu.lanes

    def cycles(rows: int, positions: int, transformed: int) -> float:
        products = positions * inputs * outputs * max(rows / (2 * lanes), _FETCH)
        return products + rows * positions * transformed / lanes * _TRANSFORM

    costs: dict[int | None, float] = {None: cycles(batch * math.prod(window.output), 9, 0)}
    for side in (2, 4):
        patches = batch * math.prod(-(-size // side) for size in window.output)
        costs[side] = 1.2 * cycles(patches, (side + 2) ** 2, inputs + outputs)
    return min(costs, key=costs.__getitem__)


def convolve_by_patches(
    image: Array, window: Window, weights: Array, side: int, out: Array, epilogue: Epilogue
) -> None:
    panels = weights.derive(("winograd", side), lambda w: _transformed(w, side))
    (outputs, inputs), tile, positions = weights.shape[:2], panels.tile, (side + 2) ** 2
    counts = tuple(-(-size // side) for size in window.output)
    patches = image.shape[0] * math.prod(counts)
    grid = Window(
        window.input, (side + 2,) * 2, (side,) * 2, (1, 1), window.before, window.after, counts
    )
    rows, columns = _block(patches, inputs, outputs, positions, tile.rows, tile.columns)
    floats = plane_size(rows, inputs + -inputs % 16) + plane_size(rows + TALLEST, columns)

    def compute(stored: list[Array]) -> None:
        launch(
            winograd_conv,
            [*stored, only_start(image, 4, ()), panels.stack(())],
            inputs,
            window.output,
            *sliding(image, grid, filler_row(inputs)),
            size=(patches, outputs),
            block=(rows, columns),
            cycles=patches * positions * inputs * outputs / (2 * target().cpu.lanes),
            scratch=table_bytes(rows, positions, 3) + 4 * positions * floats,
            side=side,
            tile=tile,
            formula=epilogue.formula,
        )

    as_rows(out, epilogue, compute)


def _transformed(weights: Tensor, side: int) -> Panels:
    """Packed as one matrix, with a row for each position and input channel."""
    outputs, inputs = weights.shape[:2]
    matrix = np.kron(transforms(side).weights, transforms(side).weights)
    result = np.empty((len(matrix), inputs, outputs), np.float32)
    for channel in range(inputs):  # Small products, for which BLAS starts no threads.
        result[:, channel] = matrix @ weights[:, channel].reshape(outputs, 9).T
    return packed(result.reshape(-1, outputs))


def _block(
    patches: int, inputs: int, outputs: int, positions: int, tile_rows: int, tile_columns: int
) -> tuple[int, int]:
    """Each block of patches reads all the weights, so where they are large, blocks are too."""
    threads = target().threads
    weights_fit = 4 * positions * inputs * outputs <= 1 << 20
    rows = even_parts(patches, 2 * tile_rows if weights_fit else 54, tile_rows)
    blocks = -(-patches // rows)
    shares = 1 if blocks >= 4 * threads else threads // math.gcd(blocks, threads)
    return rows, even_parts(outputs, outputs / shares, tile_columns)
