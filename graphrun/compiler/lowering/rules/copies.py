"""Ops that move elements: joining, splitting, padding and repeating."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, constant, empty, layout_of
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, Buffer, builder, launch, needs
from graphrun.compiler.lowering.lines import axis_as_rows, narrowed
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints, dense_strides
from graphrun.ir.sizes import (
    all_surely_equal,
    ceil_div,
    maximum,
    minimum,
    running_totals,
    surely_equal,
)
from graphrun.kernels.language import INT
from graphrun.kernels.padding import fill_margins
from graphrun.limits import reserve
from graphrun.ops.common import ints, normal_axis, with_size
from graphrun.ops.shape import joined_parts, split_shapes, tiled
from graphrun.ops.size_arithmetic import MOST_SIZES
from graphrun.ops.slicing import Margins, centered_margins, pad_margins, padded_shape

# A growing cache gets a quarter more rows than it needs. A short one gets more, up to both bounds.
_SPARE_ROWS, _SPARE_BYTES = 128, 256 << 10


@dataclass(eq=False, slots=True)
class JoinedVector(Buffer):
    """A short vector that Concat has made. `head` has its first elements, which are constants."""

    head: tuple[float, ...] = ()


@rule("Concat")
def concat(*given: Any, axis: int) -> Array:
    axis = normal_axis(axis, given[0].ndim)
    needs(all(part.ndim == given[0].ndim for part in given))
    if _is_partly_known_shape(given):
        return _joined_shape(given)
    # An empty part may have any other sizes. To ask only where they differ saves guards.
    parts: Sequence[Any] = given if _are_alike(given, axis) else joined_parts(given, axis)
    needs(_are_alike(parts, axis))
    largest = max(parts, key=lambda part: typical(part.size))
    # Where an axis has size 1, its place in the layout is an accident.
    order = layout_of(largest.shape, [largest]) if typical(largest.shape[axis]) > 1 else None
    ends = running_totals([part.shape[axis] for part in parts])
    out = continuation(parts[0], axis, ends[-1], order)
    for part, start in zip(parts[1:], ends, strict=False):
        narrowed(out, axis, start, part.shape[axis])[...] = part
    return out


def _are_alike(parts: Sequence[Array], axis: int) -> bool:
    """Whether the parts' shapes differ only along `axis`."""
    first = with_size(parts[0].shape, axis, 0)
    return all(with_size(part.shape, axis, 0) == first for part in parts[1:])


def _is_partly_known_shape(parts: Sequence[Array]) -> bool:
    """Whether the parts make up sizes or scales, of which some are known and some computed."""
    if not any(node.outputs[0] in builder().context.size_operands for node in builder().nodes):
        return False
    is_vector = all(x.ndim == 1 and x.dtype in (INT, FLOAT) and is_fixed(x.size) for x in parts)
    is_short = is_vector and sum(x.size for x in parts) <= MOST_SIZES
    return is_short and any(x.size and x.is_known for x in parts)


def _joined_shape(parts: Sequence[Array]) -> Array:
    """Join sizes or scales so that the known ones stay known. A Resize then sees, for instance,
    that the batch and the channels do not change. Computed sizes start a block here."""
    if parts[0].dtype == INT:
        return constant([size for part in parts for size in ints(part.elements)], INT)
    head = tuple(
        x for part in takewhile(attrgetter("is_constant"), parts) for x in part.value.tolist()
    )
    *starts, count = accumulate((part.size for part in parts), initial=0)
    out = Array(JoinedVector(count * FLOAT.itemsize, head=head), FLOAT, (count,), (1,))
    for part, start in zip(parts, starts, strict=True):
        narrowed(out, 0, start, part.size)[...] = part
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
    narrowed(out, axis, 0, past.shape[axis])[...] = past
    return out


