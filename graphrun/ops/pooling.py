"""Pools. Each reduces one spatial axis at a time, so a k x k kernel costs 2k passes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import Shape, Shaped, sizes
from graphrun.ops.operands import accurate_sum, check_indices, check_shape
from graphrun.ops.patches import padded, patches
from graphrun.ops.registry import Trait, op, shape_function
from graphrun.ops.windows import Sizes, SlidingWindow, sliding_window, transposed_window

# How many elements of wide windows are combined between two looks at the deadline.
_TAPS_AT_ONCE = 1 << 26


def _window(x: Shaped, kernel_shape: Sizes, geometry: Mapping[str, Any]) -> SlidingWindow:
    return sliding_window(x.shape[2:], kernel_shape, at_least_one=True, **geometry)


def pooled(x: Tensor, window: SlidingWindow, combine: np.ufunc, identity: float) -> Tensor:
    """Each window's elements, combined. Padding holds `identity`."""
    if 0 in window.output:
        return np.empty(x.shape[:2] + window.output, x.dtype)
    window = window.trimmed()
    x = padded(x, window.before, window.reach_after, identity)
    for at, extent in enumerate(window.extents):
        axis, count, stride = at + 2, window.output[at], window.strides[at]
        starts = (slice(None),) * axis + (slice(0, count * stride, stride),)
        taps = sliding_window_view(x, extent, axis)[starts][..., :: window.dilations[at]]
        x = _combine_taps(taps, combine)
    return x


def _combine_taps(taps: Tensor, combine: np.ufunc) -> Tensor:
    """Reduce the last axis. NumPy does that slowly when the axis is short."""
    count = taps.shape[-1]
    if count == 1 or count > 32:
        step = max(1, _TAPS_AT_ONCE // max(taps[..., 0].size, 1))
        result = combine.reduce(taps[..., :step], axis=-1)
        for start in range(step, count, step):
            check_deadline()
            combine(result, combine.reduce(taps[..., start : start + step], axis=-1), out=result)
        return result
    result = combine(taps[..., 0], taps[..., 1])
    for tap in range(2, count):
        check_deadline()
        combine(result, taps[..., tap], out=result)
    return result


@op("MaxPool", Trait.EXACT, widen=True)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    storage_order: int = 0,
    output_count: int = 1,
    **geometry: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    require(storage_order in (0, 1), f"its storage_order must be 0 or 1, not {storage_order}")
    window = _window(x, kernel_shape, geometry)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    y = pooled(x, window, np.maximum, lowest)
    return y if output_count == 1 else (y, _argmax_indices(x, y, window, storage_order))


def _argmax_indices(x: Tensor, y: Tensor, window: SlidingWindow, column_major: int) -> Tensor:
    """Where in the flattened `x` each window first holds its maximum; -1 if it is all padding."""
    window = window.trimmed() if y.size else window
    area = math.prod(window.input)
    reserve((max(y.size, area),), 8)
    places = np.arange(area).reshape((1, 1, *window.input), order="F" if column_major else "C")
    values, places = patches(x, window), patches(places, window, fill=-1)
    found = np.full(y.shape, -1, np.int64)
    has_nan = bool(np.isnan(y).any())
    for tap in np.ndindex(window.kernel):
        check_deadline()
        value, place = values[:, :, *tap], places[:, :, *tap]
        is_maximum = (value == y) | np.isnan(value) if has_nan else value == y
        found = np.where(is_maximum & (found < 0), place, found)
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * window.rank)
    return np.where(found < 0, found, found + planes * area)


