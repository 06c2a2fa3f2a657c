"""Ops that read an image at places that a tensor gives: grids, offsets and regions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.images import FEW_CHANNELS, channels_last
from graphrun.compiler.lowering.launches import launch, needs
from graphrun.compiler.lowering.lines import flattened
from graphrun.compiler.lowering.rules.convolution import conv
from graphrun.compiler.lowering.rules.indexing import counting
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.sizes import maximum, round_up, surely_equal
from graphrun.kernels import sampling
from graphrun.kernels.language import DOUBLE, INT
from graphrun.kernels.sampling import SampleMode
from graphrun.ops.common import sizes, with_size
from graphrun.ops.windows import SlidingWindow, conv_window

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# The kernel's code grows with the number of pixels around a place.
_MOST_CORNERS = 256


@rule("GridSample")
def grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int
) -> Array:
    needs(mode in _TAPS and padding_mode in ("zeros", "border", "reflection"))
    needs(x.ndim > 2 and grid.ndim == x.ndim)
    (batch, channels), space, rank = x.shape[:2], grid.shape[1:-1], x.ndim - 2
    needs(grid.shape[0] == batch and grid.shape[-1] == rank)
    needs((corners := _TAPS[mode] ** rank) <= _MOST_CORNERS, "it has too many axes")
    if grid.dtype != DOUBLE and (x.dtype == DOUBLE or (corners > 1 and x.dtype.kind in "biu")):
        grid = grid.astype(DOUBLE)
    image, count = x if corners > 1 else x.bits, math.prod(space)
    # To transpose the image costs about as much as to gather all of it.
    is_worth_turning = corners * typical(count) >= typical(math.prod(x.shape[2:]))
    along_channels = typical(channels) >= FEW_CHANNELS and (
        surely_equal(x.strides[1], 1) or is_worth_turning
    )
    order = (0, *range(2, x.ndim), 1) if along_channels else None
    out = empty((batch, channels, *space), image.dtype, order)
    places = [flattened(grid[:, None, ..., at], 2, x.ndim) for at in reversed(range(rank))]
    rows = out.view((batch, channels, count), (*out.strides[:2], out.strides[-1]))
    how = SampleMode(mode, padding_mode, bool(align_corners))
    _sample(
        rows,
        _with_adjacent_channels(image) if along_channels else image,
        places,
        how,
        along_channels,
    )
    return out.bits_as(x.dtype)


def _with_adjacent_channels(x: Array) -> Array:
    return channels_last(x).with_dense_rows().moveaxis(-1, 1)


def _sample(
    out: Array, image: Array, places: Sequence[Array], how: SampleMode, along_channels: bool
) -> None:
    """Sample `image` [*outer, channels, *space] into `out` [*outer, channels, places]."""
    first, channels = out.ndim - 1, maximum(out.shape[-2], 1)
    corners = _TAPS[how.mode] ** (image.ndim - first)
    launch(
        sampling.sample,
        [out, image.view((*out.shape[:-2], 2, 2), (*image.strides[:first], 1)), *places],
        image.shape[first:],
        image.strides[first:],
        block=(channels, round_up(maximum(8192 // channels, 1), 16)),
        cycles=out.size * corners // (8 if along_channels else 1),
        how=how,
        along_channels=along_channels,
    )


@rule("AffineGrid")
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    needs(size.shape in ((4,), (5,)))
    batch, _, *space = sizes("size", size.elements)
    rank, rows = len(space), math.prod(space[:-1])
    needs(theta.shape == (batch, rank, rank + 1))
    # A plane for each coordinate, which is how GridSample reads them.
    out = empty((batch, rank, *space), theta.dtype)
    launch(
        sampling.affine_grid,
        [
            out.view((batch, rank, rows, space[-1]), (*out.strides[:2], *out.strides[-2:])),
            theta.with_dense_rows()[:, :, None],
        ],
        tuple(space),
        block=(32, 1024),
        cycles=out.size,
        align_corners=bool(align_corners),
    )
    return out.moveaxis(1, -1)


@rule("DeformConv")
def deform_conv(
    x: Array,
    weights: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Array:
    """Sample each tap of each window. With the taps as one more axis, a convolution is left."""
    window = conv_window(x.shape, weights.shape, group=group, **geometry)
    (batch, channels), taps, rank = x.shape[:2], window.taps, window.rank
    needs(offset_group > 0 and channels % offset_group == 0)
    needs(offset.shape == (batch, offset_group * taps * rank, *window.output))
    needs(mask is None or mask.shape == (batch, offset_group * taps, *window.output))
    outer, area = (batch, offset_group, taps), math.prod(window.output)
    shifts = offset.reshape(batch, offset_group, *window.kernel, rank, *window.output)
    places = [_shifted(shifts, window, axis) for axis in range(rank)] + ([mask] if mask else [])
    depth, width = channels // group, channels // offset_group
    samples = empty((batch, *window.output, taps, channels), x.dtype)
    image = _with_adjacent_channels(x)
    _sample(
        samples.view(
            (*outer, width, area), (samples.strides[0], width, channels, 1, taps * channels)
        ),
        image.view(
            (*outer, width, *window.input), (image.strides[0], width, 0, 1, *image.strides[2:])
        ),
        [each.reshape(*outer, 1, area) for each in places],
        SampleMode("linear", "zeros", None),
        along_channels=True,
    )
    filters = weights.reshape(weights.shape[0], depth, *[1] * rank, taps)
    return conv(samples.moveaxis(-1, 1), filters, bias, group=group)[..., 0]


def _shifted(shifts: Array, window: SlidingWindow, axis: int) -> Array:
    """Each tap's coordinate along an axis. `shifts` is [batch, group, *kernel, axis, *output]."""
    rank, ones = window.rank, (1,) * 2 * window.rank
    tap = counting(window.kernel[axis]).reshape(with_size(ones, axis, window.kernel[axis]))
    output = counting(window.output[axis]).reshape(
        with_size(ones, rank + axis, window.output[axis])
    )
    numbers = (
        constant(each[axis], INT) for each in (window.dilations, window.strides, window.before)
    )
    shift = shifts[(slice(None),) * (2 + rank) + (axis,)]
    return apply(sampling.deformed_place, shift, tap, output, *numbers)


