"""Resize and Upsample, one axis at a time."""

from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import NARROW_FLOATS, dtype_name
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import Ints, Shape, Shaped, ints, normal_axes
from graphrun.ops.operands import check_rank
from graphrun.ops.registry import Trait, op, shape_function
from graphrun.ops.resampling import (
    AxisTaps,
    resize_taps,
    scaled_length,
    simple_fraction,
    upsample_taps,
)


@op("Resize", Trait.KEEPS_RANK, since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    extrapolation_value: float = 0.0,
    **attributes: Any,
) -> Tensor:
    return resampled(x, resize_taps(x.shape, roi, scales, sizes, **attributes), extrapolation_value)


@shape_function(resize)
def resized_shape(
    x: Shaped,
    roi: Ints | None = None,
    scales: Any = None,
    sizes: Ints | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    coordinate_transformation_mode: str = "",
    **_: Any,
) -> Shape:
    lengths: list[Any] = [] if sizes is None else ints(sizes)
    chosen = normal_axes(axes or range(x.ndim), x.ndim)
    if lengths:
        require(keep_aspect_ratio_policy == "stretch", "it keeps the aspect ratio")
    elif coordinate_transformation_mode == "tf_crop_and_resize":
        lengths = [None] * len(chosen)
    else:
        factors = zip(chosen, map(simple_fraction, ints(scales)), strict=True)
        lengths = [scaled_length(x.shape[axis], factor) for axis, factor in factors]
    return tuple((dict(enumerate(x.shape)) | dict(zip(chosen, lengths, strict=True))).values())


@op("Resize", since=10)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    return resampled(x, upsample_taps(x.shape, scales, mode=mode))


@op("Upsample", Trait.KEEPS_RANK, since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    require((scales >= 1).all(), "its scales must be at least 1. To shrink, use Resize")
    return resize_by_scales(x, scales, mode=mode)


@op("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: tuple[float, ...], mode: str) -> Tensor:
    return upsample(x, np.array(scales, np.float32), mode=mode)


@shape_function(resize_by_scales, upsample, upsample_by_attribute)
def upsampled_shape(x: Shaped, scales: Any, *, mode: str) -> Shape:
    return resized_shape(x, scales=scales)


@op("Upsample", since=1)
def upsample_image(x: Tensor, *, height_scale: float, width_scale: float, mode: str) -> Tensor:
    check_rank("input", x, 4)
    mode = "linear" if mode == "bilinear" else mode
    return upsample_by_attribute(x, scales=(1, 1, height_scale, width_scale), mode=mode)


def resampled(x: Tensor, plan: list[AxisTaps], extrapolation_value: float = 0.0) -> Tensor:
    sizes = {taps.axis: taps.size for taps in plan}
    y = x if all(taps.weights is None for taps in plan) else as_fractional(x)
    reserve([sizes.get(axis, size) for axis, size in enumerate(x.shape)], y.itemsize)
    # Gathering along the last axis is slowest, so it is done when the tensor is smallest.
    shrinking = [taps for taps in plan if taps.size < x.shape[taps.axis]]
    for taps in shrinking + [taps for taps in reversed(plan) if taps not in shrinking]:
        y = _along_axis(y, taps)
    y = rounded_to(y, x)
    for taps in plan:
        if taps.outside is not None and taps.outside.any():
            fill = "" if x.dtype.kind == "O" else rounded_to(np.array(extrapolation_value), x)
            y[(slice(None),) * taps.axis + (taps.outside,)] = fill
    return y


def _along_axis(x: Tensor, taps: AxisTaps) -> Tensor:
    y = x.take(taps.indices[:, 0], taps.axis)
    if taps.weights is None:
        return y
    trailing = (1,) * (x.ndim - 1 - taps.axis)
    weights = taps.weights.T.astype(x.dtype).reshape(-1, taps.size, *trailing)
    y *= weights[0]
    for indices, weight in zip(taps.indices.T[1:], weights[1:], strict=True):
        check_deadline()
        term = x.take(indices, taps.axis)
        term *= weight
        y += term
    return y


def as_fractional(x: Tensor) -> Tensor:
    """`x` in a dtype that can hold a weighted mean of its elements."""
    require(x.dtype.kind != "O", f"it cannot interpolate {dtype_name(x.dtype)}. Use mode 'nearest'")
    if x.dtype in NARROW_FLOATS:
        return x.astype(np.float32)
    return x.astype(np.float64) if x.dtype.kind in "biu" else x


def rounded_to(y: Tensor, like: Tensor) -> Tensor:
    """`y` as the nearest values that `like`'s dtype has."""
    if y.dtype != like.dtype and like.dtype.kind == "b":
        return y >= 0.5
    if y.dtype != like.dtype and like.dtype.kind in "iu":
        # The sum rounds off the noise that would break ties, whichever axis was resized first.
        bounds, snap = np.iinfo(like.dtype), 1.5 * 2**20
        whole = np.rint(y + snap - snap).clip(bounds.min, None)
        return np.where(whole >= bounds.max, bounds.max, whole.astype(like.dtype))
    return y.astype(like.dtype, copy=False)