def _capacity(past: Array, axis: int, length: int) -> int:
    """The rows to allocate: those that `past` has room for if one is left over, or else more.

    A plain input, whose capacity is 0, gives a plain output with none to spare. It is arithmetic
    with no comparison, so that one block serves all cases.
    """
    row_bytes = maximum(1, math.prod(with_size(past.shape, axis, 1)) * past.dtype.itemsize)
    spare = maximum(ceil_div(length, 4), minimum(_SPARE_ROWS, _SPARE_BYTES // row_bytes))
    ample = length + minimum(past.buffer.capacity, 1) * spare
    is_full = minimum(maximum(length + 1 - past.buffer.capacity, 0), 1)
    return minimum(ample, maximum(past.buffer.capacity, is_full * ample))


@rule("Split", outputs=None)
def split(
    x: Array, lengths: Array | None = None, *, axis: int, output_count: int, **attributes: Any
) -> tuple[Array, ...]:
    axis, given = normal_axis(axis, x.ndim), lengths.elements if lengths else None
    shapes = split_shapes(x, given, axis=axis, output_count=output_count, **attributes)
    ends = running_totals([shape[axis] for shape in shapes])
    needs(ends[-1] == x.shape[axis])
    pieces = zip([0, *ends], shapes, strict=False)
    return tuple(narrowed(x, axis, start, shape[axis]) for start, shape in pieces)


@rule("Tile")
def tile(x: Array, repeats: Array) -> Array:
    shape, counts = tiled(x, repeats.elements), ints(repeats.elements)
    reserve(shape, x.dtype.itemsize)
    axes = list(zip(counts, x.shape, strict=True))
    if all(surely_equal(count, 1) or surely_equal(size, 1) for count, size in axes):
        return x.broadcast_to(shape)
    out, pairs = empty(shape, x.dtype), tuple(n for pair in axes for n in pair)
    out.view(pairs, dense_strides(pairs))[...] = x[(None, slice(None)) * x.ndim]
    return out


def margins_of(x: Array, pads: Array, axes: Array | None = None) -> Margins:
    return pad_margins(x.ndim, pads.elements, None if axes is None else axes.value)


@rule("Pad")
def pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str
) -> Array:
    needs(mode in ("constant", "edge", "reflect", "wrap"))
    x, margins = _cropped(x, margins_of(x, pads, axes))
    if mode != "constant":
        return _padded_from_itself(x, margins, mode) if margins else x
    needs(value is None or value.size <= 1)
    filler = value.reshape(()) if value and value.size else constant(np.zeros((), x.dtype))
    return padded(x, margins, filler) if margins else x


@rule("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Ints | None) -> Array:
    x, margins = _cropped(x, centered_margins(x, shape.elements, axes))
    return padded(x, margins, constant(np.zeros((), x.dtype))) if margins else x


def _cropped(x: Array, margins: Margins) -> tuple[Array, dict[int, tuple[int, int]]]:
    """Apply the negative margins. Gives a view, and what is left to add to some of its axes."""
    added, shape = {}, padded_shape(x, margins)
    for axis, margin in enumerate(margins):
        skipped, dropped = (maximum(-amount, 0) for amount in margin)
        if not surely_equal(skipped + dropped, 0):
            kept = maximum(x.shape[axis] - skipped - dropped, 0)
            x, start = narrowed(x, axis, skipped, kept), minimum(maximum(margin[0], 0), shape[axis])
            margin = start, shape[axis] - start - kept
        if not all_surely_equal(margin, (0, 0)):
            added[axis] = margin
    return x, added


def _with_room(
    x: Array, margins: dict[int, tuple[int, int]], order: Ints | None = None
) -> list[Array]:
    """A new array with room for `x` and its margins, and then views of that which leave out the
    margins of one more axis each. The last holds a copy of `x`."""
    shape = tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape))
    views = [empty(shape, x.dtype, order or layout_of(x.shape, [x]))]
    for axis, (before, _) in margins.items():
        views.append(narrowed(views[-1], axis, before, x.shape[axis]))
    views[-1][...] = x
    return views


def _padded_from_itself(x: Array, margins: dict[int, tuple[int, int]], mode: str) -> Array:
    out, *inner = _with_room(x, margins)
    needs(minimum(out.size, 1) <= x.size, "it has no elements to pad with")
    for view, (axis, (before, after)) in reversed(
        list(zip([out, *inner], margins.items(), strict=False))
    ):
        (lines,) = axis_as_rows(axis, view.bits)
        width = maximum(minimum(lines.shape[-1], 4096), 1)
        launch(
            fill_margins,
            [lines],
            before,
            x.shape[axis],
            size=(before + after, lines.shape[-1]),
            block=(4096 // width, width),
            cycles=math.prod(with_size(view.shape, axis, before + after)) // 2,
            mode=mode,
        )
    return out


def padded(
    x: Array, margins: dict[int, tuple[int, int]], filler: Array, order: Ints | None = None
) -> Array:
    """A copy of `x` padded with `filler`. `margins` has the counts before and after some axes."""
    views = _with_room(x, margins, order)
    for view, (axis, (before, after)) in zip(views, margins.items(), strict=False):
        narrowed(view, axis, 0, before)[...] = filler
        narrowed(view, axis, before + x.shape[axis], after)[...] = filler
    return views[0]
