"""Resizing and sampling images, and torchvision's ops on boxes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.shapes import meshgrid
from graphrun.importers.pytorch.ops.table import (
    Precise,
    Size,
    aten,
)
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType
from graphrun.ops.portable import sliced, swapped


def _ratio(b: Builder, old: Any, new: Any, scale: float | None, dtype: DType) -> Var:
    """How many input pixels one output pixel spans. A scale that is given counts, not the sizes."""
    return (
        c.tensor(b, 1 / scale, dtype)
        if scale
        else c.tensor(b, old, dtype) / c.tensor(b, new, dtype)
    )


def _nearest(b: Builder, x: Var, axis: int, new: Any, scale: float | None, is_exact: bool) -> Var:
    """In float32 as in PyTorch, since rounding decides between neighbours."""
    old, at = c.size(b, x, axis), c.count_to(b, new).astype(np.float32)
    places = int64(b.Floor((at + 0.5 * is_exact) * _ratio(b, old, new, scale, c.FLOAT32)))
    return b.Gather(x, b.Min(places, old - 1), axis=axis)


def _filtered(
    b: Builder,
    x: Var,
    axis: int,
    new: Any,
    scale: float | None,
    mode: str,
    corners: bool,
    smooths: bool,
) -> Var:
    """Resize one axis by a matrix of weights. With `smooths`, the filter widens to antialias."""
    old, dtype = c.size(b, x, axis), c.dtype_of(x)
    ratio = _ratio(b, old, new, scale, dtype)
    if corners:
        ratio = _ratio(b, old - 1, c.most(b, new - 1, 1), None, dtype) * c.tensor(
            b, c.least(b, new - 1, 1), dtype
        )
    at = c.count_to(b, new).astype(dtype)
    centers = at * ratio if corners and not smooths else (at + 0.5) * ratio - 0.5
    # The plain filters repeat the edge. The wide ones leave out what lies beyond it.
    places = c.count_to(b, old) if smooths else b.Range(-2, old + 3, 1)
    gap = abs(b.Unsqueeze(places.astype(dtype), [1]) - centers) / (
        b.Max(ratio, 1) if smooths else 1
    )
    weights, a = b.Relu(1 - gap), -0.5 if smooths else -0.75
    if mode == "cubic":
        far = b.Where(gap < 2, (((gap - 5) * gap + 8) * gap - 4) * a, 0)
        weights = b.Where(gap < 1, ((a + 2) * gap - (a + 3)) * gap * gap + 1, far)
    y = b.Gather(c.moved(b, x, [axis], [-1]), b.Clip(places, 0, old - 1), axis=-1)
    return c.moved(b, y @ (weights / c.total(b, weights, [0])), [-1], [axis])


def _add_upsampling(name: str, mode: str, variant: bool = False) -> None:
    """The `variant` of a nearest mode is the exact one, and that of any other antialiases."""

    @aten(name)
    def upsample(
        b: Builder,
        x: Precise,
        output_size: list[Size] | None,
        align_corners: bool = False,
        scale_factors: list[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Var:
        require(c.is_float(x) or mode == "nearest", "it is supported only on floats.")
        old = c.shape(b, x)[2:]
        given: Any = scale_factors or [scales_d, scales_h, scales_w or scales][-len(old) :]
        wide = np.dtype(np.float64)
        new = output_size or [
            int(n * f) if isinstance(n, int) else int64(n.astype(wide) * f)
            for n, f in zip(old, given, strict=True)
        ]
        whole = [
            _whole_factor(*axis, bool(output_size)) for axis in zip(old, new, given, strict=True)
        ]
        grid = (
            "asymmetric"
            if mode == "nearest"
            else "align_corners"
            if align_corners
            else "half_pixel"
        )
        resize = partial(b.Resize, x, None, mode=mode, coordinate_transformation_mode=grid)
        if mode == "nearest" and all(whole):
            return resize(np.array([1, 1, *whole], np.float32), nearest_mode="floor")
        if mode != "nearest" and not variant and all(whole):
            return resize(np.array([1, 1, *whole], np.float32))
        if mode != "nearest" and not variant and (align_corners or not any(given)):
            return resize(None, [*c.shape(b, x)[:2], *new])
        for axis, (size, scale) in enumerate(zip(new, given, strict=True), 2):
            if mode == "nearest":
                x = _nearest(b, x, axis, size, scale, variant)
            else:
                x = _filtered(b, x, axis, size, scale, mode, align_corners, variant)
        return x


def _whole_factor(old: Any, new: Any, scale: float | None, is_sized: bool) -> int | None:
    """The factor by which an axis grows, if it is surely a whole number."""
    if type(old) is type(new) is int and old:
        return new // old if new % old == 0 and scale in (None, new // old) else None
    return int(scale) if scale and scale % 1 == 0 and not is_sized else None


for _count in (1, 2, 3):
    _add_upsampling(f"upsample_nearest{_count}d", "nearest")
    _add_upsampling(f"_upsample_nearest_exact{_count}d", "nearest", variant=True)
_add_upsampling("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
_add_upsampling("upsample_bicubic2d", "cubic")
_add_upsampling("_upsample_bilinear2d_aa", "linear", variant=True)
_add_upsampling("_upsample_bicubic2d_aa", "cubic", variant=True)


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(
    b: Builder,
    x: Precise,
    grid: Precise,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Var:
    require({interpolation_mode, padding_mode} <= {0, 1, 2}, "its mode is unknown.")
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@aten("affine_grid_generator")
def affine_grid(b: Builder, theta: Precise, size: list[Size], align_corners: bool) -> Var:
    """An axis of one pixel lies at 0, which ONNX's op does not agree with."""
    lines = []
    for length in size[2:]:
        count = c.tensor(b, length, theta.dtype)
        doubled = 2 * c.count_to(b, length).astype(c.dtype_of(theta)) + 1 - count
        lines.append(doubled / (b.Max(count - 1, 1) if align_corners else count))
    coordinates = meshgrid(b, lines)[::-1]
    points = arrays.pack(b, [*coordinates, c.full(b, size[2:], 1, theta.dtype)], -1)
    return points @ c.unsqueeze(b, swapped(b, theta), range(1, len(lines)))


@aten("torchvision.nms")
def nms(b: Builder, dets: Var, scores: Var, iou_threshold: float) -> Var:
    boxes = b.Unsqueeze(dets.astype(np.float32), [0])
    scores = b.Unsqueeze(scores.astype(np.float32), [0, 1])
    most = [c.size(b, dets, 0)]
    return b.Gather(b.NonMaxSuppression(boxes, scores, most, [float(iou_threshold)]), 2, axis=1)


@aten("torchvision.roi_align")
def roi_align(
    b: Builder,
    x: Precise,
    rois: Precise,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Var:
    return b.RoiAlign(
        x,
        sliced(b, rois, 1, 1),
        int64(b.Gather(rois, 0, axis=1)),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(spatial_scale),
    )
