"""Ops that crop, pad or mask a tensor by position."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.sizes import (
    INT32_MAX,
    Size,
    bounds,
    ceil_div,
    if_decidable,
    is_general,
    larger,
    maximum,
    minimum,
    smaller,
    surely_equal,
)
from graphrun.limits import reserve
from graphrun.ops.common import (
    Ints,
    Shape,
    Shaped,
    choose,
    filled,
    ints,
    normal_axes,
    scalar,
    sizes,
    subscript,
    zero_of,
)
from graphrun.ops.registry import Trait, op, shape_function

# For each axis, the elements to add before and after. A negative number crops.
Margins = Sequence[tuple[int, int]]


@op("Slice", Trait.MOVES, Trait.KEEPS_RANK)
def slice_tensor(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    return x[subscript(_slices(x, starts, ends, axes, steps))]


@shape_function(slice_tensor)
def sliced(
    x: Shaped, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Shape:
    def count(part: slice, size: int) -> int | None:
        with if_decidable:
            return slice_range(part, size)[1]
        return None

    with if_decidable:
        return tuple(map(count, _slices(x, starts, ends, axes, steps), x.shape))
    return (None,) * x.ndim


def _slices(
    x: Shaped, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None
) -> list[slice]:
    firsts, lasts = ints(starts), ints(ends)
    chosen = normal_axes(range(len(firsts)) if axes is None else ints(axes), x.ndim)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    matching = len(firsts) == len(lasts) == len(chosen) == len(strides)
    require(matching, "its starts, ends, axes and steps must have the same length")
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        require(step, "a step cannot be 0")
        # Going backward from before the front, ONNX takes the first element and Python none.
        is_before = step < 0 and start < -1 and start < -x.shape[axis]
        index[axis] = slice(0 if is_before else start, end, step)
    return index


def slice_range(part: slice, size: int) -> tuple[int, int, int]:
    """The start, the count and the step, as `range(size)[part]` would have them."""
    step = 1 if part.step is None else part.step
    sign = 1 if step > 0 else -1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    # In a general block, neither a tiny axis nor ends from data are worth blocks of their own.
    ends = [end for end in (part.start, part.stop) if end is not None]
    is_crop = is_general(size) and Size not in map(type, ends)
    is_data = any(is_general(end) and bounds(end)[0] < 0 for end in ends)
    is_window = len(ends) == 2 and type(ends[1] - ends[0]) is int
    is_formula = is_crop or (is_data and not is_window)
    least, greatest = (minimum, maximum) if is_formula else (smaller, larger)

    def within(end: int | None, default: int) -> int:
        if end is None:
            return default
        if is_formula and is_general(end):
            return minimum(maximum(end + size * minimum(maximum(-end, 0), 1), low), high)
        return size + greatest(end, low - size) if end < 0 else least(end, high)

    start = within(part.start, low if step > 0 else high)
    stop = within(part.stop, high if step > 0 else low)
    reach = greatest((stop - start) * sign, 0)
    if surely_equal(reach, 0):
        return 0, 0, 1
    with if_decidable:
        # The step may be as large as an int64. Only then is the question worth a guard.
        if abs(step) > 1 and (abs(step) > INT32_MAX or type(reach) is int) and abs(step) >= reach:
            return start, minimum(reach, 1), 1
    return start, ceil_div(reach, step * sign), step


@op("Pad", Trait.MOVES, Trait.KEEPS_RANK, since=11)
def pad(
    x: Tensor, pads: Ints, value: Tensor | None = None, axes: Ints | None = None, *, mode: str
) -> Tensor:
    margins = pad_margins(x.ndim, pads, axes)
    source = choose("mode", mode, _SOURCES)
    if source:
        return _padded_from_itself(x, margins, source)
    if value is None or value.size == 0:
        value = zero_of(x.dtype)
    scalar("constant_value", value)
    return _padded_with(x, margins, value)


@op("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: Ints, value: float, mode: str) -> Tensor:
    return pad(x, pads, np.array(value, x.dtype), mode=mode)


@shape_function(pad, pad_by_attributes)
def padded(x: Shaped, pads: Ints, value: Any = None, axes: Ints | None = None, **_: Any) -> Shape:
    return padded_shape(x, pad_margins(x.ndim, pads, axes))


def pad_margins(rank: int, pads: Ints, axes: Ints | None = None) -> Margins:
    amounts, chosen = ints(pads), _axes_or_all(axes, rank)
    require(len(amounts) == 2 * len(chosen), f"its pads must hold {2 * len(chosen)} numbers")
    margins = [(0, 0)] * rank
    for at, axis in enumerate(chosen):
        margins[axis] = amounts[at], amounts[at + len(chosen)]
    return margins


@op("Pad")
def pad_by_paddings(x: Tensor, *, paddings: Ints, value: float, mode: str) -> Tensor:
    return pad_by_attributes(x, pads=paddings, value=value, mode=mode)


@op("CenterCropPad", Trait.MOVES, since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Ints | None) -> Tensor:
    return _padded_with(x, centered_margins(x, shape, axes), zero_of(x.dtype))


def centered_margins(x: Shaped, shape: Ints, axes: Ints | None) -> Margins:
    """The margins that bring some axes to the sizes in `shape`, with `x` in the middle."""
    wanted, chosen = sizes("shape", shape), _axes_or_all(axes, x.ndim)
    require(len(wanted) == len(chosen), f"its shape must hold {len(chosen)} sizes")
    margins = [(0, 0)] * x.ndim
    for axis, size in zip(chosen, wanted, strict=True):
        change = size - x.shape[axis]
        before = maximum(change, 0) // 2 - maximum(-change, 0) // 2
        margins[axis] = before, change - before
    return margins


def _axes_or_all(axes: Ints | None, rank: int) -> Sequence[int]:
    return range(rank) if axes is None else normal_axes(ints(axes), rank)


def padded_shape(x: Shaped, margins: Margins) -> Shape:
    shape = tuple([size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)])
    with if_decidable:
        require(all(size >= 0 for size in shape), "its pads remove more than an axis holds")
    return shape


def _cropped(x: Tensor, margins: Margins) -> Tensor:
    kept = (slice(max(-before, 0), after if after < 0 else None) for before, after in margins)
    return x[subscript(kept)]


def _padded_with(x: Tensor, margins: Margins, value: Tensor) -> Tensor:
    result = filled(padded_shape(x, margins), value)
    interior = _cropped(result, [(-before, -after) for before, after in margins])
    interior[...] = _cropped(x, margins)
    return result


def _padded_from_itself(
    x: Tensor, margins: Margins, source: Callable[[Tensor, int], Tensor]
) -> Tensor:
    shape = padded_shape(x, margins)
    reserve(shape, x.itemsize)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    x = _cropped(x, margins)
    require(x.size, "it has no elements to pad with")
    for axis, (before, _) in enumerate(margins):
        if shape[axis] != x.shape[axis]:
            reserve([shape[axis]], np.dtype(np.intp).itemsize)
            x = x.take(source(np.arange(shape[axis]) - max(before, 0), x.shape[axis]), axis)
    return x


def _reflected(positions: Tensor, size: int) -> Tensor:
    last = size - 1
    return np.abs((positions + last) % max(2 * last, 1) - last)


# Where on an axis of some size each mode reads, for positions inside and outside it.
_SOURCES: dict[str, Callable[[Tensor, int], Tensor] | None] = {
    "constant": None,
    "edge": lambda positions, size: positions.clip(0, size - 1),
    "reflect": _reflected,
    "wrap": np.mod,
}


@op("Trilu", Trait.MOVES, since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    require(x.ndim >= 2, "its input must have rank 2 or more")
    if x.size == 0:
        return x
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(scalar("k", k), -rows), columns)
    on_diagonal = np.arange(rows)[:, None] + diagonal
    kept = np.arange(columns) >= on_diagonal if upper else np.arange(columns) <= on_diagonal
    return np.where(kept, x, zero_of(x.dtype))


@op("ReverseSequence", Trait.MOVES, since=10)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "its batch_axis and time_axis must be 0 and 1")
    require(x.ndim >= 2, "its input must have rank 2 or more")
    rows = x.swapaxes(0, batch_axis)
    check_sequence_lengths(lengths, *rows.shape[:2])
    if x.size == 0:
        return x
    times, ends = np.arange(rows.shape[1]), lengths[:, None]
    sources = np.where(times < ends, ends - 1 - times, times)
    return rows[np.arange(len(rows))[:, None], sources].swapaxes(0, batch_axis)


def check_sequence_lengths(lengths: Tensor, batch: int, longest: int) -> None:
    require(lengths.shape == (batch,), f"its sequence_lens must have the shape [{batch}]")
    in_range = ((lengths >= 0) & (lengths <= longest)).all()
    require(in_range, f"its sequence_lens must lie between 0 and {longest}")