@rule("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> Array:
    needs(mode in ("avg", "max") and sampling_ratio >= 0)
    needs(coordinate_transformation_mode in ("half_pixel", "output_half_pixel"))
    needs(rois.ndim == 2 and rois.shape[1] == 4 and batch_indices.shape == rois.shape[:1])
    return _pooled_regions(
        sampling.roi_align,
        x,
        rois.with_dense_rows(),
        batch_indices,
        (output_height, output_width),
        spatial_scale,
        sampling_ratio,
        is_max=mode == "max",
        is_half_pixel=coordinate_transformation_mode == "half_pixel",
    )


@rule("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    needs(rois.ndim == 2 and rois.shape[1] == 5)
    rois = rois.with_dense_rows()
    return _pooled_regions(
        sampling.max_roi_pool, x, rois[:, 1:], rois[:, 0], pooled_shape, spatial_scale
    )


def _pooled_regions(
    kernel: Callable[..., None],
    x: Array,
    boxes: Array,
    images: Array,
    bins: Ints,
    scale: float,
    *arguments: int,
    **options: Any,
) -> Array:
    needs(x.ndim == 4 and len(bins) == 2 and min(bins) > 0 and math.prod(x.shape[2:]) > 0)
    image, count, channels = channels_last(x), boxes.shape[0], x.shape[1]
    # A bin reads about 16 pixels. For a few regions, to gather those beats a transposition.
    if 16 * typical(count) * math.prod(bins) >= typical(math.prod(x.shape[2:])):
        image = image.with_dense_rows()
    out = empty((count, channels, *bins), x.dtype, (0, 2, 3, 1))
    launch(
        kernel,
        [
            out.view((count * bins[0], bins[1]), out.strides[2:]),
            image.view((2, 2), (1, image.strides[-1])),
        ],
        *arguments,
        image.shape[:3],
        image.strides[:3],
        boxes,
        images,
        (boxes.strides[0], images.strides[0]),
        bins,
        float(scale),
        size=(count * bins[0], channels),
        block=(1, maximum(channels, 1)),
        cycles=count * math.prod(bins) * (channels + 100),
        may_trap=True,
        **options,
    )
    return out
