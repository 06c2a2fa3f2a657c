"""Ops that crop, pad or mask a tensor by position."""

from collections.abc import Callable, Sequence

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import (
    Ints,
    choose,
    filled,
    ints,
    normal_axes,
    scalar,
    sizes,
    subscript,
    zero_of,
)
from graphrun.ops.registry import Trait, op

# For each axis, the elements to add before and after. A negative number crops.
Margins = Sequence[tuple[int, int]]


@op("Slice", Trait.MOVES)
def slice_tensor(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    firsts, lasts = ints(starts), ints(ends)
    chosen = normal_axes(range(len(firsts)) if axes is None else ints(axes), x.ndim)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    matching = len(firsts) == len(lasts) == len(chosen) == len(strides)
    require(matching, "its starts, ends, axes and steps must have the same length")
    require(0 not in strides, "a step cannot be 0")
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backward from before the front, ONNX takes the first element and Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[subscript(index)]


@op("Pad", Trait.MOVES, since=11)
def pad(
    x: Tensor, pads: Ints, value: Tensor | None = None, axes: Ints | None = None, *, mode: str
) -> Tensor:
    amounts, chosen = ints(pads), _axes_or_all(axes, x)
    require(len(amounts) == 2 * len(chosen), f"its pads must hold {2 * len(chosen)} numbers")
    margins = [(0, 0)] * x.ndim
    for at, axis in enumerate(chosen):
        margins[axis] = amounts[at], amounts[at + len(chosen)]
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


@op("Pad")
def pad_by_paddings(x: Tensor, *, paddings: Ints, value: float, mode: str) -> Tensor:
    return pad_by_attributes(x, pads=paddings, value=value, mode=mode)


@op("CenterCropPad", Trait.MOVES, since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Ints | None) -> Tensor:
    wanted, chosen = sizes("shape", shape), _axes_or_all(axes, x)
    require(len(wanted) == len(chosen), f"its shape must hold {len(chosen)} sizes")
    margins = [(0, 0)] * x.ndim
    for axis, size in zip(chosen, wanted, strict=True):
        change = size - x.shape[axis]
        before = change // 2 if change > 0 else -(-change // 2)
        margins[axis] = before, change - before
    return _padded_with(x, margins, zero_of(x.dtype))


def _axes_or_all(axes: Ints | None, x: Tensor) -> Sequence[int]:
    return range(x.ndim) if axes is None else normal_axes(ints(axes), x.ndim)


def _padded_shape(x: Tensor, margins: Margins) -> list[int]:
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    require(min(shape, default=0) >= 0, "its pads remove more than an axis holds")
    return shape


def _cropped(x: Tensor, margins: Margins) -> Tensor:
    kept = (slice(max(-before, 0), after if after < 0 else None) for before, after in margins)
    return x[subscript(kept)]


def _padded_with(x: Tensor, margins: Margins, value: Tensor) -> Tensor:
    result = filled(_padded_shape(x, margins), value)
    interior = _cropped(result, [(-before, -after) for before, after in margins])
    interior[...] = _cropped(x, margins)
    return result


def _padded_from_itself(
    x: Tensor, margins: Margins, source: Callable[[Tensor, int], Tensor]
) -> Tensor:
    shape = _padded_shape(x, margins)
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
