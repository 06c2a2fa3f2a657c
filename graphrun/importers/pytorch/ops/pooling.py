"""Pools with fixed windows, adaptive pools, and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphrun.errors import require
from graphrun.importers import windows
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.reductions import amax, extreme_index
from graphrun.importers.pytorch.ops.table import (
    Precise,
    Size,
    aten,
)
from graphrun.ir.builder import Builder, Var


def _window(
    count: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1
) -> windows.Window:
    kernel, steps, gaps, pads = (
        c.per_axis(x, count) for x in (kernel, stride or kernel, dilation, padding)
    )
    return windows.Window(kernel, steps, gaps, [(pad, pad) for pad in pads])


def _overhang(b: Builder, pad: int, length: Any, span: int, step: int) -> Any:
    """How far `ceil_mode` reaches past the padding. Its last window starts before that padding."""
    count = c.quotient(b, length + (2 * pad - span + step - 1), step)
    last = c.least(b, count, c.quotient(b, length + (pad - 1), step)) * step
    return c.most(b, last + (span - 2 * pad) - length, 0)


def _margins(b: Builder, x: Var, window: windows.Window, ceil_mode: bool) -> list[Any]:
    """For each spatial axis: the pad before it, and all that the windows reach after it."""
    axes: Any = zip(c.shape(b, x)[2:], window.spans, window.strides, window.padding, strict=True)
    return [(pad, pad + (_overhang(b, pad, *axis) if ceil_mode else 0)) for *axis, (pad, _) in axes]


def _padded(b: Builder, x: Var, margins: Sequence[Any], value: float) -> Var:
    return b.Pad(x, [pair[side] for side in (0, 1) for pair in [(0, 0), (0, 0), *margins]], value)


def _max_pool(b: Builder, window: windows.Window, ceil_mode: bool, x: Var) -> tuple[Var, Var]:
    """The values, and their indices within each channel."""
    require(c.is_float(x), "it is supported only on floats.")
    margins, sizes = _margins(b, x, window, ceil_mode), c.shape(b, x)[2:]
    pairs = zip(margins, window.kernel, strict=True)
    if all(isinstance(high, int) and high < n for (_, high), n in pairs):
        pads = [pair[side] for side in (0, 1) for pair in margins]
        _, places = b.MaxPool(x, pads=pads, outputs=2, **window.attributes)
        return windows.max_pool(b, x, replace(window, padding=margins)), places % c.product(sizes)
    # onnxruntime takes only fixed pads that are smaller than the kernel.
    numbers = c.reshape(b, c.count_to(b, c.product(sizes)), [1, 1, *sizes])
    padded, numbers = _padded(b, x, margins, -math.inf), c.flat(b, _padded(b, numbers, margins, 0))
    values, places = _max_pool(
        b, _window(len(sizes), window.kernel, window.strides, 0, window.dilations), False, padded
    )
    return values, b.Gather(numbers, places)


def _add_pools(count: int) -> None:
    @aten(f"max_pool{count}d max_pool{count}d_with_indices")
    def max_pool(
        b: Builder,
        x: Precise,
        kernel_size: list[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Var, Var]:
        window = _window(count, kernel_size, stride, padding, dilation)
        return c.batched(b, count + 2, partial(_max_pool, b, window, ceil_mode), x)

    @aten(f"avg_pool{count}d")
    def avg_pool(
        b: Builder,
        x: Precise,
        kernel_size: list[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Var:
        require(c.is_float(x), "it is supported only on floats.")
        window = _window(count, kernel_size, stride, padding)

        def pool(y: Var) -> Var:
            if not (ceil_mode or divisor_override):
                return windows.average_pool(b, y, window, count_include_pad)
            margins, plain = _margins(b, y, window, ceil_mode), replace(window, padding="VALID")
            mean = windows.average_pool(b, _padded(b, y, margins, 0), plain)
            if divisor_override:
                return mean * (math.prod(window.kernel) / divisor_override)
            counted = c.full(b, [1, 1, *c.shape(b, y)[2:]], 1, y.dtype)
            if count_include_pad:
                counted = _padded(b, counted, window.padding, 1)
                margins = [(0, high - low) for low, high in margins]
            return mean / windows.average_pool(b, _padded(b, counted, margins, 0), plain)

        return c.batched(b, count + 2, pool, x)

    @aten(f"adaptive_avg_pool{count}d" + f" _adaptive_avg_pool{count}d" * (count > 1))
    def adaptive_avg_pool(b: Builder, x: Precise, output_size: list[Size]) -> Var:
        sizes, axes = c.per_axis(output_size, count), range(rank_of(x) - count, rank_of(x))
        if sizes == [1] * count:
            return c.mean(b, x, axes, keep=True)
        pairs = list(zip(c.shape(b, x)[-count:], sizes, strict=True))
        if all(type(old) is type(new) is int and old % new == 0 for old, new in pairs):
            return avg_pool(b, x, [old // new for old, new in pairs])
        for axis, size in zip(axes, sizes, strict=True):
            places, is_inside = _adaptive_windows(b, c.size(b, x, axis), size)
            is_inside = c.unsqueeze(b, is_inside, range(2, rank_of(x) - axis + 1))
            sums = c.total(b, b.Where(is_inside, b.Gather(x, places, axis=axis), 0), [axis + 1])
            x = sums / c.total(b, is_inside.astype(c.dtype_of(x)), [1])
        return x

    @aten(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(b: Builder, x: Precise, output_size: list[Size]) -> tuple[Var, Var]:
        sides = c.shape(b, x)[-count:]
        numbers = c.like(b, c.reshape(b, c.count_to(b, c.product(sides)), sides), x)
        for back, size in enumerate(c.per_axis(output_size, count)[::-1], 1):
            axis, (places, _) = rank_of(x) - back, _adaptive_windows(b, sides[-back], size)
            x, numbers = (b.Gather(y, places, axis=axis) for y in (x, numbers))
            best = extreme_index(b, "ArgMax", x, axis + 1, keep=True)
            numbers = b.Squeeze(b.GatherElements(numbers, best, axis=axis + 1), [axis + 1])
            x = amax(b, x, [axis + 1])
        return x, numbers

    @aten(f"max_unpool{count}d" * (count > 1))
    def max_unpool(
        b: Builder,
        x: Var,
        indices: Var,
        output_size: list[Size],
        stride: Any = None,
        padding: Any = None,
    ) -> Var:
        front = c.shape(b, x)[:-count]
        values, places = (c.reshape(b, y, [*front, -1]) for y in (x, indices))
        blank = c.full(b, [*front, c.product(output_size)], 0, x.dtype)
        return c.reshape(b, b.ScatterElements(blank, places, values, axis=-1), front + output_size)


def _adaptive_windows(b: Builder, length: Any, count: Any) -> tuple[Var, Var]:
    """A row of indices for each window, filled up with its last; and which of them are its own."""
    at = b.Unsqueeze(c.count_to(b, count), [1])
    starts, ends = at * length / count, ((at + 1) * length + (count - 1)) / count
    places = starts + c.count_to(b, b.ReduceMax(ends - starts, keepdims=0))
    return b.Min(places, ends - 1), places < ends


for _count in (1, 2, 3):
    _add_pools(_count)
