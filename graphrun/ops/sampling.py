"""Reading an image at fractional places that a tensor gives: GridSample and DeformConv."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.common import choose, sizes
from graphrun.ops.convolution import with_bias
from graphrun.ops.linalg import matmul
from graphrun.ops.operands import check_shape
from graphrun.ops.patches import padded
from graphrun.ops.registry import op
from graphrun.ops.resampling import cubic_weight
from graphrun.ops.resize import as_fractional
from graphrun.ops.windows import conv_window

# Along one axis: the whole-numbered neighbours of some places, each with its weights.
Neighbours: TypeAlias = Sequence[tuple[Tensor, Tensor | None]]


def _nearest(at: Tensor) -> Neighbours:
    return [(np.rint(at), None)]


def _linear(at: Tensor) -> Neighbours:
    below = np.floor(at)
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def _cubic(at: Tensor) -> Neighbours:
    below = np.floor(at)
    return [(below + step, cubic_weight(at - below - step, -0.75)) for step in (-1, 0, 1, 2)]


_MODES = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}


def _interpolated(x: Tensor, axes: Sequence[Neighbours]) -> Tensor:
    """`x` [batch, channels, *space] at places [batch, count], as [batch, count, channels].

    Neighbours outside `x` are zero: they read a frame that is put around it.
    """
    frame = (1,) * len(axes)
    reserve((*axes[0][0][0].shape, x.shape[1]), x.itemsize)
    framed = padded(x, frame, frame)
    area = math.prod(framed.shape[2:])
    pixels = np.moveaxis(framed, 1, -1).reshape(len(x) * area, x.shape[1]).copy()
    offsets = [
        [(_framed_index(index, size) * math.prod(framed.shape[at + 3 :]), w) for index, w in taps]
        for at, (size, taps) in enumerate(zip(x.shape[2:], axes, strict=True))
    ]
    first_pixel = np.arange(len(x))[:, None] * area

    def term(corner: Neighbours) -> Tensor:
        check_deadline()
        values = pixels.take(sum((offset for offset, _ in corner), first_pixel), axis=0)
        if weights := [weight for _, weight in corner if weight is not None]:
            values *= np.asarray(math.prod(weights))[..., None]
        return values

    terms = map(term, itertools.product(*offsets))
    total = next(terms)
    for values in terms:
        total += values
    return total


def _framed_index(index: Tensor, size: int) -> Tensor:
    """Clamp an index to the padded image. Unlike `clip`, `fmax` and `fmin` also clamp NaN."""
    return np.fmin(np.fmax(index, -1), size).astype(np.intp) + 1


def _reflected(index: Tensor, size: int, align_corners: int) -> Tensor:
    """Mirror an index about the centres of the edge pixels, or about their outer edges."""
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    index = index - np.floor(index / period) * period
    return np.where(index < size, index, period - index - (not align_corners))


@op("GridSample", since=20, widen=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    neighbours = choose("mode", mode, _MODES)
    paddings: dict[str, Callable[[Tensor, int], Tensor]] = {
        "zeros": lambda index, size: index,
        "border": lambda index, size: index.clip(0, size - 1),
        "reflection": partial(_reflected, align_corners=align_corners),
    }
    pad = choose("padding_mode", padding_mode, paddings)
    require(x.ndim > 2 and grid.ndim == x.ndim, "its input and grid need the same rank, above 2")
    check_shape("grid", grid, (len(x), *grid.shape[1:-1], x.ndim - 2))
    source = x if mode == "nearest" else as_fractional(x)
    places = grid.reshape(len(x), math.prod(grid.shape[1:-1]), x.ndim - 2)
    if source.dtype == np.float64:
        places = places.astype(np.float64)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = places[..., -1 - axis] + 1  # The grid lists the last axis first.
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        # Far outside, only the side matters. This also makes infinity harmless.
        at = at if padding_mode == "reflection" else at.clip(-3, size + 2)
        axes.append([(pad(index, size), weight) for index, weight in neighbours(at)])
    y = _interpolated(source, axes).mT.reshape(x.shape[:2] + grid.shape[1:-1])
    return np.ascontiguousarray(y, x.dtype)


@op("GridSample", since=16, widen=True)
def grid_sample_image(x: Tensor, grid: Tensor, *, mode: str, **attributes: Any) -> Tensor:
    """Before opset 20, it takes only images, and the modes are named for two axes."""
    require(x.ndim == 4, "its input must have rank 4 before opset 20")
    mode = choose("mode", mode, {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"})
    return grid_sample(x, grid, mode=mode, **attributes)


@op("AffineGrid", since=20, widen=True)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    require(size.shape in ((4,), (5,)), "its size must be a vector of 4 or 5 entries")
    batch, _, *space = sizes("size", size)
    rank = len(space)
    check_shape("theta", theta, (batch, rank, rank + 1))
    reserve((max(batch, 1), *(max(length, 1) for length in space), rank + 1), theta.itemsize)
    points = np.ones((*space, rank + 1), theta.dtype)
    for axis, length in enumerate(space):
        span = max(length - 1 if align_corners else length, 1)
        centres = (2 * np.arange(length) - (length - 1)) / span
        points[..., rank - 1 - axis] = centres.reshape((length,) + (1,) * (rank - 1 - axis))
    return (points.reshape(-1, rank + 1) @ theta.mT).reshape(batch, *space, rank)


@op("DeformConv", since=19, widen=True)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Tensor:
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    (batch, channels), taps, area = x.shape[:2], window.taps, math.prod(window.output)
    require(
        offset_group > 0 and channels % offset_group == 0,
        f"its offset_group is {offset_group}, but must divide the {channels} channels",
    )
    check_shape("offset", offset, (batch, offset_group * taps * window.rank, *window.output))
    check_shape("mask", mask, (batch, offset_group * taps, *window.output))
    images = batch * offset_group
    shifts = offset.reshape(images, taps, window.rank, area)
    tap = np.indices(window.kernel, x.dtype).reshape(window.rank, taps, 1)
    output = np.indices(window.output, x.dtype).reshape(window.rank, 1, area)
    axes = []
    for axis, size in enumerate(window.input):
        usual = tap[axis] * window.dilations[axis] + output[axis] * window.strides[axis]
        at = usual - window.before[axis] + shifts[:, :, axis]
        axes.append(_linear(at.clip(-2, size + 1).reshape(images, taps * area)))
    samples = _interpolated(x.reshape(images, channels // offset_group, *window.input), axes)
    if mask is not None:
        samples *= mask.reshape(images, taps * area, 1)
    depth = w.shape[1] * taps
    y = matmul(
        w.reshape(group, len(w) // group, depth), samples.mT.reshape(batch, group, depth, area)
    )
    return with_bias(y.reshape(batch, len(w), *window.output), bias)
