"""Ops that write elements where indices say."""

import operator
from collections.abc import Callable

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty, layout_of
from graphrun.compiler.lowering.indexed import Indexed
from graphrun.compiler.lowering.launches import builder, needs
from graphrun.compiler.lowering.rules.indexing import computable, named_slices
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.kernels import maths
from graphrun.kernels.indexing import Combine, floor_quotient, floor_remainder
from graphrun.kernels.language import BOOL, DOUBLE
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis

# For each reduction: how it combines numbers, and how bools.
_REDUCTIONS: dict[str, tuple[Combine, Combine]] = {
    "add": (operator.add, operator.or_),
    "mul": (operator.mul, operator.and_),
    "max": (maths.maximum, operator.or_),
    "min": (maths.minimum, operator.and_),
}

# Gives the elements that a node's indices name, in any table of its data's shape.
_Places = Callable[[Array], Indexed]


@rule("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, bound: BoundOp, axis: int, reduction: str = "none"
) -> Array:
    needs(updates.shape == indices.shape and updates.ndim == x.ndim)
    axis = normal_axis(axis, x.ndim)
    # Data that is only a broadcast constant has no layout of its own.
    order = layout_of(x.shape, [x]) or layout_of(updates.shape, [updates])
    return _scattered(
        bound, x, lambda table: Indexed.elements(table, indices, axis), updates, reduction, order
    )


@rule("ScatterND")
def scatter_slices(
    x: Array, indices: Array, updates: Array, *, bound: BoundOp, reduction: str = "none"
) -> Array:
    shape = named_slices(x, indices).shape
    needs(updates.shape == indices.shape[:-1] + shape[1:])
    return _scattered(
        bound, x, lambda table: named_slices(table, indices), updates.reshape(shape), reduction
    )


def _scattered(
    bound: BoundOp,
    x: Array,
    places: _Places,
    updates: Array,
    reduction: str,
    order: Ints | None = None,
) -> Array:
    """`x` with the updates. It is copied first, unless nothing else can see it."""
    needs(reduction in ("none", "mean", *_REDUCTIONS))
    if reduction == "mean":
        return _averaged(x, places, updates)
    combine = None if reduction == "none" else _REDUCTIONS[reduction][x.dtype == BOOL]
    out, updates = (computable(x), computable(updates)) if combine else (x, updates)
    is_own = bound.node.inputs[0] in builder().context.overwritable
    if out is x and not (is_own and x.buffer.recipe is None and x.buffer.elements is None):
        out = empty(x.shape, x.dtype, order)
        out[...] = x
    out.buffer.source = None
    places(out).write(updates, combine)
    return out.astype(x.dtype)


def _averaged(x: Array, places: _Places, updates: Array) -> Array:
    """Each element's mean with its updates. Integers are rounded down."""

    def summed(first: Array, terms: Array) -> Array:
        places(total := first.copy()).write(terms, operator.add)
        return total

    needs(x.dtype != BOOL)
    wide = DOUBLE if computable(x).dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")
    one, first, terms = constant(1, wide), x.astype(wide), updates.astype(wide)
    counts = summed(one.broadcast_to(x.shape), one.broadcast_to(updates.shape))
    if wide == DOUBLE:
        return apply(operator.truediv, summed(first, terms), counts).astype(x.dtype)
    # Dividing first, so that no sum overflows.
    divisors = places(counts).read_into(empty(updates.shape, wide))
    quotients, remainders = (
        summed(apply(part, first, counts), apply(part, terms, divisors))
        for part in (floor_quotient, floor_remainder)
    )
    return apply(operator.add, quotients, apply(floor_quotient, remainders, counts)).astype(x.dtype)
