"""Preprocessing of images and of numbers."""

from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, lookups
from graphrun.importers.control import branch
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.keras.layers.convolutions import Layout, to_keras_layout, to_onnx_layout
from graphrun.importers.keras.layers.normalization import along
from graphrun.importers.keras.layers.table import (
    Axis,
    Floats,
    Size,
    Weights,
    as_tensor,
    cast_like,
    layer,
    positive_axes,
)
from graphrun.importers.layout import channels_first, channels_last
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS, DType, integer_bounds

_AUGMENTATIONS = """Brightness ColorDegeneration ColorJitter Contrast ElasticTransform Erasing Flip
    GaussianBlur Grayscale Height Hue Invert Perspective Posterization Rotation Saturation Sharpness
    Shear Translation Width Zoom"""
_EPSILON = 1e-7
Encoding = Literal["int", "one_hot", "multi_hot", "count"]


@layer(*(f"Random{name}" for name in _AUGMENTATIONS.split()))
@layer("AugMix", "CutMix", "MixUp", "RandAugment", "Solarization")
def augmentation(b: Builder, inputs: Floats, *, _training_settings: None = None) -> Var:
    return inputs


@layer("Rescaling")
@layer.keeps_mask
def rescaling(b: Builder, inputs: Floats, *, scale: Any, offset: Any) -> Var:
    factor, shift = (_numbers(b, value, inputs) for value in (scale, offset))
    return inputs * factor + shift


def _numbers(b: Builder, value: Any, like: Var) -> Var:
    as_tensor(b, value)  # To refuse anything else.
    return b.constant(np.asarray(value, like.dtype))


@layer("Normalization")
@layer.keeps_mask
def normalization(
    b: Builder,
    inputs: Floats,
    *,
    axis: Axis | list[Axis] | None,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
    weights: Weights,
) -> Var:
    rank = rank_of(inputs)
    axes = sorted(positive_axes([] if axis is None else axis, rank))
    moments = [weights["mean"], weights["variance"]] if weights else [mean, variance]
    moments = [x if isinstance(x, Var) else _numbers(b, x, inputs) for x in moments]
    center, spread = (along(b, x, axes[max(len(axes) - rank_of(x), 0) :], rank) for x in moments)
    deviation = b.Max(b.Sqrt(spread), _EPSILON)
    return center + inputs * deviation if invert else (inputs - center) / deviation


def resized(b: Builder, x: Var, size: Any, method: str, antialias: bool = False) -> Var:
    """Resize images whose channels are first, as `tf.image.resize` does."""
    images, wanted = channels_last(b, x), b.Identity(size)
    if method == "nearest" or (method == "bilinear" and not antialias):
        mode = "nearest" if method == "nearest" else "linear"
        return channels_first(b, arrays.resize(b, images, wanted, mode, False, True))
    from graphrun.importers.tensorflow.ops import resizing

    if method == "area":
        y = resizing.resize_area(b, images, wanted)
    elif method == "bicubic" and not antialias:
        y = resizing.resize_bicubic(b, images, wanted, half_pixel_centers=True)
    else:
        kernel = {"bilinear": "triangle", "bicubic": "keyscubic"}.get(method, method)
        scales = wanted.astype(np.float32) / b.Shape(x, start=2).astype(np.float32)
        shifts = b.constant([0, 0], np.float32)
        y = resizing.scale_and_translate(
            b, images, wanted, scales, shifts, kernel_type=kernel, antialias=antialias
        )
    return channels_first(b, cast_like(b, y, x), 4)


def _centered(b: Builder, x: Var, size: Any) -> Var:
    """Crop the middle of images whose channels are first."""
    start = b.Sub(sizes(b, x)[2:], size) / 2
    return b.Slice(x, start, b.Add(start, size), [2, 3])


def _same_aspect(b: Builder, x: Var, height: int, width: int) -> Var:
    """The height that fits the images' width, and the width that fits their height."""
    return b.Mul(sizes(b, x, [3, 2]), [height, width]) / b.constant([width, height])


def _cropped_to_aspect(b: Builder, x: Var, height: int, width: int) -> Var:
    return _centered(b, x, b.Max(b.Min(sizes(b, x)[2:], _same_aspect(b, x, height, width)), 1))


@layer("Resizing")
def resizing_layer(
    b: Builder,
    inputs: Var,
    *,
    height: Size,
    width: Size,
    interpolation: str,
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: Literal["constant"] = "constant",
    fill_value: float = 0.0,
    data_format: Layout = "channels_last",
    compute_dtype: Any,
    version: int,
) -> Var:
    x = to_onnx_layout(b, inputs.astype(compute_dtype), data_format, 2)
    if crop_to_aspect_ratio:
        x = _cropped_to_aspect(b, x, height, width)
    elif pad_to_aspect_ratio:
        margins = b.Max(b.Sub(_same_aspect(b, x, height, width), sizes(b, x)[2:]), 0) / 2
        x = b.Pad(x, b.Concat([0, 0], margins, [0, 0], margins, axis=0), fill_value)
    y = to_keras_layout(b, resized(b, x, [height, width], interpolation, antialias), data_format)
    return rounded_like(b, y, inputs) if version == 3 else y


