"""Image files as input tensors. The input's type decides their size, layout and dtype."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrun.errors import GraphrunError, counted, located, require
from graphrun.formats.storage.files import file_data, refuse_placeholder
from graphrun.formats.storage.notes import note
from graphrun.formats.storage.options import read_options
from graphrun.ir import Dim, OptionalType, Tensor, TensorType, Type
from graphrun.ir.dtypes import INTEGERS, DType, dtype_name, integer_bounds
from graphrun.limits import check_deadline, reserve

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow has others, of which EPS would start Ghostscript.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# By number of channels, the most usual first.
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}


@dataclass(frozen=True)
class _ImageLayout:
    """`axes` names an input's axes, as in "NCHW". A size that is None is free."""

    axes: str
    batch: int | None
    channels: int
    height: int | None
    width: int | None


def takes_images(declared: Type | None) -> bool:
    """Whether an input's shape is that of an image, or of a batch of images."""
    return _layout(_tensor_type(declared).shape) is not None


def read_images(paths: Sequence[Path], declared: Type | None) -> Tensor:
    """One image, or a batch of several, upright and in the input's size and layout."""
    kind = _tensor_type(declared)
    layout = _layout(kind.shape)
    if layout is None:
        raise GraphrunError(
            f"the input is {kind}, which does not show an image's channels, height and width. "
            "If it takes images, give its shape, as in --shape NAME=1,3,224,224."
        )
    require(
        len(paths) == 1 or layout.batch in (None, len(paths)),
        f"it holds {len(paths):,} images, but the input {kind} takes {layout.batch} at a time. "
        "Name one image, or use `graphrun batch` to run on each.",
    )
    images: list[Tensor] = []
    for path in paths:
        check_deadline()
        with located(path.name if len(paths) > 1 else ""):
            images.append(_pixels(file_data(path), layout))
            require(
                images[-1].shape == images[0].shape,
                f"its size is not that of {paths[0].name!r}, and the input leaves the size free. "
                "Choose one with --shape, or use `graphrun batch` to run on each image.",
            )
        reserve([layout.batch or len(paths), images[0].size], 4)
    if layout.batch and layout.batch > len(images):
        note(f"the input takes {layout.batch} images at a time, so this one is repeated.")
        images *= layout.batch
    batch = _scaled(np.stack(images), kind.dtype)
    batch = batch.transpose(0, 3, 1, 2) if "CH" in layout.axes else batch
    batch = batch if "C" in layout.axes else batch[..., 0]
    return batch if "N" in layout.axes else batch[0]


def _tensor_type(declared: Type | None) -> TensorType:
    declared = declared.element if isinstance(declared, OptionalType) else declared
    return declared if isinstance(declared, TensorType) else TensorType(None)


def _layout(shape: tuple[Dim, ...] | None) -> _ImageLayout | None:
    """Find the channel axis. Gives None if there is none, or if two axes fit equally well."""
    if shape is None or len(shape) not in (2, 3, 4) or 0 in shape:
        return None
    # Hugging Face's exports leave the channels free, under the name `num_channels`.
    sizes = [3 if "channel" in str(dim).lower() else dim for dim in shape]
    fixed = [size if isinstance(size, int) else None for size in sizes]
    choices = {2: (), 3: ("CHW", "HWC"), 4: ("NCHW", "NHWC")}[len(shape)]
    for channels in _MODES:
        if fitting := [axes for axes in choices if fixed[axes.index("C")] == channels]:
            break
    else:  # Gray images with no channel axis. A shape such as [1, 784] is a row of features.
        is_gray = len(shape) < 4 and all(size and size > 1 for size in fixed[-2:])
        channels, fitting = 1, ["NHW"[-len(shape) :]] if is_gray else []
    if len(fitting) != 1:
        return None
    size = dict(zip(fitting[0], fixed, strict=True))
    return _ImageLayout(fitting[0], size.get("N", 1), channels, size["H"], size["W"])


def _pixels(data: memoryview, layout: _ImageLayout) -> Tensor:
    """Decode an image to [height, width, channels], with values from 0 to 255."""
    from PIL import Image

    image = _decoded(data)
    size = _target_size(image.width, image.height, layout)
    reserve(size, 4 * layout.channels)
    if image.mode.startswith("I;16"):  # `convert` would clip all that is above 255.
        gray = image.convert("F").resize(size, Image.Resampling.BILINEAR)
        pixels = np.repeat(np.asarray(gray)[..., None] / 257, layout.channels, axis=2)
        pixels[..., 3:] = 255
        return pixels
    require(
        image.mode not in ("I", "F"),
        "its pixels are 32-bit numbers, whose range is not known. Save it as .png or .npy.",
    )
    image = image.convert("RGBA") if "transparency" in image.info else image
    image = image.convert(_MODES[layout.channels]).resize(size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def _decoded(data: memoryview) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    refuse_placeholder(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
            reserve(image.size, 4)
            # A camera's MPO file is a JPEG with a preview or a depth map behind it.
            frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            require(frames == 1, f"it holds {frames:,} frames. Save each as an image of its own.")
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        raise GraphrunError(
            f"it is damaged, or is in none of the image formats {', '.join(_PILLOW_FORMATS)}."
        ) from None
    except (GraphrunError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise GraphrunError(f"the image cannot be decoded: {error}") from None


def _target_size(width: int, height: int, layout: _ImageLayout) -> tuple[int, int]:
    """A side that the input leaves free follows the other, so that proportions are kept."""
    scale = layout.width / width if layout.width else (layout.height or height) / height
    return (
        layout.width or max(1, round(width * scale)),
        layout.height or max(1, round(height * scale)),
    )


def _scaled(pixels: Tensor, dtype: DType | None) -> Tensor:
    """Apply the user's scaling. Only an integer input that can hold 255 needs none."""
    scaling = read_options().scaling
    if dtype is not None and dtype in INTEGERS:
        pixels = pixels.round() if pixels.dtype.kind == "f" else pixels
        if scaling is None:
            require(
                integer_bounds(dtype)[1] >= 255,
                f"the input is {dtype_name(dtype)}, so say how its pixels are scaled, "
                "as in --normalize 0..255 --mean 128.",
            )
            return pixels
        require(
            scaling.white == 255,
            f"the input is {dtype_name(dtype)}, so it takes whole numbers. "
            "Leave out --normalize, --mean and --std, or use --normalize 0..255.",
        )
    if scaling is None:
        raise GraphrunError(
            "say how the model expects its pixels to be scaled: add --normalize 0..1, -1..1, "
            "0..255 or imagenet, or give --mean and --std."
        )
    channels = pixels.shape[-1]
    require(
        {len(scaling.mean), len(scaling.std)} <= {1, channels},
        f"the input has {counted(channels, 'channel')}, so the mean and the std must each be one "
        "number, or one for each channel. Give them with --mean and --std.",
    )
    wide: Any = np.float64 if dtype == np.float64 else np.float32
    values = pixels.astype(wide) / wide(255 / (scaling.white - scaling.black)) + wide(scaling.black)
    values = (values - np.array(scaling.mean, wide)) / np.array(scaling.std, wide)
    return values.round() if dtype in INTEGERS else values
