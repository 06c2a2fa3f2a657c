"""Decoding image files."""

import io
from typing import Any

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.errors import LimitError, require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import choose
from graphrun.ops.registry import op

# Only the spec's formats: Pillow has dozens more, and runs another program for some.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_PILLOW_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}
# Pillow's own copy takes four bytes a pixel, and so does the converted one.
_BYTES_PER_PIXEL = 4 + 4 + 3


@op("ImageDecoder", since=20)
def image_decoder(encoded: Tensor, *, pixel_format: str) -> Tensor:
    """What cannot be decoded gives an empty image, as the spec asks."""
    with fork_guard():
        from PIL import Image

    mode = choose("pixel_format", pixel_format, _PILLOW_MODES)
    require(encoded.ndim == 1, "its input must be a vector of bytes")
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            reserve((image.height, image.width), _BYTES_PER_PIXEL)
            pixels = np.atleast_3d(np.array(_eight_bit(image).convert(mode)))
    except Image.DecompressionBombError as error:
        raise LimitError(f"the image is too large: {error}") from None
    except (LimitError, MemoryError, Warning):
        raise
    except Exception:  # Pillow's decoders raise errors of many types on a corrupt stream.
        return np.zeros((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


def _eight_bit(image: Any) -> Any:
    """Scale 16-bit grey to 8 bits. Pillow would clip it, and so turn nearly all of it white."""
    with fork_guard():
        from PIL import Image

    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