@op("AveragePool", Trait.SUMS, since=19, widen=True)
def average_pool(
    x: Tensor, *, kernel_shape: Sizes, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    window = _window(x, kernel_shape, geometry)
    total = pooled(x, window, np.add, 0)
    total /= window_counts(window, bool(count_include_pad)).astype(x.dtype)
    return total


@op("AveragePool", widen=True)
def average_pool_before_19(x: Tensor, *, kernel_shape: Sizes, **attributes: Any) -> Tensor:
    """onnxruntime then counts all of a kernel that is larger than its input as padding."""
    if not attributes.pop("count_include_pad", 0):
        return average_pool(x, kernel_shape=kernel_shape, **attributes)
    if attributes.get("ceil_mode"):
        return average_pool(x, kernel_shape=kernel_shape, count_include_pad=1, **attributes)
    return pooled(x, _window(x, kernel_shape, attributes), np.add, 0) / math.prod(kernel_shape)


def window_counts(window: SlidingWindow, include_pads: bool) -> Tensor:
    """What AveragePool divides each window by.

    The standard's text leaves open whether the overhang of `ceil_mode` is padding. Models from
    PyTorch need it left out. PyTorch has no dilated pool, and there ONNX's own test counts it.
    """
    reserve(window.output, 8)
    after = window.reach_after if max(window.dilations) > 1 else window.after
    counts = np.ones((), np.int64)
    for at, (size, dilation) in enumerate(zip(window.input, window.dilations, strict=True)):
        starts = np.arange(window.output[at]) * window.strides[at] - window.before[at]
        low, high = (-window.before[at], size + after[at]) if include_pads else (0, size)
        first = np.maximum(-((starts - low) // dilation), 0)
        stop = np.minimum(-((starts - high) // dilation), window.kernel[at])
        counts = np.multiply.outer(counts, np.maximum(stop - first, 0))
    return counts


@op("LpPool", widen=True)
def lp_pool(x: Tensor, *, kernel_shape: Sizes, p: float, **geometry: Any) -> Tensor:
    window = _window(x, kernel_shape, geometry)
    return pooled(_powers(x, p), window, np.add, 0) ** (1 / p)


@shape_function(max_pool, average_pool, average_pool_before_19, lp_pool)
def pooled_shape(x: Shaped, *, kernel_shape: Sizes, **attributes: Any) -> Shape:
    others = ("count_include_pad", "p", "storage_order")
    geometry = {name: value for name, value in attributes.items() if name not in others}
    return x.shape[:2] + _window(x, kernel_shape, geometry).output


def _powers(x: Tensor, p: float) -> Tensor:
    require(p > 0, f"its p must be positive, not {p}")
    return np.abs(x) ** p


@op("GlobalMaxPool", Trait.EXACT, Trait.REDUCES, widen=True)
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(_spatial_axes(x), keepdims=True, initial=-np.inf)


@op("GlobalAveragePool", Trait.SUMS, Trait.REDUCES, widen=True)
def global_average_pool(x: Tensor) -> Tensor:
    return accurate_sum(x, _spatial_axes(x)) / math.prod(x.shape[2:])


@op("GlobalLpPool", Trait.REDUCES, widen=True)
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return accurate_sum(_powers(x, p), _spatial_axes(x)) ** (1 / p)


def _spatial_axes(x: Tensor) -> Sizes:
    require(x.ndim >= 2, "its input needs a batch axis and a channel axis")
    reserve(x.shape[:2], x.itemsize)
    return tuple(range(2, x.ndim))


@op("MaxUnpool", Trait.MOVES, since=9)
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **geometry: Any
) -> Tensor:
    check_shape("indices", indices, x.shape)
    shape = unpooled_shape(x, output_shape, **geometry)
    reserve(shape, x.itemsize)
    y = np.zeros(shape, x.dtype)
    check_indices("indices", indices, y.size)
    y.reshape(-1)[indices] = x
    return y


def unpooled_shape(
    x: Shaped,
    output_shape: Tensor | None,
    *,
    kernel_shape: Sizes,
    strides: Sizes | None,
    pads: Sizes | None,
) -> Shape:
    """The shape of MaxUnpool's output."""
    pads = pads if output_shape is None else None
    window = transposed_window(x.shape[2:], kernel_shape, strides=strides, pads=pads)
    if output_shape is None:
        return x.shape[:2] + window.output
    shape = tuple(sizes("output_shape", output_shape))
    require(
        len(shape) == x.ndim and shape[:2] == x.shape[:2],
        f"its output_shape {list(shape)} must have its input's rank, batch and channels",
    )
    return shape
