"""Launches softmax attention, for the attention ops and for the fused MatMul-Softmax-MatMul."""

import math
import operator

from graphrun.compiler.lowering.arrays import Array, empty
from graphrun.compiler.lowering.epilogues import Epilogue, Finish
from graphrun.compiler.lowering.guards import is_fixed, speculate, typical
from graphrun.compiler.lowering.launches import FLOAT, launch, needs, needs_floats, target
from graphrun.compiler.lowering.origins import origin
from graphrun.compiler.lowering.products import even_parts, panels_of, tasks_wanted
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.sizes import maximum, minimum, round_up, surely_equal
from graphrun.kernels import attention as kernels
from graphrun.kernels.attention import Zeroed
from graphrun.kernels.tiles import MAX_TILE_ROWS, best_tile
from graphrun.ops.linalg import matmul_shape

_SCORES_IN_A_BLOCK = 32 << 10
# With up to so many queries and features, keys and values are read where they lie.
_FEW_QUERIES, _MOST_FEATURES = 4, 256
# With fewer, a tile that suits one length could be mostly empty at the next.
_MANY_KEYS = 256


def attend(queries: Array, keys: Array, values: Array, on_scores: Finish, zeroed: Zeroed) -> Array:
    """`softmax(on_scores(queries @ keys)) @ values`."""
    needs_floats(queries, keys, values)
    needs(all(x.ndim > 1 for x in (queries, keys, values)) and keys.shape[-2] and values.shape[-1])
    scores = matmul_shape(queries.shape, keys.shape)
    shape = matmul_shape(scores, values.shape)
    needs(shape[:-1] == scores[:-1])
    epilogue, rank = on_scores(scores, FLOAT), len(shape)
    needs(epilogue.dtype == FLOAT)
    # Heads side by side, since they are nearly always joined next.
    out = empty(shape, FLOAT, (0, rank - 2, *range(1, rank - 2), rank - 1) if rank > 3 else None)

    def spread(x: Array) -> Array:
        return x.broadcast_to((*scores[:-2], *x.shape[-2:]))

    keys, factors = origin(spread(keys), may_scale=not target().exact)
    for factor in factors:
        epilogue = epilogue.after(operator.mul, factor)
    outer, values, earlier = (
        keys.shape[:-2],
        spread(values),
        origin(spread(values), may_scale=False)[0],
    )
    if earlier.ndim in (rank, keys.ndim) and (earlier.ndim == rank or earlier.shape[:-2] == outer):
        values = earlier

    def split(x: Array) -> Array:
        return x.reshape(*outer, *x.shape[-2:])

    arrays = split(out), split(spread(queries.with_dense_rows())), keys, split(values)
    _launch(*arrays, epilogue.viewed(scores, split), zeroed)
    return out


def _launch(
    out: Array, queries: Array, keys: Array, values: Array, epilogue: Epilogue, zeroed: Zeroed
) -> None:
    (*outer, count, value_size), (depth, length) = out.shape, keys.shape[-2:]
    cpu, stacks = target().cpu, math.prod(outer)
    matrices = [out, *epilogue.inputs, queries]
    cycles = stacks * count * length * ((depth + value_size) // (2 * cpu.lanes) + 2)
    # With no keys there is still a task for each row, which writes zeros.
    columns = maximum(length, 1)
    options = {"size": (count, columns), "formula": epilogue.formula, "zeroed": zeroed}
    has_rows = surely_equal(keys.strides[-2], 1) and surely_equal(values.strides[-1], 1)
    is_few = is_fixed(count) and count <= _FEW_QUERIES
    if (
        is_few
        and has_rows
        and speculate(lambda: max(int(depth), int(value_size)) <= _MOST_FEATURES)
    ):
        launch(
            kernels.attention_in_place,
            [*matrices, keys.moveaxis(-1, -2), values],
            length,
            block=(count, columns),
            cycles=8 * cycles,  # The time goes into fetching the cache.
            scratch=4 * round_up(length, cpu.lanes),
            depth=int(depth),
            value_size=int(value_size),
            **options,  # type: ignore[arg-type]
        )
        return
    most = minimum(48, _SCORES_IN_A_BLOCK // columns, count * stacks // tasks_wanted(cycles))
    key_tile = best_tile(cpu, typical(length) if typical(length) >= _MANY_KEYS else None)
    value_tile = best_tile(cpu, typical(value_size))._replace(is_deep=True)
    rows = even_parts(count, maximum(most, 4 * key_tile.rows), key_tile.rows)
    row_floats = kernels.row_floats(length, key_tile) + kernels.row_floats(value_size, value_tile)
    panels = panels_of(_distinct(keys), key_tile), panels_of(_distinct(values), value_tile)
    launch(
        kernels.attention,
        [*matrices, *(each.stack(tuple(outer)) for each in panels)],
        length,
        depth,
        value_size,
        block=(rows, columns),
        cycles=cycles,
        scratch=4 * (rows + MAX_TILE_ROWS) * (row_floats + 1),
        key_tile=key_tile,
        value_tile=value_tile,
        **options,  # type: ignore[arg-type]
    )


def _distinct(stack: Array) -> Array:
    """A view of the stack in which each broadcast outer axis has size 1."""
    pairs = zip(stack.shape[:-2], stack.strides, strict=False)
    outer: Ints = tuple(1 if surely_equal(stride, 0) else size for size, stride in pairs)
    return stack.view(outer + stack.shape[-2:], stack.strides)
