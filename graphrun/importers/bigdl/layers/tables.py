"""Layers that make, rearrange or merge tables."""

import math
from functools import reduce

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.bigdl.network import (
    TABLE,
    Activity,
    Network,
    axis_of,
    layer,
    leaves,
    table_layer,
)
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Var

_MERGES = {
    "CAddTable": "Add",
    "InternalCAddTable": "Add",
    "CSubTable": "Sub",
    "CMulTable": "Mul",
    "InternalCMulTable": "Mul",
    "CDivTable": "Div",
    "CMaxTable": "Max",
    "CMinTable": "Min",
    "ops.Maximum": "Max",
    "ops.Minimum": "Min",
    "ops.Pow": "Pow",
    "ops.LogicalAnd": "And",
    "ops.LogicalOr": "Or",
    "ops.Equal": "Equal",
    "ops.Greater": "Greater",
    "ops.GreaterEqual": "GreaterOrEqual",
    "ops.Less": "Less",
    "ops.LessEqual": "LessOrEqual",
    "tf.BiasAdd": "Add",
}


@table_layer(*_MERGES)
def merge(b: Network, *items: Var, node: SourceNode) -> Var:
    return reduce(lambda x, y: b.emit(_MERGES[node.op], x, reshaped_like(b, y, x)), items)


def reshaped_like(b: Network, x: Var, like: Var) -> Var:
    """Reshape `x` as `like` if they have equally many elements, which BigDL pairs in order.

    Broadcasting would cross [n] with [n, 1].
    """

    def count(value: Var) -> tuple[int, list[str]]:
        shape = value.shape or ()
        known = math.prod(size for size in shape if isinstance(size, int))
        return known, sorted(str(size) for size in shape if not isinstance(size, int))

    is_rearranged = x.rank and like.rank and x.shape != like.shape and count(x) == count(like)
    return b.Reshape(x, sizes(b, like)) if is_rearranged else x


@table_layer("CAveTable")
def average(b: Network, *items: Var) -> Var:
    return reduce(lambda x, y: x + reshaped_like(b, y, x), items) / len(items)


@table_layer("JoinTable")
def join(b: Network, *items: Var, dimension: int, nInputDims: int) -> Var:
    return b.Concat(*items, axis=axis_of(items[0], dimension, nInputDims))


@TABLE("Pack")
def pack(b: Network, x: Activity, *, dimension: int) -> Var:
    items = leaves(x)
    axis = dimension - 1 if dimension > 0 else rank_of(items[0]) + dimension
    return arrays.pack(b, items, axis)


@table_layer("MixtureTable")
def mixture(b: Network, gates: Var, experts: Activity, *, dim: int) -> Var:
    is_batch = rank_of(gates) > 1
    axis = int(is_batch) if dim == 2**31 - 1 else dim - 1
    stacked = pack(b, experts, dimension=axis + 1) if isinstance(experts, list) else experts
    added = [at for at in range(is_batch, rank_of(stacked)) if at != axis]
    return b.ReduceSum(
        stacked * (b.Unsqueeze(gates, added) if added else gates), [axis], keepdims=0
    )


@table_layer("SelectTable")
def select(b: Network, *items: Activity, index: int) -> Activity:
    at = len(items) + index if index < 0 else index  # So -1 is the last but one, as in BigDL.
    require(1 <= at <= len(items), f"a table of {len(items)} has no item {index}")
    return items[at - 1]


@table_layer("NarrowTable")
def narrow(b: Network, *items: Activity, offset: int, length: int) -> Activity:
    end = len(items) + 1 + length if length < 0 else offset - 1 + length
    require(1 <= offset <= end <= len(items), f"it reaches beyond a table of {len(items)}")
    return list(items[offset - 1 : end])


@table_layer("FlattenTable")
def flatten(b: Network, *items: Activity) -> Activity:
    return leaves(list(items))


@layer("SplitTable")
def split(
    b: Network, x: Var, *, dimension: int, nInputDims: int, keepDim: bool = False
) -> Activity:
    axis = axis_of(x, dimension, nInputDims)
    (count,) = sizes(b, x, [axis])
    require(isinstance(count, int), "the size that it splits must be fixed. Give it with --shape")
    return [b.Gather(x, [at] if keepDim else at, axis=axis) for at in range(count)]


@layer("BifurcateSplitTable")
def halve(b: Network, x: Var, *, dimension: int) -> Activity:
    axis = axis_of(x, dimension)
    (size,) = sizes(b, x, [axis])
    half = size // 2 if isinstance(size, int) else size / 2
    return list(b.Split(x, [half, size - half], axis=axis, outputs=2))


@layer("InternalSplitTensor")
def split_evenly(b: Network, x: Var, *, dimension: int, num: int) -> Activity:
    return list(b.Split(x, axis=axis_of(x, dimension), num_outputs=num, outputs=num))
