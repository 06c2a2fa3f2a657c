"""Resizing images, whose channels are last."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.importers import arrays
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import size_of

# The steps between two pixels for which TensorFlow keeps the weights of bicubic resizing.
_CUBIC_STEPS = 1024


class _ScaledAxis(NamedTuple):
    """One axis of a resize, from `old` pixels to `new`.

    `outputs` is a column of the numbers below `new`, and `pixels` a row of those below `old`.
    """

    number: int
    old: Var
    new: Var
    outputs: Var
    pixels: Var


@tf_op("ResizeNearestNeighbor")
def resize_nearest(
    b: Builder, x: Var, size: Var, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Var:
    return arrays.resize(b, x, size, "nearest", align_corners, half_pixel_centers)


@tf_op("ResizeBilinear")
def resize_bilinear(
    b: Builder, x: Var, size: Var, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Var:
    return arrays.resize(b, x.astype(np.float32), size, "linear", align_corners, half_pixel_centers)


@tf_op("ResizeBicubic")
def resize_bicubic(
    b: Builder, x: Var, size: Var, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Var:
    """Resize by matrix products, since TensorFlow rounds each position to a table's step."""
    a = -0.5 if half_pixel_centers else -0.75

    def weights(axis: _ScaledAxis) -> Var:
        scale, last = _step(b, axis, align_corners), axis.old - 1
        at = (axis.outputs + 0.5) * scale - 0.5 if half_pixel_centers else axis.outputs * scale
        total = b.constant(0.0)
        for step in (-1, 0, 1, 2):
            tap = b.Floor(at) + step
            d = abs(b.Round((at - b.Floor(at)) * _CUBIC_STEPS) / _CUBIC_STEPS - step)
            hits = b.Equal(axis.pixels, tap if half_pixel_centers else b.Clip(tap, 0, last))
            total += b.Where(hits, _keys_cubic(d, a)[step not in (0, 1)], 0)
        return total / b.ReduceSum(total, [1])

    return _resampled(b, x, size, weights)


@tf_op("ResizeArea")
def resize_area(b: Builder, x: Var, size: Var, *, align_corners: bool = False) -> Var:
    def weights(axis: _ScaledAxis) -> Var:
        outputs, pixels, scale = axis.outputs, axis.pixels, _step(b, axis, align_corners)
        ends = b.Where(pixels < axis.old - 1, pixels + 1, np.inf)  # The last pixel repeats.
        return b.Relu(b.Min(ends, (outputs + 1) * scale) - b.Max(pixels, outputs * scale)) / scale

    return _resampled(b, x, size, weights)


@tf_op("ScaleAndTranslate")
def scale_and_translate(
    b: Builder,
    x: Var,
    size: Var,
    scales: Var,
    shifts: Var,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Var:
    """Resize as `tf.image.resize` does with antialiasing, or with one of the rarer kernels."""

    def weights(axis: _ScaledAxis) -> Var:
        step = b.Reciprocal(b.Gather(scales, axis.number))
        at = (axis.outputs + 0.5) * step - step * b.Gather(shifts, axis.number)
        distance = abs(axis.pixels + 0.5 - at)
        if antialias:
            distance *= b.Reciprocal(b.Max(step, 1))
        found = b.Where((at >= 0) & (at <= axis.old), _kernel(b, kernel_type.lower(), distance), 0)
        total = b.ReduceSum(found, [1])
        return b.Where(b.Equal(total, 0), 0, found / total)

    return _resampled(b, x, size, weights)


def _kernel(b: Builder, name: str, d: Var) -> Var:
    """The weight of a pixel at the distance `d`."""
    match name:
        case "box":
            return (1 - b.Sign(d - 0.5)) / 2
        case "triangle":
            return b.Relu(1 - d)
        case "gaussian":
            return b.Where(d < 1.5, b.Exp(-2 * d * d), 0)
        case "lanczos1" | "lanczos3" | "lanczos5":
            radius, angle = int(name[-1]), d * np.pi
            sincs = b.Sin(angle) / angle * b.Sin(angle / radius) / (angle / radius)
            return b.Where(d > 1e-3, b.Where(d <= radius, sincs, 0), 1)
        case "keyscubic":
            near, far = _keys_cubic(d, -0.5)
        case "mitchellcubic":
            near = ((21 * d - 36) * d * d + 16) / 18
            far = (((36 - 7 * d) * d - 60) * d + 32) / 18
        case _:
            raise GraphrunError(f"its kernel {name!r} is unknown.")
    return b.Where(d < 1, near, b.Where(d < 2, far, 0))


def _keys_cubic(d: Var, a: float) -> tuple[Var, Var]:
    """The weight for a distance up to 1, and for one from 1 to 2."""
    return ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a


def _step(b: Builder, axis: _ScaledAxis, align_corners: bool) -> Var:
    """How many old pixels lie between two new ones."""
    old, new = axis.old, axis.new
    return b.Where(new > 1, (old - 1) / (new - 1), old / new) if align_corners else old / new


def _resampled(b: Builder, x: Var, size: Var, weights: Callable[[_ScaledAxis], Var]) -> Var:
    """Resize the rows and then the columns, each by a matrix product.

    `weights` gives a matrix, with a row for each output pixel and a column for each input's.
    """
    x = x.astype(np.float32)
    for number, equation in enumerate(("oh,nhwc->nowc", "ow,nhwc->nhoc")):
        old, new = (
            n.astype(np.float32) for n in (size_of(b, x, number + 1), b.Gather(size, number))
        )
        axis = _ScaledAxis(
            number, old, new, b.Unsqueeze(b.Range(0, new, 1), [1]), b.Range(0, old, 1)
        )
        x = b.Einsum(weights(axis), x, equation=equation)
    return x
