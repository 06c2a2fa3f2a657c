"""Gathering and scattering. Each is the other's gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.gradients.registry import Gradients, rule
from graphrun.gradients.tensors import positions, scatter_sum, scattered_back, size_vector
from graphrun.ir.builder import Builder, Var
from graphrun.ops.common import normal_axis
from graphrun.ops.portable import cast_like, filled, flat, rank_of, reshaped

IndexingOp = Callable[..., Var]


@rule("Gather")
def gather(b: Builder, g: Var, y: Var, x: Var, indices: Var, *, axis: int) -> Var:
    axis = normal_axis(axis, rank_of(x))
    g = reshaped(b, g, [b.Shape(x, end=axis), b.Size(indices), b.Shape(x, start=axis + 1)])
    return summed_along(b, g, flat(b, indices), x, axis)


def summed_along(b: Builder, g: Var, indices: Var, x: Var, axis: int) -> Var:
    """`g`, with `axis` as long as that of `x`, and each slice added at its one of `indices`."""
    column = reshaped(b, indices, [b.Size(indices)] + [1] * (rank_of(x) - axis - 1))
    shape = [b.Shape(g, end=axis), size_vector(b, x, axis), b.Shape(g, start=axis + 1)]
    return scatter_sum(b, g, b.Expand(column, b.Shape(g)), shape, axis)


@rule("GatherElements")
def gather_elements(b: Builder, g: Var, y: Var, x: Var, indices: Var, *, axis: int) -> Var:
    return scatter_sum(b, g, indices, b.Shape(x), axis)


@rule("GatherND")
def gather_nd(b: Builder, g: Var, y: Var, x: Var, indices: Var, **attributes: int) -> Var:
    return scattered_back(
        b, g, b.GatherND(positions(b, x), indices.astype(np.int64), **attributes), x
    )


@rule("Compress")
def compress(b: Builder, g: Var, y: Var, x: Var, condition: Var, **attributes: int) -> Var:
    return scattered_back(b, g, b.Compress(positions(b, x), condition, **attributes), x)


@rule("TopK", all_outputs=True)
def top_k(b: Builder, g: list[Var], y: list[Var], x: Var, *_: Var, axis: int, **__: Any) -> Var:
    return scatter_sum(b, g[0], y[1], b.Shape(x), axis)


@rule("ScatterElements")
def scatter_elements(
    b: Builder, g: Var, y: Var, *inputs: Var, axis: int, reduction: str = "none"
) -> Gradients:
    scatter, gather = partial(b.ScatterElements, axis=axis), partial(b.GatherElements, axis=axis)
    return _scattered(b, g, y, inputs, scatter, gather, reduction)


@rule("ScatterND")
def scatter_nd(b: Builder, g: Var, y: Var, *inputs: Var, reduction: str = "none") -> Gradients:
    return _scattered(b, g, y, inputs, b.ScatterND, b.GatherND, reduction)


def _scattered(
    b: Builder,
    g: Var,
    y: Var,
    inputs: tuple[Var, ...],
    scatter: IndexingOp,
    gather: IndexingOp,
    reduction: str,
) -> Gradients:
    x, indices, updates = inputs[0], inputs[1].astype(np.int64), inputs[2]
    require(
        reduction in ("none", "add", "mean", "max", "min"),
        f"graphrun has no gradient rule for its reduction {reduction!r}.",
    )
    if reduction == "add":
        return g, None, gather(g, indices)
    if reduction == "none":
        untouched = scatter(g, indices, filled(b, updates, 0))
        return untouched, None, last_written(b, g, indices, updates, scatter, gather)
    # The elements that make a mean, or that tie for an extreme, share the gradient equally.
    if reduction == "mean":
        old, new = filled(b, x, 1), filled(b, updates, 1)
    else:
        old = cast_like(b, b.Equal(x, y), g)
        new = cast_like(b, b.Equal(updates, gather(y, indices)), g)
    share = g / (old + scattered_back(b, new, gather(positions(b, x), indices), x))
    return share * old, None, gather(share, indices) * new


def last_written(
    b: Builder, g: Var, indices: Var, updates: Var, scatter: IndexingOp, gather: IndexingOp
) -> Var:
    """The gradient of `updates`. Of those that go to one place, only the one that stays has any."""
    own = positions(b, updates)
    stayed = gather(scatter(b.Expand(0, b.Shape(g)), indices, own), indices)
    return b.Where(b.Equal(stayed, own), gather(g, indices), 0)
