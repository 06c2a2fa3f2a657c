"""Ops that move elements: joining, padding and repeating."""

import math
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import (
    Array,
    ArraySpec,
    constant,
    empty,
    layout_of,
    tables,
)
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import Buffer, builder, needs
from graphrun.compiler.lowering.rules.indexing import take
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.compiler.program import recipes
from graphrun.ir.sizes import all_surely_equal, ceil_div, maximum, minimum
from graphrun.limits import reserve
from graphrun.ops.common import along, ints, normal_axis, with_size
from graphrun.ops.shape import concatenated, joined_parts, tiled
from graphrun.ops.slicing import Margins, pad_margins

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
    length, shape = concatenated(*given, axis=axis)[axis], with_size(first.shape, axis, 0)
    # Where an axis has size 1, its place in the layout is an accident.
    order = layout_of(largest.shape, [largest]) if typical(largest.shape[axis]) > 1 else None
    if given[0].buffer.whole is given[0] and with_size(given[0].shape, axis, 0) == shape:
        parts = [given[0], *parts[parts[0] is given[0] :]]  # Even an empty past is continued.
        first = given[0]
    out, start = continuation(first, axis, length, order), first.shape[axis]
    for part in parts[1:]:
        out[along(axis, slice(start, start + part.shape[axis]))] = part
        start += part.shape[axis]
    return out


def continuation(past: Array, axis: int, length: int, order: Ints | None = None) -> Array:
    """An array of that length that starts with `past`. See `runtime/growing_cache.py`."""
    shape, may_return = with_size(past.shape, axis, length), builder().is_returned
    if may_return and past.buffer.whole is past and past.buffer.grows == axis:
        capacity = _capacity(past, axis, length)
        out = Array(Buffer(0), past.dtype, shape, dense_strides(with_size(shape, axis, capacity)))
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
    row_bytes = maximum(1, math.prod(with_size(past.shape, axis, 1)) * past.dtype.itemsize)
    ample = length + maximum(ceil_div(length, 4), minimum(_SPARE_ROWS, _SPARE_BYTES // row_bytes))
    is_full = minimum(maximum(length - past.buffer.capacity, 0), 1)
    return minimum(ample, maximum(past.buffer.capacity, is_full * ample))


@rule("Tile")
def tile(x: Array, repeats: Array) -> Array:
    shape, counts = tiled(x, repeats.elements), ints(repeats.elements)
    needs(x.size)
    pairs = tuple(n for count, size in zip(counts, x.shape, strict=True) for n in (count, size))
    reserve(pairs, x.dtype.itemsize)
    spread = x[(None, slice(None)) * x.ndim].broadcast_to(pairs)
    return spread.reshape(shape)


def margins_of(x: Array, pads: Array, axes: Array | None = None) -> Margins:
    needs(x.size)
    return pad_margins(x.ndim, pads.elements, None if axes is None else axes.value)


@rule("Pad")
def pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str
) -> Array:
    every = margins_of(x, pads, axes)
    needs(all(amount >= 0 for margin in every for amount in margin), "its pads crop")
    margins = {
        at: margin for at, margin in enumerate(every) if not all_surely_equal(margin, (0, 0))
    }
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
        spec = ArraySpec(np.dtype(np.int64), (before + size + after,))
        (places,) = tables(recipes.pad_indices, (mode,), (before, size, after), spec)
        return take(x, places, axis)
    out = empty(with_size(x.shape, axis, before + size + after), x.dtype, layout_of(x.shape, [x]))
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
    """A copy of `x` padded with `filler`. `margins` has the counts before and after some axes."""
    shape = tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))
    inside = out = empty(shape, x.dtype, order or layout_of(x.shape, [x]))
    for axis, (before, _) in margins.items():
        stop = before + x.shape[axis]
        inside[along(axis, slice(before))] = inside[along(axis, slice(stop, None))] = filler
        inside = inside[along(axis, slice(before, stop))]
    inside[...] = x
    return out
