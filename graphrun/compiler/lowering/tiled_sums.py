"""Launches `kernels/tiled_sums.py`: matrix products in float64 and integers, and distances."""

import math
from collections.abc import Sequence

from graphrun.compiler.lowering.arrays import Array, empty
from graphrun.compiler.lowering.epilogues import Epilogue
from graphrun.compiler.lowering.launches import launch, target
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.sizes import ceil_div, maximum, minimum, round_up
from graphrun.kernels import tiled_sums as kernels
from graphrun.kernels.formulas import Formula

_MOST_ROWS = 8 * kernels.TILE_ROWS
# A task should sum about this many terms, so that starting it costs little.
_TERMS_IN_A_TASK = 1 << 16


def tiled_sums(
    term: Formula, inputs: Sequence[Array], place: int, shape: Ints, epilogue: Epilogue
) -> Array:
    """Sum `term(*inputs)` along the depth, for a result of `shape`, [..., rows, columns].

    The input at `place` is [..., depth, columns], and the others are [..., rows, depth].
    """
    *outer, rows, columns = shape
    right, cpu = inputs[place].with_dense_rows(), target().cpu
    depth, size = right.shape[-2], right.dtype.itemsize
    # A tile's sums take three quarters of the registers.
    width = cpu.registers // 2 // max(4, size) * cpu.lanes
    out = empty(shape, epilogue.dtype)
    operands = [
        right.broadcast_to((*outer, depth, columns))
        if at == place
        else x.broadcast_to((*outer, rows, depth))
        for at, x in enumerate(inputs)
    ]
    parts = maximum(1, ceil_div(rows, _MOST_ROWS))
    height = round_up(maximum(1, ceil_div(rows, parts)), kernels.TILE_ROWS)
    panels = maximum(1, _TERMS_IN_A_TASK // (maximum(1, minimum(rows, height) * depth) * width))
    launch(
        kernels.tiled_sums,
        [out, *[x.broadcast_to(shape) for x in epilogue.inputs], *operands],
        depth,
        block=(height, panels * width),
        cycles=math.prod(outer) * (rows + 2) * columns * (depth + 8) * size // (8 * cpu.lanes),
        scratch=(kernels.PANEL_DEPTH + _MOST_ROWS) * width * size,
        term=term,
        place=place,
        count=len(inputs),
        width=width,
        formula=epilogue.formula,
    )
    return out