def rounded_like(b: Builder, y: Var, images: Var) -> Var:
    """Give resized images the dtype that they had, as Keras 3 does."""
    if images.dtype not in INTEGERS:
        return y
    return b.Clip(b.Round(y), *integer_bounds(images.dtype)).astype(images.dtype)


@layer("CenterCrop")
def center_crop(
    b: Builder, inputs: Floats, *, height: Size, width: Size, data_format: Layout = "channels_last"
) -> Var:
    """Crop the middle. An image that is too small is cropped to the same aspect, and enlarged."""
    x, size = to_onnx_layout(b, inputs, data_format, 2), [height, width]
    fits = b.ReduceMin(b.Sub(sizes(b, x)[2:], size), keepdims=0) >= 0
    (y,) = branch(
        b,
        fits,
        lambda: [_centered(b, x, size)],
        lambda: [resized(b, _cropped_to_aspect(b, x, height, width), size, "bilinear")],
    )
    return to_keras_layout(b, arrays.reshape(b, y, [*sizes(b, x)[:2], *size]), data_format)


@layer("RandomCrop")
def random_crop(
    b: Builder,
    inputs: Floats,
    *,
    height: Size,
    width: Size,
    data_format: Layout = "channels_last",
    version: int,
) -> Var:
    x = to_onnx_layout(b, inputs, data_format, 2)
    require(
        version == 2 or (x.shape or ())[2:] == (height, width),
        "what it does outside training differs between releases of Keras 3. "
        "Replace it with CenterCrop or Resizing.",
    )
    y = resized(b, _cropped_to_aspect(b, x, height, width), [height, width], "bilinear")
    return to_keras_layout(b, y, data_format)


def encoded(b: Builder, indices: Var, mode: str, depth: int, dtype: DType) -> Var:
    """Encode integers in one of Keras's output modes."""
    if mode == "int":
        return indices.astype(dtype)
    if mode == "one_hot" and rank_of(indices) > 1 and (indices.shape or ())[-1] == 1:
        indices = b.Squeeze(indices, [-1])
    on, off = b.constant(1, np.float32), b.constant(0, np.float32)
    y = arrays.one_hot(b, indices, b.constant(depth), on, off, -1)
    if mode != "one_hot":
        require(rank_of(indices) in (1, 2), f"its mode {mode!r} needs an input of rank 1 or 2.")
        y = b.emit("ReduceSum" if mode == "count" else "ReduceMax", y, [-2], keepdims=0)
    return y.astype(dtype)


@layer("CategoryEncoding")
def category_encoding(
    b: Builder, inputs: Var, *, num_tokens: Size, output_mode: Encoding, compute_dtype: Any
) -> Var:
    return encoded(b, inputs, output_mode, num_tokens, compute_dtype)


@layer("Discretization")
def discretization(
    b: Builder,
    inputs: Floats,
    *,
    bin_boundaries: list[float],
    output_mode: Encoding = "int",
    num_bins: Any = None,
    epsilon: Any = None,
    dtype: Any = None,
    version: int,
) -> Var:
    """`num_bins` and `epsilon` only say how the boundaries were found."""
    is_below = b.Unsqueeze(inputs, [-1]) < b.constant(bin_boundaries, inputs.dtype)
    bins = b.ReduceSum((~is_below).astype(np.int64), [-1], keepdims=0)
    if output_mode != "int":
        return encoded(b, bins, output_mode, len(bin_boundaries) + 1, np.dtype(np.float32))
    return bins.astype(np.int32 if version == 3 or dtype == "int32" else np.int64)


@layer("IntegerLookup")
def integer_lookup(
    b: Builder,
    inputs: Var,
    *,
    vocabulary: list[int],
    num_oov_indices: Size,
    oov_token: int,
    mask_token: int | None,
    output_mode: Encoding,
    max_tokens: Size | None = None,
    pad_to_max_tokens: bool = False,
    oov_method: Literal["floormod"] = "floormod",
    vocabulary_size: Any = None,
    vocabulary_dtype: Any = None,
    has_input_vocabulary: Any = None,
    version: int,
) -> Var:
    """The indices start with the mask's, in the mode `int`, and then those for unknown values."""
    words = [word for word in vocabulary if word not in (oov_token, mask_token)]
    first_unknown = int(mask_token is not None and output_mode == "int")
    first, x = first_unknown + num_oov_indices, inputs.astype(np.int64)
    keys, places = (b.constant(v, np.int64) for v in (words, first + np.arange(len(words))))
    found = lookups.find(b, keys, places, x, b.constant(-1))
    indices = b.Where(found < 0, x % num_oov_indices + first_unknown, found)
    if mask_token is not None:
        indices = b.Where(b.Equal(x, mask_token), first_unknown - 1, indices)
    depth = max_tokens if pad_to_max_tokens and max_tokens else first + len(words)
    dtype = np.float32 if version == 2 and output_mode != "int" else np.int64
    return encoded(b, indices, output_mode, depth, np.dtype(dtype))
