"""MediaPipe's custom ops that crop an image around landmarks, and map landmarks back.

A transform is a matrix [1, 4, 4] that takes (x, y, 0, 1) in the crop to (x, y) in the image.
"""

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import sizes
from graphrun.importers.layout import channels_first, channels_last
from graphrun.importers.tflite.ops.elementwise import atan2
from graphrun.importers.tflite.ops.table import CustomOptions, tflite_op
from graphrun.ir.builder import Builder, Var
from graphrun.limits import reserve


@tflite_op("Resampler")
def resample(b: Builder, image: Var, places: Var) -> Var:
    """Interpolate at each (x, y) of `places`, in pixels. Outside the image there are zeros."""
    grid = (places + 0.5) * 2 / _width_and_height(b, image) - 1
    return channels_last(b, b.GridSample(channels_first(b, image, 4), grid), 4)


@tflite_op("TransformTensorBilinear")
def crop(b: Builder, image: Var, transform: Var, *, custom_options: bytes) -> Var:
    """Sample the image where `transform` takes each pixel. Beyond its outer pixels it is 0."""
    options = CustomOptions(custom_options)
    height, width = (int(options.number(f"output_{side}")) for side in ("height", "width"))
    require(min(height, width) > 0, "its output's sizes must be positive.")
    reserve([height, width, 2], 4)
    pixels = np.stack(np.meshgrid(*(np.arange(n, dtype=np.float32) for n in (width, height))), -1)
    places = _transformed(b, b.constant(pixels[None] + 0.5), transform) - 0.5
    is_outside = (places < 0) | (places > _width_and_height(b, image) - 1)
    is_blank = b.ReduceMax(is_outside.astype(np.float32), [-1]) > 0
    return b.Where(is_blank, 0, resample(b, image, places))


@tflite_op("TransformLandmarks")
def transform_landmarks(b: Builder, landmarks: Var, transform: Var) -> Var:
    """Apply `transform` to x and y. A third coordinate stays as it is."""
    require(landmarks.rank == 3, "only its second version, on a list of landmarks, is supported.")
    planar, depth = (b.Slice(landmarks, [start], [start + 2], [-1]) for start in (0, 2))
    return b.Concat(_transformed(b, planar, transform), depth, axis=-1)


@tflite_op("Landmarks2TransformMatrix")
def transform_around_landmarks(b: Builder, landmarks: Var, *, custom_options: bytes) -> Var:
    """Make the transform that crops the box around some landmarks.

    The box is turned so that two other landmarks lie at a set angle.
    """
    options = CustomOptions(custom_options)
    points = b.Slice(b.Reshape(landmarks, [-1, 3]), [0], [2], [1])
    left, right = (int(options.number(f"{side}_rotation_idx")) for side in ("left", "right"))
    across = b.Gather(points, right) - b.Gather(points, left)
    angle = atan2(b, b.Gather(across, 1), b.Gather(across, 0))
    angle -= options.number("target_rotation_radians")
    # Its columns are the crop's axes, as the image sees them.
    axes = b.Cos(angle) * [[1, 0], [0, 1]] + b.Sin(angle) * [[0, -1], [1, 0]]
    upright = b.Gather(points, options.integers("subset_idxs")) @ axes
    low, high = b.ReduceMin(upright, [0]), b.ReduceMax(upright, [0])
    extent = (high - low) * [options.number("scale_x"), options.number("scale_y")]
    step = extent / [options.number("output_width"), options.number("output_height")]
    corner = axes @ b.Transpose((low + high - extent) / 2)
    rows = b.Concat(axes * step, np.zeros((2, 1), np.float32), corner, axis=1)
    return b.Unsqueeze(b.Concat(rows, np.eye(4, dtype=np.float32)[2:], axis=0), [0])


def _transformed(b: Builder, points: Var, transform: Var) -> Var:
    rows = b.Gather(b.Reshape(transform, [4, 4]), [0, 1])
    return points @ b.Transpose(b.Gather(rows, [0, 1], axis=1)) + b.Gather(rows, 3, axis=1)


def _width_and_height(b: Builder, image: Var) -> Var:
    return b.Identity(sizes(b, image, [2, 1])).astype(np.float32)
