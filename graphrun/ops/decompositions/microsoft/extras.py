"""Ops that the standard has since adopted, or nearly."""

from typing import Any

import numpy as np

from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import choose
from graphrun.ops.decompositions.microsoft.common import lowering
from graphrun.ops.microsoft import extras as ops
from graphrun.ops.portable import cast_like, flat


@lowering(ops.grid_sample)
def _grid_sample(b: Builder, x: Var, grid: Var, **attributes: Any) -> Var:
    return b.GridSample(x, grid, opset=16, **attributes)


@ops.trilu.lowering
def _trilu(b: Builder, x: Var, k: Var | None, *, upper: int) -> Var:
    return b.Trilu(x, None if k is None else b.Reshape(k.astype(np.int64), []), upper=upper)


@ops.gather_nd.lowering
def _gather_nd(b: Builder, x: Var, indices: Var) -> Var:
    return b.GatherND(x, indices.astype(np.int64))


@ops.expand_dims.lowering
def _expand_dims(b: Builder, x: Var, axis: Var) -> Var:
    return b.Unsqueeze(x, [axis.astype(np.int64)])


@lowering(ops.pad)
def _pad(b: Builder, x: Var, pads: Var, value: Var | None, *, mode: str) -> Var:
    value = None if value is None else b.Reshape(value, [])
    return b.Pad(x, flat(b, pads.astype(np.int64)), value, mode=mode)


@lowering(ops.arange)
def _range(b: Builder, start: Var, limit: Var, delta: Var | None) -> Var:
    return b.Range(*(1 if x is None else b.Reshape(x, []) for x in (start, limit, delta)))


@lowering(ops.unique)
def _unique(b: Builder, x: Var) -> list[Var]:
    values, _, indices, counts = b.Unique(x, sorted=0, outputs=4)
    return [values, indices, counts]


@lowering(ops.distances)
def _distances(b: Builder, first: Var, second: Var, *, metric: str) -> Var:
    left, right = first.astype(np.float64), b.Transpose(second.astype(np.float64))
    squares = b.ReduceSumSquare(left, [1]) + b.ReduceSumSquare(right, [0]) - 2 * (left @ right)
    squares = b.Max(squares, 0)
    return cast_like(
        b, b.Sqrt(squares) if choose("metric", metric, ops.METRICS) else squares, first
    )
