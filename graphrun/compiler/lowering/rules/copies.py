"""Ops that move elements: joining, padding and repeating."""

import math
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    TensorSpec,
    constant,
    empty,
    layout_of,
    tables,
)
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import Buffer, builder, needs
from graphrun.compiler.lowering.rules.indexing import take
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, dense_strides, resized
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import all_surely_equal, ceil_div, maximum, minimum
from graphrun.limits import reserve
from graphrun.ops.common import along, ints, normal_axes, normal_axis, sizes
from graphrun.ops.shape import joined_parts

# A growing cache gets a quarter more rows than it needs. A short one gets more, up to both bounds.
_SPARE_ROWS, _SPARE_BYTES = 128, 256 << 10
# The time to compile a sum of free sizes grows with the square of their number.
_MOST_FREE_SIZES = 160


@rule("Concat")
def concat(*given: Any, axis: int) -> Array:
    axis = normal_axis(axis, given[0].ndim)
    parts: list[Any] = list(joined_parts(given, axis))
    first, largest = parts[0], max(parts, key=lambda part: typical(part.size))
    terms = {term for part in parts for x in part.shape for term in getattr(x, "terms", ())}
    needs(len(terms) <= _MOST_FREE_SIZES, "it joins too many tensors of different free sizes")
    shape = resized(first.shape, axis, 0)
    needs(all(part.ndim == first.ndim and resized(part.shape, axis, 0) == shape for part in parts))
    length = sum(part.shape[axis] for part in parts)
    # Where an axis has size 1, its place in the layout is an accident.
    order = layout_of(largest.shape, [largest]) if typical(largest.shape[axis]) > 1 else None
    if given[0].buffer.whole is given[0] and resized(given[0].shape, axis, 0) == shape:
        parts = [given[0], *parts[parts[0] is given[0] :]]  # Even an empty past is continued.
        first = given[0]
    out, start = continuation(first, axis, length, order), first.shape[axis]
    for part in parts[1:]:
        out[along(axis, slice(start, start + part.shape[axis]))] = part
        start += part.shape[axis]
    return out


def continuation(past: Array, axis: int, length: int, order: Ints | None = None) -> Array:
    """An array of that length that starts with `past`. See `runtime/growing_cache.py`."""
    shape, may_return = resized(past.shape, axis, length), builder().is_returned
    if may_return and past.buffer.whole is past and past.buffer.grows == axis:
        capacity = _capacity(past, axis, length)
        out = Array(Buffer(0), past.dtype, shape, dense_strides(resized(shape, axis, capacity)))
        out.buffer.whole, out.buffer.continues = out, (past.buffer, axis, capacity)
        return out
    if may_return and past.buffer.whole is past and past.buffer.name:
        out = empty(shape, past.dtype)
        out.buffer.whole, out.buffer.continues = out, (past.buffer, axis, None)
    else:
        out = empty(shape, past.dtype, order)
    out[along(axis, slice(past.shape[axis]))] = past
    return out


def _capacity(past: Array, axis: int, length: int) -> int:
    """The rows to allocate: those that `past` has room for if they suffice, or else some spare.

    It is arithmetic with no comparison, so that one block serves both cases.
    """
    row_bytes = maximum(1, math.prod(resized(past.shape, axis, 1)) * past.dtype.itemsize)
    ample = length + maximum(ceil_div(length, 4), minimum(_SPARE_ROWS, _SPARE_BYTES // row_bytes))
    is_full = minimum(maximum(length - past.buffer.capacity, 0), 1)
    return minimum(ample, maximum(past.buffer.capacity, is_full * ample))


@rule("Tile")
def tile(x: Array, repeats: Array) -> Array:
    counts = sizes("repeats", repeats.elements)
    needs(len(counts) == x.ndim and x.size)
    pairs = tuple(n for count, size in zip(counts, x.shape, strict=True) for n in (count, size))
    reserve(pairs, x.dtype.itemsize)
    spread = x[(None, slice(None)) * x.ndim].broadcast_to(pairs)
    return spread.reshape([count * size for count, size in zip(counts, x.shape, strict=True)])


def pad_margins(x: Array, pads: Array, axes: Array | None = None) -> dict[int, tuple[int, int]]:
    """The elements to add before and after each axis that gets any."""
    amounts = ints(pads.elements)
    chosen = range(x.ndim) if axes is None else normal_axes(ints(axes.value), x.ndim)
    needs(len(amounts) == 2 * len(chosen) and x.size)
    needs(all(amount >= 0 for amount in amounts), "its pads crop")
    margins = zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True)
    return {axis: margin for axis, margin in margins if not all_surely_equal(margin, (0, 0))}


@rule("Pad")
def pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str
) -> Array:
    margins = pad_margins(x, pads, axes)
    needs(mode in ("constant", "edge", "reflect", "wrap"))
    if mode != "constant":
        for axis, margin in margins.items():
            x = _padded_from_itself(x, axis, *margin, mode)
        return x
    needs(value is None or value.size == 1)
    filler = constant(np.zeros((), x.dtype)) if value is None else value.reshape(())
    return padded(x, margins, filler) if margins else x


def _padded_from_itself(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    size = x.shape[axis]
    if mode != "edge" and not (before < size and after < size):
        spec = TensorSpec(np.dtype(np.int64), (before + size + after,))
        (places,) = tables(recipes.pad_indices, (mode,), (before, size, after), spec)
        return take(x, places, axis)
    out = empty(resized(x.shape, axis, before + size + after), x.dtype, layout_of(x.shape, [x]))
    source, filled = x.moveaxis(axis, 0), out.moveaxis(axis, 0)
    if mode == "reflect":
        ends = source[1 : before + 1][::-1], source[size - 1 - after : size - 1][::-1]
    else:
        ends = (
            (source[:1], source[-1:])
            if mode == "edge"
            else (source[size - before :], source[:after])
        )
    filled[:before], filled[before : before + size], filled[before + size :] = (
        ends[0],
        source,
        ends[1],
    )
    return out


def padded(
    x: Array, margins: dict[int, tuple[int, int]], filler: Array, order: Ints | None = None
) -> Array:
    """`margins` are the elements to add before and after some axes."""
    shape = tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))
    inside = out = empty(shape, x.dtype, order or layout_of(x.shape, [x]))
    for axis, (before, _) in margins.items():
        stop = before + x.shape[axis]
        inside[along(axis, slice(before))] = inside[along(axis, slice(stop, None))] = filler
        inside = inside[along(axis, slice(before, stop))]
    inside[...] = x
    return out
